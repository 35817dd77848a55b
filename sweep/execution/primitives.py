"""JAX's primitives in NumPy, for many points at once.

Every value has the shape that it has for one point, and then one more axis, over the points. Where
all points have the same value, that axis has length one. Keyword-only arguments are parameters of
the primitive, under JAX's names.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy import ndarray

from sweep.execution.program import Program

Axes = Sequence[int]


def run(program: Program, inputs: Sequence[ndarray]) -> list[ndarray]:
    """The program's outputs."""
    values = program.constants | dict(enumerate(inputs))
    for primitive, reads, writes, parameters, last_uses in program.instructions:
        result = PRIMITIVES[primitive](*[values[number] for number in reads], **parameters)
        if type(result) is list:
            values.update(zip(writes, result, strict=True))
        else:
            values[writes[0]] = result
        for number in last_uses:
            del values[number]
    return [values[number] for number in program.outputs]


def _scan(
    *inputs: ndarray, jaxpr: Program, length: int, reverse: bool, carried: int, scanned: int
) -> list[ndarray]:
    fixed = len(inputs) - carried - scanned
    constants, state, sequences = inputs[:fixed], inputs[fixed:][:carried], inputs[fixed:][carried:]
    results = {}
    for step in reversed(range(length)) if reverse else range(length):
        outputs = run(jaxpr, [*constants, *state, *(sequence[step] for sequence in sequences)])
        state, results[step] = tuple(outputs[:carried]), outputs[carried:]
    by_output = zip(*(results[step] for step in range(length)), strict=True)
    return [*state, *(_stack(*steps, axis=0) for steps in by_output)]


def _while(
    *inputs: ndarray, cond_jaxpr: Program, cond_nconsts: int, body_jaxpr: Program, body_nconsts: int
) -> list[ndarray]:
    for_condition, inputs = inputs[:cond_nconsts], inputs[cond_nconsts:]
    for_body, state = inputs[:body_nconsts], list(inputs[body_nconsts:])
    while (going_on := run(cond_jaxpr, [*for_condition, *state])[0]).any():
        updated = run(body_jaxpr, [*for_body, *state])
        state = [np.where(going_on, new, old) for new, old in zip(updated, state, strict=True)]
    return state


def _over_the_same_points(parts: Sequence[ndarray]) -> list[ndarray]:
    points = max(part.shape[-1] for part in parts)
    return [np.broadcast_to(part, (*part.shape[:-1], points)) for part in parts]


def _stack(*parts: ndarray, axis: int) -> ndarray:
    return np.stack(_over_the_same_points(parts), axis)


def _concatenate(*parts: ndarray, dimension: int) -> ndarray:
    return np.concatenate(_over_the_same_points(parts), dimension)


def _broadcast_in_dim(x: ndarray, *, shape: Axes, broadcast_dimensions: Axes) -> ndarray:
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new_axes), (*shape, x.shape[-1]))


def _slice(x: ndarray, *, start_indices: Axes, limit_indices: Axes, strides: Axes) -> ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _pad(x: ndarray, fill: ndarray, *, padding_config: Sequence[Axes]) -> ndarray:
    """The transpose of a slice, and so with no edge that is negative."""
    shape, places = [], []
    for size, (before, after, between) in zip(x.shape, padding_config, strict=False):
        end = before + size + (size - 1) * between
        shape.append(end + after)
        places.append(slice(before, end, between + 1))
    padded = np.full((*shape, max(x.shape[-1], fill.shape[-1])), fill, x.dtype)
    padded[tuple(places)] = x
    return padded


def _iota(*, dtype: np.dtype, shape: tuple[int, ...], dimension: int) -> ndarray:
    return np.indices(shape, dtype)[dimension][..., None]


def _select(condition: ndarray, no: ndarray, yes: ndarray) -> ndarray:
    if condition.size == 1:
        return yes if condition.item() else no
    return np.where(condition, yes, no)


def _special(name: str) -> Callable[[ndarray], ndarray]:
    def function(x: ndarray) -> ndarray:
        from scipy import special  # It takes long to import, and most runs need none of it.

        return getattr(special, name)(x)

    return function


# fmt: off
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide,
    "neg": np.negative, "abs": np.abs, "sign": np.sign, "rem": np.fmod,
    "max": np.maximum, "min": np.minimum, "floor": np.floor, "ceil": np.ceil, "round": np.rint,
    "pow": np.power, "square": np.square, "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x),
    "integer_pow": lambda x, *, y: x**y,
    "exp": np.exp, "log": np.log, "log1p": np.log1p, "log2": np.log2,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": _special("erf"), "erfc": _special("erfc"), "erf_inv": _special("erfinv"),
    "eq": np.equal, "ne": np.not_equal, "is_finite": np.isfinite,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert, "shift_left": np.left_shift,
    "select_n": _select,
    "convert_element_type": lambda x, *, new_dtype: x.astype(new_dtype, copy=False),
    "bitcast_convert_type": lambda x, *, new_dtype: x.view(new_dtype),
    "polynomial": lambda x, *terms: reduce(lambda high, low: high * x + low, reversed(terms)),
    "fmuladd": lambda x, y, z: x * y + z,
}
PRIMITIVES: dict[str, Callable[..., Any]] = ELEMENTWISE | {
    "reduce_sum": lambda x, *, axes: x.sum(axes, x.dtype),
    "reduce_min": lambda x, *, axes: x.min(axes),
    "reduce_max": lambda x, *, axes: x.max(axes),
    "reshape": lambda x, *, new_sizes: x.reshape(*new_sizes, x.shape[-1]),
    "squeeze": lambda x, *, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, *, permutation: x.transpose(*permutation, -1),
    "unstack": lambda x, *, axis: list(np.moveaxis(x, axis, 0)),
    "stack": _stack, "concatenate": _concatenate, "slice": _slice, "pad": _pad,
    "broadcast_in_dim": _broadcast_in_dim, "iota": _iota,
    "scan": _scan, "while": _while,
}
# fmt: on
