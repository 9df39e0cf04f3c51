"""Timing jobs for methods and add-ons: a short `harden` call with default options.

A job trains for one epoch, or the minimum that reaches every phase of the method, and validates on
a few examples. The CLI form also reads its data, writes a run directory, audits the initial and
final models on one example at the lowest effort, and writes the report.
"""

from functools import cache, partial
from typing import Any

import numpy as np

import casemate as cm
from benchmarks.timing.job import TimingJob, UnsupportedSizeError, expand_ids
from benchmarks.timing.peer_trainers import EPS, build_peer_trainers
from benchmarks.timing.workloads import Workload
from casemate.data.examples import Splits
from casemate.data.reading import get_reader_options, read_examples, read_splits
from casemate.registry import RegistryEntry

# Training examples at the small size, so that each job takes about as long. The others have 64.
EXAMPLES = {
    "fast fgsm-at gaussian malware standard": 512,
    "alat distill escalating n-fgsm rce": 256,
    "adp ae anp atda atta awp cae cae-at consistency dae ensemble-at epoch-fgsm "
    "fastadv-plus feature-scatter grad-reg adv-interp ladder layerwise on-manifold pap "
    "pgd-at sads stable-fgsm stackelberg trades vat": 128,
    "atop ccat coreset defense-gan diffpure dverge gcn hgd-cgd hgd-fgd hgd-lgd iaat lhfat"
    " llr msd nrp pat pixel-defend pixel-denoiser pwws-at rotation": 32,
}
DEFAULT_EXAMPLES = 64
BATCH_SIZE, LARGE_BATCH_SIZE, VALIDATION_EXAMPLES = 32, 4, 2
# A detector needs more held-out examples to set its threshold on.
CALIBRATION_EXAMPLES = 64
# Methods whose last phase begins in the second epoch, or late in the run.
EPOCHS = {"coreset": 2, "escalating": 2, "lhfat": 2}
MIN_BATCHES = {"dual-head": 4, "ensemble-at": 3, "rocl": 3, "static": 3}
DEFAULT_MIN_BATCHES = 2
MIN_ROWS = 40
# ART has no form that trains on the clean and the attacked copy of each example.
OPTIONS = {"fgsm-at": {"clean_weight": 0.0}}
ADDON_BASE = "pgd-at"
UNION_METHOD_IDS = {"e-at", "msd"}
MINIMAL_AUDIT_FLAGS = "--audit.limit 1 --audit.effort quick --audit.budget 0.01 --audit.curve false"

# Autoencoders whose dense layers exceed the size limit at 224 px.
SMALL_IMAGES_ONLY = {"ae", "cae", "dae"}
# At 224 px the CLI's mandatory audit of one example takes far longer than training these.
EXPENSIVE_AUDIT_IDS = {"defense-gan", "diffpure"}

DEFAULT_REASON = "Muon's updates and a run's set-up, against few and small batches."
REASONS = {
    "ae cae cae-at dae gan-at gan-samples ladder on-manifold puvae rob-gan stackelberg": (
        "Updating and copying an image coder's dense layers, which grow with the image."
    ),
    "alat anp free lhfat rce": "Muon's update follows every pass.",
    "gaussian standard": (
        "Muon's update follows every pass, and a run validates; ART takes plain SGD steps."
    ),
    "adt": "Each step draws from, and updates, a distribution for every pixel.",
    "atda": "The L1 distances to the centres take classes² for each example.",
    "evolutionary": "Breeding and projecting a population, against forward passes alone.",
    "e-at msd": "Steps and projections within each ball of the union.",
    "malware": "The search's bookkeeping and the optimiser, against a two-layer network.",
    "pwws-at": "Muon's updates and building the swapped texts, against a two-layer network.",
    "pixel-defend": "Validation rewrites each image pixel by pixel, in many small operations.",
}


def build_job(entry: RegistryEntry, workload: Workload) -> TimingJob:
    if workload.modality == "table":
        workload = workload.binary
    if workload.size.is_large and entry.id in SMALL_IMAGES_ONLY:
        raise UnsupportedSizeError("Its dense layers are refused at 224 px.")
    batch_count = MIN_BATCHES.get(entry.id, DEFAULT_MIN_BATCHES)
    min_count = 2 * batch_count if workload.modality == "image" else MIN_ROWS
    count = workload.scale_count(expand_ids(EXAMPLES).get(entry.id, DEFAULT_EXAMPLES), min_count)
    max_batch_size = (
        LARGE_BATCH_SIZE if workload.size.is_large and workload.modality == "image" else BATCH_SIZE
    )
    options: dict[str, Any] = {
        "threat": get_threat_spec(entry.id, workload),
        "epochs": EPOCHS.get(entry.id, 1),
        "batch_size": min(max_batch_size, count // batch_count),
        "validation_size": VALIDATION_EXAMPLES,
        "fine_tune": False,
    }
    options |= {"method": ADDON_BASE, "addons": entry.id} if entry.kind == "addon" else {}
    options.setdefault("method", entry.id)
    if getattr(entry.factory, "pool_use", "none") == "needed":
        options["unlabeled"] = workload.get_data_file(count, seed=3)
    held_out_count = (
        CALIBRATION_EXAMPLES if getattr(entry.factory, "detectors", ()) else VALIDATION_EXAMPLES
    )
    data_file, splits = create_splits(workload, count, held_out_count)
    method_options = OPTIONS.get(entry.id, {})
    configured = {"method": entry.factory(**method_options)} if method_options else {}
    warm_up(workload)

    def build_command() -> list[str]:
        arguments = options | {"data": data_file, "out": workload.create_output_path()}
        arguments |= {f"method.{name}": value for name, value in method_options.items()}
        arguments |= {} if workload.modality == "image" else {"label": "label"}
        flags = [f"--{name}={value}" for name, value in arguments.items()]
        return ["harden", *workload.model_flags, *flags, *MINIMAL_AUDIT_FLAGS.split()]

    return TimingJob(
        partial(cm.harden, workload.model, splits, **options | configured),
        None if workload.size.is_large and entry.id in EXPENSIVE_AUDIT_IDS else build_command,
        build_peer_trainers(entry.id, workload, count, options["batch_size"]),
        expand_ids(REASONS).get(entry.id, DEFAULT_REASON),
    )


def get_threat_spec(id: str, workload: Workload) -> str:
    if workload.modality == "image":
        return f"linf:{EPS},l1:10" if id in UNION_METHOD_IDS else f"linf:{EPS}"
    return (
        "add-only:10"
        if workload.modality == "table"
        else f"word-swap:2:table={workload.swaps_file}"
    )


@cache
def create_splits(
    workload: Workload, count: int, held_out_count: int = VALIDATION_EXAMPLES
) -> tuple[str, Splits]:
    """Return a data file of `count` training examples and a validation set, and its splits."""
    names = np.arange(workload.size.class_count).astype(str)
    if workload.modality != "image":
        # A CSV file has no splits, so the command holds some of its rows out.
        data_file = workload.get_data_file(count)
        train = read_examples(data_file, label="label", classes=names)
        validation = read_examples(
            workload.get_data_file(held_out_count, 1), label="label", **get_reader_options(train)
        )
        return data_file, Splits(train, validation, validation)
    arrays = {"classes": names}
    for seed, (split, size) in enumerate(
        {"train": count, "val": held_out_count, "test": 2}.items()
    ):
        x, y = workload.get_data(size, seed)
        arrays |= {f"x_{split}": (255 * x).round().byte().numpy(), f"y_{split}": y.numpy()}
    path = workload.directory / f"splits-{count}-{held_out_count}.npz"
    np.savez(path, **arrays)
    return str(path), read_splits(path)


@cache
def warm_up(workload: Workload) -> None:
    """Run `harden` once, to exclude torch's lazy imports from the first entry's time."""
    if workload.modality == "image":
        cm.harden(workload.model, create_splits(workload, 4)[1], f"linf:{EPS}", epochs=1)
