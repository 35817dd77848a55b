"""A fixed number of users who circulate through a prefill pool and a decode pool.

With 2 prefill workers, 4 decode workers and a batch of 64, the deployment serves 256 users,
including those still in prefill. Without worker counts, all 64 are at a decode replica, and the
prefill pool is matched: as large as their rate needs. `users` always counts all of them. Rates
are those of one decode replica.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import NO_LIMIT, TINY, is_set, larger, pick, smaller
from sweep.formulas.records import Features
from sweep.formulas.roots import fixed_point
from sweep.formulas.serving.closed import closed_loop_wait, unevenness
from sweep.formulas.serving.disaggregation import (
    IDLEST_ODDS,
    decode_pool_steps,
    handoff,
    prefill_hold,
    prefill_replica,
    prefill_room,
    prefill_step,
    workers,
)
from sweep.formulas.serving.replica import Deployment
from sweep.formulas.serving.thinking import randomness
from sweep.formulas.serving.timing import Step, Timing, deal, step, use
from sweep.formulas.step.roofline import Load

ALMOST = 0.999
"""Keeps float32 rounding from carrying a figure over a bound that it sits on."""


class PrefillPool(NamedTuple):
    """The seconds that one prompt takes of a prefill replica."""

    full_step: Step
    alone: Array  # in an idle one
    computing: Array  # of a busy one's GPUs
    held: Array  # of a busy one, whose links may be slower than its GPUs
    wait_per_odds: Array  # its queue: wait = wait_per_odds x load / (1 - load)
    randomness: Array  # of the arrivals
    users: Array  # in flight, at this pool and at all the decoders behind it


class Cycle(NamedTuple):
    """A user's round when a decode step takes a given time and nothing queues."""

    ttft: Array
    decoding: Array  # from the first token to the last
    holding: Array  # room in the decode pool


def disaggregated(deployment: Deployment, batch: Array, features: Features) -> Timing:
    """Users wait for the prefill pool, and then for room in the decode pool.

    The decode batch sets the step time, that sets the rate, and Little's law gives the batch back:
    solve decoding = rate(step(decoding)) x holding(step(decoding)).
    """
    settings, replica = deployment.settings, deployment.replica
    counts = workers(settings)
    pool = _prefill_pool(deployment, batch, settings.think_time * features.thinking)

    def decode_step(decoding: Array) -> Step:
        size, ranks = deal(replica, decoding)
        return step(replica, deployment, Load(size, None, ranks))

    def decoding_at(decoding: Array) -> Array:
        cycle = _cycle(deployment, pool, decode_step(decoding).time.total)
        return _rate(deployment, pool, cycle, batch) * cycle.holding

    decoding = smaller(fixed_point(decoding_at, start=batch), batch)
    decode = decode_step(decoding)
    seconds = _with_preemptions(deployment, pool, decode, batch)
    cycle = _cycle(deployment, pool, seconds)
    rate = _rate(deployment, pool, cycle, batch)
    tpot = seconds * deployment.request.steps_per_token

    # With worker counts, whatever a round has besides decoding is TTFT.
    counted = larger(batch / rate - cycle.decoding, cycle.ttft), counts.prefill / counts.decode
    ttft, prefill_replicas = pick(
        counts.given, counted, _matched_pool(deployment, pool, cycle, batch, rate)
    )

    # A saturated link holds the rate down, so its use is judged by the rate that users would reach.
    link_rate = handoff(deployment).max_rate
    demand = batch / (cycle.holding + jnp.where(counts.given, cycle.ttft, 0.0))
    prefill_load = rate * pool.held / prefill_replicas
    return Timing(
        ttft=ttft,
        tpot=tpot,
        request_rate=rate,
        in_flight=batch,
        prefill=pool.full_step,
        decode=decode,
        prefilling=rate * pool.computing / prefill_replicas,
        ttft_use=use(ttft, settings.ttft_limit),
        tpot_use=use(tpot, settings.tpot_limit),
        prefill_replicas=prefill_replicas,
        link_use=jnp.where(rate < ALMOST * link_rate, rate, demand) / link_rate,
        prefill_use=jnp.where(counts.given, prefill_load / settings.max_load, 0.0),
    )


def _prefill_pool(deployment: Deployment, batch: Array, think_time: Array) -> PrefillPool:
    prefill, request = prefill_replica(deployment), deployment.request
    chunk, room = smaller(request.prompt, prefill.max_batched_tokens), prefill_room(deployment)
    alone = prefill_step(deployment, chunk, jnp.ones(())).time.total * request.prompt / chunk
    full_step = prefill_step(deployment, room, prefill.ranks)
    computing = full_step.time.total * prefill.per_stage * request.prompt / room
    # Where users think, a batch counts the request that arrives, which only one decoder gets.
    counts, at_random = workers(deployment.settings), randomness(think_time, alone)
    users = batch * counts.decode - (counts.decode - 1) * at_random
    # A user never queues behind themselves, and more workers even the queue out.
    collisions = (1 - 1 / users) / jnp.sqrt(counts.prefill)
    return PrefillPool(
        full_step=full_step,
        alone=alone,
        computing=computing * prefill.per_rank,
        held=prefill_hold(deployment, computing) * prefill.per_rank,
        wait_per_odds=prefill.pool.engine.prefill_queue * unevenness(request) * alone * collisions,
        randomness=at_random,
        users=users,
    )


def _with_preemptions(
    deployment: Deployment, pool: PrefillPool, decode: Step, batch: Array
) -> Array:
    """The mean step of the decode pool, which prefills again the requests that it preempts."""
    replica, seconds = deployment.replica, decode.time.total
    cycle = _cycle(deployment, pool, seconds)
    wanting = _demand(deployment, pool, cycle, batch) * cycle.holding
    assert decode.load.decoding is not None
    starts = decode.load.decoding / decode_pool_steps(deployment)
    each = replica.memory.filling.repeated
    repeated = starts * replica.preemptions(wanting) * each  # tokens in the mean step
    chunk = larger(smaller(each, replica.max_batched_tokens), repeated)
    mixed = step(replica, deployment, decode.load._replace(prompt_tokens=chunk))
    return seconds + repeated / chunk * (mixed.time.total - seconds)


def _cycle(deployment: Deployment, pool: PrefillPool, seconds: Array) -> Cycle:
    passing = handoff(deployment)
    return Cycle(
        ttft=pool.alone + passing.seconds + passing.steps * seconds,
        decoding=deployment.request.decode_steps * seconds,
        holding=decode_pool_steps(deployment) * seconds,
    )


def _rate(deployment: Deployment, pool: PrefillPool, cycle: Cycle, batch: Array) -> Array:
    """The users' demand, as far as the decode pool has room for it."""
    wanting = _demand(deployment, pool, cycle, batch) * cycle.holding
    return deployment.replica.running(wanting) / cycle.holding


def _demand(deployment: Deployment, pool: PrefillPool, cycle: Cycle, batch: Array) -> Array:
    """rate = batch / (round + wait), as far as the link allows.

    The prefill pool's load is all prefills / (round + wait). Put into its queue's equation, that
    gives wait x (wait - overload) = wait_per_odds x all prefills.
    """
    counts = workers(deployment.settings)
    unqueued = cycle.ttft + cycle.decoding
    all_prefills = pool.users * pool.held / counts.prefill
    # Users return in the order in which they left, so at a light load they seldom collide.
    colliding = larger(smaller(all_prefills / unqueued, 1.0), pool.randomness)
    contention = pool.wait_per_odds * all_prefills * colliding
    wait = closed_loop_wait(all_prefills - unqueued, contention)

    counted = batch / (unqueued + wait)
    matched = batch / (cycle.holding + _away(deployment, pool, cycle))
    return smaller(jnp.where(counts.given, counted, matched), handoff(deployment).max_rate)


def _matched_wait(deployment: Deployment, pool: PrefillPool, cycle: Cycle) -> Array:
    """The wait for a matched prefill pool.

    Its capacity equals the users' demand where wait^2 = wait_per_odds x round. A TTFT SLO may
    ask for a shorter wait.
    """
    balanced = jnp.sqrt(pool.wait_per_odds * (cycle.ttft + cycle.holding) + TINY**2)
    allowed = ALMOST * smaller(deployment.settings.ttft_limit, NO_LIMIT) - cycle.ttft
    return larger(smaller(balanced, allowed), IDLEST_ODDS * pool.wait_per_odds)


def _away(deployment: Deployment, pool: PrefillPool, cycle: Cycle) -> Array:
    """The seconds before the decode pool that count toward the batch, with a matched pool."""
    at_prefill = cycle.ttft + _matched_wait(deployment, pool, cycle)
    return jnp.where(is_set(deployment.settings.users), at_prefill, 0.0)


def _matched_pool(
    deployment: Deployment, pool: PrefillPool, cycle: Cycle, batch: Array, rate: Array
) -> tuple[Array, Array]:
    """The TTFT with a matched prefill pool, and that pool's replicas for each decode replica.

    replicas = rate x held / load, where 1 / load = 1 + 1 / odds.
    """
    wait, rounding = _matched_wait(deployment, pool, cycle), 1 + 1e-6
    unqueued = (cycle.holding + _away(deployment, pool, cycle)) * rounding
    at_decode = larger(batch / rate - unqueued, 0.0)  # for the link, or for room in the cache
    replicas = rate * pool.held * (1 + pool.wait_per_odds / larger(wait, TINY))
    return cycle.ttft + wait + at_decode, replicas
