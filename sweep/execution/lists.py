"""Every variable of a short list of points, from one traced program for all such lists."""

import jax
import numpy as np

from sweep.execution import interpreter, points
from sweep.formulas.point import predict
from sweep.formulas.records import Engine
from sweep.grids.columns import Columns
from sweep.inputs.variables import computed

Arrays = dict[str, np.ndarray]


def predicted(columns: Columns, factors: Arrays | None = None) -> Arrays:
    """The variables. With `factors` on some constants, the points repeat to the length of those."""
    size = len(next(iter(factors.values()))) if factors else columns.shape[0]

    def changed(engine: Engine) -> Engine:
        return engine._replace(**{n: getattr(engine, n) * by for n, by in (factors or {}).items()})

    point = points.point(columns, few=True)
    point = jax.tree.map(lambda leaf: np.resize(leaf, size) if leaf.size > 1 else leaf, point)
    features = points.features(columns, few=True)._replace(search=True)
    names = tuple(sorted(computed(columns.traits | {"search"})))
    halvings = points.halvings(point, features)
    found = interpreter.call(
        predict, point.with_engines(changed), halvings, only=names, features=features
    )
    return {name: np.broadcast_to(values, size) for name, values in found.items()}
