"""Training on tables, and auditing scikit-learn's classifiers."""

from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

import casemate as cm
from casemate.data.batch import Batch
from casemate.data.examples import InMemory
from casemate.data.reading import read_examples
from casemate.engine import Recipe, Session
from casemate.methods import Malware
from casemate.models.architectures.tabular import TableMlp
from casemate.models.classifier import Classifier
from casemate.models.estimators.adapter import EstimatorModule, get_estimator_classes, is_estimator
from casemate.threats.tabular.add_only import AddOnly
from casemate.threats.tabular.columns import ByColumn


def import_sklearn(module):
    return pytest.importorskip(f"sklearn.{module}")


def audit_estimator(estimator, data, threat):
    examples = read_examples(data, classes=get_estimator_classes(estimator))
    return cm.audit(EstimatorModule(estimator, examples), examples, threat, knowledge="scores")


def generate_apps(count=600):
    """Generate one feature that malware usually has, and several that only benign files have."""
    y = torch.arange(count) % 2
    rates = torch.tensor([[0.05] + [0.7] * 5 + [0.3] * 10, [0.95] + [0.0] * 5 + [0.3] * 10])
    return (torch.rand(count, 16) < rates[y]).float(), y


def build_malware_session(method, model):
    examples = InMemory(*generate_apps(64))
    classifier = Classifier(model, examples.spread())
    recipe = Recipe(method=method, epochs=1, batch_size=16)
    return Session(classifier, examples, examples, AddOnly(2).resolve_for_data(examples), recipe)


def test_malware_hardens_without_calling_everything_malicious():
    data, (x, y) = generate_apps(), generate_apps(200)
    options = {"model_options": {"width": 32}, "epochs": 4, "optimiser": "adamw"}
    plain, hardened = (
        cm.harden("table-mlp", data, "add-only:3", method=method, learning_rate=0.02, **options)
        for method in ("standard", "malware")
    )
    assert (hardened.model(x).argmax(1) == y).float().mean() > 0.9
    before, after = (cm.audit(run.model, (x, y), run.threat) for run in (plain, hardened))
    assert before.robust_accuracy < 0.2 and after.robust_accuracy > 0.8


def test_malware_validation_counts_the_benign_rows():
    model = nn.Linear(16, 2)
    model.bias.data[1] = 100
    session = build_malware_session(Malware(), model)
    assert session.method.validate(session) == {"clean": 0.5, "robust": 0.5, "caught": 1}


@pytest.mark.parametrize("selection", ["kernel", "distance", "random"])
def test_malware_selects_a_fraction_of_the_copies(selection):
    session = build_malware_session(Malware(share=0.5, selection=selection), nn.Linear(16, 2))
    batch = Batch.of(torch.tensor([[1.0] * 4, *[[0.0] * 4] * 2]), torch.tensor([0, 1, 1]))
    copies = batch.with_inputs(torch.tensor([[1.0] * 4, [1, 0, 0, 0], [1, 1, 1, 0]]))
    chosen = session.method.select_copies(session, batch, copies).tolist()
    assert not chosen[0] and sum(chosen) == 1 and (chosen[2] or selection == "random")


def test_table_mlp_learns_equally_in_any_units():
    x = torch.randn(400, 3)
    y, accuracies = (x[:, 0] > x[:, 1]).long(), []
    for rows in (x, x * torch.tensor([1e6, 1e-4, 1]) + torch.tensor([3e6, 0, -500])):
        torch.manual_seed(0)
        model = TableMlp((3,), 2, width=32)
        model.fit_scaler(InMemory(rows, y))
        run = cm.harden(model, (rows, y), ByColumn("1%"), epochs=3, optimiser="adamw")
        accuracies.append((run.model(rows).argmax(1) == y).float().mean())
    assert min(accuracies) > 0.9


@pytest.mark.parametrize("labels", [(0, 1), (2, 5), ("no", "yes"), (False, True)], ids=str)
def test_audit_of_a_linear_estimator_matches_its_closed_form(labels):
    x = torch.randn(60, 12).numpy() * 50
    y = np.array(labels)[(x[:, :6].sum(1) > 0).astype(int)]
    model = import_sklearn("linear_model").LogisticRegression(alpha=1e3).fit(x, y)
    signed = model.decision_function(x) * np.where(y == labels[1], 1, -1)
    exact = signed > 10 * np.abs(model.coef_).sum()
    assert is_estimator(model) and 0 < exact.sum() < 60
    assert audit_estimator(model, (x, y), "columns:10").robust.tolist() == exact.tolist()


def test_audit_of_a_forest_matches_the_enumeration_of_its_cells():
    x = torch.randn(140, 3).numpy()
    y = (x[:, 0] * x[:, 1] > 0).astype(int) + (x[:, 2] > 1)
    model = (
        import_sklearn("ensemble").RandomForestClassifier(5, max_depth=4, random_state=0).fit(x, y)
    )
    trees = [tree.tree_ for tree in model.estimators_]
    cuts = [np.concatenate([t.threshold[t.feature == i] for t in trees]) + 1e-5 for i in range(3)]
    exact = []
    for row, label in zip(x[:40], y[:40], strict=True):
        values = [[v - 0.3, *c[abs(c - v) < 0.3]] for v, c in zip(row, cuts, strict=True)]
        exact.append(bool((model.predict(list(product(*values))) == label).all()))
    assert 0 < sum(exact) < 40
    assert audit_estimator(model, (x[:40], y[:40]), "columns:0.3").robust.tolist() == exact


def test_estimator_caller_selects_the_columns_of_a_file_by_name(tmp_path):
    frame = pytest.importorskip("pandas").DataFrame(
        {"pay": torch.randint(100, (40,)).numpy(), "job": ["b", "a"] * 20}
    )
    y = np.where(frame.pay + 30 * (frame.job == "a") > 60, 1, -1)
    encoder = import_sklearn("preprocessing").OneHotEncoder(), ["job"]
    columns = import_sklearn("compose").make_column_transformer(encoder, remainder="passthrough")
    tree = import_sklearn("tree").DecisionTreeClassifier(random_state=0)
    model = import_sklearn("pipeline").make_pipeline(columns, tree).fit(frame, y)
    frame.assign(label=y)[["label", "job", "pay"]].to_csv(tmp_path / "t.csv")
    exact = model.predict(frame.assign(job=["a", "b"] * 20)) == y
    assert (
        audit_estimator(model, tmp_path / "t.csv", "columns:job=any").robust.tolist()
        == exact.tolist()
    )
    assert audit_estimator(model, (frame, y), "columns:job=any").robust.tolist() == exact.tolist()
    with pytest.raises(cm.CasemateError, match="takes the column 'pay'"):
        audit_estimator(model, (frame[["job"]], y), "columns:job=any")


def test_estimator_module_follows_predict_where_scores_tie_or_are_absent():
    x, y = torch.randn(30, 2), torch.arange(30) % 3
    voters = [("tree", import_sklearn("tree").DecisionTreeClassifier())]
    for model in (
        import_sklearn("dummy").DummyClassifier(strategy="prior"),
        import_sklearn("ensemble").VotingClassifier(voters),
        import_sklearn("svm").SVC(decision_function_shape="ovo"),
    ):
        with pytest.raises(cm.CasemateError, match="not a fitted"):
            EstimatorModule(model)
        top = EstimatorModule(model.fit(x.numpy(), y.numpy()))(x).topk(2)
        assert top.indices[:, 0].tolist() == model.predict(x.numpy()).tolist()
        assert (top.values[:, 0] > top.values[:, 1]).all()
    assert not is_estimator(nn.Linear(2, 2))
