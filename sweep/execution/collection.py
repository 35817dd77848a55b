"""Python's garbage collector, which takes a quarter of the time of reading many shapes."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

RARELY = 200_000
"""The new objects after which it runs."""


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """For work that makes many small objects and keeps them. It also decorates."""
    usual = gc.get_threshold()
    gc.set_threshold(RARELY)
    try:
        yield
    finally:
        if usual[0] != RARELY:  # Or another thread's call set it, and will restore it.
            gc.set_threshold(*usual)
