from contextlib import ExitStack
from dataclasses import dataclass

import pytest
import torch
from support.models import build_linear_task
from torch import nn

import casemate as cm
from casemate.data.batch import Batch
from casemate.models.classifier import Classifier
from casemate.models.stages import Stage
from casemate.models.surrogate.build import build_surrogates


class ClassOneThreat(cm.Linf):
    def mark_attackable(self, targets):
        return targets == 1


def test_audit_covers_only_the_examples_that_the_threat_applies_to(tmp_path):
    model, x, y = build_linear_task()
    attackable_count = int((y == 1).sum())
    report = cm.audit(model, (x, y), ClassOneThreat(0.01), effort="quick", limit=5, out=tmp_path)
    assert report.outcome.labels.tolist() == [1] * 5
    for text in (cm.Report.load(tmp_path).summary(), (tmp_path / "report.html").read_text()):
        assert f"{len(y) - attackable_count} other examples, left out" in " ".join(text.split())
    assert (
        cm.save_examples(model, (x, y), ClassOneThreat(0.1), tmp_path / "files").attacked
        == attackable_count
    )
    with pytest.raises(cm.CasemateError, match="applies to none"):
        cm.audit(model, (x[y != 1], y[y != 1]), ClassOneThreat(0.01))


@dataclass(eq=False, kw_only=True)
class LargeFlipStage(Stage):
    def __post_init__(self):
        self.weight = nn.Parameter(torch.zeros(10_000))

    def purify(self, x):
        return x.flip(-1)


def test_build_surrogates_finds_the_classifier_behind_a_larger_purifier():
    model, x, y = build_linear_task()
    pipeline, batch = cm.Pipeline(model, LargeFlipStage()), Batch.of(x, y)
    with ExitStack() as stack:
        last = build_surrogates(Classifier(pipeline, batch), batch, stack).surrogates[-1]
        assert last.surrogate.is_undefended
        torch.testing.assert_close(last.replace_surrogate(is_aligned=False).logits(batch), model(x))
