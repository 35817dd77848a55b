"""What a result says, in brief. The command line and the report both show this."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr

from sweep.analysis.pareto import front_table
from sweep.analysis.selection import cases, dimensions, in_words, is_condition, values_at
from sweep.analysis.sources import DatasetSource
from sweep.execution.recorded import grid_of
from sweep.execution.run import compute
from sweep.inputs.parameters import HARDWARE, SCALES
from sweep.inputs.variables import STATUS, VARIABLES

MOST_CASES = 6


@dataclass(frozen=True)
class Case:
    """One combination of conditions."""

    title: str
    points: xr.Dataset
    target: str  # the variable to choose by


def status_counts(result: xr.Dataset) -> dict[str, int]:
    """The points with each status that occurs."""
    source, counts = DatasetSource(result[["status"]]), np.zeros(len(STATUS), np.int64)
    for _, block in source.read(["status"], range(len(source.boxes))):
        counts += [np.count_nonzero(block["status"] == code) for code in range(len(STATUS))]
    return {name: int(count) for name, count in zip(STATUS, counts, strict=True) if count}


def chosen_cases(result: xr.Dataset) -> tuple[list[Case], int]:
    """A few combinations of conditions, and how many there are in all. None without a goal."""
    chosen = []
    if overall := goal(result):
        for at in cases(result, MOST_CASES):
            points = result.isel(at)
            chosen.append(Case(in_words(values_at(result, at)), points, goal(points) or overall))
    return chosen, math.prod(
        result.sizes[name] for name in dimensions(result) if is_condition(name)
    )


def choices(result: xr.Dataset) -> list[str]:
    """The dimensions that the user chooses along."""
    return [name for name in dimensions(result) if not is_condition(name)]


def goal(result: xr.Dataset) -> str | None:
    """The variable that says best which configuration to buy."""
    priced = "price" in result.coords and bool(result["price"].notnull().any())
    wanted = ["cost_per_million_tokens"] * priced + [
        "throughput_per_gpu",
        "throughput",
        "tpot",
        "ttft",
    ]
    if _is_set(result, "request_rate"):
        wanted = ["fleet_cost_per_hour"] * priced + ["fleet_gpus", *wanted]
    elif _is_set(result, "gpu_budget"):
        wanted.insert(0, "fleet_request_throughput")
    return next((name for name in wanted if name in result), None)


def _is_set(result: xr.Dataset, name: str) -> bool:
    """Whether every point has a value; one workload may leave out what another gives."""
    return name in result.coords and bool(np.isfinite(result[name]).all())


def sign(name: str) -> int:
    """1 for a variable to minimise, -1 for one to maximise."""
    return -1 if name in VARIABLES and VARIABLES[name].more_is_better else 1


def is_searched(result: xr.Dataset) -> bool:
    """Whether the batch is "max"."""
    return "batch_size" in result.coords and result["batch_size"].dtype.kind in "UO"


def is_at_tpot_limit(result: xr.Dataset) -> bool:
    """Whether every batch grew toward one TPOT limit, so that a front against TPOT is noise."""
    limit = result.coords.get("tpot_limit")
    one_limit = limit is not None and limit.size == 1 and math.isfinite(limit.item())
    return one_limit and is_searched(result)


def trade_off(result: xr.Dataset, target: str, by: list[str] | None = None) -> pd.DataFrame:
    """The front of `target` against TPOT, best `target` first."""
    objectives = {name: sign(name) for name in (target, "tpot") if name in result}
    front = front_table(DatasetSource(result), objectives, by or [])
    order = objectives | ({"ttft": 1} if "ttft" in front else {})  # which breaks ties
    front = front.sort_values(list(order), ascending=[s > 0 for s in order.values()], kind="stable")
    return front.drop_duplicates([*objectives, *(by or [])]).reset_index(drop=True)


def best_of_each(result: xr.Dataset, target: str, most: int) -> pd.DataFrame:
    """The best configuration of each GPU and serving mode, best first.

    Past the first `most`, only the best of each serving mode is kept, for comparison.
    """
    by: list[str] = [n for n in ("gpu", "serving", "prefill_gpu") if n in dimensions(result)]
    front = trade_off(result, target, by)
    if "prefill_gpu" in by:
        pooled = front["serving"] != "disaggregated"
        front = front[~(pooled & front.duplicated(["gpu", "serving"]))]
    best = front.drop_duplicates(by).reset_index(drop=True) if by else front.head(1)
    return best[(best.index < most) | ~best.duplicated("serving")].reset_index(drop=True)


def slopes_at(point: xr.Dataset) -> pd.DataFrame:
    """One point's sensitivities by parameter and metric: stored, or worked out from its record."""
    names = {f"{metric}_sensitivity": metric for metric in ("ttft", "tpot", "throughput")}
    if not all(name in point for name in names):
        point = compute(replace(grid_of(point), outputs=None, sensitivities=HARDWARE))
    return pd.DataFrame({metric: point[name].to_series() for name, metric in names.items()})


def gains_at(point: xr.Dataset) -> pd.Series:
    """The share by which a point's output rises with 10% more of each hardware figure."""
    if point["serving"] != "disaggregated":
        slopes = slopes_at(point)["throughput"]
        return slopes[slopes.index.isin(HARDWARE)] / 10
    # The sensitivities are a decode replica's, but most of the GPUs may be in the other pool.
    grid = replace(grid_of(point), outputs=None, sensitivities=())
    scaled = compute(
        grid.variant({name: point[name].item() * np.array([1, 1.1]) for name in SCALES})
    )
    rate, base = scaled["throughput_per_gpu"], dict.fromkeys(SCALES, 0)
    rates = [rate.isel(base | {name: 1}).item() for name in SCALES]
    return pd.Series(rates, HARDWARE) / rate.isel(base).item() - 1


def swept_hardware(result: xr.Dataset) -> list[str]:
    """The dimensions along which the GPU itself changes."""
    return [name for name in dimensions(result) if name in (*HARDWARE, *SCALES)]


def priced_hardware(result: xr.Dataset) -> list[str]:
    """Those of them along which the user has assigned a price."""
    return [name for name in swept_hardware(result) if name in result["price"].dims]


def points_of_interest(front: pd.DataFrame, result: xr.Dataset, target: str) -> list[str]:
    """The columns worth showing of some of a result's points."""
    solved = "limited_by" in front or "batch_size" not in dimensions(result)
    fleet = (
        ("replicas", "prefill_replicas", "fleet_gpus", "fleet_request_throughput")
        if "replicas" in front
        else ()
    )
    rates = fleet or ("prefill_replicas_per_decode", "throughput_per_gpu")
    wanted = [*(dimensions(result) or ["gpu"]), *["concurrency"] * solved, "ttft", "tpot", *rates]
    wanted += ["cost_per_million_tokens"] * (not fleet) + [target, "limited_by"]
    return [name for name in dict.fromkeys(wanted) if name in front and front[name].notna().any()]


def landmarks(front: pd.DataFrame, swept: list[str], most: int) -> pd.DataFrame:
    """At most `most` points of a front: its ends, and by choice where the layout changes."""
    if len(front) <= most:
        return front
    layout = front[[name for name in swept if name != "batch_size"]]
    changes = np.flatnonzero((layout != layout.shift(-1)).any(axis=1))
    # Spread them along the front as a logarithmic plot shows it, not by the count of points.
    curve = np.log(front[front.attrs["objectives"]].abs().clip(1e-30, 1e30).to_numpy(float))
    length = np.r_[0, np.cumsum(np.abs(np.diff(curve, axis=0)).sum(axis=1))]
    marks = np.linspace(0, length[-1], most)
    nearest = np.abs(length - marks[:, None]).argmin(axis=1)
    for position, mark in enumerate(marks[1:-1], start=1):
        close = changes[np.abs(length[changes] - mark) < marks[1] / 2]
        nearest[position] = close[0] if len(close) else nearest[position]
    return front.iloc[np.unique(nearest)]
