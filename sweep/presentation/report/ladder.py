"""Deployments at tighter SLOs than their batch was searched for.

A batch of "max" sits on its SLO, so the slightest tightening would rule it out, when a slightly
smaller one would do. So each is solved again at a ladder of round limits.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sweep.deploy.capacity import AT_REST
from sweep.execution.gather import predict_rows
from sweep.formulas.codes import Status
from sweep.grids.columns import Columns
from sweep.presentation.report.rows import predicted

METRICS = ("ttft", "tpot")
_DECADE = np.r_[100:200:2, 200:500:5, 500:1000:10]
LIMITS = np.concatenate([_DECADE / 10.0**power for power in range(7, -3, -1)])
"""In seconds, at most 2.5% apart. Every number of two digits is among them."""
STEP = 0.025
MAX_RUNGS = 120_000
BOTH_STRIDE = 8
"""A matched prefill pool is sized for the TTFT SLO, so it needs rungs at which both are tighter.
They take one in so many limits."""


class Ladder(NamedTuple):
    """The rungs that run and meet their SLOs."""

    rows: pd.DataFrame  # with the position of the `parent` of each
    step: float  # from one limit to the next, at most


def ladder(rows: pd.DataFrame, columns: Columns) -> Ladder:
    """That of some rows whose batch is "max", and whose points are `columns`."""
    alone = predict_rows(columns.replace(**AT_REST), METRICS)
    own = {m: rows[m].to_numpy(float) for m in METRICS}
    # A low percentile of varying lengths lies below the latency of a lone mean request.
    spans = {m: np.searchsorted(LIMITS, [alone[m] / 2, own[m]]).T for m in METRICS}
    count = sum(np.diff(span).clip(0).sum() for span in spans.values())
    stride = max(math.ceil(count / MAX_RUNGS), 1)
    is_matched = np.broadcast_to(
        (columns["serving"] == "disaggregated") & np.isnan(columns["prefill_workers"]), len(rows)
    )
    parts = [
        _rungs(place, LIMITS[slice(*ttft)], LIMITS[slice(*tpot)], stride, is_matched[place])
        for place, (ttft, tpot) in enumerate(zip(*spans.values(), strict=True))
    ]
    places, *tighter = np.concatenate(parts).T
    if not len(places := places.astype(int)):
        return Ladder(rows.iloc[:0], 0.0)
    points = columns.listing(places)
    limits = {
        f"{m}_limit": np.fmin(points[f"{m}_limit"], values)
        for m, values in zip(METRICS, tighter, strict=True)
    }
    found = predicted(points.replace(**limits)).assign(**limits, parent=places)
    parents = rows.drop(columns=found.columns, errors="ignore").iloc[places]
    rungs = parents.reset_index(drop=True).join(found)
    return Ladder(rungs[rungs["status"] == Status.OK], (1 + STEP) ** stride - 1)


def _rungs(place: int, ttfts: np.ndarray, tpots: np.ndarray, stride: int, both: bool) -> np.ndarray:
    """For one row: its place, and the two limits, of which one may stay as it is."""
    ttfts, tpots = ttfts[::-stride], tpots[::-stride]
    pairs: list[Any] = [(ttfts, np.inf), (np.inf, tpots)]
    if both:
        pairs.append(tuple(np.meshgrid(ttfts[::BOTH_STRIDE], tpots[::BOTH_STRIDE])))
    return np.concatenate(
        [np.stack(np.broadcast_arrays(place, *pair), -1).reshape(-1, 3) for pair in pairs]
    )
