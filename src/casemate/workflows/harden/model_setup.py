"""The network that `harden` trains: the base model, wrapped in any assembly and purifiers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from casemate.data.batch import Batch
from casemate.data.labels import check_labels
from casemate.data.standardisation import Standardisation
from casemate.defenses.composite import Assembly
from casemate.defenses.pipeline.core import Pipeline
from casemate.defenses.pipeline.stage_training import StageTrainingMethod
from casemate.defenses.pipeline.storage import PipelineConfig
from casemate.engine import Method
from casemate.engine.defaults import is_pretrained
from casemate.engine.state_serialisation import clone_state, get_stored_class_name, hash_state
from casemate.models.classifier import Classifier
from casemate.models.execution.fast_path import apply_fast_path
from casemate.models.execution.modules import get_weight_device
from casemate.models.hubs.problem_types import check_problem_type
from casemate.models.interface.outputs import Selector
from casemate.models.interface.preprocessing import Preprocessed
from casemate.models.interface.sample_rates import check_sample_rate
from casemate.models.loading.record import ModelRecord
from casemate.models.model_io import get_hub_standardisation, is_same_standardisation
from casemate.models.stages import infer_output_shape, use_stage_gradient
from casemate.runs.record import RunRecord
from casemate.runtime.device import CPU
from casemate.runtime.ranks import Ranks
from casemate.workflows.harden.config import HardenConfig
from casemate.workflows.harden.data import TrainingData
from casemate.workflows.harden.trainable_model import (
    build_trainable_model,
    build_training_classifier,
    is_trained,
    select_training_fast_path,
)


@dataclass(frozen=True)
class ModelSetup:
    """A module to train, and how to call and rebuild it.

    Attributes:
        sample: A few training examples, on the training device.
        standardisation, select: None once a wrapper in `module` applies them.
        is_pretrained: None if it must be inferred from the module.
        digest: A hash of the initial layers and weights, set by `wrap_model`.
    """

    module: nn.Module
    architecture: ModelRecord | None
    sample: Batch
    standardisation: Standardisation | None
    select: Selector | None
    is_pretrained: bool | None
    assembly: Assembly | None = None
    pipeline_config: PipelineConfig | None = None
    digest: str = ""

    @property
    def has_random_weights(self) -> bool:
        return self.architecture is not None and not is_trained(self.architecture)

    def build_classifier(self) -> Classifier:
        module, sample = self.module, self.sample
        return build_training_classifier(module, sample, self.standardisation, self.select)


@dataclass(frozen=True)
class TrainingTarget:
    """The classifier and method that the engine runs. `select_fast_path` tunes the former."""

    classifier: Classifier
    method: Method
    sample: Batch
    select_fast_path: Callable[..., Classifier]
    is_pretrained: bool | None

    def enable_fast_path(self, config: HardenConfig, stored: RunRecord | None) -> Classifier:
        """Return the classifier on the fast path of `stored`, or that the main process selects."""
        if stored and stored.fast_path:
            return apply_fast_path(self.classifier, stored.fast_path)
        tuned = self.select_fast_path(self.classifier, self.sample, bf16=config.bf16)
        return apply_fast_path(tuned, config.ranks.run_on_main(lambda: tuned.fast_path))


def build_base_model(
    config: HardenConfig, data: TrainingData, stored: RunRecord | None
) -> ModelSetup:
    """Build or copy the model of `config`, with the preprocessing of `stored` if it is resumed."""
    module, record = build_trainable_model(
        config.model, data.train, data.class_count, config.defense.stages
    )
    previous = stored.architecture if stored else None
    if isinstance(module, Preprocessed) and record and previous:
        is_same = (previous.name, previous.options) == (record.name, record.options)
        if is_same and (steps := previous.preprocessing):
            # An older release may have resized the inputs of this hub model differently.
            module = Preprocessed(module.backbone, steps, **module.arguments).train(module.training)
            record = replace(record, preprocessing=steps)
    standardisation = data.model_io.external_standardisation
    is_stored = stored and stored.model_io.external_standardisation
    if record and record.preprocessing and not is_stored:
        # A hub model applies its library's mean and std itself. A resumed run keeps its own.
        included = get_hub_standardisation(record.preprocessing)
        if is_same_standardisation(standardisation, included):
            standardisation = None
    fine_tune = config.fine_tune
    if fine_tune is None and config.model.weights is not None:
        fine_tune = True
    sample = data.train.spread().to(config.device)
    return ModelSetup(module, record, sample, standardisation, data.model_io.select, fine_tune)


def wrap_model(config: HardenConfig, data: TrainingData, base: ModelSetup) -> ModelSetup:
    """Wrap `base` in the method's assembly and the purifiers."""
    defense, setup = config.defense, base
    check_problem_type(base.module)
    check_sample_rate(nn.ModuleList([base.module, *defense.stages, *defense.detectors]), data.train)
    if assembly := getattr(data.method, "assembly", None):
        setup = _apply_assembly(config, data, setup, assembly)
    _broadcast_weights(setup.module, config.ranks)
    digest = _hash_module(setup.module) + defense.weights_hash
    if defense.stages or defense.detectors:
        setup = _apply_purifiers(config, data, setup)
        _broadcast_weights(setup.module, config.ranks)
    return replace(setup, digest=digest)


@contextmanager
def open_training_target(
    config: HardenConfig, setup: ModelSetup, data: TrainingData
) -> Iterator[TrainingTarget]:
    """Prepare `setup` for training. If the method is a purifier, freeze everything else."""
    module, sample, learner = setup.module, setup.sample, config.defense.learner
    # Training follows the first surrogate gradient that each stage declares.
    with use_stage_gradient(module, 0), ExitStack() as stack:
        if learner and isinstance(module, Pipeline):
            method, classifier = StageTrainingMethod(learner, module), Classifier(module, sample)
            stack.enter_context(method.freeze_all_but_learner())
            target = TrainingTarget(classifier, method, sample, method.configure_fast_path, False)
        else:
            classifier, select = setup.build_classifier(), select_training_fast_path
            target = TrainingTarget(classifier, data.method, sample, select, setup.is_pretrained)
        for split in (data.train, data.validation):
            check_labels(split, classifier.class_count)
        yield target


def _apply_assembly(
    config: HardenConfig, data: TrainingData, setup: ModelSetup, assembly: Assembly
) -> ModelSetup:
    shape = infer_output_shape(config.defense.stages, data.train.input_shape)
    trained = setup.is_pretrained
    # A model for another input shape cannot be run until its stages are fitted.
    if trained is None and shape == (data.train.input_shape or ()):
        trained = is_pretrained(setup.build_classifier(), data.train)
    assembly = replace(assembly, select=setup.select)
    module = assembly.around(setup.module, shape, trained=bool(trained))
    return replace(setup, module=module, assembly=assembly, select=None, is_pretrained=trained)


def _apply_purifiers(config: HardenConfig, data: TrainingData, setup: ModelSetup) -> ModelSetup:
    """Build the pipeline to train. Detectors are added later, as they need the trained model."""
    options: dict[str, Any] = vars(setup.standardisation) if setup.standardisation else {}
    module, learner = setup.module.to(setup.sample.device).eval(), config.defense.learner
    pipeline = Pipeline(module, config.defense.stages, select=setup.select, **options)
    if learner is None:
        pipeline.fit(data.fitting_splits, data.threat, seed=config.seed)
    else:
        batch = data.train.spread().to(get_weight_device(module) or CPU)
        learner.build_from_sample(pipeline.observe(batch.x, batch.lengths), data.train.class_count)
        pipeline.fitted.fill_(True)
    setup = replace(setup, module=pipeline, pipeline_config=pipeline.config)
    return replace(setup, standardisation=None, select=None)


def _broadcast_weights(module: nn.Module, ranks: Ranks) -> None:
    # Processes may have been given different weights, or have fitted different stages.
    if ranks.size > 1:
        module.load_state_dict(ranks.run_on_main(lambda: clone_state(module.state_dict())))


def _hash_module(module: nn.Module) -> str:
    layers = [get_stored_class_name(layer) for layer in module.modules()]
    frozen = [name for name, weight in module.named_parameters() if not weight.requires_grad]
    return hash_state({"weights": module.state_dict(), "layers": layers, "frozen": frozen})
