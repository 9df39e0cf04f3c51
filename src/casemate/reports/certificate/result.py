"""`Certificate`, the public result of `certify`."""

import torch
from torch import Tensor

from casemate.errors import CasemateError, require_number
from casemate.evaluation.result import Finding
from casemate.reports.base import BaseResult
from casemate.reports.certificate import text
from casemate.reports.certificate.file_format import FORMAT
from casemate.reports.certificate.record import CertificateRecord
from casemate.reports.rendering.charts import CURVE_SAMPLES, PERCENT_AXIS, Chart, ChartLine
from casemate.reports.rendering.pages import render_template


def _build_radius_chart(record: CertificateRecord) -> Chart:
    smoothing, x = record.smoothing, text.build_radius_axis(record)
    radii = [(smoothing.radius or x.high) * n / CURVE_SAMPLES for n in range(CURVE_SAMPLES + 1)]
    certified = [(r, record.compute_certified_accuracy(r).value) for r in radii]
    lines = [ChartLine("Smoothed classifier", "robust", certified)]
    if smoothing.bound == "renyi-bound":
        single_pass = [(r, record.compute_single_pass_bound(r)) for r in radii]
        lines.append(ChartLine("One noisy pass", "third", single_pass))
    marker = (smoothing.ceiling, "limit of these draws") if smoothing.ceiling <= x.high else None
    if smoothing.radius is not None:
        marker = (smoothing.radius, f"asked: {smoothing.radius:g}")
    title = "Certified accuracy against radius"
    return Chart(title, f"{smoothing.norm} radius", x, PERCENT_AXIS, lines, marker)


class Certificate(BaseResult[CertificateRecord]):
    """Certified radii of a smoothed classifier. They do not hold for the model without noise."""

    _format = FORMAT

    @property
    def sigma(self) -> float:
        return self._record.smoothing.sigma

    @property
    def radii(self) -> Tensor:
        """Each example's radius, within which its prediction is correct; 0 if none is certified."""
        return torch.from_numpy(self._record.radii)

    @property
    def predicted(self) -> Tensor:
        """Each example's certified class, right or wrong; −1 to abstain."""
        columns = self._record.examples
        return torch.tensor(columns.selected).where(torch.tensor(columns.radius) > 0, -1)

    @property
    def draws(self) -> Tensor:
        """The draws spent on each example after its class was selected."""
        return torch.tensor(self._record.examples.draws)

    @property
    def clean_accuracy(self) -> float:
        """The accuracy of the vote with no attack and no abstention. It is not certified."""
        return self._record.clean.value

    @property
    def mean_radius(self) -> float:
        return float(self._record.radii.mean())

    @property
    def findings(self) -> list[Finding]:
        return list(self._record.findings)

    @property
    def reliable(self) -> bool:
        """False where a critical finding undermines the figures."""
        return self._record.reliable

    def certified_accuracy(self, radius: float | None = None) -> float:
        """Return the fraction of examples that are correct under every change of a given size.

        Args:
            radius: The size of the change; by default the radius that `certify` was given.
        """
        return self._record.compute_certified_accuracy(self._resolve_radius(radius)).value

    def single_pass_accuracy(self, radius: float | None = None) -> float:
        """Return a lower bound on the expected accuracy of one noisy pass under attack.

        Args:
            radius: As for `certified_accuracy`.
        """
        if self._record.smoothing.noise != "gaussian":
            raise CasemateError("The Rényi bound is for Gaussian noise; certify with that.")
        return self._record.compute_single_pass_bound(self._resolve_radius(radius))

    def summary(self) -> str:
        return text.format_summary(self._record)

    def __repr__(self) -> str:
        return f"<Certificate: {text.format_headline(self._record)}>"

    def _render_page(self) -> str:
        chart = _build_radius_chart(self._record)
        return render_template("certificate.html", record=self._record, text=text, chart=chart)

    def _resolve_radius(self, requested: float | None) -> float:
        radius = self._record.smoothing.radius if requested is None else requested
        if radius is None:
            raise CasemateError("radius is required, as `certify` was not given one.")
        require_number("radius", radius)
        return radius
