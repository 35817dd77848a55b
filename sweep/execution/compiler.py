"""Compile functions of the formulas, and keep the machine code between processes.

JAX's own persistent cache is a setting of the whole process, and saves no tracing, which takes as
long as compiling. So the executables have a folder of their own.
"""

import hashlib
import os
import pickle
import platform
import sys
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
import platformdirs
from jax.experimental import serialize_executable

from sweep.execution.progress import announced

NOTICE = "Compiling, once for this kind of sweep..."
PACKAGE = Path(__file__).parent.parent
MOST_CACHE_BYTES, MOST_LOADED = 2**29, 128

_QUICK_TO_RUN: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_disable_hlo_passes": "algsimp",  # see formulas.fusion
}
_QUICK_TO_COMPILE = _QUICK_TO_RUN | {"xla_backend_optimization_level": 0}
_OLDER_EMITTERS = {"xla_cpu_use_fusion_emitters": False}
_compiling = threading.Lock()
_executables: dict[Any, Any] = {}


def call(function: Callable[..., Any], *arrays: Any, hot: bool = False, **static: Any) -> Any:
    """Run `function` on records of 32-bit arrays, compiled to run quickly if it is `hot`, and
    otherwise to compile quickly. Each value of `static` has its own code."""
    leaves, structure = jax.tree.flatten(arrays)
    shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    key = (function, structure, shapes, tuple(static.items()))
    with _compiling:
        if (key, hot) not in _executables:
            if len(_executables) >= MOST_LOADED:
                del _executables[next(iter(_executables))]
            _executables[key, hot] = _executable(*key, hot)
        executable = _executables[key, hot]
    return executable(*arrays)


def _executable(
    function: Callable[..., Any], structure: Any, shapes: Any, static: Any, hot: bool
) -> Any:
    """One that runs quickly serves just as well where it was not asked for."""
    _keep_freed_memory()
    identity = (
        f"{function.__module__}{function.__name__}{structure}{shapes}{static}{source_digest()}"
    )
    folder, name = cache_folder(), hashlib.sha256(identity.encode()).hexdigest()
    for kind in dict.fromkeys((True, hot)):
        stored = _executables.get(((function, structure, shapes, static), kind))
        if stored := stored or (folder and _load(folder / f"{name}-{kind:d}")):
            return stored
    arrays = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*shape) for shape in shapes])

    def applied(*arrays: Any) -> Any:
        return function(*arrays, **dict(static))

    # What comes out of JAX's own cache loses its kernels when saved again. A new name misses it.
    applied.__name__ = f"sweep_{uuid.uuid4().hex}"
    with announced(NOTICE), jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
        compiled = _compile(jax.jit(applied).lower(*arrays), hot)
    if folder:
        _save(folder / f"{name}-{hot:d}", compiled)
    return compiled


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


def cache_folder() -> Path | None:
    """Inside JAX's cache folder if the user has chosen one; None if they have turned that off."""
    chosen = jax.config.values["jax_compilation_cache_dir"]
    if not jax.config.values["jax_enable_compilation_cache"] or "://" in (chosen or ""):
        return None
    return Path(chosen or platformdirs.user_cache_path("llm-sweep")) / "executables"


def _load(path: Path) -> Any:
    """None for an entry that is missing or damaged, which is then written anew."""
    with suppress(OSError, jax.errors.JaxRuntimeError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            with suppress(OSError):
                os.utime(path)
            code, inputs, outputs = pickle.loads(stored[32:])
            return serialize_executable.deserialize_and_load(
                code, inputs, outputs, execution_devices=jax.devices()[:1]
            )
    return None


def _save(path: Path, compiled: Any) -> None:
    """Write an entry, and drop those used longest ago once the folder is too large."""
    with suppress(OSError, ValueError, jax.errors.JaxRuntimeError):
        stored = pickle.dumps(serialize_executable.serialize(compiled))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(stored).digest() + stored)
        size = 0
        for entry in sorted(os.scandir(path.parent), key=lambda entry: -entry.stat().st_mtime):
            size += entry.stat().st_size
            if size > MOST_CACHE_BYTES:
                os.unlink(entry)


@cache
def source_digest() -> str:
    """Changes with the compiled source, JAX and the kind of processor or device."""
    others = ("execution/compiler.py", "execution/kernel.py", "calibration/fitting.py")
    files = [*sorted(PACKAGE.glob("formulas/**/*.py")), *(PACKAGE / name for name in others)]
    features = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    device = jax.devices()[0].device_kind, platform.node(), features, os.environ.get("XLA_FLAGS")
    facts = f"{jax.__version__}{sys.version}{device}".encode()
    return hashlib.sha256(b"".join(file.read_bytes() for file in files) + facts).hexdigest()


@cache
def _keep_freed_memory() -> None:
    """XLA allocates each block's buffers anew, and faulting in fresh pages costs as much as the
    arithmetic. Once glibc has freed one large array, it keeps smaller ones for reuse."""
    np.empty(31 * 2**20, np.uint8)
