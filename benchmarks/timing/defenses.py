"""Timing jobs for purifiers and detectors: fitting, if required, and prediction.

Learned purifiers only classify, with untrained weights: their training is timed as a method's.
The command is `casemate predict`, with the same stage added to a run's model.
"""

import shutil
import string
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

import casemate as cm
from benchmarks.timing import classifiers
from benchmarks.timing.job import TimingJob, UnsupportedSizeError, expand_ids
from benchmarks.timing.peer_defenses import build_peer_defenses
from benchmarks.timing.workloads import Workload
from casemate.data.reading import read_examples
from casemate.defenses import Detector, Learner, Mmd, Stage, TemporalDependency
from casemate.defenses.detectors.audio.temporal_dependency import PrefixRecogniser
from casemate.defenses.purifiers.learned.denoisers.autoencoders import DenseAutoencoder
from casemate.models.speech import Alphabet, Recogniser
from casemate.registry import RegistryEntry, build_component

THREATS = {"image": "linf:0.1", "audio": "snr:10"}
# High, so that a few examples can set the thresholds.
FALSE_POSITIVE_RATE = 0.25
MIN_FIT_EXAMPLES = 8
# Defences whose cost depends on the number of classes in the training data.
NEEDS_ALL_CLASSES = ("kde", "knn", "puvae", "rce")


class DefenseJobSpec(NamedTuple):
    """The numbers of examples to predict and to fit on, at the small size."""

    predict_count: int
    fit_count: int = 0
    reason: str = ""
    min_fit_count: int = MIN_FIT_EXAMPLES


ARITHMETIC = "The defence is no network, but arithmetic on every value."
SAMPLING = "A random draw for every value."
SAME_NETWORK = "On small images nearly all the time is the same network's, in ART too."
FFMPEG = "The codec runs in two ffmpeg processes."
ENGINE_SETUP = "Fitting sets up the engine and a twin, and checks and hashes the data."
DATA_CHECKS = "Fitting checks and hashes the data."
DISTANCES = "Distances to the stored examples, and checking and hashing the data."
COMPONENTS = "Principal components: a product of the data with itself, and its eigenvectors."
FLOODING = "Drawing and filtering noise for every level."
TREES = "scikit-learn grows the trees."

# Ids that share a job are separated by spaces.
SHARED_JOB_SPECS = {
    "median mean gaussian-blur": DefenseJobSpec(384, reason=ARITHMETIC),
    "threshold bit-depth": DefenseJobSpec(384, reason=SAME_NETWORK),
    "interval-noise": DefenseJobSpec(384, reason=SAMPLING),
    "noise-layer": DefenseJobSpec(384, reason=f"{SAMPLING} {SAME_NETWORK}"),
    "jpeg": DefenseJobSpec(384, reason="Pillow encodes and decodes each image."),
    "resize-pad": DefenseJobSpec(384, reason="Two matrix products resize each image."),
    "crop-rescale": DefenseJobSpec(24, reason="Cutting out and enlarging each crop."),
    "thermometer": DefenseJobSpec(32, reason=ARITHMETIC),
    "tv-min": DefenseJobSpec(32, reason="The solver's 30 steps."),
    "sap": DefenseJobSpec(
        64, reason="A draw from a distribution over each layer, for every activation."
    ),
    "smooth": DefenseJobSpec(4, reason=SAME_NETWORK),
    "quilt": DefenseJobSpec(96, 96, "Indexing the patches, and a search for each."),
    "pca-project pca": DefenseJobSpec(256, 384, COMPONENTS),
    "knn kde rce": DefenseJobSpec(192, 256, DISTANCES),
    "forest": DefenseJobSpec(96, 96, TREES),
    "feature-denoise": DefenseJobSpec(24, 8),
    "ae dae cae": DefenseJobSpec(256),
    "pixel-denoiser hgd-fgd hgd-lgd hgd-cgd nrp atop": DefenseJobSpec(128),
    "gcn": DefenseJobSpec(128, reason="Two block DCTs, and a random draw for every value."),
    "diffpure defense-gan": DefenseJobSpec(16),
    "puvae": DefenseJobSpec(16, reason="Comparing each class's drawing with the image."),
    "pixel-defend": DefenseJobSpec(
        16, reason="Gathering neighbours and choosing levels, front by front."
    ),
    "audio-quantize audio-smooth": DefenseJobSpec(256, reason=ARITHMETIC),
    "audio-downsample pan-lengthen band-pass": DefenseJobSpec(
        256, reason="A filter over every sample."
    ),
    "mp3 aac opus speex amr": DefenseJobSpec(8, reason=FFMPEG),
    "threshold-vote": DefenseJobSpec(4, 8, "Four of the voters are codecs, which run in ffmpeg."),
    "noise-flood": DefenseJobSpec(16, 16, FLOODING),
    "noise-flood-trees": DefenseJobSpec(4, 6, f"{FLOODING} {TREES}", min_fit_count=6),
    "temporal-dependency": DefenseJobSpec(256, reason="Decoding and comparing the transcripts."),
    "confidence": DefenseJobSpec(256, 128, DATA_CHECKS),
    "dropout-uncertainty": DefenseJobSpec(
        128, 128, "Drawing 50 masks, and the last layer under each."
    ),
    "odds": DefenseJobSpec(4, 16, "A random draw for every value of every copy."),
    "feature-squeeze": DefenseJobSpec(64, 32, "The squeezers; in colour, mostly non-local means."),
    "magnet": DefenseJobSpec(64, 128, ENGINE_SETUP),
    "lid": DefenseJobSpec(
        32, 42, "Distances at every layer, and the steps of the attack.", min_fit_count=42
    ),
    "conv-stats": DefenseJobSpec(32, 32, "Sorting each channel, and L-BFGS for the three SVMs."),
    "binary-detector layer-detector": DefenseJobSpec(
        64, 48, f"{ENGINE_SETUP} It also attacks the validation examples, which ART does not."
    ),
    "outlier-class dcn": DefenseJobSpec(32, 32, ENGINE_SETUP),
    "mmd": DefenseJobSpec(
        128, reason="It has no network: a kernel for each pair, and 999 regroupings."
    ),
}
JOB_SPECS = expand_ids(SHARED_JOB_SPECS)


def build_job(entry: RegistryEntry, workload: Workload) -> TimingJob:
    spec = JOB_SPECS[entry.id]
    x, _ = workload.get_data(workload.scale_count(spec.predict_count, minimum=1))
    if entry.factory is Mmd:
        sets = (workload.get_data(max(2, len(x)), seed)[0] for seed in (0, 1))
        return TimingJob(partial(Mmd().test, *sets), None, reason=spec.reason)
    if entry.factory is TemporalDependency:
        return TimingJob(partial(build_speech_scorer(), x), None, reason=spec.reason)

    stage: Stage = build_component(entry.kind, entry.id)
    is_detector = isinstance(stage, Detector)
    options = {"epochs": int(is_detector)} if isinstance(stage, Learner) else {}
    model, threat = get_base_model(entry.id, workload), THREATS[workload.modality]
    min_count = max(
        spec.min_fit_count, workload.size.class_count if entry.id in NEEDS_ALL_CLASSES else 0
    )
    train = workload.get_data(workload.scale_count(spec.fit_count, min_count), seed=1)
    held_out = workload.get_data(
        max(len(train[0]) // 8, 4 * len(getattr(stage, "threshold", ())), 2), 2
    )

    def fit_pipeline() -> cm.Pipeline:
        role = "detect" if is_detector else "purify"
        stages: dict[str, Any] = {role: build_component(entry.kind, entry.id, **options)}
        pipeline = cm.Pipeline(model, false_alarms=FALSE_POSITIVE_RATE, **stages)
        if pipeline.is_ready:
            return pipeline
        return pipeline.fit(read_examples(train), threat, calibration=held_out)

    def build_command() -> list[str]:
        arguments = [
            "predict",
            create_run(workload, entry.id == "thermometer"),
            workload.get_data_file(len(x)),
        ]
        arguments += workload.model_flags[:2]
        if entry.id != "thermometer":
            arguments += ["--detect" if is_detector else "--purify", entry.id]
            arguments += [f"--{entry.id}.{name}={value}" for name, value in options.items()]
        if is_detector or stage.needs_fitting:
            arguments += ["--fit-data", write_splits(workload, len(train[0]), len(held_out[0]))]
        return [*arguments, f"--false-alarms={FALSE_POSITIVE_RATE}"] if is_detector else arguments

    peers = build_peer_defenses(entry.id, workload, model, x, train, held_out)
    if spec.fit_count:
        return TimingJob(lambda: fit_pipeline().predict(x), build_command, peers, spec.reason)
    try:
        pipeline = fit_pipeline()
    except cm.CasemateError as error:
        if isinstance(stage, DenseAutoencoder) and workload.size.is_large:
            raise UnsupportedSizeError("Its dense layers are refused at 224 px.") from error
        raise
    pipeline.predict(x[:1])  # Warm up, to measure steady-state latency.
    return TimingJob(partial(pipeline.predict, x), build_command, peers, spec.reason)


@cache
def write_splits(workload: Workload, train_count: int, held_out_count: int) -> str:
    """Write the examples that the Python job passes to `fit`, and an unused test split."""
    splits = {"train": (train_count, 1), "val": (held_out_count, 2), "test": (2, 4)}
    path = Path(workload.create_output_path())
    if workload.modality == "audio":
        for split, data_arguments in splits.items():
            shutil.copytree(workload.get_data_file(*data_arguments), path / split)
        return str(path)
    files = {
        split: np.load(workload.get_data_file(*data_arguments))
        for split, data_arguments in splits.items()
    }
    np.savez(path, **{f"{key}_{split}": file[key] for split, file in files.items() for key in "xy"})
    return f"{path}.npz"


def get_base_model(id: str, workload: Workload) -> nn.Module:
    if id != "thermometer":
        return workload.model
    shape = cm.defenses.Thermometer().shape_after(tuple(workload.get_data(1)[0].shape[1:]))
    return classifiers.TimedImageNet(shape, workload.size.class_count).eval()


@cache
def create_run(workload: Workload, uses_thermometer: bool) -> str:
    """Create a run directory for `casemate predict`. The model's accuracy is irrelevant."""
    run_directory, (_, name, _, weights) = workload.create_output_path(), workload.model_flags
    options: dict[str, Any] = (
        {"purify": "thermometer"} if uses_thermometer else {"weights": weights}
    )
    data, threat = workload.get_data_file(40, 3), THREATS[workload.modality]
    cm.harden(
        name,
        data,
        threat,
        method="standard",
        epochs=1,
        learning_rate=1e-6,
        out=run_directory,
        **options,
    )
    return run_directory


def build_speech_scorer() -> Callable[[torch.Tensor], list[float]]:
    """Build a temporal-dependency scorer, with the audio classifier's layers as a recogniser."""
    alphabet, detector = Alphabet(("", " ", *string.ascii_lowercase), 0), TemporalDependency()
    recogniser = PrefixRecogniser(
        Recogniser(TimedFrameNet(len(alphabet.symbols)), alphabet), detector
    ).eval()
    return torch.no_grad()(lambda x: detector.score_clips(alphabet, recogniser(x)))


class TimedFrameNet(classifiers.TimedAudioNet):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers[:-2](x).mT)
