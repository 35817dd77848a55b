"""Every variable of one point."""

import jax
import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import pick
from sweep.formulas.codes import Bound
from sweep.formulas.records import CLOSED, POISSON, Features, Point
from sweep.formulas.sensitivity import Expansion, sensitivities
from sweep.formulas.serving.outcome import Variables, outcome
from sweep.formulas.serving.replica import Deployment
from sweep.formulas.serving.solver import Solution, deploy, solve, timing
from sweep.formulas.serving.timing import Timing


def predict(point: Point, halvings: Array, features: Features) -> Variables:
    """The variables by name; a sensitivity is named `ttft_sensitivity:peak_flops`."""
    results = []
    for arrivals, (variables, solution) in _solved(point, halvings, features).items():
        more, runs = dict(point.errors or {}), ~jnp.isnan(variables["ttft"])
        if features.sensitivities:
            more |= sensitivities(Expansion.around(point, features, arrivals, solution))
        results.append(variables | {k: jnp.where(runs, v, jnp.nan) for k, v in more.items()})
    return _by_arrivals(point, results)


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
        solution = solve(deployment, features, arrivals, halvings)
        times = timing(deployment, features, arrivals, solution.load)
        if arrivals == POISSON and features.search:
            times = _on_the_limit(deployment, solution, times)
        results[arrivals] = outcome(deployment, features, solution, times), solution
    return results


def _by_arrivals(point: Point, results: list[Variables]) -> Variables:
    if len(results) == 1:
        return results[0]
    return pick(point.settings.arrivals == POISSON, results[POISSON], results[CLOSED])


def _on_the_limit(deployment: Deployment, solution: Solution, times: Timing) -> Timing:
    """A fractional batch sits on its binding SLO. The search stops a hair short, and a front
    would take that noise for a trade-off."""

    def met(code: Bound, value: Array, limit: Array) -> Array:
        binds = (solution.limited_by == code) & (value > 0.999 * limit) | (value > limit)
        # float32 may round a limit up.
        return jnp.where(solution.meets_slos & binds, limit * (1 - 1e-6), value)

    return times._replace(
        ttft=met(Bound.TTFT_LIMIT, times.ttft, deployment.settings.ttft_limit),
        tpot=met(Bound.TPOT_LIMIT, times.tpot, deployment.settings.tpot_limit),
    )
