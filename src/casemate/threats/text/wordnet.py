"""Synonyms from the WordNet database files that a package manager or NLTK installed."""

import os
import sys
import zipfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from casemate.errors import CasemateError, summarise_error

WordNetDirectory = Path | zipfile.Path

INSTALL_HINT = (
    "run `apt install wordnet-base`, or `pip install nltk` and `python -m nltk.downloader "
    "wordnet`, or set WNSEARCHDIR to the directory that holds its index.noun"
)

# The suffixes that WordNet's `morphy` removes from a word, and their replacements.
SUFFIX_RULES = {
    "noun": "s: ses:s xes:x zes:z ches:ch shes:sh men:man ies:y",
    "verb": "s: ies:y es:e es: ed:e ed: ing:e ing:",
    "adj": "er: est: er:e est:e",
    "adv": "",
}


class _PartOfSpeech:
    def __init__(self, directory: WordNetDirectory, name: str) -> None:
        self.synsets = (directory / f"data.{name}").read_bytes()
        # The licence at the top of a file is indented.
        lines = (directory / f"index.{name}").read_text(encoding="utf-8").splitlines()
        self.index = dict(line.split(" ", 1) for line in lines if line[:1].strip())
        exceptions = (directory / f"{name}.exc").read_text(encoding="utf-8")
        irregular = map(str.split, exceptions.split("\n"))
        self.irregular = {forms[0]: forms[1:] for forms in irregular if forms}
        self.suffix_rules = [rule.split(":") for rule in SUFFIX_RULES[name].split()]

    def find_base_forms(self, word: str) -> list[str]:
        rules = self.suffix_rules
        regular = [word.removesuffix(old) + new for old, new in rules if word.endswith(old)]
        return [form for form in (word, *self.irregular.get(word, regular)) if form in self.index]

    def iterate_lemmas(self, word: str) -> Iterator[str]:
        for form in self.find_base_forms(word):
            entry = self.index[form].split()
            for offset in entry[-int(entry[1]) :]:
                start = int(offset)
                synset = self.synsets[start : self.synsets.find(b"\n", start)].decode().split()
                if synset[:1] != [offset]:
                    raise CasemateError(f"WordNet's files are inconsistent; {INSTALL_HINT}.")
                # An adjective may carry a mark of its position, as in galore(ip).
                for lemma in synset[4 : 4 + 2 * int(synset[3], 16) : 2]:
                    yield lemma.partition("(")[0].lower()


class WordNet:
    """Looks up words in lower case, inflected or not."""

    def __init__(self, directory: WordNetDirectory) -> None:
        self._parts = [_PartOfSpeech(directory, name) for name in SUFFIX_RULES]

    def has_word(self, word: str) -> bool:
        return any(part.find_base_forms(word) for part in self._parts)

    def find_synonyms(self, word: str) -> tuple[str, ...]:
        """Return the base forms of the other single words that share a sense with `word`."""
        lemmas = dict.fromkeys(lemma for part in self._parts for lemma in part.iterate_lemmas(word))
        return tuple(lemma for lemma in lemmas if lemma != word and "_" not in lemma)


def find_wordnet() -> WordNet:
    """Load WordNet from WNSEARCHDIR, NLTK_DATA or a default directory."""
    return _load_wordnet(os.environ.get("WNSEARCHDIR"), os.environ.get("NLTK_DATA", ""))


@cache
def _load_wordnet(search_directory: str | None, nltk_data: str) -> WordNet:
    try:
        defaults = _iterate_default_directories(nltk_data)
        for directory in [Path(search_directory)] if search_directory else defaults:
            if (directory / "index.noun").exists():
                return WordNet(directory)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise CasemateError(
            f"WordNet cannot be read ({summarise_error(error)}); {INSTALL_HINT}."
        ) from error
    cause = f"is not in {search_directory}" if search_directory else "is not installed"
    raise CasemateError(
        f"WordNet {cause}; {INSTALL_HINT}; or give the threat your own table of substitutes."
    )


def _iterate_default_directories(nltk_data: str) -> Iterator[WordNetDirectory]:
    homes = (Path.home(), sys.prefix, os.environ.get("APPDATA"), "/usr/share", "/usr/local/share")
    named = [Path(directory) for directory in nltk_data.split(os.pathsep) if directory]
    for root in (*named, *(Path(home, "nltk_data") for home in homes if home)):
        yield root / "corpora" / "wordnet"
        if (archive := root / "corpora" / "wordnet.zip").is_file():
            yield zipfile.Path(archive, "wordnet/")
    yield Path("/usr/share/wordnet")
