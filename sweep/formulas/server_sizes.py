"""The sizes that a prediction assumed, which its launch command must therefore give."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import given, larger
from sweep.formulas.records import Features, Point
from sweep.formulas.serving.replica import prepare
from sweep.formulas.step.memory import cache_bytes, free_share
from sweep.formulas.step.routing import experts_per_gpu


class ServerSizes(NamedTuple):
    """Of the replica that decodes."""

    max_batched_tokens: Array  # on each attention rank
    batch_cap: Array  # over all ranks
    cache_cap: Array  # over all ranks
    cache_bytes: Array  # on each GPU
    cache_tokens: Array  # on each attention rank, in requests of the longest context
    expert_slots: Array  # over all GPUs
    free_share: Array
    longest_prompt: Array


def server_sizes(point: Point, features: Features) -> ServerSizes:
    """Those of one point."""
    deployment, experts = prepare(point, features), point.model.experts
    replica, request = deployment.replica, deployment.request
    pool, memory = replica.pool, replica.memory
    slots = experts_per_gpu(experts, pool) * pool.layout.expert_groups if experts else jnp.zeros(())
    context = given(point.settings.max_context, point.model.context)
    token_bytes = cache_bytes(point.model, pool, context) / context
    return ServerSizes(
        max_batched_tokens=replica.max_batched_tokens,
        batch_cap=replica.batch_cap,
        cache_cap=memory.cap,
        cache_bytes=memory.capacity,
        cache_tokens=memory.capacity / larger(token_bytes, 1.0),
        expert_slots=slots,
        free_share=free_share(pool, memory.capacity),
        longest_prompt=request.longest - request.output_tokens,
    )
