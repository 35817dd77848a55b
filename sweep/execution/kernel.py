"""The formulas over a matrix of points."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from sweep.execution import interpreter
from sweep.execution.bins_first import over_matrix
from sweep.formulas.fusion import together
from sweep.formulas.point import predict
from sweep.formulas.records import Features, Point

SCALAR, ROW, COLUMN, CELL = KINDS = range(4)
"""What a leaf of the point varies over. The leaves of each kind travel as one stacked array."""


class Signature(NamedTuple):
    """All that the compiled code depends on."""

    features: Features
    structure: Any  # of the point's records
    outputs: tuple[str, ...]
    kinds: tuple[int, ...]  # of each leaf
    rows: int
    columns: int

    def pack_shape(self, kind: int) -> tuple[int, ...]:
        """The shape of the stacked leaves of one kind."""
        each = ((), (self.rows,), (self.columns,), (self.rows, self.columns))[kind]
        return (self.kinds.count(kind), *each)

    def point(self, packs: Sequence[Iterable[Any]]) -> Point:
        """The record whose leaves the packs hold."""
        remaining = [iter(pack) for pack in packs]
        return jax.tree.unflatten(self.structure, [next(remaining[kind]) for kind in self.kinds])


def interpreted(
    packs: list[np.ndarray], halvings: np.ndarray, signature: Signature
) -> dict[str, np.ndarray]:
    """`kernel` for a list of points, with no compilation."""
    point, features = signature.point(packs), signature.features
    return interpreter.call(predict, point, halvings, only=signature.outputs, features=features)


def kernel(packs: list[Array], halvings: Array, signature: Signature) -> dict[str, Array]:
    """From the four packs and the bisection's steps to a matrix for each output."""

    def cell(packs: list[list[Array]], halvings: Array) -> dict[str, Array]:
        variables = predict(signature.point(packs), halvings, signature.features)
        return {name: variables[name] for name in signature.outputs}

    rows, columns = matrix = signature.rows, signature.columns
    leaves = [list(jax.numpy.unstack(pack)) for pack in packs]
    if signature.features.varying:
        shapes = (1, 1), (rows, 1), (1, columns), matrix
        leaves = [
            [x.reshape(shape) for x in pack] for pack, shape in zip(leaves, shapes, strict=True)
        ]
        return together(over_matrix(cell, matrix, leaves, halvings.reshape(1, 1)))
    if rows == 1:
        leaves[ROW], leaves[CELL] = [x[0] for x in leaves[ROW]], [x[0] for x in leaves[CELL]]
    row = jax.vmap(cell, ([None, None, 0, 0], None), axis_size=columns)
    if rows == 1:
        return together(row(leaves, halvings))
    return together(jax.vmap(row, ([None, 0, None, 0], None), axis_size=rows)(leaves, halvings))
