"""The default model, threat, method and attack."""

from casemate.data.schema import Schema
from casemate.errors import CasemateError
from casemate.models.loading.factory import DEFAULT_MODEL
from casemate.registry import get_registered_id
from casemate.threats import Threat

DEFAULT_IMAGE_THREAT = "linf:8/255"
DEFAULT_METHOD = "escalating"
METHOD_BY_THREAT = {"word-swap": "pwws-at", "add-only": "malware", "columns": "pgd-at"}
DEFAULT_ATTACK = "pgd"
ATTACK_BY_THREAT = {"word-swap": "pwws", "add-only": "add-only", "columns": "column-search"}


def get_default_attack(threat: Threat) -> str:
    """Return the id of the default attack for `threat`."""
    return ATTACK_BY_THREAT.get(get_registered_id(threat.members[0]), DEFAULT_ATTACK)


def get_default_model(schema: Schema | None) -> str:
    """Return the id of the default model for data with `schema` (None for images and arrays)."""
    return schema.model if schema else DEFAULT_MODEL


def get_default_threat(schema: Schema | None) -> str:
    """Return the default threat for data with `schema`. Raise for a table, which has none."""
    threat = schema.threat if schema else DEFAULT_IMAGE_THREAT
    if threat is None:
        raise CasemateError(
            "No threat suits every table; give one, such as --threat columns:5%, or add-only:10 "
            "for malware. `casemate list threat` shows them all."
        )
    return threat


def get_default_method(threat: Threat, schema: Schema | None = None) -> str:
    """Return the id of the default training method for `threat` and data with `schema`."""
    fallback = schema.method if schema else DEFAULT_METHOD
    return METHOD_BY_THREAT.get(get_registered_id(threat.members[0]), fallback)
