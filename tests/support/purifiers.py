"""Learned purifiers on a toy task, and assertions of their shared contract."""

import copy
from functools import cache

import pytest
import torch
from torch import nn

import casemate as cm
from casemate.data.examples import InMemory, Splits
from casemate.data.reading import DEFAULT_DATA, read_splits
from casemate.defenses.pipeline.stage_training import StageTrainingMethod
from casemate.engine import Session, Trainer
from casemate.engine.defaults import resolve_recipe
from casemate.models.classifier import Classifier
from casemate.registry import build_component
from support.models import build_image_task
from support.stage_options import QUICK_STAGE_OPTIONS

THREAT = cm.Linf(0.1)


@cache
def build_image_splits(count):
    """Return splits with `count` training images for the model of `build_image_task`."""
    batch = read_splits(DEFAULT_DATA).train.take(torch.arange(count + 32))
    x, y = nn.functional.avg_pool2d(batch.x, 2), batch.targets
    held_out = InMemory(x[count:], y[count:])
    return Splits(InMemory(x[:count], y[:count]), held_out, held_out)


def build_quick_purifier(id, **options):
    return build_component("purifier", id, **QUICK_STAGE_OPTIONS[id] | options)


def train_purifier(stage, count=640, **options):
    """Train `stage` on `count` images, and return its pipeline."""
    options = {"method": stage, "batch_size": 32} | options
    return cm.harden(build_image_task()[0], build_image_splits(count), THREAT, **options).model


def get_shape_options(shape=(1, 14, 14)):
    """Return the options that make a stage build its networks for inputs of `shape`."""
    return {"shape": shape, "classes": 10}


def call_with_seed(call, x, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return call(x)


def build_stage_trainer(stage, train, held_out):
    pipeline = cm.Pipeline(build_image_task()[0], copy.deepcopy(stage).requires_grad_())
    pipeline.bare.requires_grad_(False)
    pipeline.fitted.fill_(True)
    method = StageTrainingMethod(*pipeline.purifiers, pipeline)
    classifier = Classifier(pipeline, train.spread(2))
    recipe = resolve_recipe(method, pipeline, train, 10, epochs=2, batch_size=8)
    return Trainer(Session(classifier, train, held_out, THREAT, recipe))


def assert_resumes_exactly(id):
    stage, examples = build_quick_purifier(id, **get_shape_options()), build_image_splits(16).train
    uninterrupted, saved = build_stage_trainer(stage, examples, examples), []
    uninterrupted.run(lambda state: saved.append(copy.deepcopy(state)), checkpoint_interval=0)
    resumed = build_stage_trainer(stage, examples, examples)
    resumed.load_state_dict(saved[0])
    resumed.run()
    torch.testing.assert_close(resumed.final_weights, uninterrupted.final_weights, atol=0, rtol=0)
    classifier = uninterrupted.session.model.module.bare.model
    torch.testing.assert_close(classifier.state_dict(), build_image_task()[0].state_dict())


def assert_handles_unusual_images(id):
    """Check the purifier `id` on colour, odd-sized, float64 images in training and inference."""
    x, y = torch.rand(24, 3, 7, 10, dtype=torch.float64), torch.arange(24) % 2
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(160, 2)).double()
    (stage,) = cm.Pipeline(model, build_quick_purifier(id, epochs=1)).fit((x, y), THREAT).purifiers
    with torch.inference_mode():
        single, empty = stage(x[:1].clone()), stage(x[:0])
    assert (single.shape, single.dtype, len(empty)) == ((1, 3, 7, 10), torch.float64, 0)
    assert 0 <= single.min() <= single.max() <= 1
    assert torch.equal(call_with_seed(stage, x[:2])[0], call_with_seed(stage, x[[0, 5]])[0])
    with pytest.raises(cm.CasemateError, match="was fitted to values of shape"):
        stage(x[:, :1])
    with pytest.raises(cm.CasemateError, match="takes images"):
        cm.Pipeline(nn.Linear(10, 2).double(), build_quick_purifier(id)).fit(
            (x[:, 0, 0], y), THREAT
        )
