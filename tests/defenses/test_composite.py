"""Parsing stored composite specifications."""

from dataclasses import dataclass

from casemate.defenses import Assembly
from casemate.defenses.composite import EnsembleSpec, parse_assembly


class IntermediateAssembly(Assembly):
    """An abstract base class with no id."""


class UnnamedEnsembleSpec(EnsembleSpec):
    """A subclass that inherits its id."""


@dataclass(frozen=True, kw_only=True)
class NamedEnsembleSpec(EnsembleSpec):
    id = "named-ensemble"


def test_parse_assembly_finds_indirect_subclasses_and_skips_those_without_their_own_id():
    for spec in (EnsembleSpec(members=2), NamedEnsembleSpec(members=4)):
        assert parse_assembly(**spec.to_json()) == spec
