"""Read text files as people save them, within fixed limits, and replace files in one step."""

import json
import os
import re
import shutil
import tempfile
import threading
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sweep.inputs.errors import InputError, place, quote

DATA = Path(__file__).parent / "data"
MAX_TOML_BYTES = 4 * 2**20
MAX_DATA_BYTES = 64 * 2**20
MAX_DEPTH = 24

_LONG_DOTTED_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){100}""")

PathLike = str | os.PathLike[str]


def as_path(value: object) -> Path:
    """A path, with `~` expanded."""
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise InputError(f"expected the path of a file, not {quote(value)}.")
    return Path(os.path.expanduser(value))


def _read_bytes(path: Path, most: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(most)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None


def _decode(raw: bytes, path: Path) -> tuple[str, str]:
    from bs4.dammit import UnicodeDammit

    decoded = UnicodeDammit(raw or b"\n", user_encodings=["utf-8", "windows-1252"])
    if "\0" in (text := decoded.unicode_markup or ""):
        raise InputError(f"{path}: not a text file. Save it as plain text in UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n"), decoded.original_encoding or "utf-8"


def read_text(path: Path, most: int = MAX_DATA_BYTES) -> str:
    """The text of a file, with plain line ends."""
    raw = _read_bytes(path, most + 1)
    if len(raw) > most:
        raise InputError(
            f"{path}: too large: {max(path.stat().st_size, most) / 2**20:,.0f} MiB, over the limit "
            f"of {most // 2**20} MiB. Check that it is the right file; write long lists as ranges."
        )
    return _decode(raw, path)[0]


def read_head(path: Path) -> tuple[str, str]:
    """The start of a file of any size, and its encoding."""
    return _decode(_read_bytes(path, 2**16), path)


def is_netcdf(path: Path) -> bool:
    """Going by a file's first bytes, or else its name."""
    with suppress(InputError):
        if os.path.isfile(path) and _read_bytes(path, 4) in (
            b"\x89HDF",
            b"CDF\1",
            b"CDF\2",
            b"CDF\5",
        ):
            return True
    return path.suffix == ".nc"


def shipped(name: str) -> dict[str, Any]:
    """One of the package's own TOML files."""
    return tomllib.loads((DATA / name).read_text(encoding="utf-8"))


def parse_toml(text: str) -> dict[str, Any]:
    """A TOML document."""
    if _LONG_DOTTED_KEY.search(text):  # The parser would take quadratic time over it.
        raise InputError(_TOO_DEEP)
    # Text copied from a page may have no-break spaces, which nobody can see to mend.
    return _parse(tomllib.loads, text.replace("\u00a0", " "), "TOML")


def parse_json(text: str) -> Any:
    """A JSON document."""
    return _parse(json.loads, text, "JSON")


def read_toml(path: Path) -> dict[str, Any]:
    """The contents of a TOML file."""
    text = read_text(path, MAX_TOML_BYTES)
    with place(path):
        return parse_toml(text)


def read_json(path: Path) -> Any:
    """The contents of a JSON file."""
    text = read_text(path)
    with place(path):
        return parse_json(text)


_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep. Check that it is the right file."


def _parse(loads: Callable[[str], Any], text: str, language: str) -> Any:
    try:
        document = loads(text)
    except RecursionError:
        raise InputError(_TOO_DEEP) from None
    except ValueError as error:
        cure = 'Text and values with units need straight quotes, as in "200 ms".'
        cure = cure if language == "TOML" else "Mend that line, or save the file again."
        raise InputError(f"not valid {language}: {str(error)[:200]}. {cure}") from None
    level = [document]
    for _ in range(MAX_DEPTH):
        nested = (item for item in level if isinstance(item, dict | list))
        level = [v for item in nested for v in (item.values() if isinstance(item, dict) else item)]
    if level:
        raise InputError(_TOO_DEEP)
    return document


def unwritable(path: Path, reason: object) -> InputError:
    """The error for an output that cannot be written."""
    reason = getattr(reason, "strerror", None) or reason
    return InputError(f"{path}: cannot be written ({reason}). Choose another place for it.")


def check_writable(path: Path) -> None:
    """Make the folder of `path`, and refuse now a path that could not be written later."""
    try:
        with suppress(FileNotFoundError):
            path.stat()  # It fails for a loop of links, which `exists` takes for nothing.
        if path.exists() and not path.is_file():
            raise unwritable(path, "it is a folder" if path.is_dir() else "it is no plain file")
        if path.exists() and not os.access(path, os.W_OK):
            raise unwritable(path, "it is read-only")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise unwritable(path, error) from None


def move_over(source: Path, target: Path) -> None:
    """Replace a file, which keeps its permissions."""
    with suppress(FileNotFoundError):
        shutil.copymode(target, source)
    source.replace(target)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, and move it to `path` only if writing it succeeds."""
    check_writable(path)
    target = path.resolve()
    scratch = target.with_name(f".{os.getpid()}.{threading.get_ident()}.{target.name}")
    try:
        yield scratch
        move_over(scratch, target)
    except OSError as error:
        raise unwritable(path, error) from None
    finally:
        if os.path.exists(scratch):
            scratch.unlink()
