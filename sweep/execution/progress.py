"""What a terminal shows during a wait."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")

_notices: list[str] = []


def with_progress(items: Iterator[Item], total: int) -> Iterator[Item]:
    """Show a bar with the time left."""
    if total < 8 or not sys.stderr.isatty():
        yield from items
        return
    from rich.console import Console
    from rich.progress import track

    title = _notices[-1] if _notices else "Sweeping"
    yield from track(items, title, total, console=Console(stderr=True), transient=True)


@contextmanager
def announced(notice: str) -> Iterator[None]:
    """Say what is going on, on a line that is cleared afterwards."""
    _notices.append(notice)
    _show(notice)
    try:
        yield
    finally:
        _notices.remove(notice)
        _show(_notices[-1] if _notices else "")


def _show(notice: str) -> None:
    if sys.__stderr__ and sys.stderr.isatty():
        print(f"\r{notice:<79}\r", end="", file=sys.__stderr__, flush=True)
