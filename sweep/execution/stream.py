"""Compute blocks one after another, here or on a Dask cluster."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np

from sweep.execution.blocks import Block, Blocks, Task
from sweep.execution.progress import with_progress
from sweep.execution.tiling import Box
from sweep.inputs.errors import InputError, quote
from sweep.version import __version__

Reducer = Callable[[Box, Block], Any]


def stream(
    blocks: Blocks, numbers: Sequence[int], client: Any = None, reduce: Reducer | None = None
) -> Iterator[tuple[int, Any]]:
    """Each block with its number, in any order. A cluster sends back `reduce` of it instead."""
    found = (
        _here(blocks, numbers) if client is None else _on_cluster(blocks, numbers, client, reduce)
    )
    return with_progress(found, len(numbers))


def _here(blocks: Blocks, numbers: Iterable[int]) -> Iterator[tuple[int, Block]]:
    """The next block is being computed while the caller handles this one."""
    running: list[tuple[int, Task, Any]] = []
    for number in numbers:
        task = blocks.task(number)
        running.append((number, task, task.start()))
        if len(running) > 1:
            number, task, matrices = running.pop(0)
            yield number, task.finish(matrices)
    for number, task, matrices in running:
        yield number, task.finish(matrices)


@contextmanager
def connect(scheduler: Any) -> Iterator[Any]:
    """The Dask client for a client or an address; None for None."""
    if scheduler is None or (hasattr(scheduler, "submit") and hasattr(scheduler, "nthreads")):
        yield scheduler
        return
    if not isinstance(scheduler, str):
        raise InputError(
            f"scheduler: expected a Dask client or an address, not {quote(scheduler)}."
        )
    try:
        from distributed import Client
    except ImportError:
        raise InputError(
            'scheduler: it needs the extra "cluster". '
            'Run `pip install ".[cluster]"` in the checkout.'
        ) from None
    try:
        client = Client(scheduler, timeout=10, set_as_default=False)
    except (OSError, ValueError):
        raise InputError(
            f"scheduler: none answers at {quote(scheduler)}. Start one with `dask scheduler`, and "
            "give the address that it prints."
        ) from None
    with client:
        yield client


def _on_cluster(
    blocks: Blocks, numbers: Iterable[int], client: Any, reduce: Reducer | None
) -> Iterator[tuple[int, Any]]:
    """A task carries its own inputs, so Dask can repeat it elsewhere when a worker dies."""
    from distributed import as_completed

    _check_workers(client)
    waiting, futures = iter(numbers), as_completed(loop=client.loop)
    # Finished blocks wait on the workers, and come back one at a time.
    window = 2 * sum(client.nthreads().values()) + 2

    def submit(count: int) -> None:
        for number in islice(waiting, count):
            futures.add(client.submit(_work, number, blocks.task(number), reduce, pure=False))

    submit(window)
    for future in futures:
        submit(1)
        yield future.result()


def _check_workers(client: Any) -> None:
    try:
        client.wait_for_workers(1, timeout=30)
    except TimeoutError:
        raise InputError(
            "scheduler: it has no workers. Start some with `dask worker ADDRESS`."
        ) from None
    cure = f"Install llm-sweep {__version__} on every worker."
    try:
        versions = set(client.run(_version).values())
    except ImportError:
        raise InputError(f"scheduler: a worker cannot import sweep. {cure}") from None
    if versions - {__version__}:
        raise InputError(f"scheduler: the workers have versions {sorted(versions)}. {cure}")


def _version() -> str:
    return __version__


def _work(number: int, task: Task, reduce: Reducer | None) -> tuple[int, Any]:
    block = task.finish(task.start())
    if reduce is not None:
        return number, reduce(task.box, block)
    return number, {name: np.array(values, order="C") for name, values in block.items()}
