"""The two steps of a point, operation by operation."""

from collections import OrderedDict
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import larger, smaller
from sweep.formulas.fusion import together
from sweep.formulas.operations import Terms, operations
from sweep.formulas.overheads import communication, fixed_costs
from sweep.formulas.pool import Pool, decode_pool, prefill_pool
from sweep.formulas.records import Features, Model, Point
from sweep.formulas.replica import prepare
from sweep.formulas.solver import solve, timing
from sweep.formulas.step import Costs, quantities, total


class Line(NamedTuple):
    """One operation's part in a step, on one GPU and over all layers."""

    ops: Array
    bytes: Array
    compute_time: Array
    memory_time: Array
    time: Array


class Breakdown(NamedTuple):
    """The parts of a step, and the GPU's rates."""

    rooflines: OrderedDict[str, Line]  # JAX would sort the keys of a plain dict
    communication: dict[str, Array]
    overhead: Array
    peak_flops: Array
    memory_bandwidth: Array


def breakdown(point: Point, features: Features, halvings: Array) -> dict[str, Breakdown]:
    """The prefill step and the decode step of a point that has one serving mode."""
    service, (arrivals,) = prepare(point, features), features.arrivals
    times = timing(service, features, arrivals, solve(service, features, arrivals, halvings).load)
    decode = (decode_pool(point), service.replica.costs)
    prefill = (prefill_pool(point), service.prefill.costs) if service.prefill else decode
    phases = {"prefill": (*prefill, times.prefill_load), "decode": (*decode, times.decode_load)}
    return together(
        {
            phase: _step(point.model, pool, costs, quantities(costs, service.request, load))
            for phase, (pool, costs, load) in phases.items()
        }
    )


def _step(model: Model, pool: Pool, costs: Costs, amounts: Terms) -> Breakdown:
    def amount(terms: Terms) -> Array:
        summed = total(terms, amounts)
        return jnp.zeros(()) if summed is None else summed

    lines = OrderedDict()
    for name, operation in operations(model, pool).items():
        ops, size = amount(operation.ops), amount(operation.bytes)
        compute, memory = ops * operation.op_time, size * operation.byte_time
        time = larger(compute, memory) + pool.engine.overlap_loss * smaller(compute, memory)
        lines[name] = Line(ops, size, compute, memory, time)
    sent = {name: amount(terms) for name, terms in communication(model, pool).items()}
    sent["collective_start"] = costs.start_up.seconds(amounts["all_tokens"])
    return Breakdown(
        rooflines=lines,
        communication=sent,
        overhead=amount(fixed_costs(model, pool)),
        peak_flops=pool.gpu.weight_flops * pool.settings.compute_scale,
        memory_bandwidth=pool.gpu.memory_bandwidth * pool.settings.bandwidth_scale,
    )
