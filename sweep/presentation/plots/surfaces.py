"""Figures of a metric along one axis or two."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colors, patheffects
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from sweep.formulas.codes import RUNNING, Status
from sweep.inputs.errors import InputError
from sweep.inputs.variables import unit_of
from sweep.presentation.plots import bands, style, views
from sweep.results.labels import label
from sweep.results.prices import COSTS
from sweep.results.ranking import sign
from sweep.results.selection import dimensions

MAX_CURVES = 40
MAX_WRITTEN = 100
"""A heat map of up to this many cells has their values written in."""
_HATCHED = Patch(facecolor="white", edgecolor=style.GREY, hatch="///")


def line(
    dataset: Any, metric: str = "tpot", x: str | None = None, *,
    by: str | None = None, select: Any = None, ax: Axes | None = None,
) -> Axes:  # fmt: skip
    """Draw a metric along one dimension, with its SLOs. If the result has the metric's error bars,
    they are drawn as a band.

    Args:
        dataset: A result, or its file.
        metric: The variable to draw.
        x: The dimension along the bottom; by default a swept one.
        by: The dimension whose values each get a curve; by default `gpu`.
        select: Values of coordinates to keep, as in `{"gpu": "h100-sxm"}`.
        ax: The axes to draw on; by default a new figure's.
    """
    view = views.selected(dataset, select)
    metric, x = views.variable(view.result, metric, "metric"), views.dimension(view.result, x, "x")
    if by is not None or ("gpu" in dimensions(view.result) and x != "gpu"):
        by = views.dimension(view.result, by or "gpu", "by", [x])
        if view.result.sizes[by] > MAX_CURVES and by != "gpu":
            raise InputError(f"by: {by} has more than {MAX_CURVES} values. Pick some with select.")
    error = bands.error_of(view.result, metric)
    shown = [x] if by is None else [by, x]
    best, notes = views.best_points(view, shown, metric, [error] if error else [])
    if best[metric].isnull().all():
        raise views.nothing_to_draw(notes)

    ax = style.new_axes(ax)
    ax.grid(alpha=0.25)
    if bars := by is None and not _is_numeric(best[x]):
        if blank := int(best[metric].isnull().sum()):
            notes = [*notes, f"Left out: {blank} that cannot run or have no such figure."]
        best = best.dropna(x, subset=[metric])
        best = best.sortby([best["status"] != Status.OK, best[metric] * sign(metric)])
    best, along = _lay_out(ax.xaxis, best, x)
    if bars:
        entries = _draw_bars(ax, best, metric, x, along)
    else:
        entries = _draw_curves(ax, best, metric, x, along, by)
    limits = _draw_limits(ax, best.coords.get(f"{metric}_limit"), along, x, entries)
    heights = [best[metric].values]
    if error:
        entries |= bands.LEGEND
        heights += bands.interval(best[metric].values, best[error].values)
    style.label_axis(
        ax.yaxis, metric, np.r_[np.ravel(heights), limits], log=False if bars else None
    )
    if entries:
        style.side_legend(ax, list(entries.values()), list(entries))
    return style.finish(ax, f"{style.title_of(metric)} along {style.plain(x)}", notes)


def _draw_bars(
    ax: Axes, best: xr.Dataset, metric: str, x: str, along: np.ndarray
) -> dict[str, Any]:
    values, missed = best[metric].values, best["status"] != Status.OK
    colours = [style.gpu_style(str(gpu))["color"] for gpu in best[x].values] if "gpu" in x else None
    bars = ax.bar(along, values, 0.7, color=colours, hatch=np.where(missed, "///", "").tolist())
    if error := bands.error_of(best, metric):
        bands.whiskers(ax, along, values, best[error].values, "black")
    elif len(values) <= MAX_CURVES:
        texts = [label(metric, value) for value in values]
        ax.bar_label(bars, texts, padding=2, fontsize=8, rotation=90 if len(values) > 8 else 0)
        ax.margins(y=0.22 if len(values) > 8 else 0.08)
    ax.grid(visible=False, axis="x")
    return {"misses an SLO": _HATCHED} if missed.any() else {}


def _draw_curves(
    ax: Axes, best: xr.Dataset, metric: str, x: str, along: np.ndarray, by: str | None
) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    joined = "-" if _is_numeric(best[x]) else ""
    size = 0 if joined and len(along) > 40 else 4
    for curve in [best] if by is None else [best.isel({by: i}) for i in range(best.sizes[by])]:
        values, ok = curve[metric].values, curve["status"].values == Status.OK
        if np.isnan(values).all():
            continue
        look: dict[str, Any] = {"marker": "o"}
        if by in (None, "gpu") and "gpu" in curve.coords and not curve["gpu"].ndim:
            look = style.gpu_style(curve["gpu"].item())
        (drawn,) = ax.plot(along, np.where(ok, values, np.nan), ls=joined, lw=1.4, ms=size, **look)
        faint: dict[str, Any] = look | {"color": drawn.get_color(), "mfc": "none", "alpha": 0.6}
        ax.plot(along, values, ls=":" if joined else "", lw=1, ms=size, **faint)
        if error := bands.error_of(curve, metric):
            draw = bands.band if joined else bands.whiskers
            draw(ax, along, values, curve[error].values, drawn.get_color())
        if by is not None:
            value = label(by, curve[by].item())
            entries[value if by == "gpu" else f"{by} = {value}"] = drawn
    if (best[metric].notnull() & (best["status"] != Status.OK)).any():
        entries["misses an SLO"] = Line2D([], [], ls=":", marker="o", mfc="none", color=style.GREY)
    return entries


def _draw_limits(
    ax: Axes, limit: xr.DataArray | None, along: np.ndarray, x: str, entries: dict[str, Any]
) -> np.ndarray:
    if limit is None:
        return np.zeros(0)
    values = np.unique(limit.values[np.isfinite(limit.values)])
    look: dict[str, Any] = {"color": "black", "ls": "--", "lw": 1}
    if limit.dims == (x,):
        entries["SLO"] = ax.plot(along, limit.values, **look)[0]
    else:
        entries |= {f"SLO {label(str(limit.name), v)}": ax.axhline(v, **look) for v in values[:8]}
    return values


def heatmap(
    dataset: Any, metric: str = "tpot", x: str | None = None, y: str | None = None, *,
    select: Any = None, ax: Axes | None = None,
) -> Axes:  # fmt: skip
    """Draw a metric over two dimensions, with the infeasible region and the bottleneck's switch.

    Args:
        dataset: A result, or its file.
        metric: The variable that the colour shows.
        x: The dimension along the bottom; by default a swept one.
        y: The dimension along the side; by default another.
        select: Values of coordinates to keep, as in `{"gpu": "h100-sxm"}`.
        ax: The axes to draw on; by default a new figure's.
    """
    view = views.selected(dataset, select)
    metric = views.variable(view.result, metric, "metric")
    x = views.dimension(view.result, x, "x", [y] if y else [])
    y = views.dimension(view.result, y, "y", [x])
    best, notes = views.best_points(view, [y, x], metric, _bottleneck_inputs(view.result, metric))
    if best[metric].isnull().all():
        raise views.nothing_to_draw(notes)

    ax = style.new_axes(ax)
    best, across = _lay_out(ax.xaxis, best, x)
    best, up = _lay_out(ax.yaxis, best, y)
    edges = (_edges(across, ax.get_xscale()), _edges(up, ax.get_yscale()))
    values, status = best[metric].values, best["status"].values
    # Points that miss an SLO can be far off, and would leave the others all one colour.
    shaded = values[ok] if (ok := (status == Status.OK) & np.isfinite(values)).sum() > 1 else values
    scale = colors.LogNorm if style.is_wide(shaded) else colors.Normalize
    norm = scale(np.nanmin(shaded), np.nanmax(shaded))
    shades = "viridis" if sign(metric) < 0 else "viridis_r"
    mesh = ax.pcolormesh(
        *edges, np.ma.masked_invalid(values), norm=norm, cmap=shades, rasterized=True
    )
    bar = ax.figure.colorbar(mesh, ax=ax, pad=0.02)
    style.label_axis(bar.ax.yaxis, metric, shaded, log=False)
    if values.size <= MAX_WRITTEN and max(values.shape) <= 12:
        _write_cells(ax, metric, values, across, up)
    ax.set_facecolor("#dddddd")

    entries: dict[str, Any] = {}
    cannot_run = np.isnan(values) & (status != Status.OK) & ~np.isin(status, RUNNING)
    if cannot_run.any():
        entries["cannot run"] = Patch(color="#dddddd")
    if (unknown := np.isnan(values) & ~cannot_run).any():
        white = colors.ListedColormap(["white"])
        ax.pcolormesh(*edges, np.ma.masked_where(~unknown, unknown), cmap=white)
        entries["no price" if metric in COSTS else "not known"] = Patch(fc="white", ec=style.GREY)
    if (missed := (status != Status.OK) & ~cannot_run).any():
        # Each cell is sampled at its own edges, so that the hatching follows them exactly.
        corners = [np.repeat(edge, 2)[1:-1] for edge in edges]
        ax.contourf(
            *corners,
            missed.repeat(2, 0).repeat(2, 1),
            [0.5, 1.5],
            colors=[(1, 1, 1, 0.5)],
            hatches=["//"],
        )
        entries["misses an SLO"] = _HATCHED
    if _is_numeric(best[x]) and _is_numeric(best[y]):  # No line leads from one name to the next.
        entries |= _draw_switches(ax, best, metric, across, up)
    ax.set(xlim=edges[0][[0, -1]], ylim=edges[1][[0, -1]])
    if entries:
        style.legend_below(ax, list(entries.values()), list(entries))
    return style.finish(
        ax, f"{style.title_of(metric)} over {style.plain(x)} and {style.plain(y)}", notes
    )


def _write_cells(
    ax: Axes, metric: str, values: np.ndarray, across: np.ndarray, up: np.ndarray
) -> None:
    box = {"boxstyle": "round,pad=0.15", "fc": "white", "ec": "none", "alpha": 0.75}
    for (row, column), value in np.ndenumerate(values):
        if np.isfinite(value):
            text = label(metric, value)
            if unit_of(metric) != "s":
                text = text.removesuffix(f" {unit_of(metric)}")
            ax.text(across[column], up[row], text, ha="center", va="center", fontsize=7, bbox=box)


def _bottleneck_inputs(result: xr.Dataset, metric: str) -> list[str]:
    """The metric's slopes by compute and by bandwidth, or else its phases' compute-bound shares."""
    slopes, rates = f"{metric}_sensitivity", ("peak_flops", "memory_bandwidth")
    if slopes in result and set(rates) <= set(result["wrt"].values.flat):
        return [f"{slopes}:{rate}" for rate in rates]
    phases = ["prefill"] if metric == "ttft" else ["decode", "prefill"]
    return [name for phase in phases if (name := f"{phase}_compute_share") in result]


def _draw_switches(
    ax: Axes, best: xr.Dataset, metric: str, across: np.ndarray, up: np.ndarray
) -> dict[str, Line2D]:
    """Lines where the bottleneck switches, with ticks on the compute-bound side."""
    excess = {
        f"{phase} is compute-bound": best[f"{phase}_compute_share"] - 0.5
        for phase in ("decode", "prefill")
        if f"{phase}_compute_share" in best
    }
    if (compute := f"{metric}_sensitivity:peak_flops") in best:
        bandwidth = best[f"{metric}_sensitivity:memory_bandwidth"]
        excess["compute helps more than bandwidth"] = abs(best[compute]) - abs(bandwidth)
    entries, ticked = {}, [patheffects.withTickedStroke(angle=90, spacing=9, length=0.6)]
    for (name, values), colour in zip(excess.items(), ("#e31a1c", "#ff9f1c"), strict=False):
        if (values > 0).any() and (values < 0).any():
            levels = np.ma.masked_invalid(values.values)
            ax.contour(across, up, levels, [0], colors=colour).set(path_effects=ticked, lw=1.6)
            entries[f"ticked side: {name}"] = Line2D([], [], color=colour, path_effects=ticked)
    return entries


def _is_numeric(coordinate: xr.DataArray) -> bool:
    return coordinate.dtype.kind in "if" and bool(np.isfinite(coordinate.values).all())


def _is_geometric(values: np.ndarray) -> bool:
    """Such as 1, 2, 4, 8, which a logarithmic scale spaces evenly."""
    ratios = values[1:] / values[:-1] if values.min() > 0 else np.zeros(0)
    return len(ratios) > 1 and ratios[0] >= 1.4 and bool(np.allclose(ratios, ratios[0], rtol=0.02))


def _lay_out(axis: Axis, best: xr.Dataset, name: str) -> tuple[xr.Dataset, np.ndarray]:
    """Sort along a dimension, set up its axis, and give each value's place on it."""
    if _is_numeric(best[name]):
        best = best.sortby(name)
        style.label_axis(
            axis, name, best[name].values, log=_is_geometric(best[name].values) or None
        )
        if best.sizes[name] <= 6 and unit_of(name) in ("1", "tokens"):
            axis.set_ticks(best[name].values)
        return best, best[name].values.astype(float)
    labels = [style.plain(label(name, value)) for value in best[name].values]
    turned = 90 if axis.axis_name == "x" and sum(map(len, labels)) > 60 else 0  # type: ignore[attr-defined]
    axis.set_ticks(
        range(len(labels)), labels, rotation=turned, fontsize=7 if len(labels) > 20 else 9
    )
    decodes = name == "gpu" and "prefill_gpu" in best.coords
    axis.set_label_text("Decode GPU" if decodes else style.title_of(name))
    return best, np.arange(len(labels), dtype=float)


def _edges(centres: np.ndarray, scale: str) -> np.ndarray:
    along = np.log(centres) if scale == "log" else centres
    middles = (along[1:] + along[:-1]) / 2
    edges = np.r_[2 * along[0] - middles[0], middles, 2 * along[-1] - middles[-1]]
    return np.exp(edges) if scale == "log" else edges
