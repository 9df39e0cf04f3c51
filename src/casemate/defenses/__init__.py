"""Purifiers and detectors that run with the classifier, and the pipeline that combines them."""

from casemate.defenses.composite import Assembly
from casemate.defenses.detectors.audio.noise_flooding import NoiseFlood, NoiseFloodTrees
from casemate.defenses.detectors.audio.temporal_dependency import TemporalDependency
from casemate.defenses.detectors.audio.threshold_vote import ThresholdVote
from casemate.defenses.detectors.base import Detector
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
from casemate.defenses.learner import Learner, Lesson
from casemate.defenses.pipeline.core import Pipeline
from casemate.defenses.pipeline.prediction import Prediction
from casemate.defenses.purifiers.audio.codecs import Aac, Amr, Mp3, Opus, Speex
from casemate.defenses.purifiers.audio.transforms import (
    AudioDownsample,
    AudioQuantize,
    AudioSmooth,
    BandPass,
    PanLengthen,
)
from casemate.defenses.purifiers.image.filters import GaussianBlur, Mean, Median
from casemate.defenses.purifiers.image.interval_noise import IntervalNoise
from casemate.defenses.purifiers.image.jpeg import Jpeg
from casemate.defenses.purifiers.image.quantisation import BitDepth, Threshold
from casemate.defenses.purifiers.image.quilting import Quilt
from casemate.defenses.purifiers.image.rescaling import CropRescale, ResizePad
from casemate.defenses.purifiers.image.thermometer import Thermometer
from casemate.defenses.purifiers.image.total_variation import TvMin
from casemate.defenses.purifiers.in_model.activation_pruning import Sap
from casemate.defenses.purifiers.in_model.feature_denoising import FeatureDenoise
from casemate.defenses.purifiers.in_model.forest import Forest
from casemate.defenses.purifiers.in_model.knn import Knn
from casemate.defenses.purifiers.in_model.noise_layer import NoiseLayer
from casemate.defenses.purifiers.learned.atop.stage import Atop
from casemate.defenses.purifiers.learned.denoisers.autoencoders import Ae, Cae, Dae
from casemate.defenses.purifiers.learned.denoisers.gan import Gcn, Nrp
from casemate.defenses.purifiers.learned.denoisers.guided import (
    HgdCgd,
    HgdFgd,
    HgdLgd,
    PixelDenoiser,
)
from casemate.defenses.purifiers.learned.generative.defense_gan import DefenseGan
from casemate.defenses.purifiers.learned.generative.diffpure import DiffPure
from casemate.defenses.purifiers.learned.generative.pixel_defend import PixelDefend
from casemate.defenses.purifiers.learned.generative.puvae import PuVae
from casemate.defenses.purifiers.pca_projection import PcaProject
from casemate.defenses.purifiers.smoothing import Smooth
from casemate.models.observation import Observation
from casemate.models.stages import Fitting, Stage

__all__ = [
    "Aac",
    "Ae",
    "Amr",
    "Assembly",
    "Atop",
    "AudioDownsample",
    "AudioQuantize",
    "AudioSmooth",
    "BandPass",
    "BinaryDetector",
    "BitDepth",
    "Cae",
    "Confidence",
    "ConvStats",
    "CropRescale",
    "Dae",
    "Dcn",
    "DefenseGan",
    "Detector",
    "DiffPure",
    "Discrepancy",
    "DropoutUncertainty",
    "FeatureDenoise",
    "FeatureSqueeze",
    "Fitting",
    "Forest",
    "GaussianBlur",
    "Gcn",
    "HgdCgd",
    "HgdFgd",
    "HgdLgd",
    "IntervalNoise",
    "Jpeg",
    "Kde",
    "Knn",
    "LayerDetector",
    "Learner",
    "Lesson",
    "Lid",
    "Magnet",
    "Mean",
    "Median",
    "Mmd",
    "Mp3",
    "NoiseFlood",
    "NoiseFloodTrees",
    "NoiseLayer",
    "Nrp",
    "Observation",
    "Odds",
    "Opus",
    "OutlierClass",
    "PanLengthen",
    "Pca",
    "PcaProject",
    "Pipeline",
    "PixelDefend",
    "PixelDenoiser",
    "Prediction",
    "PuVae",
    "Quilt",
    "RceTest",
    "ResizePad",
    "Sap",
    "Smooth",
    "Speex",
    "Stage",
    "TemporalDependency",
    "Thermometer",
    "Threshold",
    "ThresholdVote",
    "TvMin",
]
