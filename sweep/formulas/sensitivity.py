"""d ln(metric) / d ln(parameter), with the load's own response where it was solved for."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import smaller
from sweep.formulas.fusion import together
from sweep.formulas.records import CLOSED, Features, Point
from sweep.formulas.replica import prepare
from sweep.formulas.solver import (
    MAX_BATCH_SIZE,
    MEMORY,
    NONE,
    Solution,
    pressures,
    saturation,
    timing,
)

SCALES = {
    "peak_flops": "compute_scale",
    "memory_bandwidth": "bandwidth_scale",
    "memory_capacity": "capacity_scale",
    "link_bandwidth": "link_scale",
}

Change = Callable[[Point, Array], Point] | None
"""Scales something about a point by a factor. None stands for scaling the batch."""

Metrics = tuple[Array, Array, Array]
"""TTFT, TPOT and throughput, or their slopes."""


def scaled(parameter: str, point: Point, factor: Array) -> Point:
    """The point with one parameter multiplied by `factor`."""
    name, settings = SCALES.get(parameter, parameter), point.settings
    point = point._replace(settings=settings._replace(**{name: getattr(settings, name) * factor}))
    if name.endswith("_efficiency"):
        for side in ("engine", "prefill_engine"):
            engine = getattr(point, side)
            point = point._replace(
                **{side: engine._replace(**{name: getattr(engine, name) * factor})}
            )
    return point


def slopes(
    point: Point,
    features: Features,
    arrivals: int,
    solution: Solution,
    changes: list[Change],
) -> list[Metrics]:
    """The metrics' slopes under each change.

    A solved load keeps its binding pressure constant, so by the implicit function theorem it moves
    by -(d pressure / d factor) / (d pressure / d load).
    """
    solved = features.search or arrivals != CLOSED
    # Where even one request misses a limit, the batch stays at one.
    responds = solution.keeps_limits | (solution.limited_by == MEMORY)
    binding = jnp.where(responds, solution.limited_by, NONE)

    def observe(at: Point, load: Array) -> dict[str, Array]:
        service, settings = prepare(at, features), at.settings
        times = timing(service, features, arrivals, load)
        seen = {
            "ttft": times.ttft,
            "tpot": times.tpot,
            "throughput": times.request_rate * settings.output_tokens,
            "batch": times.in_flight,
            "pressure": times.in_flight,
        }
        if features.search:
            saturated = None if arrivals == CLOSED else saturation(service, features)
            shares = pressures(service, times, saturated)
            shares[MEMORY] = times.in_flight / service.replica.sequences
            for code, share in shares.items():
                seen["pressure"] = jnp.where(binding == code, share, seen["pressure"])
        return seen

    load = solution.load
    if features.search and arrivals == CLOSED:
        load = _unrounded(lambda batch: observe(point, batch)["pressure"], load, binding)

    def along(direction: dict[int, Array]) -> dict[str, Array]:
        """Relative slopes along a mixture of the changes; the key -1 moves the load."""

        def moved(step: Array) -> dict[str, Array]:
            at = point
            for index, weight in direction.items():
                if index >= 0 and (change := changes[index]):
                    at = change(at, 1 + step * weight)
            return observe(at, load + step * direction[-1] if -1 in direction else load)

        values, tangents = jax.jvp(moved, (jnp.zeros(()),), (jnp.ones(()),))
        return {name: tangents[name] * (1 / values[name]) for name in values}

    indices = [index for index, change in enumerate(changes) if change]
    indices += [-1] if solved or None in changes else []
    if features.unroll and not solved:
        found = {index: along({index: jnp.ones(())}) for index in indices}
    else:
        basis = dict(zip(indices, jnp.eye(len(indices)), strict=True))
        stacked = jax.lax.map(lambda direction: together(along(direction)), basis)
        found = {index: {k: v[n] for k, v in stacked.items()} for n, index in enumerate(indices)}

    results = []
    for index, change in enumerate(changes):
        if change is None:
            slope = {name: value / found[-1]["batch"] for name, value in found[-1].items()}
        elif solved:
            shift = found[index]["pressure"] / _away_from_zero(found[-1]["pressure"])
            slope = {name: value - found[-1][name] * shift for name, value in found[index].items()}
        else:
            slope = found[index]
        results.append((slope["ttft"], slope["tpot"], slope["throughput"]))
    return results


def _unrounded(pressure: Callable[[Array], Array], batch: Array, binding: Array) -> Array:
    """The real batch, between this one and the next, at which the pressure reaches one."""
    here, following = jax.lax.map(lambda b: together(pressure(b)), jnp.stack([batch, batch + 1]))
    step = smaller((1 - here) / _away_from_zero(following - here), 1.0)
    whole = (binding == NONE) | (binding == MAX_BATCH_SIZE) | (step < 0)
    return batch + jnp.where(whole, 0.0, step)


def _away_from_zero(slope: Array) -> Array:
    return jnp.where(jnp.abs(slope) > 1e-12, slope, 1e-12)
