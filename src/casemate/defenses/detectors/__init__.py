"""The built-in detectors."""

from casemate.defenses.detectors.conv_stats import ConvStats
from casemate.defenses.detectors.dcn import Dcn
from casemate.defenses.detectors.density import Kde, RceTest
from casemate.defenses.detectors.discriminators import BinaryDetector, LayerDetector, OutlierClass
from casemate.defenses.detectors.feature_squeezing import FeatureSqueeze
from casemate.defenses.detectors.lid import Lid
from casemate.defenses.detectors.magnet import Magnet
from casemate.defenses.detectors.mmd import Discrepancy, Mmd
from casemate.defenses.detectors.odds import Odds
from casemate.defenses.detectors.pca import Pca
from casemate.defenses.detectors.uncertainty import Confidence, DropoutUncertainty

__all__ = [
    "BinaryDetector",
    "Confidence",
    "ConvStats",
    "Dcn",
    "Discrepancy",
    "DropoutUncertainty",
    "FeatureSqueeze",
    "Kde",
    "LayerDetector",
    "Lid",
    "Magnet",
    "Mmd",
    "Odds",
    "OutlierClass",
    "Pca",
    "RceTest",
]
