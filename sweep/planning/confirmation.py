"""Replay the finalists of a plan, and give more room to those that miss a limit."""

import math

import numpy as np
import pandas as pd

from sweep.analysis.selection import label
from sweep.execution.run import predict_rows
from sweep.formulas.codes import Status
from sweep.inputs.columns import Columns
from sweep.inputs.parameters import PARAMETERS
from sweep.planning.candidates import WORKERS
from sweep.planning.replay.simulation import Replay, settled
from sweep.planning.search import Search

MOST_FINALISTS = 4
GROWTH = (1.05, 1.15, 1.3, 1.5, 1.75, 2, 2.5, 3.2, 4, 6, 10)
REQUESTS, MOST_REQUESTS = 20_000, 100_000
MOST_REPLICAS = 16
"""Of a fleet of single pools under Poisson arrivals, this many stand for the rest."""


def confirmed(search: Search, ranked: pd.DataFrame, traced: bool) -> pd.DataFrame:
    """One case's deployments, best first, led by one that the replay has confirmed.

    Each finalist is the best of another GPU or serving mode. Deployments that would beat the leader
    by the closed form alone are dropped, since their like needed more room.
    """
    finalists: list[pd.DataFrame] = []
    untried = ranked
    while len(untried) and len(finalists) < MOST_FINALISTS:
        if any(
            f["status"].item() == Status.OK and f["score"].item() <= untried["score"].iloc[0]
            for f in finalists
        ):
            break
        first = untried.iloc[:1]
        finalists.append(_with_room(search, first, traced))
        alike = (untried[["gpu", "serving"]] == first[["gpu", "serving"]].iloc[0]).all(axis=1)
        untried = untried[~alike]
    tried = pd.concat(finalists)
    passed = tried[tried["status"] == Status.OK]
    if passed.empty:
        return tried
    others = ranked.iloc[1:] if passed["score"].min() == ranked["score"].iloc[0] else untried
    others = others[others["score"] >= passed["score"].min()]
    return pd.concat([passed, others]).sort_values("score", kind="stable")


def _with_room(search: Search, row: pd.DataFrame, traced: bool) -> pd.DataFrame:
    missed = first_miss = _missed(search.columns(row), row.iloc[0], traced)
    grown = row
    for growth in GROWTH:
        if not missed:
            break
        last, grown = grown, search.evaluated(_relieved(search, row, growth))
        if grown["status"].item() != Status.OK:
            break
        if grown["score"].item() != last["score"].item():
            missed = _missed(search.columns(grown), grown.iloc[0], traced)
    replay = "the replay of the trace's own bursts" if traced else "the replay"
    if not first_miss:
        return grown.assign(replay=f"Confirmed by {replay}.")
    if missed:
        status = grown["status"].item() or Status.TTFT_LIMIT_MISSED
        return grown.assign(
            status=status,
            replay=f"In {replay}, {first_miss}, and no larger fleet that was allowed kept it.",
        )
    change = (
        f"each replica carries {1 - grown['throughput'].item() / row['throughput'].item():.0%} less"
    )
    if "fleet_gpus" in row:
        before, after = row["fleet_gpus"].item(), grown["fleet_gpus"].item()
        if before < after:
            change = f"the fleet grew from {before:,.0f} to {after:,.0f} GPUs"
    return grown.assign(
        replay=f"In {replay}, {first_miss}, so {change}, which the replay confirms."
    )


def _relieved(search: Search, row: pd.DataFrame, growth: float) -> pd.DataFrame:
    """The deployment with less load on each replica, as parameters that give that again."""
    columns, point = search.columns(row), row.iloc[0]
    rate = columns["request_rate"].item()
    if (
        rate > 0
        and point["serving"] == "disaggregated"
        and not set(WORKERS) & search.options.given.keys()
    ):
        counts = point["prefill_replicas"], point["replicas"]
        return row.assign(
            **{name: math.ceil(n * growth) for name, n in zip(WORKERS, counts, strict=True)}
        )
    least = PARAMETERS["max_load"].low
    idle = columns.replace(max_load=least, ttft_limit=np.inf, tpot_limit=np.inf)
    saturation = predict_rows(idle)["request_throughput"].item() / least
    each = point["request_throughput"] / growth
    if rate > 0:
        each = min(
            1.002 * rate / math.ceil(point["replicas"] * growth), point["request_throughput"]
        )
    return row.assign(max_load=max(round(each / saturation, 6), least))


def _missed(columns: Columns, row: pd.Series, traced: bool) -> str:
    """What the replay found beyond a limit, if anything."""
    point = columns.row()
    unit = point["decode_workers"] if row["serving"] == "disaggregated" else 1
    decoders = row["replicas"] if row.get("replicas", math.nan) > 0 else unit
    rate = (
        point["request_rate"] if point["request_rate"] > 0 else decoders * row["request_throughput"]
    )
    copies = round(decoders / unit)
    replayed = copies if traced else min(copies, MOST_REPLICAS)
    requests = int(np.clip(10 * row["concurrency"] * replayed * unit, REQUESTS, MOST_REQUESTS))
    one = columns.replace(request_rate=rate * replayed / copies).scalar()
    table = settled(Replay(one, traced, requests, replayed).run())
    percentile = point["percentile"]
    for metric in ("ttft", "tpot"):
        seen = table[metric].quantile(percentile / 100) if percentile > 0 else table[metric].mean()
        if seen > point[f"{metric}_limit"]:
            statistic = f"p{percentile:g}" if percentile > 0 else "mean"
            return f"the {statistic} {metric.upper()} was {label(metric, float(seen))}"
    return ""
