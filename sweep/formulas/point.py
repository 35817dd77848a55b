"""Every variable of one point."""

import jax
import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import pick
from sweep.formulas.constant_slopes import constant_slopes
from sweep.formulas.records import CLOSED, POISSON, Features, Point
from sweep.formulas.sensitivity import Expansion, sensitivities
from sweep.formulas.serving.deployment import deploy
from sweep.formulas.serving.operating import operate
from sweep.formulas.serving.outcome import Variables, outcome
from sweep.formulas.serving.solver import Solution


def predict(point: Point, halvings: Array, features: Features) -> Variables:
    """The variables by name; a sensitivity is named `ttft_sensitivity:peak_flops`."""
    results = []
    for arrivals, (variables, solution) in _solved(point, halvings, features).items():
        slopes: Variables = {}
        runs = ~jnp.isnan(variables["ttft"])
        if features.sensitivities or features.uncertain:
            around = Expansion.around(point, features, arrivals, solution)
            slopes |= sensitivities(around) if features.sensitivities else {}
            slopes |= constant_slopes(around) if features.uncertain else {}
        results.append(variables | {k: jnp.where(runs, v, jnp.nan) for k, v in slopes.items()})
    return _by_arrivals(point, results) | (point.labels or {})


def differentiable(point: Point, halvings: Array, features: Features) -> Variables:
    """`predict` for any of JAX's transformations. A load that is solved for has its implicit
    slope, and a whole batch that of the unrounded one."""
    results = []
    solved = _solved(jax.lax.stop_gradient(point), halvings, features)
    for arrivals, (variables, solution) in solved.items():
        smooth = Expansion.around(jax.lax.stop_gradient(point), features, arrivals, solution).at(
            point
        )
        results.append(variables | {k: _with_slope(variables[k], v) for k, v in smooth.items()})
    return _by_arrivals(point, results)


@jax.custom_jvp
def _with_slope(value: Array, like: Array) -> Array:
    """`value`, with the relative slope of `like`."""
    return value


@_with_slope.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    value, like = primals
    ratio = value / like
    return value, tangents[1] * jnp.where(jnp.isfinite(ratio), ratio, 0.0)


def _solved(
    point: Point, halvings: Array, features: Features
) -> dict[int, tuple[Variables, Solution]]:
    deployment, results = deploy(point, features), {}
    for arrivals in features.arrivals:
        operating = operate(deployment, features, arrivals, halvings)
        results[arrivals] = outcome(deployment, features, operating), operating.solution
    return results


def _by_arrivals(point: Point, results: list[Variables]) -> Variables:
    if len(results) == 1:
        return results[0]
    return pick(point.settings.arrivals == POISSON, results[POISSON], results[CLOSED])
