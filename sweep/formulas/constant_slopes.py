"""The slopes of a prediction by the engine's constants, from which its error bars follow."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from sweep.formulas.codes import Bound
from sweep.formulas.fusion import for_each
from sweep.formulas.records import Engine
from sweep.formulas.sensitivity import SENSITIVE, Expansion, away_from_zero, nudged
from sweep.formulas.serving.outcome import Variables


def slope_name(metric: str, constant: str) -> str:
    """The name under which `constant_slopes` gives one."""
    return f"{metric}_slope:{constant}"


def constant_slopes(around: Expansion) -> Variables:
    """d ln(metric) / d ln(constant) for each of `features.uncertain`.

    A load that was solved for responds, as in `sensitivity`. But a latency that a search holds at
    its SLO would then seem certain, so there the latencies are taken at the load found.
    """
    names, watched = around.features.uncertain, (*SENSITIVE, "pressure")

    def observe(steps: dict[str, Array], load: Array) -> Variables:
        point = around.point.with_engines(lambda engine: _moved(engine, steps))
        found = around.observe(point, load)
        return {name: found[name] for name in watched}

    values, backward = jax.vjp(observe, dict.fromkeys(names, jnp.zeros(())), around.load)

    def along(direction: dict[str, Array]) -> tuple[dict[str, Array], Array]:
        return backward({name: direction.get(name, 0.0) / values[name] for name in watched})

    wanted = watched if around.is_solved else SENSITIVE
    if around.features.unroll:
        found = {name: along({name: jnp.ones(())}) for name in wanted}
    else:
        stacked = for_each(along, dict(zip(wanted, jnp.eye(len(wanted)), strict=True)))
        found = {name: jax.tree.map(lambda x, n=n: x[n], stacked) for n, name in enumerate(wanted)}

    slopes: Variables = {}
    for metric in SENSITIVE:
        direct, by_load = found[metric]
        if around.is_solved:
            of_pressure, pressure_by_load = found["pressure"]
            at_slo = (around.binding == Bound.TTFT_LIMIT) | (around.binding == Bound.TPOT_LIMIT)
            responds = ~at_slo | (metric == "throughput")
            response = jnp.where(responds, by_load / away_from_zero(pressure_by_load), 0.0)
            direct = {name: direct[name] - response * of_pressure[name] for name in names}
        slopes |= {slope_name(metric, name): direct[name] for name in names}
    return slopes


def _moved(engine: Engine, steps: Mapping[str, Array]) -> Engine:
    return engine._replace(**{n: nudged(getattr(engine, n), step) for n, step in steps.items()})
