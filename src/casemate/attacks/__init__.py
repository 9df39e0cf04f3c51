"""Attacks, their goals, and the verification of their results."""

from casemate.attacks.audio.waveform import CwAudio, GeneticAudio
from casemate.attacks.base import Attack
from casemate.attacks.black_box.greedy import Greedy
from casemate.attacks.black_box.hop_skip_jump import HopSkipJump
from casemate.attacks.black_box.one_pixel import OnePixel
from casemate.attacks.black_box.random_noise import RandomNoise
from casemate.attacks.black_box.sparse_rs import SparseRs
from casemate.attacks.black_box.spsa import Spsa
from casemate.attacks.black_box.square import Square
from casemate.attacks.black_box.transfer import Transfer
from casemate.attacks.goals import Diverge, Goal, Misclassify, Target
from casemate.attacks.gradient.apgd import ApgdCe, ApgdDlr, ApgdL1, ApgdT
from casemate.attacks.gradient.fgsm_variants import Bim, IterLl, MiFgsm, RFgsm, RStepLl, StepLl
from casemate.attacks.gradient.jsma import Jsma
from casemate.attacks.gradient.patch import PatchSearch, Roa
from casemate.attacks.gradient.perceptual import FastLpa, Lpa
from casemate.attacks.gradient.pgd import Fgsm, Pgd
from casemate.attacks.gradient.sparse_pgd import SparsePgd
from casemate.attacks.gradient.spatial import FlowSearch, StAdv
from casemate.attacks.gradient.ssp import Ssp
from casemate.attacks.gradient.universal import (
    FixedPatch,
    FixedPerturbation,
    Universal,
    UniversalPatch,
)
from casemate.attacks.minimum_norm.carlini_wagner import CwL0, CwL2, CwLinf
from casemate.attacks.minimum_norm.deepfool import DeepFool
from casemate.attacks.minimum_norm.fab import Fab
from casemate.attacks.minimum_norm.fmn import Fmn
from casemate.attacks.minimum_norm.lbfgs import Lbfgs
from casemate.attacks.problem import Problem
from casemate.attacks.reference.autoattack import AutoAttack, AutoAttackRand
from casemate.attacks.tabular.column_search import ColumnAscent, ColumnSearch
from casemate.attacks.tabular.feature_addition import AddFeatures, AddRelaxed
from casemate.attacks.text.word_swap import Pwws, WordSearch

__all__ = [
    "AddFeatures",
    "AddRelaxed",
    "ApgdCe",
    "ApgdDlr",
    "ApgdL1",
    "ApgdT",
    "Attack",
    "AutoAttack",
    "AutoAttackRand",
    "Bim",
    "ColumnAscent",
    "ColumnSearch",
    "CwAudio",
    "CwL0",
    "CwL2",
    "CwLinf",
    "DeepFool",
    "Diverge",
    "Fab",
    "FastLpa",
    "Fgsm",
    "FixedPatch",
    "FixedPerturbation",
    "FlowSearch",
    "Fmn",
    "GeneticAudio",
    "Goal",
    "Greedy",
    "HopSkipJump",
    "IterLl",
    "Jsma",
    "Lbfgs",
    "Lpa",
    "MiFgsm",
    "Misclassify",
    "OnePixel",
    "PatchSearch",
    "Pgd",
    "Problem",
    "Pwws",
    "RFgsm",
    "RStepLl",
    "RandomNoise",
    "Roa",
    "SparsePgd",
    "SparseRs",
    "Spsa",
    "Square",
    "Ssp",
    "StAdv",
    "StepLl",
    "Target",
    "Transfer",
    "Universal",
    "UniversalPatch",
    "WordSearch",
]
