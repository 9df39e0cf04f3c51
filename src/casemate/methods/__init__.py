"""Training methods and add-ons."""

from casemate.engine import Addon, Losses, Method, Session
from casemate.methods.adaptive.budgets import Customized, Iaat, Ima, Mma
from casemate.methods.adaptive.curricula import Curriculum, Dat, Fat
from casemate.methods.addons.coral_mmd import CoralMmd
from casemate.methods.addons.early_stop import EarlyStop
from casemate.methods.addons.parseval import Parseval
from casemate.methods.addons.rotation import Rotation
from casemate.methods.addons.weights import Awp, Ema
from casemate.methods.baselines import FgsmAt, PgdAt, Standard, Tricks
from casemate.methods.efficient.coreset import Coreset
from casemate.methods.efficient.finetune import Finetune
from casemate.methods.ensembles.diversity import Adp, Gal
from casemate.methods.ensembles.dverge import Dverge
from casemate.methods.generative.feature_decoding import CaeAt, Ladder
from casemate.methods.generative.gan import GanSamples, RobGan
from casemate.methods.generative.gan_at import GanAt
from casemate.methods.generative.gandef import GanDef
from casemate.methods.generative.stackelberg import Stackelberg
from casemate.methods.generative.vae import OnManifold
from casemate.methods.gradient_reuse.atta import Atta, EpochFgsm
from casemate.methods.gradient_reuse.free import Free, Lhfat
from casemate.methods.gradient_reuse.yopo import Yopo
from casemate.methods.inner_attacks.adt import Adt
from casemate.methods.inner_attacks.evolutionary import Evolutionary
from casemate.methods.inner_attacks.hidden_noise import Anp, Layerwise
from casemate.methods.inner_attacks.iqls import Iqls
from casemate.methods.inner_attacks.mbeat import Mbeat
from casemate.methods.inner_attacks.riemannian import Riemannian
from casemate.methods.inner_attacks.transfer import EnsembleAt, Static
from casemate.methods.inner_attacks.tup import Tup
from casemate.methods.objectives.divergences import Alp, Ikl, Mart, Score
from casemate.methods.objectives.dual_head import DualHead
from casemate.methods.objectives.linear_heads import Atblr, He
from casemate.methods.objectives.llr import Llr
from casemate.methods.objectives.soft_labels import AdvInterp, AvMixup, FeatureScatter
from casemate.methods.objectives.trades import Trades
from casemate.methods.objectives.triplets import Mter, Tla
from casemate.methods.randomised.gradient_masking import Alat, Distill
from casemate.methods.randomised.smoothing import Consistency, Gaussian
from casemate.methods.rejection import Ccat, Rce
from casemate.methods.semi_supervised.atda import Atda
from casemate.methods.semi_supervised.consistency import PgdUnlabeled, Vat
from casemate.methods.semi_supervised.rocl import Rocl
from casemate.methods.semi_supervised.self_training import Generated, Rst, Uat
from casemate.methods.single_step.escalating import Escalating
from casemate.methods.single_step.fast import Fast, FastAdvPlus, NFgsm, StableFgsm
from casemate.methods.single_step.linearity import Elle, Fgsmr, GradAlign, GradReg
from casemate.methods.single_step.pap import Pap
from casemate.methods.single_step.sads import Sads
from casemate.methods.threat_specific.malware import Malware
from casemate.methods.threat_specific.pat import Pat
from casemate.methods.threat_specific.patches import Doa, PatchAt
from casemate.methods.threat_specific.pwws_at import PwwsAt
from casemate.methods.threat_specific.unions import EAt, Msd

__all__ = [
    "Addon",
    "Adp",
    "Adt",
    "AdvInterp",
    "Alat",
    "Alp",
    "Anp",
    "Atblr",
    "Atda",
    "Atta",
    "AvMixup",
    "Awp",
    "CaeAt",
    "Ccat",
    "Consistency",
    "CoralMmd",
    "Coreset",
    "Curriculum",
    "Customized",
    "Dat",
    "Distill",
    "Doa",
    "DualHead",
    "Dverge",
    "EAt",
    "EarlyStop",
    "Elle",
    "Ema",
    "EnsembleAt",
    "EpochFgsm",
    "Escalating",
    "Evolutionary",
    "Fast",
    "FastAdvPlus",
    "Fat",
    "FeatureScatter",
    "FgsmAt",
    "Fgsmr",
    "Finetune",
    "Free",
    "Gal",
    "GanAt",
    "GanDef",
    "GanSamples",
    "Gaussian",
    "Generated",
    "GradAlign",
    "GradReg",
    "He",
    "Iaat",
    "Ikl",
    "Ima",
    "Iqls",
    "Ladder",
    "Layerwise",
    "Lhfat",
    "Llr",
    "Losses",
    "Malware",
    "Mart",
    "Mbeat",
    "Method",
    "Mma",
    "Msd",
    "Mter",
    "NFgsm",
    "OnManifold",
    "Pap",
    "Parseval",
    "Pat",
    "PatchAt",
    "PgdAt",
    "PgdUnlabeled",
    "PwwsAt",
    "Rce",
    "Riemannian",
    "RobGan",
    "Rocl",
    "Rotation",
    "Rst",
    "Sads",
    "Score",
    "Session",
    "StableFgsm",
    "Stackelberg",
    "Standard",
    "Static",
    "Tla",
    "Trades",
    "Tricks",
    "Tup",
    "Uat",
    "Vat",
    "Yopo",
]
