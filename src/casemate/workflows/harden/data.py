"""Loading the training data of `harden`, and resolving the options that depend on it."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from casemate.data.examples import Examples, Splits
from casemate.data.standardisation import convert_to_input_units
from casemate.data.unlabelled_pool import read_unlabelled_pool
from casemate.defenses.detectors.base import require_calibration_size
from casemate.engine import Method
from casemate.engine.state_serialisation import hash_state
from casemate.models.inspection.provenance import get_training_fingerprints
from casemate.models.model_io import ModelIO
from casemate.registry import build_component
from casemate.runs.record import RunRecord
from casemate.runs.run import find_weights_fingerprints
from casemate.runtime.ranks import Ranks
from casemate.threats import Threat
from casemate.threats.per_example import require_rows_for_training
from casemate.workflows.harden.config import HardenConfig
from casemate.workflows.inputs.data_reading import resolve_column_threat
from casemate.workflows.inputs.defaults import get_default_method


@dataclass(frozen=True)
class TrainingData:
    """The examples of a run, with the threat, method and `ModelIO` resolved for them.

    Attributes:
        splits: The data as it was read. The other examples are in the threat's units.
        fingerprints: A hash of each input that influences the model, by split.
        digests: Hashes that identify the data when a run is resumed.
    """

    splits: Splits
    train: Examples
    validation: Examples
    threat: Threat
    method: Any
    model_io: ModelIO
    fingerprints: dict[str, Tensor]
    digests: dict[str, str]
    unlabelled: Examples | None = None

    @property
    def class_count(self) -> int:
        if self.splits.train.classes:
            return len(self.splits.train.classes)
        return max(2, *(int(split.targets.max()) + 1 for split in (self.train, self.validation)))

    @property
    def fitting_splits(self) -> Splits:
        """The splits to fit stages and detectors on, which must exclude the test examples."""
        return Splits(self.train, self.validation, self.validation)


def load_training_data(config: HardenConfig, stored: RunRecord | None) -> TrainingData:
    """Read and prepare the data of `config`. `stored` is the run to resume, if any."""
    model, defense = config.model, config.defense
    splits = model.read_splits(config.data, config.read_options, config.seed, stored)
    model_io = model.infer_model_io(splits.train, config.standardisation, config.select)
    threat = resolve_column_threat(config.threat, splits.train, model_io)
    threat = threat.resolve_for_data(splits.train)
    require_rows_for_training(threat, splits, has_pool=config.unlabelled is not None)
    if (method := config.method) is None:
        method = build_component("method", get_default_method(threat, splits.train.schema))
    prepare = partial(_prepare_examples, config, threat, model_io)
    train, validation = prepare(splits.train), prepare(splits.validation)
    fingerprints = {
        "train": _compute_fingerprints(train, config.ranks),
        "validation": _compute_fingerprints(validation, config.ranks),
    }
    labels = [(split.targets, split.lengths, split.classes) for split in (train, validation)]
    weights = {} if train.sampler is None else {"sampling weights": train.sampler.weights}
    digests = {"data": hash_state(fingerprints | {"labels": labels} | weights)}
    # A model that comes from another run was trained on that run's examples too.
    earlier = (
        get_training_fingerprints(model.source) if isinstance(model.source, nn.Module) else None
    )
    if model.weights is not None:
        earlier = find_weights_fingerprints(model.weights)
    if earlier is not None:
        fingerprints["earlier"] = earlier.unique()
    require_calibration_size(defense.detectors, len(validation), defense.false_alarms)
    return TrainingData(splits, train, validation, threat, method, model_io, fingerprints, digests)


def add_unlabelled_data(
    config: HardenConfig, data: TrainingData, class_count: int, method: Method
) -> TrainingData:
    """Return `data` with the unlabelled pool of `config`, if any, read as `method` needs it."""
    if config.unlabelled is None:
        return data
    prepare = partial(_prepare_examples, config, data.threat, data.model_io)
    pool, hashes = read_unlabelled_pool(
        config.unlabelled, data.splits, prepare, class_count, keep_labels=method.keeps_pool_labels
    )
    fingerprints = data.fingerprints | {"unlabelled": hashes}
    digest = {"unlabelled data": hash_state({"inputs": hashes, "labels": pool.targets})}
    return replace(data, unlabelled=pool, fingerprints=fingerprints, digests=data.digests | digest)


def _prepare_examples(
    config: HardenConfig, threat: Threat, model_io: ModelIO, examples: Examples
) -> Examples:
    # With `workers`, files stay on disk even if they would fit in memory.
    if config.recipe_options.get("workers") is None or examples.max_workers is None:
        examples = examples.cache_on_device(config.device)
    return convert_to_input_units(examples, threat.input_bounds, model_io.standardisation)[0]


def _compute_fingerprints(examples: Examples, ranks: Ranks) -> Tensor:
    if examples.max_workers is None or ranks.size == 1:
        return examples.compute_fingerprints()
    # Files are slow to decode, so each process hashes one shard.
    shard = torch.arange(len(examples)).tensor_split(ranks.size)[ranks.rank]
    return torch.cat(ranks.gather(examples.subset(shard).compute_fingerprints()))
