"""Read text files as people save them, within fixed limits."""

import bz2
import codecs
import gzip
import json
import lzma
import os
import re
import tomllib
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from sweep.inputs.errors import InputError, place, quote
from sweep.inputs.outputs import note_input

DATA = Path(__file__).parent / "data"
MAX_TOML_BYTES = 4 * 2**20
MAX_DATA_BYTES = 64 * 2**20
MAX_DEPTH = 24

COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}

_LONG_DOTTED_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){100}""")

PathLike = str | os.PathLike[str]


def as_path(value: object) -> Path:
    """A path, with `~` expanded."""
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise InputError(f"expected the path of a file, not {quote(value)}.")
    return Path(os.path.expanduser(value))


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """The bytes of a file or a pipe, decompressed if its name says so."""
    note_input(path)
    try:
        with COMPRESSED.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        cause = getattr(error, "strerror", None)
        cure = "Check the path." if cause else "Check that the file is whole."
        raise InputError(f"{path}: cannot be read ({cause or error}). {cure}") from None


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    with opened(path) as file:
        return file.read(max_bytes)


def _decode(raw: bytes, path: Path) -> tuple[str, str]:
    from bs4.dammit import UnicodeDammit

    decoded = UnicodeDammit(raw or b"\n", user_encodings=["utf-8", "windows-1252"])
    if "\0" in (text := decoded.unicode_markup or ""):
        raise InputError(f"{path}: not a text file. Save it as plain text in UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n"), decoded.original_encoding or "utf-8"


def read_text(path: Path, max_bytes: int = MAX_DATA_BYTES) -> str:
    """The text of a file, with plain line ends."""
    raw = _read_bytes(path, max_bytes + 1)
    if len(raw) > max_bytes:
        size = max(path.stat().st_size, max_bytes)
        raise InputError(
            f"{path}: too large: {size / 2**20:,.0f} MiB, over the limit of {max_bytes // 2**20} "
            "MiB. Check that it is the right file; write long lists as ranges."
        )
    return _decode(raw, path)[0]


def read_head(file: IO[bytes], path: Path) -> tuple[str, str]:
    """The start of a file of any size, and its encoding. The file is left at its start."""
    head = file.read(2**16)
    file.seek(0)
    with suppress(UnicodeDecodeError):  # Drop a last character of UTF-8 that was cut in two.
        head = codecs.getincrementaldecoder("utf-8")().decode(head).encode()
    return _decode(head, path)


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
