"""Non-dominated points of a stream of blocks, for many groups at once.

Most points are discarded by one look-up in a table of the front so far. The table cuts every
objective but the last into buckets, and holds for each bucket the best last objective among the
front's points in strictly better buckets. Whole blocks are tried first, by their best corner.
The few points that pass are merged exactly.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import moocore
import numpy as np
import pandas as pd

from sweep.execution.blocks import Block
from sweep.execution.tiling import Box
from sweep.inputs.errors import InputError
from sweep.results.sources import part

TABLE_CELLS = 2**22
MAX_BUCKETS = 2**14
MERGE_POINTS = 2**13
MAX_FRONT_POINTS = 2_000_000
FEW_POINTS = 20_000
INFINITY_BITS = 0x7F800000
"""Those of a float32."""


class Candidates(NamedTuple):
    """Points, with every objective turned into one to minimise."""

    place: np.ndarray  # in the flattened grid
    group: np.ndarray
    values: np.ndarray  # points by objectives


@dataclass(frozen=True)
class Question:
    """What to optimise, and within which groups."""

    shape: tuple[int, ...]
    objectives: dict[str, int]  # 1 to minimise, -1 to maximise
    coordinates: dict[str, np.ndarray]  # those of the objectives that are no variables
    groups: tuple[tuple[np.ndarray, int], ...]  # each grouping's codes, and how many there are
    all_ties: bool  # else a front of more than FEW_POINTS keeps one point of each tie

    @property
    def group_count(self) -> int:
        """The number of fronts."""
        return math.prod(count for _, count in self.groups)

    def group(self, box: Box) -> np.ndarray:
        """The group of each point of a box, as an array that broadcasts."""
        group = np.zeros((1,) * len(box), np.int64)
        for codes, count in self.groups:
            group = group * count + part(codes, box)
        return group

    def front_of(self, box: Box, block: Block) -> Candidates:
        """One block's own front. A cluster's worker sends back only this."""
        front = Front(self)
        front.add(box, block)
        return front.finish()


class _Table(NamedTuple):
    cells: np.ndarray
    buckets: int
    edges: list[tuple[int, int, int]]  # of each bucketed objective: lowest bits, highest, shift


class Front:
    """The running front."""

    def __init__(self, question: Question) -> None:
        self.question, self._signs = question, list(question.objectives.values())
        none = np.zeros(0, np.int64)
        self._pending = [Candidates(none, none, np.zeros((0, len(self._signs))))]
        self._settled, self._waiting = 0, 0
        self._table: _Table | None = None

    def add(self, box: Box, block: Block) -> None:
        """Consider the `ok` points of a block."""
        question = self.question
        status = block["status"]
        arrays = [
            block[n] if n in block else part(question.coordinates[n], box)
            for n in question.objectives
        ]
        # Work in the order in which the block lies in memory.
        order = np.argsort([-abs(stride) for stride in status.strides], kind="stable")
        status, group, *columns = (
            np.atleast_1d(a.transpose(order)) for a in (status, question.group(box), *arrays)
        )
        if not self._passes(group, self._corners(group, columns)).any():
            return
        ok = status == 0

        def candidates(flat: np.ndarray) -> Candidates:
            at = np.unravel_index(flat, ok.shape)
            values = np.stack([np.broadcast_to(c, ok.shape)[at] for c in columns], 1).astype(float)
            index = np.zeros(len(flat), np.int64)
            for axis, local in zip(order, at, strict=False):
                index += (local + box[axis].start) * math.prod(question.shape[axis + 1 :])
            known = ~np.isnan(values).any(axis=1)
            return Candidates(
                index[known],
                np.broadcast_to(group, ok.shape)[at][known],
                values[known] * self._signs,
            )

        passing = np.flatnonzero(ok & self._passes(group, columns))
        # While the table is still poor, improve it with ever larger samples of the block.
        for stride in (61, 7):
            if len(passing) > 4 * max(MERGE_POINTS, self._settled):
                self.extend(candidates(passing[::stride]))
                self._merge()
                ok.put(passing[::stride], False)
                passing = np.flatnonzero(ok & self._passes(group, columns))
        if len(passing):
            self.extend(candidates(passing))

    def _corners(self, group: np.ndarray, columns: list[np.ndarray]) -> list[np.ndarray]:
        """Each objective's best in each group. If that corner is dominated, so is every point."""
        corners = []
        for values, sign in zip(columns, self._signs, strict=True):
            for axis in np.flatnonzero(np.equal(group.shape, 1)):
                if values.shape[axis] > 1:
                    values = (np.fmin if sign > 0 else np.fmax).reduce(values, axis, keepdims=True)
            corners.append(values)
        return corners

    def extend(self, candidates: Candidates) -> None:
        """Consider more points."""
        self._pending.append(candidates)
        self._waiting += len(candidates.place)
        if self._waiting > max(MERGE_POINTS, self._settled):
            self._merge()

    def finish(self) -> Candidates:
        """The front, by group and then by the objectives."""
        self._merge()
        front = self._pending[0]
        order = np.lexsort((front.place, *front.values.T[::-1], front.group))
        return Candidates(*(field[order] for field in front))

    def _merge(self) -> None:
        if not self._waiting:
            return
        merged = Candidates(*map(np.concatenate, zip(*self._pending, strict=True)))
        keep = non_dominated(merged.group, merged.values)
        if not self.question.all_ties and keep.sum() > FEW_POINTS:
            keep &= ~pd.DataFrame(np.c_[merged.group, merged.values]).duplicated().to_numpy()
        front = Candidates(*(field[keep] for field in merged))
        self._pending, self._settled, self._waiting = [front], len(front.place), 0
        if self._settled > MAX_FRONT_POINTS:
            raise InputError(
                f"the fronts have more than {MAX_FRONT_POINTS:,} points. Narrow the conditions "
                "with select, or pool them with by."
            )
        self._table = self._build(front)

    def _build(self, front: Candidates) -> _Table | None:
        groups, bucketed = self.question.group_count, len(self._signs) - 1
        if groups > TABLE_CELLS // 2**bucketed:
            return None
        buckets = (
            int(min(TABLE_CELLS // groups, MAX_BUCKETS * bucketed) ** (1 / bucketed))
            if bucketed
            else 1
        )
        raw = [
            _single(values * sign) for values, sign in zip(front.values.T, self._signs, strict=True)
        ]
        edges = []
        for values in raw[:-1]:
            bits = np.maximum(values.view(np.int32), 0)
            low, high = max(int(bits.min()) - 1, 0), min(int(bits.max()) + 1, INFINITY_BITS)
            edges.append((low, high, ((high - low) // buckets).bit_length()))
        table = _Table(np.full(groups * buckets**bucketed, np.inf, np.float32), buckets, edges)
        np.minimum.at(table.cells, self._cell(table, front.group, raw), raw[-1] * self._signs[-1])
        cells = table.cells.reshape(groups, *[buckets] * bucketed)
        for axis in range(1, bucketed + 1):
            along = np.moveaxis(cells, axis, -1)
            along[..., 1:] = np.minimum.accumulate(along[..., :-1], axis=-1)
            along[..., 0] = np.inf
        return table._replace(cells=table.cells * np.float32(self._signs[-1]))

    def _cell(self, table: _Table, group: np.ndarray, columns: list[np.ndarray]) -> np.ndarray:
        """The bits of a float32 that is not negative rise with it, about as its logarithm does."""
        cell = group.astype(np.int32)
        for values, sign, (low, high, shift) in zip(
            columns, self._signs, table.edges, strict=False
        ):
            bucket = np.clip(_single(values).view(np.int32), low, high)
            larger, smaller = (bucket, low) if sign > 0 else (high, bucket)
            np.subtract(larger, smaller, out=bucket)
            bucket >>= shift
            cell = bucket if cell.size == 1 and not cell.any() else cell * table.buckets + bucket
        return cell

    def _passes(self, group: np.ndarray, columns: list[np.ndarray]) -> np.ndarray:
        """False only for points that the front surely dominates."""
        if self._table is None:
            return np.array(True)
        best = self._table.cells.take(self._cell(self._table, group, columns), mode="wrap")
        last = _single(columns[-1])
        return last <= best if self._signs[-1] > 0 else last >= best


def _single(values: np.ndarray) -> np.ndarray:
    """Rounding to float32 may tie two numbers, but never swaps them."""
    with np.errstate(over="ignore"):
        return values.astype(np.float32, copy=False)


def non_dominated(group: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The points that no other in their group beats. Ties are kept.

    Ranks stand in for the values, since moocore takes no infinity. Each group is then shifted up in
    one objective and down in another, so that no group dominates another and one call serves all.
    """
    ranks = [np.unique(column, return_inverse=True)[1].astype(float) for column in values.T]
    ranks = ranks * 2 if len(ranks) == 1 else ranks
    shift = np.unique(group, return_inverse=True)[1] * float(len(group))
    ranks[0], ranks[1] = ranks[0] + shift, ranks[1] - shift
    return moocore.is_nondominated(np.stack(ranks, axis=1), keep_weakly=True)
