"""The threats to tables, against closed forms and enumeration."""

import json
from itertools import combinations, product

import pytest
import torch
from support.models import build_problem
from torch import nn

import casemate as cm
from casemate.attacks import Pgd
from casemate.attacks.tabular.column_search import ColumnAscent, ColumnSearch
from casemate.attacks.tabular.feature_addition import AddFeatures, AddRelaxed
from casemate.attacks.verification import generate_candidates, verify_candidates
from casemate.data.examples import InMemory
from casemate.data.tabular import TableSchema
from casemate.runs.record import _parse_threat_member, _serialise_threat
from casemate.runtime.randomness import Randomness
from casemate.threats import as_threat
from casemate.threats.tabular.add_only import AddOnly
from casemate.threats.tabular.columns import ByColumn, convert_lp_to_columns

SCHEMA = TableSchema(
    names=("age", "income", "job", "flag", "grade"),
    kinds=("integer", "number", "category", "binary", "integer"),
    categories=((), (), ("a", "b", "c"), (), ()),
    low=(20, -1000, 0, 0, 10),
    high=(60, 1000, 1, 1, 99),
    fill=(0,) * 5,
)
RULES = "columns:age=2.5:income=0..10%:job=any:flag=1:grade=any:age@..55:categorical=grade"
SCALE = torch.tensor([10, 300, 1, 1, 1, 1, 60])


def build_mixed_rows(count=40):
    columns = [
        torch.randint(20, 61, (count, 1)),
        2000 * torch.rand(count, 1) - 1000,
        nn.functional.one_hot(torch.randint(3, (count,)), 3),
        torch.randint(2, (count, 1)),
        torch.tensor([10, 20, 99])[torch.arange(count)[:, None] % 3],
    ]
    return torch.cat(columns, 1).float()


def build_table(x, y=None, schema=SCHEMA, classes=None):
    examples = InMemory(x, torch.arange(len(x)) % 2 if y is None else y, classes)
    examples.schema = schema
    return examples


def list_allowed_rows(row, most, incomes=2):
    """Enumerate the rows that RULES allows, with only `incomes` values of the income."""
    age, income = row[:2].tolist()
    ages = [a for a in range(int(age) - 2, int(age) + 3) if a <= max(55, age)]
    choices = ages, torch.linspace(income, income + 200, incomes).tolist(), range(3), (0, 1)
    rows = torch.tensor(
        [[a, i, *(job == torch.arange(3)).tolist(), f, g]
         for a, i, job, f, g in product(*choices, (10, 20, 99))]
    )  # fmt: skip
    return rows[(rows != row)[:, [0, 1, 5, 6]].sum(1) + (rows != row)[:, 2:5].any(1) <= most]


def list_additions(row, count):
    zeros = (row == 0).nonzero()[:, 0].tolist()
    sets = [list(indices) for size in range(count + 1) for indices in combinations(zeros, size)]
    return torch.stack([row.index_fill(0, torch.tensor(s, dtype=torch.long), 1) for s in sets])


def compute_worst_margins(model, candidates, y):
    with torch.no_grad():
        logits = [model(rows) for rows in candidates]
    others = (
        z.index_fill(1, c, -torch.inf).amax(1) - z[:, c] for z, c in zip(logits, y, strict=True)
    )
    return torch.stack([margins.max() for margins in others])


class ColumnScaledNet(nn.Sequential):
    def forward(self, x):
        return super().forward((x - x.new_tensor([40, 0, 0, 0, 0, 0, 40])) / SCALE.to(x))


def build_network(width, classes, kind=nn.Sequential):
    model = kind(nn.Linear(width, 24), nn.ReLU(), nn.Linear(24, classes)).eval()
    nn.init.normal_(model[0].weight)
    return model


@pytest.mark.parametrize("most", [2, 5])
@pytest.mark.parametrize("attack", [ColumnAscent(steps=1), ColumnSearch(steps=1, exhaustive=0)])
def test_column_attack_is_optimal_in_one_step_on_a_linear_model(attack, most):
    x, model = build_mixed_rows(), ColumnScaledNet(nn.Linear(7, 3))
    model[0].bias.data[0] += 20
    y = torch.zeros(len(x), dtype=torch.long)
    problem = build_problem(
        model, x, y, as_threat(f"{RULES}:most={most}").resolve_for_data(build_table(x))
    )
    exact = compute_worst_margins(model, [list_allowed_rows(row, most) for row in x], y)
    torch.testing.assert_close(
        verify_candidates(problem, generate_candidates(attack, problem)).margin, exact
    )


@pytest.mark.parametrize("most", [1, 5])
def test_tabular_region_renders_only_allowed_rows(most):
    x, model = build_mixed_rows(), build_network(7, 2, ColumnScaledNet)
    problem = build_problem(
        model,
        x,
        model(x).argmax(1),
        as_threat(f"{RULES}:most={most}").resolve_for_data(build_table(x)),
    )
    region, adversarial = problem.region, Pgd(steps=10).run(problem)
    noise = region.project(x + SCALE * torch.randn_like(x))
    for point in (
        adversarial,
        noise,
        region.sample(Randomness(0)),
        region.extreme(torch.randn_like(x)),
    ):
        assert region.contains(point).all()
        rows = region.render(point).x
        assert torch.equal(region.render(rows).x, rows) and not torch.equal(rows, x)
        for clean, row in zip(x, rows, strict=True):
            assert clean[1] <= row[1] <= clean[1] + 200.001
            row[1] = clean[1] + 200 * (row[1] != clean[1])
            assert ((list_allowed_rows(clean, most) - row).abs().amax(1) < 1e-3).any()
    assert not region.contains(x - 1).any()
    assert (
        verify_candidates(problem, adversarial).margin.mean()
        > verify_candidates(problem, x).margin.mean()
    )


@pytest.mark.parametrize("knowledge", ["white-box", "scores"])
def test_audit_under_columns_agrees_with_enumeration(knowledge):
    x, model = build_mixed_rows(), build_network(7, 3, ColumnScaledNet)
    y = model(x).argmax(1)
    exact = (
        compute_worst_margins(model, [list_allowed_rows(row, 1, incomes=40) for row in x], y) < 0
    )
    report = cm.audit(model, build_table(x, y), f"{RULES}:most=1", knowledge=knowledge)
    assert 0 < exact.sum() < len(x)
    assert report.robust.tolist() == exact.tolist()


def test_by_column_keeps_and_attacks_rows_beyond_the_training_range():
    threat = convert_lp_to_columns(torch.inf, 0.05, build_table(build_mixed_rows()))
    far = torch.tensor([[90, 5000, 0, 0, 0, 1, 0.0]])
    assert threat.resolve_for_data(build_table(far, schema=None)) == threat
    region = threat.around(build_table(far).take(torch.arange(1)))
    assert region.low.tolist() == [[88, 4900, 0, 0, 0, 1, 0]]
    assert region.high.tolist() == [[92, 5100, 0, 0, 0, 1, 4]]
    assert "3 of the 5 columns" in threat.describe() and "income by ±100" in threat.describe()
    assert threat.scaled(0.5).around(region.batch).high[0, :2].tolist() == [91, 5050]
    unlimited = convert_lp_to_columns(0, 2, build_table(build_mixed_rows())).around(region.batch)
    assert torch.equal(unlimited.render(far).x, far) and unlimited.max_changed == 2
    assert convert_lp_to_columns(torch.inf, 0.05, build_table(far, schema=None)) is None


@pytest.mark.parametrize("text", [RULES, "add-only:3:benign=0:editable=f*", "columns:5%:fixed=age"])
def test_table_threat_round_trips_through_text_and_a_run_record(text):
    threat = as_threat(text).resolve_for_data(build_table(build_mixed_rows()))
    assert str(threat) == text
    (stored,) = json.loads(json.dumps(_serialise_threat(threat), allow_nan=False))
    assert _parse_threat_member(**stored) == threat


def test_by_column_loads_from_a_file(tmp_path):
    (tmp_path / "r.yaml").write_text("budgets: {age: 2, income: [0, 5]}\nbounds: {age: [18, null]}")
    threat = ByColumn(budgets={"age": 2, "income": (0, 5)}, bounds={"age": (18, None)})
    assert as_threat(f"columns:@{tmp_path / 'r.yaml'}") == threat == as_threat(str(threat))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("columns:agee=2", "did you mean 'age'"),
        ("columns:age=-2", "Cannot read the budget"),
        ("columns:age=0.5", "lets no column change"),
        ("columns:job=1", "holds categories"),
        ("columns:1:age@9..1", "Cannot read the bounds"),
        ("columns:1:age", "KEY=VALUE"),
        ("columns:@absent.yaml", "Cannot read the threat from"),
        ("add-only:2", "other values in 'age'"),
        ("add-only:2:editable=age", "other values in 'age'"),
        ("add-only:2.5", "a name and a budget"),
        ("add-only:2:kind=x", "must be one of"),
    ],
)
def test_table_threat_error_names_the_invalid_part(text, message):
    with pytest.raises(cm.CasemateError, match=message):
        as_threat(text).resolve_for_data(build_table(build_mixed_rows()))


def build_binary_rows(count=60, width=12):
    return (torch.rand(count, width) < 0.3).float()


@pytest.mark.parametrize(
    ("classes", "header", "benign"),
    [
        (("B", "S"), "class", 0),
        (("Malware", "normal"), "class", 1),
        (("0", "1"), "label", 0),
        (("0", "1"), "is_legitimate", 1),
        (("-1", "1"), "label", None),
        (("cat", "dog"), "label", None),
    ],
)
def test_add_only_infers_the_benign_class_or_requires_it(classes, header, benign):
    x = build_binary_rows()
    schema = TableSchema(**vars(TableSchema.from_tensor(x)) | {"label": header})
    examples = build_table(x, schema=schema, classes=classes)
    if benign is None:
        with pytest.raises(cm.CasemateError, match="benign="):
            AddOnly(2).resolve_for_data(examples)
    option = "" if benign is not None else f":benign={classes[1]}"
    threat = as_threat(f"add-only:2{option}").resolve_for_data(examples)
    assert threat.mark_attackable(torch.arange(2)).tolist() == [benign != 0, benign == 0]


def test_add_only_rejects_several_malicious_classes():
    with pytest.raises(cm.CasemateError, match="one benign and one malicious"):
        AddOnly(2).resolve_for_data(build_table(build_binary_rows(), torch.arange(60) % 3, None))


@pytest.mark.parametrize("attack", [AddFeatures(), AddFeatures(keep_best=False), AddRelaxed()])
def test_feature_addition_is_optimal_on_a_linear_model_and_skips_benign_rows(attack):
    x, y, model = build_binary_rows(), torch.arange(60) % 2, nn.Linear(12, 2)
    model.bias.data[1] += 20
    problem = build_problem(
        model, x, y, AddOnly(3, fixed=[0, 1]).resolve_for_data(build_table(x, y, None))
    )
    result = verify_candidates(problem, generate_candidates(attack, problem))
    gains = ((model.weight[0] - model.weight[1]) * (1 - x)).clamp_min(0)[:, 2:]
    exact = verify_candidates(problem, x).margin + gains.topk(3).values.sum(1) * y
    torch.testing.assert_close(result.margin, exact.detach())
    assert torch.equal(result.inputs[y == 0], x[y == 0]) and (result.inputs >= x).all()
    for outside in (torch.ones_like(x), x.index_fill(1, torch.tensor(5), 0.5), x - 1):
        assert not problem.region.contains(outside).any()


@pytest.mark.parametrize(
    "options", [{}, {"knowledge": "scores"}, {"attack": ColumnSearch(exhaustive=0)}], ids=str
)
def test_audit_under_add_only_agrees_with_enumeration(options):
    x, model = build_binary_rows(120), build_network(12, 2)
    ones = torch.ones(120, dtype=torch.long)
    worst = compute_worst_margins(model, [list_additions(row, 3) for row in x], ones)
    model[2].bias.data[1] += worst.median() + 1e-3
    y = (torch.arange(120) % 3 > 0).long()
    report = cm.audit(model, (x, y), "add-only:3", **options)
    assert report.robust.tolist() == (worst <= worst.median())[y == 1].tolist()


def test_audit_enumeration_finds_an_isolated_adversarial_row():
    def model(x):
        return torch.stack([x[:, [2, 7, 11]].prod(1).round(), 0.5 + 0 * x[:, 0]], 1) * 4

    x, y = torch.zeros(2, 20), torch.ones(2, dtype=torch.long)
    audits = [cm.audit(model, (x, y), AddOnly(n, benign=0), knowledge="scores") for n in (2, 3)]
    assert [report.robust_accuracy for report in audits] == [1, 0]
