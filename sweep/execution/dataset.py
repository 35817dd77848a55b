"""A result's coordinates and attributes, and a result in memory."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import xarray as xr

from sweep.execution.blocks import Block, Blocks
from sweep.execution.points import look_up, prefill_gpus
from sweep.inputs.columns import coordinate, is_set
from sweep.inputs.errors import InputError
from sweep.inputs.grid import DEPLOYMENT, Grid
from sweep.inputs.hardware.gpus import FIGURES
from sweep.inputs.parameters import LENGTHS
from sweep.inputs.units import show
from sweep.inputs.variables import VARIABLES, attributes
from sweep.version import FORMAT_VERSION, __version__


def skeleton(grid: Grid) -> xr.Dataset:
    """The result without its variables."""
    return assemble(grid, {})


def assemble(grid: Grid, arrays: dict[str, np.ndarray]) -> xr.Dataset:
    """The dataset of a grid's gathered arrays."""
    dimensions = list(grid.sizes)
    coordinates: dict[str, Any] = {}
    for name, values in grid.values.items():
        if values.ndim or name == "workload":
            labels = values.astype(str) if name == "workload" else coordinate(name, values)
            coordinates[name] = ((name,) * values.ndim, labels, attributes(name))
    if grid.listed:
        coordinates[DEPLOYMENT] = (DEPLOYMENT, np.arange(grid.sizes[DEPLOYMENT]))
    for name, (values, sources) in _implied(grid).items():
        if name in coordinates:
            continue
        # It lies along an axis of length one too, if the name that it follows from does.
        along = [d for d, n in zip(dimensions, values.shape, strict=True) if n > 1 or d in sources]
        shape = [grid.sizes[dimension] for dimension in along]
        coordinates[name] = (along, values.reshape(shape), attributes(name))
    if grid.sensitivities:
        coordinates["wrt"] = ("wrt", np.array(grid.sensitivities), {"long_name": "With respect to"})
    facts = {"format_version": FORMAT_VERSION, "sweep_version": __version__, "grid": grid.to_json()}
    variables = {
        name: ((*dimensions, "wrt")[: values.ndim], values, variable_attributes(name))
        for name, values in arrays.items()
    }
    return xr.Dataset(
        variables, coordinates, {"title": grid.title} | facts if grid.title else facts
    )


def _implied(grid: Grid) -> dict[str, tuple[np.ndarray, tuple[str, ...]]]:
    """Fixed values, defaults and what follows from names, each with the names it follows from."""
    columns, defined, gpus = grid.columns, grid.definitions, grid.columns["gpu"]
    by_workload = {name for workload in grid.workloads.values() for name in workload}

    def calibrated(engine: str, gpu: str, prefill_gpu: str) -> bool:
        return all(
            defined.engines[engine].is_calibrated(defined.gpus[g]) for g in (gpu, prefill_gpu)
        )

    def peak_flops(gpu: str, model: str, dtype: str) -> float:
        return defined.gpus[gpu].rate(defined.models[model].precision(dtype).main.compute)

    figures = look_up(
        lambda gpu: {key: getattr(defined.gpus[gpu], key) for key in FIGURES}, gpus, dtype=float
    )
    figures["price"] = look_up(
        lambda gpu, prices: defined.gpus[gpu].price_on(prices),
        gpus,
        columns["price_list"],
        dtype=float,
    )
    figures["peak_flops"] = look_up(
        peak_flops, gpus, columns["model"], columns["weight_dtype"], dtype=float
    )
    implied: dict[str, tuple[np.ndarray, tuple[str, ...]]] = {}
    for name, values in columns.values.items():
        present = is_set(values)
        if name in figures and not present.all():
            implied[name] = (np.where(present, values, figures[name]), ("gpu",))
        elif present.any() or name in ("batch_size", "percentile"):
            sources = ("workload",) * (name in by_workload) + ("trace",) * (name in LENGTHS)
            implied[name] = (coordinate(name, values), sources)
    known = look_up(calibrated, columns["engine"], gpus, prefill_gpus(columns), dtype=bool)
    return implied | {"calibrated": (known, ("gpu", "engine"))}


def variable_attributes(name: str) -> dict[str, Any]:
    """Units and long name, and the CF meanings of a coded variable."""
    flags = VARIABLES[name].flags
    codes = {"flag_values": np.arange(len(flags), dtype=np.int8), "flag_meanings": " ".join(flags)}
    return attributes(name) | (codes if flags else {})


def result_bytes(plan: Blocks) -> int:
    """The size of a plan's variables."""
    widths = (np.dtype(VARIABLES[name.partition(":")[0]].dtype).itemsize for name in plan.outputs)
    return math.prod(plan.boxes.shape) * sum(widths)


def free_memory() -> int:
    """Bytes that this process can still have, within its container's limit if it has one."""
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    return int(min(psutil.virtual_memory().available, int(text) if text.isdigit() else math.inf))


def gather(plan: Blocks, blocks: Iterable[tuple[int, Block]]) -> dict[str, np.ndarray]:
    """Whole arrays by variable. They lie in memory in the order of the loops, and are viewed in
    the grid's, with `wrt` last."""
    size, free = result_bytes(plan), free_memory()
    if size > 0.8 * free:
        raise InputError(
            f"the result would take {show(size, 'bytes')} for {math.prod(plan.boxes.shape):,} "
            f"points, and {show(free, 'bytes')} of memory is free. Write it to a file with `out`, "
            "ask for fewer `outputs`, or give the grid to `pareto`, which stores nothing."
        )
    order = plan.tiling.order
    shape, back = [plan.boxes.shape[axis] for axis in order], np.argsort(order)
    arrays: dict[str, np.ndarray] = {}
    parts: dict[str, np.ndarray] = {}
    for variable in dict.fromkeys(name.partition(":")[0] for name in plan.outputs):
        names = [name for name in plan.outputs if name.partition(":")[0] == variable]
        stacked = np.empty([len(names), *shape], VARIABLES[variable].dtype).transpose(
            [*(back + 1), 0]
        )
        parts |= {name: stacked[..., position] for position, name in enumerate(names)}
        arrays[variable] = stacked if names != [variable] else parts[variable]
    for number, block in blocks:
        box = plan.boxes[number]
        for name, values in block.items():
            parts[name][box] = values
    return arrays
