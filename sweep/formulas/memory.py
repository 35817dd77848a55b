"""Bytes on the fullest GPU of a replica."""

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import larger, smaller
from sweep.formulas.operations import input_projection_weights, router_weights
from sweep.formulas.pool import Pool
from sweep.formulas.records import ACTIVATION, Model


def _stage_share(model: Model, pool: Pool) -> Array:
    """The share of the layers in the longest pipeline stage."""
    return jnp.ceil(model.layers / pool.settings.pp) / model.layers


def weight_bytes(model: Model, pool: Pool) -> Array:
    """All weights, read in a step or not. Norms and routers are whole on every GPU."""
    tp = pool.settings.tp
    layers = (
        input_projection_weights(model, pool) * model.mixer_in.width
        + model.mixer_out.total * model.mixer_out.width / pool.head_split
        + (model.mlp.total * model.mlp.width + model.routed.total * model.routed.width) / tp
        + (router_weights(model) + model.small_weights) * ACTIVATION
    )
    # The first stage holds the embeddings and the last the logits; one stage may tie them.
    table, logits = model.table_weights * ACTIVATION, model.logits.total * model.logits.width
    ends = jnp.where(pool.settings.pp > 1, larger(table, logits), table + (1 - model.tied) * logits)
    return layers * _stage_share(model, pool) + ends / tp


def sequence_bytes(model: Model, pool: Pool, tokens: Array) -> Array:
    """The cache and state of one sequence of `tokens`. A windowed layer holds one window."""
    full, local = model.full, model.local
    growing = full.cached_layers * (full.cache / pool.kv_split(full) + model.index_cache)
    windowed = local.cached_layers * local.cache / pool.kv_split(local)
    elements = growing * tokens + windowed * smaller(tokens, local.span)
    state = model.state.layers * model.state.bytes / pool.head_split
    return (elements * model.kv_width + state) * _stage_share(model, pool)


def usable_bytes(pool: Pool) -> Array:
    """What the engine leaves for weights and cache."""
    capacity = pool.gpu.memory_capacity * pool.settings.capacity_scale
    return capacity * pool.engine.memory_utilization - pool.engine.memory_reserve
