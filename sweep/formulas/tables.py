"""Step times and cache sizes at fixed knots, for a replay to interpolate between.

A step's time is that of its sequences and tokens with no context, plus what each context adds.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sweep.formulas.memory import cache_bytes, fixed_state_bytes
from sweep.formulas.records import Features, Point
from sweep.formulas.request import Request, reach
from sweep.formulas.serving.replica import Deployment, Replica, prepare
from sweep.formulas.serving.split import Handoff, handoff, prefill_room
from sweep.formulas.step import Load, step_time

KNOTS = np.unique(np.r_[0, np.rint(np.geomspace(1, 2**24, 193))]).astype(np.float32)


class Tables(NamedTuple):
    """One attention rank of a replica. The first five fields are over KNOTS."""

    decoding: Array  # seconds, by sequences
    mixed: Array  # seconds, by sequences and prompt tokens
    per_sequence: Array  # seconds that a decoding sequence adds, by its length
    per_token: Array  # seconds that a prompt token adds, by its place
    cache: Array  # bytes, by length
    capacity: Array
    budget: Array
    most_running: Array
    reserves_output: Array
    ranks: Array
    stages: Array
    duty: Array


class Replayed(NamedTuple):
    """All that a replay needs of a point."""

    decode: Tables
    prefill: Tables | None
    handoff: Handoff | None
    transfer_bandwidth: Array
    transfer_exposed: Array
    front_end: Array  # seconds, at the mean prompt
    per_prompt_token: Array
    admission_steps: Array  # by the others that are running
    verified: Array
    steps_per_token: Array
    shared: Array


def replayed(point: Point, features: Features) -> Replayed:
    """Tabulate a point that has one serving mode."""
    deployment = prepare(point, features)
    request, replica, prefill = deployment.request, deployment.replica, deployment.prefill
    front = prefill or replica
    prefills = None
    if prefill:
        budget = jnp.maximum(
            prefill_room(deployment),
            jnp.minimum(request.longest * features.varying, prefill.budget),
        )
        prefills = _tables(point, deployment, prefill)._replace(
            budget=budget, duty=prefill.pool.engine.prefill_speed
        )
    return Replayed(
        decode=_tables(point, deployment, replica),
        prefill=prefills,
        handoff=handoff(deployment) if prefill else None,
        transfer_bandwidth=deployment.transfer_bandwidth,
        transfer_exposed=replica.pool.engine.transfer_exposed,
        front_end=front.request_overhead,
        per_prompt_token=front.pool.engine.prompt_token_overhead * front.pool.scales.overhead_scale,
        admission_steps=replica.admission_steps(jnp.asarray(KNOTS)),
        verified=jnp.asarray(request.verified),
        steps_per_token=request.steps_per_token,
        shared=request.shared,
    )


def _tables(point: Point, deployment: Deployment, replica: Replica) -> Tables:
    model, request, one = point.model, deployment.request, jnp.ones(())

    def at(length: Array) -> Request:
        phase = (length, one)
        return request._replace(
            reaches=tuple(reach(kind, phase, phase) for kind in model.attention)
        )

    def seconds(length: Array, decoding: Array | None, chunk: Array | None) -> Array:
        others = 0.0 if decoding is None else jnp.maximum(decoding - (chunk is None), 0)
        ranks = (1 + others * replica.ranks) / (1 + others)
        return step_time(replica.costs, at(length), Load(decoding, chunk, ranks)).total

    chunk = jnp.minimum(request.prompt, replica.budget)
    by_sequence = jax.vmap(lambda length: seconds(length, 64 * one, None))(KNOTS) / 64
    by_token = jax.vmap(lambda length: seconds(length, None, chunk))(KNOTS) / chunk
    own = jnp.maximum(KNOTS - request.shared, 0)
    return Tables(
        decoding=jax.vmap(lambda n: seconds(0 * one, jnp.maximum(n, 1), None))(KNOTS),
        mixed=jax.vmap(lambda n: jax.vmap(lambda k: seconds(0 * one, n, jnp.maximum(k, 1)))(KNOTS))(
            KNOTS
        ),
        per_sequence=by_sequence - by_sequence[0],
        per_token=by_token - by_token[0],
        cache=cache_bytes(model, replica.pool, own) + fixed_state_bytes(model, replica.pool),
        capacity=replica.memory.capacity - replica.memory.shared,
        budget=replica.budget,
        most_running=replica.batch_cap * replica.per_rank * replica.per_stage,
        reserves_output=replica.pool.engine.reserves_output,
        ranks=replica.ranks,
        stages=replica.pool.layout.pp,
        duty=one,
    )
