"""Latency and rate with a fixed number of users: static, continuous and disaggregated serving."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import TINY, larger, smaller
from sweep.formulas.replica import Replica, Service
from sweep.formulas.request import Request
from sweep.formulas.step import Load, StepTime, step_time

PREFILL_PACK = 1024.0
"""A prefill replica packs short prompts up to this many tokens per rank: enough to be compute-bound
on a dense model, while a larger pack would only delay the first token."""

CLOSED_LOOP_BUNCHING = 0.5
"""The queue for prefill in a closed loop, as a share of that under Poisson arrivals. Requests
return in the order in which the queue let them go, so they collide less often."""


class Timing(NamedTuple):
    """How a replica performs at one load."""

    ttft: Array
    tpot: Array
    request_rate: Array
    in_flight: Array
    prefill_load: Load
    decode_load: Load
    prefill_step: StepTime
    decode_step: StepTime
    prefill_replicas: Array  # per decode replica


class Mix(NamedTuple):
    """The two kinds of step in continuous batching, as one decoding request meets them."""

    room: Array  # tokens of the budget left for prompts
    prefill_load: Load
    decode_load: Load
    prefill_step: StepTime
    decode_step: StepTime
    mean_step: Array


def deal(replica: Replica, batch: Array) -> tuple[Array, Array]:
    """The requests of one rank in one micro-batch, and the ranks that have any.

    A pipeline keeps one micro-batch in flight for each stage.
    """
    micro_batch = larger(1.0, batch * replica.per_stage)
    return larger(1.0, micro_batch * replica.per_rank), smaller(micro_batch, replica.ranks)


def static(service: Service, batch: Array) -> Timing:
    """Prefill the whole batch, then decode it to the end."""
    replica, request = service.replica, service.request
    size, ranks = deal(replica, batch)
    prefill_load, decode_load = Load(None, size * request.prompt, ranks), Load(size, None, ranks)
    prefill = step_time(replica.costs, request, prefill_load)
    decode = step_time(replica.costs, request, decode_load)
    pipeline_fill = 1 + (smaller(batch, service.settings.pp) - 1) * replica.per_stage
    ttft = prefill.total * pipeline_fill
    tpot = decode.total * request.steps_per_token
    rate = batch / (ttft + request.later_tokens * tpot)
    none = jnp.asarray(0.0)
    return Timing(
        ttft,
        tpot,
        rate,
        batch,
        prefill_load._replace(decoding=none),
        decode_load,
        prefill,
        decode,
        none,
    )


def mix(service: Service, others: Array, prompts: Array, room: Array, ranks: Array) -> Mix:
    """Steps where `others` requests start per step and one that prefills has `prompts` prompts."""
    replica, request = service.replica, service.request
    decoding = others * request.decode_steps
    chunk = smaller(prompts * request.prompt, room)
    prefill_load, decode_load = Load(decoding, chunk, ranks), Load(decoding + 1, None, ranks)
    prefill = step_time(replica.costs, request, prefill_load)
    decode = step_time(replica.costs, request, decode_load)
    stalled = smaller(others * request.prompt / chunk, 1.0)
    mean = decode.total + stalled * (prefill.total - decode.total)
    return Mix(room, prefill_load, decode_load, prefill, decode, mean)


def request_tokens(request: Request) -> Array:
    """The token budget that one request uses over its life."""
    return request.prompt + request.decode_steps * request.verified


def continuous(service: Service, batch: Array) -> Timing:
    """Count the steps of a request's life, and how many of them carry a prompt chunk.

    The counts do not depend on the hardware, so faster hardware never gives a slower answer.
    """
    replica, request = service.replica, service.request
    users, ranks = deal(replica, batch)
    tokens = request_tokens(request)
    decode_tokens = (
        (users - 1) * request.verified * (request.decode_steps / (request.decode_steps + 1))
    )
    room = larger(replica.budget - decode_tokens, replica.budget * (request.prompt / tokens))
    prompt_steps = request.prompt / room
    unhindered = replica.admission_steps + larger(prompt_steps, 1.0) + request.decode_steps

    # The life cannot be shorter than the steps that the budget needs for all users' tokens. The
    # queue's equation is a quadratic that joins this bound to the M/D/1 wait at light load.
    excess = users * tokens * (1 / replica.budget) - unhindered
    collisions = 2 * CLOSED_LOOP_BUNCHING * (users - 1) * prompt_steps * prompt_steps
    waiting = (excess + jnp.sqrt(excess * excess + collisions + TINY)) * 0.5
    per_step = 1 / (unhindered + waiting)

    others = (users - 1) * per_step
    prompts = larger(users * per_step, 1 + others * 0.5)
    steps = mix(service, others, prompts, room, ranks)
    admission = replica.request_overhead + replica.admission_steps * steps.mean_step
    ttft = admission + (larger(prompt_steps, 1.0) + waiting) * steps.prefill_step.total
    tpot = steps.mean_step * request.steps_per_token
    # A life holds every user's prefill. This binds when outputs are only a few tokens.
    prefills = users * steps.prefill_step.total * larger(1 / prompts, prompt_steps)
    ttft = larger(prefills - request.later_tokens * tpot, ttft)
    rate = batch / (ttft + request.later_tokens * tpot)
    return Timing(ttft, tpot, rate, batch, *steps[1:5], jnp.asarray(0.0))


class PrefillSide(NamedTuple):
    """One request's passage through a prefill replica that has no queue."""

    load: Load
    step: StepTime
    ttft: Array
    pack_time: Array  # that the replica is held by one pack of prompts
    busy_time: Array  # per request
    most_rate: Array  # that the decode replica can receive


def prefill_side(service: Service) -> PrefillSide:
    """Prefill a pack of prompts, then send each cache on, every GPU its own shard."""
    prefill, decode, request = service.prefill, service.replica, service.request
    assert prefill is not None
    pack = larger(request.prompt, smaller(PREFILL_PACK, prefill.budget))
    chunk = smaller(pack, prefill.budget)
    load = Load(jnp.asarray(0.0), chunk, prefill.ranks)
    step = step_time(prefill.costs, request, load._replace(decoding=None))
    prefilling = step.total * pack / chunk
    sending = prefill.prompt_bytes / service.transfer_bandwidth
    receiving = decode.prompt_bytes / service.transfer_bandwidth
    prompts = pack * request.per_prompt
    pack_time = larger(prefilling * prefill.per_stage, sending * prompts)
    ttft = prefill.request_overhead + prefilling + larger(sending, receiving)
    busy_time = pack_time / (prompts * prefill.ranks)
    return PrefillSide(load, step, ttft, pack_time, busy_time, decode.ranks / receiving)


def disaggregated(service: Service, batch: Array) -> Timing:
    """One replica decodes `batch` requests, fed by as many prefill replicas as that takes."""
    replica, request = service.replica, service.request
    prefill = prefill_side(service)
    size, ranks = deal(replica, batch)
    load = Load(size, None, ranks)
    decode = step_time(replica.costs, request, load)
    tpot = decode.total * request.steps_per_token
    rate = smaller(batch / (larger(1.0, request.later_tokens) * tpot), prefill.most_rate)
    ratio = rate * prefill.busy_time
    return Timing(prefill.ttft, tpot, rate, batch, prefill.load, load, prefill.step, decode, ratio)
