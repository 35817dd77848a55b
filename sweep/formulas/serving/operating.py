"""Where a point operates: at a replica's full load, or at the load that the user gave."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import larger, pick, smaller
from sweep.formulas.codes import Bound
from sweep.formulas.records import POISSON, Features
from sweep.formulas.serving import fleet
from sweep.formulas.serving.demand import at_given_load, offered_rate, on_replicas
from sweep.formulas.serving.replica import Deployment
from sweep.formulas.serving.serve import timing
from sweep.formulas.serving.solver import Solution, batch_for_users, keeps_up, level_for_rate, solve
from sweep.formulas.serving.timing import Timing

NEARLY = 0.998
"""Within this share of an SLO that binds, a latency is taken to be on it."""


class Operating(NamedTuple):
    """A replica at the load that is reported, and at its full load: `batch_size`, or "max"."""

    solution: Solution
    times: Timing
    full: Timing
    limited_by: Array  # at full load
    keeps_up: Array


def operate(
    deployment: Deployment, features: Features, arrivals: int, halvings: Array
) -> Operating:
    """Solve for the full load, and then for the user's."""
    settings, capacity = deployment.settings, solve(deployment, features, arrivals, halvings)
    full = timing(deployment, features, arrivals, capacity.load)
    if arrivals == POISSON and features.search:
        full = _on_the_limit(deployment, capacity, full)
    elif deployment.prefill and features.search:  # Its whole batch may overshoot `max_load`.
        excess = jnp.where(capacity.limited_by == Bound.PREFILL_POOL, full.prefill_use, 1.0)
        full = full._replace(request_rate=full.request_rate / larger(excess, 1.0))
    at_full_load = Operating(capacity, full, full, capacity.limited_by, jnp.asarray(True))
    if not features.loaded:
        return at_full_load

    if arrivals == POISSON:
        load = level_for_rate(deployment, features, offered_rate(settings))
        times = timing(deployment, features, arrivals, load)
        settles = keeps_up(deployment, times, offered_rate(settings))
    else:
        decoders, _ = fleet.counts(deployment, full)
        load = jnp.where(at_given_load(settings), settings.users / decoders, 1.0)
        deployment = on_replicas(deployment, decoders)
        if features.thinking:
            load = batch_for_users(deployment, features, load)
        times, settles = timing(deployment, features, arrivals, load), jnp.asarray(True)
        times = times._replace(busy=smaller(times.in_flight, 1.0))
    solution = Solution(load, jnp.asarray(float(Bound.NONE)), jnp.asarray(False))
    loaded = at_full_load._replace(solution=solution, times=times, keeps_up=settles)
    return pick(at_given_load(settings), loaded, at_full_load)


def _on_the_limit(deployment: Deployment, solution: Solution, times: Timing) -> Timing:
    """A fractional batch sits on its binding SLO. The search stops a hair short, and a front
    would take that noise for a trade-off."""

    def met(code: Bound, value: Array, limit: Array) -> Array:
        binds = (solution.limited_by == code) & (value > NEARLY * limit) | (value > limit)
        # float32 may round a limit up.
        return jnp.where(solution.meets_slos & binds, limit * (1 - 1e-6), value)

    return times._replace(
        ttft=met(Bound.TTFT_LIMIT, times.ttft, deployment.settings.ttft_limit),
        tpot=met(Bound.TPOT_LIMIT, times.tpot, deployment.settings.tpot_limit),
    )
