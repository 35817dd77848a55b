"""`run` and `evaluate`: a grid to a dataset, and a table to a table."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sweep.evidence.error_bars import ERRORS, SLOPES_EFFORT
from sweep.evidence.variables import blocks_with_evidence
from sweep.execution.blocks import Blocks, effort
from sweep.execution.collection import collecting_rarely
from sweep.execution.gather import gather
from sweep.execution.stream import connect, stream
from sweep.execution.tiling import flat_tiling, tiling
from sweep.grids.grid import Grid
from sweep.grids.tables import (
    TableLike,
    read_table,
    refuse_overwriting,
    table_columns,
    with_parameters,
)
from sweep.inputs.errors import InputError, place
from sweep.inputs.files import PathLike, as_path
from sweep.inputs.outputs import check_writable, protecting_inputs
from sweep.results import reader
from sweep.results.dataset import assemble
from sweep.results.export import form_of

SEARCH_EFFORT, SENSITIVITIES_EFFORT = 3, 4
"""These keep so many times the values. In larger blocks they would pass the 32 MB up to which
freed memory is kept, and each block would wait for fresh pages."""


@protecting_inputs()
@collecting_rarely()
def run(
    grid: reader.GridLike = None,
    *,
    out: PathLike | None = None,
    scheduler: Any = None,
    compress: bool = False,
    **parameters: Any,
) -> xr.Dataset:
    """Predict every point of a grid.

    Args:
        grid: A TOML file, a dict of the same keys, or a saved result to run again.
        out: A netCDF file. Blocks stream into it, so the grid may be larger than memory.
        scheduler: A Dask client, or its address, that computes the blocks.
        compress: Whether to compress `out`, which makes it smaller and slower to write.
        **parameters: They override the grid's. A value fixes a parameter, and a list or a range
            makes it a dimension.

    Returns:
        A dataset with a dimension for each swept parameter. With `out`, that file, opened lazily.
    """
    checked = reader.load_grid(grid, parameters)
    if out is None:
        return compute(checked, scheduler)
    save(checked, out, scheduler, compress)
    return reader.open(out)


def blocks_for(grid: Grid, variables: tuple[str, ...]) -> Blocks:
    """The blocks of some of a grid's variables. Their boxes are the same whichever those are."""
    work: float = effort(grid.columns)
    few = len(grid.variables) <= 4 and not grid.sensitivities
    if "search" in grid.columns.traits:
        work = max(work, SEARCH_EFFORT)
    elif work == 1 and few:
        work = 1 / 2  # Such points cost so little that the time to start a block would show.
    if grid.sensitivities:
        work = max(work, SENSITIVITIES_EFFORT)
    if set(grid.variables) & set(ERRORS):
        work = max(work, SLOPES_EFFORT)
    tiles = flat_tiling(grid.columns.shape) if grid.listed else tiling(grid.sizes, work)
    return blocks_with_evidence(grid.columns, tiles, variables, grid.sensitivities)


def compute(grid: Grid, scheduler: Any = None) -> xr.Dataset:
    """The grid's result in memory."""
    blocks = blocks_for(grid, grid.variables)
    with connect(scheduler) as client:
        return assemble(grid, gather(blocks, stream(blocks, range(len(blocks.boxes)), client)))


def save(grid: Grid, out: PathLike, scheduler: Any, compress: bool) -> None:
    """The grid's result in a file."""
    from sweep.results.writer import write

    with place("out"):
        path = as_path(out)
    if form_of(path):
        check_writable(path)
        raise InputError(
            f"{path}: a sweep is saved as netCDF. End the name in .nc; `sweep pareto` and "
            "`sweep evaluate` write tables."
        )
    with connect(scheduler) as client:
        write(grid, blocks_for(grid, grid.variables), path, compress, client)


def evaluate(table: TableLike, **parameters: Any) -> pd.DataFrame:
    """Predict one point for each row of a table.

    Args:
        table: A DataFrame, a list of dicts, or a CSV or Excel file, whose columns are named as the
            parameters. An empty cell is the default.
        **parameters: Values for every row.

    Returns:
        The table with the variables added. Its other columns are kept.
    """
    frame = read_table(table)
    columns, options = table_columns(frame, parameters)
    refuse_overwriting(frame)
    variables = options.select_variables(columns)
    blocks = blocks_with_evidence(
        columns, flat_tiling(columns.shape), variables, options.sensitivities
    )
    arrays = gather(blocks, stream(blocks, range(len(blocks.boxes))))
    predicted = _flatten_sensitivities(arrays, options.sensitivities)
    return with_parameters(frame, options, columns).assign(**predicted)


def _flatten_sensitivities(
    arrays: dict[str, np.ndarray], wrt: tuple[str, ...]
) -> dict[str, np.ndarray]:
    """One column of a table for each parameter along `wrt`."""
    flat: dict[str, np.ndarray] = {}
    for name, values in arrays.items():
        if name.endswith("_sensitivity"):
            flat |= {f"{name}_{parameter}": values[..., i] for i, parameter in enumerate(wrt)}
        else:
            flat[name] = values
    return flat
