"""Writes the leaderboard's tables between the markers of its page, and its plot."""

import re
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.common.markdown import format_table
from benchmarks.leaderboard.entries import build_leaderboard_entries
from benchmarks.leaderboard.evaluation import Metrics

MetricsByMethod = dict[str, Metrics]

COLUMNS = {
    "clean": "Clean",
    "pgd": "PGD",
    "transfer": "Transfer",
    "audited": "Audited",
    "unseen": "Unseen",
}
# PGD accuracy always slightly exceeds the audit's. A larger gap than this is highlighted.
MAX_PGD_GAP = 0.06
BASE_COLOUR, MARKER_COLOUR, WARNING_COLOUR = "#59636e", "#0072b2", "#d55e00"


def rank_methods(results: MetricsByMethod) -> list[str]:
    return sorted(results, key=lambda name: (-results[name]["audited"], -results[name]["clean"]))


def write_page(
    path: Path, fashion: MetricsByMethod, effects: MetricsByMethod, cifar: MetricsByMethod
) -> None:
    text = path.read_text("utf-8")
    tables = {
        "fashion": _format_results(fashion),
        "effects": _format_effects(effects),
        "cifar": _format_results(cifar),
    }
    for name, lines in tables.items():
        before, _, after = re.split(f"<!-- /?{name} -->", text)
        text = f"{before}<!-- {name} -->\n{lines}\n<!-- /{name} -->{after}"
    path.write_text(text, "utf-8")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}):
        _plot_results(fashion).savefig(
            path.with_suffix(".svg"), metadata={"Date": None, "Creator": None}
        )


def _has_pgd_gap(metrics: Metrics) -> bool:
    return metrics["pgd"] - metrics["audited"] > MAX_PGD_GAP


def _format_results(results: MetricsByMethod) -> str:
    rows, entries = [], build_leaderboard_entries()
    for name in rank_methods(results):
        metrics = results[name]
        cells = {key: f"{100 * metrics[key]:.1f}" for key in COLUMNS}
        cells["pgd"] = f"**{cells['pgd']}**" if _has_pgd_gap(metrics) else cells["pgd"]
        cells["audited"] += "" if metrics["reliable"] else " (unreliable)"
        label = f"`{name}` {entries[name].footnote_marks}".strip()
        rows.append(
            [label, *cells.values(), f"{metrics['seconds']:.0f}", entries[name].literature_status]
        )
    return format_table(["Method", *COLUMNS.values(), "Seconds", "Standing"], rows)


def _format_effects(effects: MetricsByMethod) -> str:
    rows = [
        [
            f"`{name.partition('.')[0]}`",
            e["what"],
            f"{e['own']:.2f}",
            f"{e['other']:.2f}",
            e["against"],
        ]
        for name, e in effects.items()
    ]
    return format_table(["Method", "Figure", "Its own", "The other's", "The other"], rows)


def _plot_results(results: MetricsByMethod) -> Figure:
    """Plot each method's clean, PGD and audited accuracy, and its training time."""
    names = rank_methods(results)[::-1]
    figure = Figure((8, 0.14 * len(names) + 0.9), layout="constrained", facecolor="white")
    accuracy, time = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1))
    column = {key: [100 * results[name][key] for name in names] for key in COLUMNS}
    colours = [WARNING_COLOUR if _has_pgd_gap(results[name]) else BASE_COLOUR for name in names]
    accuracy.hlines(names, column["audited"], column["pgd"], colours, linewidth=1)
    accuracy.scatter(column["audited"], names, 16, MARKER_COLOUR, label="Audited", zorder=3)
    accuracy.scatter(column["pgd"], names, 16, "white", edgecolors=colours, label="PGD", zorder=2)
    accuracy.scatter(column["clean"], names, 16, BASE_COLOUR, marker="|", label="Clean")
    accuracy.set(xlabel="Accuracy, %", xlim=(-2, 100), ylim=(-1, len(names)))
    time.barh(names, [results[name]["seconds"] for name in names], 0.5, color=BASE_COLOUR)
    time.set(xlabel="Training, seconds")
    for axes in (accuracy, time):
        axes.tick_params(axis="y", length=0, labelsize=8)
        axes.tick_params(axis="x", top=True, labeltop=True)
        axes.grid(color="#e6e8eb", linewidth=0.5)
        axes.set_axisbelow(True)
        axes.spines[:].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure
