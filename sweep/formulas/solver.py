"""Find the load of a replica: the batch that was asked for, or the most that the limits allow."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from sweep.formulas import poisson, serving
from sweep.formulas.arithmetic import pick, smaller
from sweep.formulas.fusion import together
from sweep.formulas.records import CLOSED, CONTINUOUS, DISAGGREGATED, POISSON, STATIC, Features
from sweep.formulas.replica import Service
from sweep.formulas.serving import Timing

NONE, MEMORY, MAX_BATCH_SIZE, TTFT_LIMIT, TPOT_LIMIT, MAX_LOAD = range(6)

LOWEST_LEVEL, LEVEL_RANGE, LEVEL_STEPS = -22.0, 32.0, 24
LIGHTEST_BATCH = 0.01
"""With Poisson arrivals, limits that only a replica idler than this keeps count as missed."""


class Solution(NamedTuple):
    """`load` is the batch in a closed loop, and the level of `poisson` under Poisson arrivals."""

    load: Array
    limited_by: Array
    keeps_limits: Array  # known from the search, so that rounding cannot contradict it


def timing(service: Service, features: Features, arrivals: int, load: Array) -> Timing:
    """Serve at `load`, in the way that the point's `serving` names."""
    results = {}
    for mode in features.servings:
        if arrivals == CLOSED:
            serve = {
                STATIC: serving.static,
                CONTINUOUS: serving.continuous,
                DISAGGREGATED: serving.disaggregated,
            }[mode]
            results[mode] = serve(service, load)
        elif mode != STATIC:
            queue = poisson.continuous if mode == CONTINUOUS else poisson.disaggregated
            results[mode] = queue(service, load, features.tails)
    chosen = results.popitem()[1]
    for mode, result in results.items():
        chosen = pick(service.settings.serving == mode, result, chosen)
    return chosen


def saturation(service: Service, features: Features) -> Array:
    """The request rate of a closed loop at the largest batch."""
    cap = smaller(service.replica.memory_cap, service.replica.batch_cap)
    return together(timing(service, features, CLOSED, cap).request_rate)


def pressures(service: Service, at: Timing, saturated: Array | None) -> dict[int, Array]:
    """The use of each bound on "max", as a share of what it allows."""
    replica, settings = service.replica, service.settings
    shares = {
        MEMORY: at.in_flight / replica.memory_cap,
        MAX_BATCH_SIZE: at.in_flight / replica.batch_cap,
        TTFT_LIMIT: at.ttft / smaller(settings.ttft_limit, 1e9),
        TPOT_LIMIT: at.tpot / smaller(settings.tpot_limit, 1e9),
    }
    if saturated is not None:
        shares[MAX_LOAD] = at.request_rate / (settings.max_load * saturated)
    return shares


def largest_batch(service: Service, features: Features, halvings: Array) -> Solution:
    """Bisect on whole batches. `halvings` is the bits of the largest cap, or 0 without limits."""
    replica, settings = service.replica, service.settings
    cap = smaller(replica.memory_cap, replica.batch_cap)
    by_cap = jnp.where(replica.memory_cap < replica.batch_cap, MEMORY, MAX_BATCH_SIZE)
    cap, by_cap = together((cap, by_cap.astype(cap.dtype)))

    def halve(done: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        low, reason = state
        stride = together(lax.shift_left(1, halvings - 1 - done).astype(cap.dtype))
        batch = smaller(low + stride, cap)
        at = timing(service, features, CLOSED, batch)
        early, quick = at.ttft <= settings.ttft_limit, at.tpot <= settings.tpot_limit
        # The last batch to fail is always the one after the answer.
        missed = jnp.where(early, float(TPOT_LIMIT), float(TTFT_LIMIT))
        return together(pick(early & quick, (batch, reason), (low, missed)))

    start = jnp.where(halvings > 0, 1.0, cap)
    batch, reason = lax.fori_loop(0, halvings, halve, (start, by_cap))
    fixed = settings.batch_size > 0
    return Solution(
        load=jnp.where(fixed, settings.batch_size, batch),
        limited_by=jnp.where(fixed, NONE, jnp.where(batch >= cap, by_cap, reason)),
        keeps_limits=~fixed & (batch > 1),
    )


def highest_level(service: Service, features: Features) -> Solution:
    """Bisect on the level of Poisson traffic, for a mean batch or for the limits."""
    batch = service.settings.batch_size
    fixed = batch > 0
    saturated = saturation(service, features) if features.search else None

    def search(target: Array) -> tuple[Array, Array, Array]:
        """The highest level within `target` requests, or within the limits if that is negative."""

        def halve(done: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            low, in_flight, reason = state
            level = low + together(LEVEL_RANGE / lax.shift_left(2, done).astype(low.dtype))
            at = together(timing(service, features, POISSON, level))
            worst, why = at.in_flight / target, jnp.zeros_like(low)
            shares = pressures(service, at, saturated) if features.search else {}
            for code, share in shares.items():
                worse = (target < 0) & ~(share <= worst)
                worst, why = jnp.where(worse, share, worst), jnp.where(worse, float(code), why)
            return together(pick(worst <= 1, (level, at.in_flight, reason), (low, in_flight, why)))

        zero = jnp.zeros_like(target)
        return lax.fori_loop(0, LEVEL_STEPS, halve, (zero + LOWEST_LEVEL, zero, zero + MAX_LOAD))

    if not features.search:
        return Solution(search(batch)[0], jnp.asarray(NONE), jnp.asarray(False))
    levels, in_flight, reasons = lax.map(search, jnp.stack([batch, jnp.ones_like(batch)]))
    found = ~fixed & (in_flight[0] >= LIGHTEST_BATCH)
    # Step back a little, so that the batch still keeps the limits when it is given as a number.
    level = jnp.where(fixed, levels[0], jnp.where(found, levels[0] - 2e-4, levels[1]))
    return Solution(level, jnp.where(fixed, NONE, reasons[0]), found)


def solve(service: Service, features: Features, arrivals: int, halvings: Array) -> Solution:
    """The load at which the point is reported."""
    if arrivals == POISSON:
        return highest_level(service, features)
    if features.search:
        return largest_batch(service, features, halvings)
    return Solution(service.settings.batch_size, jnp.asarray(0.0), jnp.asarray(False))
