"""d ln(metric) / d ln(parameter), with the load's own response where it was solved for."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import given, smaller
from sweep.formulas.records import CLOSED, Features, Point
from sweep.formulas.replica import prepare
from sweep.formulas.solver import (
    MAX_BATCH_SIZE,
    MEMORY,
    NONE,
    Solution,
    pressures,
    timing,
)

SCALES = {
    "peak_flops": "compute_scale",
    "memory_bandwidth": "bandwidth_scale",
    "memory_capacity": "capacity_scale",
    "link_bandwidth": "link_scale",
}

Metrics = tuple[Array, Array, Array]
"""TTFT, TPOT and throughput, or their slopes."""


def scaled(point: Point, parameter: str, factor: Array) -> Point:
    """The point with one parameter multiplied by `factor`."""
    name, settings = SCALES.get(parameter, parameter), point.settings
    point = point._replace(settings=settings._replace(**{name: getattr(settings, name) * factor}))
    if name.endswith("_efficiency"):
        for side in ("engine", "prefill_engine"):
            engine = getattr(point, side)
            point = point._replace(**{side: engine._replace(**{name: getattr(engine, name) * factor})})
    return point


def slopes(
    point: Point,
    features: Features,
    arrivals: int,
    solution: Solution,
    changes: list[Callable[[Point, Array], Point] | None],
) -> list[Metrics]:
    """The metrics' slopes under each change, which scales something by a factor; None is the batch.

    A solved load keeps its binding pressure constant, so by the implicit function theorem it moves
    by -(d pressure / d factor) / (d pressure / d load).
    """
    solved = features.search or arrivals != CLOSED

    def observe(at: Point, load: Array) -> dict[str, Array]:
        service = prepare(at, features)
        times = timing(service, features, arrivals, load)
        seen = {
            "ttft": times.ttft,
            "tpot": times.tpot,
            "throughput": times.request_rate * at.settings.output_tokens,
            "batch": times.in_flight,
        }
        if solved:
            shares = pressures(service, features, arrivals, times)
            shares[MEMORY] = times.in_flight / service.replica.sequences
            shares[NONE] = times.in_flight / given(at.settings.batch_size, jnp.asarray(1.0))
            seen["pressure"] = shares.pop(NONE)
            for code, share in shares.items():
                seen["pressure"] = jnp.where(binding == code, share, seen["pressure"])
        return seen

    def relative(function: Callable[[Array], dict[str, Array]], at: Array) -> dict[str, Array]:
        values, tangents = jax.jvp(function, (at,), (jnp.ones_like(at),))
        return {name: tangents[name] * (1 / values[name]) for name in values}

    # Where even one request misses a limit, the batch stays at one.
    binding = jnp.where(solution.keeps_limits | (solution.limited_by == MEMORY), solution.limited_by, NONE)
    load = solution.load
    if features.search and arrivals == CLOSED:
        load = _unrounded(lambda batch: observe(point, batch)["pressure"], load, binding)
    by_load = relative(lambda value: observe(point, value), load) if solved or None in changes else {}

    results = []
    for change in changes:
        if change is None:
            slope = {name: value / by_load["batch"] for name, value in by_load.items()}
        else:
            slope = relative(lambda factor: observe(change(point, factor), load), jnp.ones(()))  # noqa: B023
            if solved:
                moved = slope["pressure"] / _away_from_zero(by_load["pressure"])
                slope = {name: slope[name] - by_load[name] * moved for name in slope}
        results.append((slope["ttft"], slope["tpot"], slope["throughput"]))
    return results


def _unrounded(pressure: Callable[[Array], Array], batch: Array, binding: Array) -> Array:
    """The real batch, between this one and the next, at which the pressure reaches one."""
    here, following = pressure(batch), pressure(batch + 1)
    step = smaller((1 - here) / _away_from_zero(following - here), 1.0)
    whole = (binding == NONE) | (binding == MAX_BATCH_SIZE) | (step < 0)
    return batch + jnp.where(whole, 0.0, step)


def _away_from_zero(slope: Array) -> Array:
    return jnp.where(jnp.abs(slope) > 1e-12, slope, 1e-12)
