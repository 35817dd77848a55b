"""Error bars on a figure."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from sweep.evidence.error_bars import interval
from sweep.presentation.plots import style

ALPHA = 0.16
LEGEND: dict[str, Any] = {"80% interval": Patch(color=style.GREY, alpha=2 * ALPHA, lw=0)}

_FOLLOW_THROUGHPUT = (
    *("throughput_per_gpu", "request_throughput", "throughput_per_megawatt"),
    "cost_per_million_tokens",
)


def error_of(result: xr.Dataset, metric: str) -> str | None:
    """The variable that has a metric's error bars, if the result has it."""
    name = "throughput_error" if metric in _FOLLOW_THROUGHPUT else f"{metric}_error"
    return name if name in result else None


def band(ax: Axes, along: np.ndarray, values: np.ndarray, errors: np.ndarray, colour: Any) -> None:
    """Around a curve."""
    low, high = interval(values, errors)
    ax.fill_between(along, low, high, color=colour, alpha=ALPHA, lw=0)


def whiskers(
    ax: Axes, along: np.ndarray, values: np.ndarray, errors: np.ndarray, colour: Any
) -> None:
    """Through points that no curve joins."""
    low, high = interval(values, errors)
    ax.vlines(along, low, high, color=colour, alpha=2 * ALPHA, lw=5)


def band_of_front(ax: Axes, front: pd.DataFrame, metric: str, colour: Any) -> None:
    """Around throughput against speed. A slower server is worse in both at once."""
    speeds = interval(1 / front["tpot"].to_numpy(), front["tpot_error"].to_numpy())
    rates = interval(front[metric].to_numpy(), front["throughput_error"].to_numpy())
    outline = (np.r_[low, high[::-1]] for low, high in (speeds, rates))
    ax.fill(*outline, color=colour, alpha=ALPHA, lw=0)
