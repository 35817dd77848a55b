"""A sweep as numbered blocks, each of which can be computed on its own, anywhere."""

import hashlib
import math
import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Protocol

import jax
import numpy as np

from sweep.execution import compiler, points
from sweep.execution.kernel import CELL, COLUMN, KINDS, ROW, SCALAR, Signature, interpreted, kernel
from sweep.execution.tiling import FLAT_UP_TO, Box, Tiling
from sweep.grids.columns import Columns

Block = dict[str, np.ndarray]
"""Arrays over one box, with the grid's axes in the grid's order."""


def outputs_of(variable: str, sensitivities: tuple[str, ...]) -> list[str]:
    """The kernel's outputs for a variable: a sensitivity has one for each parameter."""
    if variable.endswith("_sensitivity"):
        return [f"{variable}:{parameter}" for parameter in sensitivities]
    return [variable]


def effort(columns: Columns) -> int:
    """Roughly how many plain points one of these is worth."""
    random = "poisson" in columns.names("arrivals")
    return 16 * (4 if columns.varying else 1) if random else 1


def _is_quick_to_interpret(columns: Columns) -> bool:
    """Whether NumPy is done before XLA would have compiled. Both take longer with more `effort`."""
    return math.prod(columns.shape) * math.sqrt(effort(columns)) <= FLAT_UP_TO


def _stacked(leaves: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Neighbours of one shape as one array, so that a block takes few NumPy calls to cut out."""
    return [np.stack(list(run)) for _, run in groupby(leaves, np.shape)]


class Derivation(Protocol):
    """Variables that NumPy derives from a block's other outputs."""

    @property
    def inputs(self) -> Mapping[str, tuple[str, ...]]:
        """For each of them, the kernel's outputs that it needs."""

    @property
    def constants(self) -> tuple[str, ...]:
        """The engine constants whose slopes are among those."""

    def derive(self, variable: str, outputs: Mapping[str, np.ndarray]) -> np.ndarray:
        """One of them."""


@dataclass(frozen=True)
class Task:
    """One block's inputs. It is all that a worker needs."""

    signature: Signature
    outputs: tuple[str, ...]
    tiling: Tiling
    box: Box
    packs: list[np.ndarray]
    halvings: np.ndarray
    compiled: bool
    derivation: Derivation | None

    def start(self) -> dict[str, Any]:
        """Begin the computation. A compiled one goes on in the background."""
        if not self.compiled:
            return interpreted(self.packs, self.halvings, self.signature)
        return compiler.call(kernel, self.packs, self.halvings, hot=True, signature=self.signature)

    def finish(self, matrices: dict[str, Any]) -> Block:
        """Wait for the matrices, and view them as the box."""
        tile, order = self.tiling.boxes.tile, self.tiling.order
        shape = [tile[axis] for axis in order]
        columns = math.prod(shape[len(self.tiling.outer) :])
        crop: Any = (*(slice(part.stop - part.start) for part in self.box), ...)
        back = np.argsort(order)
        matrices = {name: np.asarray(matrix) for name, matrix in matrices.items()}
        if derivation := self.derivation:
            matrices |= {name: derivation.derive(name, matrices) for name in derivation.inputs}
        return {
            name: matrices[name][..., :columns].reshape(shape).transpose(back)[crop]
            for name in self.outputs
        }


class Blocks:
    """The blocks of some variables over some columns."""

    def __init__(
        self,
        columns: Columns,
        tiling: Tiling,
        variables: tuple[str, ...],
        sensitivities: tuple[str, ...] = (),
        labels: dict[str, Any] | None = None,
        derivation: Derivation | None = None,
    ) -> None:
        """`labels` are arrays over the columns that pass through the kernel as outputs."""
        self.tiling, self.boxes = tiling, tiling.boxes
        self.outputs = tuple(name for v in variables for name in outputs_of(v, sensitivities))
        differentiates = any(":" in name for name in self.outputs)
        features = points.features(columns, sensitivities if differentiates else (), tiling.flat)
        uncertain = derivation.constants if derivation else ()
        unroll = bool(differentiates or uncertain) and not tiling.flat
        features = features._replace(uncertain=uncertain, unroll=unroll)
        point = points.point(columns, tiling.flat)._replace(labels=labels)
        self._derivation, derived = derivation, derivation.inputs if derivation else {}
        computed = {name for output in self.outputs for name in derived.get(output, [output])}
        self._halvings = points.halvings(point, features)

        # Compiling takes seconds, which a few points do not repay.
        self._compiled = not tiling.flat or not _is_quick_to_interpret(columns)
        rows, width = tiling.matrix if self._compiled else (1, math.prod(self.boxes.tile))
        leaves = [np.asarray(leaf).transpose(tiling.order) for leaf in jax.tree.leaves(point)]
        kinds, outputs = tuple(map(self._kind, leaves)), tuple(sorted(computed))
        structure = jax.tree.structure(point)
        self._signature = Signature(features, structure, outputs, kinds, rows, width)
        self._stacks = [
            _stacked(leaf for leaf, kind in zip(leaves, kinds, strict=True) if kind == wanted)
            for wanted in KINDS
        ]
        self._last_packs: dict[int, tuple[Box, np.ndarray]] = {}

    def _kind(self, leaf: np.ndarray) -> int:
        if self.tiling.flat and self._compiled:  # so that all lists share their code
            return COLUMN
        split = len(self.tiling.outer)
        by_row, by_column = math.prod(leaf.shape[:split]) > 1, math.prod(leaf.shape[split:]) > 1
        return ROW * by_row + COLUMN * by_column

    def task(self, number: int) -> Task:
        """The inputs of one block."""
        box = self.boxes[number]
        packs = [self._pack(kind, box) for kind in KINDS]
        return Task(
            self._signature,
            self.outputs,
            self.tiling,
            box,
            packs,
            self._halvings,
            self._compiled,
            self._derivation,
        )

    def _pack(self, kind: int, box: Box) -> np.ndarray:
        tiling = self.tiling
        axes = {SCALAR: (), ROW: tiling.outer, COLUMN: tiling.inner, CELL: tiling.order}[kind]
        key = tuple(box[axis] for axis in axes)
        if kind in self._last_packs and self._last_packs[kind][0] == key:
            return self._last_packs[kind][1]

        pack = np.empty(self._signature.pack_shape(kind), np.float32)
        tile = [self.boxes.tile[axis] if axis in axes else 1 for axis in tiling.order]
        filled = pack
        if kind in (COLUMN, CELL):
            filled = pack[..., : math.prod(tile[len(tiling.outer) :])]
        view, done = filled.reshape(len(pack), *tile), 0
        for stack in self._stacks[kind]:
            for position, axis in enumerate(tiling.order, start=1):
                if stack.shape[position] > tile[position - 1]:
                    # A box at the edge repeats its last value to keep the shape.
                    indices = box[axis].start + np.arange(tile[position - 1])
                    stack = stack.take(indices, position, mode="clip")
            view[done : done + len(stack)] = stack
            done += len(stack)
        if filled is not pack:
            pack[..., filled.shape[-1] :] = filled[..., -1:]
        self._last_packs[kind] = (key, pack)
        return pack

    def digest(self) -> str:
        """Changes with any number that the results depend on."""
        digest = hashlib.sha256(f"{self._signature}{self.tiling}{self.outputs}".encode())
        digest.update(pickle.dumps(self._derivation))
        for stacks in self._stacks:
            for stack in stacks:
                digest.update(np.ascontiguousarray(stack).data)
        return digest.hexdigest()
