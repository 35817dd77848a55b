"""Open results, and load grids from wherever a user keeps them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import netCDF4
import xarray as xr

from sweep.execution.tiling import grow
from sweep.inputs.errors import InputError, place
from sweep.inputs.files import PathLike, as_path, read_toml
from sweep.inputs.grid import Grid, grid_beside
from sweep.version import FORMAT_VERSION

CHUNK_POINTS = 2**22
CACHE_BYTES = 2**22
"""For each variable. At netCDF's default of 64 MB, reading them all would hold a gigabyte."""

GridLike = PathLike | Mapping[str, Any] | xr.Dataset | None


def is_result(path: Path) -> bool:
    """Whether a file is netCDF, going by its first bytes."""
    if path.is_file():
        with suppress(OSError), path.open("rb") as file:
            if file.read(4) in (b"\x89HDF", b"CDF\x01", b"CDF\x02", b"CDF\x05"):
                return True
    return path.suffix == ".nc"


def open_lazily(path: PathLike) -> xr.Dataset:
    """A result whose variables are read when they are indexed, without Dask."""
    path = as_path(path)
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path; `sweep run` writes results.")
    cache = netCDF4.get_chunk_cache()
    try:
        netCDF4.set_chunk_cache(CACHE_BYTES)
        result = xr.open_dataset(
            path.resolve(), engine="netcdf4", cache=False, decode_timedelta=False
        )
    except (OSError, ValueError, RuntimeError):
        raise InputError(
            f"{path}: not a netCDF file, or a damaged one. Give a file that `sweep run` wrote."
        ) from None
    finally:
        netCDF4.set_chunk_cache(*cache)
    try:
        with place(path):
            check_format(result)
    except InputError:
        result.close()
        raise
    for name in result.coords:
        result.variables[name].load()
    return result


def check_format(result: xr.Dataset) -> None:
    """Refuse what is no whole result of a known format."""
    version = result.attrs.get("format_version")
    if "incomplete" in result.attrs:
        raise InputError("this result is incomplete. Repeat the command that wrote it.")
    if version is None or "grid" not in result.attrs:
        raise InputError(
            "not a result of sweep, or one that has lost its attributes. Run the grid again."
        )
    if version != FORMAT_VERSION:
        raise InputError(
            f"its format_version is {version}, and this release reads {FORMAT_VERSION}. "
            "Upgrade llm-sweep."
        )


def open(path: PathLike) -> xr.Dataset:
    """Open a result in Dask chunks, so that reductions work on files larger than memory."""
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
    grid, name = Grid(), ""
    table: Mapping[str, Any] = {}
    if isinstance(source, xr.Dataset):
        grid = grid_of(source)
    elif isinstance(source, Mapping):
        table = cast(Mapping[str, Any], source)
    elif source is not None:
        with place("grid"):
            path = as_path(source)
        name = str(path)
        if is_result(path):
            with open_lazily(path) as result:
                grid = grid_of(result)
        else:
            grid, table = grid_beside(path), read_toml(path)
    # Definitions come first, so that the file can name a GPU or model that a keyword defines.
    with place(name):
        table = grid.define(table)
    overrides = grid.define(overrides)
    with place(name):
        grid.update(table)
    grid.update(overrides)
    with place(name):
        grid.variables  # noqa: B018 - completes the columns, and so checks them
    return grid


def record_of(result: xr.Dataset) -> dict[str, Any]:
    """The resolved grid in a result's attributes; empty if they were lost."""
    try:
        return json.loads(result.attrs.get("grid", "{}"))
    except (TypeError, ValueError):
        raise InputError("the grid that this result records is damaged. Run it again.") from None


def grid_of(result: xr.Dataset) -> Grid:
    """The grid that a result came from, with the figures that it recorded."""
    check_format(result)
    try:
        return Grid.from_json(
            result.attrs["grid"], {str(n): c.values for n, c in result.coords.items()}
        )
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"the grid that this result records is damaged ({error}). Run it again."
        ) from None
