"""Latency under Poisson arrivals, as a mean or a percentile.

The load is given as `level`, the log-odds of the share of the token budget in use, because
everything follows from that in closed form: the rate, the waits and the mean number in flight.

The terms come from queueing theory. The decimal coefficients in `continuous` were fitted to the
step-by-step scheduler in the tests, on three systems, and not to any measurement.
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

IDLEST_ODDS = 0.01
"""A TTFT limit that only a prefill pool idler than this would keep counts as missed."""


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


def busiest_queue(allowed: Array, deviate: Array, max_load: Array) -> tuple[Array, Array]:
    """The highest odds at which an M/D/1 queue's wait is within `allowed`, and that wait.

    In service times, the mean wait is odds / 2. A share `beyond` of the requests wait longer than
    about (1 - idle / odds) (tail * odds / 2 + offset), where tail = -ln(beyond). Up to the odds
    `idle`, fewer than that share wait at all.
    """
    mean, beyond = deviate == MEAN, jax.lax.erfc(larger(deviate, 0.0) / 2**0.5) / 2
    tail = jnp.where(mean, 1.0, -jnp.log(beyond))
    offset = jnp.where(mean, 0.0, smaller(tail / 4, 1.0))
    idle = jnp.where(mean, 0.0, beyond / (1 - beyond))
    linear = allowed + tail * idle / 2 - offset
    odds = (linear + jnp.sqrt(linear * linear + 2 * tail * offset * idle + TINY)) / tail
    odds = smaller(larger(odds, IDLEST_ODDS), max_load / (1 - max_load))
    return odds, larger(1 - idle / odds, 0.0) * (tail * odds / 2 + offset)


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
    ranks = _busy_ranks(service, others * request.decode_steps)
    return mix(service, others, larger(others, 1 + others / 2), room, ranks)


def _busy_ranks(service: Service, company: Array) -> Array:
    """One rank has the request and its company; each of the others has as much company."""
    return (1 + company * service.replica.ranks) / (1 + company)


def _crowding(service: Service, load: Load, seconds: Array) -> Array:
    """The variance of the number decoding over its mean: a slow step draws more company."""
    assert load.decoding is not None
    fuller = load._replace(decoding=1 + (load.decoding - 1) * 1.25)
    elasticity = (
        step_time(service.replica.costs, service.request, fuller).total / seconds - 1
    ) / 0.25
    return 1 / (1 - smaller(larger(elasticity, 0.0), 0.95))


def continuous(service: Service, level: Array, tails: bool) -> Timing:
    """Prompts queue for the token budget, and stall the requests that are decoding."""
    replica, request, settings = service.replica, service.request, service.settings
    most = replica.budget / request_tokens(request)
    others = most * jax.nn.sigmoid(level)
    steps = _mix(service, others)
    decode, mean_step = steps.decode_step.total, steps.mean_step
    rate = settings.pp * replica.ranks * others / mean_step

    # A prompt adds `stall` to the steps that carry it, and takes up `share` of a step's room.
    chunk = steps.prefill_load.prompt_tokens
    assert chunk is not None
    stall = larger(steps.prefill_step.total - decode, TINY) * request.prompt / chunk
    share = request.prompt / steps.room
    unused = jax.nn.sigmoid(-level)
    held = stall + decode * share
    stall_odds = others * stall / decode
    stalled = stall_odds / (1 + stall_odds)
    queue = queue_wait(held, others * held * steps.room / (decode * replica.budget * unused))

    # Arrivals come in bunches, since each stall gives more the time to arrive. A request meets the
    # rest of its own bunch on top of the mean, as far as its life and the budget have room.
    span = larger(request.decode_steps, 1.0)
    bunch = (
        1.33
        * stall_odds
        * (1 + stall_odds * 0.43)
        / (span + 0.6 * larger(share, 1.0) * (1 + stall_odds))
    )
    met = others + bunch * most * unused / (bunch + most * unused)
    step = _mix(service, met).mean_step

    # Short prompts that arrive during one step share the next, and all wait for all of it.
    shared = 1 / (1 + 0.3 * share * share)
    cycle = decode * (0.5 + shared * stall_odds)
    behind = stalled / (1 + stalled) * (queue.mean + cycle)
    most_behind = stall * larger(1 / share - 1, 2.5 / larger(share, 1.0))
    behind = behind * most_behind / (behind + most_behind)
    unevenness = shared * stalled * stall * mean_step * (2.4 + 6.4 * stall_odds)
    wait = queue.plus(Spread(cycle + behind, decode * decode / 12 + unevenness))

    spill = 0.9 * smaller(larger(4 * share - 3, 0.0), 1.0)
    own = stall + decode * (larger(share, 1.0) + spill)
    life = own + request.decode_steps * step
    wait = wait.plus(slot_wait(service, rate * life, life))
    fixed = own + replica.request_overhead + larger(replica.admission_steps - 0.5, 0) * mean_step
    in_flight = rate * (fixed + wait.mean + request.decode_steps * step)

    waited = wait.mean
    if tails:
        waited = wait.statistic(settings.percentile)
        feedback = (1 + stall_odds) ** 2 * _crowding(service, steps.decode_load, decode)
        unlucky = Spread(
            met, met * feedback / (span + 0.5 * stall_odds * larger(share, 1.0))
        ).statistic(settings.percentile)
        step = _mix(service, smaller(unlucky, most)).mean_step
    tpot = step * request.steps_per_token
    return Timing(fixed + waited, tpot, rate, in_flight, *steps[1:5], jnp.asarray(0.0))


def disaggregated(service: Service, level: Array, tails: bool) -> Timing:
    """The prefill pool runs at the highest load, up to `max_load`, that keeps the TTFT limit."""
    replica, request, settings = service.replica, service.request, service.settings
    prefill = prefill_side(service)
    others = replica.budget / request.verified * jax.nn.sigmoid(level)
    load = Load(others + 1, None, _busy_ranks(service, others))
    decode = step_time(replica.costs, request, load)
    life = larger(1.0, request.later_tokens) * request.steps_per_token * decode.total
    rate = settings.pp * replica.ranks * others / life
    slots = slot_wait(service, rate * life, life)
    slot = slots.statistic(settings.percentile)

    # The wait for the cache may take a fifth of the slack. More would only swell the prefill pool.
    slack = 0.999 * smaller(settings.ttft_limit, 1e4) - prefill.ttft
    allowed = larger(larger(slack - slot, 0.8 * slack), 0.0) / prefill.pack_time
    odds, queued = busiest_queue(allowed, settings.percentile, settings.max_load)
    ttft = prefill.ttft + slot + prefill.pack_time * queued

    step = decode.total
    if tails:
        met = Spread(others, others * _crowding(service, load, step)).statistic(settings.percentile)
        step = step_time(replica.costs, request, load._replace(decoding=met + 1)).total
    in_flight = rate * (life + slots.mean)
    rate = smaller(rate, prefill.most_rate)
    ratio = rate * prefill.busy_time * (1 + odds) / odds
    tpot = step * request.steps_per_token
    return Timing(ttft, tpot, rate, in_flight, prefill.load, load, prefill.step, decode, ratio)
