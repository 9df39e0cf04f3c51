"""The strongest sequence of attacks for each threat that is not an L∞, L2 or L1 ball."""

from collections.abc import Sequence

from casemate.attacks.base import Attack
from casemate.attacks.black_box.sparse_rs import SparseRs
from casemate.attacks.black_box.square import Square
from casemate.attacks.gradient.apgd import ApgdCe
from casemate.attacks.gradient.patch import PatchSearch, Roa
from casemate.attacks.gradient.perceptual import Lpa
from casemate.attacks.gradient.sparse_pgd import SparsePgd
from casemate.attacks.gradient.spatial import FlowSearch
from casemate.attacks.problem import UnsupportedProblemError
from casemate.attacks.tabular.column_search import ColumnAscent, ColumnSearch
from casemate.attacks.tabular.feature_addition import AddFeatures, AddRelaxed
from casemate.attacks.text.word_swap import Pwws, WordSearch
from casemate.threats.base import Region
from casemate.threats.flow import FlowRegion
from casemate.threats.patch import PatchRegion
from casemate.threats.perceptual import PerceptualRegion
from casemate.threats.sparse import L0Ball
from casemate.threats.tabular.add_only import AddOnlyRegion
from casemate.threats.tabular.region import TabularRegion
from casemate.threats.text.word_swap import WordRegion


def strongest_for(region: Region) -> Sequence[Attack]:
    """Return the attacks to run in order, each on the examples that are still robust.

    All but the perceptual sequence include a gradient-free search, since training against small
    changes often leaves gradients that are uninformative about large ones.

    Args:
        region: The region to search.
    """
    if isinstance(region, L0Ball):
        return (
            SparsePgd(steps=100, restarts=1),
            SparseRs(queries=1000),
            SparsePgd(steps=100, restarts=10, projected=True),
            SparseRs(queries=1000, restarts=4),
            SparseRs(queries=5000),
        )
    if isinstance(region, FlowRegion):
        return FlowSearch(steps=40, restarts=10), ApgdCe(steps=50), Square(queries=5000)
    if isinstance(region, PatchRegion):
        return (
            PatchSearch(starts=16),
            Roa(stride=1),
            SparseRs(queries=1000),
            PatchSearch(starts=256),
            SparseRs(queries=3000),
        )
    if isinstance(region, PerceptualRegion):
        targeted = (Lpa(steps=40, rounds=2, penalty=3.0, rival=rank) for rank in range(1, 5))
        return Lpa(), *targeted, Lpa(steps=200, rounds=2, penalty=3.0)
    if isinstance(region, WordRegion):
        return Pwws(), WordSearch()
    if isinstance(region, AddOnlyRegion):
        return AddFeatures(restarts=3), AddRelaxed(steps=50, restarts=10), ColumnSearch(steps=8)
    if isinstance(region, TabularRegion):
        return ColumnAscent(steps=5), ApgdCe(steps=50), ColumnSearch(steps=8, restarts=3)
    raise UnsupportedProblemError(f"there is no attack sequence for a {type(region).__name__}")
