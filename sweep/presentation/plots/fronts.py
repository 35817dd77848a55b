"""Figures of fronts."""

from typing import Any

from matplotlib.axes import Axes

from sweep.inputs.errors import choose, listing, place, warn
from sweep.inputs.models.spec import config_key
from sweep.presentation.plots import bands, style, views
from sweep.results.labels import configuration, label
from sweep.results.pareto import front_table
from sweep.results.prices import COSTS, price_warnings
from sweep.results.ranking import goal, sign
from sweep.results.selection import compared_sizes, dimensions
from sweep.results.sources import DatasetSource
from sweep.results.summary import described, is_at_tpot_limit, landmarks

MAX_LABELS = 18


def pareto(
    dataset: Any,
    x: str | None = None,
    y: str | None = None,
    *,
    select: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the Pareto front of two variables, with its configurations labelled.

    Args:
        dataset: A result, or its file.
        x: By default `tpot`, or `ttft` where every point sits at one TPOT SLO.
        y: By default the cost.
        select: Values of coordinates to keep, as in `{"gpu": "h100-sxm"}`.
        ax: The axes to draw on; by default a new figure's.
    """
    # An SLO on what an axis shows is no assumption to hold: its values trace out the front.
    limits = [f"{name}_limit" for name in (x or "tpot", y)]
    view = views.selected(dataset, select)
    sizes = compared_sizes(view.result, [config_key(name) for name in (x, y) if name])
    result, notes = views.hold_conditions(view, [*limits, *sizes])
    x = x or ("ttft" if is_at_tpot_limit(result) and "ttft" in result else "tpot")
    x = views.variable(result, x, "x", coordinates=True)
    y = views.variable(
        result, y or goal(result) or "cost_per_million_tokens", "y", coordinates=True
    )
    for message in price_warnings(result) if {x, y} & set(COSTS) else ():
        warn(message)
    objectives, swept = (
        {n: -1 if n in sizes else sign(n) for n in (x, y)},
        described(result),
    )
    front = front_table(DatasetSource(result), objectives, []).drop_duplicates(list(objectives))
    if front.empty:
        raise views.nothing_to_draw(notes)

    ax = style.new_axes(ax)
    ax.grid(alpha=0.25)
    ax.step(front[x], front[y], where="post", color=style.GREY, lw=0.8, zorder=1)
    for gpu, rows in front.groupby("gpu"):
        ax.plot(rows[x], rows[y], ls="", ms=5, **style.gpu_style(str(gpu)))
    style.label_axis(ax.xaxis, x, front[x])
    style.label_axis(ax.yaxis, y, front[y])

    def in_short(row: dict[Any, Any]) -> str:
        shape = " / ".join(label(name, row[name]) for name in sizes)
        return ": ".join(filter(None, (configuration(row, swept or ["gpu"]), shape)))

    style.side_labels(
        ax,
        [
            (row[x], row[y], in_short(row), style.gpu_style(row["gpu"])["color"])
            for row in landmarks(front, [*swept, *sizes], MAX_LABELS).to_dict("records")
        ],
    )
    if pooled := [name for name in dimensions(result) if name not in sizes]:
        notes = [*notes, f"Front over {listing(pooled)}."]
    if sizes:
        notes = [*notes, f"Shapes are labelled {' / '.join(sizes)}."]
    return style.finish(ax, "Pareto front", notes)


def throughput(
    dataset: Any, *, by: str | None = None, select: Any = None, ax: Axes | None = None
) -> Axes:
    """Draw the most throughput per GPU at each speed that a user sees. If the result has
    `tpot_error` and `throughput_error`, they are drawn as a band.

    Args:
        dataset: A result, or its file.
        by: The dimension whose values each get a curve; by default `gpu`.
        select: Values of coordinates to keep, as in `{"gpu": "h100-sxm"}`.
        ax: The axes to draw on; by default a new figure's.
    """
    view = views.selected(dataset, select)
    with place("by"):
        by = choose(
            by or "gpu",
            map(str, view.result.coords),
            "coordinate",
            f"The dimensions are {listing(dimensions(view.result))}.",
        )
    result, notes = views.hold_conditions(view, ["tpot_limit", by])
    metric = "throughput_per_gpu" if "throughput_per_gpu" in result else "throughput"
    objectives = {
        views.variable(result, "tpot", "throughput"): 1,
        views.variable(result, metric, "throughput"): -1,
    }
    fronts = front_table(DatasetSource(result), objectives, [by])
    if fronts.empty:
        raise views.nothing_to_draw(notes)

    ax = style.new_axes(ax)
    ax.grid(alpha=0.25)
    curves = sorted(fronts.groupby(by), key=lambda curve: -curve[1][metric].max())
    handles = [
        ax.plot(
            1 / rows["tpot"],
            rows[metric],
            lw=1.3,
            ms=3.5,
            markevery=max(len(rows) // 10, 1),
            **(style.gpu_style(str(gpu)) if by == "gpu" else {"marker": "o"}),
        )[0]
        for gpu, rows in curves
    ]
    names = [str(v) if by == "gpu" else f"{by} = {label(by, v)}" for v, _ in curves]
    if {"tpot_error", "throughput_error"} <= set(fronts):
        for (_, rows), curve in zip(curves, handles, strict=True):
            bands.band_of_front(ax, rows, metric, curve.get_color())
        handles, names = [*handles, *bands.LEGEND.values()], [*names, *bands.LEGEND]
    style.label_axis(ax.xaxis, "speed", 1 / fronts["tpot"], "tokens/s")
    style.label_axis(ax.yaxis, metric, fronts[metric])
    style.side_legend(ax, handles, names)
    if others := [name for name in dimensions(result) if name != by]:
        notes = [*notes, f"Best points over {listing(others)}."]
    return style.finish(ax, "Throughput against speed per user", notes)
