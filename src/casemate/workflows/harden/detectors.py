"""Fitting the detectors of `harden` to the trained model."""

from dataclasses import replace

from casemate.defenses.pipeline.core import Pipeline
from casemate.engine.state_serialisation import clone_state
from casemate.models.loading.weights import save_weights
from casemate.runs.record import DETECTORS_FILE, RunRecord
from casemate.runs.run import load_detectors
from casemate.workflows.harden.config import HardenConfig
from casemate.workflows.harden.data import TrainingData


def fit_detectors(
    config: HardenConfig,
    data: TrainingData,
    trained: Pipeline,
    record: RunRecord,
    stored: RunRecord | None,
) -> tuple[Pipeline, RunRecord]:
    """Return `trained` with its detectors, and the updated `record`.

    The main process fits them, or loads them if `stored` has them, and broadcasts the result.
    """
    defense, ranks, directory = config.defense, config.ranks, config.directory
    saved = stored.pipeline if stored and stored.finished else None
    saved = saved if saved and saved.detect else None
    with ranks.propagate_errors():
        if not ranks.is_main:
            pipeline_config, weights = ranks.broadcast_object(0, None)
            detectors = pipeline_config.build_detectors() if saved else defense.detectors
            pipeline = Pipeline(trained, detect=detectors, false_alarms=defense.false_alarms)
            pipeline.guards.load_state_dict(weights)
            pipeline.fitted.fill_(True)
            return pipeline.eval(), replace(record, pipeline=pipeline_config)
        if directory and saved:
            pipeline = load_detectors(trained, saved, directory)
        else:
            pipeline = Pipeline(
                trained, detect=defense.detectors, false_alarms=defense.false_alarms
            )
            pipeline.fit(data.fitting_splits, data.threat, seed=record.seed)
        record = replace(record, pipeline=pipeline.config)
        if directory and not saved:
            save_weights(pipeline.guards, directory / DETECTORS_FILE)
            record.write(directory)
        if ranks.size > 1:
            ranks.broadcast_object(0, (record.pipeline, clone_state(pipeline.guards.state_dict())))
    return pipeline, record
