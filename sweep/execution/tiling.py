"""Cut a grid into boxes of one shape, and choose the order of the loops over each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sweep.inputs.parameters import PARAMETERS

BLOCK_POINTS = 2**19
LONG_ROW, ROW_POINTS = 512, 2**14
"""The inner loop is long enough to hide the work done once per row, and whole where it can be,
since a block of whole rows is copied into the result in one sweep."""

SHORTEST_ROW = 48
LANES = 16
"""Rows are padded to whole vector registers."""

FLAT_POINTS = 8192
FLAT_UP_TO = 2**17
"""Grids up to this size run as plain lists of points, so that their shape does not matter."""

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Boxes:
    """Boxes of `tile` that cover `shape`; those at the far edges are cut short."""

    shape: tuple[int, ...]
    tile: tuple[int, ...]

    @cached_property
    def counts(self) -> tuple[int, ...]:
        """Boxes along each axis."""
        return tuple(-(-size // step) for size, step in zip(self.shape, self.tile, strict=True))

    def __len__(self) -> int:
        return math.prod(self.counts)

    def __getitem__(self, number: int) -> Box:
        corner = np.unravel_index(number, self.counts)
        return tuple(
            slice(int(at) * step, min(int(at + 1) * step, size))
            for at, step, size in zip(corner, self.tile, self.shape, strict=True)
        )


@dataclass(frozen=True)
class Tiling:
    """Each box is computed as a matrix: its `outer` axes make the rows, its `inner` the columns."""

    boxes: Boxes
    outer: tuple[int, ...]
    inner: tuple[int, ...]
    flat: bool

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from the outermost loop to the innermost."""
        return self.outer + self.inner

    @property
    def matrix(self) -> tuple[int, int]:
        """Rows and padded columns."""
        rows, columns = (
            math.prod(self.boxes.tile[a] for a in axes) for axes in (self.outer, self.inner)
        )
        return rows, FLAT_POINTS if self.flat else -(-columns // LANES) * LANES


def fit(shape: Sequence[int], axes: Sequence[int], points: int) -> dict[int, int]:
    """A box of at most `points` over `axes`, filled from the last, with its edges evenly cut."""
    tile = {}
    for axis in reversed(axes):
        pieces = -(-shape[axis] // max(points, 1))
        tile[axis] = -(-shape[axis] // pieces)
        points //= tile[axis]
    return tile


def grow(shape: Sequence[int], tile: Sequence[int], points: int) -> tuple[int, ...]:
    """A whole number of tiles with at most `points`, unless one tile has more."""
    counts = Boxes(tuple(shape), tuple(tile)).counts
    repeats = fit(counts, range(len(shape)), points // math.prod(tile))
    return tuple(min(tile[axis] * repeats[axis], shape[axis]) for axis in range(len(shape)))


def flat_tiling(shape: tuple[int, ...]) -> Tiling:
    """Lists of points."""
    axes = tuple(range(len(shape)))
    tile = fit(shape, axes, FLAT_POINTS)
    return Tiling(Boxes(shape, tuple(tile[axis] for axis in axes)), (), axes, flat=True)


def tiling(sizes: dict[str, int], effort: float = 1) -> Tiling:
    """Put traffic in the inner loop, so that a replica's costs are worked out once per row.

    Points that take more `effort` keep more values at once, so fewer of them fit the cache.
    """
    shape, names = tuple(sizes.values()), list(sizes)
    if math.prod(shape) <= FLAT_UP_TO:
        return flat_tiling(shape)

    def points(axes: Sequence[int]) -> int:
        return math.prod(shape[axis] for axis in axes)

    lengths = [
        a for a, name in enumerate(names) if name in ("input_tokens", "output_tokens", "workload")
    ]
    of_traffic = {name for name, parameter in PARAMETERS.items() if parameter.traffic}
    load = [a for a, name in enumerate(names) if a not in lengths and name in of_traffic]
    traffic = load + lengths
    replica = [axis for axis in range(len(shape)) if axis not in traffic]
    outer, candidates = (
        (replica, traffic) if points(traffic) >= SHORTEST_ROW else (traffic, replica)
    )
    inner: list[int] = []
    while candidates and points(inner) < LONG_ROW:
        inner.insert(0, candidates.pop())
    outer += candidates

    block = int(BLOCK_POINTS / effort)
    tile = fit(shape, inner, max(ROW_POINTS, block // points(outer)))
    tile |= fit(shape, outer, block // math.prod(tile.values()))
    boxes = Boxes(shape, tuple(tile[axis] for axis in range(len(shape))))
    return Tiling(boxes, tuple(outer), tuple(inner), flat=False)
