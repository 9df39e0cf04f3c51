"""An eps or a mask for each feature or example, and threats that are read from YAML."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import casemate as cm
from casemate.data.batch import Batch
from casemate.data.examples import InMemory, Splits
from casemate.methods import Method
from casemate.threats import Snr, as_threat

GENERATOR = torch.Generator().manual_seed(0)
INPUTS = 0.3 + 0.4 * torch.rand(40, 6, generator=GENERATOR)
WEIGHT = torch.tensor([1.0, -1, 2, -2, 3, -3])
LABELS = (INPUTS @ WEIGHT > 0).long()
FEATURE_EPS = torch.tensor([0.2, 0.1, 0, 1e-4, 0.01, 0.02])
EXAMPLE_EPS = 0.1 * torch.rand(40, generator=GENERATOR)
EXAMPLE_MASK = torch.rand(40, 6, generator=GENERATOR) > 0.5
# Each threat, and how far it lets each value move.
THREATS = {
    "feature eps": (cm.Linf(FEATURE_EPS.tolist()), FEATURE_EPS),
    "example eps": (cm.Linf(EXAMPLE_EPS.numpy()), EXAMPLE_EPS[:, None]),
    "example mask": (cm.Linf(0.1, mask=EXAMPLE_MASK), 0.1 * EXAMPLE_MASK),
    "both": (cm.Linf(EXAMPLE_MASK * FEATURE_EPS), EXAMPLE_MASK * FEATURE_EPS),
}
for_each_threat = pytest.mark.parametrize(("threat", "limit"), THREATS.values(), ids=THREATS)


def build_model():
    model = nn.Linear(6, 2, bias=False)
    model.weight.data = torch.stack([-WEIGHT, WEIGHT]) / 2
    return model


def compute_robust_mask(limit):
    return (INPUTS @ WEIGHT).abs() > (limit * WEIGHT.abs()).sum(-1)


@pytest.mark.parametrize("convert", [torch.tensor, np.float32, np.float64, np.array])
def test_threat_converts_a_tensor_or_numpy_scalar_to_a_number(convert):
    for threat_class, value in [
        (cm.Linf, 0.06),
        (cm.Linf, 8 / 255),
        (cm.L0, 3),
        (cm.Flow, 0.1),
        (Snr, 30),
    ]:
        assert threat_class(convert(value)) == threat_class(value)
    assert cm.Patch(torch.tensor(3)) == cm.Patch(3)


@for_each_threat
def test_audit_with_array_options_finds_exactly_the_robust_examples(threat, limit, tmp_path):
    expected = compute_robust_mask(limit)
    loader = DataLoader(TensorDataset(INPUTS, LABELS), batch_size=7, shuffle=True)
    report = cm.audit(build_model(), loader, threat, effort="quick", batch_size=7, out=tmp_path)
    assert 0 < expected.sum() < 40 and report.reliable
    assert report.robust_accuracy == pytest.approx(float(expected.float().mean()))
    assert cm.Report.load(tmp_path).summary() == report.summary()


def test_linf_describe_states_the_eps_range_and_the_mask():
    description = cm.Linf(torch.tensor([2, 8]) / 255, mask=[True, False]).describe()
    assert "from 2/255 to 8/255. A mask allows this on 50% of the values." in description


@pytest.mark.parametrize("example_count", [40, 20])
def test_per_example_eps_follows_its_examples_through_subsets(example_count):
    indices = torch.randperm(40, generator=torch.Generator().manual_seed(0))[:example_count]
    is_robust = torch.arange(40) % 2 == 0
    # The margin decides, so a row that is given to another example changes the result.
    eps = (INPUTS @ WEIGHT).abs() / WEIGHT.abs().sum() * torch.where(is_robust, 0.98, 1.02)
    examples = InMemory(INPUTS, is_robust.long()).subset(indices)
    threat = cm.Linf(eps[indices]).resolve_for_data(examples)
    subset = examples.subset(torch.tensor([7, 3, 11]))
    region = threat.resolve_for_data(subset).scaled(2).around(subset.take(torch.tensor([2, 0])))
    torch.testing.assert_close(region.radius, 2 * eps[indices[[11, 7]]])
    for factor, expected in ((0.98, 1), (1.02, 0)):
        threat = cm.Linf((INPUTS @ WEIGHT).abs() / WEIGHT.abs().sum() * factor)
        options = {"limit": example_count - 9, "effort": "quick"}
        assert (
            cm.audit(build_model(), (INPUTS, LABELS), threat, **options).robust_accuracy == expected
        )


@for_each_threat
def test_attack_uses_each_limit_and_exceeds_none(threat, limit):
    adversarial = cm.attack(build_model(), INPUTS, LABELS, threat, batch_size=7)
    assert ((adversarial - INPUTS).abs() <= limit + 1e-6).all()
    assert torch.equal((adversarial @ WEIGHT > 0) == LABELS, compute_robust_mask(limit))


@pytest.mark.parametrize("threat_class", [cm.L2, cm.L1, cm.L0])
def test_other_norms_accept_per_example_eps_but_reject_per_feature_eps(threat_class):
    eps, batch = torch.arange(40) % 3, Batch.of(INPUTS, LABELS)
    assert torch.equal(threat_class(eps).scaled(2).around(batch).radius, 2.0 * eps)
    with pytest.raises(cm.CasemateError, match="a total over all features"):
        threat_class(eps[:6]).around(batch)


def test_harden_uses_each_examples_eps_in_training_and_validation(tmp_path):
    radii = []

    class RadiusRecordingMethod(Method):
        def perturb(self, session, batch):
            for split_batch in (batch, *session.validation_batches()):
                indices = torch.cdist(split_batch.x, INPUTS).argmin(1)
                radii.append((session.full_threat.around(split_batch).radius, EXAMPLE_EPS[indices]))
            return batch

    data, threat = (INPUTS, LABELS), cm.Linf(EXAMPLE_EPS)
    cm.harden(build_model(), data, threat, method=RadiusRecordingMethod(), epochs=2, out=tmp_path)
    assert radii and all(torch.equal(*pair) for pair in radii)
    # The rows belong to the training data, so the run must not apply them to other data.
    assert cm.open_run(tmp_path, build_model()).threat is None
    splits = Splits(*(InMemory(*data) for _ in range(3)))
    with pytest.raises(cm.CasemateError, match="none for the validation split"):
        cm.harden(build_model(), splits, threat)


def test_run_stores_a_per_feature_eps(tmp_path):
    cm.harden(build_model(), (INPUTS, LABELS), cm.Linf(FEATURE_EPS), epochs=1, out=tmp_path)
    assert torch.equal(cm.open_run(tmp_path, build_model()).threat.eps, FEATURE_EPS.double())


@pytest.mark.parametrize(
    ("build_threat", "example_count", "message"),
    [
        (lambda: cm.Linf(EXAMPLE_EPS), 30, r"shape \(40,\), and the data has 30 examples"),
        (lambda: cm.Linf(FEATURE_EPS), 6, r"\(6, 1\) for one for each example, or \(1, 6\)"),
        (lambda: cm.Linf(0.1, mask=EXAMPLE_MASK[:, :5]), 40, r"mask has shape \(40, 5\)"),
        (lambda: cm.Linf(0.1, bounds=(0, INPUTS + 1)), 40, "bounds have a row for each example"),
        (lambda: cm.Linf([0.1, -0.1]), 40, "eps must be .*, got -0.1"),
        (lambda: cm.Linf([0.1, np.nan]), 40, "eps must be .*, got nan"),
        (lambda: cm.Linf([0.1, 8]), 40, "8/255"),
        (lambda: cm.L0([1, 1.5]), 40, "must be an integer .*, got 1.5"),
    ],
)
def test_audit_rejects_an_invalid_or_ambiguous_array(build_threat, example_count, message):
    with pytest.raises(cm.CasemateError, match=message):
        cm.audit(build_model(), (INPUTS[:example_count], LABELS[:example_count]), build_threat())


def test_certify_and_adversarial_loss_reject_a_row_for_each_example():
    with pytest.raises(cm.CasemateError, match=r"radius must be .*, got tensor"):
        cm.certify(build_model(), (INPUTS, LABELS), radius=EXAMPLE_EPS)
    with pytest.raises(cm.CasemateError, match="for each example"):
        cm.AdversarialLoss("pgd-at", cm.Linf(EXAMPLE_EPS))(build_model(), INPUTS, LABELS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"eps: 0.1\nmask:\n\t- 1\n", "line 3 .*has a tab"),
        (b"eps: 0.1\nmask: [1, 0\nbounds: [0, 1]\n", "line 3 .*from line 2"),
        (b"eps: 0.1\neps: 0.2\n", "line 2 .*'eps' is given twice"),
        (b"eps: 0.1\n# caf\xe9\n", "line 2 .*not UTF-8"),
    ],
)
def test_as_threat_reports_the_line_of_a_yaml_error(tmp_path, content, message):
    (tmp_path / "threat.yaml").write_bytes(content)
    with pytest.raises(cm.CasemateError, match=message):
        as_threat(f"linf:@{tmp_path}/threat.yaml")


def test_as_threat_reads_exponents_from_a_file(tmp_path):
    (tmp_path / "threat.json").write_text('{"eps": [1e-05, 0.1]}')
    assert as_threat(f"linf:@{tmp_path}/threat.json").eps.tolist() == [1e-5, 0.1]
