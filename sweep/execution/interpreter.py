"""Run a function of one point over a list of points in NumPy.

XLA takes seconds to compile the formulas, which only a large grid repays. Here the same formulas
are traced once, and NumPy runs each traced operation on all the points.
"""

import inspect
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from sweep.execution.cache import cached
from sweep.execution.primitives import PRIMITIVES, run
from sweep.execution.program import Program, translate

_tracing = threading.Lock()


def call(
    function: Callable[..., Any], *records: Any, only: tuple[str, ...] = (), **static: Any
) -> Any:
    """What `jax.vmap(function)` gives, as NumPy arrays.

    Each leaf of `records` has one value for each point, or one for all, and is taken in 32 bits.
    If the function returns a dict, `only` can name the entries to compute. Each value of `static`
    is traced anew.
    """
    leaves, structure = jax.tree.flatten(records)
    leaves = [_in_32_bits(np.ravel(leaf)) for leaf in leaves]
    dtypes, points = tuple(leaf.dtype for leaf in leaves), max(map(len, leaves))
    try:
        with _tracing:
            program, returned = _program(function, structure, dtypes, tuple(static.items()), only)
    except NotImplementedError:  # A later JAX may trace to a primitive that is not known here.
        whole = jax.tree.unflatten(structure, [np.broadcast_to(leaf, points) for leaf in leaves])
        with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
            return jax.device_get(jax.jit(jax.vmap(partial(function, **static)))(*whole))
    with np.errstate(all="ignore"):
        outputs = run(program, [x[:1] if (x == x[0]).all() else x for x in leaves])
    by_point = [np.broadcast_to(np.moveaxis(x, -1, 0), (points, *x.shape[:-1])) for x in outputs]
    return jax.tree.unflatten(returned, by_point)


def call_once(function: Callable[..., Any], *records: Any, **static: Any) -> Any:
    """`call` for one point, without the axis over the points."""
    return jax.tree.map(lambda leaf: leaf[0], call(function, *records, **static))


def _in_32_bits(values: np.ndarray) -> np.ndarray:
    return values.astype(np.int32 if values.dtype.kind == "i" else np.float32, copy=False)


@lru_cache(maxsize=64)
def _program(
    function: Callable[..., Any], structure: Any, dtypes: Any, static: Any, only: tuple[str, ...]
) -> tuple[Program, Any]:
    """The program, and the structure of what it returns."""

    def traced() -> tuple[Program, Any]:
        records = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct((), t) for t in dtypes])
        with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
            # `lojax` has JAX's composite operations written out in primitives.
            trace = jax.jit(partial(function, **dict(static))).trace(*records).lojax
        program = translate(trace.jaxpr, {name: _parameters(f) for name, f in PRIMITIVES.items()})
        return program, jax.tree.unflatten(trace.out_tree, program.outputs)

    identity = f"{function.__module__}{function.__name__}{structure}{dtypes}{static}"
    program, outputs = cached(identity, traced)
    if only:
        outputs = {name: outputs[name] for name in only}
    numbers, returned = jax.tree.flatten(outputs)
    return program.only(numbers), returned


def _parameters(primitive: Callable[..., Any]) -> list[str]:
    return [] if isinstance(primitive, np.ufunc) else inspect.getfullargspec(primitive).kwonlyargs
