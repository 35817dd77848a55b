"""Aggregated serving under Poisson arrivals: latency as a mean or a percentile.

Each step decodes every running request, then fills the rest of `max_batched_tokens` with prompt
tokens (chunked prefill). The load is given as `level`, the log-odds of the share of those tokens in
use, because the rate, the waits and the batch all follow from that without iteration. Figures are
for one attention rank and one micro-batch. No coefficient here is fitted.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import INSTANT, TINY, clipped, is_set, larger, smaller, soft_cap
from sweep.formulas.records import Features
from sweep.formulas.serving.closed import request_tokens
from sweep.formulas.serving.crowding import (
    crowd_variance,
    crowding,
    decode_steps_by_bin,
    step_beside,
)
from sweep.formulas.serving.latency import Latency, always_delayed, late_share, statistic
from sweep.formulas.serving.queues import (
    PromptServer,
    first_token,
    prompt_bins,
    prompt_server,
    shifted,
    wait_for_room,
)
from sweep.formulas.serving.replica import Deployment
from sweep.formulas.serving.timing import Step, Timing
from sweep.formulas.traffic.lengths import mean
from sweep.formulas.traffic.request import Request

CORRELATION = (3 / 8) ** 0.5
"""Between the prompts that stall a request and the size of its batch, which they go on to join."""


class StepMix(NamedTuple):
    """The steps of a rank: some only decode, and the mixed ones also carry prompt tokens."""

    others: Array  # the mean number of requests that decode
    rate: Array  # requests per second
    decode: Step
    mixed: Step
    server: PromptServer
    mixed_share: Array  # of the steps
    unused_room: Array  # of the room for prompts, the share that stays empty
    wasted_room: Array  # the part of that share which lies in mixed steps
    stall: Array  # the seconds that a prompt adds to the steps, by bin
    mean_step: Array

    @property
    def decode_step(self) -> Array:
        """The seconds of a step without prompt tokens."""
        return self.decode.time.total

    @property
    def decode_only_time(self) -> Array:
        """The share of the time that is spent in such steps."""
        return (1 - self.mixed_share) * self.decode_step / self.mean_step


class Stalls(NamedTuple):
    """The seconds by which other requests' prompts lengthen one request's mean step."""

    steady: Array  # from those that arrive while it decodes
    backlog: Array  # from those that arrived while it queued, over all its steps
    most: Array  # if every step were full
    feedback: Array  # the factor by which stalls grow, since each gives more the time to arrive


def continuous(deployment: Deployment, level: Array, features: Features) -> Timing:
    """Prompts queue for room in the steps, and stall the requests that are decoding."""
    replica, request, settings = deployment.replica, deployment.request, deployment.settings
    percentile = settings.percentile if features.tails else None
    mix = _step_mix(deployment, level)
    prefilling, prefill_seconds = _prefill_wait(deployment, mix)
    stalls = _stalls(mix, prefill_seconds)

    # TPOT. A request with few steps spreads the backlog over few, so each bin has its own pace.
    steps = decode_steps_by_bin(request)
    stalled = stalls.steady + soft_cap(stalls.backlog / steps, stalls.most - stalls.steady)
    step_of_a_request = mix.decode_step + mean(stalled)
    step_of_a_token = mix.decode_step + mean(stalled * steps) / mean(steps)
    decode_seconds = request.decode_steps * step_of_a_token
    step_limit = settings.tpot_limit / request.steps_per_token
    paces = _paces(deployment, mix, stalls, prefill_seconds) if features.tails else None
    step_seconds, tpot_use = statistic(paces, step_of_a_request, percentile, step_limit)

    # TTFT = admission + the wait for room in the KV cache + the wait for the steps and the prefill.
    rate = mix.rate * settings.pp * replica.ranks
    holding = mean(mix.server.alone(prompt_bins(request).middle)) + decode_seconds
    for_cache = wait_for_room(deployment, rate * holding, replica.memory.sequences, holding)
    admission = replica.request_overhead + replica.unscheduled_steps(mix.others) * mix.mean_step
    mean_ttft = admission + prefill_seconds + for_cache.average
    ttfts = shifted(prefilling, admission + for_cache.tail)
    ttft, ttft_use = statistic(ttfts, mean_ttft, percentile, settings.ttft_limit)

    # Short outputs have the highest TPOT, and the fewest tokens to pay it on.
    overcount = request.decode_steps * step_of_a_request - decode_seconds
    return Timing(
        ttft=ttft,
        tpot=step_seconds * request.steps_per_token,
        request_rate=rate,
        in_flight=rate * (mean_ttft + decode_seconds),  # Little's law
        prefill=mix.mixed,
        decode=mix.decode,
        prefilling=1 - mix.decode_only_time,
        ttft_use=ttft_use,
        tpot_use=tpot_use,
        overcount=jnp.where(is_set(settings.percentile), 0.0, overcount),
    )


def _step_mix(deployment: Deployment, level: Array) -> StepMix:
    """Solve starts x tokens of a request = use x max_batched_tokens for the starts in a step.

    With half of 8,192 tokens in use and requests of 1,024 tokens, four start in each step. Then
    mean step = decode step + starts x stall, and rate = starts / mean step.
    """
    request, max_tokens = deployment.request, deployment.replica.max_batched_tokens
    starts = max_tokens / request_tokens(request) * jax.nn.sigmoid(level)
    others = starts * request.decode_steps  # Little's law, in steps
    decode = step_beside(deployment, others)

    def mixed_step(asked: Request, chunk: Array) -> Step:
        return step_beside(deployment._replace(request=asked), others, chunk)

    room = max_tokens - others * request.verified
    server, mixed = prompt_server(request, room, mixed_step)
    prompts = prompt_bins(request).middle
    pieces = server.pieces(prompts)

    # A prompt leaves part of its last step empty. Prompts that meet share that step, so the mixed
    # steps fill up as the load grows.
    unused_room = jax.nn.sigmoid(-level) * max_tokens / room
    wasted_room = soft_cap(starts * mean(pieces - prompts / room), unused_room)
    mixed_share = 1 - unused_room + wasted_room

    # A prompt adds its tokens' work, and its part of the higher fixed cost of the mixed steps.
    mixed_steps = mixed_share / starts * pieces / mean(pieces)
    stall = larger(server.work(prompts) + (server.fixed - decode.time.total) * mixed_steps, INSTANT)
    mean_step = decode.time.total + starts * mean(stall)
    return StepMix(
        others=others,
        rate=starts / mean_step,
        decode=decode,
        mixed=mixed,
        server=server,
        mixed_share=mixed_share,
        unused_room=unused_room,
        wasted_room=wasted_room,
        stall=stall,
        mean_step=mean_step,
    )


def _prefill_wait(deployment: Deployment, mix: StepMix) -> tuple[Latency, Array]:
    """From a request's admission to its first token, over the requests and as a mean.

    The steps are an M/G/1 server of prompts. It is idle in the steps that only decode, and for the
    part of a mixed step's fixed cost that its empty room stands for.
    """
    unused_time = mix.decode_step * (1 - mix.mixed_share) + mix.server.fixed * mix.wasted_room
    idle = clipped(unused_time / mix.mean_step, TINY, 1.0)
    free = mix.decode_only_time
    cycle = larger(mix.mean_step - free * mix.decode_step / (2 - idle), 0.0)
    waits = first_token(mix.server, deployment.request, mix.rate, idle, cycle, chance=1 - free)

    # One that meets no prompt waits out the decode step under way; an idle replica starts at once.
    under_way = mix.decode_step * mix.others / (1 + mix.others)
    least = under_way * (1 - late_share(deployment.settings.percentile))
    return waits._replace(least=least), waits.average() + free * under_way / 2


def _stalls(mix: StepMix, prefill_seconds: Array) -> Stalls:
    """backlog = rate x time in the queue x stall x feedback x the share of decode-only steps.

    Those who arrived while a request queued are prefilled during its first steps, on top of the
    steady stream. The last factor is there because a queue that never empties is as long at the
    request's end as at its start.
    """
    steady = mix.mean_step - mix.decode_step
    most = larger(mix.server.full_step - mix.decode_step, steady + TINY)
    # A prompt that joins another's step adds no fixed cost, and so no time for more to arrive.
    joining = mix.wasted_room / (mix.unused_room + TINY)
    shared_cost = larger(mix.server.fixed - mix.decode_step, 0.0) * mix.wasted_room * joining
    feedback = mix.mean_step / (mix.decode_step + shared_cost)
    arrived = mix.rate * larger(prefill_seconds - mix.mean_step, 0.0)
    backlog = arrived * mean(mix.stall) * feedback * (1 - mix.mixed_share)
    return Stalls(steady, backlog, most, feedback)


def _paces(deployment: Deployment, mix: StepMix, stalls: Stalls, prefill_seconds: Array) -> Latency:
    """A request's mean step, over the requests: that of a lone request, plus a random delay.

    The delay comes from the batch and from the prompts, and its variance is
    Var(batch) + Var(prompts) + 2 x CORRELATION x their standard deviations.
    """
    request, server, steps = deployment.request, mix.server, decode_steps_by_bin(deployment.request)
    crowded = crowding(deployment, mix.others, mix.decode)
    delay = crowded + stalls.steady + stalls.backlog / steps

    by_batch = crowd_variance(request, mix.decode, crowded, mix.others) * stalls.feedback**2
    # The prompts that a request meets are a compound Poisson sum, spread over its steps.
    met = mix.rate * (mix.decode_step * steps + prefill_seconds) * mix.mean_step / mix.decode_step
    by_prompts = met * mean(mix.stall**2) * (stalls.feedback / steps) ** 2
    covariance = CORRELATION * jnp.sqrt(by_prompts * by_batch + TINY**2)
    variance = by_prompts + by_batch + 2 * covariance

    # At worst every step is full of a long prompt, and the batch is a standard deviation larger.
    longer_by = server.usual - request.prompt**2 / server.usual
    most = stalls.most + server.room * server.growth * longer_by + crowded
    most += jnp.sqrt(by_batch + TINY**2) / stalls.feedback
    # A delay between 0 and `most` can vary only so much (Bhatia and Davis).
    variance = smaller(variance, delay * larger(most - delay, 0.0))
    return always_delayed(mix.decode_step - crowded, delay, variance, most)
