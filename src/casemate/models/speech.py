"""Speech recognisers that give a distribution over characters for each frame (CTC)."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from casemate.data.audio.transcripts import normalise_transcript
from casemate.data.audio.waveforms import DEFAULT_SAMPLE_RATE
from casemate.errors import CasemateError, summarise_error
from casemate.models.classifier import Classifier
from casemate.models.hubs.hf_audio import VARIANCE_EPSILON
from casemate.models.hubs.hf_image import HuggingFaceHub
from casemate.models.interface.outputs import OutputAdapter, extract_scores
from casemate.models.loading.user_file import find_factory, is_file_spec


@dataclass(frozen=True)
class Alphabet:
    """The mapping between a recogniser's outputs and characters.

    Args:
        symbols: The text of each output. The word delimiter is a space.
        blank: The index of the CTC blank, which separates repeated letters.
    """

    symbols: tuple[str, ...]
    blank: int = 0

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {s.lower(): n for n, s in enumerate(self.symbols) if n != self.blank}

    def find_unknown_characters(self, text: str) -> list[str]:
        """Return the distinct characters of `text` that the alphabet lacks, sorted."""
        return sorted(set(text) - self._indices.keys())

    def encode(self, text: str) -> list[int]:
        """Return the output indices of the normalised `text`, skipping unknown characters."""
        return [self._indices[character] for character in text if character in self._indices]

    def decode(self, logits: Tensor) -> list[str]:
        """Return the greedy CTC transcript of each clip in `logits` (clips, frames, symbols)."""
        paths = (path.unique_consecutive().tolist() for path in logits.argmax(-1).cpu())
        return [
            normalise_transcript("".join(self.symbols[n] for n in path if n != self.blank))
            for path in paths
        ]


class Recogniser(nn.Module):
    """A network from (clips, samples) to (clips, frames, symbols), with its alphabet.

    Args:
        network: The CTC model.
        alphabet: The symbols of its outputs.
        rate: Its sample rate in Hz.
        standardise: Scale each clip to mean 0 and variance 1 before `network`.
    """

    def __init__(
        self,
        network: nn.Module,
        alphabet: Alphabet,
        *,
        rate: int = DEFAULT_SAMPLE_RATE,
        standardise: bool = False,
    ) -> None:
        super().__init__()
        self.network, self.alphabet = network, alphabet
        self.rate, self.standardise = rate, standardise

    @property
    def required_sample_rate(self) -> int:
        return self.rate

    def forward(self, x: Tensor) -> Tensor:
        """Return the logits (clips, frames, symbols) of the waveforms `x` (clips, samples)."""
        if self.standardise:
            x = nn.functional.layer_norm(x, x.shape[1:], eps=VARIANCE_EPSILON)
        logits = extract_scores(self.network(x), len(x), None)
        if logits.ndim != 3 or logits.shape[2] != len(self.alphabet.symbols):
            raise CasemateError(
                f"The recogniser gave scores of shape {tuple(logits.shape)}; it must give "
                f"(clips, frames, {len(self.alphabet.symbols)}), one for each of its symbols."
            )
        return logits.to(torch.promote_types(logits.dtype, torch.float32))


class CtcClassifier(Classifier):
    """The `Classifier` adapter for a model whose logits have one row per frame.

    Batches hold clips of one length: padding changes the outputs of most recognisers.
    """

    def _detect_adapter(self, *_: Any) -> OutputAdapter:
        return _FrameAdapter()


class _FrameAdapter(OutputAdapter):
    def capture_scores(self, call: Callable[[], Any], row_count: int) -> Tensor:
        return call()

    def to_logits(self, captured: Tensor) -> Tensor:
        return captured

    def to_scores(self, output: Any, row_count: int) -> Tensor:
        return output


def is_recogniser(model: object) -> bool:
    """Return whether `model` is a `Recogniser`, or the `hf:NAME` of a CTC model."""
    if isinstance(model, str) and model.startswith("hf:"):
        # `load_recogniser` reports a model that cannot be found.
        with suppress(Exception):
            return _SpeechHub(model.removeprefix("hf:")).is_ctc
    return isinstance(model, Recogniser)


def load_recogniser(model: object) -> Recogniser:
    """Return `model` if it is a `Recogniser`, or load it from `hf:NAME` or `file.py:function`."""
    if isinstance(model, str) and is_file_spec(model):
        model = find_factory(model)()
    if isinstance(model, Recogniser):
        return model
    if not (isinstance(model, str) and model.startswith("hf:")):
        raise CasemateError(
            "model must be a Recogniser or a CTC model such as hf:facebook/wav2vec2-base-960h, "
            f"got {model!r:.60}."
        )
    try:
        return _SpeechHub(model.removeprefix("hf:")).load_recogniser()
    except CasemateError:
        raise
    except Exception as error:  # Downloads and files raise many kinds of error.
        raise CasemateError(
            f"Cannot load the recogniser {model} ({summarise_error(error)}); check its name, and "
            "that it comes with its tokenizer and feature extractor."
        ) from error


class _SpeechHub(HuggingFaceHub):
    @property
    def is_ctc(self) -> bool:
        return any(name.endswith("ForCTC") for name in self._published_config.architectures or ())

    def load_recogniser(self) -> Recogniser:
        published, library = self._published_config, self.library
        model_type = library.MODEL_FOR_CTC_MAPPING[type(published)] if self.is_ctc else None
        if model_type is None or model_type.main_input_name != "input_values":
            raise CasemateError(
                f"hf:{self.name} is not a CTC model that takes waveforms; give one such as "
                "hf:facebook/wav2vec2-base-960h."
            )
        fields = self._select_architecture_fields(type(published)(), published.to_dict())
        with self._suppress_logging():
            extractor = library.Wav2Vec2FeatureExtractor.from_pretrained(self.name)
            tokenizer = library.Wav2Vec2CTCTokenizer.from_pretrained(self.name)
            network, loading_info = model_type.from_pretrained(
                self.name, config=type(published)(**fields), output_loading_info=True
            )
        # Only training uses the embedding of masked frames, and many checkpoints leave it out.
        if missing := [k for k in loading_info["missing_keys"] if "masked_spec_embed" not in k]:
            raise CasemateError(f"hf:{self.name} has no weights for {min(missing)}; give another.")
        tokens = tokenizer.convert_ids_to_tokens(list(range(published.vocab_size)))
        symbols = tuple(" " if t == str(tokenizer.word_delimiter_token) else t for t in tokens)
        return Recogniser(
            network.float(),
            Alphabet(symbols, tokenizer.pad_token_id),
            rate=extractor.sampling_rate,
            standardise=extractor.do_normalize,
        ).eval()
