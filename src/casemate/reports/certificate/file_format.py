"""The headline figures and the validation of certificate.json."""

import math
from typing import Any

import numpy as np

from casemate.reports.certificate.record import CertificateRecord
from casemate.reports.serialisation import RecordFormat, require_valid
from casemate.runtime.serialisation import MAX_MAGNITUDE
from casemate.verification.smoothing.bounds import RADIUS_FUNCTIONS

SCOPE_NOTICE = {"about": "The smoothed classifier, and not the model without noise."}
# No bound reaches this radius, in units of sigma, with any number of draws.
MAX_RADIUS_SIGMAS = 40
MAX_DIMENSIONS = 64


def _compute_headline(record: CertificateRecord) -> dict[str, Any]:
    return {
        "clean_accuracy": record.clean.value,
        "certified_accuracy": record.headline.value,
        "mean_radius": float(record.radii.mean()),
        "reliable": record.reliable,
    }


def _validate_record(record: CertificateRecord) -> None:
    columns, smoothing, shape = record.examples, record.smoothing, record.input_shape
    lengths = set(map(len, vars(columns).values()))
    require_valid(len(lengths) == 1 and 0 not in lengths, "columns are empty or differ in length")
    settings = (
        smoothing.sigma > 1 / MAX_MAGNITUDE[float],
        0 < smoothing.alpha < 1,
        1 <= record.redundancy <= len(columns.label),
        0 <= (smoothing.radius or 0) < smoothing.ceiling < MAX_RADIUS_SIGMAS * smoothing.sigma,
        len(shape) <= MAX_DIMENSIONS and math.prod(shape) <= MAX_MAGNITUDE[int],
        min(shape, default=1) > 0,
    )
    require_valid(all(settings), "a setting is out of range")
    max_draws = smoothing.draws
    rows = zip(columns.draws, columns.hits, columns.chance, columns.radius, strict=True)
    for draws, hits, probability, radius in rows:
        is_valid = 0 <= probability < 1 and 0 <= probability * draws <= hits <= draws <= max_draws
        require_valid(is_valid and 0 <= radius <= smoothing.ceiling, "an example is impossible")
    if compute_radius := RADIUS_FUNCTIONS.get(smoothing.bound):
        expected = compute_radius(np.array(columns.chance), smoothing.sigma)
        require_valid(np.allclose(columns.radius, expected), "radii do not follow from `chance`")


FORMAT = RecordFormat(
    "certificate", CertificateRecord, _validate_record, _compute_headline, lambda _: SCOPE_NOTICE
)
