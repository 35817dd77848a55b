"""All that can be known of a deployment before its load is chosen."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import ENDLESS, TINY, given, larger, over, pick, round_down, smaller
from sweep.formulas.fusion import together
from sweep.formulas.records import CLOSED, DISAGGREGATED, STATIC, Features, Point, Settings
from sweep.formulas.serving.contexts import Contexts, Store, contexts, store
from sweep.formulas.serving.full_cache import Filling, Sizes, filling, full_share, shut_out
from sweep.formulas.step.memory import (
    cache_bytes,
    cache_capacity,
    fixed_state_bytes,
    held_state_bytes,
    weight_bytes,
)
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
    filling: Filling
    cap: Array  # whole sequences on each rank
    steady_cap: Array  # those of them that run without preemption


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
    batch_cap: Array  # the same, within the engine's cap on requests at once

    @property
    def max_batched_tokens(self) -> Array:
        """Tokens per step and rank."""
        return self.pool.engine.max_batched_tokens

    @property
    def ranks(self) -> Array:
        """The groups that the sequences are dealt out to."""
        return self.pool.layout.ranks

    @property
    def largest_batch(self) -> Array:
        """That which "max" may reach in a closed loop."""
        return smaller(self.memory.steady_cap, self.batch_cap)

    def running(self, users: Array) -> Array:
        """The mean number of these that the engine's cap and the cache let in. The others queue."""
        admitted = smaller(users, self.batch_cap)
        fitting = larger(admitted - shut_out(self.memory.filling, admitted), smaller(admitted, 1.0))
        return smaller(fitting, self.memory.cap)

    def preemptions(self, users: Array) -> Array:
        """Those of each request, if so many users would hold room in the cache."""
        cache = self.memory.filling
        return cache.preemptions * full_share(cache, smaller(users, self.batch_cap))

    def ranks_with_work(self, others: Array) -> Array:
        """The step's tokens over those of one rank, which has a request and `others`.

        Every other rank has as many others, so a lone request keeps one rank at work, and a crowd
        all.
        """
        return (1 + others * self.ranks) / (1 + others)

    def admission_steps(self, others: Array, ranks: Array) -> Array:
        """The steps that pass before a request is scheduled, beside `others` on its rank, while so
        many `ranks` have work."""
        engine = self.pool.engine
        steps = engine.admission_steps + engine.rank_gathering_steps * (ranks - 1) * self.per_rank
        return steps + engine.gathering_steps * jnp.sqrt(others + 1e-6)

    def unscheduled_steps(self, others: Array) -> Array:
        """`admission_steps` for a queue that itself counts half of the step under way."""
        return larger(self.admission_steps(others, self.ranks_with_work(others)) - 0.5, 0)


class Places(NamedTuple):
    """The requests that a replica can run at once, and the requests per second that they give."""

    number: Array
    rate: Array  # with all of them taken, if none were preempted
    full_rate: Array  # with a queue that never empties
    saturation: Array  # in a closed loop at batch_size = "max"
    uncrowded: Array  # the share of its time that does not grow with the number who decode


class Extreme(NamedTuple):
    """What holds if all requests find their context in the prefix cache, or if none does."""

    prefill_seconds: Array
    places: Places | None


class Edge(NamedTuple):
    """Where the prefix cache gives out."""

    batch: Array
    load: Array  # users, or requests per second


class Deployment(NamedTuple):
    """A point, ready to be served at any load."""

    settings: Settings
    request: Request
    replica: Replica
    prefill: Replica | None
    transfer_bandwidth: Array
    context_fits: Array
    supported: Array
    contexts: Contexts | None  # where the prefix cache is modelled; `request` is then a warm one
    store: Store | None
    # For Poisson arrivals, `deploy` adds these.
    matched_odds: Array | None = None  # load / (1 - load) of a matched prefill pool
    places: Places | None = None
    # And these for the prefix cache.
    extremes: tuple[Extreme, Extreme] | None = None  # warm and cold
    cliff: Edge | None = None  # in a closed loop
    peak: Edge | None = None  # under Poisson arrivals


def prepare(point: Point, features: Features) -> Deployment:
    """Do the work that does not depend on the load, once."""
    settings, reused = point.settings, point.reuse and contexts(point, features.varying)
    asked = reused.requests.warm if reused else request(point, features.varying)
    # Slopes do not read `longest`. With it, their loop would differ from that of the values, and
    # XLA would share none of the work that follows.
    asked = together(asked._replace(longest=jnp.zeros(())))._replace(longest=asked.longest)
    pool, prefill = decode_pool(point), None
    network = pool.gpu.network_bandwidth
    if point.prefill:
        other, prompt = prefill_pool(point), asked.input_tokens
        longest = larger(asked.longest - asked.output_tokens, prompt)
        held = asked._replace(running_length=prompt, final_length=prompt, longest=longest)
        memory = _memory(point, other, held, other.engine.max_batched_tokens)
        prefill = _replica(point, other, asked, memory, features)
        network = smaller(network, other.gpu.network_bandwidth)
    step = pool.engine.max_batched_tokens
    step = jnp.where(settings.serving == DISAGGREGATED, smaller(step, DECODE_STEP_TOKENS), step)
    memory = _memory(point, pool, asked, step)
    context = given(settings.max_context, point.model.context)
    replica = _replica(point, pool, asked, memory, features)
    return Deployment(
        settings=settings,
        request=asked,
        replica=replica,
        prefill=prefill,
        transfer_bandwidth=given(settings.kv_transfer_bandwidth, network),
        context_fits=(asked.longest <= context) & (context <= point.model.context),
        supported=point.supported,
        contexts=reused,
        store=reused and together(_store(point, reused, replica, prefill)),
    )


def _store(point: Point, of: Contexts, replica: Replica, prefill: Replica | None) -> Store:
    """That of the pool which prefills. A prefill pool sees no outputs."""

    def of_pool(own: Replica, outputs: Array | float) -> Store:
        room = own.memory.capacity - own.memory.shared
        if point.model.state:  # An engine may keep states apart, and leave part of the room empty.
            filled = own.memory.filling.sequences * own.per_rank * own.memory.sequence
            room = jnp.where(point.model.state.layers > 0, smaller(room, filled), room)
        return store(point, own.pool, of, of.own_tokens + outputs, larger(room, 1.0))

    aggregated = of_pool(replica, point.settings.output_tokens)
    if prefill is None:
        return aggregated
    return pick(point.settings.serving == DISAGGREGATED, of_pool(prefill, 0.0), aggregated)


def _memory(point: Point, pool: Pool, asked: Request, step: Array) -> Memory:
    model, engine, ranks = point.model, pool.engine, pool.layout.ranks
    state, shared = held_state_bytes(model, pool), cache_bytes(model, pool, asked.shared)
    capacity = cache_capacity(model, pool, step, point.settings.max_context)

    def own(tokens: Array) -> Array:
        return cache_bytes(model, pool, tokens - asked.shared)

    static = point.settings.serving == STATIC
    # A request has its final size from the start. With `|`, XLA repeats this for the slopes.
    whole = jnp.where(static, 1.0, engine.reserves_output) > 0
    length = jnp.where(whole, asked.final_length, asked.running_length)
    deviation = jnp.where(whole, asked.final_deviation, asked.running_deviation)
    reserved, prompt, final = own(length), own(asked.input_tokens), own(asked.final_length)
    per_rank = over(capacity - shared, larger(reserved + state, TINY))
    if model.state:
        for_states = capacity * engine.state_share
        apart = smaller(
            for_states / larger(state, 1.0),
            (capacity - for_states - shared) / larger(reserved, 1.0),
        )
        per_rank = jnp.where(engine.state_share * state > 0, apart, per_rank)
    per_rank = larger(per_rank, 1.0)
    sizes = Sizes(
        admitted=larger(jnp.where(whole, final, prompt) + state, 1.0),
        mean=larger(reserved + state, 1.0),
        deviation=own(length + deviation) - reserved,
        final=larger(final + state, 1.0),
    )
    fills = filling(asked, sizes, per_rank, ranks)
    longest = larger(asked.longest, point.settings.max_context)
    return Memory(
        weights=weight_bytes(model, pool),
        capacity=capacity,
        shared=shared,
        sequence=jnp.where(static, final, own(asked.running_length)) + state,
        prompt=prompt + fixed_state_bytes(model, pool),
        holds_longest=cache_bytes(model, pool, longest) + state <= capacity,
        filling=fills,
        cap=round_down(per_rank) * ranks,
        steady_cap=round_down(fills.steady / ranks + 1e-4) * ranks,
    )


def _replica(
    point: Point, pool: Pool, asked: Request, memory: Memory, features: Features
) -> Replica:
    settings, engine, layout = point.settings, pool.engine, pool.layout
    dispatched = jnp.where(layout.exchanges > 0, engine.dispatch_tokens, ENDLESS)
    step_tokens = smaller(engine.max_batched_tokens, dispatched)
    by_tokens = jnp.floor(step_tokens / asked.verified) * layout.pp * layout.ranks
    token_cap = jnp.where(settings.serving == STATIC, ENDLESS, by_tokens)
    # A server for a given number of users is started with room for them.
    asked_for = jnp.where(settings.arrivals == CLOSED, settings.batch_size, 0.0)
    most = given(settings.max_batch_size, larger(engine.max_batch_size * layout.ranks, asked_for))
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
