"""Find the load of a replica: the batch that was asked for, or the most that the SLOs allow."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from sweep.formulas.arithmetic import is_set, pick, smaller
from sweep.formulas.codes import Bound
from sweep.formulas.fusion import together
from sweep.formulas.records import (
    CLOSED,
    CONTINUOUS,
    DISAGGREGATED,
    POISSON,
    STATIC,
    Features,
    Point,
)
from sweep.formulas.roots import bisect
from sweep.formulas.serving import closed, closed_disaggregated, poisson, poisson_disaggregated
from sweep.formulas.serving.replica import Deployment, prepare
from sweep.formulas.serving.timing import Timing

HIGHEST_LEVEL, LEVEL_STEPS = 10.0, 21
LIGHTEST_BATCH = 0.01
"""With Poisson arrivals, SLOs that only a replica idler than this meets count as missed."""
LEVELS_BELOW = 12.0
"""How far below the lightest load the search starts, where the batch may be smaller still."""
STEP_BACK = 2e-4
"""From the level found, so that its batch still meets the SLOs when it is given as a number."""

_SERVE = {
    (CLOSED, STATIC): closed.static,
    (CLOSED, CONTINUOUS): closed.continuous,
    (CLOSED, DISAGGREGATED): closed_disaggregated.disaggregated,
    (POISSON, CONTINUOUS): poisson.continuous,
    (POISSON, DISAGGREGATED): poisson_disaggregated.disaggregated,
}


class Solution(NamedTuple):
    """`load` is the batch in a closed loop, and the level of `poisson` under Poisson arrivals."""

    load: Array
    limited_by: Array
    meets_slos: Array  # known from the search, so that rounding cannot contradict it


def deploy(point: Point, features: Features) -> Deployment:
    """A point, with all that its searches would otherwise work out again and again."""
    deployment = prepare(point, features)
    if POISSON not in features.arrivals:
        return deployment
    if deployment.prefill:
        odds = poisson_disaggregated.matched_odds(deployment, features)
        deployment = deployment._replace(matched_odds=odds)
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
    """Bisect on whole batches. `halvings` is the bits of the largest cap, or 0 without SLOs."""
    replica, settings = deployment.replica, deployment.settings
    cap = smaller(replica.memory.cap, replica.batch_cap)
    by_memory = replica.memory.cap < replica.batch_cap
    cap, by_cap = together(
        (cap, jnp.where(by_memory, float(Bound.MEMORY), float(Bound.MAX_BATCH_SIZE)))
    )

    def meets_slos(batch: Array, reason: Array) -> tuple[Array, Array]:
        times = timing(deployment, features, CLOSED, smaller(batch, cap))
        missed = _first_exceeded(pressures(deployment, times, CLOSED))
        # The last batch to fail is always the one after the answer.
        return missed == 0, jnp.where(missed == 0, reason, missed)

    lowest, width = jnp.where(halvings > 0, 1.0, cap), lax.shift_left(1, halvings).astype(cap.dtype)
    batch, reason = bisect(meets_slos, lowest, width, halvings, by_cap.astype(cap.dtype))
    batch = smaller(batch, cap)
    fixed = is_set(settings.batch_size)
    return Solution(
        load=jnp.where(fixed, settings.batch_size, batch),
        limited_by=jnp.where(fixed, float(Bound.NONE), jnp.where(batch >= cap, by_cap, reason)),
        meets_slos=~fixed & (batch > 1),
    )


class _LevelSearch(NamedTuple):
    """What the bisection of `highest_level` has learnt."""

    rounds: Array
    batch: Array  # the mean batch to look for; unset while the SLOs are looked for
    reason: Array  # the bound that was exceeded last


def highest_level(deployment: Deployment, features: Features) -> Solution:
    """Bisect on the level of Poisson traffic, for a given mean batch or for the SLOs.

    The first round tries the lightest load. If even that misses an SLO, the other rounds look for
    a batch of one request, at which the point is then reported.
    """
    settings, lightest = deployment.settings, _lightest_level(deployment)
    fixed, disaggregated = is_set(settings.batch_size), settings.serving == DISAGGREGATED
    lowest = together(jnp.where(fixed | disaggregated, lightest - LEVELS_BELOW, lightest))
    lightest_decode = jnp.log(LIGHTEST_BATCH / deployment.replica.token_cap)
    lightest = jnp.where(disaggregated, lightest_decode, lightest)

    def passes(level: Array, search: _LevelSearch) -> tuple[Array, _LevelSearch]:
        rounds, batch, reason = search
        first = rounds == 0
        times = timing(deployment, features, POISSON, jnp.where(first, lightest, level))
        within = times.in_flight <= batch
        if features.search:
            missed = _first_exceeded(pressures(deployment, times, POISSON))
            within = jnp.where(is_set(batch), within, missed == 0)
            failed = ~is_set(batch) & ~within
            reason = jnp.where(failed, missed, reason)
            batch = jnp.where(failed & first, 1.0, batch)
        return within & ~first, _LevelSearch(rounds + 1, batch, reason)

    start = _LevelSearch(
        jnp.zeros_like(lowest), settings.batch_size, jnp.full_like(lowest, Bound.MAX_LOAD)
    )
    # The range is doubled, since the first round, which never passes, halves it too.
    level, search = bisect(passes, lowest, 2 * (HIGHEST_LEVEL - lowest), LEVEL_STEPS + 1, start)
    meets_slos = ~is_set(search.batch)
    return Solution(
        load=level - STEP_BACK * meets_slos,
        limited_by=jnp.where(fixed, float(Bound.NONE), search.reason),
        meets_slos=meets_slos,
    )


def _lightest_level(deployment: Deployment) -> Array:
    """The level at which about LIGHTEST_BATCH requests are in flight, in aggregated serving."""
    replica, request = deployment.replica, deployment.request
    # A request is in flight for about this many steps, and has this share of each one's tokens.
    steps = request.decode_steps + 2 + request.prompt / replica.max_batched_tokens
    share = closed.request_tokens(request) / (steps * replica.max_batched_tokens)
    return jnp.log(LIGHTEST_BATCH * share * replica.per_stage * replica.per_rank)


def solve(deployment: Deployment, features: Features, arrivals: int, halvings: Array) -> Solution:
    """The load at which the point is reported."""
    if arrivals == POISSON:
        return highest_level(deployment, features)
    if features.search:
        return largest_batch(deployment, features, halvings)
    return Solution(deployment.settings.batch_size, jnp.zeros(()), jnp.asarray(False))
