"""The formulas over a matrix of points."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from sweep.execution import interpreter
from sweep.formulas.fusion import together
from sweep.formulas.point import predict
from sweep.formulas.records import Features, Point

SCALAR, ROW, COLUMN, CELL = range(4)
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

    def cell(packs: list[list[Array]]) -> dict[str, Array]:
        variables = predict(signature.point(packs), halvings, signature.features)
        return {name: variables[name] for name in signature.outputs}

    leaves = [list(jax.numpy.unstack(pack)) for pack in packs]
    if signature.rows == 1:
        leaves[ROW], leaves[CELL] = [x[0] for x in leaves[ROW]], [x[0] for x in leaves[CELL]]
    row = jax.vmap(cell, ([None, None, 0, 0],), axis_size=signature.columns)
    if signature.rows == 1:
        return together(row(leaves))
    return together(jax.vmap(row, ([None, 0, None, 0],), axis_size=signature.rows)(leaves))
