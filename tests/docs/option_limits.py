"""Patches that cap the size of documented jobs. The real code still parses every option."""

import inspect
from functools import cache, wraps
from importlib import import_module
from pkgutil import walk_packages

from support.minimal_effort import minimise_effort

import casemate as cm
from casemate import registry
from casemate.engine import Recipe

# The maximum value of each option, in any attack, method, stage or model.
OPTION_LIMITS = {
    **dict.fromkeys(("epochs", "restarts"), 1),
    **dict.fromkeys(("steps", "rounds", "draws", "generations"), 2),
    **dict.fromkeys(("votes", "samples", "width", "trees"), 4),
    "queries": 10,
}
# The width of wide-resnet is a multiplier, not a number of channels.
LIMIT_OVERRIDES = {"wide-resnet": {"width": 1}}
CERTIFY_SAMPLES = 200


def apply_option_limits(monkeypatch):
    _import_all_modules()
    monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    for entry in registry.list_entries():
        if isinstance(entry.factory, type):
            _cap_options(
                monkeypatch, entry.factory, OPTION_LIMITS | LIMIT_OVERRIDES.get(entry.id, {})
            )
    minimise_effort(monkeypatch)
    monkeypatch.setitem(cm.certify.__kwdefaults__, "draws", CERTIFY_SAMPLES)
    monkeypatch.setattr(Recipe, "__post_init__", _wrap_recipe_validation(Recipe.__post_init__))


@cache
def _import_all_modules():
    """Import every module first: one imported under the caps would keep capped constants."""
    for module in walk_packages(cm.__path__, "casemate."):
        if not module.name.endswith("__main__"):
            import_module(module.name)


def _cap_options(monkeypatch, entry_class, limits):
    original, signature = entry_class.__init__, inspect.signature(entry_class.__init__)

    @wraps(original)
    def init_capped(*arguments, **options):
        bound = signature.bind(*arguments, **options)
        bound.apply_defaults()
        for name in limits.keys() & bound.arguments.keys():
            if type(bound.arguments[name]) is int:
                bound.arguments[name] = min(bound.arguments[name], limits[name])
        original(*bound.args, **bound.kwargs)

    if limits.keys() & signature.parameters.keys():
        monkeypatch.setattr(entry_class, "__init__", init_capped)


def _wrap_recipe_validation(validate):
    def validate_and_limit(recipe):
        validate(recipe)
        vars(recipe).update(epochs=OPTION_LIMITS["epochs"], budget=None)

    return validate_and_limit
