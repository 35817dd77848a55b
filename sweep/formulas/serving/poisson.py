"""Aggregated serving under Poisson arrivals: latency as a mean or a percentile.

Each step decodes every running request, then fills the rest of `max_batched_tokens` with prompt
tokens (chunked prefill). The load is given as `level`, the log-odds of the share of those tokens in
use, because the rate, the waits and the batch all follow from that without iteration. Figures are
for one attention rank and one micro-batch.
"""

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import TINY, clipped, is_set, larger
from sweep.formulas.records import Features
from sweep.formulas.serving.closed import most_decoding
from sweep.formulas.serving.crowding import decode_steps_by_bin
from sweep.formulas.serving.demand import gaps_at_one_of, in_turn
from sweep.formulas.serving.latency import Latency, late_share, statistic
from sweep.formulas.serving.queues import Arrivals, first_token, shifted
from sweep.formulas.serving.replica import Deployment
from sweep.formulas.serving.stalls import paces, stalls_of
from sweep.formulas.serving.step_mix import StepMix, step_mix
from sweep.formulas.serving.timing import Timing
from sweep.formulas.serving.waits import wait_for_place
from sweep.formulas.traffic.lengths import mean


def continuous(deployment: Deployment, level: Array, features: Features) -> Timing:
    """Prompts queue for room in the steps, and stall the requests that are decoding."""
    replica, request, settings = deployment.replica, deployment.request, deployment.settings
    percentile = settings.percentile if features.tails else None
    mix = step_mix(deployment, level)
    rate = mix.rate * settings.pp * replica.ranks
    gaps = gaps_at_one_of(deployment, in_turn(deployment, rate) * replica.ranks)
    prefilling, prefill_seconds = _prefill_wait(deployment, mix, gaps)
    stalls = stalls_of(request, mix, prefill_seconds, gaps)

    # TPOT. A request with few steps spreads the backlog over few, so each bin has its own pace.
    steps = decode_steps_by_bin(request)
    stalled = stalls.over(steps)
    step_of_a_request = mix.decode_step + mean(stalled)
    step_of_a_token = mix.decode_step + mean(stalled * steps) / mean(steps)
    decode_seconds = request.decode_steps * step_of_a_token
    step_limit = settings.tpot_limit / request.steps_per_token
    spread = paces(deployment, mix, stalls) if features.tails else None
    step_seconds, tpot_use = statistic(spread, step_of_a_request, percentile, step_limit)

    # TTFT = admission + the wait for a place + the wait for the steps and the prefill.
    assert deployment.places is not None
    # Where max_batched_tokens runs out before the places do, the backlog is in the prefill queue.
    can_fill = clipped(most_decoding(deployment) / deployment.places.number - 1, 0.0, 1.0)
    for_place = wait_for_place(deployment, rate, gaps, can_fill)
    admission = replica.request_overhead + replica.unscheduled_steps(mix.others) * mix.mean_step
    mean_ttft = admission + prefill_seconds + for_place.average
    ttfts = shifted(prefilling, admission + for_place.tail)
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
        full_use=rate / deployment.places.full_rate,
        waiting_share=for_place.chance,
        busy=1 - jnp.exp(-rate * decode_seconds),
        overcount=jnp.where(is_set(settings.percentile), 0.0, overcount),
    )


def _prefill_wait(deployment: Deployment, mix: StepMix, gaps: Array) -> tuple[Latency, Array]:
    """From a request's admission to its first token, over the requests and as a mean.

    The steps are an M/G/1 server of prompts. It is idle in the steps that only decode, and for the
    part of a mixed step's fixed cost that its empty room stands for.
    """
    unused_time = mix.decode_step * (1 - mix.mixed_share) + mix.server.fixed * mix.wasted_room
    idle = clipped(unused_time / mix.mean_step, TINY, 1.0)
    free = mix.decode_only_time
    cycle = larger(mix.mean_step - free * mix.decode_step / (2 - idle), 0.0)
    arrivals = Arrivals(mix.rate, gaps)
    waits = first_token(mix.server, deployment.request, arrivals, idle, cycle, busy=1 - free)

    # One that meets no prompt waits out the decode step under way; an idle replica starts at once.
    under_way = mix.decode_step * mix.others / (1 + mix.others)
    least = under_way * (1 - late_share(deployment.settings.percentile))
    return waits._replace(least=least), waits.average() + (1 - waits.chance) * under_way / 2
