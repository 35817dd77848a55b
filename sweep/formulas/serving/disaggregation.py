"""What disaggregated serving has under any arrivals: the prefill pool's steps and the hand-off."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import TINY, given, is_set, larger, smaller
from sweep.formulas.records import Settings
from sweep.formulas.serving.replica import Deployment, Replica
from sweep.formulas.serving.timing import Step, step
from sweep.formulas.step.roofline import Load

IDLEST_ODDS = 0.01
"""Odds are load / (1 - load). A TTFT SLO that only an idler prefill pool meets counts as missed."""


class Workers(NamedTuple):
    """The replicas of each pool. Where none are given, the pools are matched to the same rate."""

    given: Array
    prefill: Array
    decode: Array


def workers(settings: Settings) -> Workers:
    """One of each stands in where none are given."""
    return Workers(
        given=is_set(settings.prefill_workers),
        prefill=given(settings.prefill_workers, 1.0),
        decode=given(settings.decode_workers, 1.0),
    )


def prefill_replica(deployment: Deployment) -> Replica:
    """That of a deployment which is known to have one."""
    assert deployment.prefill is not None
    return deployment.prefill


class Transfer(NamedTuple):
    """The seconds that one request's KV cache takes from pool to pool, when nothing queues."""

    sending: Array  # of a prefill rank's links
    receiving: Array  # of a decode rank's links
    delay: Array  # from the end of the prefill until the decode pool has the request


def transfer(deployment: Deployment, sent_bytes: Array, received_bytes: Array) -> Transfer:
    """delay = handoff_overhead + transfer_exposed x the slower side's bytes / bandwidth.

    Bytes are for one GPU of each pool, since every GPU moves its own shard.
    """
    pool = deployment.replica.pool
    sending = sent_bytes / deployment.transfer_bandwidth
    receiving = larger(received_bytes / deployment.transfer_bandwidth, TINY)
    overhead = pool.engine.handoff_overhead * pool.scales.overhead_scale
    exposed = pool.engine.transfer_exposed * larger(sending, receiving)
    return Transfer(sending, receiving, overhead + exposed)


class Handoff(NamedTuple):
    """What the mean request's TTFT has besides its prefill, when nothing queues."""

    seconds: Array  # in the front end and the transfer
    steps: Array  # of the decode pool
    sending: Array  # seconds of a prefill rank's links
    max_rate: Array  # the requests per second that a decode replica can receive


def handoff(deployment: Deployment) -> Handoff:
    """That of the mean prompt."""
    prefill, decode = prefill_replica(deployment), deployment.replica
    moved = transfer(deployment, prefill.memory.prompt, decode.memory.prompt)
    return Handoff(
        seconds=prefill.request_overhead + moved.delay,
        steps=decode.pool.engine.handoff_steps,
        sending=moved.sending,
        max_rate=decode.ranks / moved.receiving,
    )


def decode_pool_steps(deployment: Deployment) -> Array:
    """The steps for which a request holds room in the decode pool: at least one token's."""
    return larger(1.0, deployment.request.later_tokens) * deployment.request.steps_per_token


def prefill_room(deployment: Deployment) -> Array:
    """The tokens of a busy prefill rank's step."""
    prefill = prefill_replica(deployment)
    gathered = larger(deployment.request.prompt, prefill.pool.engine.prefill_pack)
    return smaller(gathered, prefill.max_batched_tokens)


def prefill_step(deployment: Deployment, chunk: Array, ranks: Array) -> Step:
    """A step of the prefill pool in which `ranks` each have `chunk` tokens."""
    timed = step(prefill_replica(deployment), deployment, Load(None, chunk, ranks))
    return timed._replace(load=Load(jnp.zeros(()), chunk, ranks))


def prefill_hold(deployment: Deployment, computing: Array) -> Array:
    """The seconds for which a prompt holds a busy prefill rank: its GPUs, or else its links."""
    speed = prefill_replica(deployment).pool.engine.prefill_speed
    return larger(computing / speed, handoff(deployment).sending)
