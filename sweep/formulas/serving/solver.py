"""Find the load of a replica: the batch that was asked for, or the most that the limits allow."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from sweep.formulas.arithmetic import is_set, pick, smaller
from sweep.formulas.codes import Bound
from sweep.formulas.fusion import repeat, together
from sweep.formulas.records import (
    CLOSED,
    CONTINUOUS,
    DISAGGREGATED,
    POISSON,
    STATIC,
    Features,
    Point,
)
from sweep.formulas.serving import closed, poisson, split
from sweep.formulas.serving.replica import Deployment, prepare
from sweep.formulas.serving.timing import Timing

HIGHEST_LEVEL, LEVEL_STEPS = 10.0, 21
LIGHTEST_BATCH = 0.01
"""With Poisson arrivals, limits that only a replica idler than this keeps count as missed."""

_SERVE = {
    (CLOSED, STATIC): closed.static,
    (CLOSED, CONTINUOUS): closed.continuous,
    (CLOSED, DISAGGREGATED): split.disaggregated,
    (POISSON, CONTINUOUS): poisson.continuous,
    (POISSON, DISAGGREGATED): poisson.disaggregated,
}


class Solution(NamedTuple):
    """`load` is the batch in a closed loop, and the level of `poisson` under Poisson arrivals."""

    load: Array
    limited_by: Array
    keeps_limits: Array  # known from the search, so that rounding cannot contradict it


def deploy(point: Point, features: Features) -> Deployment:
    """A point, with all that its searches would otherwise work out again and again."""
    deployment = prepare(point, features)
    if POISSON not in features.arrivals:
        return deployment
    if deployment.prefill:
        deployment = deployment._replace(matched_odds=poisson.matched_odds(deployment, features))
    if features.search:
        replica = deployment.replica
        fullest = timing(
            deployment, features, CLOSED, smaller(replica.memory.cap, replica.batch_cap)
        )
        deployment = deployment._replace(saturation=together(fullest.request_rate))
    return deployment


def timing(deployment: Deployment, features: Features, arrivals: int, load: Array) -> Timing:
    """Serve at `load`, in the way that the point's `serving` names."""
    modes = [mode for mode in features.servings if (arrivals, mode) in _SERVE]
    chosen = _SERVE[arrivals, modes[0]](deployment, load, features)
    for mode in modes[1:]:
        result = _SERVE[arrivals, mode](deployment, load, features)
        chosen = pick(deployment.settings.serving == mode, result, chosen)
    return chosen


def pressures(deployment: Deployment, at: Timing, arrivals: int) -> dict[Bound, Array]:
    """The use of each bound on "max" that a search must watch, as a share of what it allows."""
    replica, settings = deployment.replica, deployment.settings
    shares = {Bound.TTFT_LIMIT: at.ttft_use, Bound.TPOT_LIMIT: at.tpot_use}
    if deployment.prefill:
        shares[Bound.TRANSFER_LINK] = jnp.asarray(at.link_use)
        shares[Bound.PREFILL_POOL] = jnp.asarray(at.prefill_use)
    if arrivals == POISSON:
        assert deployment.saturation is not None
        shares[Bound.MEMORY] = at.in_flight / replica.memory.cap
        shares[Bound.MAX_BATCH_SIZE] = at.in_flight / replica.batch_cap
        shares[Bound.MAX_LOAD] = at.request_rate / (settings.max_load * deployment.saturation)
    return shares


def _first_exceeded(shares: dict[Bound, Array]) -> Array:
    """The first bound whose share is not within one, or else 0."""
    found = jnp.zeros(())
    for code, share in reversed(shares.items()):
        # A saturated link or pool explains the latency that it causes.
        beaten = (found >= Bound.TRANSFER_LINK) if Bound.TRANSFER_LINK in shares else False
        found = jnp.where((share <= 1) | beaten, found, float(code))
    return found


def largest_batch(deployment: Deployment, features: Features, halvings: Array) -> Solution:
    """Bisect on whole batches. `halvings` is the bits of the largest cap, or 0 without limits."""
    replica, settings = deployment.replica, deployment.settings
    cap = smaller(replica.memory.cap, replica.batch_cap)
    by_memory = replica.memory.cap < replica.batch_cap
    cap, by_cap = together(
        (cap, jnp.where(by_memory, Bound.MEMORY * 1.0, Bound.MAX_BATCH_SIZE * 1.0))
    )

    def halve(done: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        low, reason = state
        stride = together(lax.shift_left(1, halvings - 1 - done).astype(cap.dtype))
        batch = smaller(low + stride, cap)
        # The last batch to fail is always the one after the answer.
        missed = _first_exceeded(
            pressures(deployment, timing(deployment, features, CLOSED, batch), CLOSED)
        )
        return pick(missed == 0, (batch, reason), (low, missed.astype(reason.dtype)))

    batch, reason = repeat(
        halvings, halve, (jnp.where(halvings > 0, 1.0, cap), by_cap.astype(cap.dtype))
    )
    fixed = is_set(settings.batch_size)
    return Solution(
        load=jnp.where(fixed, settings.batch_size, batch),
        limited_by=jnp.where(fixed, Bound.NONE * 1.0, jnp.where(batch >= cap, by_cap, reason)),
        keeps_limits=~fixed & (batch > 1),
    )


def highest_level(deployment: Deployment, features: Features) -> Solution:
    """Bisect on the level of Poisson traffic, for a mean batch or for the limits.

    The first round tries the lightest load. If that misses a limit, the rest look for one request.
    """
    replica, request, batch = deployment.replica, deployment.request, deployment.settings.batch_size
    fixed = is_set(batch)
    # A request is in flight for about this many steps, and takes this share of a step's budget.
    steps = request.decode_steps + 2 + request.prompt / replica.budget
    share = closed.request_tokens(request) / (steps * replica.budget)
    lightest = jnp.log(LIGHTEST_BATCH * share * replica.per_stage * replica.per_rank)
    lowest = together(lightest - 12 * (fixed | (deployment.settings.serving == DISAGGREGATED)))
    lightest = jnp.where(
        deployment.settings.serving == DISAGGREGATED,
        jnp.log(LIGHTEST_BATCH / replica.token_cap),
        lightest,
    )

    def halve(done: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, target, reason = state
        stride = together(1 / lax.shift_left(1, done).astype(low.dtype)) * (HIGHEST_LEVEL - lowest)
        level = jnp.where(done == 0, lightest, low + stride)
        at = timing(deployment, features, POISSON, level)
        within = at.in_flight <= target
        if features.search:
            missed = _first_exceeded(pressures(deployment, at, POISSON)).astype(reason.dtype)
            searching = ~is_set(target)
            within = jnp.where(searching, missed == 0, within)
            reason = jnp.where(searching & ~within, missed, reason)
            target = jnp.where(searching & ~within & (done == 0), 1.0, target)
        return jnp.where(within & (done > 0), level, low), target, reason

    start = (lowest, batch + 0 * lowest, Bound.MAX_LOAD + 0 * lowest)
    level, target, reason = repeat(LEVEL_STEPS + 1, halve, start)
    found = ~is_set(target)
    # Step back a little, so that the batch still keeps the limits when it is given as a number.
    return Solution(level - 2e-4 * found, jnp.where(fixed, Bound.NONE * 1.0, reason), found)


def solve(deployment: Deployment, features: Features, arrivals: int, halvings: Array) -> Solution:
    """The load at which the point is reported."""
    if arrivals == POISSON:
        return highest_level(deployment, features)
    if features.search:
        return largest_batch(deployment, features, halvings)
    return Solution(deployment.settings.batch_size, jnp.zeros(()), jnp.asarray(False))
