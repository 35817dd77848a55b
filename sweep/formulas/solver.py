"""Find the load of a replica: the batch that was asked for, or the most that the limits allow."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from sweep.formulas import poisson, serving
from sweep.formulas.arithmetic import larger, pick, smaller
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


def pressures(service: Service, features: Features, arrivals: int, at: Timing) -> dict[int, Array]:
    """Each bound's use, as a share of what it allows. NONE stands for a fixed `batch_size`."""
    replica, settings = service.replica, service.settings
    shares = {
        NONE: at.in_flight / settings.batch_size,
        MEMORY: at.in_flight / replica.memory_cap,
        MAX_BATCH_SIZE: at.in_flight / replica.batch_cap,
        TTFT_LIMIT: at.ttft / smaller(settings.ttft_limit, 1e9),
        TPOT_LIMIT: at.tpot / smaller(settings.tpot_limit, 1e9),
    }
    if arrivals == POISSON and features.search:
        cap = smaller(replica.memory_cap, replica.batch_cap)
        saturation = together(timing(service, features, CLOSED, cap).request_rate)
        shares[MAX_LOAD] = at.request_rate / (settings.max_load * saturation)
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
    """Bisect on the level of Poisson traffic."""
    settings = service.settings
    fixed = settings.batch_size > 0

    def shares(level: Array) -> dict[int, Array]:
        return pressures(service, features, POISSON, timing(service, features, POISSON, level))

    def search(fixed: Array, batch: Array) -> tuple[Array, Array]:
        def probe(level: Array) -> tuple[Array, Array]:
            used = shares(level)
            wanted = used.pop(NONE) * settings.batch_size / batch
            if not features.search:
                return wanted <= 1, jnp.zeros_like(level)
            worst = reduce(larger, used.values())
            reason = reduce(lambda r, code: jnp.where(used[code] == worst, code, r), used, 0.0 * worst)
            return jnp.where(fixed, wanted, worst) <= 1, reason

        return _bisect(probe)

    level, reason = search(fixed, settings.batch_size)
    if not features.search:
        return Solution(level, reason, jnp.asarray(False))
    # Step back a little, so that the batch still keeps the limits when it is given as a number.
    level = jnp.where(fixed, level, level - 2e-4)
    found = timing(service, features, POISSON, level).in_flight >= LIGHTEST_BATCH
    one, _ = search(jnp.asarray(True), jnp.asarray(1.0))
    level = jnp.where(fixed | found, level, one)
    return Solution(level, jnp.where(fixed, NONE, reason), ~fixed & found)


def _bisect(probe: Callable[[Array], tuple[Array, Array]]) -> tuple[Array, Array]:
    """The highest level that passes, and the reason why the next did not."""

    def halve(done: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        low, reason = state
        level = low + together(LEVEL_RANGE / lax.shift_left(2, done).astype(low.dtype))
        passes, why = probe(level)
        return together(pick(passes, (level, reason), (low, why)))

    start = (jnp.asarray(LOWEST_LEVEL, float), jnp.asarray(MAX_LOAD, float))
    return lax.fori_loop(0, LEVEL_STEPS, halve, start)  # type: ignore[no-any-return]


def solve(service: Service, features: Features, arrivals: int, halvings: Array) -> Solution:
    """The load at which the point is reported."""
    if arrivals == POISSON:
        return highest_level(service, features)
    if features.search:
        return largest_batch(service, features, halvings)
    return Solution(service.settings.batch_size, jnp.asarray(0.0), jnp.asarray(False))
