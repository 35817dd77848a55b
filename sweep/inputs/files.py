"""Read text files as people save them, within fixed limits, and replace files in one step."""

import codecs
import json
import os
import re
import tempfile
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sweep.inputs.errors import InputError, place, quote

DATA = Path(__file__).parent / "data"
MOST_TOML_BYTES = 4 * 2**20
MOST_DATA_BYTES = 64 * 2**20
MOST_DEPTH = 24

_LONG_DOTTED_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){100}""")

PathLike = str | os.PathLike[str]


def as_path(value: object) -> Path:
    """A path, with `~` expanded."""
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise InputError(f"expected the path of a file, not {quote(value)}.")
    return Path(os.path.expanduser(value))


def read_text(path: Path, most: int = MOST_DATA_BYTES) -> str:
    """The text of a file in UTF-8, UTF-16 or Windows-1252, with plain line ends."""
    try:
        with path.open("rb") as file:
            raw = file.read(most + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if len(raw) > most:
        raise InputError(
            f"{path}: too large: {max(path.stat().st_size, most) / 2**20:,.0f} MiB, over the limit "
            f"of {most // 2**20} MiB. Check that it is the right file; write long lists as ranges."
        )
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    if "\0" in text:
        raise InputError(f"{path}: not a text file. Save it as plain text in UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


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
    text = read_text(path, MOST_TOML_BYTES)
    with place(path):
        return parse_toml(text)


def read_json(path: Path) -> Any:
    """The contents of a JSON file."""
    text = read_text(path)
    with place(path):
        return parse_json(text)


_TOO_DEEP = f"nested more than {MOST_DEPTH} levels deep. Check that it is the right file."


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
    for _ in range(MOST_DEPTH):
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
        if path.exists() and not path.is_file():
            raise unwritable(path, "it is a folder" if path.is_dir() else "it is no plain file")
        if path.exists() and not os.access(path, os.W_OK):
            raise unwritable(path, "it is read-only")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise unwritable(path, error) from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, and move it to `path` only if writing it succeeds."""
    check_writable(path)
    target = path.resolve()
    scratch = target.with_name(f".{os.getpid()}.{target.name}")
    try:
        yield scratch
        scratch.replace(target)
    except OSError as error:
        raise unwritable(path, error) from None
    finally:
        if os.path.exists(scratch):
            scratch.unlink()
