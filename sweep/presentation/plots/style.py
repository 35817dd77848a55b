"""What all figures share: colours, units on the axes, titles and labels that do not collide."""

import textwrap
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import color_sequences, colors, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.transforms import ScaledTranslation

from sweep.inputs.gpus import gpu_catalog
from sweep.inputs.units import display_unit, show_number
from sweep.inputs.variables import PARAMETER_COUNTS, VARIABLES, unit_of

SIZE = (9.0, 5.4)
GREY = "#555555"
BOUND_COLOURS = {
    "compute": "#d95f02",
    "memory": "#1f78b4",
    "communication": "#7570b3",
    "overhead": "#999999",
}

_MOST_USED = ["h100-sxm", "h200-sxm", "b200", "mi300x", "a100-sxm-80gb", "l40s", "mi355x"]
_MOST_USED += ["b300", "gb200", "mi325x"]
_PALETTE = [
    *color_sequences["tab10"],
    *color_sequences["tab20b"][::2],
    *color_sequences["Dark2"],
    *color_sequences["tab20b"][1::2],
]
_OWN_MARKERS = "X*ph<>d"
_MARKERS = "osD^vP"

_NAMES = {
    "ttft": "TTFT",
    "tpot": "TPOT",
    "speed": "Speed per user",
    "tp": "Tensor parallelism",
    "pp": "Pipeline stages",
    "gpu": "GPU",
    "prefill_gpu": "Prefill GPU",
    "ttft_limit": "TTFT SLO",
    "tpot_limit": "TPOT SLO",
    "peak_flops": "Peak compute",
    **PARAMETER_COUNTS,
}


def gpu_style(name: str) -> dict[str, Any]:
    """A GPU's colour and marker, which depend on its name alone."""
    order = list(dict.fromkeys([*_MOST_USED, *gpu_catalog()]))
    if name not in order:
        # Two of the user's own GPUs look alike once in 700.
        code = zlib.crc32(name.encode())
        colour = colors.hsv_to_rgb((code % 50 / 50, 0.9, 0.45 + 0.35 * (code // 50 % 2)))
        return {
            "color": colors.to_hex(tuple(colour)),
            "marker": _OWN_MARKERS[code // 100 % len(_OWN_MARKERS)],
        }
    index = order.index(name)
    return {
        "color": _PALETTE[index % len(_PALETTE)],
        "marker": _MARKERS[max(index - 9, 0) % len(_MARKERS)],
    }


def plain(text: object) -> str:
    """A user's text, which matplotlib must not read as mathematics."""
    return str(text).replace("$", r"\$")


def title_of(name: str) -> str:
    """A variable or parameter in words."""
    fallback = (
        VARIABLES[name].long_name if name in VARIABLES else name.replace("_", " ").capitalize()
    )
    return plain(_NAMES.get(name, fallback))


def new_axes(ax: Axes | None) -> Axes:
    """`ax`, or the axes of a new figure."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=SIZE, layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    return ax


def is_wide(values: np.ndarray) -> bool:
    """Whether values call for a logarithmic scale."""
    finite = values[np.isfinite(values)]
    return bool(len(finite) and finite.min() > 0 and finite.max() > 12 * finite.min())


def label_axis(
    axis: Axis, name: str, values: Any, unit: str | None = None, log: bool | None = None
) -> None:
    """Give an axis in base units ticks and a title in readable ones. By default, the values decide
    whether its scale becomes logarithmic."""
    values = np.asarray(values, float).reshape(-1)
    finite = values[np.isfinite(values)]
    shown, size = display_unit(
        unit or unit_of(name), float(np.median(finite)) if len(finite) else 1.0
    )
    if name in PARAMETER_COUNTS:
        shown, size = "billions", 1e9
    if is_wide(values) if log is None else log:
        getattr(axis.axes, f"set_{axis.axis_name}scale")("log")  # type: ignore[attr-defined]
    if axis.get_scale() == "log":
        decades = np.log10(finite.max() / finite.min())
        if unit_of(name) == "tokens" or name in ("batch_size", "tp", "pp"):
            axis.set_major_locator(ticker.LogLocator(2 if decades < 3.4 else 4, numticks=14))
        else:
            axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if decades < 3 else (1,)))
        axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: show_number(value / size)))
    axis.set_label_text(title_of(name) + (f" ({shown})" if shown else ""))


def finish(ax: Axes, title: str, notes: Sequence[str]) -> Axes:
    """Add the title, and under it the notes on what is shown."""
    lines = textwrap.wrap(plain(" ".join(notes)), 105)
    ax.annotate(
        "\n".join(lines), (0, 1), (0, 6), xycoords="axes fraction", textcoords="offset points",
        va="bottom", fontsize=8, color=GREY,
    )  # fmt: skip
    ax.set_title(title, loc="left", fontsize=12, fontweight="bold", pad=12 + 10 * len(lines))
    return ax


def side_legend(ax: Axes, handles: list[Any], labels: Sequence[str]) -> None:
    """A legend to the right of the axes, in as many columns as it needs."""
    ax.legend(
        handles, [plain(label) for label in labels], loc="upper left", bbox_to_anchor=(1.01, 1),
        ncols=1 + (len(labels) - 1) // 20, fontsize=8, frameon=False, columnspacing=0.8,
    )  # fmt: skip


def legend_below(ax: Axes, handles: list[Any], labels: Sequence[str]) -> None:
    """A legend under the axis's title, whatever the height of its ticks."""
    depth = ax.bbox.y0 - ax.xaxis.get_tightbbox().y0  # type: ignore[union-attr]
    below = ax.transAxes + ScaledTranslation(0, -depth / ax.figure.dpi, ax.figure.dpi_scale_trans)
    ax.legend(
        handles, labels, loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=below,
        ncols=len(labels), fontsize=8, frameon=False,
    )  # fmt: skip


def side_labels(ax: Axes, points: Sequence[tuple[float, float, str, Any]]) -> None:
    """Label points in a column right of the axes, each as near its own height as it can be."""
    points, gap = (
        sorted(points, key=lambda point: (point[1], -point[0])),
        min(0.045, 1 / max(len(points), 1)),
    )
    ax.autoscale_view()
    to_axes = ax.transData + ax.transAxes.inverted()
    heights = np.array([to_axes.transform(point[:2])[1] for point in points])
    rungs = gap * np.arange(len(points))
    heights = (
        np.minimum(np.maximum.accumulate(heights - rungs), 1 - gap * (len(points) - 1)) + rungs
    )
    for (x, y, text, colour), height in zip(points, heights, strict=True):
        leader = {"arrowstyle": "-", "color": colour, "lw": 0.5, "alpha": 0.5, "relpos": (0, 0.5)}
        ax.annotate(
            plain(textwrap.shorten(text, 64)), (x, y), (1.03, height), textcoords="axes fraction",
            va="center", fontsize=8, color=colour, arrowprops=leader,
        )  # fmt: skip
