"""`vmap` over a matrix of points, with the points as the last two axes of every value.

`jax.vmap` puts them first, which leaves the dozen bins of varying lengths as the inner loop: too
short for the vector units. So here the function is traced for one point, and each traced operation
is applied to whole matrices. A value that is the same along the rows or the columns has length one
there.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from sweep.execution.primitives import ELEMENTWISE
from sweep.execution.program import CALLS, scan_counts
from sweep.formulas.fusion import together

Matrix = tuple[int, int]

_COMBINE = {"reduce_sum": lax.add, "reduce_min": lax.min, "reduce_max": lax.max}


def over_matrix(function: Callable[..., Any], matrix: Matrix, *records: Any) -> Any:
    """What a function of one point gives for each. Every leaf broadcasts to `matrix`."""
    of_one_point = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((), leaf.dtype), records)
    traced = jax.jit(function).trace(*of_one_point).lojax
    outputs = _run(traced.jaxpr, jax.tree.leaves(records), matrix)
    return jax.tree.unflatten(traced.out_tree, [_widened(each, matrix) for each in outputs])


def _run(function: ClosedJaxpr, inputs: Sequence[Array], matrix: Matrix) -> list[Array]:
    def constant(value: Any, variable: Any) -> Array:
        return jnp.asarray(np.asarray(value, variable.aval.dtype)[..., None, None])

    def value_of(atom: Any) -> Array:
        return constant(atom.val, atom) if isinstance(atom, Literal) else values[atom]

    jaxpr = function.jaxpr
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    values |= {v: constant(c, v) for v, c in zip(jaxpr.constvars, function.consts, strict=True)}
    for equation in jaxpr.eqns:
        outputs = _apply(equation, list(map(value_of, equation.invars)), matrix)
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(value_of, jaxpr.outvars))


def _apply(equation: JaxprEqn, inputs: list[Array], matrix: Matrix) -> Sequence[Array]:
    name, parameters = equation.primitive.name, equation.params
    if name in CALLS:
        return _run(parameters[CALLS[name]], inputs, matrix)
    if name in ("scan", "while"):
        return (_scan if name == "scan" else _while)(equation, inputs, matrix)
    if name == "together":
        return together(inputs)
    if name in _COMBINE and parameters["axes"] == (0,):  # Written out, it joins its inputs' loop.
        return [together(reduce(_COMBINE[name], list(inputs[0])))]

    points = np.broadcast_shapes((1, 1), *(each.shape[-2:] for each in inputs))
    shape = equation.outvars[0].aval.shape  # type: ignore[attr-defined]
    bind = partial(equation.primitive.bind, **parameters)
    if name == "broadcast_in_dim":
        kept = (*parameters["broadcast_dimensions"], len(shape), len(shape) + 1)
        return [lax.broadcast_in_dim(inputs[0], (*shape, *points), kept)]
    if name in ELEMENTWISE:
        outputs = bind(*(_broadcast(each, (*shape, *points)) for each in inputs))
    else:
        along_rows = jax.vmap(bind, -1, -1, axis_size=points[0])
        along_both = jax.vmap(along_rows, -1, -1, axis_size=points[1])
        outputs = along_both(*(_widened(each, points) for each in inputs))
    return outputs if equation.primitive.multiple_results else [outputs]


def _scan(equation: JaxprEqn, inputs: list[Array], matrix: Matrix) -> list[Array]:
    counts, parameters = scan_counts(equation), equation.params
    carried, fixed = counts["carried"], len(inputs) - sum(counts.values())

    def body(state: list[Array], scanned: list[Array]) -> tuple[list[Array], list[Array]]:
        outputs = _run(parameters["jaxpr"], [*inputs[:fixed], *state, *scanned], matrix)
        return _as_state(outputs[:carried], matrix), outputs[carried:]

    start, sequences = _as_state(inputs[fixed:][:carried], matrix), inputs[fixed:][carried:]
    state, stacked = lax.scan(body, start, sequences, parameters["length"], parameters["reverse"])
    return [*state, *stacked]


def _while(equation: JaxprEqn, inputs: list[Array], matrix: Matrix) -> list[Array]:
    """All points must take the same number of rounds."""
    parameters = equation.params
    for_test, rest = inputs[: parameters["cond_nconsts"]], inputs[parameters["cond_nconsts"] :]
    for_body, start = rest[: parameters["body_nconsts"]], rest[parameters["body_nconsts"] :]
    return lax.while_loop(
        lambda state: _run(parameters["cond_jaxpr"], [*for_test, *state], matrix)[0].reshape(()),
        lambda state: _as_state(_run(parameters["body_jaxpr"], for_body + state, matrix), matrix),
        _as_state(start, matrix),
    )


def _as_state(values: list[Array], matrix: Matrix) -> list[Array]:
    """A loop's state keeps its shape, so all of it but the count of rounds is for every point."""
    return [each if each.dtype == np.int32 else _widened(each, matrix) for each in values]


def _widened(value: Array, points: Sequence[int]) -> Array:
    return _broadcast(value, (*value.shape[:-2], *points))


def _broadcast(value: Array, shape: tuple[int, ...]) -> Array:
    last_axes = range(len(shape) - value.ndim, len(shape))
    return value if value.shape == shape else lax.broadcast_in_dim(value, shape, last_axes)
