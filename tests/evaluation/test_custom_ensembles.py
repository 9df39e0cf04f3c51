"""A user's ensemble is audited through its members, though it declares nothing."""

import pytest
import torch
from support.ensembles import AGGREGATORS, SIGNS, WIDTH, MisleadingEnsemble, X, Y

import casemate as cm
from casemate.data.batch import Batch
from casemate.models.classifier import Classifier
from casemate.models.surrogate.build import build_surrogates
from casemate.models.surrogate.heads import InnerLogits, list_member_heads


class DecimalRoundingStage(cm.defenses.Stage):
    gradient = "none"

    def purify(self, x):
        return (x * 1000).round() / 1000


@pytest.mark.parametrize("combine", AGGREGATORS.values(), ids=AGGREGATORS)
def test_build_surrogates_keeps_the_decision_and_leaves_out_each_member(combine):
    batch = Batch.of(X.clone().requires_grad_(), Y)
    is_rising = {}
    for surrogate in build_surrogates(
        Classifier(MisleadingEnsemble(combine), batch), batch
    ).surrogates:
        logits = surrogate.logits(batch)
        assert torch.equal(logits.argmax(1), Y)
        (gradient,) = torch.autograd.grad((logits[:, 1] - logits[:, 0]).sum(), batch.x)
        is_rising[surrogate.surrogate.head] = bool(gradient[0] @ SIGNS > 0)
    subsets = [InnerLogits(indices, is_soft_vote=True) for indices in ((1, 2), (0, 2), (0, 1))]
    assert [is_rising[head] for head in (None, *subsets)] == [False, False, False, True]


@pytest.mark.parametrize("combine", AGGREGATORS.values(), ids=AGGREGATORS)
def test_audit_breaks_an_ensemble_that_misleads_pgd(combine):
    model = MisleadingEnsemble(combine)
    assert (model(X + 0.1 * SIGNS).argmax(1) == 1).all()
    with pytest.warns(RuntimeWarning, match="misleading"):
        adversarial = cm.attack(model, X, Y, "linf:0.1", gradient="own", random_start=False)
    assert (model(adversarial).argmax(1) == 0).all()
    assert cm.audit(model, (X, Y), "linf:0.1", effort="quick").robust_accuracy == 0


@pytest.mark.parametrize("form", ["by key", "exact stage", "BPDA stage", "detector"])
def test_audit_finds_an_ensemble_inside_a_wrapper(form):
    mean = AGGREGATORS["one by one"]
    model, options = MisleadingEnsemble(mean), {}
    if form == "by key":
        model, options = (
            MisleadingEnsemble(lambda z: {"first": z[0], "vote": mean(z)}),
            {"select": "vote"},
        )
    elif form == "detector":
        clean = 0.5 + 0.002 * torch.randn(200, WIDTH), torch.zeros(200, dtype=torch.long)
        pipeline = cm.Pipeline(model, detect=lambda x: (x[:, 0] - x[:, 2]).abs().sub(0.3).relu())
        model = pipeline.fit(clean, calibration=clean)
    else:
        model = cm.Pipeline(
            model, purify=cm.defenses.Stage() if form == "exact stage" else DecimalRoundingStage()
        )
    assert cm.audit(model, (X, Y), "linf:0.1", effort="quick", **options).robust_accuracy == 0


def test_audit_finds_an_ensemble_behind_a_selector_function():
    model = MisleadingEnsemble(lambda z: (z[0], AGGREGATORS["one by one"](z)))
    report = cm.audit(model, (X, Y), "linf:0.1", effort="quick", select=lambda both: both[1])
    assert report.robust_accuracy == 0


def test_list_member_heads_leaves_no_member_out_of_a_large_ensemble():
    heads = list_member_heads(tuple(range(17)))
    assert {len(head.indices) for head in heads} == {1, 17}
