"""A fixed number of users who circulate through a prefill pool and a decode pool."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from sweep.formulas.arithmetic import TINY, clipped, given, is_set, larger, pick, smaller
from sweep.formulas.fusion import repeat
from sweep.formulas.records import Features
from sweep.formulas.serving.closed import unevenness
from sweep.formulas.serving.replica import Deployment
from sweep.formulas.serving.timing import Step, Timing, deal, step, use
from sweep.formulas.step import Load

IDLEST_ODDS = 0.01
"""A TTFT limit that only a prefill pool idler than this would keep counts as missed."""

Secant = tuple[Array, Array, Array, Array]
SECANT_STEPS = 6


class Handoff(NamedTuple):
    """From the end of a prefill to the first token. Every GPU sends its own shard of the cache."""

    seconds: Array  # all told, with the front end's
    overhead: Array
    steps: Array  # of the decode pool
    sending: Array  # seconds of a prefill rank's links, per request
    most_rate: Array  # that a decode replica can receive


def handoff(deployment: Deployment) -> Handoff:
    """One request's, when nothing queues."""
    prefill, decode = deployment.prefill, deployment.replica
    assert prefill is not None
    engine, scale = decode.pool.engine, decode.pool.scales.overhead_scale
    sending = prefill.memory.prompt / deployment.transfer_bandwidth
    receiving = larger(decode.memory.prompt / deployment.transfer_bandwidth, TINY)
    overhead = engine.handoff_overhead * scale
    seconds = (
        prefill.request_overhead + overhead + engine.transfer_exposed * larger(sending, receiving)
    )
    return Handoff(seconds, overhead, engine.handoff_steps, sending, decode.ranks / receiving)


def prefill_room(deployment: Deployment) -> Array:
    """The tokens of a busy prefill rank's step."""
    prefill = deployment.prefill
    assert prefill is not None
    gathered = larger(deployment.request.prompt, prefill.pool.engine.prefill_pack)
    return smaller(gathered, prefill.budget)


def prefill_step(deployment: Deployment, chunk: Array, ranks: Array) -> Step:
    """A step of the prefill pool."""
    assert deployment.prefill is not None
    timed = step(deployment.prefill, deployment, Load(None, chunk, ranks))
    return timed._replace(load=Load(jnp.zeros(()), chunk, ranks))


def disaggregated(deployment: Deployment, batch: Array, features: Features) -> Timing:
    """Users wait for the prefill pool, and then for room in the decode pool.

    With worker counts, `batch` users belong to each decode replica. Without, that many are at the
    decode replica, and the prefill pool is as large as their rate needs.
    """
    replica, prefill, request = deployment.replica, deployment.prefill, deployment.request
    assert prefill is not None
    settings, engine, passing = deployment.settings, prefill.pool.engine, handoff(deployment)
    counted = is_set(settings.prefill_workers)
    workers, decoders = given(settings.prefill_workers, 1.0), given(settings.decode_workers, 1.0)
    users, steps = batch * decoders, larger(1.0, request.later_tokens) * request.steps_per_token

    chunk = smaller(request.prompt, prefill.budget)
    alone = prefill_step(deployment, chunk, jnp.ones(())).time.total * request.prompt / chunk
    full = prefill_step(deployment, prefill_room(deployment), prefill.ranks)
    computing = full.time.total * prefill.per_stage * request.prompt / prefill_room(deployment)
    busy = larger(computing / engine.prefill_speed, passing.sending) * prefill.per_rank
    per_odds = engine.prefill_queue * unevenness(request) * alone * (1 - 1 / users)
    per_odds /= jnp.sqrt(workers)
    slots = smaller(replica.memory.cap, replica.token_cap)

    def decode_at(decoding: Array) -> Step:
        size, ranks = deal(replica, decoding)
        return step(replica, deployment, Load(size, None, ranks))

    def unqueued(step_seconds: Array) -> Array:
        return alone + passing.seconds + passing.steps * step_seconds

    def rate_at(step_seconds: Array) -> Array:
        """The wait w = per_odds * load / (1 - load) and the rate settle each other: a quadratic."""
        most = smaller(passing.most_rate, slots / (steps * step_seconds))
        cycle = unqueued(step_seconds) + request.decode_steps * step_seconds
        round_of_all = users * busy / workers
        excess = round_of_all - cycle
        # Users return in the order in which they left, so at a light load they seldom collide.
        collisions = 4 * per_odds * round_of_all * smaller(round_of_all / cycle, 1.0)
        wait = (excess + jnp.sqrt(excess * excess + collisions + TINY)) / 2
        circulating = smaller(batch / (cycle + wait), most)
        matched = smaller(batch / (steps * step_seconds), passing.most_rate)
        return jnp.where(counted, circulating, matched)

    def settle(_: Array, state: Secant) -> Secant:
        """A secant step toward the batch that Little's law gives back, in logarithms."""
        guess, last_guess, last_found, slope = state
        seconds = decode_at(jnp.exp(guess)).time.total
        found = jnp.log(rate_at(seconds) * steps * seconds)
        moved = jnp.abs(guess - last_guess) > 1e-3
        secant = (found - last_found) / jnp.where(moved, guess - last_guess, 1.0)
        slope = lax.stop_gradient(jnp.where(moved, clipped(secant, 0.0, 0.9), slope))
        return guess + (found - guess) / (1 - slope), guess, found, slope

    start = jnp.log(batch) + 0 * rate_at(jnp.ones(()))
    settled = repeat(SECANT_STEPS, settle, (start, start, start, 0 * start))[0]
    decode = decode_at(smaller(jnp.exp(settled), batch))
    seconds = decode.time.total
    rate, tpot = rate_at(seconds), seconds * request.steps_per_token

    # A matched pool has the wait at which its capacity equals the demand, or what the limit allows.
    first = unqueued(seconds)
    balanced = jnp.sqrt(per_odds * (first + steps * seconds) + TINY**2)
    allowed = 0.999 * smaller(settings.ttft_limit, 1e9) - first
    wait = larger(smaller(balanced, allowed), IDLEST_ODDS * per_odds)
    for_link = larger(batch / rate - steps * seconds * (1 + 1e-6), 0.0)
    ttft, ratio = pick(
        counted,
        (larger(batch / rate - request.decode_steps * seconds, first), workers / decoders),
        (first + wait + for_link, rate * busy * (1 + per_odds / larger(wait, TINY))),
    )
    demand = batch / (steps * seconds + jnp.where(counted, first, 0.0))
    return Timing(
        ttft, tpot, rate, batch, full, decode,
        prefilling=rate * computing * prefill.per_rank / ratio,
        ttft_use=use(ttft, settings.ttft_limit),
        tpot_use=use(tpot, settings.tpot_limit),
        prefill_replicas=ratio,
        link_use=jnp.where(rate < 0.999 * passing.most_rate, rate, demand) / passing.most_rate,
        prefill_use=jnp.where(counted, rate * busy / ratio / settings.max_load, 0.0),
    )  # fmt: skip
