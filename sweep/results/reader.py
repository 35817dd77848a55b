"""Open results, and load grids from wherever a user keeps them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import netCDF4
import xarray as xr

from sweep.execution.tiling import grow
from sweep.grids.grid import Grid, checked_grid
from sweep.inputs.errors import InputError, place
from sweep.inputs.files import PathLike, as_path
from sweep.inputs.outputs import note_input
from sweep.results.lock import NETCDF
from sweep.results.recorded import check_format, grid_of

CHUNK_POINTS = 2**22
CACHE_BYTES = 2**22
"""For each variable. At netCDF's default of 64 MB, reading them all would hold a gigabyte."""

GridLike = PathLike | Mapping[str, Any] | xr.Dataset | Grid | None


@contextmanager
def _small_caches() -> Iterator[None]:
    cache = netCDF4.get_chunk_cache()
    netCDF4.set_chunk_cache(CACHE_BYTES)
    try:
        yield
    finally:
        netCDF4.set_chunk_cache(*cache)


def open_lazily(path: PathLike) -> xr.Dataset:
    """A result whose variables are read when they are indexed, without Dask."""
    path = as_path(path)
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path; `sweep run` writes results.")
    note_input(path)
    try:
        with NETCDF, _small_caches():
            result = xr.open_dataset(
                path.resolve(), engine="netcdf4", cache=False, decode_timedelta=False, lock=NETCDF
            )
    except (OSError, ValueError, RuntimeError):
        raise InputError(
            f"{path}: not a netCDF file, or a damaged one. Give a file that `sweep run` wrote."
        ) from None
    try:
        with place(path):
            check_format(result)
    except InputError:
        result.close()
        raise
    for name in result.coords:
        result.variables[name].load()
    return result


def open(path: PathLike) -> xr.Dataset:
    """Open a saved result or plan.

    Args:
        path: A netCDF file written by this release or an earlier one.

    Returns:
        A dataset in Dask chunks, so that reductions work on files larger than memory.
    """
    result = open_lazily(path)
    status = result.get("status")
    if status is None or not status.ndim:
        return result.chunk()
    stored = status.encoding.get("chunksizes") or (1,) * status.ndim
    sizes = dict(zip(status.dims, grow(status.shape, stored, CHUNK_POINTS), strict=True))
    token = f"{path}{as_path(path).stat()}"
    chunked = result.chunk(sizes | ({"wrt": 1} if "wrt" in result.dims else {}), token=token)
    chunked = chunked.assign_coords(result.coords)
    chunked.set_close(result.close)
    return chunked


def load_grid(source: GridLike, overrides: Mapping[str, Any]) -> Grid:
    """A checked grid from a file, a saved result or a dict, with `overrides` laid over it."""
    return checked_grid(source, overrides, stored_grid)


def stored_grid(source: Path | xr.Dataset) -> Grid:
    """The grid of a result or its file."""
    if isinstance(source, xr.Dataset):
        return grid_of(source)
    with open_lazily(source) as result:
        return grid_of(result)
