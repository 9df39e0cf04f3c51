import copy
import enum
import pickle
import struct
import zipfile
from argparse import Namespace
from collections import defaultdict, deque
from datetime import UTC, datetime
from fractions import Fraction
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.ao import quantization

from casemate import CasemateError
from casemate.models.loading.weights import load_weights, save_weights


def build_net(classes=3):
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, classes))


def build_tied_net():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    return model


def have_equal_weights(one, other):
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


def add_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "pack",
    [
        lambda state: state,
        lambda state: add_prefix("module.", state),
        lambda state: add_prefix("_orig_mod.module.", state),
        lambda state: {k.replace("3.", "3._orig_mod."): v for k, v in state.items()},
        lambda state: {k: v for k, v in state.items() if "num_batches" not in k},
        lambda state: {"state_dict": add_prefix("model.", state), "epoch": 3},
        lambda state: {"state_dict": add_prefix("net.module.", state)},
        lambda state: add_prefix("module.", state) | {"n_averaged": torch.tensor(3)},
        lambda state: {
            "net": state,
            "again": state,
            "random": np.random.RandomState(0).get_state(),
        },
        lambda state: add_prefix("model.", state) | {"criterion.weight": torch.ones(3)},
        lambda state: state | {"loss_fn.pos_weight": torch.ones(3), "0.total_ops": torch.ones(1)},
        lambda state: add_prefix("net.", state) | add_prefix("teacher.", build_net(5).state_dict()),
        lambda state: {k.replace("3.", "3.module."): v for k, v in state.items()},
        lambda state: (state, 3),
        lambda state: {"checkpoint": {"net": state}, "loss": torch.tensor(1.0)},
        lambda state: {"net": state, "best": np.float64(0.9), "args": Namespace(out=Path("a"))},
        lambda state: {"net": state, "optimiser": {"state": {0: {"step": torch.tensor(1)}}}},
    ],
)
def test_load_weights_accepts_common_checkpoint_layouts(tmp_path, pack):
    source, target = build_net(), build_net()
    torch.save(pack(source.state_dict()), tmp_path / "w")
    load_weights(target, tmp_path / "w")
    assert have_equal_weights(source, target)


class Experiment:
    class ExperimentPhase(enum.Enum):
        TRAIN = 1

    def __init__(self):
        self.parent, self.history = self, deque([0.5])


def build_metadata():
    return {
        "history": defaultdict(list, loss=[0.5]),
        "arguments": Namespace(out=PureWindowsPath("a"), started=datetime.now(UTC)),
        "scores": [np.float32(0.5), np.int16(2), np.bool_(True), np.array(["a", 1], object)],
        "experiment": (
            Experiment(),
            Experiment.ExperimentPhase.TRAIN,
            Fraction(8, 255),
            {1},
            range(3),
        ),
        "criterion": nn.CrossEntropyLoss(torch.ones(3)),
        "dtypes": [torch.bfloat16, torch.ones(1, dtype=torch.float8_e5m2), torch.ones(0)],
    }


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("is_archive", [True, False])
def test_load_weights_ignores_other_stored_objects(tmp_path, is_archive, protocol):
    source, target = build_net().to(memory_format=torch.channels_last), build_net()
    stored = build_metadata() | {"net": source.state_dict()}
    options = {"_use_new_zipfile_serialization": is_archive, "pickle_protocol": protocol}
    torch.save(stored, tmp_path / "w", **options)
    load_weights(target, tmp_path / "w")
    assert have_equal_weights(source, target)


@pytest.mark.parametrize("name", ["pathlib._local\nPosixPath", "omegaconf.dictconfig\nDictConfig"])
def test_load_weights_needs_no_pickled_class_to_be_installed(tmp_path, name):
    source, target, file = build_net(), build_net(), tmp_path / "w"
    stored = {"config": Namespace(rate=0.1), "net": source.state_dict()}
    torch.save(stored, file, _use_new_zipfile_serialization=False)
    assert b"argparse\nNamespace" in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(b"argparse\nNamespace", name.encode()))
    load_weights(target, file)
    assert have_equal_weights(source, target)


def test_load_weights_reads_a_python_2_checkpoint_with_a_storage_view(tmp_path):
    header = [torch.serialization.MAGIC_NUMBER, 1001, {"little_endian": True}]
    # OrderedDict([["weight", tensor]]), whose CUDA storage is a view from element 1 of three.
    content = (
        b"\x80\x02ccollections\nOrderedDict\n]](U\x06weightctorch._utils\n_rebuild_tensor\n("
        b"(U\x07storagectorch.cuda\nFloatStorage\nU\x017U\x06cuda:0K\x03U\x018K\x01K\x02\x87tQ"
        b"K\x00K\x01K\x02\x86K\x02K\x01\x86tRea\x85R."
    )
    storages = pickle.dumps(["7"], 2) + struct.pack("<q3f", 3, 1, 2, 3)
    (tmp_path / "w").write_bytes(b"".join(pickle.dumps(h, 2) for h in header) + content + storages)
    target = nn.Linear(2, 1, bias=False)
    load_weights(target, tmp_path / "w")
    assert target.weight.tolist() == [[2, 3]]


@pytest.mark.parametrize("is_archive", [True, False])
def test_load_weights_reads_a_pickled_module(tmp_path, is_archive):
    source, target = build_net(), build_net()
    source.register_buffer("cache", torch.ones(1), persistent=False)
    torch.save(source, tmp_path / "w", _use_new_zipfile_serialization=is_archive)
    load_weights(target, tmp_path / "w")
    assert have_equal_weights(source, target)


class WithExtraState(nn.Linear):
    def __init__(self, temperature):
        super().__init__(4, 3)
        self.temperature = temperature
        self.register_buffer("adjacency", (torch.eye(3) * temperature).to_sparse())

    def get_extra_state(self):
        return {"temperature": self.temperature}

    def set_extra_state(self, state):
        self.temperature = state["temperature"]


def test_load_weights_reads_extra_state_and_sparse_buffers(tmp_path):
    target = WithExtraState(1.0)
    torch.save(WithExtraState(2.0).state_dict(), tmp_path / "w")
    load_weights(target, tmp_path / "w")
    assert target.temperature == 2
    assert torch.equal(target.adjacency.to_dense(), 2 * torch.eye(3))


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("qconfig", ["default_dynamic_qconfig", "per_channel_dynamic_qconfig"])
def test_load_weights_reads_int8_weights(tmp_path, qconfig):
    qconfigs = {nn.Linear: getattr(quantization, qconfig)}
    source, target = (quantization.quantize_dynamic(build_net().eval(), qconfigs) for _ in range(2))
    torch.save(source.state_dict(), tmp_path / "w")
    load_weights(target, tmp_path / "w")
    inputs = torch.rand(2, 2, 3, 3)
    assert torch.equal(source(inputs), target(inputs))


def test_load_weights_rejects_an_unapplied_normalisation(tmp_path):
    source, file = build_net(), tmp_path / "w.pt"
    state = add_prefix("model.", source.state_dict()) | {
        "normalizer.new_mean": torch.tensor([0.25])
    }
    torch.save(
        {"model": add_prefix("module.", state) | add_prefix("module.attacker.", state)}, file
    )
    with pytest.raises(CasemateError, match=r"\(0.25\) in `mean`.*w.pt:model.module.model\.$"):
        load_weights(build_net(), file)
    for path, is_normalised in ((file, True), (f"{file}:model.module.model", False)):
        load_weights(target := build_net(), path, is_normalised=is_normalised)
        assert have_equal_weights(source, target)


@pytest.mark.parametrize(
    ("pack", "selector"),
    [
        (
            lambda a, b: {"state_dict": add_prefix("model.", a) | add_prefix("ema.module.", b)},
            "ema",
        ),
        (lambda a, b: add_prefix("model.", a) | add_prefix("backbone.", b), "backbone"),
        (lambda a, b: a | add_prefix("ema.", b), "ema"),
        (lambda a, b: {"model": a, "ema": b | {"decay": torch.tensor(0.9)}}, "ema"),
        (lambda a, b: {"model": a, "ema": Namespace(shadow=b)}, "ema.shadow"),
        (lambda a, b: {"folds": [a, b]}, "folds.1"),
    ],
)
def test_load_weights_requires_a_selector_for_differing_copies(tmp_path, pack, selector):
    first, second, target, file = build_net(), build_net(), build_net(), tmp_path / "w.pt"
    torch.save(pack(first.state_dict(), second.state_dict()), file)
    with pytest.raises(CasemateError, match="several sets of weights"):
        load_weights(target, file)
    load_weights(target, f"{file}:{selector}")
    assert have_equal_weights(second, target)
    torch.save(pack(first.state_dict(), copy.deepcopy(first).state_dict()), file)
    load_weights(target, file)
    assert have_equal_weights(first, target)


def test_load_weights_fills_a_wrapped_model_from_plain_weights(tmp_path):
    source, target = build_net(), nn.ModuleDict({"module": build_net()})
    save_weights(source, tmp_path / "w.bin")
    load_weights(target, tmp_path / "w.bin")
    assert have_equal_weights(source, target)


@pytest.mark.parametrize(
    "build", [build_tied_net, lambda: build_net().to(memory_format=torch.channels_last)]
)
def test_save_weights_round_trips_tied_and_channels_last_weights(tmp_path, build):
    source, target = build(), build()
    save_weights(source, tmp_path / "w.safetensors")
    load_weights(target, tmp_path / "w.safetensors")
    assert have_equal_weights(source, target)
    assert [path.name for path in tmp_path.iterdir()] == ["w.safetensors"]


def test_load_weights_accepts_a_tied_weight_stored_once(tmp_path):
    source, target = build_tied_net(), build_tied_net()
    safetensors.torch.save_model(source, tmp_path / "w.safetensors")
    load_weights(target, tmp_path / "w.safetensors")
    assert have_equal_weights(source, target)


def test_load_weights_gives_lazy_layers_the_stored_shape(tmp_path):
    source, target = nn.Linear(5, 2), nn.LazyLinear(2)
    save_weights(source, tmp_path / "w")
    load_weights(target, tmp_path / "w")
    assert have_equal_weights(source, target)


def test_load_weights_names_each_set_when_there_are_several(tmp_path):
    last, average, target = build_net(), build_net(), build_net()
    torch.save({"model": last.state_dict(), "ema": average.state_dict()}, tmp_path / "w.pt")
    with pytest.raises(CasemateError, match=r"several sets of weights \(model, ema"):
        load_weights(target, tmp_path / "w.pt")
    load_weights(target, f"{tmp_path}/w.pt:ema")
    assert have_equal_weights(average, target)


@pytest.mark.parametrize(
    ("state", "expected_message"),
    [
        (build_net()[:3].state_dict(), "2 missing, such as '3.weight'"),
        (build_net().state_dict() | {"extra": torch.zeros(1)}, "1 unexpected, such as 'extra'"),
        (build_net(classes=5).state_dict(), r"'3.weight' has shape \(5, 4\), not \(3, 4\)"),
        (add_prefix("net.", build_net().state_dict()) | {"scale.std": torch.ones(2)}, "missing"),
        (build_net().state_dict() | {"3.bias": torch.full((3,), torch.nan)}, "'3.bias' .* has NaN"),
        (
            build_net().state_dict() | {"3.bias": torch.zeros(3, device="meta")},
            "not a plain tensor",
        ),
        (build_net().state_dict() | {"3.bias": torch.ones(3).to_sparse()}, "not a plain tensor"),
        (build_net().state_dict() | {"3.bias": torch.ones(3) * 1j}, "not a plain tensor"),
        ({"epoch": 3}, "holds no weights"),
        (
            add_prefix("net.", build_net().state_dict()) | {"head.bias": torch.ones(3)},
            "'head.bias'",
        ),
        (build_net().state_dict() | {"0.ema.weight": torch.ones(3)}, "1 unexpected"),
    ],
)
def test_load_weights_rejects_a_mismatch_and_changes_nothing(tmp_path, state, expected_message):
    target = build_net()
    before = target[0].weight.clone()
    torch.save(state, tmp_path / "w.pt")
    with pytest.raises(CasemateError, match=expected_message):
        load_weights(target, tmp_path / "w.pt")
    assert torch.equal(target[0].weight, before)


@pytest.mark.parametrize("is_archive", [True, False])
def test_load_weights_runs_no_pickled_code(tmp_path, is_archive):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    source, target = build_net(), build_net()
    stored = {"state_dict": source.state_dict(), "extra": Payload()}
    torch.save(stored, tmp_path / "w.pt", _use_new_zipfile_serialization=is_archive)
    load_weights(target, tmp_path / "w.pt")
    assert have_equal_weights(source, target)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors"])
@given(position=st.floats(0, 1, exclude_max=True), damage=st.binary(max_size=4))
def test_load_weights_is_atomic_on_a_damaged_file(tmp_path_factory, form, position, damage):
    file, target = tmp_path_factory.getbasetemp() / "damaged", build_net()
    if form == "safetensors":
        save_weights(build_net(), file)
    else:
        torch.save(build_net().state_dict(), file, _use_new_zipfile_serialization=form == "zip")
    content = file.read_bytes()
    start = int(position * len(content))
    file.write_bytes(content[:start] + damage + content[start + len(damage) :] * bool(damage))
    before = [weight.clone() for weight in target.parameters()]
    try:
        load_weights(target, file)
    except CasemateError as error:
        assert "\n" not in str(error) and "weights_only" not in str(error)
        assert all(map(torch.equal, target.parameters(), before))
    else:
        assert not torch.equal(target[0].weight, before[0])


def test_load_weights_detects_a_flipped_bit_in_a_torch_file(tmp_path):
    file, source = tmp_path / "w.pt", build_net()
    torch.save(source.state_dict(), file)
    content = bytearray(file.read_bytes())
    content[content.index(source[0].weight.detach().numpy().tobytes())] ^= 1
    file.write_bytes(content)
    with pytest.raises(CasemateError, match="damaged"):
        load_weights(build_net(), file)


def test_load_weights_rejects_an_archive_that_would_fill_memory(tmp_path):
    with zipfile.ZipFile(tmp_path / "w.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("w/data/0", bytes(2**22))
    with pytest.raises(CasemateError, match="unpack to 4,194,304 bytes"):
        load_weights(build_net(), tmp_path / "w.pt")


def test_load_weights_terminates_on_a_checkpoint_that_contains_itself(tmp_path):
    source, target = build_net(), build_net()
    stored = {"net": source.state_dict()}
    stored.update(dict.fromkeys(map(str, range(1000)), stored))
    torch.save(stored, tmp_path / "w.pt")
    load_weights(target, tmp_path / "w.pt")
    assert have_equal_weights(source, target)


@pytest.mark.parametrize("byte_count", [0, 5, 100, -1])
def test_load_weights_reports_a_truncated_file_in_one_line(tmp_path, byte_count):
    file = tmp_path / "w.safetensors"
    save_weights(build_net(), file)
    file.write_bytes(file.read_bytes()[:byte_count])
    with pytest.raises(CasemateError, match=r"^Cannot read weights[^\n]*$"):
        load_weights(build_net(), file)
