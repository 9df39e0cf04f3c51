"""The word-swap threat and its sources of substitutes."""

import json
import shutil

import pytest
import torch

import casemate as cm
from casemate import CasemateError
from casemate.data.batch import Batch
from casemate.data.examples import InMemory
from casemate.runtime.randomness import Randomness
from casemate.threats import as_threat
from casemate.threats.text.word_swap import WordSwap
from casemate.threats.text.wordnet import find_wordnet

TABLE = {"good": ["fine", "nice"], "fine": ["thin"], "film": ["motion picture"]}


def build_region(threat, *texts):
    return threat.around(Batch.of(list(texts), torch.zeros(len(texts), dtype=torch.long)))


def list_reachable_texts(threat, text):
    """Return every text that a sequence of moves reaches."""
    region, texts = build_region(threat, text), set()
    points = region.origin
    while len(points):
        parents, points = region.moves(points)
        region = region.select(parents)
        assert region.contains(points).all()
        texts |= set(region.render(points).inputs)
    return texts


def build_examples(*texts):
    return InMemory(list(texts), torch.arange(len(texts)) % 2)


def test_word_swap_preserves_case_punctuation_and_spacing():
    assert list_reachable_texts(WordSwap(1, TABLE), ' "Good"…  FILM\'s\n') == {
        ' "Fine"…  FILM\'s\n',
        ' "Nice"…  FILM\'s\n',
        ' "Good"…  MOTION PICTURE\'s\n',
    }


def test_word_swap_never_replaces_a_substitute():
    assert list_reachable_texts(WordSwap(5, TABLE), "so good") == {"so fine", "so nice"}


def test_word_swap_matches_only_complete_words_in_any_script():
    threat = WordSwap(2, {"good": "fine", "अच्छी": "बढ़िया", "café": "bar"})
    assert not list_reachable_texts(threat, "goodness no-good")
    assert list_reachable_texts(threat, "अच्छी फिल्म।") == {"बढ़िया फिल्म।"}
    assert list_reachable_texts(threat, "un cafe\u0301") == {"un bar"}


@pytest.mark.parametrize(("words", "size"), [(0, 0), (1, 5), (2, 13), (3, 17), (9, 17)])
def test_count_allowed_texts_matches_enumeration(words, size):
    threat, text = WordSwap(words, TABLE), "good film, good"
    assert build_region(threat, "none", text).count_allowed_texts() == [0, size]
    assert len(list_reachable_texts(threat, text)) == size


def test_word_region_excludes_invalid_points():
    region = build_region(WordSwap(2, TABLE), "good", "good film good").select(
        torch.tensor([1] * 6)
    )
    points = torch.tensor([[0, 1, 3], [0, 1, 2], [1, 3, 4], [0, 0, 6], [0, 0, -1], [0, 0, 0]])
    assert region.contains(points).tolist() == [True, False, False, False, False, True]


@pytest.mark.parametrize("words", [0, 1, 3])
def test_word_region_samples_are_allowed(words):
    region = build_region(WordSwap(words, TABLE), *["good film good", "", "none"] * 40)
    points = region.sample(Randomness(0))
    assert region.contains(points).all()
    assert (points != 0).sum(1).max() == words


def test_word_swap_parses_and_scales():
    assert as_threat("word-swap:2") == WordSwap(2)
    assert [str(WordSwap(2).scaled(factor)) for factor in (0.4, 1.25, 3)] == [
        f"word-swap:{words}" for words in (0, 2, 6)
    ]
    with pytest.raises(CasemateError, match="an integer"):
        as_threat("word-swap:0.5")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.json", json.dumps(TABLE)),
        ("t.tsv", "Good\tnice\n\ngood\tfine\nfine\tthin\t\nfilm\tmotion picture\n"),
        ("t.csv", '\ufeffgood, fine, nice\r\nfine,thin,\r\nfilm,"motion picture"\r\n'),
    ],
)
def test_word_swap_from_a_file_equals_that_from_a_mapping(tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8")
    assert WordSwap(2, tmp_path / name) == WordSwap(2, TABLE)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({}, "has none"),
        ({"very good": ["fine"]}, "not one word"),
        ({"good": [3]}, "must be text"),
        ({"good": [""]}, "must be text"),
        ("table.tsv", "pathlib.Path"),
    ],
)
def test_word_swap_rejects_an_invalid_table(table, message):
    with pytest.raises(CasemateError, match=message):
        WordSwap(1, table)


def test_word_swap_rejects_tensor_inputs():
    with pytest.raises(CasemateError, match="give strings"):
        WordSwap(1, TABLE).around(Batch.of(torch.zeros(1, 3), torch.zeros(1)))


def test_audit_rejects_texts_that_cannot_be_attacked():
    def model(texts):
        return torch.eye(2)[[len(text) % 2 for text in texts]]

    with pytest.raises(CasemateError, match="any model would seem robust"):
        cm.audit(model, build_examples("gut", "schlecht", "good"), WordSwap(2, TABLE))


def test_word_swap_marks_non_english_texts_unattackable(wordnet):
    foreign = [
        "Der Film war so langweilig, dass ich in der Mitte eingeschlafen bin.",
        "Ce film est une belle surprise et les acteurs sont très bons.",
        "La película es muy buena y el final es una sorpresa.",
        "这部电影很好看。",
    ]
    english = "Spielberg's re-imagining isn't as good as it looks."
    assert WordSwap(2).mark_unattackable([*foreign, english, "It is."]) == [True] * 4 + [
        False,
        True,
    ]
    with pytest.raises(CasemateError, match="not English"):
        WordSwap(2).resolve_for_data(build_examples(*foreign, english))


def test_wordnet_finds_synonyms_of_inflected_words(wordnet):
    assert {"film", "picture", "flick"} <= set(wordnet.find_synonyms("movies"))
    assert "bad" in wordnet.find_synonyms("worse")
    assert "galore" in wordnet.find_synonyms("abounding")
    assert not list_reachable_texts(WordSwap(1), "He is in it, who wo n't")


def write_tiny_wordnet(directory):
    directory.mkdir(parents=True)
    for part in ("noun", "verb", "adj", "adv"):
        for name in (f"index.{part}", f"data.{part}", f"{part}.exc"):
            (directory / name).touch()
    (directory / "data.noun").write_bytes(
        b"  1 terms\n00000010 05 n 03 mouse 0 Rat 0 a_b 0 000 | x\n"
    )
    (directory / "index.noun").write_text("  1 terms\nmouse n 1 1 @ 1 0 00000010\n")
    (directory / "noun.exc").write_text("mice mouse\n")


def test_find_wordnet_reads_a_directory_or_an_nltk_archive(tmp_path, monkeypatch):
    write_tiny_wordnet(tmp_path / "wordnet")
    monkeypatch.setenv("WNSEARCHDIR", str(tmp_path / "wordnet"))
    assert find_wordnet().find_synonyms("mice") == ("mouse", "rat")
    shutil.make_archive(tmp_path / "nltk" / "corpora" / "wordnet", "zip", tmp_path, "wordnet")
    monkeypatch.delenv("WNSEARCHDIR")
    monkeypatch.setenv("NLTK_DATA", str(tmp_path / "nltk"))
    assert find_wordnet().find_synonyms("mouses") == ("mouse", "rat")


def test_find_wordnet_error_gives_install_instructions(tmp_path, monkeypatch):
    monkeypatch.setenv("WNSEARCHDIR", str(tmp_path))
    with pytest.raises(CasemateError, match="wordnet-base"):
        build_region(WordSwap(1), "good")
