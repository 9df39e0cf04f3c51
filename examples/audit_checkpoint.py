"""Audit a checkpoint on a directory of images.

The script first creates a sample project under runs/checkpoint. For your own model, run

    casemate audit --model net.py:Net --weights checkpoint.pt --data test/ --threat linf:8/255 \
        --mean 0.485 0.456 0.406 --std 0.229 0.224 0.225 --size 224 --crop 0.875

or pass the loaded model to `cm.audit`, as `main` does.
"""

from pathlib import Path

import torch
from PIL import Image
from torch import nn

import casemate as cm
from casemate.cli import main as casemate
from casemate.data.reading import read_splits

OUTPUT_DIRECTORY = Path("runs/checkpoint")
# The model's classes, by their numbers in Fashion-MNIST. This is not their sorted order.
CLASSES = {"shirt": 0, "trouser": 1, "coat": 4, "sandal": 5, "bag": 8}
MEAN, STD, SIZE, THREAT = 0.5, 0.5, 28, "linf:8/255"


class CheckpointNet(nn.Sequential):
    def __init__(self, num_classes=5):
        features = nn.Conv2d(1, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()
        super().__init__(*features, nn.Linear(8 * 7 * 7, num_classes))


def create_project(steps, images):
    """Write a typical training checkpoint, and test images of two sizes with one class missing."""
    torch.manual_seed(0)
    splits, class_ids = read_splits("fashion-mnist-small"), torch.tensor(list(CLASSES.values()))
    train, test = splits.train.spread(3000), splits.test.spread(1000)
    indices, labels = (train.targets[:, None] == class_ids).nonzero().T
    model = nn.ModuleDict({"module": CheckpointNet()})  # Adds DataParallel's key prefix.
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for batch in torch.randint(len(indices), (steps, 64)):
        scores = model.module((train.x[indices[batch]] - MEAN) / STD)
        optimiser.zero_grad()
        nn.functional.cross_entropy(scores, labels[batch]).backward()
        optimiser.step()

    for name in CLASSES.keys() - {"coat"}:
        (OUTPUT_DIRECTORY / "test" / name).mkdir(parents=True, exist_ok=True)
        for index, x in enumerate(test.x[test.targets == CLASSES[name]][:images]):
            image = Image.fromarray((255 * x[0]).round().byte().numpy())
            side = SIZE * (1 + index % 2)
            image.resize((side, side)).save(OUTPUT_DIRECTORY / "test" / name / f"{index}.png")
    state = {"epoch": 1, "state_dict": model.state_dict(), "optimizer": optimiser.state_dict()}
    torch.save(state, OUTPUT_DIRECTORY / "checkpoint.pt")
    return model.module


def main(steps=200, images=50):
    model = create_project(steps, images)

    print("By command:\n")
    weights = f"{OUTPUT_DIRECTORY}/checkpoint.pt"
    casemate(
        [
            *("audit", "--model", f"{__file__}:CheckpointNet", "--weights", weights),
            *("--data", f"{OUTPUT_DIRECTORY}/test", "--threat", THREAT, "--classes", *CLASSES),
            *f"--mean {MEAN} --std {STD} --size {SIZE} --out {OUTPUT_DIRECTORY}/audit".split(),
        ]
    )

    data = {"data": OUTPUT_DIRECTORY / "test", "classes": list(CLASSES), "size": SIZE}
    report = cm.audit(model, threat=THREAT, mean=MEAN, std=STD, **data)
    print(f"\nIn Python: {report}")

    unnormalised = cm.audit(model, threat=THREAT, **data)
    print(f"\nWithout the normalisation:\n\n{unnormalised.summary()}")
    return report, unnormalised


if __name__ == "__main__":
    main()
