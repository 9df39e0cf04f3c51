"""The links, file paths and Python names in the documentation resolve."""

import re
from pkgutil import resolve_name

import pytest
from docs.pages import PAGES, ROOT, extract_prose

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def extract_links(page):
    """Return the file and the anchor of each relative link in `page`."""
    prose = re.sub(r"`[^`]*`", "", extract_prose(page))
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose)
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in targets]


def extract_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)$", extract_prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@parametrize_pages
def test_links_resolve_to_a_file_and_a_heading(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in extract_links(page)
        if not file.exists() or (anchor and anchor not in extract_anchors(file))
    ]
    assert not broken


@parametrize_pages
def test_quoted_repository_paths_exist(page):
    directories = "benchmarks|examples|recipes|scripts|src|tests"
    paths = re.findall(rf"[` ]((?:{directories})/[\w./-]+)[` :]", extract_prose(page))
    assert not [name for name in paths if not (ROOT / name).exists()]


@parametrize_pages
def test_quoted_python_names_exist(page):
    for name in re.findall(r"`(?:cm|casemate)\.(?!json`)(\w[\w.]*)", extract_prose(page)):
        assert resolve_name(f"casemate.{name}") is not None


@parametrize_pages
def test_code_fences_are_closed(page):
    assert not re.search(r"(?m)^ *(```|~~~)", extract_prose(page))


def test_readme_links_to_every_page():
    readme, *other_pages = PAGES
    assert not set(other_pages) - {file for file, _ in extract_links(readme)}
