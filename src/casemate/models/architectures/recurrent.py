"""The built-in text classifier."""

import re
import zlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

import torch
from torch import Tensor, nn

from casemate.errors import require_count, require_number
from casemate.models.architectures.common import require_rank
from casemate.models.interface.tokens import map_length_buckets, require_texts
from casemate.registry import register

TOKEN_PATTERN = re.compile(r"\[unk\]|\w+|\S")
STEM_LENGTH = 5
TOKENS_PER_PASS = 2**16
# A word absent from training keeps its initial embedding, which should have almost no effect.
EMBEDDING_INIT_STD = 0.01


@register("model", "gru", modalities=("text",), cost="6,000 multiply-adds a word")
class Gru(nn.Module):
    """A small recurrent network over hashed words, for texts of any length.

    A word's embedding is the sum of two rows of a table, chosen by hashes of the word and of its
    first five letters, so there is no vocabulary to fit or to store. Letter case is ignored.

    Args:
        width: The size of a word embedding and of the recurrent state.
        buckets: Rows in the embedding table.
        dropout: The fraction of embedding values that training sets to zero.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        classes: int,
        *,
        width: int = 32,
        buckets: int = 2**16,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        require_rank("gru", input_shape, 0, "text", "`casemate list model` shows the others")
        require_count("width", width, 1, 512)
        require_count("buckets", buckets, 1, 2**20)
        require_number("dropout", dropout, most=0.95)
        self.vectors = nn.Embedding(buckets, width)
        nn.init.normal_(self.vectors.weight, std=EMBEDDING_INIT_STD)
        self.dropout = nn.Dropout(dropout)
        self.recurrent = nn.GRU(width, width)
        self.head = nn.Linear(width, classes)

    def forward(self, texts: Sequence[str]) -> Tensor:
        require_texts(texts)
        # An empty text is read as one token of its own.
        rows = [[*chain.from_iterable(map(_hash_tokens, text.split()))] or [0] for text in texts]
        device = self.head.weight.device
        features = map_length_buckets(rows, self._encode_tokens, device, max_tokens=TOKENS_PER_PASS)
        return self.head(self.dropout(features))

    def _encode_tokens(self, token_hashes: Tensor, mask: Tensor) -> Tensor:
        word, stem = token_hashes.T >> 31, token_hashes.T & (2**31 - 1)
        vectors = self.vectors(torch.stack([word, stem]) % self.vectors.num_embeddings).sum(0)
        states, _ = self.recurrent(self.dropout(vectors))
        # The padding comes last, so no real state depends on it.
        return states.masked_fill(~mask.T[..., None], -torch.inf).amax(0)


@lru_cache(maxsize=2**17)
def _hash_tokens(word: str) -> tuple[int, ...]:
    """Hash each token of `word` into 31 bits for the token and 31 for its stem."""

    def hash_text(text: str) -> int:
        return zlib.crc32(text.encode(errors="surrogatepass")) >> 1

    tokens = TOKEN_PATTERN.findall(word.lower())
    return tuple(hash_text(token) << 31 | hash_text(f"{token[:STEM_LENGTH]} ") for token in tokens)
