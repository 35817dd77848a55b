"""What a result says, in brief. The command line and the report both show this."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sweep.evidence.notes import point_notes
from sweep.execution.gather import predict_rows
from sweep.grids.columns import Columns
from sweep.grids.grid import DEPLOYMENT
from sweep.inputs.parameters import HARDWARE, SCALES
from sweep.inputs.variables import STATUS
from sweep.results.labels import in_words
from sweep.results.pareto import front_table, points_table
from sweep.results.ranking import goal, ranked, sign
from sweep.results.recorded import grid_of, record_of
from sweep.results.run import compute
from sweep.results.selection import cases, dimensions, is_condition, values_at
from sweep.results.sources import DatasetSource

MAX_CASES = 6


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
        for at in cases(result, MAX_CASES):
            points = result.isel(at)
            chosen.append(Case(in_words(values_at(result, at)), points, goal(points) or overall))
    return chosen, math.prod(
        result.sizes[name] for name in dimensions(result) if is_condition(name)
    )


def choices(result: xr.Dataset) -> list[str]:
    """The dimensions that the user chooses along."""
    return [name for name in dimensions(result) if not is_condition(name)]


def is_searched(result: xr.Dataset) -> bool:
    """Whether the batch is "max"."""
    return "batch_size" in result.coords and result["batch_size"].dtype.kind in "UO"


def is_at_tpot_limit(result: xr.Dataset) -> bool:
    """Whether every batch grew toward one TPOT SLO, so that a front against TPOT is noise."""
    limit = result.coords.get("tpot_limit")
    one_limit = limit is not None and limit.size == 1 and math.isfinite(limit.item())
    return one_limit and is_searched(result)


def trade_off(result: xr.Dataset, target: str, by: list[str] | None = None) -> pd.DataFrame:
    """The front of `target` against TPOT, best `target` first."""
    objectives = {name: sign(name) for name in (target, "tpot") if name in result}
    front = front_table(DatasetSource(result), objectives, by or [])
    return ranked(front, target).drop_duplicates([*objectives, *(by or [])]).reset_index(drop=True)


def planned_rows(result: xr.Dataset) -> pd.DataFrame:
    """The deployments that a saved plan lists for one case, in its order; else no rows."""
    if "plan_rank" not in result:
        return pd.DataFrame()
    ranks = result["plan_rank"].transpose(*dimensions(result)).values.ravel()
    places = np.argsort(ranks)[: np.isfinite(ranks).sum()]
    return points_table(DatasetSource(result), places)


def best_of_each(result: xr.Dataset, target: str, most: int) -> pd.DataFrame:
    """The best configuration of each GPU and serving mode, best first.

    Past the first `most`, only the best of each serving mode is kept, for comparison.
    """
    if "plan_rank" in result and DEPLOYMENT in result.dims:
        return planned_rows(result).drop_duplicates("gpu").head(most).reset_index(drop=True)
    by: list[str] = [
        n for n in ("gpu", "serving", "prefill_gpu") if n in result.coords and result[n].ndim
    ]
    front = trade_off(result, target, by)
    if "prefill_gpu" in by:
        pooled = front["serving"] != "disaggregated"
        front = front[~(pooled & front.duplicated(["gpu", "serving"]))]
    best = front.drop_duplicates(by).reset_index(drop=True) if by else front.head(1)
    return best[(best.index < most) | ~best.duplicated("serving")].reset_index(drop=True)


def notes_at(point: xr.Dataset) -> list[str]:
    """One point's error bars, and what else its reader should know. A plan has stored its own."""
    stored = {
        str(name): variable.item()
        for name, variable in point.compute().items()
        if variable.size == 1
    }
    is_listed = stored.get("plan_rank", -1) >= 0
    return point_notes(grid_of(point).columns, stored if is_listed else None)


def slopes_at(point: xr.Dataset) -> pd.DataFrame:
    """One point's sensitivities by parameter and metric: stored, or worked out from its record."""
    names = {f"{metric}_sensitivity": metric for metric in ("ttft", "tpot", "throughput")}
    if not all(name in point for name in names):
        point = compute(replace(grid_of(point), outputs=None, sensitivities=HARDWARE))
    slopes = {metric: np.ravel(point[name]) for name, metric in names.items()}
    return pd.DataFrame(slopes, pd.Index(np.ravel(point["wrt"]), name="wrt"))


def gains(columns: Columns) -> np.ndarray:
    """By figure of HARDWARE and point, the share by which output per GPU rises with 10% more."""
    scaled = [columns.replace(**{name: columns[name] * 1.1}) for name in SCALES]
    name = "throughput_per_gpu"
    now, *more = (predict_rows(each, (name,))[name] for each in (columns, *scaled))
    return np.nan_to_num(np.array(more, float) / now - 1)


def gains_at(point: xr.Dataset) -> pd.Series:
    """`gains` at a result's one point, by hardware figure."""
    return pd.Series(gains(grid_of(point).columns).ravel(), HARDWARE)


def described(result: xr.Dataset) -> list[str]:
    """The parameters that tell its configurations apart."""
    listed = [
        n for n in record_of(result).get("listed", ()) if n in result.coords and result[n].ndim
    ]
    unsaid = [DEPLOYMENT, "max_load"]
    if "replicas" in listed:
        unsaid.append("replicas")
    if listed:  # A plan's worker counts show which deployments are disaggregated.
        unsaid.append("serving")
    return [name for name in (*listed, *choices(result)) if name not in unsaid]


def point_of(result: xr.Dataset, row: pd.Series) -> xr.Dataset:
    """The point that a row of one of its fronts stands for."""
    return result.isel(
        {name: result[name].values.tolist().index(row[name]) for name in dimensions(result)}
    )


def swept_hardware(result: xr.Dataset) -> list[str]:
    """The dimensions along which the GPU itself changes."""
    return [name for name in dimensions(result) if name in (*HARDWARE, *SCALES)]


def priced_hardware(result: xr.Dataset) -> list[str]:
    """Those of them along which the user has assigned a price."""
    return [
        name
        for name in swept_hardware(result)
        if "price" in result.coords and name in result["price"].dims
    ]


def points_of_interest(front: pd.DataFrame, result: xr.Dataset, target: str) -> list[str]:
    """The columns worth showing of some of a result's points."""
    if DEPLOYMENT in result.dims:
        wanted = ["gpu", "engine", "serving", "tp"]
    else:
        wanted = dimensions(result) or ["gpu"]
    if "limited_by" in front or "batch_size" not in dimensions(result):
        wanted.append("concurrency")
    wanted += ["ttft", "tpot"]
    if "fleet_gpus" in front or "replicas" in front:
        wanted += ["replicas", "prefill_replicas", "fleet_gpus", "fleet_request_throughput"]
    else:
        wanted += ["prefill_replicas_per_decode", "throughput_per_gpu", "cost_per_million_tokens"]
    wanted += ["utilization", target, "limited_by"]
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


def has_equal_percentiles(points: Any) -> bool:
    """Whether a result or a table has a percentile that was computed from equal lengths."""
    if "percentile" not in points:
        return False
    tails = pd.to_numeric(np.ravel(points["percentile"]), errors="coerce") > 0
    spread = points.get("input_cv", 0) + points.get("output_cv", 0)
    return bool(
        tails.any() and np.any(spread == 0) and not ("trace" in points and "input_cv" not in points)
    )
