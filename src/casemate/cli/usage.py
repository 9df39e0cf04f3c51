"""The list of commands. It imports nothing, so that `casemate --help` does not load torch."""

# The summary and the example arguments of each command.
COMMANDS = {
    "harden": (
        "Train a model to resist attack, audit it before and after, and write a report.",
        "--data photos/ --threat linf:4/255 --out runs/a",
    ),
    "audit": (
        "Measure how a run or a model resists attack.",
        "--model net.py:Net --weights net.pt --data test/ --threat linf:8/255",
    ),
    "attack": ("Save attacked examples.", "runs/a --out fooled/ --limit 20"),
    "certify": (
        "Prove a radius for each example, for the model smoothed with noise.",
        "runs/a --sigma 0.25 --radius 0.25",
    ),
    "compare": (
        "Compare runs or recipes under several threats.",
        "standard trades --data photos/ --threat linf:4/255,l2:0.5",
    ),
    "predict": ("Print the class and confidence of each file.", "runs/a photo.jpg more-photos/"),
    "export": (
        "Write a run or a model as torch.export and ONNX files, checked against it.",
        "runs/a --formats onnx",
    ),
    "list": ("Show the methods, add-ons, attacks, defences, threats and models.", "methods"),
}


def format_usage() -> str:
    """Return the text of `casemate --help`."""
    commands = "\n".join(f"  {name:9}{summary}" for name, (summary, _) in COMMANDS.items())
    return (
        "usage: casemate COMMAND [options]\n\n"
        "Harden a PyTorch classifier against adversarial inputs, and audit the result.\n\n"
        f"{commands}\n\n"
        "`casemate harden` alone runs a demonstration on built-in data.\n"
        "`casemate COMMAND --help` shows a command's options, and `casemate --version` the version."
    )
