"""An estimator gets the categories that it was fitted to, although a CSV file has no dtypes."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.sparse import csr_matrix

import casemate as cm
from casemate.data.reading import read_examples
from casemate.models.estimators.adapter import EstimatorModule, build_table_request

pytest.importorskip("sklearn")

from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

CATEGORIES = {
    "missing-words": ["None", "NA", "EU"],
    "zero-padded": ["01", "1", "02"],
    "numeric-subset": ["1.1", "1.10", "3+"],
    "integers": [30, 10, 20],
    "missing-integers": [30, 10, None],
}


def fit_estimator(kind, frame, labels):
    tree = DecisionTreeClassifier(random_state=0)
    if kind == "dummies":
        return tree.fit(pd.get_dummies(frame, columns=["code"], dummy_na=True), labels)
    if kind in ("xgboost", "lightgbm", "ordered"):
        code = pd.Categorical(frame.code.convert_dtypes().tolist(), ordered=kind == "ordered")
        if kind == "xgboost":
            model = pytest.importorskip(kind).XGBClassifier(enable_categorical=True)
        else:
            model = pytest.importorskip("lightgbm").LGBMClassifier(min_child_samples=1, verbose=-1)
        return model.set_params(n_estimators=10, n_jobs=1).fit(frame.assign(code=code), labels)
    steps = {
        "one-hot": [],
        "imputed": [SimpleImputer(strategy="constant")],
        "derived": [FunctionTransformer(lambda columns: columns.map(repr))],
    }[kind]
    encoder = make_pipeline(*steps, OneHotEncoder(handle_unknown="ignore"))
    columns = make_column_transformer((encoder, ["code"]), remainder="passthrough")
    return make_pipeline(columns, tree).fit(frame, labels)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(
            (kind, name)
            for kind in ("one-hot", "imputed", "dummies", "xgboost", "lightgbm")
            for name in CATEGORIES
        ),
        ("ordered", "integers"),
        ("derived", "integers"),
    ],
)
def test_estimator_module_maps_csv_cells_to_fitted_categories(tmp_path, kind, name):
    indices = np.arange(90) % 3
    frame = pd.DataFrame({"hours": 0.5, "code": [CATEGORIES[name][i] for i in indices]})
    labels = (indices == 0).astype(int)
    model = fit_estimator(kind, frame, labels)
    frame.assign(label=labels)[indices < 2][:12].to_csv(tmp_path / "t.csv", index=False)
    examples = read_examples(tmp_path / "t.csv", schema=build_table_request(model))
    estimator, batch = EstimatorModule(model, examples), examples.take(torch.arange(12))
    assert estimator(batch.x, batch).argmax(1).tolist() == [1, 0] * 6
    # Each row takes its neighbour's category, as an attack would write it.
    assert estimator(batch.x.roll(1, 0), batch).argmax(1).tolist() == [0, 1] * 6


def test_estimator_module_keeps_the_dtype_of_narrow_integer_categories(tmp_path):
    labels = np.arange(40) % 2
    frame = pd.DataFrame({"hours": 0.5, "code": pd.Categorical(labels.astype("int8"))})
    model = pytest.importorskip("xgboost").XGBClassifier(enable_categorical=True, n_jobs=1)
    model.set_params(n_estimators=5).fit(frame, labels)
    frame.assign(label=labels).to_csv(tmp_path / "t.csv", index=False)
    for data in ((frame, labels), tmp_path / "t.csv"):
        report = cm.audit(model, data, "columns:code=any", effort="quick")
        assert (report.clean_accuracy, report.robust_accuracy) == (1, 0)


def test_estimator_module_includes_missing_cells_in_integer_dummies():
    frame = pd.DataFrame({"hours": 0.5, "code": [1, 2, None] * 4})
    labels = frame.code.isna().to_numpy(int)
    model = fit_estimator("dummies", frame, labels)
    assert cm.audit(model, (frame, labels), "columns:hours=1", effort="quick").clean_accuracy == 1


def test_audit_rejects_a_blank_cell_that_matches_two_categories(tmp_path):
    frame, labels = pd.DataFrame({"hours": 0.5, "code": ["", None, "a"] * 4}), [0, 1, 1] * 4
    frame.assign(label=labels).to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(cm.CasemateError, match=r"Line 2 .* empty string"):
        cm.audit(fit_estimator("one-hot", frame, labels), tmp_path / "t.csv", "columns:code=any")


@pytest.mark.parametrize("threat", ["columns:code=any", "columns:code=any:categorical=code"])
def test_audit_attacks_category_codes_that_float64_merges(threat):
    labels = np.arange(12) % 2
    frame = pd.DataFrame({"hours": 0.5, "code": 2**60 + labels})
    model = fit_estimator("one-hot", frame, labels)
    report = cm.audit(model, (frame, labels), threat, effort="quick")
    assert (report.clean_accuracy, report.robust_accuracy) == (1, 0)


def test_audit_rejects_category_codes_that_float64_rounds():
    labels = np.arange(12) % 2
    frame = pd.DataFrame({"hours": 0.5, "code": 2**60 + 1001 * labels})
    model = fit_estimator("one-hot", frame, labels)
    with pytest.raises(cm.CasemateError, match=r"'code' has codes of 2\*\*53"):
        cm.audit(model, (frame, labels), "columns:code=any:categorical=code")


def test_audit_rejects_a_sparse_matrix_by_name():
    matrix, labels = csr_matrix(np.eye(4)), np.arange(4) % 2
    with pytest.raises(cm.CasemateError, match=r"SciPy sparse matrix \(csr_matrix\)"):
        cm.audit(DecisionTreeClassifier().fit(matrix, labels), (matrix, labels), "columns:5%")
