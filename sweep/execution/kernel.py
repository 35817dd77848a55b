"""The formulas over a matrix of points."""

from typing import Any, NamedTuple

import jax
from jax import Array

from sweep.formulas.fusion import together
from sweep.formulas.point import predict
from sweep.formulas.records import Features

SCALAR, ROW, COLUMN, CELL = range(4)
"""What a leaf of the point varies over. The leaves of each kind travel as one stacked array."""


class Signature(NamedTuple):
    """All that the compiled code depends on."""

    features: Features
    structure: Any  # of the point's records
    outputs: tuple[str, ...] | None  # None for every one
    kinds: tuple[int, ...]  # of each leaf
    rows: int
    columns: int

    def pack_shape(self, kind: int) -> tuple[int, ...]:
        """The shape of the stacked leaves of one kind."""
        each = ((), (self.rows,), (self.columns,), (self.rows, self.columns))[kind]
        return (self.kinds.count(kind), *each)


def kernel(packs: list[Array], halvings: Array, signature: Signature) -> dict[str, Array]:
    """From the four packs and the bisection's steps to a matrix for each output."""

    def cell(packs: list[list[Array]]) -> dict[str, Array]:
        remaining = [iter(pack) for pack in packs]
        leaves = [next(remaining[kind]) for kind in signature.kinds]
        point = jax.tree.unflatten(signature.structure, leaves)
        variables = predict(point, halvings, signature.features)
        return {name: variables[name] for name in signature.outputs or variables}

    leaves = [list(jax.numpy.unstack(pack)) for pack in packs]
    if signature.rows == 1:
        leaves[ROW], leaves[CELL] = [x[0] for x in leaves[ROW]], [x[0] for x in leaves[CELL]]
    row = jax.vmap(cell, ([None, None, 0, 0],), axis_size=signature.columns)
    if signature.rows == 1:
        return together(row(leaves))
    return together(jax.vmap(row, ([None, 0, None, 0],), axis_size=signature.rows)(leaves))
