"""The attacks, against enumeration and against PWWS done one text at a time."""

import itertools
import random
import zlib

import pytest
import torch

import casemate as cm
from casemate.attacks import Greedy
from casemate.attacks.black_box import greedy
from casemate.attacks.text import word_swap as words
from casemate.attacks.text.word_swap import Pwws, WordSearch
from casemate.threats.text.word_swap import WordSwap

TABLE = {f"w{n}": [f"w{n}{letter}" for letter in "abc"[: n % 4]] for n in range(12)}


def hash_to_float(value):
    return zlib.crc32(repr(value).encode()) / 2**31 - 1


def build_scorer(interaction, classes=3):
    """Sum word scores, plus `interaction` times a term that no single swap predicts."""

    def score(text, label):
        original = sum(hash_to_float((word[:3].rstrip("abc"), label)) for word in text.split())
        swapped = sum(hash_to_float((word * 3, label * 7919)) for word in text.split())
        return original + 0.25 * swapped + interaction * hash_to_float((label * 7919, text))

    return lambda texts: torch.tensor([[score(t, c) for c in range(classes)] for t in texts])


def build_text_task(model, count=40):
    generator = random.Random(0)
    texts = [" ".join(generator.sample([*TABLE], generator.randint(1, 6))) for _ in range(count)]
    return texts, model(texts).argmax(1)


def list_allowed_texts(text, budget):
    original = text.split()
    combinations = itertools.product(*([word, *TABLE[word]] for word in original))
    return [" ".join(new) for new in combinations if sum(map(str.__ne__, original, new)) <= budget]


def compute_robust_mask(model, texts, labels, budget):
    return [
        bool((model(list_allowed_texts(text, budget)).argmax(1) == label).all())
        for text, label in zip(texts, labels, strict=True)
    ]


def attack_texts(model, attack, budget, count=40, **options):
    texts, labels = build_text_task(model, count)
    adversarial = cm.attack(model, texts, labels, WordSwap(budget, TABLE), attack=attack, **options)
    assert all(
        new in list_allowed_texts(text, budget)
        for text, new in zip(texts, adversarial, strict=True)
    )
    return adversarial, (model(adversarial).argmax(1) != labels).tolist()


@pytest.mark.parametrize("budget", [1, 2, 3])
def test_audit_under_word_swap_agrees_with_enumeration(budget):
    model = build_scorer(interaction=0.5)
    texts, labels = build_text_task(model)
    exact = compute_robust_mask(model, texts, labels, budget)
    report = cm.audit(model, (texts, labels), WordSwap(budget, TABLE))
    assert 0 < sum(exact) < len(exact)
    assert report.robust.tolist() == exact


def test_word_search_enumeration_finds_what_a_greedy_search_misses():
    model = build_scorer(interaction=0.5)
    exact = [not robust for robust in compute_robust_mask(model, *build_text_task(model), 3)]
    narrow, wide, full = (
        attack_texts(model, WordSearch(beam=beam, exhaustive=limit), 3)[1]
        for beam, limit in [(1, 0), (1000, 0), (1, 1000)]
    )
    assert wide == full == exact
    assert sum(narrow) < sum(exact)


@pytest.mark.parametrize("attack", [Greedy(), WordSearch(beam=1, exhaustive=0), Pwws()], ids=str)
def test_word_attack_is_exact_for_one_swap(attack):
    model = build_scorer(interaction=0.5)
    assert attack_texts(model, attack, 1)[1] == [
        not r for r in compute_robust_mask(model, *build_text_task(model), 1)
    ]


def iterate_reference_pwws(model, text, label, budget):
    """Follow the paper's algorithm for the full budget, and yield every intermediate text."""

    def compute_probability(original, index, word):
        return model([" ".join([*original[:index], word, *original[index + 1 :]])]).softmax(1)[
            0, label
        ]

    original = text.split()
    clean, indices = (
        compute_probability(original, 0, original[0]),
        [i for i, word in enumerate(original) if TABLE[word]],
    )
    saliency = torch.tensor(
        [clean - compute_probability(original, i, "[UNK]") for i in indices]
    ).softmax(0)
    best = {
        i: min(TABLE[original[i]], key=lambda word, i=i: compute_probability(original, i, word))
        for i in indices
    }
    score = {
        i: s * (clean - compute_probability(original, i, best[i]))
        for i, s in zip(indices, saliency, strict=True)
    }
    for index in sorted(indices, key=score.get, reverse=True)[:budget]:
        original[index] = best[index]
        yield " ".join(original)


def test_pwws_follows_the_paper():
    model, queries = build_scorer(interaction=0.3), set()

    def record_queries(texts):
        queries.update(texts)
        return model(texts)

    texts, labels = build_text_task(model)
    attack = Pwws(reconsider=False, stop_early=False)
    cm.attack(record_queries, texts, labels, WordSwap(3, TABLE), attack=attack)
    steps = {
        new
        for pair in zip(texts, labels, strict=True)
        for new in iterate_reference_pwws(model, *pair, 3)
    }

    def select_multi_swap_texts(adversarial):
        return {text for text in adversarial if sum(word[-1] in "abc" for word in text.split()) > 1}

    assert len(select_multi_swap_texts(steps)) > 30
    assert select_multi_swap_texts(queries) == select_multi_swap_texts(steps)


def test_pwws_reconsider_only_adds_successes():
    model = build_scorer(interaction=0.5)
    once, twice = (
        attack_texts(model, Pwws(reconsider=reconsider), 3, 200)[1] for reconsider in (False, True)
    )
    assert all(map(bool.__le__, once, twice))
    assert sum(once) < sum(twice)


@pytest.mark.parametrize("attack", [Pwws(), WordSearch(beam=2, exhaustive=0), Greedy()], ids=str)
def test_word_attack_result_is_independent_of_batching(attack, monkeypatch):
    model = build_scorer(interaction=0.5)
    full = attack_texts(model, attack, 3)
    monkeypatch.setattr(greedy, "MAX_BATCH_CHARACTERS", 100)
    monkeypatch.setattr(words, "MAX_BLOCK_ELEMENTS", 200)
    assert attack_texts(model, attack, 3, batch_size=7) == full


def test_word_search_reaches_every_reachable_target_class():
    model = build_scorer(interaction=0.5)
    texts, labels = build_text_task(model)
    targets = (labels + 1) % 3
    adversarial = cm.attack(
        model, texts, labels, WordSwap(2, TABLE), attack="word-search", target=targets
    )
    possible = [
        bool((model(list_allowed_texts(text, 2)).argmax(1) == label).any())
        for text, label in zip(texts, targets, strict=True)
    ]
    assert any(possible)
    assert (model(adversarial).argmax(1) == targets).tolist() == possible


@pytest.mark.parametrize("attack", ["pwws", "word-search", "greedy"])
def test_word_attack_returns_the_clean_text_for_a_zero_budget(attack):
    model = build_scorer(interaction=0)
    assert attack_texts(model, attack, 0)[0] == build_text_task(model)[0]
