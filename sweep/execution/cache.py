"""Keep traced and compiled formulas between processes.

JAX's own persistent cache is a setting of the whole process, and saves no tracing, which takes as
long as compiling. So the formulas have a folder of their own.
"""

import ast
import hashlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import jax
import platformdirs
from filelock import FileLock

PACKAGE = Path(__file__).parent.parent
MAX_CACHE_BYTES = 2**29
CHECKSUM_BYTES = 32

Code = TypeVar("Code")

_UNUSABLE = (OSError, ValueError, jax.errors.JaxRuntimeError)
"""An entry that cannot be read or written only costs the time to make it again."""
_CACHED_SOURCES = (
    "formulas/**/*.py",
    "execution/bins_first.py",
    "execution/compiler.py",
    "execution/kernel.py",
    "execution/primitives.py",
    "execution/program.py",
    "calibration/residuals.py",
)


def cached(
    identity: str,
    make: Callable[[], Code],
    dump: Callable[[Code], bytes] = pickle.dumps,
    load: Callable[[bytes], Code] = pickle.loads,
) -> Code:
    """The entry for `identity` and today's formulas. Of several processes, only one makes it."""
    folder = cache_folder()
    if folder is None:
        return make()
    path = folder / hashlib.sha256(f"{identity}{source_digest()}".encode()).hexdigest()
    with _locked(path):
        with suppress(*_UNUSABLE):
            return load(_read(path))
        code = make()
        with suppress(*_UNUSABLE):
            entry = dump(code)
            path.write_bytes(hashlib.sha256(entry).digest() + entry)
            _drop_oldest(folder)
        return code


def cache_folder() -> Path | None:
    """Inside JAX's cache folder if the user has chosen one; None if they have turned that off."""
    chosen = jax.config.values["jax_compilation_cache_dir"]
    if not jax.config.values["jax_enable_compilation_cache"] or "://" in (chosen or ""):
        return None
    return Path(chosen or platformdirs.user_cache_path("llm-sweep")) / "executables"


@cache
def source_digest() -> str:
    """Changes with the code of the formulas, with JAX and with Python."""
    files = [file for pattern in _CACHED_SOURCES for file in sorted(PACKAGE.glob(pattern))]
    code = "".join(without_prose(file.read_bytes()) for file in files)
    return hashlib.sha256(f"{code}{jax.__version__}{sys.version}".encode()).hexdigest()


def without_prose(source: bytes) -> str:
    """A module's syntax tree, which its comments, docstrings and layout do not change."""

    def is_docstring(statement: ast.stmt) -> bool:
        return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)

    def strip(node: ast.AST) -> None:
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [statement for statement in node.body if not is_docstring(statement)]
            for statement in node.body:
                strip(statement)

    strip(tree := ast.parse(source))
    return ast.dump(tree, annotate_fields=False)


@contextmanager
def _locked(entry: Path) -> Iterator[None]:
    """Entries share 256 lock files. A folder that cannot be written is read without a lock."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(entry.parent / "locks" / entry.name[:2]))
        yield


def _read(path: Path) -> bytes:
    stored = path.read_bytes()
    checksum, entry = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
    if hashlib.sha256(entry).digest() != checksum:
        raise ValueError(f"{path} is damaged")
    with suppress(OSError):
        os.utime(path)
    return entry


def _drop_oldest(folder: Path) -> None:
    """Keep the entries that were used last, up to MAX_CACHE_BYTES."""
    entries, size = [entry for entry in os.scandir(folder) if entry.is_file()], 0
    for entry in sorted(entries, key=lambda entry: -entry.stat().st_mtime):
        size += entry.stat().st_size
        if size > MAX_CACHE_BYTES:
            os.unlink(entry)
