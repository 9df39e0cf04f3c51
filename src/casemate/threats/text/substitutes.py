"""Word tokenisation, and substitutes from WordNet's synonyms or a user's table."""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from os import PathLike
from pathlib import Path
from typing import Any

from casemate.data.text_files import decode_text
from casemate.errors import CasemateError
from casemate.threats.parsing import parse_threat_file
from casemate.threats.text.wordnet import WordNet

SubstituteTable = Mapping[str, Iterable[str]] | PathLike[str] | tuple[str, ...]
"""A mapping, a file, or the stored form: lines of a word and its substitutes, tab-separated."""

# Accents and the vowel signs of Indian scripts are not letters to `re`.
_MARKS = "".join(c for c in map(chr, range(0x300, 0x2000)) if unicodedata.category(c)[0] == "M")
WORD_PATTERN = re.compile(rf"[\w{_MARKS}]+(?:(?:-|['’](?![sS]\b))[\w{_MARKS}]+)*")

# WordNet has no function words, and would read "in" as inch and "who" as an agency. The last
# line has the fragments of contractions in tokenised text.
FUNCTION_WORDS = frozenset(
    WORD_PATTERN.findall("""
    a an the this that these those each every either neither some any all both few more most other
    such own same no nor not only very too so than then there here now just again once also
    i me my mine myself we us our ours ourselves you your yours yourself yourselves he him his
    himself she her hers herself it its itself they them their theirs themselves
    what which who whom whose when where why how whether something anything everything
    am is are was were be been being have has had having do does did doing
    can cannot could may might must shall should will would
    and but or if because as until unless although though while since
    of at by for with without about against among between into onto through during before after
    above below to toward towards from up upon down in out on off over under
    s t d m re ve ll em n't ca wo ai
    """)
)

# Minimum fraction of a text's letters in known words. Short foreign words often look English.
MIN_ENGLISH_FRACTION = 0.6
WORD_CACHE_SIZE = 2**17
MAX_FILE_BYTES = 2**27


class Substitutes:
    """The substitutes of each word, in the word's own letter case."""

    def __init__(self, source: WordNet | tuple[str, ...]) -> None:
        self._wordnet = source if isinstance(source, WordNet) else None
        rows = [] if isinstance(source, WordNet) else [line.split("\t") for line in source]
        self._table = {word: others for word, *others in rows}
        self.get_substitutes = lru_cache(WORD_CACHE_SIZE)(self._find_substitutes)

    def can_attack(self, text: str) -> bool:
        """Return whether `text` has a word to swap and, under WordNet, is English."""
        words = WORD_PATTERN.findall(text)
        if not any(map(self.get_substitutes, words)):
            return False
        if self._wordnet is None:
            return True
        parts = re.split("[-'’ ]", " ".join(words).lower())
        known = (part for part in parts if part in FUNCTION_WORDS or self._wordnet.has_word(part))
        return sum(map(len, known)) >= MIN_ENGLISH_FRACTION * sum(map(len, parts))

    def _find_substitutes(self, word: str) -> tuple[str, ...]:
        key = _normalise_word(word)
        others: Sequence[str] = self._table.get(key, ())
        if self._wordnet and key not in FUNCTION_WORDS:
            others = list(filter(WORD_PATTERN.fullmatch, self._wordnet.find_synonyms(key)))
        if len(word) > 1 and word.isupper():
            others = [other.upper() for other in others]
        elif word[0].isupper():
            others = [other[0].upper() + other[1:] for other in others]
        return tuple(other for other in dict.fromkeys(others) if other != word)


@lru_cache(maxsize=4)
def build_substitutes(source: WordNet | tuple[str, ...]) -> Substitutes:
    """Return the cached `Substitutes` of `source`: WordNet or a serialised table."""
    return Substitutes(source)


def serialise_substitutes(table: SubstituteTable) -> tuple[str, ...]:
    """Validate `table` and return its lines. A string is never a path: it may be from run.json."""
    rows: Iterable[tuple[Any, Any]]
    if isinstance(table, PathLike):
        remedy = "give a JSON object, or lines of a word and then its substitutes"
        parse = partial(_parse_table, Path(table).suffix)
        rows = parse_threat_file(Path(table), parse, "substitutes", remedy, MAX_FILE_BYTES)
    elif isinstance(table, Mapping):
        rows = table.items()
    elif isinstance(table, tuple) and all(isinstance(line, str) for line in table):
        rows = ((word, others) for word, *others in (line.split("\t") for line in table))
    else:
        raise CasemateError(
            "substitutes must be a mapping from each word to a list of words, or a file as a "
            f"pathlib.Path, got {table!r:.60}."
        )
    merged: dict[str, list[str]] = {}
    for word, others in rows:
        listed = _validate_entry(word, others)
        merged.setdefault(_normalise_word(word), []).extend(listed)
    if not any(merged.values()):
        raise CasemateError("The table of substitutes has none; give each word at least one.")
    entries = sorted(merged.items())
    return tuple("\t".join([word, *sorted(set(others))]) for word, others in entries if others)


def _normalise_word(word: str) -> str:
    return unicodedata.normalize("NFC", word).lower().replace("’", "'")


def _validate_entry(word: object, substitutes: Any) -> list[str]:
    # Such an entry would match nothing, and the model would appear robust to it.
    if not isinstance(word, str) or not WORD_PATTERN.fullmatch(word):
        raise CasemateError(
            f"The table of substitutes has an entry for {word!r:.60}, which is not one word; "
            "remove it."
        )
    is_collection = isinstance(substitutes, Iterable) and not isinstance(substitutes, str)
    listed = [*substitutes] if is_collection else [substitutes]
    for other in listed:
        if not isinstance(other, str) or not other.strip() or "\t" in other:
            raise CasemateError(
                f"A substitute for {word!r} must be text without tabs, got {other!r:.60}."
            )
    return listed


def _parse_table(suffix: str, content: bytes) -> Iterable[tuple[Any, Any]]:
    text = decode_text(content)
    if suffix.lower() == ".json":
        return dict(json.loads(text)).items()
    separator = next((mark for mark in "\t;," if mark in text), None)
    lines = ([cell.strip(' "') for cell in line.split(separator)] for line in text.splitlines())
    return [(cells[0], [*filter(None, cells[1:])]) for cells in lines if any(cells)]
