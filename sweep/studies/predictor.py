"""`predictor`: one point as a pure JAX function."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sweep.execution import points
from sweep.formulas.point import differentiable
from sweep.formulas.records import Features, Point, Settings
from sweep.grids.columns import Columns, is_set
from sweep.grids.grid import one_point
from sweep.inputs.errors import InputError, choose, listing, place
from sweep.inputs.parameters import DISAGGREGATED_ONLY, FLEET, PARAMETERS
from sweep.inputs.values import read_value
from sweep.inputs.variables import computed
from sweep.results.reader import GridLike, load_grid

NUMERIC = tuple(
    name
    for name, parameter in PARAMETERS.items()
    if name in Settings._fields and parameter.kind in ("count", "number")
)
_NEEDS_SETTING = ("percentile", *FLEET)
"""The code for these is there only if the point itself has them."""

_MAX_HALVINGS = np.array(24, np.int32)
_differentiable = jax.jit(differentiable, static_argnames="features")


def predictor(grid: GridLike = None, **parameters: Any) -> Callable[..., dict[str, Array]]:
    """Make one point's prediction into a JAX function.

    Args:
        grid: A grid file, a dict of parameters or a saved result, with one value of each.
        **parameters: Values that override the grid's.

    Returns:
        A function from numeric parameters, as keywords in base units, to a dict of variables. A
        parameter that a call leaves out keeps the value given here. It works under `jax.jit`,
        `vmap`, `grad`, `jacfwd` and `jacrev`.
    """
    checked = one_point(load_grid(grid, parameters), "predictor")
    columns, point = checked.columns, points.point(checked.columns)
    names = computed(columns.traits)

    def predict(**values: Any) -> dict[str, Array]:
        features = features_with(columns, values)
        variables = with_values(point, features, {n: _checked(n, v) for n, v in values.items()})
        return {name: variables[name] for name in names}

    return predict


def _checked(name: str, value: Any) -> Any:
    """A value that JAX is tracing cannot be looked at. Counts may be fractions here."""
    if isinstance(value, jax.core.Tracer) or np.ndim(value):
        return value
    parameter = replace(PARAMETERS[name], kind="number", word="", plausible=(0, math.inf))
    with place(name):
        return read_value(parameter, np.asarray(value).item())


def features_with(columns: Columns, names: Any) -> Features:
    """Those of some points, once the parameters `names` are free to change."""
    for name in names:
        cure = f"These can change: {listing(NUMERIC, 99)}. Give others beside the model."
        if choose(name, NUMERIC, "numeric parameter", cure) != name:
            raise InputError(f"{name}: write it as in the manual. {cure}")
        if name in _NEEDS_SETTING and not is_set(columns[name]).all():
            raise InputError(
                f"{name}: give it a first value beside the model, so that it can change."
            )
        if name == "prefix_reuse" and not columns.models_cache.all():
            raise InputError(
                "prefix_reuse: give it a first value above 0 beside the model, and no "
                "prefix_hit_rate, so that it can change."
            )
        if name in DISAGGREGATED_ONLY and "disaggregated" not in columns.traits:
            raise InputError(f'{name}: it needs a prefill pool. Set serving = "disaggregated".')
    features = points.features(columns)
    return features._replace(
        varying=features.varying or bool({"input_cv", "output_cv"} & set(names)),
        thinking=features.thinking or "think_time" in names,
        search=features.search and "batch_size" not in names,
    )


def with_values(point: Point, features: Features, values: dict[str, Any]) -> dict[str, Array]:
    """The variables of a point with some settings replaced, in JAX's default precision."""
    settings = point.settings._replace(**values)
    point = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), point._replace(settings=settings))
    if any(jnp.ndim(value) for value in values.values()):
        raise InputError(
            "a predictor takes one value of each parameter. Map over several with jax.vmap."
        )
    return _differentiable(point, _MAX_HALVINGS, features=features)
