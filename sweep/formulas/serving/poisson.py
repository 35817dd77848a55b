"""Latency under Poisson arrivals, as a mean or a percentile, for equal or varying lengths.

The load is given as `level`, the log-odds of the share of the token budget in use, because
everything follows from that in closed form: the rate, the waits and the mean number in flight.
No coefficient here is fitted.
"""

import jax
import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import TINY, clipped, given, is_set, larger, root, smaller, soft_cap
from sweep.formulas.lengths import Bins, mean
from sweep.formulas.records import Features
from sweep.formulas.request import Request
from sweep.formulas.serving.closed import request_tokens
from sweep.formulas.serving.latency import Latency, late_share, statistic
from sweep.formulas.serving.queues import (
    PromptServer,
    first_token,
    prompt_bins,
    prompt_server,
    shifted,
    wait_for_room,
)
from sweep.formulas.serving.replica import Deployment
from sweep.formulas.serving.split import IDLEST_ODDS, handoff, prefill_room, prefill_step
from sweep.formulas.serving.timing import Step, Timing, step, use
from sweep.formulas.step import Load

QUEUE_SHARE = 0.9
"""Of the slack in the TTFT limit, what a matched prefill pool's queue may take. The rest is left
for the wait for the cache."""


def _company(deployment: Deployment, others: Array, chunk: Array | None = None) -> Load:
    """One rank has the request and `others`; each other rank has as many others."""
    ranks = (1 + others * deployment.replica.ranks) / (1 + others)
    return Load(others + (chunk is None), chunk, ranks)


def _crowding(deployment: Deployment, others: Array, decode: Step) -> Array:
    """The seconds of a decode step that are due to the other requests in it, by the line from
    their mean number to an unlucky one."""
    more, plain = 1 + 2 * jnp.sqrt(others + TINY), decode.time.total
    fuller = step(deployment.replica, deployment, _company(deployment, others + more)).time.total
    return clipped((fuller - plain) * others / more, 0.0, 0.95 * plain)


def _request_steps(request: Request) -> Array:
    """The decode steps of the requests, by bin."""
    return request.variety.decode_steps if request.variety else larger(request.decode_steps, 1.0)


def _crowd_variance(request: Request, crowding: Array, others: Array) -> Array:
    """Of a request's mean step. Those it meets overlap with it by a part of their lives."""
    steps = _request_steps(request)
    lasting = mean(steps * steps) / mean(steps)
    return crowding**2 / larger(others, TINY) * lasting / (lasting + steps / 2)


def continuous(deployment: Deployment, level: Array, features: Features) -> Timing:
    """Prompts queue for the token budget, and stall the requests that are decoding."""
    replica, request, settings = deployment.replica, deployment.request, deployment.settings
    percentile = settings.percentile if features.tails else None
    starting = replica.budget / request_tokens(request) * jax.nn.sigmoid(level)  # in a step
    others, prompts = starting * request.decode_steps, prompt_bins(request).middle
    decode = step(replica, deployment, _company(deployment, others))
    plain = decode.time.total

    def timed(asked: Request, chunk: Array) -> Step:
        return step(
            replica, deployment._replace(request=asked), _company(deployment, others, chunk)
        )

    room = replica.budget - others * request.verified
    server, prefill = prompt_server(request, room, timed)
    unfilled = jax.nn.sigmoid(-level) * replica.budget / room  # the share of the room left empty
    # Prompts that meet share their last steps, so the steps with any fill up as the load grows.
    partial = starting * mean(server.pieces(prompts) - prompts / room)
    begun = soft_cap(partial, unfilled)
    stalled = 1 - unfilled + begun
    extra = server.fixed - plain
    stall = larger(
        server.work(prompts)
        + extra * stalled / starting * server.pieces(prompts) / mean(server.pieces(prompts)),
        1e-9,
    )
    mean_step = plain + starting * mean(stall)
    rate = starting / mean_step

    free = (1 - stalled) * plain / mean_step  # the share of the time in steps without a prompt
    idle = clipped(
        (plain * (1 - stalled) + server.fixed * (stalled - 1 + unfilled)) / mean_step, TINY, 1.0
    )
    cycle = larger(mean_step - free * plain / (2 - idle), 0.0)
    waiting = first_token(server, request, rate, idle, cycle, 1 - free)
    ending = plain * others / (1 + others)  # An idle replica starts at once.
    queued = waiting.average() + free * ending / 2

    # Those who arrived while a request waited are served during its first steps, on top of the
    # steady stream, and each stall gives more the time to arrive. A queue that never empties is
    # as long at its end as at its start.
    steps, steady = _request_steps(request), mean_step - plain
    most = larger(server.full_step - plain, steady + TINY)
    # A prompt that joins another's step adds no fixed cost, and so no time for more to arrive.
    feedback = mean_step / (plain + larger(extra, 0.0) * begun * begun / (unfilled + TINY))
    backlog = rate * larger(queued - mean_step, 0.0) * mean(stall) * feedback * (1 - stalled)
    met = steady + soft_cap(backlog / steps, most - steady)
    average_step = plain + mean(met)
    decoding = request.decode_steps * (plain + mean(met * steps) / mean(steps))
    stepping = Latency(Bins(plain, plain, plain), jnp.ones(()), met, jnp.zeros(()), most)
    if features.tails:
        crowding = _crowding(deployment, others, decode)
        crowd = (
            _crowd_variance(request, crowding, others) * plain / (plain - crowding) * feedback**2
        )
        arriving = rate * (plain + queued / steps) / steps
        stalls = arriving * mean(stall**2) * feedback**2 * mean_step / plain
        variance = stalls + crowd + jnp.sqrt(stalls * crowd * 1.5 + TINY**2)
        delay = crowding + steady + backlog / steps
        longer = server.usual - request.prompt**2 / server.usual
        most += server.room * server.growth * longer + crowding
        most += jnp.sqrt(crowd + TINY**2) / feedback
        # A delay between 0 and `most` can vary only so much (Bhatia and Davis).
        variance = smaller(variance, delay * larger(most - delay, 0.0))
        alone = Bins(*[plain - crowding] * 3)
        stepping = Latency(alone, jnp.ones(()), delay, variance / delay**2, most)
    step_limit = settings.tpot_limit / request.steps_per_token
    step_seconds, tpot_use = statistic(stepping, average_step, percentile, step_limit)

    life = mean(server.alone(prompts)) + decoding
    rate *= settings.pp * replica.ranks
    for_room, for_room_tail = wait_for_room(deployment, rate * life, replica.memory.sequences, life)
    admission = replica.request_overhead
    admission += larger(replica.admission_steps(others) - 0.5, 0) * mean_step
    average = admission + queued + for_room
    waiting = waiting._replace(least=ending * (1 - late_share(settings.percentile)))
    waiting = shifted(waiting, admission + for_room_tail)
    ttft, ttft_use = statistic(waiting, average, percentile, settings.ttft_limit)
    tpot, in_flight = step_seconds * request.steps_per_token, rate * (average + decoding)
    times = Timing(ttft, tpot, rate, in_flight, prefill, decode, 1 - free, ttft_use, tpot_use)
    # Short outputs have the highest TPOT, and the fewest tokens to pay it on.
    overcount = request.decode_steps * average_step - decoding
    return times._replace(overcount=jnp.where(is_set(settings.percentile), 0.0, overcount))


def _prefill_server(deployment: Deployment) -> tuple[PromptServer, Step]:
    """One rank of a prefill replica, whose links may hold it longer than its steps do."""
    prefill = deployment.prefill
    assert prefill is not None

    def timed(asked: Request, chunk: Array) -> Step:
        return prefill_step(deployment._replace(request=asked), chunk, prefill.ranks)

    return prompt_server(deployment.request, prefill_room(deployment), timed)


def _prefill_capacity(deployment: Deployment, server: PromptServer) -> tuple[Array, Array]:
    """The requests per second of a prefill replica, and of its GPUs if nothing else held it."""
    prefill = deployment.prefill
    assert prefill is not None
    computing = mean(server.held(prompt_bins(deployment.request).middle)) * prefill.per_stage
    held = larger(computing / prefill.pool.engine.prefill_speed, handoff(deployment).sending)
    return prefill.ranks / held, prefill.ranks / computing


def _prefill_wait(deployment: Deployment, server: PromptServer, odds: Array) -> Latency:
    """Through a prefill replica whose load / (1 - load) is `odds`. Each has its own queue."""
    prompts = prompt_bins(deployment.request).middle
    held, idle = mean(server.held(prompts)), 1 / (1 + odds)
    unfilled = larger(mean(server.alone(prompts)) - held, TINY)
    gathering = odds * unfilled / (held + odds * unfilled)  # the chance of a step that has room
    cycle = gathering * smaller(unfilled / idle, server.full_step)
    chance = 1 - idle * (1 - gathering)
    return first_token(server, deployment.request, odds * idle / held, idle, cycle, chance)


def matched_odds(deployment: Deployment, features: Features) -> Array:
    """The highest load of the prefill pool, up to `max_load`, that keeps the TTFT limit."""
    settings, passing = deployment.settings, handoff(deployment)
    server, _ = _prefill_server(deployment)
    percentile = settings.percentile if features.tails else None

    def through(odds: Array, limit: Array) -> tuple[Array, Array]:
        waiting = _prefill_wait(deployment, server, odds)
        return statistic(waiting, waiting.average(), percentile, limit)

    # The hand-off's decode steps are counted as long as they may be, within reason.
    lone = step(deployment.replica, deployment, _company(deployment, jnp.zeros(()))).time.total
    longest_step = smaller(settings.tpot_limit / deployment.request.steps_per_token, 5 * lone)
    left = smaller(settings.ttft_limit, 1e4) - passing.seconds - passing.steps * longest_step
    least = through(jnp.asarray(IDLEST_ODDS), left)[0]
    allowed = larger(least + QUEUE_SHARE * (left - least), TINY)
    low, high = jnp.log(IDLEST_ODDS), jnp.log(settings.max_load / (1 - settings.max_load))
    found = root(lambda x: through(jnp.exp(x), allowed)[1] - 1, low + 0 * allowed, high, 16)
    return jnp.exp(jnp.where(found > high - 1e-3, high, found))


def disaggregated(deployment: Deployment, level: Array, features: Features) -> Timing:
    """Requests queue for a prefill replica, for the link and for the decode pool's cache."""
    replica, request, settings = deployment.replica, deployment.request, deployment.settings
    percentile = settings.percentile if features.tails else None
    others = replica.budget / request.verified * jax.nn.sigmoid(level)
    decode, passing = step(replica, deployment, _company(deployment, others)), handoff(deployment)
    plain = decode.time.total
    life = larger(1.0, request.later_tokens) * request.steps_per_token * plain
    rate = settings.pp * replica.ranks * others / life

    server, prefill = _prefill_server(deployment)
    capacity, computed = _prefill_capacity(deployment, server)
    counted = is_set(settings.prefill_workers)
    workers = given(settings.prefill_workers, 1.0) / given(settings.decode_workers, 1.0)
    load = rate / (capacity * workers)
    assert deployment.matched_odds is not None
    odds = jnp.where(counted, load / larger(1 - load, 1e-6), deployment.matched_odds)
    ratio = jnp.where(counted, workers, rate / capacity * (1 + 1 / odds))
    waiting = _prefill_wait(deployment, server, odds)

    link_load = rate / passing.most_rate
    receiving = replica.ranks / passing.most_rate
    for_link = wait_for_room(deployment, link_load, jnp.ones(()), receiving)
    for_room = wait_for_room(deployment, rate * life, replica.memory.sequences, life)
    passage = passing.seconds + passing.steps * plain
    at_decode = for_link[0] + for_room[0]
    average = waiting.average() + passage + at_decode
    waiting = shifted(waiting, passage + for_link[1] + for_room[1])
    ttft, ttft_use = statistic(waiting, average, percentile, settings.ttft_limit)
    in_flight = rate * (life + jnp.where(counted, average, at_decode))

    tpot = plain * request.steps_per_token
    tpot_use = use(tpot, settings.tpot_limit)
    if features.tails:
        crowding = larger(_crowding(deployment, others, decode), 1e-9)
        variance = _crowd_variance(request, crowding, others) * plain / (plain - crowding)
        stepping = Latency(
            Bins(*[plain - crowding] * 3),
            jnp.ones(()),
            crowding,
            variance / crowding**2,
            jnp.asarray(1e30),
        )
        step_limit = settings.tpot_limit / request.steps_per_token
        seconds, tpot_use = statistic(stepping, plain, percentile, step_limit)
        tpot = seconds * request.steps_per_token
    return Timing(
        ttft, tpot, rate, in_flight, prefill, decode, rate / (computed * ratio), ttft_use, tpot_use,
        prefill_replicas=ratio,
        link_use=link_load / settings.max_load,
        prefill_use=jnp.where(counted, load / settings.max_load, 0.0),
    )  # fmt: skip
