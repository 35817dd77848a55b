"""Slopes, with the load's own response where it was solved for.

A solved load keeps its binding pressure constant, so by the implicit function theorem it moves by
-(d pressure / d parameter) / (d pressure / d load).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from sweep.formulas.arithmetic import TINY, is_set, smaller
from sweep.formulas.codes import Bound
from sweep.formulas.fusion import for_each
from sweep.formulas.records import CLOSED, Engine, Features, Gpu, Machine, Point
from sweep.formulas.serving.demand import at_given_load, offered_rate
from sweep.formulas.serving.deployment import deploy
from sweep.formulas.serving.outcome import Variables, performance
from sweep.formulas.serving.serve import timing
from sweep.formulas.serving.solver import Solution, pressures
from sweep.formulas.serving.timing import use

SENSITIVE = ("ttft", "tpot", "throughput")
SCALES = {
    "peak_flops": "compute_scale",
    "memory_bandwidth": "bandwidth_scale",
    "memory_capacity": "capacity_scale",
    "link_bandwidth": "link_scale",
}


class Expansion(NamedTuple):
    """A solved point, about which the variables are smooth."""

    point: Point
    features: Features
    arrivals: int
    load: Array
    binding: Array

    @classmethod
    def around(
        cls, point: Point, features: Features, arrivals: int, solution: Solution
    ) -> "Expansion":
        """In a closed loop it is at the real batch, up to the next, whose pressure is one."""
        # Where even one request misses an SLO, the batch stays at one.
        responds = solution.meets_slos | (solution.limited_by == Bound.MEMORY)
        binding, batch = jnp.where(responds, solution.limited_by, 0.0), solution.load
        whole = cls(point, features, arrivals, batch, binding)
        if arrivals != CLOSED or not features.search:
            return whole
        both = jnp.stack([batch, batch + 1])
        here, following = for_each(lambda at: whole.observe(point, at)["pressure"], both)
        step = smaller((1 - here) / away_from_zero(following - here), 1.0)
        stays = (binding == Bound.NONE) | (binding == Bound.MAX_BATCH_SIZE) | (step < 0)
        return whole._replace(load=batch + jnp.where(stays, 0.0, step))

    @property
    def is_solved(self) -> bool:
        """Whether the load follows the parameters."""
        return self.features.search or self.features.loaded or self.arrivals != CLOSED

    def observe(self, point: Point, load: Array) -> Variables:
        """The smooth variables at any load, and the pressure that the solved load keeps."""
        deployment, settings = deploy(point, self.features), point.settings
        times = timing(deployment, self.features, self.arrivals, load)
        batch = load if self.arrivals == CLOSED else times.in_flight
        pressure = batch / jnp.where(is_set(settings.batch_size), settings.batch_size, 1.0)
        if self.features.search:
            shares = pressures(deployment, times, self.arrivals) | {
                Bound.TTFT_LIMIT: use(times.ttft, settings.ttft_limit),
                Bound.TPOT_LIMIT: use(times.tpot, settings.tpot_limit),
            }
            if self.arrivals == CLOSED:
                shares[Bound.MEMORY] = batch / deployment.replica.memory.filling.steady
            for code, share in shares.items():
                pressure = jnp.where(self.binding == code, share, pressure)
        if self.features.loaded:
            offered = times.request_rate / offered_rate(settings)
            kept = times.users if self.arrivals == CLOSED else offered
            pressure = jnp.where(at_given_load(settings), kept, pressure)
        return performance(deployment, times) | {"pressure": pressure}

    def at(self, point: Point) -> Variables:
        """The variables to first order in how `point` differs from the one that was solved."""
        if not self.is_solved:
            found = self.observe(point, point.settings.batch_size)
            return {name: value for name, value in found.items() if name != "pressure"}
        _, by_load = jax.jvp(
            lambda load: self.observe(self.point, load), (self.load,), (jnp.ones_like(self.load),)
        )
        found = self.observe(point, self.load)
        pressure = found.pop("pressure")
        shift = (lax.stop_gradient(pressure) - pressure) / away_from_zero(by_load["pressure"])
        return {
            name: value + jnp.nan_to_num(by_load[name]) * shift for name, value in found.items()
        }


@jax.custom_jvp
def nudged(value: Array, step: Array) -> Array:
    """value x (1 + step) at a step of 0. It stays `value` itself, so that the slopes by all
    parameters share the work that they have in common."""
    return value


nudged.defjvps(None, lambda slope, _, value, step: value * slope)


def _moved(parameter: str, point: Point, step: Array) -> Point:
    """The point with one parameter nudged, whether it was set or is a default."""
    name, settings = SCALES.get(parameter, parameter), point.settings
    value = getattr(settings, name)
    settings = settings._replace(**{name: nudged(value, step * is_set(value))})

    def machine(old: Machine) -> Machine:
        for field, kind in (("gpu", Gpu), ("engine", Engine)):
            if name in kind._fields:
                part = getattr(old, field)
                return old._replace(
                    **{field: part._replace(**{name: nudged(getattr(part, name), step)})}
                )
        return old

    prefill = point.prefill and machine(point.prefill)
    return point._replace(settings=settings, decode=machine(point.decode), prefill=prefill)


def sensitivities(around: Expansion) -> Variables:
    """d ln(metric) / d ln(parameter) for each of `features.sensitivities`."""
    names = around.features.sensitivities
    metrics = (*SENSITIVE, "cost_per_million_tokens") if "price" in names else SENSITIVE

    def along(direction: dict[str, Array]) -> Variables:
        """Relative slopes along a mixture of parameters. `batch_size` moves the load."""

        def moved(step: Array) -> Variables:
            point = around.point
            for name in sorted(direction.keys() - {"batch_size"}):
                point = _moved(name, point, step * direction[name])
            load = around.load
            if "batch_size" in direction:
                load += step * direction["batch_size"]
            found = around.observe(point, load)
            return {name: found[name] for name in (*metrics, "concurrency", "pressure")}

        values, tangents = jax.jvp(moved, (jnp.zeros(()),), (jnp.ones(()),))
        return {name: tangents[name] * (1 / values[name]) for name in values}

    wanted = list(dict.fromkeys([*names, "batch_size"] if around.is_solved else names))
    if around.features.unroll and not around.is_solved:
        found = {name: along({name: jnp.ones(())}) for name in wanted}
    else:
        stacked = for_each(along, dict(zip(wanted, jnp.eye(len(wanted)), strict=True)))
        found = {name: {k: v[n] for k, v in stacked.items()} for n, name in enumerate(wanted)}

    slopes = {}
    for name in names:
        for metric in metrics:
            slope = found[name][metric]
            if name == "batch_size":
                slope /= found[name]["concurrency"]
            elif around.is_solved:
                by_load = found["batch_size"]
                slope -= (
                    by_load[metric] * found[name]["pressure"] / away_from_zero(by_load["pressure"])
                )
            slopes[f"{metric}_sensitivity:{name}"] = slope
    return slopes


def away_from_zero(slope: Array) -> Array:
    """A slope that is safe to divide by."""
    return jnp.where(jnp.abs(slope) > TINY, slope, TINY)
