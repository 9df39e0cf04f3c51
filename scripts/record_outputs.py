"""Record seeded outputs of every catalogue entry and verb, to show that a refactoring keeps them.

    python scripts/record_outputs.py before.json      # in a checkout of the old commit
    python scripts/record_outputs.py after.json --baseline before.json

Apart from the registry, only the public API is used. Tensors are recorded
as hashes, which are comparable only on one machine and one version of torch.
"""

import argparse
import contextlib
import hashlib
import inspect
import io
import json
import re
import sys
import tempfile
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
import torch
from safetensors.torch import load_file
from torch import nn

import casemate as cm
from casemate import registry
from casemate.cli import main as run_cli
from casemate.models.speech import Alphabet, Recogniser

SHORT_OPTIONS = {"steps": 2, "rounds": 2, "restarts": 2, "queries": 40, "population": 8}
SHORT_OPTIONS |= {"generations": 2, "epochs": 1, "width": 8, "crops": 4}
THREATS = {
    "image": ["linf:0.1", "l2:0.8", "l1:3", "l0:4", "flow:0.3", "patch:3", "perceptual:0.3"],
    "audio": ["snr:20"],
    "table": ["add-only:2", "columns:100%"],
    "text": [cm.WordSwap(2, {"good": ["fine", "dull"], "bad": ["poor", "fine"], "film": ["work"]})],
}
ARCHITECTURES = {"image": "cnn", "audio": "keyword", "table": "table-mlp", "text": "gru"}
# Durations, paths, prose, and hashes that cover those or the names of classes.
IGNORED_KEYS = re.compile(
    r"seconds|elapsed|created|path|^data$|title|message|cure|summary|command"
    r"|identity|sha256|^model: "
)


def make_data(modality, count=240):
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(count) % (2 if modality in ("table", "text") else 3)
    if modality == "text":
        words = torch.randint(5, (count, 4), generator=generator).tolist()
        filler = [" ".join(("a", "film", "the", "plot", "is")[i] for i in row) for row in words]
        return [f"{text} {('bad', 'good')[i]}" for text, i in zip(filler, y, strict=True)], y
    shape = {"image": (1, 16, 16), "audio": (4000,), "table": (12,)}[modality]
    x = 0.5 * torch.rand(3, *shape, generator=generator)[y]
    x += 0.5 * torch.rand(count, *shape, generator=generator)
    if modality == "table":
        return x.round(), y
    return (x - 0.5 if modality == "audio" else (255 * x).round() / 255), y


def normalise_value(value):
    """Convert `value` to JSON types, with hashes for tensors and without `IGNORED_KEYS`."""
    if isinstance(value, torch.Tensor):
        content = value.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        return f"{tuple(value.shape)} {hashlib.sha256(content).hexdigest()[:12]}"
    if isinstance(value, dict):
        return {k: normalise_value(v) for k, v in value.items() if not IGNORED_KEYS.search(k)}
    if isinstance(value, list | tuple):
        return [normalise_value(item) for item in value]
    return repr(value) if isinstance(value, float) else value


def read_output_directory(directory):
    files = {path.name: json.loads(path.read_bytes()) for path in directory.glob("*.json")}
    files |= {path.name: load_file(path) for path in directory.glob("*.safetensors")}
    return files | {"files": sorted(path.name for path in directory.iterdir())}


def build_entry(entry, **extra_options):
    parameters = inspect.signature(entry.factory).parameters
    options = (SHORT_OPTIONS | extra_options).items()
    return entry.factory(**{name: value for name, value in options if name in parameters})


def run_verb(verb, *arguments, **options):
    """Call `verb` with a temporary `out`, and return what it stored there."""
    with tempfile.TemporaryDirectory() as directory:
        verb(*arguments, out=Path(directory, "out"), **options)
        return read_output_directory(Path(directory, "out"))


def train_model(modality, threat=None, model=None, **options):
    options = {"epochs": 1, "batch_size": 64, "bf16": False} | options
    threat, model = threat or THREATS[modality][0], model or ARCHITECTURES[modality]
    data = make_data(modality) if modality == "image" else write_dataset(modality)
    return cm.harden(model, data, threat, **options)


@cache
def write_dataset(modality):
    """Write `make_data(modality)` to the working directory, and return its relative path."""
    x, y = make_data(modality)
    if modality == "audio":
        for index, (waveform, label) in enumerate(zip(x, y, strict=True)):
            Path(f"audio/{label}").mkdir(parents=True, exist_ok=True)
            soundfile.write(f"audio/{label}/{index}.wav", waveform.numpy(), 16_000)
        return "audio"
    table = pd.DataFrame({"text": x} if modality == "text" else x.int().numpy()).add_prefix("x_")
    table.assign(label=y.numpy()).to_csv(f"{modality}.csv", index=False)
    return f"{modality}.csv"


def record_attack(entry, modality, model, threat):
    x, y = make_data(modality, 4)
    return cm.attack(model, x, y, threat, attack=build_entry(entry, surrogates=model, samples=16))


def record_training(entry, modality, model):
    if entry.id in ("knn", "forest"):
        pipeline = cm.Pipeline(model, purify=entry.id).fit(make_data(modality))
        return pipeline(make_data(modality, 8)[0])
    threat = cm.Linf(0.1) | cm.L1(3) if entry.id in ("e-at", "msd") else None
    if entry.kind == "model":
        options = {"model": entry.id, "method": "standard"}
    elif entry.kind == "addon":
        options = {"method": "fast", "addons": [build_entry(entry)]}
    elif entry.kind == "method":
        options = {"method": build_entry(entry)}
        if entry.id == "rce":
            options["false_alarms"] = 0.3
    else:
        keyword = "purify" if entry.kind == "purifier" else "detect"
        options = {keyword: build_entry(entry), "method": "standard", "false_alarms": 0.3}
    if getattr(entry.factory, "pool_use", "none") != "none":
        options["unlabeled"] = make_data(modality, 300)[0][240:]
    if entry.kind == "method" and entry.id in [e.id for e in list_entries("purifier")]:
        options["model"] = model
    outputs = {}

    def train_and_predict(out):
        run = train_model(modality, threat, out=out, **options)
        torch.manual_seed(0)
        outputs["scores"] = run.model(make_data(modality, 4)[0])

    return run_verb(train_and_predict) | outputs


def list_entries(kind):
    return [registry.get_entry(kind, id) for id in list_ids(kind)]


def list_ids(kind):
    return [entry["id"] for entry in json.loads(record_command("list", kind, "--json")["stdout"])]


def record_command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        exit_status = run_cli(list(arguments))
    return {"exit_status": exit_status, "stdout": stdout.getvalue()}


def record_speech(**options):
    recogniser = Recogniser(FrameClassifier(), Alphabet(("_", " ", "A", "B", "C")))
    with tempfile.TemporaryDirectory() as directory:
        for name in "ab":
            waveform = 0.1 * np.random.default_rng(ord(name)).standard_normal(1600)
            soundfile.write(f"{directory}/{name}.wav", waveform, 16_000)
        Path(directory, "transcripts.tsv").write_text("file\ttext\na.wav\tab c\nb.wav\tca b\n")
        attack = cm.attacks.CwAudio(steps=20)
        return run_verb(cm.audit_speech, recogniser, directory, "snr:10", attack=attack, **options)


class FrameClassifier(nn.Linear):
    def __init__(self):
        super().__init__(80, 5)

    def forward(self, x):
        return 20 * super().forward(x.unfold(1, 80, 80))


def record_loss(model):
    loss = cm.AdversarialLoss("trades", "linf:0.1")
    return loss(model, *make_data("image", 8))


def iterate_cases():
    models = {modality: train_model(modality, method="standard", epochs=4) for modality in THREATS}
    for kind in ("attack", "method", "addon", "purifier", "detector", "model"):
        for entry in list_entries(kind):
            modality = entry.modalities[0]
            model = models[modality].model
            if kind != "attack":
                yield f"{kind}/{entry.id}", partial(record_training, entry, modality, model)
                continue
            for index, threat in enumerate(THREATS[modality]):
                case = partial(record_attack, entry, modality, model, threat)
                yield f"attack/{entry.id}/{index}", case
    for modality, threats in THREATS.items():
        for index, threat in enumerate(threats):
            arguments = models[modality].model, make_data(modality, 6), threat
            yield f"audit/{modality}/{index}", partial(run_verb, cm.audit, *arguments, bf16=False)
    model, data = models["image"].model, make_data("image", 6)
    for name, options in {"curve": {"curve": True}, "distances": {"distances": True}}.items():
        yield f"audit/{name}", partial(run_verb, cm.audit, model, data, "linf:0.1", **options)
    for stage in ({"purify": "bit-depth"}, {"purify": "sap"}, {"detect": "feature-squeeze"}):
        run = train_model("image", method="standard", epochs=4, false_alarms=0.1, **stage)
        case = partial(run_verb, cm.audit, run.model, data, "linf:0.05", effort="quick")
        yield f"audit/{next(iter(stage.values()))}", case
    yield "certify", partial(run_verb, cm.certify, model, data, sigma=0.25, draws=500)
    yield "compare", partial(run_verb, cm.compare, {"a": model, "b": run.model}, data, "linf:0.1")
    yield "export", partial(run_verb, cm.export, model, data=data)
    yield "save_examples", partial(run_verb, cm.save_examples, model, data, "linf:0.1")
    yield "speech/untargeted", record_speech
    yield "speech/targeted", partial(record_speech, target="b a")
    yield "adversarial_loss", partial(record_loss, model)


def record_cases(pattern):
    outputs = {}
    for name, case in iterate_cases():
        if re.search(pattern, name):
            torch.manual_seed(0)
            try:
                outputs[name] = normalise_value(case())
            except cm.CasemateError as error:
                outputs[name] = "CasemateError"
                print(f"{name}: {error}", file=sys.stderr)
    return outputs


def iterate_differences(expected, actual, path=""):
    if isinstance(expected, list) and isinstance(actual, list):
        expected, actual = dict(enumerate(expected)), dict(enumerate(actual))
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key in expected | actual:
            yield from iterate_differences(expected.get(key), actual.get(key), f"{path}/{key}")
    elif expected != actual:
        yield f"{path}: {expected!r:.100} -> {actual!r:.100}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="JSON file to write")
    parser.add_argument("--baseline", type=Path, help="earlier output to compare with")
    parser.add_argument("--only", default="", help="regular expression that selects cases")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        outputs = record_cases(args.only)
    args.output.write_text(json.dumps(outputs, indent=1))
    if args.baseline:
        baseline = normalise_value(json.loads(args.baseline.read_bytes()))
        expected = {name: value for name, value in baseline.items() if re.search(args.only, name)}
        differences = list(iterate_differences(expected, outputs))
        print(*differences, f"{len(outputs)} cases, {len(differences)} differences", sep="\n")
        sys.exit(bool(differences))


if __name__ == "__main__":
    main()
