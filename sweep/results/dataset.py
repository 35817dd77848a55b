"""A result's coordinates and attributes, and a result in memory."""

from typing import Any

import numpy as np
import xarray as xr

from sweep.evidence.coverage import calibrated
from sweep.execution.points import listed_prices, look_up
from sweep.grids.columns import coordinate, is_set, or_else
from sweep.grids.grid import DEPLOYMENT, Grid
from sweep.inputs.gpus import FIGURES
from sweep.inputs.parameters import LENGTHS, PARAMETERS
from sweep.inputs.variables import PARAMETER_COUNTS, VARIABLES, attributes
from sweep.version import FORMAT_VERSION, __version__


def skeleton(grid: Grid) -> xr.Dataset:
    """The result without its variables."""
    return assemble(grid, {})


def assemble(grid: Grid, arrays: dict[str, np.ndarray]) -> xr.Dataset:
    """The dataset of a grid's gathered arrays."""
    dimensions = list(grid.sizes)
    coordinates: dict[str, Any] = {}
    for name, values in grid.values.items():
        if values.ndim or name not in PARAMETERS:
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
    models = grid.given()["model"]  # as named, before `architecture` amends them
    by_workload = {name for workload in grid.workloads.values() for name in workload}

    def peak_flops(gpu: str, model: str, dtype: str) -> float:
        return defined.gpus[gpu].rate(defined.models[model].precision(dtype).main.compute)

    figures = look_up(
        lambda gpu: {key: getattr(defined.gpus[gpu], key) for key in FIGURES}, gpus, dtype=float
    )
    figures["price"] = listed_prices(columns, gpus)
    figures["peak_flops"] = look_up(peak_flops, gpus, models, columns["weight_dtype"], dtype=float)
    implied: dict[str, tuple[np.ndarray, tuple[str, ...]]] = {}
    for name, values in (columns.values | {"model": models}).items():
        present = is_set(values)
        if name in figures and not present.all():
            implied[name] = (or_else(values, figures[name]), ("gpu",))
        elif present.any() or name in ("batch_size", "percentile", "prefix_hit_rate"):
            gives = {"workload": by_workload, "trace": LENGTHS}
            sources = tuple(source for source, names in gives.items() if name in names)
            implied[name] = (coordinate(name, values), sources)
    if grid.architecture:
        counts = look_up(
            lambda name: defined.models[name].parameter_counts(), columns["model"], dtype=float
        )
        implied |= {name: (counts[name], tuple(grid.architecture)) for name in PARAMETER_COUNTS}
    return implied | {"calibrated": (calibrated(columns), ("gpu", "engine"))}


def variable_attributes(name: str) -> dict[str, Any]:
    """Units and long name, and the CF meanings of a coded variable."""
    flags = VARIABLES[name].flags
    codes = {"flag_values": np.arange(len(flags), dtype=np.int8), "flag_meanings": " ".join(flags)}
    return attributes(name) | (codes if flags else {})
