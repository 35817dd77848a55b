"""Put blocks together in memory."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import psutil

from sweep.execution.blocks import Block, Blocks
from sweep.execution.stream import stream
from sweep.execution.tiling import flat_tiling
from sweep.grids.columns import Columns
from sweep.inputs.errors import InputError
from sweep.inputs.units import show
from sweep.inputs.variables import VARIABLES, applicable


def result_bytes(blocks: Blocks) -> int:
    """The size of the variables of all blocks."""
    widths = (np.dtype(VARIABLES[name.partition(":")[0]].dtype).itemsize for name in blocks.outputs)
    return math.prod(blocks.boxes.shape) * sum(widths)


def free_memory() -> int:
    """Bytes that this process can still have, within its container's limit if it has one."""
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    return int(min(psutil.virtual_memory().available, int(text) if text.isdigit() else math.inf))


def gather(blocks: Blocks, computed: Iterable[tuple[int, Block]]) -> dict[str, np.ndarray]:
    """Whole arrays by variable. They lie in memory in the order of the loops, and are viewed in
    the grid's, with `wrt` last."""
    size, free = result_bytes(blocks), free_memory()
    if size > 0.8 * free:
        raise InputError(
            f"the result would take {show(size, 'bytes')} for {math.prod(blocks.boxes.shape):,} "
            f"points, and {show(free, 'bytes')} of memory is free. Write it to a file with `out`, "
            "ask for fewer `outputs`, or give the grid to `pareto`, which stores nothing."
        )
    order = blocks.tiling.order
    shape, back = [blocks.boxes.shape[axis] for axis in order], np.argsort(order)
    arrays: dict[str, np.ndarray] = {}
    parts: dict[str, np.ndarray] = {}
    for variable in dict.fromkeys(name.partition(":")[0] for name in blocks.outputs):
        names = [name for name in blocks.outputs if name.partition(":")[0] == variable]
        stacked = np.empty([len(names), *shape], VARIABLES[variable].dtype).transpose(
            [*(back + 1), 0]
        )
        parts |= {name: stacked[..., position] for position, name in enumerate(names)}
        arrays[variable] = stacked if names != [variable] else parts[variable]
    for number, block in computed:
        box = blocks.boxes[number]
        for name, values in block.items():
            parts[name][box] = values
    return arrays


def predict_rows(columns: Columns, variables: tuple[str, ...] = ()) -> dict[str, np.ndarray]:
    """Some variables of some points, by default those that `run` would give."""
    blocks = Blocks(columns, flat_tiling(columns.shape), variables or applicable(columns.traits))
    return gather(blocks, stream(blocks, range(len(blocks.boxes))))
