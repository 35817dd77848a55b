"""Disaggregated serving under Poisson arrivals. Rates are those of one decode replica."""

import jax
import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import INSTANT, TINY, given, is_set, larger, smaller
from sweep.formulas.records import Features
from sweep.formulas.roots import root
from sweep.formulas.serving.crowding import crowded_step, luck_of_drafts, step_beside
from sweep.formulas.serving.demand import gaps_at_one_of, in_turn, peakedness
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
from sweep.formulas.serving.latency import Latency, deviate, late_share, statistic
from sweep.formulas.serving.queues import (
    Arrivals,
    PromptServer,
    first_token,
    prompt_bins,
    prompt_server,
    shifted,
)
from sweep.formulas.serving.replica import Deployment
from sweep.formulas.serving.timing import Step, Timing, use
from sweep.formulas.serving.waits import wait_for_link, wait_for_place
from sweep.formulas.traffic.lengths import mean
from sweep.formulas.traffic.request import Request

QUEUE_SHARE = 0.9
"""Of the slack in the TTFT SLO, what a matched prefill pool's queue may take. The rest is left
for the wait for the KV cache."""
MAX_SLOWDOWN, DECODE_SHARE = 5.0, 0.5
"""Before that, a matched pool allows for hand-off steps so many times as long as a lone request's,
with at most this share of the slack."""
MAX_TTFT = 1e4
MIN_IDLE = 1e-6
"""The share of its time that an overloaded prefill pool is taken to be idle."""
ODDS_HALVINGS = 16


def disaggregated(deployment: Deployment, level: Array, features: Features) -> Timing:
    """Requests queue for a prefill replica, for the link and for the decode pool's KV cache.

    `level` is the log-odds of the share of the decode pool's `max_batched_tokens` in use.
    """
    replica, request, settings = deployment.replica, deployment.request, deployment.settings
    percentile, counts = settings.percentile if features.tails else None, workers(settings)

    # The decode pool. Its batch gives the rate, by Little's law.
    others = replica.max_batched_tokens / request.verified * jax.nn.sigmoid(level)
    decode = step_beside(deployment, others)
    holding = decode_pool_steps(deployment) * decode.time.total
    rate = settings.pp * replica.ranks * others / holding
    gaps = 1 / (in_turn(deployment, rate) * replica.ranks)
    step_seconds = decode.time.total
    if features.tails:
        step_seconds = _pace(deployment, others, gaps, usual=decode.time.total)
    tpot = step_seconds * request.steps_per_token

    # The prefill pool. Worker counts give its load; a matched one's load gives its size.
    server, prefill = _prefill_server(deployment)
    computing, held = _prefill_seconds(deployment, server)
    counted_replicas = counts.prefill / counts.decode
    load = rate * held / counted_replicas
    assert deployment.matched_odds is not None and deployment.places is not None
    odds = jnp.where(counts.given, load / larger(1 - load, MIN_IDLE), deployment.matched_odds)
    prefill_replicas = jnp.where(counts.given, counted_replicas, rate * held * (1 + 1 / odds))
    prefilling = _prefill_wait(deployment, server, odds)

    # TTFT = the wait for a prefill and its steps + the hand-off + the waits at the decode pool.
    passing = handoff(deployment)
    passage = passing.seconds + passing.steps * decode.time.total
    link_load = rate / passing.max_rate
    for_link = wait_for_link(deployment, link_load, replica.ranks / passing.max_rate)
    for_place = wait_for_place(deployment, rate, gaps, can_fill=jnp.ones(()))
    at_decode = for_link.average + for_place.average
    mean_ttft = prefilling.average() + passage + at_decode
    ttfts = shifted(prefilling, passage + for_link.tail + for_place.tail)
    ttft, ttft_use = statistic(ttfts, mean_ttft, percentile, settings.ttft_limit)

    return Timing(
        ttft=ttft,
        tpot=tpot,
        request_rate=rate,
        in_flight=rate * (holding + jnp.where(counts.given, mean_ttft, at_decode)),
        prefill=prefill,
        decode=decode,
        prefilling=rate * computing / prefill_replicas,
        ttft_use=ttft_use,
        tpot_use=use(tpot, settings.tpot_limit),
        prefill_replicas=prefill_replicas,
        link_use=link_load / settings.max_load,
        prefill_use=jnp.where(counts.given, load / settings.max_load, 0.0),
        full_use=rate / deployment.places.full_rate,
        waiting_share=for_place.chance,
        busy=1 - jnp.exp(-rate * holding),
    )


def _pace(deployment: Deployment, others: Array, gaps: Array, usual: Array) -> Array:
    """The step at the point's percentile. No prompt stalls it, so only the batch varies, and the
    luck of the drafts."""
    request, percentile = deployment.request, deployment.settings.percentile
    crowded = crowded_step(deployment, others, peakedness(request, gaps))
    if request.step_variance is None:
        return crowded
    # Independent causes add as squares.
    luck = mean(luck_of_drafts(request))
    unlucky = deviate(late_share(percentile))
    both = jnp.sqrt((crowded - usual) ** 2 + luck * (unlucky * usual) ** 2 + INSTANT**2)
    return usual + jnp.sign(unlucky) * both


def matched_odds(deployment: Deployment, features: Features) -> Array:
    """The highest load of the prefill pool, up to `max_load`, that meets the TTFT SLO.

    It does not depend on the TPOT SLO, so a looser one never makes the pool larger.
    """
    settings, passing = deployment.settings, handoff(deployment)
    server, _ = _prefill_server(deployment)
    percentile = settings.percentile if features.tails else None

    def through_prefill(odds: Array, limit: Array) -> tuple[Array, Array]:
        waits = _prefill_wait(deployment, server, odds)
        return statistic(waits, waits.average(), percentile, limit)

    lone_steps = passing.steps * step_beside(deployment, jnp.zeros(())).time.total
    left = smaller(settings.ttft_limit, MAX_TTFT) - passing.seconds - lone_steps
    unqueued, _ = through_prefill(jnp.asarray(IDLEST_ODDS), left)
    slack = left - unqueued
    for_decode = smaller((MAX_SLOWDOWN - 1) * lone_steps, DECODE_SHARE * slack)
    allowed = larger(unqueued + QUEUE_SHARE * (slack - for_decode), TINY)

    def excess(log_odds: Array) -> Array:
        _, share_of_allowed = through_prefill(jnp.exp(log_odds), allowed)
        return share_of_allowed - 1

    low, high = jnp.log(IDLEST_ODDS), jnp.log(settings.max_load / (1 - settings.max_load))
    found = root(excess, low, high, ODDS_HALVINGS)
    at_max_load = found > high - 1e-3  # The bisection stops a step short of its bound.
    return jnp.exp(jnp.where(at_max_load, high, found))


def _prefill_server(deployment: Deployment) -> tuple[PromptServer, Step]:
    """One rank of a prefill replica, and its typical step."""

    def timed(asked: Request, chunk: Array) -> Step:
        ranks = prefill_replica(deployment).ranks
        return prefill_step(deployment._replace(request=asked), chunk, ranks)

    server, typical = prompt_server(
        deployment.request,
        prefill_room(deployment),
        prefill_replica(deployment).costs.host_time,
        timed,
    )
    return server._replace(sure_room=1.0), typical


def _prefill_seconds(deployment: Deployment, server: PromptServer) -> tuple[Array, Array]:
    """What the mean prompt takes of a busy prefill replica's GPUs, and of the whole replica."""
    prefill = prefill_replica(deployment)
    computing = mean(server.held(prompt_bins(deployment.request).middle)) * prefill.per_stage
    return computing * prefill.per_rank, prefill_hold(deployment, computing) * prefill.per_rank


def _prefill_wait(deployment: Deployment, server: PromptServer, odds: Array) -> Latency:
    """Through a prefill replica whose load / (1 - load) is `odds`. Each has its own queue."""
    prompts = prompt_bins(deployment.request).middle
    held, idle = mean(server.held(prompts)), 1 / (1 + odds)
    per_stage = prefill_replica(deployment).per_stage
    hold = prefill_hold(deployment, held * per_stage) / per_stage
    unfilled = larger(mean(server.alone(prompts)) - hold, TINY)  # seconds of a step's empty room
    gathering = odds * unfilled / (hold + odds * unfilled)  # the chance of a step that has room
    # A lone prompt delays others as (hold + unfilled)², of which the queue counts only hold².
    cycle = gathering * (smaller(unfilled / idle, server.full_step) + 2 * hold * idle)
    busy = 1 - idle * (1 - gathering)
    ranks = prefill_replica(deployment).ranks
    gaps = gaps_at_one_of(deployment, _in_turn(deployment, server, odds * idle) * ranks)
    arrivals = Arrivals(odds * idle / held, gaps)
    return first_token(server, deployment.request, arrivals, idle, cycle, busy)


def _in_turn(deployment: Deployment, server: PromptServer, load: Array) -> Array:
    """The prefill replicas that take turns, if each has this load."""
    settings, counts = deployment.settings, workers(deployment.settings)
    needed = settings.request_rate * _prefill_seconds(deployment, server)[1] / larger(load, TINY)
    least = jnp.where(counts.given, counts.prefill * given(settings.replicas, 1.0), 1.0)
    return larger(jnp.where(is_set(settings.request_rate), needed, 1.0), least)
