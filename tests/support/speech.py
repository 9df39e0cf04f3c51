"""A tiny speech recogniser, and recordings that it transcribes correctly."""

import torch
from torch import nn

from casemate.data.audio.waveforms import to_16_bits
from casemate.models.speech import Alphabet, Recogniser
from support.audio import write_clip

ALPHABET = Alphabet(("_", " ", "A", "B", "C"))
FRAME = 80
TONES = torch.sin(torch.arange(1, 6)[:, None] * torch.arange(FRAME) * 2 * torch.pi / FRAME)


class ToneNet(nn.Module):
    """Maps each tone to a symbol, and is sensitive to a faint pattern in the mirrored frame."""

    def __init__(self, is_quantised=False):
        super().__init__()
        self.tone_weight = nn.Parameter(TONES / 2)
        self.mirror_weight = nn.Parameter(60 * TONES.repeat(1, 7)[:, ::7])
        self.is_quantised = is_quantised

    def forward(self, x):
        frames = ((x * 2**15).round() / 2**15 if self.is_quantised else x).unfold(1, FRAME, FRAME)
        return frames @ self.tone_weight.T + frames.flip(1) @ self.mirror_weight.T


def build_recogniser(is_quantised=False):
    return Recogniser(ToneNet(is_quantised), ALPHABET)


def synthesise_clip(ctc_path):
    return to_16_bits(0.3 * TONES[["_ abc".index(symbol) for symbol in ctc_path]].flatten())


def build_logits(*ctc_paths):
    return torch.stack([20 * torch.eye(5)[["_ abc".index(s) for s in path]] for path in ctc_paths])


def write_sentences(directory):
    """Write two recordings. The reference of the second has one wrong word of three."""
    write_clip(directory / "one.wav", synthesise_clip("aa_bb  cc_aa_bb_"))
    write_clip(directory / "two.wav", synthesise_clip("bb_bb  aa_cc  bb_aa_"))
    (directory / "transcripts.tsv").write_text("file\ttext\none.wav\tAb, cab!\ntwo.wav\tbb ac bb\n")
    return directory
