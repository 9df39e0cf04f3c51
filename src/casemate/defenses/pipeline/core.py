"""A classifier with its defences as one module: construction, fitting and saving."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from casemate.data.examples import Examples, Splits
from casemate.data.reading import get_reader_options, read_examples, read_splits
from casemate.data.standardisation import Standardisation, convert_to_input_units
from casemate.defenses.detectors.base import (
    DEFAULT_FALSE_POSITIVE_RATE,
    Detector,
    require_calibration_size,
)
from casemate.defenses.learner import Learner
from casemate.defenses.pipeline.base import PipelineBase
from casemate.defenses.pipeline.base_model import BaseModelWrapper
from casemate.defenses.pipeline.factory import (
    DetectorSpec,
    StageSpec,
    build_detectors,
    build_stages,
)
from casemate.defenses.pipeline.fitting import PipelineFitter
from casemate.defenses.pipeline.prediction import Prediction, predict_batch
from casemate.defenses.pipeline.storage import PipelineConfig, save_pipeline
from casemate.errors import CasemateError, require_number
from casemate.models.execution.modules import Model, as_module, get_weight_device
from casemate.models.execution.state import freeze_module, reset_autograd_modes
from casemate.models.inspection.provenance import (
    get_training_fingerprints,
    set_training_fingerprints,
)
from casemate.models.interface.outputs import Selector
from casemate.models.interface.sample_rates import check_sample_rate
from casemate.models.model_io import ModelIO, get_model_io, is_same_standardisation, set_model_io
from casemate.models.stages import Stage
from casemate.registry import get_registered_id
from casemate.runtime.device import CPU
from casemate.runtime.randomness import fork_global_rng
from casemate.threats import Threat, as_threat


class Pipeline(PipelineBase):
    """A classifier with purifiers, which run in the order given, and detectors.

    Args:
        model: An nn.Module, or a function that returns scores. It is shared, not copied. If it is
            a pipeline, its purifiers run after the new ones.
        purify: Purifier ids, classes or instances.
        detect: Detector ids, classes or instances, or functions from a batch to its scores. They
            receive the unpurified inputs, and any one of them can reject an input.
        false_alarms: The joint false-positive rate of the detectors on clean inputs.
        mean: With std, the standardisation that `model` expects, applied after the purifiers.
            A model from `harden` or `load` carries its own mean, std and select.
        std: See mean.
        select: The key or index of the scores, if `model` returns several outputs.
    """

    fitted: Tensor

    def __init__(
        self,
        model: Model,
        purify: StageSpec | Sequence[StageSpec] = (),
        detect: DetectorSpec | Sequence[DetectorSpec] = (),
        *,
        false_alarms: float = DEFAULT_FALSE_POSITIVE_RATE,
        mean: Sequence[float] | float | None = None,
        std: Sequence[float] | float | None = None,
        select: Selector | None = None,
    ) -> None:
        super().__init__()
        require_number("false_alarms", false_alarms, most=0.5)
        stages, detectors = build_stages(purify), build_detectors(detect)
        self.false_alarms, self._unfitted = false_alarms, [*stages, *detectors]
        model_io = ModelIO(Standardisation.from_optional(mean, std), select=select)
        if isinstance(model, Pipeline):
            _require_extensible(model, model_io)
            self._unfitted[len(stages) : len(stages)] = [] if model.is_ready else model.purifiers
            stages, bare = build_stages([*stages, *model.purifiers]), model.bare
            if (fingerprints := get_training_fingerprints(model)) is not None:
                set_training_fingerprints(self, fingerprints)
        else:
            if stored_io := get_model_io(model):
                model_io = stored_io.merge_options(model_io.standardisation, select)
            standardisation = model_io.external_standardisation
            bare = BaseModelWrapper(as_module(model), standardisation, model_io.select)
        set_model_io(self, get_model_io(bare) or ModelIO())
        self.stages, self.guards, self.bare = nn.ModuleList(stages), nn.ModuleList(detectors), bare
        self.register_buffer("fitted", torch.tensor(False))
        for module in (self, self.stages, self.guards, bare):
            module.training = bare.model.training
        for stage in self._unfitted:
            stage.train(self.training and not isinstance(stage, Detector))
            stage.to(get_weight_device(bare), self.input_dtype)
        self._is_ready = not any(map(_needs_data, self._unfitted))
        self.fitted.fill_(self._is_ready)

    @property
    def model_io(self) -> ModelIO:
        """The input and output conventions of the pipeline."""
        return get_model_io(self) or ModelIO()

    def set_model_io(self, model_io: ModelIO) -> None:
        """Store the classifier's `model_io`. The pipeline applies mean, std and select itself."""
        for module in (self, self.bare):
            set_model_io(module, replace(model_io, includes_standardisation=True, select=None))

    @property
    def is_ready(self) -> bool:
        """Whether every stage that needs data has been fitted."""
        # Reading the buffer synchronises the device, so a true value is cached.
        self._is_ready = self._is_ready or bool(self.fitted)
        return self._is_ready

    @property
    def unfitted_names(self) -> list[str]:
        """The ids of the stages that still need `fit`."""
        unfitted = [] if self.is_ready else self._unfitted
        return [get_registered_id(stage) for stage in unfitted if _needs_data(stage)]

    @property
    def config(self) -> PipelineConfig:
        """The serialisable description of the pipeline, without its tensors."""
        bare = self.bare
        return PipelineConfig.from_stages(
            self.purifiers, self.detectors, self.false_alarms, bare.standardisation, bare.select
        )

    @classmethod
    def from_config(cls, model: Model, config: PipelineConfig) -> Self:
        """Build the pipeline of `config` around `model`, ready to load its saved state."""
        stages, detectors = config.build_purifiers(), config.build_detectors()
        model_io: dict[str, Any] = {"mean": config.mean, "std": config.std, "select": config.select}
        return cls(model, stages, detectors, false_alarms=config.false_alarms, **model_io)

    def fit(
        self,
        data: Any,
        threat: Threat | str | None = None,
        *,
        calibration: Any = None,
        seed: int = 0,
    ) -> Self:
        """Fit the stages and calibrate the detectors. The classifier is not modified.

        Args:
            data: Stages are fitted on its training split, and validated and calibrated on its
                validation split. Missing splits are created.
            threat: The threat model, for stages that train on attacks.
            calibration: Clean data that replaces the validation split. Give it if the classifier
                was trained on `data`, as it is more confident on its training examples.
            seed: The seed of the splits and of fitting.
        """
        needs_held_out = any(isinstance(stage, Learner | Detector) for stage in self._unfitted)
        if isinstance(data, Examples) and (calibration is not None or not needs_held_out):
            splits = Splits(data, data, data)
        else:
            splits = read_splits(data, seed=seed, **self.model_io.data_format)
        if splits.train.input_shape is None:
            raise CasemateError("Purifiers and detectors need numeric inputs, not text; give none.")
        check_sample_rate(self, splits.train)
        resolved = None if threat is None else as_threat(threat).resolve_for_data(splits.train)
        default_bounds = min((stage.bounds for stage in self._unfitted), default=Stage.bounds)
        bounds = resolved.input_bounds if resolved else default_bounds
        held_out = splits.validation
        if calibration is not None:
            held_out = read_examples(calibration, **get_reader_options(splits.train))
        require_calibration_size(self.detectors, len(held_out), self.false_alarms)
        device, standardisation = get_weight_device(self.bare) or CPU, self.model_io.standardisation
        train, held_out = (
            convert_to_input_units(split.cache_on_device(device), bounds, standardisation)[0]
            for split in (splits.train, held_out)
        )
        fitter = PipelineFitter(self, train, held_out, resolved, device, seed)
        with reset_autograd_modes(device), fork_global_rng(seed, device), freeze_module(self):
            for stage in self._unfitted:
                fitter.fit_stage(stage)
                stage.to(device, self.input_dtype)
            if self.detectors:
                fitter.calibrate_detectors(self.false_alarms, bounds)
        self.fitted.fill_(True)
        if any(map(_needs_data, self._unfitted)):
            sets = [get_training_fingerprints(self), train.compute_fingerprints()]
            sets.append(held_out.compute_fingerprints() if needs_held_out else None)
            set_training_fingerprints(self, torch.cat([s for s in sets if s is not None]))
        return self

    def predict(self, x: Any, lengths: Tensor | None = None) -> Prediction:
        """Classify a batch in evaluation mode, and report which inputs are rejected.

        Args:
            x: The inputs, as a tensor or an array. uint8 values are scaled to [0, 1].
            lengths: The unpadded length of each input, for sequences.
        """
        return predict_batch(self, x, lengths)

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the stages and all weights, for `cm.load(folder, model=Net())`.

        Args:
            folder: The output directory, which must be new or empty.
        """
        self._require_ready()
        save_pipeline(self, self.config, self.model_io, Path(folder).expanduser())

    def replace_purifiers(self, stages: Sequence[Stage]) -> "Pipeline":
        """Return the same classifier with the already fitted `stages` as its purifiers."""
        self._require_ready()
        return self._build_subpipeline(self.bare, stages)

    def _build_subpipeline(self, base_model: Any, stages: Any, detectors: Any = ()) -> "Pipeline":
        pipeline = Pipeline(nn.Identity()).train(self.training)
        pipeline.stages, pipeline.guards = nn.ModuleList(stages), nn.ModuleList(detectors)
        pipeline.bare = base_model
        set_model_io(pipeline, self.model_io)
        return pipeline

    def _require_ready(self) -> None:
        if names := ", ".join(self.unfitted_names):
            raise CasemateError(f"{names} must learn from data first; call the pipeline's `fit`.")


def _require_extensible(pipeline: Pipeline, options: ModelIO) -> None:
    if pipeline.detectors:
        raise CasemateError(
            "The model has detectors, whose thresholds would be invalid with more stages; give "
            "all the purifiers and detectors at once."
        )
    is_same = options.standardisation is None or is_same_standardisation(
        options.standardisation, pipeline.model_io.standardisation
    )
    if not is_same or options.select not in (None, pipeline.bare.select):
        raise CasemateError("The model is a Pipeline with its own mean, std and select; give none.")


def _needs_data(stage: Stage) -> bool:
    """Return whether `stage` needs `fit`. Every detector does, to calibrate its threshold."""
    return stage.needs_fitting or isinstance(stage, Detector)
