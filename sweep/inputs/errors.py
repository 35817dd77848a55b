"""The error for bad input, and the pieces that its messages are made of."""

import difflib
import graphlib
import re
import reprlib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache


class InputError(ValueError):
    """Bad input. The message names the place, the cause and the cure."""

    __module__ = "sweep"


@contextmanager
def place(name: object) -> Iterator[None]:
    """Put `name` in front of each line of the message of any InputError raised inside."""
    try:
        yield
    except InputError as error:
        lines = (f"{name}: {line}" if name else line for line in str(error).split("\n"))
        raise InputError("\n".join(lines)) from None


def warn(message: str) -> None:
    """Tell the user of something that does not stop the work."""
    warnings.warn(message, UserWarning, stacklevel=3)


def quote(value: object) -> str:
    """A user's value, short enough for a message."""
    if isinstance(value, str):
        return '"' + repr(value if len(value) <= 200 else value[:200] + "...")[1:-1] + '"'
    return reprlib.repr(value) if isinstance(value, list | dict | tuple) else str(value)[:80]


def listing(names: Iterable[object], most: int = 12) -> str:
    """Names separated by commas, and a count of those beyond `most`."""
    names = [str(name) for name in names]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """A name without letter case, spaces, hyphens or underscores."""
    return re.sub(r"[\s_\-\u2010-\u2015]+", "", name).casefold()


def find(name: object, known: Iterable[str]) -> str | None:
    """The known name that differs from `name` at most in case and spacing."""
    known = list(known)
    if not isinstance(name, str) or name in known:
        return name if isinstance(name, str) else None
    return next((option for option in known if fold(option) == fold(name)), None)


def choose(name: object, known: Iterable[str], noun: str, cure: str = "") -> str:
    """Like `find`, but an unknown or ambiguous name is an error that suggests the nearest."""
    known = list(known)
    if (found := find(name, known)) is not None:
        return found
    cure = cure or f"Choose from {listing(known, 20)}."
    folded, wanted = {fold(option): option for option in known}, fold(str(name))[:200]
    longer = [option for key, option in folded.items() if wanted and key.startswith(wanted)]
    if len(longer) > 1:
        raise InputError(f"{quote(name)} is ambiguous: it could be {listing(longer)}. Name one.")
    nearest = longer or [folded[key] for key in difflib.get_close_matches(wanted, folded, 1)]
    hint = f' Did you mean "{nearest[0]}"?' if nearest else ""
    raise InputError(f"no {noun} named {quote(name)}.{hint} {cure}")


def as_table(value: object, example: str) -> dict[str, object]:
    """`value`, which must be a table with text keys."""
    if not isinstance(value, dict) or not all(isinstance(k, str) and k.strip() for k in value):
        raise InputError(f"expected a table of named entries, not {quote(value)}. Write {example}.")
    return value


def known_keys(table: dict[str, object], known: Iterable[str], cure: str = "") -> dict[str, object]:
    """The table with its keys in their proper spelling."""
    known, result, faults = list(known), {}, Faults()
    for key, value in table.items():
        with faults.noting():
            name = choose(key, known, "key", cure)
            if name in result:
                raise InputError(f"{name} is given twice. Remove one.")
            result[name] = value
    faults.raise_any()
    return result


def bases_first(tables: dict[str, object], title: str) -> list[str]:
    """The names of tables, each after the one that its `base` names."""
    bases = {}
    for name, table in tables.items():
        base = table.get(find("base", table) or "") if isinstance(table, dict) else None
        bases[name] = {find(base, tables) or name} - {name}
    try:
        return list(graphlib.TopologicalSorter(bases).static_order())
    except graphlib.CycleError as error:
        circle = error.args[1][1:]
        raise InputError(
            f"{title}.{circle[0]}: base: {listing(circle)} are based on each other. "
            "Base one of them on something else."
        ) from None


class Faults:
    """Collects the errors of independent checks, so that the user sees them all at once."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    @contextmanager
    def noting(self, name: object = "") -> Iterator[None]:
        """Note an error raised inside, under the place `name`, and go on."""
        try:
            with place(name):
                yield
        except InputError as error:
            self.messages.append(str(error))

    def raise_any(self) -> None:
        """Raise one error with a line for each."""
        if self.messages:
            raise InputError("\n".join(self.messages))
