"""Latency under Poisson arrivals, as a mean or a percentile.

The load is given as `level`, the log-odds of the share of the token budget in use, because
everything follows from that in closed form: the rate, the waits and the mean number in flight.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import TINY, larger, smaller
from sweep.formulas.replica import Service
from sweep.formulas.serving import Mix, Timing, mix, prefill_side, request_tokens
from sweep.formulas.step import Load, step_time

MEAN = -99.0
"""The value of `Settings.percentile` that asks for the mean."""


class Spread(NamedTuple):
    """A quantity that is never negative, taken to have a gamma distribution."""

    mean: Array
    variance: Array

    def plus(self, other: "Spread") -> "Spread":
        """The sum of two independent quantities."""
        return Spread(self.mean + other.mean, self.variance + other.variance)

    def statistic(self, deviate: Array) -> Array:
        """The mean, or a quantile by the Wilson-Hilferty cube."""
        mean = larger(self.mean, 1e-9)
        # Past its peak the cube would fall as the variance grows.
        deviation = jnp.sqrt(larger(self.variance, 1e-18)) / (3 * mean)
        deviation = smaller(deviation, larger(deviate / 2, 1.0))
        root = larger(1 - deviation * deviation + deviate * deviation, 0.0)
        return jnp.where(deviate == MEAN, self.mean, self.mean * root * root * root)


def queue_wait(service_time: Array, odds: Array) -> Spread:
    """The wait in an M/D/1 queue whose load / (1 - load) is `odds`."""
    mean = service_time * odds / 2
    return Spread(mean, mean * mean + service_time * service_time * odds / 3)


def slot_wait(service: Service, running: Array, life: Array) -> Spread:
    """The wait for room in the KV cache: an M/D/c queue, by Sakasegawa's approximation."""
    slots = service.replica.sequences
    load = smaller(running / slots, 0.999)
    chance = jnp.exp(larger((jnp.sqrt(2 * (slots + 1)) - 1) * jnp.log(load), -25.0))
    if_full = life / (2 * slots * (1 - load))
    return Spread(chance * if_full, chance * (2 - chance) * if_full * if_full)


def _mix(service: Service, others: Array) -> Mix:
    request = service.request
    room = service.replica.budget - others * request.decode_steps * request.verified
    return mix(service, others, larger(others, 1 + others / 2), room)


def _slowdown(service: Service, decode_step: Array) -> Array:
    """How much company slows a decode step; a slow step in turn draws more company."""
    alone = step_time(service.replica.costs, service.request, Load(jnp.asarray(1.0), None))
    return decode_step / alone.total


def continuous(service: Service, level: Array, tails: bool) -> Timing:
    """Prompts queue for the token budget, and stall the requests that are decoding."""
    replica, request, settings = service.replica, service.request, service.settings
    most = replica.budget / request_tokens(request)
    others = most * jax.nn.sigmoid(level)
    steps = _mix(service, others)
    decode, mean_step = steps.decode_step.total, steps.mean_step
    rate = others / mean_step

    # A prompt adds `stall` to the steps that carry it, and takes up `share` of a step's room.
    chunk = steps.prefill_load.prompt_tokens
    stall = larger(steps.prefill_step.total - decode, TINY) * request.prompt / chunk
    share = request.prompt / steps.room
    spare = replica.budget * jax.nn.sigmoid(-level) / steps.room
    held = stall + decode * share
    stall_odds = others * stall / decode
    stalled = stall_odds / (1 + stall_odds)
    queue = queue_wait(held, others * held / (decode * spare))

    # Short prompts that arrive during one step share the next, and all wait for all of it.
    shared = 1 / (1 + share * share)
    cycle = decode * (0.5 + shared * stall_odds)
    behind = stalled / (1 + stalled) * (queue.mean + cycle)
    most_behind = stall * larger(1 / share - 1, 0.5 / larger(share, 1.0))
    behind = behind * most_behind / (behind + most_behind)
    company = shared * shared * stalled * stall * mean_step / (1 - stalled * stalled + TINY)
    wait = queue.plus(Spread(cycle + behind, decode * decode / 12 + company))

    own = stall + decode * larger(share, 1.0)
    life = own + request.decode_steps * mean_step
    wait = wait.plus(slot_wait(service, settings.pp * rate * life, life))
    fixed = own + replica.request_overhead + larger(replica.admission_steps - 0.5, 0) * mean_step
    in_flight = settings.pp * rate * (fixed + wait.mean + request.decode_steps * mean_step)

    waited, step = wait.mean, mean_step
    if tails:
        waited = wait.statistic(settings.percentile)
        # An unlucky request meets more arrivals, whose stalls in turn let more arrive.
        span = larger(request.decode_steps, 1.0)
        feedback = (1 + stall_odds) ** 2 * _slowdown(service, decode)
        met = Spread(others * span, others * span * feedback).statistic(settings.percentile)
        step = _mix(service, smaller(met / span, most)).mean_step
    tpot = step * request.steps_per_token
    return Timing(fixed + waited, tpot, settings.pp * rate, in_flight, *steps[1:5], jnp.asarray(0.0))


def disaggregated(service: Service, level: Array, tails: bool) -> Timing:
    """The prefill pool runs at the highest load, up to `max_load`, that keeps the TTFT limit."""
    replica, request, settings = service.replica, service.request, service.settings
    prefill = prefill_side(service)
    others = replica.budget / request.verified * jax.nn.sigmoid(level)
    load = Load(others + 1, None)
    decode = step_time(replica.costs, request, load)
    life = larger(1.0, request.later_tokens) * request.steps_per_token * decode.total
    rate = settings.pp * others / life
    slots = slot_wait(service, rate * life, life)
    fixed = prefill.ttft + slots.statistic(settings.percentile)

    # The M/D/1 wait has a tail that lies under pack_time * (tail * odds / 2 + 1); its mean is exact.
    mean = settings.percentile == MEAN
    tail = jnp.where(mean, 1.0, -jnp.log(jax.lax.erfc(settings.percentile / 2**0.5) / 2))
    offset = jnp.where(mean, 0.0, smaller(tail / 4, 1.0))
    allowed = (0.999 * smaller(settings.ttft_limit, 1e6) - fixed) / prefill.pack_time
    most_odds = settings.max_load / (1 - settings.max_load)
    odds = smaller(larger(2 * (allowed - offset) / tail, 0.1), most_odds)
    ttft = fixed + prefill.pack_time * (tail * odds / 2 + offset)

    step = decode.total
    if tails:
        met = Spread(others, others * _slowdown(service, step)).statistic(settings.percentile)
        step = step_time(replica.costs, request, Load(met + 1, None)).total
    in_flight = rate * (life + slots.mean)
    rate = smaller(rate, prefill.most_rate)
    ratio = rate * prefill.busy_time * (1 + odds) / odds
    tpot = step * request.steps_per_token
    return Timing(ttft, tpot, rate, in_flight, prefill.load, load, prefill.step, decode, ratio)
