"""Results to read block by block: a dataset, a file, or a grid that is computed on the way."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from sweep.execution.blocks import Block
from sweep.execution.progress import with_progress
from sweep.execution.stream import Reducer, stream
from sweep.execution.tiling import Box, Boxes, grow, tiling
from sweep.grids.grid import KEYS, Grid
from sweep.inputs.errors import InputError, place
from sweep.inputs.files import as_path, is_netcdf
from sweep.results import reader
from sweep.results.dataset import skeleton
from sweep.results.recorded import config_keys
from sweep.results.run import blocks_for
from sweep.results.selection import positions

READ_POINTS = 2**20


class Source:
    """Variables over `sizes`. A sensitivity is read as `ttft_sensitivity:peak_flops`."""

    frame: xr.Dataset  # has the coordinates and attributes
    sizes: dict[str, int]
    variables: list[str]
    boxes: Boxes

    def read(
        self, names: Sequence[str], numbers: Sequence[int], reduce: Reducer | None = None
    ) -> Iterator[tuple[int, Any]]:
        """Some variables of some blocks. A source that works remotely may apply `reduce` there."""
        raise NotImplementedError

    def spread(self, name: str) -> np.ndarray:
        """A coordinate as an array that broadcasts against the variables."""
        return _aligned(self.frame[name].variable, self.sizes)


def part(values: np.ndarray, box: Box) -> np.ndarray:
    """The part of a broadcasting array that lies in a box."""
    sides = [s if n > 1 else slice(None) for s, n in zip(box, values.shape, strict=True)]
    index: Any = (*sides, ...)
    return values[index]


def _aligned(variable: xr.Variable, dimensions: Mapping[str, int]) -> np.ndarray:
    present = [name for name in dimensions if name in variable.dims]
    shape = [variable.sizes.get(name, 1) for name in dimensions]
    return variable.transpose(*present).values.reshape(shape)


class DatasetSource(Source):
    """A dataset in memory, in Dask chunks or still on disk."""

    def __init__(self, result: xr.Dataset) -> None:
        if "status" not in result:
            raise InputError(
                "the dataset has no status variable. Give a result of `sweep.run`, with it."
            )
        self.frame = result
        used = dict.fromkeys(
            d for v in (result["status"], *result.data_vars.values()) for d in v.dims
        )
        self.sizes = {str(name): result.sizes[name] for name in used if name != "wrt"}
        self.variables = [
            f"{name}:{wrt}" if wrt else str(name)
            for name, variable in result.data_vars.items()
            for wrt in (result["wrt"].values if "wrt" in variable.dims else [""])
        ]
        status, shape = result["status"].variable, tuple(self.sizes.values())
        if 0 in shape:
            raise InputError("the dataset has no points. Select a range that has some.")
        in_dask = {name: max(sizes) for name, sizes in status.chunksizes.items()}
        tile = [1] * len(shape)
        if chunks := in_dask or status.encoding.get("preferred_chunks"):
            tile = [min(chunks.get(name, 1), size) for name, size in self.sizes.items()]
        elif self.sizes.keys() <= {*KEYS, *config_keys(result)}:
            tile = list(tiling(self.sizes).boxes.tile)  # as it lies in memory
        self.boxes = Boxes(shape, grow(shape, tile, READ_POINTS))

    def read(
        self, names: Sequence[str], numbers: Sequence[int], reduce: Reducer | None = None
    ) -> Iterator[tuple[int, Any]]:
        """Some variables of some blocks."""
        return with_progress(
            ((n, self._block(names, self.boxes[n])) for n in numbers), len(numbers)
        )

    def _block(self, names: Sequence[str], box: Box) -> Block:
        block, shape = {}, [s.stop - s.start for s in box]
        for name in names:
            index: dict[str, Any] = dict(zip(self.sizes, box, strict=True))
            stored = name
            if name not in self.frame:
                stored, _, wrt = name.rpartition(":")
                index["wrt"] = list(self.frame["wrt"].values).index(wrt)
            piece = self.frame.variables[stored].isel(index, missing_dims="ignore").load()
            block[name] = np.broadcast_to(_aligned(piece, self.sizes), shape)
        return block


class GridSource(Source):
    """A grid whose blocks are computed when they are read, and not stored."""

    def __init__(self, grid: Grid, client: Any) -> None:
        self.grid, self.client, self.frame, self.sizes = grid, client, skeleton(grid), grid.sizes
        blocks = blocks_for(grid, grid.variables)
        self.variables, self.boxes = list(blocks.outputs), blocks.boxes

    def read(
        self, names: Sequence[str], numbers: Sequence[int], reduce: Reducer | None = None
    ) -> Iterator[tuple[int, Any]]:
        """Some variables of some blocks."""
        variables = tuple(dict.fromkeys(name.partition(":")[0] for name in names))
        return stream(blocks_for(self.grid, variables), numbers, self.client, reduce)


def is_stored(source: object) -> bool:
    """Whether `source` is a result, and not a grid."""
    if source is None or isinstance(source, Mapping):
        return isinstance(source, xr.Dataset)
    with place("source"):
        return is_netcdf(as_path(source))


def as_dataset(source: Any) -> xr.Dataset:
    """A dataset as it is, or a file opened lazily."""
    if isinstance(source, xr.Dataset):
        return source
    with place("result"):
        path = as_path(source)
    return reader.open_lazily(path)


def open_source(source: Any, select: Any, parameters: dict[str, Any], client: Any) -> Source:
    """A result or a grid, narrowed by `select`."""
    if is_stored(source):
        for name in parameters:
            coordinate = "KEY" if name == "architecture" else name
            raise InputError(
                f"{name}: a saved result cannot be changed. Pick among its values with select "
                f"(--select {coordinate}=VALUE), or sweep again with `run`."
            )
        result = as_dataset(source)
        return DatasetSource(result.isel(positions(result, select)))
    grid = reader.load_grid(source, parameters)
    picked = positions(skeleton(grid), select) if select else {}
    narrowed = grid.variant({n: grid.values[n][i, ...] for n, i in picked.items() if n != "wrt"})
    narrowed.forget_prefill_pool()
    return GridSource(narrowed, client)
