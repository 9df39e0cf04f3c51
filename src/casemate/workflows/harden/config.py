"""The arguments of `harden`, validated and converted to objects."""

import copy
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from os import PathLike
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import nn

from casemate.data.examples import Splits
from casemate.data.standardisation import Standardisation
from casemate.defenses.detectors.base import DEFAULT_FALSE_POSITIVE_RATE, Detector
from casemate.defenses.learner import Learner
from casemate.defenses.pipeline.factory import build_detectors, build_stages
from casemate.defenses.pipeline.storage import PipelineConfig
from casemate.engine import Recipe
from casemate.engine.session import validate_pool_use
from casemate.engine.state_serialisation import hash_state
from casemate.errors import CasemateError, require_number, require_seed
from casemate.methods import Addon, Method
from casemate.models.execution.modules import get_weight_device
from casemate.models.interface.outputs import Selector
from casemate.models.stages import Stage
from casemate.registry import build_component, get_registered_id
from casemate.runs.directory import BASELINE_DIRECTORY
from casemate.runtime.device import CPU, select_device
from casemate.runtime.ranks import Ranks
from casemate.threats import Threat
from casemate.workflows.harden.initial_model import InitialModel
from casemate.workflows.inputs.data_reading import ReadOptions
from casemate.workflows.inputs.defaults import get_default_method


@dataclass(frozen=True)
class DefenseConfig:
    """Copies of the requested purifiers (`stages`) and detectors.

    Attributes:
        learner: The purifier to train instead of the classifier, if the method is one.
        serialised_options, weights_hash: The options and initial weights, which identify the run.
    """

    stages: list[Stage]
    detectors: list[Detector]
    false_alarms: float
    learner: Learner | None
    serialised_options: dict[str, Any]
    weights_hash: str

    @classmethod
    def from_options(cls, method: Any, purify: Any, detect: Any, false_alarms: float) -> Self:
        """Combine `purify` and `detect` with the stages and detectors of `method`."""
        require_number("false_alarms", false_alarms, most=0.5)
        is_learner = isinstance(method, Learner)
        stages = build_stages(purify) + build_stages(getattr(method, "purifiers", ()))
        if is_learner and stages:
            raise CasemateError(
                f"The method {get_registered_id(method)} trains a purifier by itself; add the "
                "other stages to its result, with a Pipeline or `audit --purify`."
            )
        stages = copy.deepcopy(build_stages(method) if is_learner else stages)
        if any(stage.is_classifier for stage in stages):
            raise CasemateError("knn and forest are not trained; add them to the trained model.")
        requested = build_detectors(detect)
        requested_ids = [get_registered_id(detector) for detector in requested]
        extra_ids = [id for id in getattr(method, "detectors", ()) if id not in requested_ids]
        detectors = copy.deepcopy(build_detectors([*extra_ids, *requested]))
        config = PipelineConfig.from_stages(stages, detectors, false_alarms, None, None)
        options = {"purify": config.purify, "purifier_only": is_learner, "detect": config.detect}
        options["false_alarms"] = false_alarms if detectors else None
        weights_hash = hash_state(nn.ModuleList(stages).state_dict()) if stages else ""
        learner = stages[0] if is_learner and isinstance(stages[0], Learner) else None
        return cls(stages, detectors, false_alarms, learner, options, weights_hash)


@dataclass(frozen=True, kw_only=True)
class HardenConfig:
    """The arguments of `harden`, which documents them.

    Attributes:
        method: A `Method`, a `Learner`, or None for the default, which depends on the data.
        recipe_options: The arguments that are also fields of `Recipe`.
        original_device: The device of the caller's model, to which the result is moved.
    """

    model: InitialModel
    data: Any
    threat: Threat
    method: Any
    defense: DefenseConfig
    standardisation: Standardisation | None
    device: torch.device
    original_device: torch.device
    bf16: bool
    seed: int
    directory: Path | None
    checkpoint_every: float
    ranks: Ranks
    addons: tuple[Addon, ...] = ()
    read_options: ReadOptions = field(default_factory=ReadOptions)
    recipe_options: Mapping[str, Any] = field(default_factory=dict)
    unlabelled: Any = None
    select: Selector | None = None
    fine_tune: bool | None = None
    compile: bool = False
    tensorboard: str | PathLike[str] | None = None
    start_time: float = field(default_factory=time.monotonic)

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Validate the `arguments` of `harden` as far as is possible without reading the data."""
        start_time, args = time.monotonic(), SimpleNamespace(**arguments)
        model = InitialModel.from_source(args.model, args.weights, args.model_options or {})
        threat = model.resolve_threat(args.threat)
        is_default = args.method is None
        method = build_component(
            "method", get_default_method(threat) if is_default else args.method
        )
        choices = (
            args.addons or () if isinstance(args.addons, list | tuple | None) else [args.addons]
        )
        addons = tuple(build_component("addon", choice) for choice in choices)
        defense = DefenseConfig.from_options(method, args.purify, args.detect, args.false_alarms)
        hooks = [Method() if defense.learner else method, *addons]
        validate_pool_use(hooks, has_pool=args.unlabeled is not None)
        require_seed(args.seed)
        require_number("checkpoint_every", args.checkpoint_every)
        ranks, source = Ranks.from_environment(), model.source
        original = (get_weight_device(source) if isinstance(source, nn.Module) else None) or CPU
        device = original if args.device is None and original != CPU else args.device
        read_options = ReadOptions(
            (), args.size, args.crop, args.sample_rate, args.label, args.text
        )
        recipe_names = {f.name for f in fields(Recipe)} - {"method", "addons", "seed"}
        names = "data", "bf16", "seed", "checkpoint_every", "select", "fine_tune", "compile"
        return cls(
            model=model,
            threat=threat,
            method=None if is_default else method,
            defense=defense,
            standardisation=Standardisation.from_optional(args.mean, args.std),
            device=select_device(device),
            original_device=original,
            directory=None if args.out is None else Path(args.out).expanduser(),
            ranks=ranks,
            addons=addons,
            read_options=read_options,
            recipe_options={name: arguments.get(name) for name in recipe_names},
            unlabelled=args.unlabeled,
            tensorboard=args.tensorboard,
            start_time=start_time,
            **{name: arguments[name] for name in names},
        )

    def derive_baseline(self, splits: Splits, threat: Threat) -> "HardenConfig":
        """Return the config to train the model on `splits` with the standard method's defaults."""
        names = "model", "standardisation", "device", "original_device", "bf16", "seed"
        return HardenConfig(
            data=splits,
            threat=threat,
            method=build_component("method", "standard"),
            defense=DefenseConfig.from_options(None, (), (), DEFAULT_FALSE_POSITIVE_RATE),
            directory=self.directory and self.directory / BASELINE_DIRECTORY,
            **{name: getattr(self, name) for name in (*names, "checkpoint_every", "ranks")},
        )
