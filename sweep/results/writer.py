"""Stream blocks into a netCDF file, so that nothing is lost when the run is cut short.

The data goes to a hidden file beside the target and lacks `format_version` until it is whole. A
journal lists the flushed blocks. Only a whole file is renamed over the target.
"""

import errno
import hashlib
import logging
import math
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import netCDF4
import numpy as np
import xarray as xr

from sweep.execution.blocks import Block, Blocks
from sweep.execution.cache import source_digest
from sweep.execution.gather import result_bytes
from sweep.execution.stream import stream
from sweep.grids.grid import Grid
from sweep.inputs.errors import InputError
from sweep.inputs.outputs import make_room, move_over, unwritable
from sweep.inputs.units import show
from sweep.inputs.variables import VARIABLES
from sweep.results.dataset import skeleton, variable_attributes
from sweep.results.journal import Journal, checksum
from sweep.results.lock import NETCDF
from sweep.version import FORMAT_VERSION, __version__

CHECKPOINT_SECONDS = 0.5
BEST_COMPRESSION = 10
"""A compressed result is refused only if it would not fit at this ratio."""
INDEX_BYTES = 2**20
"""Room for what the file's index grows by between checkpoints."""

log = logging.getLogger("sweep")


def write(grid: Grid, blocks: Blocks, path: Path, compress: bool, client: Any) -> None:
    """Write the result to `path`, going on from an earlier attempt at the same one."""
    target = make_room(path)
    with _exclusive(path, target.with_name(f".{target.name}.lock")):
        partial = _Partial(grid, blocks, target, compress)
        try:
            finished = partial.resume()
            partial.check_space(path)
            partial.fill(finished, client)
            if finished and not partial.is_intact():
                log.info("The unfinished file was damaged, so the sweep starts again.")
                partial.fill({}, client)
            partial.publish()
        except (OSError, RuntimeError) as error:
            if "NetCDF" not in str(error) and not isinstance(error, OSError):
                raise
            raise InputError(
                f"{path}: writing failed ({getattr(error, 'strerror', None) or error}); the disk "
                "may be full. Any earlier result is intact. Free some space and repeat the "
                "command, which goes on from the finished blocks."
            ) from None


@contextmanager
def _exclusive(path: Path, lock_path: Path) -> Iterator[None]:
    lock = filelock.FileLock(lock_path)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(
            f"{path}: another run is writing this file. Wait for it, or choose another name."
        ) from None
    except OSError as error:
        raise unwritable(path, error) from None
    try:
        yield
    finally:
        with suppress(OSError):
            lock_path.unlink()
        lock.release()


def _write_coordinate(file: netCDF4.Dataset, name: str, coordinate: xr.Variable) -> None:
    """As xarray would, which however takes its lock for only a part of the work."""
    values, attributes = coordinate.values, dict(coordinate.attrs)
    if values.dtype == bool:
        values, attributes["dtype"] = values.astype(np.int8), "bool"
    text = values.dtype.kind in "UO"
    dimensions = tuple(map(str, coordinate.dims))
    variable = file.createVariable(
        name, str if text else values.dtype, dimensions, fill_value=False
    )
    variable.setncatts(attributes)
    variable[...] = values.astype(object) if text else values


class _Partial:
    """The unfinished file."""

    def __init__(self, grid: Grid, blocks: Blocks, target: Path, compress: bool) -> None:
        self.grid, self.blocks, self.target, self.compress = grid, blocks, target, compress
        self.path = target.with_name(f".{target.name}.partial")
        self.frame = skeleton(grid)
        self.room = result_bytes(blocks) // grid.points * math.prod(blocks.boxes.tile) + INDEX_BYTES
        identity = hashlib.sha256(
            f"{__version__}{source_digest()}{blocks.digest()}{compress}".encode()
        )
        identity.update(self.frame.attrs["grid"].encode())
        for values in grid.values.values():  # The record leaves long axes out.
            if values.dtype != object:
                identity.update(np.ascontiguousarray(values).data)
        self.journal = Journal(target.with_name(f".{target.name}.journal"), identity.hexdigest())

    def resume(self) -> dict[int, int]:
        """The blocks that an earlier attempt finished."""
        finished = self.journal.finished()
        try:
            if finished:
                # A failed write leaves the file shorter than its header says, and HDF5 refuses
                # such a file. It trims whatever is too much.
                os.truncate(self.path, self.path.stat().st_size + self.room)
                with self._open("r+"):
                    total = len(self.blocks.boxes)
                    log.info(f"Resuming: {len(finished):,} of {total:,} blocks are done.")
        except (OSError, RuntimeError, KeyError):
            return {}
        return finished

    def check_space(self, path: Path) -> None:
        """Refuse a result that the disk cannot hold."""
        size = result_bytes(self.blocks)
        free = shutil.disk_usage(self.path.parent).free
        reused = self.path.stat().st_size if self.path.exists() else 0
        if size / (BEST_COMPRESSION if self.compress else 1) > free + reused:
            raise InputError(
                f"{path}: the result would take {show(size, 'bytes')} for {self.grid.points:,} "
                f"points, and {show(free, 'bytes')} of the disk is free. Choose another `out`, ask "
                "for fewer `outputs`, or give the grid to `pareto`, which stores nothing."
            )

    def fill(self, finished: dict[int, int], client: Any) -> None:
        """Compute and write the blocks that are not among `finished`."""
        self.journal.start(finished)
        if not finished:
            self._create()
        count = len(self.blocks.boxes)
        missing = np.setdiff1d(np.arange(count), list(finished), assume_unique=True)
        unflushed: dict[int, int] = {}
        with self._open("r+") as file:

            def checkpoint() -> None:
                with NETCDF:
                    file.sync()
                self.journal.add(unflushed)
                unflushed.clear()

            last = -np.inf
            try:
                for number, block in stream(self.blocks, missing, client):  # type: ignore[arg-type]
                    if shutil.disk_usage(self.path.parent).free < self.room:
                        checkpoint()  # Stop while there is room to leave the index whole.
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                    block = {name: np.asarray(values, order="C") for name, values in block.items()}
                    with NETCDF:
                        for name, values in block.items():
                            variable, index = self._place(file, name, number)
                            variable[index] = values
                    unflushed[number] = checksum(block)
                    if time.monotonic() - last > CHECKPOINT_SECONDS:
                        checkpoint()
                        last = time.monotonic()
            except KeyboardInterrupt:
                checkpoint()
                raise
            checkpoint()

    def is_intact(self) -> bool:
        """Whether every block reads back as it was written. A kill can tear the file's index."""
        try:
            with NETCDF, self._open("r") as file:
                finished = self.journal.finished().items()
                return all(
                    checksum(self._read(file, number)) == value for number, value in finished
                )
        except (OSError, RuntimeError):
            return False

    def publish(self) -> None:
        """Mark the file as whole, and put it in the target's place."""
        with NETCDF, self._open("r+") as file:
            file.setncattr("format_version", FORMAT_VERSION)
            if "incomplete" in file.ncattrs():  # It is gone if a kill came just before the rename.
                file.delncattr("incomplete")
        with self.path.open("rb+") as raw:
            os.fsync(raw.fileno())
        move_over(self.path, self.target)
        self.journal.path.unlink()

    def _create(self) -> None:
        self.path.unlink(missing_ok=True)
        attributes = {k: v for k, v in self.frame.attrs.items() if k != "format_version"}
        attributes["incomplete"] = "The sweep that writes this file has not finished."
        if others := sorted(map(str, self.frame.coords.keys() - self.frame.dims)):
            attributes["coordinates"] = " ".join(others)
        with NETCDF, self._open("w") as file:
            file.setncatts(attributes)
            for name, size in self.frame.sizes.items():
                file.createDimension(str(name), size)
            for name, coordinate in self.frame.variables.items():
                _write_coordinate(file, str(name), coordinate)
            for name in self.grid.variables:
                extra = ("wrt",) if name.endswith("_sensitivity") else ()
                dimensions = (*self.grid.sizes, *extra)
                variable = file.createVariable(
                    name,
                    VARIABLES[name].dtype,
                    dimensions,
                    chunksizes=(*self.blocks.boxes.tile, *(1 for _ in extra))
                    if dimensions
                    else None,
                    compression="zlib" if self.compress and dimensions else None,
                    complevel=1,
                    fill_value=False,
                )
                variable.setncatts(variable_attributes(name))

    @contextmanager
    def _open(self, mode: Any) -> Iterator[netCDF4.Dataset]:
        with NETCDF:
            file = netCDF4.Dataset(self.path, mode)
        try:
            with NETCDF:
                file.set_auto_maskandscale(False)
                for name in set(self.grid.variables) & set(file.variables):
                    if file[name].ndim:  # Chunks are written whole, so a cache would be idle.
                        file[name].set_var_chunk_cache(size=1, nelems=1)
            yield file
        finally:
            with NETCDF:
                file.close()

    def _place(
        self, file: netCDF4.Dataset, output: str, number: int
    ) -> tuple[Any, tuple[Any, ...]]:
        name, _, parameter = output.partition(":")
        wrt = (self.grid.sensitivities.index(parameter),) if parameter else ()
        return file[name], (*self.blocks.boxes[number], *wrt) or (...,)

    def _read(self, file: netCDF4.Dataset, number: int) -> Block:
        places = {name: self._place(file, name, number) for name in self.blocks.outputs}
        return {name: np.asarray(variable[index]) for name, (variable, index) in places.items()}
