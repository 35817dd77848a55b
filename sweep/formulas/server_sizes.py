"""The sizes that a prediction assumed, which its launch command must therefore give."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import is_set, smaller
from sweep.formulas.records import Features, Point
from sweep.formulas.serving.replica import prepare
from sweep.formulas.step.memory import MemoryShares, memory_shares
from sweep.formulas.step.routing import experts_per_gpu


class ServerSizes(NamedTuple):
    """Of the replica that decodes."""

    max_batched_tokens: Array  # on each attention rank
    max_batch: Array  # over all ranks
    expert_slots: Array  # over all GPUs
    shares: MemoryShares


def server_sizes(point: Point, features: Features) -> ServerSizes:
    """Those of one point."""
    replica, experts = prepare(point, features).replica, point.model.experts
    pool, memory = replica.pool, replica.memory
    slots = experts_per_gpu(experts, pool) * pool.layout.expert_groups if experts else jnp.zeros(())
    user_set = is_set(point.settings.memory_utilization)
    return ServerSizes(
        max_batched_tokens=replica.max_batched_tokens,
        max_batch=smaller(memory.cap, replica.batch_cap),
        expert_slots=slots,
        shares=memory_shares(pool, memory.weights, memory.capacity, user_set),
    )
