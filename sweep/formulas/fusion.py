"""`together`: an identity that tells XLA to compute several values in one loop, once.

On the CPU, XLA gives each output a loop of its own and repeats the shared work in each. The one
operation with several results that it emits as a single loop is a variadic reduction, so the values
pass through a reduction over an axis of length one. Under `vmap` each value keeps only the axes it
depends on, and values of one shape share a loop. The algebraic simplifier would undo this, so the
kernel turns it off; where it runs, results are the same and only slower.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from sweep.formulas.arithmetic import Tree

MAX_SEPARATE, MAX_STACKED = 24, 4096
"""XLA splits a loop that reads more than 96 arrays, so many small results are stacked into one."""


def together(values: Tree) -> Tree:
    """Return `values` unchanged, computed in one loop for each shape among them."""
    leaves, structure = jax.tree.flatten(values)
    return jax.tree.unflatten(structure, _together.bind(*map(jnp.asarray, leaves)))


def repeat(times: Array | int, body: Callable[[Array, Tree], Tree], start: Tree) -> Tree:
    """A loop whose state is updated in one pass. `body` takes the rounds done, and the state."""
    return lax.fori_loop(0, times, lambda done, state: together(body(done, state)), together(start))


def for_each(function: Callable[[Any], Tree], values: Any) -> Tree:
    """Map over the first axis in a loop, so that `function` is compiled once."""
    return lax.map(lambda value: together(function(value)), values)


def _reduce_by_shape(*values: Array) -> list[Array]:
    groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for position, value in enumerate(values):
        groups[value.shape].append(position)
    results = list(values)
    for shape, positions in groups.items():
        operands = [lax.reshape(values[position], (*shape, 1)) for position in positions]
        zeros = [jnp.zeros((), operand.dtype) for operand in operands]
        reduced = lax.reduce(operands, zeros, lambda _, new: new, (len(shape),))
        alike = len({value.dtype for value in reduced}) == 1
        if alike and len(positions) > MAX_SEPARATE and math.prod(shape) <= MAX_STACKED:
            reduced = list(lax.optimization_barrier(jnp.stack(reduced)))
        for position, value in zip(positions, reduced, strict=True):
            results[position] = value
    return results


def _differentiate(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Any, Any]:
    live = iter(_together.bind(*[t for t in tangents if type(t) is not ad.Zero]))
    return _together.bind(*primals), [t if type(t) is ad.Zero else next(live) for t in tangents]


_together = Primitive("together")
_together.multiple_results = True
_together.def_impl(lambda *values: values)
_together.def_abstract_eval(lambda *values: values)
ad.primitive_jvps[_together] = _differentiate
ad.primitive_transposes[_together] = lambda cotangents, *_: cotangents
batching.primitive_batchers[_together] = lambda values, axes: (_together.bind(*values), axes)
mlir.register_lowering(_together, lambda _, *values: values)
mlir.register_lowering(_together, mlir.lower_fun(_reduce_by_shape), platform="cpu")
