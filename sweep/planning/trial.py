"""One simulation of a deployment at its load, judged against its SLOs."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from sweep.grids.columns import Columns
from sweep.grids.support import as_started
from sweep.planning.fleets import copies
from sweep.planning.space import Space
from sweep.results.labels import label, statistic
from sweep.simulation.settling import settled
from sweep.simulation.simulate import Simulation

MAX_REQUESTS, MAX_TRACED = 100_000, 200_000
REQUESTS = {"closed": 2000, "poisson": 20_000}
ROUNDS = {"closed": 20, "poisson": 40}
"""A run has at least so many requests, and so many times those in flight. Users who think
come at random, and count as Poisson arrivals."""
FOLLOWED_COPIES = 4
MIN_ROUNDS = 5
"""A shorter run could not settle, and is not made."""
CLOSED_SLACK = 1.05
"""A closed loop without given users is grown to its very SLO, so chance would fail half of them."""


class Trial(NamedTuple):
    """What a simulation found. One that could not be made finds nothing, and confirms nothing."""

    missed: str = ""
    confirmed: bool = False
    ttft: float = math.nan  # the statistics that the SLOs apply to
    tpot: float = math.nan


def trial(space: Space, row: pd.DataFrame) -> Trial:
    """Simulate one row."""
    if (simulation := _simulation(space, row)) is None:
        return Trial()
    requests, point = simulation.run(), space.columns(row).row()
    table, percentile = settled(requests), point["percentile"]
    seen = {
        m: float(table[m].quantile(percentile / 100) if percentile > 0 else table[m].mean())
        for m in ("ttft", "tpot")
    }
    slack = CLOSED_SLACK if simulation.closed and not point["users"] > 0 else 1
    for metric, seconds in seen.items():
        if seconds > slack * point[f"{metric}_limit"]:
            return Trial(
                f"the {statistic(percentile)} {metric.upper()} was {label(metric, seconds)}"
            )
    has_settled = requests.attrs["settled"]
    if not has_settled and not simulation.closed:
        return Trial("the TTFT did not settle")
    return Trial(confirmed=has_settled, ttft=seen["ttft"], tpot=seen["tpot"])


def simulation_name(space: Space, row: pd.DataFrame) -> str:
    """In words, the simulation that a row gets."""
    if not space.case_of(row).is_traced:
        return "the simulation"
    if Simulation(space.columns(row).scalar(), traced=True, requests=MAX_TRACED).omitted:
        return f"the simulation of the trace's busiest {MAX_TRACED:,} requests"
    return "the simulation of the trace's own bursts"


def _simulation(space: Space, row: pd.DataFrame) -> Simulation | None:
    """A trace goes to the whole fleet. Otherwise a part of it, in replicas or in copies of both
    pools, stands for the rest, and so runs for longer."""
    columns, predicted, count = space.columns(row), row.iloc[0], int(copies(row)[0])
    point = columns.row()
    if point["serving"] == "static":
        return None
    decoders = point["decode_workers"] if point["serving"] == "disaggregated" else 1
    rate = point["request_rate"]
    rate = rate if rate > 0 else count * decoders * predicted["request_throughput"]
    if space.case_of(row).is_traced:
        fleet = columns.replace(request_rate=rate, replicas=count)
        return Simulation(fleet.scalar(), traced=True, requests=MAX_TRACED, busiest=True)

    simulated = _copies_simulated(columns, count)
    in_flight = math.ceil(predicted["concurrency"] * decoders * simulated)
    if point["users"] > 0:
        in_flight = math.ceil(point["users"] / count * simulated)
    elif point["arrivals"] == "closed" and point["think_time"] > 0:  # Little's law
        in_flight = round(rate / count * simulated * (predicted["latency"] + point["think_time"]))
    if MIN_ROUNDS * in_flight > MAX_REQUESTS:
        return None
    kind = "poisson" if point["think_time"] > 0 else point["arrivals"]
    requests = int(np.clip(ROUNDS[kind] * in_flight, REQUESTS[kind], MAX_REQUESTS))
    part = columns.replace(replicas=simulated)
    if point["arrivals"] == "closed":
        part = part.replace(users=in_flight, request_rate=np.nan)
        return Simulation(part.scalar(), traced=False, requests=requests)
    part = part.replace(request_rate=rate / count * simulated)
    one_of = 1 if columns.models_cache.any() else count
    return Simulation(part.scalar(), traced=False, requests=requests, one_of=one_of)


def _copies_simulated(columns: Columns, count: int) -> int:
    """A few show how a router that follows the cache deals sessions out. Other hits depend on the
    whole fleet."""
    if not columns.models_cache.any():
        return 1
    point, traces = columns.row(), columns.definitions.traces
    trace, has_users = traces.get(point["trace"]), columns.uses("users")
    in_order = trace and trace.in_order and not trace.by_sessions(has_users)
    is_followed = as_started(columns).columns.follows_cache.any()
    return min(count, FOLLOWED_COPIES) if is_followed and not in_order else count
