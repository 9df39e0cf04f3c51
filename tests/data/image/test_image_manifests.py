"""Image manifests with partial image references, and classes named by WordNet id."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import casemate as cm
from casemate.data.class_names import encode_class_names
from casemate.data.image.imagenet import load_imagenet_synsets
from casemate.data.image.manifests import is_image_list
from casemate.data.reading import read_examples
from casemate.errors import CasemateError

TENCH, SPRINGER, CRANE_MACHINE = "n01440764", "n02102040", "n03126707"


def write_images(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.zeros((4, 4), np.uint8)).save(root / name, "PNG")


def write_list(root, name, text):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_text(text)
    return root / name


FLAT = ["a.png", "b.jpg"]
NESTED = ["images/a.png", "images/b.jpg"]


@pytest.mark.parametrize(
    ("list_name", "text", "images"),
    [
        ("l.csv", "id,label\na,dog\nb,cat\n", FLAT),
        ("l.csv", "id,breed\na,dog\nb,cat\n", NESTED),
        ("l.csv", "id,label,source\na,dog,web\nb,cat,zoo\n", NESTED),
        ("l.csv", "a,dog\nb,cat\n", NESTED),
        ("l.csv", ",image_id,age,label\n0,a,3,dog\n1,b,5,cat\n", NESTED),
        ("l.csv", "file,label\na,dog\nb,cat\n", ["a", "b"]),
        ("l.csv", "file,label\na.png,dog\nb.jpg,cat\n", ["part_1/a.png", "part_2/b.jpg"]),
        ("l.csv", "file,label\n0.png,dog\n0.png,cat\n", ["dog/0.png", "cat/0.png"]),
        ("meta/l.csv", "file,label\na.png,dog\nb.jpg,cat\n", NESTED),
        ("meta/l.csv", "file,label\nraw/a.png,dog\nraw/b.jpg,cat\n", ["raw/a.png", "raw/b.jpg"]),
        ("l.csv", "url,photo,label\nhttp://x/1.png,a.png,dog\nhttp://x/2.png,b.jpg,cat\n", FLAT),
        ("l.csv", "url,id,label,width\nhttp://x/1.png,a,dog,4\nhttp://x/2.png,b,cat,4\n", NESTED),
        ("l.csv", "url,label\nhttp://x/a.png?s=1,dog\nhttp://x/b.jpg,cat\n", NESTED),
        ("l.txt", "a.png 1\nb.jpg 0\n", NESTED),
        ("l.txt", "a  1 \nb  0\n", NESTED),
        ("l.txt", "path label\nimages/a.png dog\nimages/b.jpg cat\n", NESTED),
        ("l.txt", "my a.png hot dog\nb.jpg big cat\n", ["my a.png", "b.jpg"]),
    ],
)
def test_read_manifest_resolves_partial_image_references(tmp_path, list_name, text, images):
    write_images(tmp_path, images)
    examples = read_examples(write_list(tmp_path, list_name, text))
    assert examples.targets.tolist() == [1, 0]
    assert [(tmp_path / examples.describe_example(index)).resolve() for index in range(2)] == [
        tmp_path / name for name in images
    ]


def test_read_manifest_breaks_ties_by_the_split_in_its_file_name(tmp_path):
    write_images(tmp_path, ["train/1.png", "train/2.png", "test/1.png", "test/2.png"])
    text = "id,label\n1,dog\n2,cat\n"
    examples = read_examples(write_list(tmp_path, "trainLabels.csv", text))
    assert examples.describe_example(0) == str(tmp_path / "train/1.png")
    with pytest.raises(CasemateError, match=r"Line 2 .*test/1\.png or .*train/1\.png"):
        read_examples(write_list(tmp_path, "labels.csv", text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\na.png,dog\nb.png,cat\n", r"Line 3 .*'b\.png', which is not a file"),
        ("id,label\na,dog\nb,cat\nc,cat\n", "Line 4 .*'c', which is not a file"),
        ("file,label\n,dog\na.png,cat\n", "Line 2 .*'', which is not a file"),
        ("url,label\nhttp://x/1.png,dog\nhttp://x/2.png,cat\n", "nothing is downloaded"),
        ("a.png 3 1\na.png 2 0\n", "not clear which column"),
    ],
)
def test_read_manifest_rejects_missing_images_and_ambiguous_columns(tmp_path, text, message):
    write_images(tmp_path, ["a.png", "masks/b.png"])
    with pytest.raises(CasemateError, match=message):
        read_examples(write_list(tmp_path, "l.csv", text))


@pytest.mark.parametrize(
    "text",
    [
        "id,age,label\n1,30,dog\n2,40,cat\n",
        "price,thumbnail,label\n7,http://x/a.png,dog\n8,http://x/b.png,cat\n",
        "rooms,label\n1,dog\n2,cat\n",
        "text,label\nsee my cat,dog\nnice,cat\n",
    ],
)
def test_is_image_list_is_false_for_a_table_beside_images(tmp_path, text):
    write_images(tmp_path, ["plots/1.png", "plots/2.png"])
    assert not is_image_list(write_list(tmp_path, "l.csv", text))


def test_encode_class_names_matches_wordnet_ids_to_any_imagenet_spelling():
    synsets = load_imagenet_synsets()
    class_maps = [
        tuple(synsets),
        tuple(synsets.values()),
        tuple(names.split(",")[0] for names in synsets.values()),
        tuple(f"{synset} {names}" for synset, names in synsets.items()),
        tuple(f"LABEL_{number}" for number in range(1000)),
    ]
    for classes in class_maps:
        targets, _ = encode_class_names([SPRINGER, TENCH, CRANE_MACHINE], classes)
        assert targets.tolist() == [217, 0, 517]
    assert encode_class_names([TENCH, SPRINGER], ("English springer", "tench"))[0].tolist() == [
        1,
        0,
    ]
    with pytest.raises(CasemateError, match=TENCH):
        encode_class_names([TENCH], tuple(f"bird {number}" for number in range(1000)))


@pytest.mark.parametrize("has_names", [True, False])
def test_audit_scores_an_imagenet_subset_against_all_outputs(tmp_path, has_names):
    write_images(tmp_path, [f"{TENCH}/a.png", f"{SPRINGER}/a.png"])
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 1000))
    with torch.no_grad():
        model[1].bias[217] = 100
    classes = list(load_imagenet_synsets().values()) if has_names else ()
    report = cm.audit(model, tmp_path, "linf:1/255", classes=classes, attack="fgsm")
    assert report.clean_accuracy == 0.5
