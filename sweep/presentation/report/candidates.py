"""The points that a page needs in order to answer at any prices, and under any tighter SLOs."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from sweep.formulas.codes import Status
from sweep.grids.definitions import Definitions
from sweep.presentation.report import planned
from sweep.presentation.report.ladder import MAX_RUNGS, METRICS, STEP, Ladder, ladder
from sweep.presentation.report.rows import columns_of, predicted
from sweep.results import ranking, summary
from sweep.results.pareto import front_table, points_table
from sweep.results.ranking import WITHOUT_PRICE
from sweep.results.recorded import config_keys
from sweep.results.sources import DatasetSource

MAX_POINTS = 500_000
MIN_RUNGS = 12
"""Where a case has too many points for so many rungs each, only those of its fronts get any."""
FINEST, COARSEST = 0.01, 4.0


class Candidates(NamedTuple):
    """The rows of all cases. Besides a result's columns they have `case`, `score` and `is_rung`."""

    rows: pd.DataFrame
    step: float  # a tighter SLO may be answered as if it were tighter still, by this share


def goal_of(points: xr.Dataset) -> str:
    """That of one case. The reader may give a price to a GPU that has none."""
    goal = ranking.goal(points) or ""
    priced = (name for name, other in WITHOUT_PRICE.items() if goal == other and name in points)
    return next(priced, goal)


def candidates(cases: list[xr.Dataset], definitions: Definitions) -> Candidates:
    """Each case's fronts, and their rungs at tighter SLOs."""
    keys, step = config_keys(cases[0]), 0.0
    fronts, parents = [], []
    for number, points in enumerate(cases):
        front, coarseness = _stored(points, number, 4 * MAX_POINTS // len(cases))
        fronts.append(front)
        parents.append(_parents(points, front, MAX_RUNGS // len(cases)).assign(case=number))
        step = max(step, coarseness)
    rows = pd.concat(fronts, ignore_index=True).assign(is_rung=False)
    if rows.empty:
        return Candidates(rows, step)

    def completed(rows: pd.DataFrame) -> pd.DataFrame:
        """With the variables that `outputs` left out."""
        found = predicted(columns_of(rows, definitions, keys))
        return rows.join(found.drop(columns=rows.columns, errors="ignore"))

    def best_rungs(searched: pd.DataFrame) -> Ladder:
        rungs, spacing = ladder(searched, columns_of(searched, definitions, keys))
        by_case = (
            _best(rungs[rungs["case"] == number], points, fronts[number])
            for number, points in enumerate(cases)
        )
        return Ladder(pd.concat(by_case), spacing)

    rows = completed(rows)
    if len(searched := pd.concat(parents, ignore_index=True)):
        searched = completed(searched)
        rungs, spacing = best_rungs(searched)
        if spacing > 2 * STEP and len(rungs):  # Those that won anywhere get a finer ladder.
            rungs, spacing = best_rungs(searched.iloc[rungs["parent"].unique()])
        rows, step = pd.concat([rows, rungs.assign(is_rung=True)]), max(step, spacing)
    rows, coarseness = thinned(rows.reset_index(drop=True), MAX_POINTS)
    return Candidates(rows, max(step, coarseness))


def _basis(points: xr.Dataset) -> str:
    """Prices scale all of one GPU's points alike, so its front is the same at any price."""
    goal = goal_of(points)
    return WITHOUT_PRICE[goal] if WITHOUT_PRICE.get(goal) in points else goal


def _priced_apart(points: xr.Dataset) -> list[str]:
    """The coordinates along which the reader's prices may move apart."""
    by = ["gpu", *summary.priced_hardware(points)]
    return [*by, "prefill_gpu", "tp", "pp"] if "prefill_gpu" in points.coords else by


def _scored(rows: pd.DataFrame, points: xr.Dataset) -> pd.DataFrame:
    """With `replicas` as a parameter alone, a `score`, and the `group` in which that ranks them
    at any prices."""
    if "replicas" in points.data_vars:
        rows = rows.drop(columns="replicas", errors="ignore")
    apart = [*_priced_apart(points), *(planned.KIND if "plan_rank" in points else ())]
    group = pd.util.hash_pandas_object(rows[list(dict.fromkeys(apart))], index=False)
    return rows.assign(group=group, score=ranking.score(rows, _basis(points)))


def _stored(points: xr.Dataset, case: int, most: int) -> tuple[pd.DataFrame, float]:
    """A case's own rows, as `thinned` gives them. Without its latencies, any might win."""
    if all(metric in points for metric in METRICS):
        return thinned(_stored_front(points).assign(case=case), most)
    if summary.status_counts(points).get("ok", 0) <= most:
        return _scored(_working(points), points).assign(case=case), 0.0
    return _stored_front(points).assign(case=case), COARSEST


def _stored_front(points: xr.Dataset) -> pd.DataFrame:
    if "plan_rank" in points:
        rows = _scored(_working(points), points)
        is_listed = rows["plan_rank"].notna()
        return pd.concat([rows[is_listed], _best(rows[~is_listed], points, rows)])
    names, by = [_basis(points), *METRICS, "throughput_per_gpu"], _priced_apart(points)
    if "prefill_gpu" in by:
        names.append("replicas" if "replicas" in points.data_vars else "throughput")
    objectives = {name: ranking.sign(name) for name in names if name in points}
    front = front_table(DatasetSource(points), objectives, by)
    return _scored(ranking.ranked(front, names[0]).drop_duplicates([*by, *objectives]), points)


def _working(points: xr.Dataset) -> pd.DataFrame:
    source = DatasetSource(points)
    status = points["status"].transpose(*source.sizes).values
    return points_table(source, np.flatnonzero(status == Status.OK))


def _parents(points: xr.Dataset, front: pd.DataFrame, rungs: int) -> pd.DataFrame:
    """The rows to solve again. One that is off the front may well be on it at a tighter SLO."""
    has_load = any(
        name in points.coords and points[name].any() for name in ("request_rate", "users")
    )
    is_fixed = "replicas" in points.coords and has_load and "plan_rank" not in points
    is_traced = (points["arrivals"] == "trace").any()
    if not summary.is_searched(points) or is_fixed or is_traced or goal_of(points) in METRICS:
        return front.iloc[:0]
    is_few = summary.status_counts(points).get("ok", 0) * MIN_RUNGS <= rungs
    rows = _scored(_working(points), points) if is_few else front
    return planned.unsized(planned.on_offer(rows, front)) if "plan_rank" in points else rows


def _best(rows: pd.DataFrame, points: xr.Dataset, stored: pd.DataFrame) -> pd.DataFrame:
    """Of some rows of one case, the front of score and latencies at each set of prices."""
    if rows.empty:
        return rows
    rows, names = _scored(rows, points), ["score", *METRICS]
    if "plan_rank" in points:
        rows = planned.on_offer(rows, stored)
    rows = ranking.ranked(rows, _basis(points)).drop_duplicates(["group", *names])
    if rows.empty:
        return rows
    table = xr.Dataset({name: ("row", rows[name].to_numpy()) for name in (*names, "status")})
    table = table.assign_coords(row=np.arange(len(rows)), group=("row", rows["group"].to_numpy()))
    front = front_table(DatasetSource(table), dict.fromkeys(names, 1), ["group"])
    return rows.iloc[front["row"].to_numpy()]


def thinned(rows: pd.DataFrame, most: int) -> tuple[pd.DataFrame, float]:
    """Of rows whose latencies are within some share of each other, the best; and that share, which
    is the least that leaves `most`. A plan's own rows all stay."""
    kept, share = rows, 0.0
    while len(kept) > most and share < COARSEST:
        share = max(2 * share, FINEST)
        best_first = rows.sort_values("score", kind="stable")
        latencies = np.log(best_first.filter(METRICS)) // math.log1p(share)
        is_repeat = best_first[["case", "group"]].join(latencies).duplicated()
        kept = best_first[~is_repeat | (best_first.get("plan_rank", -1) >= 0)]
    return kept, share
