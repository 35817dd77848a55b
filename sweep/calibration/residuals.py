"""How far measured runs are from their predictions, and how that changes with each constant."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from sweep.engines.constants import CONSTANTS
from sweep.execution import compiler, interpreter, points
from sweep.formulas.point import differentiable
from sweep.formulas.records import Features, Point
from sweep.grids.columns import Columns, is_set

NOISE = {"ttft": 0.1, "tpot": 0.05, "throughput": 0.06, "energy_per_token": 0.1}
"""How far a good prediction may be off; errors beyond that weigh less and less."""

_ENERGY = list(NOISE).index("energy_per_token")

MAX_INTERPRETED = 500
"""More runs than this repay the time to compile."""

LOW = np.log([constant.low for constant in CONSTANTS.values()])
HIGH = np.log([constant.high for constant in CONSTANTS.values()])


class Residuals:
    """Measured runs, as functions of the logarithms of their constants."""

    def __init__(
        self, frame: pd.DataFrame, columns: Columns, noise: np.ndarray | None = None
    ) -> None:
        """`noise` is by run and metric, in place of NOISE."""
        self._measured = np.log(frame[[f"measured_{metric}" for metric in NOISE]].to_numpy())
        self._noise = np.tile(list(NOISE.values()), (len(frame), 1)) if noise is None else noise
        self._compiled = len(frame) > MAX_INTERPRETED
        # Runs of one kind share their code, which has only what they need.
        traits = columns["serving"], columns["arrivals"], is_set(columns["batch_size"])
        kinds = pd.DataFrame({n: np.broadcast_to(t, len(frame)) for n, t in enumerate(traits)})
        self._parts = []
        for rows in kinds.groupby(list(kinds)).indices.values():
            part = columns.listing(rows)
            point, features = points.point(part, few=True), points.features(part, few=True)
            # An unknown power or price is NaN, which would spread to the slopes of every metric.
            self._measured[rows[np.broadcast_to(_lacks_power(point), len(rows))], _ENERGY] = np.nan
            point = jax.tree.map(partial(np.nan_to_num, nan=1.0, posinf=np.inf), point)
            whole = jax.tree.map(partial(np.broadcast_to, shape=len(rows)), point)
            whole = jax.device_put(whole) if self._compiled else whole
            self._parts.append((rows, whole, points.halvings(point, features), features))

    def at(self, logs: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each measurement of the `wanted` runs: its run, and in units of noise the logarithm
        of predicted / measured and its slopes. A run that cannot run has none."""
        values, slopes = self.predicted(logs)
        errors = (values - self._measured) / self._noise
        run, metric = np.nonzero(np.isfinite(errors) & wanted[:, None])
        slopes = np.nan_to_num(slopes[run, metric]) / self._noise[run, metric, None]
        return run, errors[run, metric], slopes

    def predicted(self, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The logarithms of each run's metrics, and their slopes by those of its constants."""
        values, slopes = np.empty(self._measured.shape), np.empty((*self._measured.shape, len(LOW)))
        for rows, point, halvings, features in self._parts:
            clipped = np.clip(logs[rows], LOW, HIGH).astype(np.float32)
            if self._compiled:
                hot = len(rows) > MAX_INTERPRETED
                found = compiler.call(_of_all, point, clipped, halvings, hot=hot, features=features)
            else:
                found = interpreter.call(
                    _of_one, point, list(clipped.T), halvings, features=features
                )
            values[rows], slopes[rows] = found
        return values, slopes


def _lacks_power(point: Point) -> np.ndarray:
    return np.isnan(point.decode.gpu.power) & np.less(point.settings.power, 0)


def _of_all(points: Point, logs: Array, halvings: Array, features: Features) -> tuple[Array, Array]:
    return jax.vmap(lambda point, own: _of_one(point, list(own), halvings, features))(points, logs)


def _of_one(
    point: Point, logs: list[Array], halvings: Array, features: Features
) -> tuple[Array, Array]:
    def metrics(logs: list[Array]) -> list[Array]:
        constants = dict(zip(CONSTANTS, map(jnp.exp, logs), strict=True))
        changed = point.with_engines(lambda engine: engine._replace(**constants))
        variables = differentiable(changed, halvings, features)
        return [jnp.log(variables[metric]) for metric in NOISE]

    values, backward = jax.vjp(metrics, logs)
    slopes = jax.lax.map(lambda metric: backward(metric)[0], list(jnp.eye(len(NOISE))))
    return jnp.stack(values), jnp.stack(slopes, axis=1)
