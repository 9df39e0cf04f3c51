"""The prose of a certificate: its terminal summary, and the sentences that its page shares."""

import math

from casemate.reports.certificate.record import CertificateRecord
from casemate.reports.rendering import formatting, terminal
from casemate.reports.rendering.charts import Axis
from casemate.reports.rendering.formatting import format_count, format_interval, format_percent

BOUND_CITATIONS = {
    "smooth": "smooth (Cohen et al. 2019)",
    "pixel-dp": "pixel-dp (Lécuyer et al. 2019)",
    "renyi-bound": "renyi-bound (Pinot et al. 2019)",
}


def format_headline(record: CertificateRecord) -> str:
    """State the certified accuracy of `record`, and whether it is reliable."""
    smoothing, accuracy = record.smoothing, record.headline
    claim = f"The smoothed classifier is certified right on {format_percent(accuracy.value)} of "
    claim += format_count(accuracy.total, "example")
    if smoothing.radius is None:
        claim += f", with a mean {smoothing.norm} radius of {record.radii.mean():.3g}."
    else:
        claim += f" against every change of {smoothing.norm} size up to {smoothing.radius:g}."
    return claim if record.reliable else f"This result is unreliable. {claim}"


def describe_scope(record: CertificateRecord) -> str:
    """Describe the smoothed classifier that `record` applies to."""
    return (
        f"The smoothed classifier gives the model’s likeliest answer under "
        f"{record.smoothing.noise.capitalize()} noise of sigma {record.smoothing.sigma:g}. "
        "Nothing is certified about the model without that noise."
    )


def list_facts(record: CertificateRecord) -> dict[str, str]:
    """Describe how `record` was certified, as a paragraph for each label."""
    smoothing, size = record.smoothing, math.prod(record.input_shape)
    factor = size if smoothing.norm == "L1" else math.sqrt(size)
    passes = sum(record.examples.draws) + smoothing.selection * record.clean.total
    draws = f"{smoothing.selection:,} for each example to pick its class, then "
    if smoothing.radius is None:
        draws += f"{smoothing.draws:,} to bound its probability."
    else:
        draws += (
            f"up to {smoothing.draws:,}, until radius {smoothing.radius:g} was certified or out of "
            "reach. The figures for other radii hold too, but are lower than they need be."
        )
    citation = BOUND_CITATIONS[smoothing.bound]
    duration = formatting.format_duration(record.seconds)
    return {
        "Radii": f"{smoothing.norm}, in input units, by the bound {citation}. These draws could "
        f"certify {smoothing.ceiling:.3g} at most. For L∞, divide by {factor:.4g}.",
        "Counting": "An example that the smoothed classifier gets wrong or abstains on has radius "
        f"0. It abstains on {format_percent(record.abstained.value)}; made to answer, it is right "
        f"on {format_percent(record.clean.value)}.",
        "Risk": "Each example’s certificate is false with probability at most "
        f"{smoothing.alpha:g}. The 95% (Wilson) intervals allow for the sampling of the "
        f"examples. {formatting.describe_duplicates(record.clean)}",
        "Draws": draws,
        "Cost": f"{duration} on {record.device}; {passes:,} noisy passes; seed {smoothing.seed}.",
    }


def build_radius_axis(record: CertificateRecord) -> Axis:
    """Build the axis of `record`. It ends at a requested radius, as the test stopped there."""
    end = record.smoothing.radius or float(record.radii.max()) or record.smoothing.ceiling
    return Axis.from_values([end], "{:.3g}".format)


def build_table(record: CertificateRecord) -> list[list[str]]:
    """Return the headings, and a row of accuracies from `record` for each round radius."""
    smoothing = record.smoothing
    radii = [radius for radius in build_radius_axis(record).ticks if radius < smoothing.ceiling]
    if (requested := smoothing.radius) is not None:
        radii = [*(radius for radius in radii if radius < requested * (1 - 1e-9)), requested]
    rows = [[f"{smoothing.norm} radius", "Certified", "95% interval", "One noisy pass"]]
    for radius in radii:
        accuracy = record.compute_certified_accuracy(radius)
        cells = [f"{radius:g}", format_percent(accuracy.value), format_interval(accuracy)]
        rows.append([*cells, format_percent(record.compute_single_pass_bound(radius))])
    return rows if smoothing.bound == "renyi-bound" else [row[:-1] for row in rows]


def format_summary(record: CertificateRecord) -> str:
    """Format `record` as plain text for a terminal."""
    return terminal.join_blocks(
        terminal.wrap_paragraph(record.title),
        terminal.wrap_paragraph(f"{format_headline(record)} {describe_scope(record)}"),
        terminal.format_table([[*row, ""] for row in build_table(record)]),
        terminal.format_labelled(list_facts(record).items()),
        terminal.format_findings(record.findings),
    )
