"""Run directories that a release wrote. If a test fails, change the code and not the data."""

import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import casemate as cm
from casemate.data.reading import read_examples
from casemate.engine.state_serialisation import get_stored_class_name
from casemate.runs.record import RunRecord
from casemate.workflows.predict import predict

STORED = Path(__file__).parent / "stored_runs"
generator = SimpleNamespace(**runpy.run_path(str(STORED / "make.py")))


def test_open_run_loads_a_finished_run_of_format_1():
    run = cm.open_run(STORED / "format-1" / "finished")
    assert run.threat == cm.Linf(0.03) and run.input_shape == (1, 6, 6)
    assert run.architecture.options == {"width": 4, "hidden": 8}
    assert [epoch.number for epoch in run.history.epochs] == [1, 2, 3]
    assert torch.isin(
        run.fingerprints["train"], compute_fingerprints(generator.generate_data())
    ).all()
    result = run.model.predict(generator.generate_probe_inputs())
    assert result.labels.tolist() == [0, 1, 2, 0, 1, 2, 1, 2]
    assert result.refused_by["confidence"].tolist() == [False] * 6 + [True] * 2
    expected = [[4.1482, -1.8391, -4.2535], [-3.2313, 2.0137, -2.4977], [-0.3070, -2.3, -0.0091]]
    torch.testing.assert_close(result.logits[[0, 1, 7]], torch.tensor(expected), atol=2e-4, rtol=0)


def compute_fingerprints(pair):
    return read_examples(pair).compute_fingerprints()


def test_harden_resumes_an_interrupted_run_of_format_1(tmp_path):
    directory = shutil.copytree(STORED / "format-1" / "interrupted", tmp_path / "run")
    (first,) = RunRecord.read(directory).history.epochs
    run = generator.train_custom_network(directory)
    assert run.history.epochs[0] == first and len(run.history.epochs) == 4
    # Muon rounds to bf16 on some processors only, so the figures are close and not equal.
    logits = cm.load(directory, generator.build_network())(generator.generate_probe_inputs()[:2])
    expected = torch.tensor([[1.1985, 0.0526, -0.5855], [0.3249, 0.4641, -1.0052]])
    assert logits.tolist() == [pytest.approx(row, abs=0.1) for row in expected.tolist()]


@pytest.mark.filterwarnings("ignore:Missing cells")
@pytest.mark.parametrize("name", ["table", "text"])
def test_predict_reproduces_table_and_text_runs_of_format_1(name):
    directory = STORED / "format-1"
    expected = json.loads((directory / f"{name}-predictions.json").read_bytes())
    labels, confidences = zip(*expected, strict=True)
    predictions = predict(directory / name, directory / f"{name}-inputs.csv", device="cpu")
    assert tuple(row.label for row in predictions) == labels and len(set(labels)) == 2
    assert [row.confidence for row in predictions] == pytest.approx(confidences, abs=1e-5)


@pytest.mark.filterwarnings("ignore:The model has not learned")
@pytest.mark.parametrize("case", generator.RENAMED_CLASS_CASES)
def test_harden_identifies_renamed_classes_as_release_0_1_did(case, tmp_path):
    expected = json.loads((STORED / "format-1" / "identities.json").read_bytes())[case]
    assert generator.identify_run(case, tmp_path) == expected


def test_get_stored_class_name_does_not_rename_a_users_class():
    assert get_stored_class_name(type("ConvEncoder", (), {})()) == "ConvEncoder"
