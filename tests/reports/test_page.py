import base64
import io
import re

import numpy as np
import pytest
import torch
from PIL import Image

from casemate.engine.history import Epoch, History
from casemate.evaluation.result import CurvePoint, Finding
from casemate.reports.audit.analysis import compute_median_distance, rank_classes
from casemate.reports.audit.charts import build_budget_chart, build_budget_rows
from casemate.reports.audit.previews import PreviewInputs
from casemate.reports.audit.record_builder import build_audit_record
from casemate.reports.audit.result import Report
from casemate.threats.lp import L2, Linf

EXAMPLES_PAGE = "report-examples.html"


@pytest.fixture
def render_page(tmp_path):
    def render(report, name="report.html"):
        report.save(tmp_path, overwrite=True)
        Report.load(tmp_path)
        return (tmp_path / name).read_text(encoding="utf-8")

    return render


def list_headings(page):
    return re.findall("<h2>(.*)</h2>", page)


def decode_png(png):
    return np.array(Image.open(io.BytesIO(base64.b64decode(png)))).astype(int)


def test_page_omits_sections_without_data(render_page, make_report, make_full_report):
    bare = list_headings(render_page(make_report()))
    assert bare == ["The threat", "By class", "Examples", "Cost and versions"]
    more = {"Before and after", "Accuracy against ε", "Training", "Findings", "What broke them"}
    more.add("Loss near the examples")
    assert set(list_headings(render_page(make_full_report()))) == more.union(bare)


def test_page_shows_critical_findings_first(render_page, make_report):
    findings = [Finding("a", "info", "Minor."), Finding("b", "critical", "Grave.")]
    page = render_page(make_report(findings=findings))
    assert list_headings(page)[0] == "Findings"
    assert page.index("This result is unreliable") < page.index("Grave.") < page.index("Minor.")


def test_rank_classes_puts_the_weakest_first(make_result):
    rows = rank_classes(build_audit_record(make_result()[0], ("a", "b", "c", "d"), ""))
    assert [(r.name, r.clean.count, r.robust.count, r.robust.total) for r in rows] == [
        ("c", 4, 2, 5),
        ("d", 4, 2, 5),
        ("a", 4, 3, 5),
        ("b", 4, 3, 5),
    ]


def test_page_collapses_many_classes(render_page, make_report):
    page = render_page(make_report(torch.rand(900, 4), classes=1000))
    assert "The 20 weakest under attack of 900 classes" in page
    assert "no examples of 100 of the model’s 1,000 classes" in page


def test_distance_curve_passes_through_the_headline(make_result):
    # The distance search missed three examples that the attack broke.
    distances = torch.tensor([0.35] * 10 + [torch.inf] * 3 + [0.05] * 3 + [0.0] * 4)
    record = build_audit_record(make_result(threat=Linf(0.1), distances=distances)[0], None, "")
    counts = {
        label: accuracy.count
        for label, accuracy in build_budget_rows(record, build_budget_chart(record))
    }
    assert counts == {"0": 16, "0.1": 10, "0.2": 10, "0.3": 10, "0.4": 0}
    assert compute_median_distance(record) == pytest.approx(0.35)


@pytest.mark.parametrize(
    "changes",
    [
        {"correct": 0, "robust": 0, "distances": torch.zeros(20)},
        {"correct": 20, "robust": 20, "distances": torch.full((20,), torch.inf)},
        {"threat": Linf(0), "distances": torch.zeros(20)},
        {"threat": Linf(0), "curve": [CurvePoint(2, "linf:0", 0.5, 20)]},
        {"threat": Linf(0.1) | L2(1), "curve": [CurvePoint(2, "linf:0.2,l2:2", 0.1, 20)]},
        {"attacked_prediction": torch.full((20,), -1)},
    ],
)
def test_page_has_only_finite_numbers_for_extreme_results(render_page, make_report, changes):
    page = re.sub('src="[^"]*"', "", render_page(make_report(**changes)))
    assert not re.search(r"\b(nan|inf|None)\b", page)


@pytest.mark.parametrize("losses", [[], [0.0], [-3.0, 1e30], [torch.nan, torch.inf]])
def test_page_draws_degenerate_training_runs(render_page, make_report, losses):
    epochs = [Epoch(n + 1, 1.0, {"loss": v}, {"error": v}) for n, v in enumerate(losses)]
    page = render_page(
        make_report().including(history=History("standard", [], 9, "float32", epochs))
    )
    assert "Training" in list_headings(page)
    assert not re.search(r"\b(nan|inf|None)\b", re.sub('src="[^"]*"', "", page))


@pytest.mark.parametrize(
    ("low", "high"), [(0, 255), (-1, 1), (-torch.arange(1.0, 4).view(3, 1, 1), 2)]
)
def test_image_previews_are_exact_in_any_range(make_result, low, high):
    levels = torch.randint(9, 247, (20, 3, 8, 8), generator=torch.Generator().manual_seed(0))
    signs = levels % 3 - 1
    clean, attacked = (low + (high - low) * x / 255 for x in (levels, levels + 8 * signs))
    result, examples = make_result(clean, adversarial=attacked, threat=L2(1, bounds=(low, high)))
    preview = PreviewInputs(result, examples).build_previews()[0]
    level, sign = (x[preview.row].permute(1, 2, 0).numpy() for x in (levels, signs))
    assert (decode_png(preview.pictures.clean) == level).all()
    assert (decode_png(preview.pictures.attacked) == level + 8 * sign).all()
    assert abs(decode_png(preview.pictures.difference) - 127.5 * (1 + sign)).max() <= 0.5
    assert preview.pictures.gain == pytest.approx(255 / 16, rel=1e-3)


def test_image_previews_scale_unbounded_inputs(make_result):
    threat = L2(1, bounds=(-torch.inf, torch.inf))
    result, examples = make_result(torch.arange(1280.0).view(20, 1, 8, 8), threat=threat)
    picture = decode_png(PreviewInputs(result, examples).build_previews()[0].pictures.clean)
    assert (picture.min(), picture.max()) == (0, 255)


@pytest.mark.parametrize("shape", [(1, 9, 12), (9, 12), (9, 12, 3), (3, 9, 12)])
def test_examples_page_shows_images_in_any_layout(render_page, make_report, shape):
    report = make_report(torch.rand(20, *shape, dtype=torch.float64))
    assert render_page(report, EXAMPLES_PAGE).count("<img") == 18
    assert "images of 12 × 9 pixels" in render_page(report)


@pytest.mark.parametrize("shape", [(), (7,), (2, 400), (1, 1, 50), (5, 6, 6), (3, 2, 4, 4)])
def test_examples_page_shows_the_largest_changes_of_arrays(render_page, make_report, shape):
    clean = torch.full((20, *shape), 0.25)
    attacked = clean.clone()
    attacked.view(20, -1)[:, -1] = 0.75
    page = render_page(make_report(clean, adversarial=attacked), EXAMPLES_PAGE)
    assert "<img" not in page
    assert page.count(f"at {[size - 1 for size in shape]}<") == page.count(">0.75<") == 6


def test_examples_page_cuts_long_texts_to_the_changed_words(render_page, make_report):
    clean, attacked = ([f"{'so ' * 900}{word} a film"] * 20 for word in ("good", "<b>"))
    page = render_page(make_report(clean, adversarial=attacked), EXAMPLES_PAGE)
    assert page.count("<mark>good</mark>") == page.count("<mark>&lt;b&gt;</mark>") == 6
    assert "so " * 100 not in page
