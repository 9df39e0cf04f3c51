"""Compare PWWS with TextAttack's, on the same model, sentences and substitutes.

    pip install --no-deps textattack lru-dict && pip install nltk pandas
    python -m benchmarks.text sst2_dev.tsv --sentences 36

The file has a header, and then a sentence and a label on each line. Any number of words may change.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn

import casemate as cm
from benchmarks.common.markdown import print_headings, print_row
from casemate.attacks.text.word_swap import Pwws
from casemate.data.batch import Batch
from casemate.models.loading.factory import build_model
from casemate.threats.text.substitutes import FUNCTION_WORDS, WORD_PATTERN, build_substitutes
from casemate.threats.text.word_swap import WordSwap
from casemate.threats.text.wordnet import find_wordnet

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
UNLIMITED_THREAT = WordSwap(1000)
DEFAULT_RUNNERS = ("textattack", "casemate")

# TextAttack imports these for its other recipes, and its PWWS calls none of them.
UNUSED_MODULES = (
    *("flair", "flair.data", "flair.models", "jieba", "Levenshtein", "more_itertools", "pinyin"),
    *("OpenHowNet", "num2words", "word2number", "lemminflect", "editdistance", "bert_score"),
    *("language_tool_python", "datasets", "terminaltables", "langdetect"),
)

TextAttackRunner = Callable[[list[str], Tensor], list[str]]


def import_textattack() -> Any:
    """Import TextAttack without downloading its corpora. The substitutes are Casemate's."""
    missing = [name for name in UNUSED_MODULES if find_spec(name.partition(".")[0]) is None]
    sys.modules.update({name: mock.MagicMock(__spec__=None) for name in missing})
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TA_CACHE_DIR=cache),
        mock.patch("nltk.download"),
        mock.patch("nltk.corpus.stopwords", mock.MagicMock()),
    ):
        textattack = import_module("textattack")
    for name in missing:
        del sys.modules[name]
    return textattack


def build_textattack_pwws(backbone: nn.Module, *, bf16: bool = False, stock: bool = False) -> Any:
    """Build PWWSRen2019. The `stock` wrapper pads to 512 tokens, the other to the longest text."""
    textattack = import_textattack()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    substitutes = build_substitutes(find_wordnet())
    rules = textattack.constraints.pre_transformation

    class SameSubstitutes(textattack.transformations.WordSwap):
        def _get_replacement_words(self, word: str) -> list[str]:
            return list(substitutes.get_substitutes(word))

    class PaddedToLongest(textattack.models.wrappers.ModelWrapper):
        model = backbone

        def __call__(self, texts: list[str]) -> Tensor:
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                tokens = tokenizer(texts, padding=True, return_tensors="pt")
                return backbone(**tokens).logits.float()

    stock_wrapper = textattack.models.wrappers.HuggingFaceModelWrapper
    return textattack.Attack(
        textattack.goal_functions.UntargetedClassification(
            stock_wrapper(backbone, tokenizer) if stock else PaddedToLongest()
        ),
        [rules.RepeatModification(), rules.StopwordModification(FUNCTION_WORDS)],
        SameSubstitutes(),
        textattack.search_methods.GreedyWordSwapWIR("weighted-saliency"),
    )


def from_textattack(model: nn.Module, **options: bool) -> TextAttackRunner:
    attack = build_textattack_pwws(model.backbone, **options)
    return lambda texts, labels: [
        attack.attack(text, int(label)).perturbed_result.attacked_text.text
        for text, label in zip(texts, labels, strict=True)
    ]


def from_casemate(model: nn.Module, *, bf16: bool = True) -> TextAttackRunner:
    """Wrap `cm.attack`, so that the time includes model analysis and verification."""
    return lambda texts, labels: list(
        cm.attack(model, texts, labels, UNLIMITED_THREAT, attack=Pwws(), bf16=bf16)
    )


RUNNER_BUILDERS: dict[str, Callable[[nn.Module], TextAttackRunner]] = {
    "textattack": from_textattack,
    "textattack-bf16": partial(from_textattack, bf16=True),
    "textattack-stock": partial(from_textattack, stock=True),
    "casemate": from_casemate,
    "casemate-float32": partial(from_casemate, bf16=False),
}


def read_correct_sentences(model: nn.Module, path: Path, count: int) -> tuple[list[str], Tensor]:
    """Return the first `count` correctly classified sentences of `path`, and their labels."""
    rows = [line.split("\t") for line in path.read_text().splitlines()[1 : 2 * count + 9]]
    texts, labels = [row[0] for row in rows], torch.tensor([int(row[1]) for row in rows])
    indices = (model(texts).argmax(1) == labels).nonzero()[:count, 0]
    return [texts[row] for row in indices], labels[indices]


def count_matching_swap_sets(model: nn.Module, texts: list[str], labels: Tensor) -> int:
    """Count the sentences for which both libraries allow exactly the same single swaps."""
    attack, match_count = build_textattack_pwws(model.backbone), 0
    for row, text in enumerate(texts):
        region = UNLIMITED_THREAT.around(Batch.of([text], labels[[row]]))
        example_indices, points = region.moves(region.origin)
        start = import_module("textattack.shared").AttackedText(text)
        peer_texts = {swapped.text for swapped in attack.get_transformations(start, start)}
        match_count += peer_texts == set(region.select(example_indices).render(points).inputs)
    return match_count


def count_changed_words(text: str, attacked: str) -> int:
    return sum(map(str.__ne__, WORD_PATTERN.findall(text), WORD_PATTERN.findall(attacked)))


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sentences", type=int, default=36)
    parser.add_argument(
        "--contestants", nargs="+", choices=RUNNER_BUILDERS, default=DEFAULT_RUNNERS
    )
    args = parser.parse_args(arguments)
    model, _ = build_model(f"hf:{MODEL}", input_shape=(), classes=None)
    texts, labels = read_correct_sentences(model, args.data, args.sentences)
    match_count = count_matching_swap_sets(model, texts, labels)
    thread_count = torch.get_num_threads()
    print(f"{len(texts)} sentences, {match_count} with the same swaps; {thread_count} threads")
    passes: list[int] = []
    model.backbone.register_forward_hook(lambda _, __, output: passes.append(len(output.logits)))
    print_headings("Contestant", "Fooled", "Words changed", "Passes", "Seconds", "CPU seconds")
    for name in args.contestants:
        run = RUNNER_BUILDERS[name](model)
        passes.clear()
        start, cpu_start = time.perf_counter(), time.process_time()
        adversarial = run(texts, labels)
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        cost = f"{sum(passes):,}", f"{seconds:.1f}", f"{cpu_seconds:.1f}"
        is_adversarial = model(adversarial).argmax(1) != labels
        mean_changed = (
            torch.tensor([*map(count_changed_words, texts, adversarial)])[is_adversarial]
            .float()
            .mean()
        )
        print_row(name, int(is_adversarial.sum()), f"{mean_changed:.2f}", *cost)


if __name__ == "__main__":
    main()
