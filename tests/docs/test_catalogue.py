from pathlib import Path

import pytest
import yaml

from casemate.cli import main
from scripts import make_catalogue

RECIPES = sorted((Path(__file__).parents[2] / "recipes").glob("*.yaml"))


def test_catalogue_page_matches_the_registry():
    remedy = "run scripts/make_catalogue.py"
    assert make_catalogue.PAGE_PATH.read_text("utf-8") == make_catalogue.render_page(), remedy


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_recipe_is_a_valid_harden_config(recipe, capsys):
    if "timm" in recipe.read_text("utf-8"):
        pytest.importorskip("timm")
    assert main(["harden", "--config", str(recipe), "--print_config"]) == 0
    configured, printed = (
        yaml.safe_load(recipe.read_bytes()),
        yaml.safe_load(capsys.readouterr().out),
    )
    assert all(printed[name] == configured[name] for name in ("threat", "batch_size", "augment"))
