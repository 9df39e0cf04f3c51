"""Purifiers that map a corrupted image to the clean one in a single pass."""

from casemate.defenses.purifiers.learned.denoisers.autoencoders import Ae, Cae, Dae
from casemate.defenses.purifiers.learned.denoisers.gan import Gcn, Nrp
from casemate.defenses.purifiers.learned.denoisers.guided import (
    HgdCgd,
    HgdFgd,
    HgdLgd,
    PixelDenoiser,
)

__all__ = ["Ae", "Cae", "Dae", "Gcn", "HgdCgd", "HgdFgd", "HgdLgd", "Nrp", "PixelDenoiser"]
