import re
import runpy
from pathlib import Path

from PIL import Image
from support.training import generate_blobs

import casemate as cm

EXAMPLE = Path(__file__).parents[3] / "examples" / "compare_methods.py"


def test_compare_methods_writes_a_self_contained_page_without_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, (image, label) in enumerate(zip(*generate_blobs(90), strict=True)):
        directory = tmp_path / "photos" / "abc"[label]
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * image[0]).byte().numpy()).save(directory / f"{index}.png")
    result = runpy.run_path(str(EXAMPLE))["main"](str(tmp_path / "photos"), epochs=1, limit=4)

    out = tmp_path / "runs" / "methods-photos"
    assert cm.Comparison.load(out).accuracy == result.accuracy
    assert list(result.accuracy) == ["Ordinary", "Fast", "TRADES"]
    assert all(row["union"] <= row["l2:1"] <= row["clean"] for row in result.accuracy.values())
    page = (out / "comparison.html").read_text("utf-8")
    assert re.search(r"4 of the \d+ test examples in photos", page)
    assert re.search(r"cnn, trained by trades for 1 epoch on \d+ examples against linf:0.1", page)
    assert re.findall(r'(?:src|href)="(?!data:)|url\(|<script', page) == []
    for file in [*out.glob("comparison.*"), *out.rglob("report.*")]:
        text = file.read_text("utf-8")
        assert tmp_path.name not in text
