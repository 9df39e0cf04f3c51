"""How the stored runs were made. Never regenerate one: add another for each new format."""

import json
import sys
from pathlib import Path

import torch
from torch import nn

import casemate as cm


def generate_pattern(*shape, start=0):
    """Values from 0 to 1 that are the same under any release of torch."""
    indices = torch.arange(start, start + torch.Size(shape).numel())
    return (indices * indices % 1009 % 256).reshape(shape) / 256


def generate_data(count=240):
    y = torch.arange(count) % 3
    noise = generate_pattern(count, 1, 6, 6, start=7)
    return 0.75 * generate_pattern(3, 1, 6, 6)[y] + 0.25 * noise, y


def build_network():
    net = nn.Sequential(nn.Flatten(), nn.Linear(36, 6), nn.ReLU(), nn.Linear(6, 3))
    for weight in net.parameters():
        weight.data = (generate_pattern(*weight.shape, start=30) - 0.5) / 2
    return net


def train_custom_network(out):
    options = {"purify": ["bit-depth"], "epochs": 4, "bf16": False, "fine_tune": False}
    return cm.harden(
        build_network(), generate_data(), "linf:0.03", out=out, device="cpu", **options
    )


def train_named_network(out):
    options = {"purify": ["bit-depth", "median"], "detect": ["confidence"], "false_alarms": 0.1}
    options |= {"model_options": {"width": 4, "hidden": 8}, "mean": 0.5, "std": 0.25}
    return cm.harden("cnn", generate_data(), "linf:0.03", epochs=3, out=out, bf16=False, **options)


def generate_probe_inputs():
    return torch.cat([generate_data(6)[0], generate_pattern(2, 1, 6, 6, start=500)])


# Calls whose record depends on the name of a class that was renamed after release 0.1.
RENAMED_CLASS_CASES = {
    "pipeline": lambda: (cm.Pipeline(build_network(), ["bit-depth"]), "standard"),
    "ensemble": lambda: (build_network(), "adp"),
    "purifier": lambda: (build_network(), "atop"),
}


def identify_run(case, out):
    """Return what `identities.json` holds for `case`: the model digest and the method's id."""
    model, method = RENAMED_CLASS_CASES[case]()
    options = {"method": method, "epochs": 1, "fine_tune": False, "bf16": False, "device": "cpu"}
    cm.harden(model, generate_data(30), "linf:0.03", out=out, **options)
    record = json.loads((out / "run.json").read_bytes())
    # The digest of the purifiers follows, and depends on their random initial weights.
    return [record["digests"]["model or starting weights"][:32], record["recipe"]["method"]["id"]]


if __name__ == "__main__":
    from unittest import mock

    from casemate.workflows.harden import training

    def write_and_stop(*checkpoint, write=training.write_checkpoint):
        write(*checkpoint)
        raise SystemExit

    directory = Path(sys.argv[1])
    print(train_named_network(directory / "finished").model.predict(generate_probe_inputs()))
    print(train_custom_network(None).model.predict(generate_probe_inputs()))
    with mock.patch.object(training, "write_checkpoint", write_and_stop):
        train_custom_network(directory / "interrupted")
