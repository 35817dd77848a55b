"""Compile functions of the formulas with XLA."""

import os
import pickle
import platform
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable

from sweep.execution.cache import cached
from sweep.execution.progress import announced

NOTICE = "Compiling, once for this kind of sweep..."

_QUICK_TO_RUN: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_disable_hlo_passes": "algsimp",  # see formulas.fusion
}
_QUICK_TO_COMPILE = _QUICK_TO_RUN | {"xla_backend_optimization_level": 0}
_OLDER_EMITTERS = {"xla_cpu_use_fusion_emitters": False}
_compiling = threading.Lock()


def call(function: Callable[..., Any], *arrays: Any, hot: bool = False, **static: Any) -> Any:
    """Run `function` on records of 32-bit arrays, compiled to run quickly if it is `hot`, and
    otherwise to compile quickly. Each value of `static` has its own code."""
    leaves, structure = jax.tree.flatten(arrays)
    shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    with _compiling:
        executable = _executable(function, structure, shapes, tuple(static.items()), hot)
    return executable(*arrays)


@lru_cache(maxsize=128)
def _executable(
    function: Callable[..., Any], structure: Any, shapes: Any, static: Any, hot: bool
) -> Any:
    _keep_freed_memory()

    def applied(*arrays: Any) -> Any:
        return function(*arrays, **dict(static))

    # What comes out of JAX's own cache loses its kernels when saved again. A new name misses it.
    applied.__name__ = f"sweep_{uuid.uuid4().hex}"

    def compiled() -> Any:
        arrays = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*shape) for shape in shapes])
        with announced(NOTICE), jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
            return _compile(jax.jit(applied).lower(*arrays), hot)

    identity = f"{function.__module__}{function.__name__}{structure}{shapes}{static}{hot}"
    return cached(identity + _processor(), compiled, _dump, _load)


def _dump(executable: Any) -> bytes:
    return pickle.dumps(serialize_executable.serialize(executable))


def _load(stored: bytes) -> Any:
    code, inputs, outputs = pickle.loads(stored)
    return serialize_executable.deserialize_and_load(
        code, inputs, outputs, execution_devices=jax.devices()[:1]
    )


def _compile(lowered: Any, hot: bool) -> Any:
    """The options are XLA's internal ones. Without them results are the same, and come slower."""
    wanted = [_QUICK_TO_RUN] if hot else [_QUICK_TO_COMPILE | _OLDER_EMITTERS, _QUICK_TO_COMPILE]
    for options in wanted if jax.default_backend() == "cpu" else ():
        with suppress(jax.errors.JaxRuntimeError):
            return lowered.compile(options)
    return lowered.compile()


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """`call` for a function that has the user's own code in it, and so cannot be kept."""
    compiled: list[Any] = []

    def run(*arrays: Any) -> Any:
        if not compiled:
            with announced(NOTICE):
                compiled.append(_compile(jax.jit(function).lower(*arrays), hot=False))
        return compiled[0](*arrays)

    return run


def _processor() -> str:
    """What machine code depends on. Hosts that agree on it share their entries."""
    instructions = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    device = jax.devices()[0]
    facts = platform.machine(), instructions, device.device_kind, device.client.platform_version
    return f"{facts}{os.environ.get('XLA_FLAGS')}"


@cache
def _keep_freed_memory() -> None:
    """XLA allocates each block's buffers anew, and faulting in fresh pages costs as much as the
    arithmetic. Once glibc has freed one large array, it keeps smaller ones for reuse."""
    np.empty(31 * 2**20, np.uint8)
