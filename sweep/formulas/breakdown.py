"""The two steps of a point, operation by operation."""

from collections import OrderedDict
from typing import NamedTuple

from jax import Array

from sweep.formulas.fusion import together
from sweep.formulas.quantities import Per, total
from sweep.formulas.records import Features, Model, Point
from sweep.formulas.serving.deployment import deploy
from sweep.formulas.serving.operating import operate
from sweep.formulas.serving.serve import at_load
from sweep.formulas.step.operations import operations
from sweep.formulas.step.overheads import communication, fixed_costs
from sweep.formulas.step.pool import Pool, decode_pool, prefill_pool
from sweep.formulas.step.roofline import Costs, Load, amounts, overlapped, roofline, step_time
from sweep.formulas.traffic.request import Request


class Line(NamedTuple):
    """One operation's part in a step, on one GPU and over all layers."""

    ops: Array
    bytes: Array
    compute_time: Array
    padding_time: Array  # which adds to it
    memory_time: Array
    time: Array


class Breakdown(NamedTuple):
    """The parts of a step, and the GPU's rates."""

    rooflines: list[OrderedDict[str, Line]]  # JAX would sort the keys of a plain dict
    communication: dict[str, Array]  # before any of it is hidden
    overhead: Array
    waiting: Array  # for the CPU to issue kernels
    total: Array
    peak_flops: Array
    memory_bandwidth: Array


def breakdown(point: Point, halvings: Array, features: Features) -> dict[str, Breakdown]:
    """The prefill step and the decode step of a point that has one serving mode."""
    deployment, (arrivals,) = deploy(point, features), features.arrivals
    solution, times, *_ = operate(deployment, features, arrivals, halvings)
    if deployment.contexts:
        deployment = at_load(deployment, arrivals, solution.load).deployment
    decode = (decode_pool(point), deployment.replica.costs)
    prefill = (prefill_pool(point), deployment.prefill.costs) if deployment.prefill else decode
    return together(
        {
            "prefill": _step(point.model, *prefill, deployment.request, times.prefill.load),
            "decode": _step(point.model, *decode, deployment.request, times.decode.load),
        }
    )


def _step(model: Model, pool: Pool, costs: Costs, request: Request, load: Load) -> Breakdown:
    groups, rooflines = amounts(costs, request, load), []
    for group, has in zip(operations(model, pool), groups, strict=True):
        lines = OrderedDict()
        for name, operation in group.items():
            compute, memory, useful = (total(terms, has) for terms in roofline(operation))
            time = overlapped(compute, memory, costs.overlap_loss)
            work = total(operation.ops, has), total(operation.bytes, has)
            lines[name] = Line(*work, useful, compute - useful, memory, time)
        rooflines.append(lines)
    sent = {name: total(terms, groups[0]) for name, terms in communication(model, pool).items()}
    sent["collective_start"] = costs.start_up.seconds(groups[0][Per.ALL_TOKENS])
    whole = step_time(costs, request, load)
    return Breakdown(
        rooflines=rooflines,
        communication=sent,
        overhead=total(fixed_costs(model, pool), groups[0]),
        waiting=whole.total - whole.on_gpu,
        total=whole.total,
        peak_flops=pool.gpu.weight_flops * pool.scales.compute_scale,
        memory_bandwidth=pool.gpu.memory_bandwidth * pool.scales.bandwidth_scale,
    )
