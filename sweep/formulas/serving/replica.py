"""All that can be known of a deployment before its load is chosen."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import ENDLESS, TINY, given, larger, over, round_down, smaller
from sweep.formulas.fusion import together
from sweep.formulas.records import DISAGGREGATED, STATIC, Features, Point, Settings
from sweep.formulas.step.memory import cache_bytes, cache_capacity, fixed_state_bytes, weight_bytes
from sweep.formulas.step.overheads import front_end
from sweep.formulas.step.pool import Pool, decode_pool, is_valid, prefill_pool
from sweep.formulas.step.roofline import Costs, costs
from sweep.formulas.traffic.request import Request, request

DECODE_STEP_TOKENS = 2048.0
"""A replica that never prefills keeps activations for at most this many, as SGLang's does."""


class Memory(NamedTuple):
    """Bytes on a replica's fullest GPU, and the requests that they allow."""

    weights: Array
    capacity: Array  # for the cache
    shared: Array  # the prefix of all requests
    sequence: Array  # at the mean length of those in flight
    prompt: Array
    holds_longest: Array
    sequences: Array  # over all ranks, unrounded
    cap: Array  # whole sequences on each rank


class Replica(NamedTuple):
    """A pool of GPUs with a model on it."""

    pool: Pool
    costs: Costs
    memory: Memory
    valid: Array
    gpus: Array
    per_stage: Array
    per_rank: Array
    request_overhead: Array
    token_cap: Array  # the most requests that max_batched_tokens lets decode
    batch_cap: Array

    @property
    def max_batched_tokens(self) -> Array:
        """Tokens per step and rank."""
        return self.pool.engine.max_batched_tokens

    @property
    def ranks(self) -> Array:
        """The groups that the sequences are dealt out to."""
        return self.pool.layout.ranks

    def admission_steps(self, others: Array) -> Array:
        """The steps that pass before a request is scheduled, beside `others` on its rank."""
        engine = self.pool.engine
        steps = engine.admission_steps + engine.rank_gathering_steps * (1 - self.per_rank)
        return steps + engine.gathering_steps * jnp.sqrt(others + 1e-6)

    def unscheduled_steps(self, others: Array) -> Array:
        """`admission_steps` for a queue that itself counts half of the step under way."""
        return larger(self.admission_steps(others) - 0.5, 0)


class Deployment(NamedTuple):
    """A point, ready to be served at any load."""

    settings: Settings
    request: Request
    replica: Replica
    prefill: Replica | None
    transfer_bandwidth: Array
    context_fits: Array
    # For Poisson arrivals, `solver.deploy` adds these.
    matched_odds: Array | None = None  # load / (1 - load) of a matched prefill pool
    saturation: Array | None = None  # the request rate of a closed loop at the largest batch


def prepare(point: Point, features: Features) -> Deployment:
    """Do the work that does not depend on the load, once."""
    settings, asked = point.settings, together(request(point, features.varying))
    pool, prefill = decode_pool(point), None
    network = pool.gpu.network_bandwidth
    if point.prefill:
        other, prompt = prefill_pool(point), asked.input_tokens
        lengths = prompt, prompt, larger(asked.longest - asked.output_tokens, prompt)
        memory = _memory(point, other, asked, other.engine.max_batched_tokens, *lengths)
        prefill = _replica(point, other, asked, memory, features)
        network = smaller(network, other.gpu.network_bandwidth)
    step = pool.engine.max_batched_tokens
    step = jnp.where(settings.serving == DISAGGREGATED, smaller(step, DECODE_STEP_TOKENS), step)
    held = jnp.where(settings.serving == STATIC, asked.final_length, asked.running_length)
    memory = _memory(point, pool, asked, step, held, asked.final_length, asked.longest)
    return Deployment(
        settings=settings,
        request=asked,
        replica=_replica(point, pool, asked, memory, features),
        prefill=prefill,
        transfer_bandwidth=given(settings.kv_transfer_bandwidth, network),
        context_fits=asked.longest <= point.model.context,
    )


def _memory(
    point: Point, pool: Pool, asked: Request, step: Array, held: Array, final: Array, longest: Array
) -> Memory:
    model, engine = point.model, pool.engine
    state, shared = fixed_state_bytes(model, pool), cache_bytes(model, pool, asked.shared)
    capacity = cache_capacity(model, pool, step)

    def own(tokens: Array) -> Array:
        return cache_bytes(model, pool, tokens - asked.shared)

    reserved = own(jnp.where(engine.reserves_output > 0, final, held))
    per_rank = over(capacity - shared, larger(reserved + state, TINY))
    if model.state:
        for_states = capacity * engine.state_share
        apart = smaller(
            for_states / larger(state, 1.0),
            (capacity - for_states - shared) / larger(reserved, 1.0),
        )
        per_rank = jnp.where(engine.state_share * state > 0, apart, per_rank)
    per_rank = larger(per_rank, 1.0)
    return Memory(
        weights=weight_bytes(model, pool),
        capacity=capacity,
        shared=shared,
        sequence=own(held) + state,
        prompt=own(asked.input_tokens) + state,
        holds_longest=cache_bytes(model, pool, longest) + state <= capacity,
        sequences=per_rank * pool.layout.ranks,
        cap=round_down(per_rank) * pool.layout.ranks,
    )


def _replica(
    point: Point, pool: Pool, asked: Request, memory: Memory, features: Features
) -> Replica:
    settings, engine, layout = point.settings, pool.engine, pool.layout
    by_tokens = jnp.floor(engine.max_batched_tokens / asked.verified) * layout.pp * layout.ranks
    token_cap = jnp.where(settings.serving == STATIC, ENDLESS, by_tokens)
    most = given(settings.max_batch_size, engine.max_batch_size * layout.ranks)
    return Replica(
        pool=pool,
        costs=together(costs(point.model, pool, features.overlap)),
        memory=memory,
        valid=is_valid(point.model, pool),
        gpus=layout.tp * layout.pp,
        per_stage=1 / layout.pp,
        per_rank=1 / layout.ranks,
        request_overhead=front_end(pool, asked.input_tokens),
        token_cap=token_cap,
        batch_cap=larger(smaller(most, token_cap), 1.0),
    )
