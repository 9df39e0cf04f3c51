"""Parsing of the documentation pages into prose and fenced code blocks."""

import re
import shlex
from pathlib import Path
from string import Template
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]

CODE_BLOCK_PATTERN = re.compile(
    r"^(?P<indent> *)(?P<fence>`{3,}|~{3,})(?P<language>[^\n]*)\n(?P<code>.*?)^ *(?P=fence) *$",
    re.MULTILINE | re.DOTALL,
)
# The variables that the documentation tells the reader to set.
SHELL_VARIABLES = {"NODE": "0", "HOST": "localhost"}


class DocsCodeBlock(NamedTuple):
    """A fenced code block. `line` is the line number of its opening fence."""

    page: Path
    line: int
    language: str
    code: str


def extract_code_blocks(page):
    text = page.read_text("utf-8")
    return [
        DocsCodeBlock(
            page,
            text.count("\n", 0, match.start()) + 1,
            match["language"].strip(),
            re.sub(f"(?m)^{match['indent']}", "", match["code"]),
        )
        for match in CODE_BLOCK_PATTERN.finditer(text)
    ]


def extract_prose(page):
    return CODE_BLOCK_PATTERN.sub("", page.read_text("utf-8"))


def parse_commands(script):
    """Return the argv of each command in `script`, after variable and brace expansion."""
    lines = Template(script.replace("\\\n", "")).substitute(SHELL_VARIABLES).splitlines()
    commands = (shlex.split(line, comments=True) for line in lines)
    return [
        [expanded for word in argv for expanded in _expand_braces(word)]
        for argv in commands
        if argv
    ]


def _expand_braces(word):
    braces = re.fullmatch(r"(.*)\{(.*,.*)\}(.*)", word)
    return [braces[1] + item + braces[3] for item in braces[2].split(",")] if braces else [word]


def is_benchmark(argv):
    return argv[:2] == ["python", "-m"] and argv[2].startswith("benchmarks.")


def extract_benchmark_commands(page):
    """Return the benchmark commands in the code blocks and inline code of `page`."""
    scripts = [block.code for block in extract_code_blocks(page) if block.language == "sh"]
    quoted = re.findall(r"`(python\s+-m\s+benchmarks\.[^`]*)`", extract_prose(page))
    scripts += [" ".join(command.split()) for command in quoted]
    return [argv for script in scripts for argv in parse_commands(script) if is_benchmark(argv)]
