"""A saved pipeline opens in later releases, and a damaged or hostile one does no harm."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import casemate as cm
from casemate.models.inspection.provenance import get_training_fingerprints

# Written by the first release. It must never be made again.
FORMAT_1 = Path(__file__).parent / "pipeline_format_1"
EXPECTED = [
    [0.3252, 0.0725, -0.0805, -1.095, -2.7309],
    [0.3253, 0.0726, -0.0807, -1.9357, -5.7806],
    [0.3252, 0.0725, -0.0805, -1.095, -2.7309],
    [0.3253, 0.0726, -0.0807, -1.9357, -5.7806],
]
FITTED_OPTIONS = {"shape": [1, 8, 8], "classes": 3}


def build_net():
    return nn.Sequential(nn.Conv2d(1, 2, 3, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(32, 3))


def build_inputs():
    return (torch.arange(4 * 64.0) ** 2 % 256 / 255).view(4, 1, 8, 8)


@pytest.fixture
def directory(tmp_path):
    return Path(shutil.copytree(FORMAT_1, tmp_path / "pipeline"))


def edit_config(directory, **changes):
    file = directory / "pipeline.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def forge_tensors(directory, changes):
    """Change tensors, and the checksum with them."""
    file = directory / "pipeline.safetensors"
    forged = safetensors.torch.save(safetensors.torch.load(file.read_bytes()) | changes)
    file.write_bytes(forged)
    edit_config(directory, sha256=hashlib.sha256(forged).hexdigest())


def assert_load_fails(directory, match=None):
    with pytest.raises(cm.CasemateError, match=match) as caught:
        cm.load(directory, model=build_net())
    assert "\n" not in str(caught.value)


def test_load_opens_format_1_with_unchanged_scores():
    pipeline = cm.load(FORMAT_1, model=build_net())
    assert pipeline.alarm_names == ["kde", "binary-detector"]
    actual = torch.cat(pipeline.screen(build_inputs()), 1)
    torch.testing.assert_close(actual, torch.tensor(EXPECTED), atol=2e-3, rtol=2e-3)


def test_load_restores_training_fingerprints(tmp_path):
    fitted = cm.Pipeline(build_net(), "pca-project").fit(
        (torch.rand(30, 1, 8, 8), torch.arange(30) % 3)
    )
    fitted.save(tmp_path)
    assert torch.equal(
        get_training_fingerprints(cm.load(tmp_path, model=build_net())),
        get_training_fingerprints(fitted),
    )


def test_save_rejects_pipelines_that_could_not_be_loaded(tmp_path):
    for stages, cause in ("pca-project", "call the pipeline's `fit`"), (["smooth"] * 4, "multiply"):
        with pytest.raises(cm.CasemateError, match=cause):
            cm.Pipeline(build_net(), stages).save(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("purify", "detect"),
    [
        ([{"id": "smooth"}] * 4, []),
        ([{"id": "crop-rescale", "crops": None}] * 5, []),
        ([{"id": "smooth"}] * 3, [{"id": "threshold-vote", "voters": ["band-pass"] * 16}]),
    ],
)
def test_load_counts_default_options_and_voters_in_the_cost_limit(directory, purify, detect):
    edit_config(directory, purify=purify, detect=detect)
    assert_load_fails(directory, "multiply")


@pytest.mark.parametrize("name", ["pipeline.json", "pipeline.safetensors"])
def test_load_rejects_truncated_replaced_or_linked_files(directory, name):
    file = directory / name
    original = file.read_bytes()
    for content in b"", original[:7], original[:-9], b"[" * 10**5, b"null", original + b" " * 2**20:
        file.write_bytes(content)
        assert_load_fails(directory, "damaged")
    file.unlink()
    assert_load_fails(directory)
    file.symlink_to(FORMAT_1 / name)
    assert_load_fails(directory, "link")
    file.unlink()
    os.mkfifo(file)
    assert_load_fails(directory, "pipe")


def test_load_detects_one_flipped_bit(directory):
    file = directory / "pipeline.safetensors"
    original = file.read_bytes()
    file.write_bytes(original[:-20] + bytes([original[-20] ^ 1]) + original[-19:])
    assert_load_fails(directory, "checksum")


class FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_load_never_unpickles_weights(directory):
    torch.save(FileCreatingPickle(directory / "ran"), file := directory / "pipeline.safetensors")
    edit_config(directory, sha256=hashlib.sha256(file.read_bytes()).hexdigest())
    assert_load_fails(directory, "damaged")
    assert not (directory / "ran").exists()


def test_fit_of_a_loaded_purifier_imports_no_stored_name(tmp_path):
    data, script = (torch.rand(30, 1, 8, 8), torch.arange(30) % 3), tmp_path / "features.py"
    script.write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    stage = cm.defenses.Nrp(width=2, epochs=0, steps=1)
    cm.Pipeline(build_net(), stage).fit(data).save(directory := tmp_path / "pipeline")
    (stored,) = json.loads((directory / "pipeline.json").read_text())["purify"]
    edit_config(directory, purify=[stored | {"features": f"{script}:Net", "epochs": 1}])
    loaded = cm.load(directory, model=build_net()).fit(data, "linf:0.1")
    assert loaded.purifiers[0].features is None and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "purify",
    [
        [{"id": "tv-min", "steps": 10**12}],
        [{"id": "crop-rescale", "crops": 10**9}],
        [{"id": "thermometer", "levels": 10**9}],
        [{"id": "smooth", "draws": 10**4}] * 2,
        [{"id": "mean"}] * 1000,
        [{"id": "nrp", "shape": [10**9, 8, 8], "classes": 3}],
        [{"id": "puvae", **FITTED_OPTIONS, "classes": 10**10}],
        [
            {
                "id": "atop",
                **FITTED_OPTIONS,
                "shape": [1, 10**5, 10**5],
                "restorer": "mae",
                "block": 1,
            }
        ],
        [{"id": "feature-denoise", "positions": [0], "channels": [10**6]}],
        [{"id": "diffpure", "pretrained": "no-such-folder"}],
        [{"id": "mp3", "bitrate": "32; touch ran"}],
        [{"id": "jpeg", "__class__": "os.system"}],
    ],
    ids=lambda purify: purify[0]["id"],
)
def test_load_rejects_unbounded_or_external_options(tmp_path, purify):
    cm.Pipeline(build_net(), "mean").save(tmp_path)
    edit_config(tmp_path, purify=purify)
    assert_load_fails(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {"guards.0.threshold": torch.zeros(0), "guards.0.spread": torch.ones(0)},
        {"guards.0.spread": -torch.ones(1)},
        {"guards.0.references": torch.zeros(10**12, 0)},
    ],
)
def test_load_rejects_tensors_that_disable_a_detector(directory, changes):
    forge_tensors(directory, changes)
    assert_load_fails(directory, "damaged")


def test_predict_reports_a_forged_shape(directory):
    forge_tensors(directory, {"guards.0.references": torch.zeros(5, 7)})
    with pytest.raises(cm.CasemateError, match="The pipeline fails"):
        cm.load(directory, model=build_net()).predict(build_inputs())


def test_load_accepts_or_rejects_any_edited_value(directory):
    original = (directory / "pipeline.json").read_text()
    layout = json.loads(original)
    paths = [(key,) for key in layout]
    for kind in ("purify", "detect"):
        paths += [(kind, n, key) for n, stage in enumerate(layout[kind]) for key in stage]
    invalid_values = [
        None,
        True,
        -1,
        0,
        2.5,
        10**30,
        10**400,
        float("nan"),
        "",
        "os",
        [],
        [[]],
        [10**9],
        {},
    ]

    @settings(max_examples=120, deadline=None)
    @given(st.sampled_from(paths), st.sampled_from(invalid_values))
    def check_edit(path, value):
        parent = changed = json.loads(original)
        for step in path[:-1]:
            parent = parent[step]
        parent[path[-1]] = value
        (directory / "pipeline.json").write_text(json.dumps(changed))
        try:
            prediction = cm.load(directory, model=build_net()).predict(build_inputs())
        except cm.CasemateError as error:
            assert "\n" not in str(error)
        else:
            assert prediction.labels.shape == (4,)

    check_edit()
