"""Bytes on the fullest GPU of a replica."""

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import clipped, given, is_set, larger, smaller
from sweep.formulas.records import ACTIVATION, Model
from sweep.formulas.step.operations import input_projection_weights, router_weights, state_bytes
from sweep.formulas.step.pool import Pool
from sweep.formulas.step.routing import experts_per_gpu

MAX_SAMPLED = 1024.0
MAX_RESERVE = 0.25
"""Of the memory. An engine for a chip with little of it would keep smaller buffers (assumed)."""


def _layer_share(model: Model, pool: Pool) -> Array:
    """The layers of the longest pipeline stage, and the draft head, over those of the model."""
    layers = jnp.ceil(model.layers / pool.layout.pp)
    if model.drafter:
        layers += (model.drafter.tokens > 0) * clipped(
            model.drafter.stored_layers, 1.0, model.drafter.tokens
        )
    return layers / model.layers


def _padded(size: Array, tile: Array) -> Array:
    """The factor by which whole tiles exceed a size."""
    return jnp.ceil(size / tile) * tile / larger(size, 1e-3)


def weight_bytes(model: Model, pool: Pool) -> Array:
    """All weights, read in a step or not. Norms and routers are whole on every GPU."""
    layout = pool.layout
    layers = (
        input_projection_weights(model, layout) * model.mixer_in.width
        + model.mixer_out.total * model.mixer_out.width / layout.head_split
        + model.small_weights * ACTIVATION
    )
    for attention in model.attention:
        absorbed = (
            attention.layers * attention.absorbed_weights * (model.mixer_in.width < ACTIVATION)
        )
        layers += absorbed * ACTIVATION / layout.head_split
    if mlp := model.mlp:
        layers += mlp.weights.total * mlp.weights.width / layout.dense_split
    if experts := model.experts:
        held = experts_per_gpu(experts, pool) / larger(experts.number, 1)
        sliced = layout.expert_groups / layout.tp
        tile = pool.engine.expert_tile
        padding = _padded(experts.width * sliced, tile) * _padded(experts.hidden, 2 * tile)
        padding = jnp.where((experts.weights.width < 1) & (tile > 1), padding, 1.0)
        layers += experts.weights.total * experts.weights.width * held * sliced * padding
        layers += router_weights(experts, model) * ACTIVATION
    # The first stage holds the embeddings and the last the logits; one stage may tie them.
    table, logits = model.table_weights * ACTIVATION, model.logits.total * model.logits.width
    ends = jnp.where(layout.pp > 1, larger(table, logits), table + (1 - model.tied) * logits)
    vision = model.vision_weights * ACTIVATION / layout.head_split
    return layers * _layer_share(model, pool) + ends / layout.dense_split + vision


def cache_bytes(model: Model, pool: Pool, tokens: Array) -> Array:
    """The cache of one sequence of `tokens`. A windowed layer holds one window."""
    size = jnp.zeros(())
    for attention in model.attention:
        entries = smaller(tokens / attention.compression, attention.kept)
        split = pool.layout.cache_split(attention)
        size += entries * (attention.cached_layers * attention.entry_bytes / split)
        if indexer := attention.indexer:
            split /= pool.layout.kv_split(attention)  # Every head reads the same index keys.
            size += tokens * (
                indexer.cached_layers * indexer.key_bytes / indexer.compression / split
            )
    return size * _layer_share(model, pool)


def fixed_state_bytes(model: Model, pool: Pool) -> Array:
    """One sequence's recurrent state, whatever its length."""
    state = state_bytes(model.state, pool) if model.state else jnp.zeros(())
    return state * _layer_share(model, pool)


def held_state_bytes(model: Model, pool: Pool) -> Array:
    """The engine's slots for a request's state, and a copy to go back to for each draft token."""
    copies = pool.engine.state_slots + (model.drafter.tokens if model.drafter else 0.0)
    return copies * fixed_state_bytes(model, pool)


def _index_workspace(model: Model, pool: Pool, max_context: Array, free: Array) -> Array | float:
    """Sparse MLA gathers keys in a buffer that is sized for the longest context. Unless that is
    given, it is the most at which the buffer and one request's cache both fit into `free`."""
    indexed = [a.indexer.layers * a.latent for a in model.attention if a.indexer]
    if not indexed:
        return 0.0
    context = given(max_context, model.context)
    whole = pool.engine.index_workspace * context * (sum(indexed) > 0)
    fitting = clipped(free / (whole + cache_bytes(model, pool, context) + 1), 0.0, 1.0)
    return whole * jnp.where(is_set(max_context), 1.0, fitting)


def cache_capacity(model: Model, pool: Pool, step_tokens: Array, max_context: Array) -> Array:
    """What the weights and the engine leave for the cache; negative if it would not start."""
    engine, layout = pool.engine, pool.layout
    capacity = pool.memory_capacity
    # The widest tensors of a step: the residual stream, and the inside of a feed-forward block.
    elements = model.hidden * model.streams
    if mlp := model.mlp:
        elements += mlp.width / larger(mlp.layers, 1) * layout.ranks / layout.tp
    if experts := model.experts:
        elements += experts.top_k * experts.width * layout.ranks / layout.tp
    per_token = engine.activation_copies * elements * ACTIVATION
    reserve = (
        engine.memory_reserve
        + engine.margin
        + engine.logit_bytes * model.vocabulary * smaller(engine.max_batch_size, MAX_SAMPLED)
        + engine.vision_reserve * (model.vision_weights > 0)
        + engine.parallel_reserve * (layout.tp > 1)
        + engine.rank_reserve * (layout.ranks > 1)
        + step_tokens * (per_token + engine.token_margin * layout.ranks)
    )
    usable = capacity * engine.memory_utilization - smaller(reserve, MAX_RESERVE * capacity)
    free = usable - weight_bytes(model, pool)
    free -= _index_workspace(model, pool, max_context, free)
    return smaller(free, free * engine.free_share)


def free_share(pool: Pool, cache: Array) -> Array:
    """Of what is free after loading, the share that a cache takes at `memory_utilization`."""
    unused = (1 - pool.engine.memory_utilization) * pool.memory_capacity
    return cache / larger(cache + unused, 1.0)
