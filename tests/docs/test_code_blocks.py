"""Runs every fenced code block of the documentation verbatim, in page order."""

import shutil

import pytest
from docs.block_runners import run_block
from docs.pages import PAGES, extract_code_blocks
from docs.workspace import PageGlobals

pytestmark = [pytest.mark.usefixtures("workspace"), pytest.mark.filterwarnings("ignore")]

REQUIRED_PROGRAMS = {"audio-defences.md": "ffmpeg"}


def run_page(page):
    variables = PageGlobals(page)
    for block in extract_code_blocks(page):
        try:
            run_block(block, variables)
        except BaseException as error:
            error.add_note(f"In the block at {page.name}:{block.line}")
            raise


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * page.name.startswith("audio"))
        for page in filter(extract_code_blocks, PAGES)
    ],
)
def test_page_code_blocks_run(page):
    if page.name in REQUIRED_PROGRAMS and not shutil.which(REQUIRED_PROGRAMS[page.name]):
        pytest.skip(f"{REQUIRED_PROGRAMS[page.name]} is not installed")
    run_page(page)


@pytest.mark.parametrize(
    ("language", "code", "message"),
    [
        ("python", "cm.harden(model, data, threat, epoch=3)", "epoch"),
        ("python", "cm.harden(model, data, threat, epochs=3, budget=60)", "not both"),
        ("python", "cm.methods.PgdAt(step=3)", "step"),
        ("python", "cm.methods.PgdAt(steps=-1)", "steps"),
        ("python", "cm.audit(model, test, threat).robustness", "robustness"),
        ("python", "unheard_of", "unheard_of"),
        ("sh", "casemate harden --data photos/ --epoch 3", "casemate harden"),
        ("sh", "casemate harden --data photos/ --model timm:resnet19", "casemate harden"),
        ("sh", "casemate audit runs/z --fail-under 0.4", "casemate audit"),
        ("sh", "pip install casemate", "cannot run pip"),
        ("sh", "make nothing", "nothing"),
        ("yaml", "methods: trades", "casemate harden"),
        ("json", '{"epoch": 1, "metrics": {"dirty": 0.5}}', "these keys"),
        ("bash", "casemate list", "language"),
        ("", "casemate list", "language"),
    ],
)
def test_run_page_raises_on_an_invalid_block(language, code, message, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"# A page\n\n```{language}\n{code}\n```\n")
    with pytest.raises(Exception, match=message):
        run_page(page)
