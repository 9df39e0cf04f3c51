"""Harden a pretrained network on a directory of images, and classify files with it.

    python fine_tune.py --data photos/ --size 128

The directory has a subdirectory for each class. Without --data, the script generates shapes. An
interrupted run resumes when restarted. Offline, pass the pretrained weights with --weights.
It requires the `timm` extra.
"""

import argparse
import random
from pathlib import Path

from PIL import Image, ImageDraw

from casemate import cli

OUTPUT_DIRECTORY = Path("runs/fine-tune")


def draw_shapes(directory: Path, count_per_class: int) -> Path:
    """Write deterministic images to `directory`, because a run resumes only on the same data."""
    rng = random.Random(0)
    for name in ("disc", "ring", "square"):
        (directory / name).mkdir(parents=True, exist_ok=True)
        for index in range(count_per_class):
            side = rng.randint(60, 90)
            image = Image.new("RGB", (side, side), tuple(rng.choices(range(80), k=3)))
            colour, margin = tuple(rng.choices(range(160, 256), k=3)), rng.randint(8, 16)
            draw = ImageDraw.Draw(image)
            shape = draw.rectangle if name == "square" else draw.ellipse
            fill = None if name == "ring" else colour
            shape((margin, margin, side - margin, side - margin), fill, colour, width=6)
            image.save(directory / name / f"{index}.png")
    return directory


def list_sample_images(image_directory: Path) -> list[Path]:
    images = [
        p
        for p in sorted(image_directory.rglob("*"))
        if p.suffix.lower() in (".png", ".jpg", ".jpeg")
    ]
    return sorted({path.parent.name: path for path in reversed(images)}.values())


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, help="a directory with a subdirectory per class")
    parser.add_argument("--model", default="timm:resnet18.a1_in1k")
    parser.add_argument("--size", default="32", help="the network's input size in pixels")
    args, harden_flags = parser.parse_known_args(arguments)
    image_directory = args.data or draw_shapes(OUTPUT_DIRECTORY / "shapes", count_per_class=50)

    run = str(OUTPUT_DIRECTORY / "run")
    flags = ["--data", str(image_directory), "--model", args.model, "--model.size", args.size]
    if status := cli.main(
        ["harden", *flags, "--threat", "linf:2/255", "--out", run, *harden_flags]
    ):
        return status
    return cli.main(["predict", run, *map(str, list_sample_images(image_directory))])


if __name__ == "__main__":
    raise SystemExit(main())
