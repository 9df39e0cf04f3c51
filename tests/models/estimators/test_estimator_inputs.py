"""An estimator gets the user's own rows, in which only attacked cells differ."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import casemate as cm
from casemate.data.reading import read_examples
from casemate.models.architectures.tabular import TableMlp
from casemate.models.estimators.adapter import build_table_request

pytest.importorskip("sklearn")

from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

ROW_COUNT = 48
ODD_NAMES = ["NO", "Index", "store_id", " padded", "two words", "é%", "Unnamed: 0", "set", "a.b"]
WORDS = [[" a", "a", "a ", "A"], ["01", "1", "1.0", "2"], ["NA", "?", "", "None"], ["yes", "no"]]


def generate_frame(generator, has_strings):
    """Columns of every dtype, in random order under odd names, and labels that depend on them."""

    def add_missing(series):
        return series.mask(generator.random(ROW_COUNT) < 0.2)

    def choose_words():
        return generator.choice(WORDS[generator.integers(len(WORDS))], ROW_COUNT)

    numbers = generator.normal(size=(3, ROW_COUNT))
    integers = generator.integers(0, 120, (3, ROW_COUNT))
    columns = [
        add_missing(pd.Series(numbers[0])),
        pd.Series(1e9 + numbers[1]),
        pd.Series(numbers[2], dtype="float32"),
        pd.Series(integers[0], dtype="int8"),
        add_missing(pd.Series(integers[1], dtype="Int64")),
        pd.Series(2**60 + integers[2]),
        pd.Series(numbers[0] > numbers[1]),
        add_missing(pd.Series(choose_words(), dtype="category")),
        pd.Series(pd.Categorical(10 * (integers[0] % 3), [20, 0, 10])),
    ]
    if has_strings:
        columns += [
            add_missing(pd.Series(choose_words(), dtype=str)),
            add_missing(pd.Series(choose_words(), dtype=object)),
            add_missing(pd.Series(numbers[1] > 0, dtype="boolean")),
            add_missing(pd.Series(pd.to_datetime(integers[2] * 10**15 + 1, utc=True))),
        ]
    signal = numbers[0] + numbers[2] + columns[0].isna() + columns[7].cat.codes % 2
    names = [*ODD_NAMES, "x1", "X1", "text", "label"][: len(columns)]
    order = generator.permutation(len(columns))
    frame = pd.DataFrame({name: columns[index] for name, index in zip(names, order, strict=True)})
    frame.index = generator.permutation(ROW_COUNT) + 100
    return frame, (signal > signal.median()).to_numpy(int)


def build_pipeline():
    numeric = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    as_strings = FunctionTransformer(lambda frame: frame.map(repr))
    words = make_pipeline(as_strings, OneHotEncoder(handle_unknown="ignore"))
    columns = make_column_transformer(
        (numeric, make_column_selector(dtype_include="number")),
        (words, make_column_selector(dtype_exclude="number")),
    )
    return make_pipeline(columns, LogisticRegression())


class RuleEstimator:
    """Has only `predict`, which depends on the exact value and type of every cell."""

    def predict(self, frame):
        cells = frame.astype(object).map(repr).sum(axis=1)
        return cells.map(lambda text: sum(text.encode()) // 64 % 2).to_numpy()


def fit_estimator(kind, frame, labels):
    if kind == "rules":
        return RuleEstimator()
    if kind == "xgboost":
        model = pytest.importorskip(kind).XGBClassifier(n_estimators=5, enable_categorical=True)
    elif kind == "lightgbm":
        options = {"min_child_samples": 3, "min_data_per_group": 3, "verbose": -1}
        model = pytest.importorskip(kind).LGBMClassifier(n_estimators=5, **options)
    elif kind == "histogram":
        model = HistGradientBoostingClassifier(max_iter=5, min_samples_leaf=3)
    else:
        return build_pipeline().fit(frame, labels)
    return model.set_params(**({} if kind == "histogram" else {"n_jobs": 1})).fit(frame, labels)


def find_changes(clean, attacked):
    return clean.astype(object).map(repr) != attacked.astype(object).map(repr)


SHORT_SEARCH = cm.attacks.ColumnSearch(steps=1, jumps=2, levels=2, exhaustive=0)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", ["xgboost", "lightgbm", "histogram", "pipeline", "rules"])
def test_audit_of_an_estimator_agrees_with_its_predict(kind, seed):
    generator = np.random.default_rng([seed, len(kind)])
    frame, labels = generate_frame(generator, has_strings=kind in ("pipeline", "rules"))
    if kind == "lightgbm":  # It rejects a colon in a column name.
        frame = frame.rename(columns={"Unnamed: 0": "Unnamed"})
    model, original = fit_estimator(kind, frame, labels), frame.copy()
    numeric = frame.select_dtypes("number").columns
    free = frame.select_dtypes(["category", "object", "str"]).columns
    threat = cm.ByColumn("20%", budgets=dict.fromkeys(free, "any"), fixed=[numeric[0]])

    report = cm.audit(model, (frame, labels), threat, attack=SHORT_SEARCH, effort="quick")

    assert report._record.examples.predicted == model.predict(frame).tolist()
    attacked = report.adversarial
    is_broken = (model.predict(frame) == labels) & ~report.robust.numpy()
    assert is_broken.any() and (model.predict(attacked) != labels)[is_broken].all()
    assert attacked.dtypes.equals(frame.dtypes) and attacked.index.equals(frame.index)
    changed = find_changes(frame, attacked)
    assert not changed.drop(columns=[*numeric[1:], *free]).any(axis=None)
    assert attacked[numeric].isna().equals(frame[numeric].isna())
    pd.testing.assert_frame_equal(frame, original)


class RecordingEstimator:
    """Records every argument of `predict`, which returns whether the first column exceeds 5."""

    classes_ = np.array([0, 1])

    def __init__(self):
        self.arguments = []

    def predict(self, rows):
        self.arguments.append(rows)
        return (np.asarray(rows)[:, 0] > 5).astype(int)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "uint8", "object"])
def test_estimator_caller_keeps_the_dtype_and_fixed_cells_of_an_array(dtype):
    second = {
        "float32": np.nan,
        "float64": np.inf,
        "int64": 2**60 + 1,
        "uint8": 255,
        "object": " a",
    }
    x = np.array([[n, second[dtype] if n % 2 else 3] for n in range(12)], dtype)
    model, labels = RecordingEstimator(), np.arange(12) > 5
    report = cm.audit(model, (x, labels), "columns:0=2", effort="quick")
    assert report.robust.tolist() == [n not in (4, 5, 6, 7) for n in range(12)]
    assert {rows.dtype for rows in model.arguments} == {x.dtype}
    assert any(list(map(repr, rows[:, 1])) == list(map(repr, x[:, 1])) for rows in model.arguments)


def test_apply_changes_keeps_large_integers_exact_and_small_ones_in_their_dtype():
    frame = pd.DataFrame({"big": [2**60 + 1, 5], "small": np.array([250, 3], "uint8")})
    frame["tags"], frame["sparse"] = [[1], [2, 3]], pd.arrays.SparseArray([0, 7])
    examples = read_examples((frame, [0, 1]), schema=build_table_request(RuleEstimator()))
    indices = torch.arange(2)
    attacked = examples.table.apply_changes(indices, examples.load_inputs(indices) + 1024)
    expected = frame.assign(big=[2**60 + 1025, 1029], small=np.array([255, 255], "uint8"))
    expected["sparse"] = pd.arrays.SparseArray([1024, 1031])
    pd.testing.assert_frame_equal(attacked, expected)


@pytest.mark.parametrize("is_stripped", [False, True])
def test_read_examples_parses_a_csv_as_for_the_estimators_training(tmp_path, is_stripped):
    lines = [f"{n % 7 if n % 5 else ''},{[' pilot', ' clerk'][n % 2]},{n % 2}" for n in range(30)]
    (tmp_path / "t.csv").write_text("\n".join(["user_id,job,label", *lines, "", ""]))
    frame = pd.read_csv(tmp_path / "t.csv", skipinitialspace=is_stripped)
    encoder = OneHotEncoder(handle_unknown="ignore"), ["job"]
    columns = make_column_transformer(encoder, remainder="passthrough")
    model = make_pipeline(columns, DecisionTreeClassifier()).fit(frame.iloc[:, :2], frame.label)
    examples = read_examples(tmp_path / "t.csv", schema=build_table_request(model))
    pd.testing.assert_frame_equal(examples.table.frame, frame)
    report = cm.audit(model, tmp_path / "t.csv", "columns:job=any", effort="quick")
    assert (report.clean_accuracy, report.robust_accuracy) == (1, 0)


def test_estimator_caller_converts_a_frame_to_dummies_or_an_array():
    frame = pd.DataFrame({"hours": np.arange(20.5), "job": ["a", "b", "c"] * 7})
    labels, dummies = (frame.job == "b").to_numpy(int), pd.get_dummies(frame)
    for features in (dummies, dummies.to_numpy(float)):
        model = DecisionTreeClassifier().fit(features, labels)
        report = cm.audit(model, (frame, labels), "columns:job=any", effort="quick")
        assert (report.clean_accuracy, report.robust_accuracy) == (1, 0)


def test_estimator_caller_reports_a_failure_on_missing_cells():
    frame, labels = pd.DataFrame({"hours": np.arange(12.0)}), np.arange(12) > 5
    model = LogisticRegression().fit(frame, labels)
    with pytest.raises(cm.CasemateError, match=r"predict fails on the data .*NaN"):
        cm.audit(model, (frame.where(frame != 5), labels), "columns:1")


class MissingIndicator(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, x):
        score = (x[:, 0] - 1e9).nan_to_num(nan=50) * self.weight
        return torch.stack([-score, score], 1)


def test_audit_passes_nan_and_float64_to_a_module():
    frame = pd.DataFrame({"amount": [np.nan, 1e9 - 3.5, 1e9 - 0.5] * 4})
    report = cm.audit(MissingIndicator(), (frame, [1, 0, 0] * 4), "columns:1", effort="quick")
    assert report.clean_accuracy == 1
    assert report.robust.tolist() == [True, True, False] * 4


def test_table_mlp_imputes_as_its_schema_does():
    frame = pd.DataFrame({"hours": [1.5, np.nan, 9, 4], "job": ["a", None, "b", "b"]})
    with pytest.warns(UserWarning, match="Missing cells"):
        examples = read_examples((frame, [0, 1, 0, 1]))
    model = TableMlp((3,), 2, width=4)
    model.fit_scaler(examples)
    assert model(torch.full((1, 3), torch.nan)).equal(
        model(examples.load_inputs(torch.tensor([1])))
    )


@pytest.mark.parametrize(
    ("threat", "severity"),
    [("linf:0.1", "critical"), ("columns:10%:fixed=count", None), ("columns:10%:count=1", None)],
)
def test_audit_flags_a_budget_that_cannot_move_the_deciding_column(threat, severity):
    frame = pd.DataFrame({"count": np.arange(40) % 4, "noise": np.linspace(0, 1, 40)})
    labels = (frame["count"] > 1).to_numpy(int)
    model = DecisionTreeClassifier().fit(frame, labels)
    report = cm.audit(model, (frame, labels), threat, effort="quick")
    assert {f.id: f.severity for f in report.findings}.get("immovable-columns") == severity


def test_audit_flags_an_unsearchable_column_unless_it_is_fixed():
    class TagCounter:
        def predict(self, frame):
            return frame.tags.map(len).to_numpy()

    frame, labels = pd.DataFrame({"hours": np.arange(20) / 3, "tags": [[], [1]] * 10}), [0, 1] * 10
    for threat, severity in (("columns:1", "critical"), ("columns:1:fixed=tags", None)):
        report = cm.audit(TagCounter(), (frame, labels), threat, attack=SHORT_SEARCH)
        assert report.clean_accuracy == 1
        assert {f.id: f.severity for f in report.findings}.get("immovable-columns") == severity
    with pytest.raises(cm.CasemateError, match="'tags' holds lists"):
        cm.audit(TagCounter(), (frame, labels), "columns:tags=any")


def test_audit_flags_rows_whose_only_free_cell_is_missing():
    frame = pd.DataFrame({"hours": [np.nan, 1.5, 2.5, np.nan] * 5})
    labels = frame.hours.isna().to_numpy(int)
    model = DecisionTreeClassifier().fit(frame, labels)
    report = cm.audit(model, (frame, labels), "columns:0.1", effort="quick")
    assert {f.id: f.severity for f in report.findings}["out-of-reach"] == "warning"
    assert report.untested.tolist() == frame.hours.isna().tolist()


def test_attack_and_save_examples_return_data_frames(tmp_path):
    frame, labels = generate_frame(np.random.default_rng(0), has_strings=True)
    model = fit_estimator("pipeline", frame, labels)
    attacked = cm.attack(model, frame, labels, "columns:20%", attack=SHORT_SEARCH)
    assert attacked.dtypes.equals(frame.dtypes) and attacked.index.equals(frame.index)
    assert model.score(attacked, labels) < model.score(frame, labels)

    saved = cm.save_examples(model, (frame, labels), "columns:20%", tmp_path, attack=SHORT_SEARCH)
    entries = json.loads((tmp_path / "examples.json").read_text())["examples"]
    indices = [entry["index"] for entry in entries]
    assert indices and saved.rows.dtypes.equals(frame.dtypes)
    assert (model.predict(saved.rows) != labels[indices]).all()
    changed = find_changes(frame.iloc[indices], saved.rows).to_numpy()
    assert [entry["changed"] for entry in entries] == [frame.columns[c].tolist() for c in changed]
