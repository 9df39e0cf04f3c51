"""Add JPEG compression and a detector to a trained model, and audit the pipeline.

With no arguments, this first trains a small model under runs/guarded. For yours, use the command

    casemate audit --model net.py:FashionNet --weights net.pt --data test/ --threat linf:8/255 \
        --purify jpeg --detect kde --fit-data unseen/

or pass your loaded model to `cm.Pipeline`, as `main` does. The detector's threshold must be set on
examples that the model was not trained on, or its false-positive rate will exceed the target.
"""

from pathlib import Path

import numpy as np
import torch
from torch import nn

import casemate as cm
from casemate.cli import main as casemate
from casemate.data.reading import read_splits

OUTPUT_DIRECTORY = Path("runs/guarded")
THREAT = "linf:0.1"


class FashionNet(nn.Sequential):
    def __init__(self):
        features = nn.Conv2d(1, 8, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 7 * 7, 32)
        super().__init__(*features, nn.ReLU(), nn.Linear(32, 10))


def create_project(steps, held_out_count):
    """Train a standard model, and write its weights, held-out images and test images."""
    torch.manual_seed(0)
    splits, model = read_splits("fashion-mnist-small"), FashionNet()
    images, test = splits.train.spread(3000 + held_out_count), splits.test.spread(200)
    held_out, train_indices = torch.randperm(len(images)).split([held_out_count, 3000])
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for indices in train_indices[torch.randint(3000, (steps, 64))]:
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images.x[indices]), images.targets[indices]).backward()
        optimiser.step()

    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), OUTPUT_DIRECTORY / "net.pt")
    for name, batch in {"unseen": images.select(held_out), "test": test}.items():
        np.savez(OUTPUT_DIRECTORY / f"{name}.npz", x=batch.x.numpy(), y=batch.targets.numpy())
    return model.eval()


def main(steps=400, held_out_count=2000, limit=100, effort="standard"):
    model = create_project(steps, held_out_count)

    print("By command:\n")
    weights = f"{OUTPUT_DIRECTORY}/net.pt"
    casemate(
        [
            *("audit", "--model", f"{__file__}:FashionNet", "--weights", weights),
            *f"--purify jpeg --detect kde --fit-data {OUTPUT_DIRECTORY}/unseen.npz".split(),
            *f"--data {OUTPUT_DIRECTORY}/test.npz --threat {THREAT} --limit {limit}".split(),
            *f"--effort {effort} --out {OUTPUT_DIRECTORY}/audit".split(),
        ]
    )

    pipeline = cm.Pipeline(model, purify="jpeg", detect="kde").fit(
        OUTPUT_DIRECTORY / "unseen.npz", THREAT
    )
    report = cm.audit(pipeline, OUTPUT_DIRECTORY / "test.npz", THREAT, limit=limit, effort=effort)
    print(f"\nIn Python: {report.robust_accuracy:.1%} under an adaptive attack.")
    print(f"An attack that ignores the detector leaves {report.naive_accuracy:.1%}.")

    prediction = pipeline.predict(np.load(OUTPUT_DIRECTORY / "test.npz")["x"])
    print(
        f"The detector rejects {prediction.rejected.float().mean():.1%} of the clean test images."
    )
    return report, prediction


if __name__ == "__main__":
    main()
