"""Figures of one point: the one that `select` leaves, or the best of those that it leaves."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from sweep.inputs.units import show
from sweep.presentation.plots import style, views
from sweep.results.labels import configuration
from sweep.results.ranking import goal
from sweep.results.recorded import grid_of
from sweep.results.summary import (
    choices,
    described,
    is_searched,
    point_of,
    slopes_at,
    trade_off,
)
from sweep.studies.explain import explain_grid

PHASE_MARKERS = {"prefill": "s", "decode": "o"}


def _best_point(dataset: Any, select: Any) -> tuple[xr.Dataset, list[str]]:
    result, notes = views.hold_conditions(views.selected(dataset, select))
    swept = choices(result)
    if not swept:
        return result, notes
    target = goal(result) or "status"
    front = trade_off(result, target)
    if front.empty:
        raise views.nothing_to_draw(notes)
    best = front.iloc[0]
    return point_of(result, best), [
        *notes,
        f"Best {target}: {configuration(best, described(result))}.",
    ]


def _explained(dataset: Any, select: Any) -> tuple[pd.DataFrame, list[str]]:
    point, notes = _best_point(dataset, select)
    table = explain_grid(grid_of(point))
    status = table.attrs["status"]
    if status != "ok":
        notes = [*notes, f"This point is not ok: {status}."]
    return table, notes


def sensitivities(dataset: Any, *, select: Any = None, ax: Axes | None = None) -> Axes:
    """Draw how TTFT, TPOT and throughput respond to 1% more of each parameter.

    Args:
        dataset: A result, or its file. Of several points, the best is drawn.
        select: Values of coordinates to keep, as in `{"gpu": "h100-sxm"}`.
        ax: The axes to draw on; by default a new figure's.
    """
    point, notes = _best_point(dataset, select)
    slopes = slopes_at(point)
    if slopes.isna().all(axis=None):
        raise views.nothing_to_draw(notes)
    if is_searched(point):
        notes.append("The load grows to its bound, so better hardware can raise a latency.")
    if point["serving"] == "disaggregated":
        notes.append("Throughput is one decode replica's; the prefill pool is sized to match.")
    slopes = slopes.mask(slopes.abs() < 0.005, 0.0)
    ax = style.new_axes(ax)
    ax.grid(axis="x", alpha=0.25)
    rows = np.arange(len(slopes))
    for offset, (metric, colour) in enumerate(
        {"ttft": "#7570b3", "tpot": "#1b9e77", "throughput": "#d95f02"}.items()
    ):
        name = "Throughput" if metric == "throughput" else style.title_of(metric)
        bars = ax.barh(rows + (offset - 1) * 0.27, slopes[metric], 0.25, color=colour, label=name)
        ax.bar_label(
            bars,
            [f"{value:+.2f}" if value else "0" for value in slopes[metric]],
            padding=3,
            fontsize=8,
        )
    ax.axvline(0, color="black", lw=0.8)
    ax.set_yticks(rows, [style.title_of(name) for name in slopes.index])
    ax.set_xlabel("Change for 1% more of the parameter (%)")
    ax.margins(x=0.12)
    ax.invert_yaxis()
    style.side_legend(ax, *ax.get_legend_handles_labels())
    return style.finish(ax, "Sensitivities", notes)


def roofline(dataset: Any, *, select: Any = None, ax: Axes | None = None) -> Axes:
    """Draw each operation's rate against its arithmetic intensity, under the GPU's roof.

    Args:
        dataset: A result, or its file. Of several points, the best is drawn.
        select: Values of coordinates to keep, as in `{"gpu": "h100-sxm"}`.
        ax: The axes to draw on; by default a new figure's.
    """
    table, notes = _explained(dataset, select)
    roofs = table.attrs["roofs"]
    table = table.assign(share=table["time"] / table.groupby("phase")["time"].transform("sum"))
    table = table[(table["ops"] > 0) & (table["bytes"] > 0) & (table["share"] >= 0.005)]
    table = table.assign(intensity=table["ops"] / table["bytes"], rate=table["ops"] / table["time"])

    ax = style.new_axes(ax)
    ax.set(xscale="log", yscale="log")
    ax.grid(alpha=0.25)
    ridges = [flops / bandwidth for flops, bandwidth in roofs.values()]
    span = np.array(
        [min([*table["intensity"], *ridges]) / 2, max([*table["intensity"], *ridges]) * 3]
    )
    entries: dict[str, Any] = {}
    for dashes, (flops, bandwidth) in zip(("-", "--"), dict.fromkeys(roofs.values()), strict=False):
        x = np.array([span[0], flops / bandwidth, span[1]])
        (roof,) = ax.plot(x, np.minimum(flops, x * bandwidth), color="black", lw=1.3, ls=dashes)
        entries[f"{show(bandwidth, 'bytes/s')}, {show(flops, 'FLOP/s')}"] = roof
    labels = []
    for row in table.to_dict("records"):
        colour = style.BOUND_COLOURS[row["bound"]]
        ax.plot(
            row["intensity"],
            row["rate"],
            PHASE_MARKERS[row["phase"]],
            color=colour,
            ms=4 + 14 * row["share"] ** 0.5,
            alpha=0.8,
        )
        labels.append(
            (
                row["intensity"],
                row["rate"],
                f"{row['phase']}: {row['operation']} ({row['share']:.0%})",
                colour,
            )
        )
    entries |= {
        name: Line2D([], [], ls="", marker=m, color=style.GREY) for name, m in PHASE_MARKERS.items()
    }
    entries |= {
        f"{bound}-bound": Patch(color=style.BOUND_COLOURS[bound]) for bound in ("compute", "memory")
    }
    ax.legend(list(entries.values()), list(entries), loc="upper left", fontsize=8, frameon=False)
    style.label_axis(ax.xaxis, "arithmetic_intensity", span, "FLOP/byte")
    style.label_axis(
        ax.yaxis,
        "achieved_rate",
        [*table["rate"], *(flops for flops, _ in roofs.values())],
        "FLOP/s",
    )
    style.side_labels(ax, labels)
    return style.finish(ax, "Roofline", [*notes, "Percentages are shares of the step's time."])


def operations(dataset: Any, *, select: Any = None, ax: Axes | None = None) -> Axes:
    """Draw each operation's share of a prefill step and of a decode step, and what bounds it.

    Args:
        dataset: A result, or its file. Of several points, the best is drawn.
        select: Values of coordinates to keep, as in `{"gpu": "h100-sxm"}`.
        ax: The axes to draw on; by default a new figure's.
    """
    table, notes = _explained(dataset, select)
    ax = style.new_axes(ax)
    ax.grid(axis="x", alpha=0.25)
    top = 0.0
    ticks: dict[float, str] = {}
    for phase, rows in table.groupby("phase", sort=False):
        step = rows["time"].sum()
        rows = rows[rows["time"] >= 0.01 * step].sort_values("time", ascending=False)
        places = top + 1 + np.arange(len(rows))
        bars = ax.barh(
            places, 100 * rows["time"] / step, color=rows["bound"].map(style.BOUND_COLOURS)
        )
        ax.bar_label(bars, [show(time, "s") for time in rows["time"]], padding=3, fontsize=8)
        ax.text(
            0.3,
            top,
            f"{phase} step: {show(float(step), 's')}",
            va="center",
            fontsize=9,
            fontweight="bold",
        )
        ticks.update(zip(places, rows["operation"], strict=True))
        top += len(rows) + 1.5
    ax.set_yticks(list(ticks), list(ticks.values()), fontsize=8)
    ax.set(xlabel="Share of the step (%)", ylim=(top - 0.5, -1))
    ax.margins(x=0.12)
    bounds = [bound for bound in style.BOUND_COLOURS if (table["bound"] == bound).any()]
    style.side_legend(ax, [Patch(color=style.BOUND_COLOURS[bound]) for bound in bounds], bounds)
    return style.finish(ax, "Time by operation", [*notes, "Operations under 1% are left out."])
