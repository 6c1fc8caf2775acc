"""Results as a chart: a row for each case, a mark for each variant, a panel for each measure."""

from pathlib import Path

import matplotlib as mpl
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.harness.results import (
    LAUNCH_BOUND_US,
    MEASURES,
    VARIANTS,
    CaseResult,
    Results,
    speedup_over_best_peer,
    variants_under,
)
from bench.harness.tables import caption

# Colour, marker and height within the row. The heights keep close times from hiding each other.
STYLES = {
    "covey": ("#d55e00", "o", 0.0),
    "shared": ("#e69f00", "P", 0.26),
    "plan": ("#e69f00", "X", 0.26),
    "table": ("#8c2d04", "*", -0.26),
    "torch": ("#555555", "s", 0.0),
    "cublas": ("#009e73", "D", 0.26),
    "ampere-copy": ("#56b4e9", "v", -0.26),
    "ampere": ("#0072b2", "^", -0.13),
    "hopper": ("#cc79a7", "P", 0.13),
}


def _draw_times(axes: Axes, cases: list[CaseResult], measure: str, variant: str) -> None:
    colour, marker, lift = STYLES[variant]
    times = {
        row + lift: us
        for row, case in enumerate(cases)
        if (us := case["measures"][measure].get(variant, {}).get("us"))
    }
    if times:
        size = 75 if variant == "covey" else 28
        axes.scatter(
            list(times.values()), list(times), size, colour, marker=marker, label=VARIANTS[variant]
        )


def _draw_floors(axes: Axes, cases: list[CaseResult]) -> None:
    floors = {
        row: us for row, case in enumerate(cases) if (us := case["floor_us"] or 0) > LAUNCH_BOUND_US
    }
    if floors:
        axes.scatter(list(floors.values()), list(floors), 220, "black", marker="|", label="floor")


def _draw_panel(axes: Axes, results: Results, measure: str) -> None:
    cases = results["cases"]
    for variant in variants_under(results, measure):
        _draw_times(axes, cases, measure, variant)
    if measure == "gpu":
        _draw_floors(axes, cases)

    margin = axes.get_yaxis_transform()
    axes.text(1.02, -0.55, "vs best\npeer", transform=margin, va="bottom", fontsize=9)
    for row, case in enumerate(cases):
        if row % 2 == 0:
            axes.axhspan(row - 0.5, row + 0.5, color="#f2f2f2", zorder=0)
        if speedup := speedup_over_best_peer(case["measures"][measure]):
            axes.text(1.02, row, f"{speedup:.2f}x", transform=margin, va="center", weight="bold")

    axes.set_title(MEASURES[measure], loc="left", weight="bold")
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_xlabel("µs, log scale; left is faster")
    axes.set_yticks(range(len(cases)), [case["name"] for case in cases])
    axes.set_ylim(len(cases) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.grid(axis="x", color="#d9d9d9")
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)


def draw(results: Results, path: Path) -> None:
    """The path's suffix picks the format, such as .svg or .png."""
    measures = [measure for measure in MEASURES if variants_under(results, measure)]
    figure = Figure(figsize=(11, 1.8 + 0.42 * len(results["cases"])), layout="constrained")
    panels = figure.subplots(1, len(measures), sharey=True, squeeze=False)[0]
    legend: dict[str, Artist] = {}
    for axes, measure in zip(panels, measures, strict=True):
        _draw_panel(axes, results, measure)
        handles, labels = axes.get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=5, frameon=False)
    figure.supxlabel(caption(results), fontsize=8.5, color="#555555")
    # A fixed salt and no date make the same results give the same file.
    with mpl.rc_context({"svg.hashsalt": "covey"}):
        figure.savefig(path, dpi=150, metadata={"Date": None})
