"""Reports, certificates, comparisons and speech reports, from the files of earlier releases.

The files in stored/ must open for ever: never regenerate one. A new field needs a new file.
"""

import copy
import json
import os
import re
import unicodedata
from dataclasses import asdict, fields, is_dataclass, replace
from html import unescape
from html.parser import HTMLParser
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import casemate as cm
from casemate.reports import serialisation as stored
from casemate.reports.rendering.formatting import escape_unprintable

KINDS = {
    "report": cm.Report,
    "certificate": cm.Certificate,
    "comparison": cm.Comparison,
    "speech": cm.SpeechReport,
}
FILES = sorted((Path(__file__).parent / "stored").glob("*.json"))
every_file = pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
INVALID_VALUES = (None, "x", [], 0, -1, 2**62, 10**400, 1e99, 5e-324, float("nan"))
HOSTILE = (
    "</title></style></svg></iframe><script>alert(1)</script><!--",
    "\"' onload='alert(1)' x=\"",
    "&lt;&#x202e;{{7*7}}{% raw %}{0}%s",
    "[a](b) **c** | `d` $\\frac{$ \\input{e} [bold]",
    "\x1b[2J\x1b]0;title\x07\x9b31m\r\n\0\b",
    "\u202e\u200f\u061c\u2067\u2028\udc80",
    "=SUM(A1)",
    "猫 שלום قطة 🐈",
    "W" * 3000,
)


def load_result(file):
    return KINDS[file.name.partition("-")[0]].load(file)


def iterate_paths(content, path=()):
    """Yield the path to every value, with the first of a list of plain values standing for all."""
    is_list = isinstance(content, list)
    if is_list or isinstance(content, dict):
        keys = range(len(content)) if is_list else content
        for key in (
            list(keys)[:1] if is_list and not isinstance(next(iter(content), 0), dict) else keys
        ):
            yield (*path, key)
            yield from iterate_paths(content[key], (*path, key))


def contains_values(saved, old):
    if isinstance(old, dict):
        return all(
            key in saved and contains_values(saved[key], value) for key, value in old.items()
        )
    if isinstance(old, list):
        return len(saved) == len(old) and all(map(contains_values, saved, old))
    return saved == (pytest.approx(old) if isinstance(old, float) else old)


def render_pages(result):
    """The result's page, and that of its examples if it has one."""
    return "".join(text for name, text in result._render_files().items() if name.endswith(".html"))


@every_file
def test_stored_file_round_trips_every_value(file, tmp_path):
    result = load_result(file)
    result.save(tmp_path)
    reloaded, stored_content = type(result).load(tmp_path), json.loads(file.read_text())
    # The inputs are in a file of their own, and only the two files together have every value.
    content = json.loads((tmp_path / result._format.json_file).read_text())
    content |= asdict(reloaded._record) | {"format_version": stored_content["format_version"]}
    assert contains_values(content, stored_content)
    assert reloaded.summary() == result.summary()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("report-1-defended", ["AUC 0.60", "Loss near the", "<audio", "<mark>fine", "at 16 kHz"]),
        ("report-1-defended", ["income", "Largest changes", "vote of 20", "16 independent"]),
        ("certificate-1", ["certified right on 50.0% of 4", "L2 size up to 0.1", "trained-on"]),
        (
            "comparison-1",
            ["only hard has a reliable figure: 62.5%", "trained by trades", "briefly"],
        ),
        ("speech-1", ["open up</bdi>” for 50.0%", "refused 0 of 2 clean", "<audio", "steps 400"]),
    ],
)
def test_stored_file_renders_its_page(name, words):
    page = render_pages(load_result(FILES[0].with_name(f"{name}.json")))
    assert [item for item in words if item not in page] == []


def test_stored_files_use_every_field():
    def iterate_declared_fields(kind):
        if is_dataclass(kind):
            for field in fields(kind):
                yield from [(kind, field.name), *iterate_declared_fields(field.type)]
        for part in get_args(kind):
            yield from iterate_declared_fields(part)

    def iterate_used_fields(value):
        if is_dataclass(value):
            for field in fields(value):
                if (part := getattr(value, field.name)) not in (None, [], {}, field.default):
                    yield from [(type(value), field.name), *iterate_used_fields(part)]
        elif isinstance(value, list | dict):
            for part in value.values() if isinstance(value, dict) else value:
                yield from iterate_used_fields(part)

    records = [load_result(file)._record for file in FILES]
    assert {type(result) for result in map(load_result, FILES)} == set(KINDS.values())
    expected = {item for record in records for item in iterate_declared_fields(type(record))}
    assert expected - {item for record in records for item in iterate_used_fields(record)} == set()


@every_file
@pytest.mark.slow
def test_load_rejects_any_edit_that_changes_the_headline(file, tmp_path):
    content, edited, original = (
        json.loads(file.read_text()),
        tmp_path / file.name,
        load_result(file),
    )
    headline, rejected_count = original._format.compute_headline, 0
    kinds = {
        tuple(0 if isinstance(k, int) else k for k in path): path for path in iterate_paths(content)
    }
    for *parents, key in kinds.values():
        for value in INVALID_VALUES:
            parent = changed = copy.deepcopy(content)
            for step in parents:
                parent = parent[step]
            parent[key] = value
            edited.write_text(json.dumps(changed))
            try:
                result = load_result(edited)
            except cm.CasemateError as error:
                assert str(error).isprintable() and len(str(error)) < 500
                rejected_count += 1
                continue
            assert stored._matches_value(headline(result._record), headline(original._record))
            rendered = re.sub('src="[^"]*"', "", render_pages(result)) + result.summary()
            assert not re.search(r"\b(nan|inf)\b", rendered), (parents, key, value)
    assert rejected_count > 3 * len(kinds)


@every_file
def test_load_rejects_a_truncated_file(file, tmp_path):
    content = file.read_bytes().rstrip()
    for end in range(0, len(content), len(content) // 20):
        (tmp_path / file.name).write_bytes(content[:end])
        with pytest.raises(cm.CasemateError, match="damaged"):
            load_result(tmp_path / file.name)


@pytest.mark.parametrize("name", KINDS)
def test_load_rejects_huge_files_pipes_and_other_kinds(name, tmp_path, monkeypatch):
    with pytest.raises(cm.CasemateError, match=f"not a Casemate {name}"):
        KINDS[name].load(next(file for file in FILES if not file.name.startswith(name)))
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / f"{name}.json")
        with pytest.raises(cm.CasemateError, match="not a file"):
            KINDS[name].load(tmp_path)
    monkeypatch.setattr(stored, "MAX_FILE_BYTES", 100)
    with pytest.raises(cm.CasemateError, match="at most"):
        KINDS[name].load(FILES[0])


def append_suffix(value, suffix):
    """Return the record with `ending` after every free text in it, the keys of its dicts too."""
    if is_dataclass(value):
        free = [field.name for field in fields(value) if get_origin(field.type) is not Literal]
        return replace(
            value, **{name: append_suffix(getattr(value, name), suffix) for name in free}
        )
    if isinstance(value, dict):
        return {key + suffix: append_suffix(part, suffix) for key, part in value.items()}
    if isinstance(value, list):
        return [append_suffix(part, suffix) for part in value]
    return value + suffix if isinstance(value, str) else value


class ParsedPage(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text, self.values = [], "", {}
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags += [(tag, [name for name, _ in attributes])] * (tag != "mark")
        self.values |= dict(attributes)

    def handle_data(self, data):
        self.text += data


def find_control_characters(text):
    """Return the characters that a terminal or a browser would interpret, and not show."""
    bidi_controls = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}
    return {
        letter
        for letter in set(text) - {"\n"}
        if unicodedata.category(letter) in ("Cc", "Cs", "Zl", "Zp")
        or unicodedata.bidirectional(letter) in bidi_controls
        or letter in "\u200f\u061c"
    }


@every_file
@settings(max_examples=8)
@given(suffix=st.lists(st.sampled_from(HOSTILE) | st.text(), max_size=4).map("".join))
@example(suffix="".join(HOSTILE))
def test_every_output_escapes_any_text(file, suffix):
    original = load_result(file)
    plain, result = (
        type(original)(append_suffix(original._record, item)) for item in ("z", suffix + "z")
    )
    page, cell = render_pages(result), ParsedPage(result._repr_html_())
    assert ParsedPage(page).tags == ParsedPage(render_pages(plain)).tags
    assert escape_unprintable(suffix) in ParsedPage(page).text
    assert [tag for tag, _ in cell.tags] == ["iframe"] and cell.values[
        "srcdoc"
    ] == result._render_page()
    table = "".join(map("".join, result.build_table())) if isinstance(result, cm.Comparison) else ""
    assert (
        find_control_characters(unescape(page) + result.summary() + repr(result) + table) == set()
    )
