"""Find the load of a replica: the batch that was asked for, or the most that the SLOs allow."""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from sweep.formulas.arithmetic import is_set, larger, pick, smaller
from sweep.formulas.codes import Bound
from sweep.formulas.fusion import together
from sweep.formulas.records import CLOSED, DISAGGREGATED, POISSON, Features
from sweep.formulas.roots import bisect, crossing
from sweep.formulas.serving import closed
from sweep.formulas.serving.replica import Deployment
from sweep.formulas.serving.serve import timing
from sweep.formulas.serving.timing import Timing

HIGHEST_LEVEL, LEVEL_HALVINGS = 10.0, 16
LIGHTEST_BATCH = 0.01
"""With Poisson arrivals, SLOs that only a replica idler than this meets count as missed."""
RARE = 1e-3
"""A replica whose cache has filled serves less, and may never catch up. It is given more than it
would then serve only while fewer than this share of its requests find it full."""
LEVELS_BELOW = 12.0
"""How far below the lightest load the search starts, where the batch may be smaller still."""
STEP_BACK = 1.1
"""From the level found, in widths of the last bracket, so that its batch still meets the SLOs when
it is given as a number. It costs up to 0.06% of the rate."""
FINE_HALVINGS = 10
"""Of one request, where users think: a fraction of a batch then stands for many of them."""
REACHED = 0.999
"""The share of a given rate that the search must find."""
USERS_HALVINGS, MIN_OTHERS = 18, 1e-5


class Solution(NamedTuple):
    """`load` is the batch in a closed loop, and the level of `poisson` under Poisson arrivals."""

    load: Array
    limited_by: Array
    meets_slos: Array  # known from the search, so that rounding cannot contradict it


def pressures(deployment: Deployment, at: Timing, arrivals: int) -> dict[Bound, Array]:
    """The use of each bound on "max" that a search must watch, as a share of what it allows."""
    replica, settings = deployment.replica, deployment.settings
    shares = {Bound.TTFT_LIMIT: at.ttft_use, Bound.TPOT_LIMIT: at.tpot_use}
    if deployment.prefill:
        shares[Bound.TRANSFER_LINK] = jnp.asarray(at.link_use)
        shares[Bound.PREFILL_POOL] = jnp.asarray(at.prefill_use)
    if deployment.contexts:
        shares[Bound.PREFIX_CACHE] = larger(at.cache_use, at.past_peak * (arrivals == POISSON))
    if arrivals == POISSON:
        assert deployment.places is not None
        shares[Bound.MAX_LOAD] = at.request_rate / (
            settings.max_load * deployment.places.saturation
        )
        # The more that preemption costs, the longer it takes to catch up, so its cost counts twice.
        slow = deployment.places.rate / deployment.places.full_rate
        stuck = smaller(at.full_use * slow / settings.max_load, at.waiting_share / RARE)
        shares[Bound.MEMORY] = larger(at.in_flight / replica.memory.cap, stuck)
        shares[Bound.MAX_BATCH_SIZE] = at.in_flight / replica.batch_cap
    return shares


def _first_exceeded(shares: dict[Bound, Array]) -> Array:
    """The first bound whose share is not within one, or else 0."""
    found = jnp.zeros(())
    for code, share in reversed(shares.items()):
        # A saturated link, pool or cache explains the latency that it causes.
        explains = Bound.TRANSFER_LINK in shares or Bound.PREFIX_CACHE in shares
        beaten = (found >= Bound.TRANSFER_LINK) if explains else False
        found = jnp.where((share <= 1) | beaten, found, float(code))
    return found


class _BatchSearch(NamedTuple):
    """What the bisection of `largest_batch` knows of the last batch to fail."""

    reason: Array
    within_slos: Array | None  # it only saturates a link or a prefill pool


def largest_batch(deployment: Deployment, features: Features, halvings: Array) -> Solution:
    """Bisect on whole batches. `halvings` is the bits of the largest cap, or 0 without SLOs.

    Where a link or a prefill pool binds, the answer is the first batch to reach its rate. The last
    one short of it would fall shorter or less short by the luck of rounding.
    """
    replica, settings = deployment.replica, deployment.settings
    cap, by_memory = replica.largest_batch, replica.memory.steady_cap < replica.batch_cap
    cap, by_cap = together(
        (cap, jnp.where(by_memory, float(Bound.MEMORY), float(Bound.MAX_BATCH_SIZE)))
    )

    def whole(batch: Array) -> Array:
        return jnp.where(settings.think_time > 0, batch, jnp.floor(batch))

    def passes(batch: Array, last: _BatchSearch) -> tuple[Array, _BatchSearch]:
        times = timing(deployment, features, CLOSED, smaller(whole(batch), cap))
        missed = _first_exceeded(pressures(deployment, times, CLOSED))
        within = larger(times.ttft_use, times.tpot_use) <= 1 if deployment.prefill else None
        # The last batch to fail is always the one after the answer.
        return missed == 0, pick(missed == 0, last, _BatchSearch(missed, within))

    lowest, width = jnp.where(halvings > 0, 1.0, cap), lax.shift_left(1, halvings).astype(cap.dtype)
    start = _BatchSearch(by_cap.astype(cap.dtype), cap < 0 if deployment.prefill else None)
    batch, last = bisect(passes, lowest, width, halvings + FINE_HALVINGS * features.thinking, start)
    batch = whole(batch)
    reason = jnp.where(batch >= cap, by_cap, last.reason)
    if last.within_slos is not None:
        batch += last.within_slos & (reason != Bound.PREFIX_CACHE) & (settings.think_time == 0)
    batch = smaller(batch, cap)
    fixed = is_set(settings.batch_size)
    return Solution(
        load=jnp.where(fixed, settings.batch_size, batch),
        limited_by=jnp.where(fixed, float(Bound.NONE), reason),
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
    # A small prefill pool may be saturated while the decode pool is almost idle.
    fewest = jnp.where(is_set(settings.decode_workers), LIGHTEST_BATCH**2, LIGHTEST_BATCH)
    lightest_decode = jnp.log(fewest / deployment.replica.token_cap)
    lightest = jnp.where(disaggregated, lightest_decode, lightest)

    def excess(level: Array, search: _LevelSearch) -> tuple[Array, _LevelSearch]:
        rounds, batch, reason = search
        first = rounds == 0
        times = timing(deployment, features, POISSON, jnp.where(first, lightest, level))
        used = times.in_flight / batch
        if features.search:
            shares = pressures(deployment, times, POISSON)
            missed = _first_exceeded(shares)
            highest = reduce(jnp.maximum, shares.values())
            used, failed = jnp.where(is_set(batch), used, highest), ~is_set(batch) & (missed != 0)
            reason = jnp.where(failed, missed, reason)
            batch = jnp.where(failed & first, 1.0, batch)
        return jnp.where(first, jnp.inf, used - 1), _LevelSearch(rounds + 1, batch, reason)

    start = _LevelSearch(
        jnp.zeros_like(lowest), settings.batch_size, jnp.full_like(lowest, Bound.MAX_LOAD)
    )
    # The range is doubled, since the first round, which never passes, halves it too.
    width = HIGHEST_LEVEL - lowest
    level, search = crossing(excess, lowest, 2 * width, LEVEL_HALVINGS + 1, start)
    meets_slos = ~is_set(search.batch)
    return Solution(
        load=level - jnp.where(meets_slos, STEP_BACK * width / 2**LEVEL_HALVINGS, 0.0),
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


def level_for_rate(deployment: Deployment, features: Features, rate: Array) -> Array:
    """The level of Poisson traffic at which a replica serves `rate`, or else the highest."""

    def excess(level: Array, _: None) -> tuple[Array, None]:
        times = timing(deployment, features, POISSON, level)
        return jnp.where(times.past_peak <= 1, times.request_rate / rate - 1, jnp.inf), None

    lowest = together(_lightest_level(deployment) - 2 * LEVELS_BELOW)
    return crossing(excess, lowest, HIGHEST_LEVEL - lowest, LEVEL_HALVINGS + 1, None)[0]


def batch_for_users(deployment: Deployment, features: Features, users: Array) -> Array:
    """The batch that so many users of a replica make, if they think. Where the prefix cache allows
    two, it is the worse."""

    def passes(log_others: Array, _: None) -> tuple[Array, None]:
        return timing(deployment, features, CLOSED, 1 + jnp.exp(log_others)).users <= users, None

    fewest = jnp.asarray(MIN_OTHERS)
    if cliff := deployment.cliff:
        fewest = jnp.where(users > cliff.load, larger(cliff.batch - 1, fewest), fewest)
    low, high = together((jnp.log(fewest), jnp.log(larger(users - 1, fewest))))
    batch = 1 + jnp.exp(bisect(passes, low, high - low, USERS_HALVINGS, None)[0])
    return jnp.where((deployment.settings.think_time > 0) & (users > 1), batch, users)


def keeps_up(deployment: Deployment, at: Timing, rate: Array) -> Array:
    """Whether no queue grows without end, if `at` is the nearest that a replica comes to `rate`."""
    assert deployment.places is not None
    reached = (at.request_rate > REACHED * rate) & (rate < deployment.places.rate)
    pools = larger(at.link_use, at.prefill_use) * deployment.settings.max_load
    return reached & (pools < 1) & (smaller(at.full_use, at.waiting_share / RARE) < 1)
