"""Step times and cache sizes at fixed knots, for the simulation to interpolate between.

A step's time is that of its sequences and tokens with no context, plus what each context adds.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sweep.formulas.arithmetic import larger, smaller
from sweep.formulas.records import CACHE_AWARE, Features, Point
from sweep.formulas.serving.contexts import Store, Tiers
from sweep.formulas.serving.disaggregation import Transfer, handoff, prefill_room, transfer
from sweep.formulas.serving.replica import Deployment, Replica, prepare
from sweep.formulas.step.memory import cache_bytes, fixed_state_bytes, held_state_bytes
from sweep.formulas.step.overheads import front_end
from sweep.formulas.step.roofline import Load, step_time
from sweep.formulas.traffic.request import reach

KNOTS = np.unique(np.r_[0, np.rint(np.geomspace(1, 2**24, 193))]).astype(np.float32)
TYPICAL_BATCH = 64.0
"""The batch in which the cost of a sequence's context is measured."""


class RankTables(NamedTuple):
    """One attention rank of a replica. The first six fields are over KNOTS."""

    decoding: Array  # seconds, by sequences
    mixed: Array  # seconds, by sequences and prompt tokens
    per_sequence: Array  # seconds that a decoding sequence adds, by its length
    per_step: Array  # and that a step adds once, since few sequences do not fill the GPU
    per_token: Array  # seconds that a prompt token adds, by its place
    cache: Array  # bytes, by length
    host_time: Array  # the least that a step with a prompt takes; `mixed` is the GPU's own time
    capacity: Array
    max_batched_tokens: Array
    max_running: Array
    reserves_output: Array
    ranks: Array
    stages: Array
    speed: Array  # while requests wait, relative to the steps' times


class CacheTables(NamedTuple):
    """The prefix cache of one attention rank. Every token of it has the mean size."""

    tokens: Tiers  # in each tier and the faster ones together
    load_seconds: Tiers  # of a token
    is_followed: Array  # by the router


class Tables(NamedTuple):
    """All that the simulation needs of a point."""

    decode: RankTables
    prefill: RankTables | None
    transfer: Transfer | None  # by the length of the prompt
    front_end: Array  # seconds, by the length of the prompt
    unscheduled_steps: Array  # that add to the TTFT, by the others that are running
    verified: Array
    steps_per_token: Array
    step_variance: Array  # of the steps that a request takes, over their mean
    shared_prefix: Array
    cache: CacheTables | None


def tabulate(point: Point, features: Features) -> Tables:
    """The tables of a point that has one serving mode."""
    deployment, knots = prepare(point, features), jnp.asarray(KNOTS)
    if deployment.contexts:  # Most of the tokens that are computed belong to misses.
        deployment = deployment._replace(request=deployment.contexts.requests.cold)
    request, replica, prefill = deployment.request, deployment.replica, deployment.prefill
    tables = Tables(
        decode=_rank_tables(point, deployment, replica),
        prefill=None,
        transfer=None,
        front_end=front_end((prefill or replica).pool, knots),
        unscheduled_steps=replica.unscheduled_steps(knots),
        verified=jnp.asarray(request.verified),
        steps_per_token=request.steps_per_token,
        step_variance=jnp.zeros(()) if request.step_variance is None else request.step_variance,
        shared_prefix=request.shared,
        cache=deployment.store and _cache_tables(point, deployment.store),
    )
    if prefill is None:
        return tables
    room = prefill_room(deployment)
    if features.varying:  # A long prompt is taken whole, however few short ones are gathered.
        room = larger(room, smaller(request.longest, prefill.max_batched_tokens))

    def moved(side: Replica) -> Array:
        own = cache_bytes(point.model, side.pool, larger(knots - request.shared, 0.0))
        return own + fixed_state_bytes(point.model, side.pool)

    prefills = _rank_tables(point, deployment, prefill)
    return tables._replace(
        prefill=prefills._replace(max_batched_tokens=room, speed=prefill.pool.engine.prefill_speed),
        transfer=transfer(deployment, moved(prefill), moved(replica)),
        unscheduled_steps=jnp.full_like(knots, handoff(deployment).steps),
    )


def _cache_tables(point: Point, store: Store) -> CacheTables:
    return CacheTables(
        tokens=Tiers(*(contexts * store.tokens for contexts in store.held)),
        load_seconds=Tiers(*(seconds / store.tokens for seconds in store.load_seconds)),
        is_followed=point.settings.routing == CACHE_AWARE,
    )


def _rank_tables(point: Point, deployment: Deployment, replica: Replica) -> RankTables:
    model, request = point.model, deployment.request
    zero, one = jnp.zeros(()), jnp.ones(())

    def seconds(context: Array, load: Load) -> Array:
        phase = (context, one)
        reaches = tuple(reach(kind, phase, phase) for kind in model.attention)
        return step_time(replica.costs, request._replace(reaches=reaches), load).on_gpu

    def decoding(sequences: Array, context: Array = zero) -> Array:
        sequences = larger(sequences, 1.0)
        return seconds(context, Load(sequences, None, replica.ranks_with_work(sequences - 1)))

    def mixed(sequences: Array, chunk: Array) -> Array:
        load = Load(sequences, larger(chunk, 1.0), replica.ranks_with_work(sequences))
        return seconds(zero, load)

    batch, chunk = TYPICAL_BATCH * one, smaller(request.prompt, replica.max_batched_tokens)
    knots = jnp.asarray(KNOTS)
    lone, many = (jax.vmap(decoding, (None, 0))(sequences, knots) for sequences in (one, batch))
    per_sequence = (many - many[0] - (lone - lone[0])) / (batch - 1)
    by_token = jax.vmap(lambda place: seconds(place, Load(None, chunk, one)))(knots) / chunk
    own = larger(knots - request.shared, 0.0)
    return RankTables(
        decoding=jax.vmap(decoding)(knots),
        mixed=jax.vmap(jax.vmap(mixed, (None, 0)), (0, None))(knots, knots),
        per_sequence=per_sequence,
        per_step=lone - lone[0] - per_sequence,
        per_token=by_token - by_token[0],
        cache=cache_bytes(model, replica.pool, own) + held_state_bytes(model, replica.pool),
        host_time=replica.costs.host_time,
        capacity=replica.memory.capacity - replica.memory.shared,
        max_batched_tokens=replica.max_batched_tokens,
        max_running=replica.batch_cap * replica.per_rank * replica.per_stage,
        reserves_output=replica.pool.engine.reserves_output,
        ranks=replica.ranks,
        stages=replica.pool.layout.pp,
        speed=one,
    )
