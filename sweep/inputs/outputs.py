"""Files to write: checked before any work, never one of the inputs, and replaced in one step."""

import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from sweep.inputs.errors import InputError

_inputs: ContextVar[list[Path] | None] = ContextVar("inputs", default=None)


@contextmanager
def protecting_inputs() -> Iterator[None]:
    """For one command or call: refuse to write any file that it has read. It also decorates."""
    token = _inputs.set([] if _inputs.get() is None else _inputs.get())
    try:
        yield
    finally:
        _inputs.reset(token)


def note_input(path: Path) -> None:
    """Every reader of a user's file calls this."""
    if (inputs := _inputs.get()) is not None:
        inputs.append(path)


def is_input(path: Path) -> bool:
    """Whether the command has read this file, under any of its names."""
    return path.exists() and any(
        os.path.exists(p) and path.samefile(p) for p in _inputs.get() or ()
    )


def unwritable(path: Path, reason: object) -> InputError:
    """The error for an output that cannot be written."""
    reason = getattr(reason, "strerror", None) or reason
    return InputError(f"{path}: cannot be written ({reason}). Choose another place for it.")


def check_writable(path: Path) -> None:
    """Refuse now a path that could not be written later. It leaves no trace."""
    try:
        with suppress(FileNotFoundError):
            path.stat()  # It fails for a loop of links, which `exists` takes for nothing.
        if path.exists() and not path.is_file():
            raise unwritable(path, "it is a folder" if path.is_dir() else "it is no plain file")
        if path.exists() and not os.access(path, os.W_OK):
            raise unwritable(path, "it is read-only")
        if is_input(path):
            raise InputError(f"{path}: the output would replace the input. Choose another name.")
        tempfile.TemporaryFile(dir=next(filter(Path.exists, path.absolute().parents))).close()
    except OSError as error:
        raise unwritable(path, error) from None


def make_room(path: Path) -> Path:
    """Check a path and make its folder. Return the file that it names, behind any links."""
    check_writable(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(path, error) from None
    return path.resolve()


def move_over(source: Path, target: Path) -> None:
    """Replace a file, which keeps its permissions."""
    with suppress(FileNotFoundError):
        shutil.copymode(target, source)
    source.replace(target)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, and move it to `path` only if writing it succeeds."""
    target = make_room(path)
    scratch = target.with_name(f".{os.getpid()}.{threading.get_ident()}.{target.name}")
    try:
        yield scratch
        move_over(scratch, target)
    except OSError as error:
        raise unwritable(path, error) from None
    finally:
        if os.path.exists(scratch):
            scratch.unlink()
