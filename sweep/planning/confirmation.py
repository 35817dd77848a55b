"""Simulate the finalists of a plan, and give more room to those that miss an SLO."""

import math

import numpy as np
import pandas as pd

from sweep.execution.gather import predict_rows
from sweep.formulas.codes import Status
from sweep.grids.columns import Columns
from sweep.inputs.parameters import PARAMETERS
from sweep.planning.candidates import WORKERS
from sweep.planning.space import Space
from sweep.results.selection import label
from sweep.simulation.settling import settled
from sweep.simulation.simulate import Simulation

MAX_FINALISTS, TRACED_GPUS = 4, 4
GROWTH = (1.05, 1.15, 1.3, 1.5, 1.75, 2, 2.5, 3.2, 4, 6, 10)
FINEST = 1.05
"""The least fleet that meets the SLOs is found to within this factor."""
REQUESTS, MAX_REQUESTS, MAX_TRACED = 20_000, 100_000, 200_000
MAX_REPLICAS = 16
"""Of an aggregated fleet under Poisson arrivals, this many replicas stand for the rest."""


def confirmed(space: Space, ranked: pd.DataFrame, traced: bool) -> pd.DataFrame:
    """One case's deployments, best first, led by one that the simulation has confirmed.

    Each finalist is the best of another GPU or serving mode, and gains a `verdict` in words.
    Deployments that would beat the leader by the analytical model alone are dropped, since their
    like needed more room. That model knows nothing of a trace's bursts, so there only finalists are
    kept, of several GPUs.
    """
    finalists: list[pd.DataFrame] = []
    scores: dict[str, float] = {}  # the best that each GPU was confirmed at
    wanted, untried = TRACED_GPUS if traced else 1, ranked
    while len(untried) and len(finalists) < MAX_FINALISTS * wanted:
        first = untried.iloc[:1]
        gpu, hope = first["gpu"].item(), first["score"].item()
        if sum(score <= hope for score in scores.values()) >= wanted:
            break
        if hope < scores.get(gpu, math.inf):
            finalists.append(found := _with_room(space, first, traced))
            if found["status"].item() == Status.OK:
                scores[gpu] = min(found["score"].item(), scores.get(gpu, math.inf))
        untried = untried[(untried["gpu"] != gpu) | (untried["serving"] != first["serving"].item())]
    tried = pd.concat(finalists)
    if not scores:
        return tried
    best = min(scores.values())
    others = ranked.iloc[1:] if best == ranked["score"].iloc[0] else untried
    others = others[(others["score"] >= best) & (not traced)]
    passed = tried[tried["status"] == Status.OK]
    return pd.concat([passed, others]).sort_values("score", kind="stable")


def _with_room(space: Space, row: pd.DataFrame, traced: bool) -> pd.DataFrame:
    """The deployment, with the least further room in which the simulation meets its SLOs."""
    misses: dict[float, str] = {}

    def grown_by(growth: float) -> tuple[pd.DataFrame, str]:
        grown = space.evaluated(_relieved(space, row, growth)) if growth > 1 else row
        if grown["status"].item() not in (Status.OK, Status.OVER_BUDGET):
            return grown, first_miss
        if (score := grown["score"].item()) not in misses:
            misses[score] = _missed(space.columns(grown), grown.iloc[0], traced)
        return grown, misses[score]

    simulation, first_miss = _name(space.columns(row), traced), grown_by(1)[1]
    if not first_miss:
        return row.assign(verdict=None if row["status"].item() else f"Confirmed by {simulation}.")
    low = 1.0
    for high in GROWTH:
        grown, missed = grown_by(high)
        if not missed:
            break
        low = high
    else:
        words = f"In {simulation}, {missed} even with {GROWTH[-1]} times the room. Loosen that SLO."
        return grown.assign(status=Status.TTFT_LIMIT_MISSED, verdict=words)
    while high / low > FINEST:
        middle = math.sqrt(low * high)
        between, missed = grown_by(middle)
        low, high, grown = (middle, high, grown) if missed else (low, middle, between)

    relief = 1 - grown["throughput"].item() / row["throughput"].item()
    change = f"each replica carries {relief:.0%} less, which the simulation confirms."
    before, after = (point.iloc[0].get("fleet_gpus", math.nan) for point in (row, grown))
    if grown["status"].item() == Status.OVER_BUDGET:
        change = f"it takes more GPUs than the GPU budget. Raise gpu_budget to {after:,.0f}."
    elif before < after:
        change = (
            f"the fleet grew from {before:,.0f} to {after:,.0f} GPUs, "
            "which the simulation confirms."
        )
    return grown.assign(verdict=f"In {simulation}, {first_miss}, so {change}")


def _name(columns: Columns, traced: bool) -> str:
    if not traced:
        return "the simulation"
    if Simulation(columns.scalar(), True, MAX_TRACED).omitted:
        return f"the simulation of the trace's busiest {MAX_TRACED:,} requests"
    return "the simulation of the trace's own bursts"


def _relieved(space: Space, row: pd.DataFrame, growth: float) -> pd.DataFrame:
    """The deployment with less load on each replica, as parameters that give that again."""
    columns, point = space.columns(row), row.iloc[0]
    rate = columns["request_rate"].item()
    if rate > 0 and point["serving"] == "disaggregated" and not space.options.any_given(WORKERS):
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
    """What the simulation found beyond an SLO, if anything."""
    point = columns.row()
    unit = point["decode_workers"] if row["serving"] == "disaggregated" else 1
    decoders = row["replicas"] if row.get("replicas", math.nan) > 0 else unit
    rate = (
        point["request_rate"] if point["request_rate"] > 0 else decoders * row["request_throughput"]
    )
    copies = round(decoders / unit)
    simulated = copies if traced else min(copies, MAX_REPLICAS)
    requests = int(np.clip(10 * row["concurrency"] * simulated * unit, REQUESTS, MAX_REQUESTS))
    one = columns.replace(request_rate=rate * simulated / copies, replicas=simulated).scalar()
    simulation = Simulation(one, traced, MAX_TRACED if traced else requests, busiest=True)
    table = settled(simulation.run())
    percentile = point["percentile"]
    for metric in ("ttft", "tpot"):
        seen = table[metric].quantile(percentile / 100) if percentile > 0 else table[metric].mean()
        if seen > point[f"{metric}_limit"]:
            statistic = f"p{percentile:g}" if percentile > 0 else "mean"
            return f"the {statistic} {metric.upper()} was {label(metric, float(seen))}"
    return ""
