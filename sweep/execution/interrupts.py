"""Ctrl-C that arrives during a garbage collection, where Python can only ignore it."""

import _thread
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

RETRY_SECONDS = 0.02


@contextmanager
def interruptible() -> Iterator[None]:
    """JAX runs Python code in every collection. An interrupt lost there is sent again."""
    usual, retries = sys.unraisablehook, []

    def retry_interrupts(ignored: Any) -> None:
        if ignored.exc_type is not KeyboardInterrupt:
            usual(ignored)
            return
        retries.append(threading.Timer(RETRY_SECONDS, _thread.interrupt_main))
        retries[-1].start()

    sys.unraisablehook = retry_interrupts
    try:
        yield
    finally:
        sys.unraisablehook = usual
        for retry in retries:
            retry.cancel()
    if retries:
        raise KeyboardInterrupt
