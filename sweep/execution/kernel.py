"""Compile the formulas for a matrix of points, and keep the result between processes."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import jax
import numpy as np
import platformdirs
from jax import Array, export
from jax.experimental.compilation_cache import compilation_cache

from sweep import formulas
from sweep.formulas.fusion import together
from sweep.formulas.point import predict
from sweep.formulas.records import POISSON, Features, Point

SCALAR, ROW, COLUMN, CELL = range(4)
"""What a leaf of the point varies over. The leaves of each kind travel as one stacked array."""

_CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_disable_hlo_passes": "algsimp",  # see formulas.fusion
}
_QUICK_TO_COMPILE = {"xla_cpu_use_fusion_emitters": False}


class Signature(NamedTuple):
    """All that the compiled code depends on."""

    features: Features
    outputs: tuple[str, ...] | None  # None for every one
    kinds: tuple[int, ...]  # of each leaf
    rows: int
    columns: int

    def pack_shape(self, kind: int) -> tuple[int, ...]:
        """The shape of the stacked leaves of one kind."""
        each = ((), (self.rows,), (self.columns,), (self.rows, self.columns))[kind]
        return (self.kinds.count(kind), *each)


def _placeholder(kind: Any) -> Any:
    is_record = hasattr(kind, "_fields")
    return kind(*map(_placeholder, get_type_hints(kind).values())) if is_record else 0


_STRUCTURE = jax.tree.structure(_placeholder(Point))


def _matrix_function(signature: Signature) -> Callable[..., dict[str, Array]]:
    def one(features: Features, packs: list[list[Array]], halvings: Array) -> dict[str, Array]:
        remaining = [iter(pack) for pack in packs]
        point = jax.tree.unflatten(_STRUCTURE, [next(remaining[kind]) for kind in signature.kinds])
        variables = predict(point, features, halvings)
        return {name: variables[name] for name in signature.outputs or variables}

    def matrix(features: Features, packs: list[Array], halvings: Array) -> dict[str, Array]:
        cell = partial(one, features)
        row = jax.vmap(cell, ([None, None, 0, 0], None), axis_size=signature.columns)
        rows = jax.vmap(row, ([None, 0, None, 0], None), axis_size=signature.rows)
        leaves = [
            [jax.lax.index_in_dim(pack, i, keepdims=False) for i in range(len(pack))]
            for pack in packs
        ]
        return together(rows(leaves, halvings))

    def either(packs: list[Array], halvings: Array, plain: Array) -> dict[str, Array]:
        """Plain models take a shorter path. Both are compiled, so a new model compiles nothing."""
        features = signature.features
        general = partial(matrix, features)
        if signature.outputs is None or POISSON in features.arrivals or features.sensitivities:
            return general(packs, halvings)  # Here compiling costs more than running.
        shorter = partial(matrix, features._replace(plain=True))
        return jax.lax.cond(plain, shorter, general, packs, halvings)

    return either


@lru_cache(maxsize=64)
def kernel(signature: Signature) -> Callable[..., dict[str, Array]]:
    """From the four packs, the bisection steps and `is_plain` to a matrix for each output.

    JAX's persistent cache saves the compilation but not the tracing, which takes as long. So the
    traced program is kept in the same folder.
    """
    _keep_freed_memory()
    folder = use_persistent_cache()
    key = hashlib.sha256(f"{signature}{source_digest()}".encode()).hexdigest()
    path = folder and folder / "traced" / key
    program = _load(path) if path else None
    if program is None:
        shapes = [jax.ShapeDtypeStruct(signature.pack_shape(kind), np.float32) for kind in range(4)]
        with jax.enable_x64(False):
            traced = export.export(jax.jit(_matrix_function(signature)))
            stored = bytes(traced(shapes, np.int32(0), np.False_).serialize())
        program = export.deserialize(bytearray(stored))
        if path:
            _save(path, stored)
    return jit(program.call, large=signature.outputs is not None)


def jit(function: Callable[..., Any], large: bool = False, **options: Any) -> Callable[..., Any]:
    """`jax.jit`, set up for the formulas: to run quickly if `large`, else to compile quickly."""
    use_persistent_cache()
    return jax.jit(function, compiler_options=_compiler_options(large), **options)


@cache
def _compiler_options(large: bool) -> dict[str, Any] | None:
    """The options are XLA's internal ones. Without them results are the same, and come slower."""
    if jax.default_backend() != "cpu":
        return None
    for options in (_CPU_OPTIONS | _QUICK_TO_COMPILE, _CPU_OPTIONS)[large:]:
        with suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda: 0).lower().compile(options)
            return options
    return None


def _load(path: Path) -> export.Exported | None:
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return export.deserialize(bytearray(stored[32:]))
    return None


def _save(path: Path, stored: bytes) -> None:
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(hashlib.sha256(stored).digest() + stored)


@cache
def source_digest() -> str:
    """Changes with the formulas, JAX and the kind of device."""
    files = [*sorted(Path(formulas.__file__).parent.glob("*.py")), Path(__file__)]
    code = b"".join(file.read_bytes() for file in files)
    return hashlib.sha256(code + f"{jax.__version__}{jax.default_backend()}".encode()).hexdigest()


@cache
def use_persistent_cache() -> Path | None:
    """Turn on JAX's persistent cache, in the user's cache folder unless they chose another."""
    chosen = jax.config.values["jax_compilation_cache_dir"]
    if not jax.config.values["jax_enable_compilation_cache"] or "://" in (chosen or ""):
        return None
    folder = Path(chosen or platformdirs.user_cache_path("llm-sweep"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return None
    if not chosen:
        jax.config.update("jax_compilation_cache_dir", str(folder))
        compilation_cache.reset_cache()
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    return folder


@cache
def _keep_freed_memory() -> None:
    """XLA allocates each block's buffers anew, and faulting in fresh pages costs as much as the
    arithmetic. Once glibc has freed one large array, it keeps smaller ones for reuse."""
    np.empty(31 * 2**20, np.uint8)
