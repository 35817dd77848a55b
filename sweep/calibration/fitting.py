"""Fit engine constants to measurements, through the formulas' own gradients.

A row's constants are products of factors: its engine's, its GPU generation's and so on. In
logarithms that is a sum, and each factor has a normal prior around zero.
"""

from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from scipy.optimize import least_squares

from sweep.execution import points
from sweep.execution.kernel import jit
from sweep.formulas.fusion import together
from sweep.formulas.point import predict_with_slopes
from sweep.formulas.records import Features, Point
from sweep.formulas.sensitivity import Change
from sweep.inputs.columns import Columns
from sweep.inputs.engines import CONSTANTS
from sweep.inputs.measurements import METRICS

NOISE = np.array([0.16, 0.08, 0.04])
"""How far a good prediction of each of METRICS may be off; errors beyond it weigh less and less."""

LOW, TYPICAL, HIGH = (
    np.log([getattr(c, key) for c in CONSTANTS.values()]) for key in ("low", "typical", "high")
)


@dataclass(frozen=True)
class Factor:
    """A factor on every constant, for some of the rows."""

    rows: np.ndarray
    spread: np.ndarray  # the prior's standard deviation of its logarithm, by constant


@dataclass(frozen=True)
class Evidence:
    """A direct measurement of one constant: the sum of some factors' logarithms is `value`."""

    factors: tuple[str, ...]
    constant: int
    value: float
    noise: float


@dataclass
class Problem:
    """Measured rows, and the factors that explain them."""

    frame: pd.DataFrame
    columns: Columns
    start: np.ndarray  # the logarithms of each row's constants, with every factor at one
    factors: dict[str, Factor]
    _point: Point = field(init=False)

    def __post_init__(self) -> None:
        count = len(self.frame)
        point, self._features = points.point(self.columns), points.features(self.columns)
        self._halvings = points.halvings(point, self._features)
        self._point = jax.tree.map(lambda leaf: jnp.asarray(np.broadcast_to(leaf, count)), point)
        self._measured = np.log(self.frame[[f"measured_{metric}" for metric in METRICS]].to_numpy())
        self._members = np.array([factor.rows for factor in self.factors.values()], float).T
        self._spread = np.array([factor.spread for factor in self.factors.values()])

    def fit(self, rows: np.ndarray, evidence: tuple[Evidence, ...] = ()) -> dict[str, np.ndarray]:
        """The logarithms of the factors that best explain `rows`."""
        size, names = self._spread.size, list(self.factors)
        direct = np.zeros((len(evidence), *self._spread.shape))
        for line, item in zip(direct, evidence, strict=True):
            line[[names.index(name) for name in item.factors], item.constant] = 1 / item.noise
        priors = np.vstack([np.eye(size), (direct * self._spread).reshape(-1, size)])
        targets = np.r_[np.zeros(size), [item.value / item.noise for item in evidence]]
        used = rows[:, None] & ~np.isnan(self._measured)
        last: dict[bytes, tuple[np.ndarray, np.ndarray]] = {}

        def linearised(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            if x.tobytes() not in last:
                last.clear()
                residuals, jacobian = self._residuals(x, used)
                last[x.tobytes()] = (
                    np.r_[residuals, priors @ x - targets],
                    np.vstack([jacobian, priors]),
                )
            return last[x.tobytes()]

        solved = least_squares(
            lambda x: linearised(x)[0], np.zeros(size), lambda x: linearised(x)[1],
            ftol=3e-4, xtol=1e-4, max_nfev=60,
        )  # fmt: skip
        return dict(zip(names, solved.x.reshape(self._spread.shape) * self._spread, strict=True))

    def _residuals(self, x: np.ndarray, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Residuals whose squares are Cauchy's loss, and their slopes by `x`, in deviations."""
        logs = self.start + self._members @ (x.reshape(self._spread.shape) * self._spread)
        constants = np.exp(np.clip(logs, LOW, HIGH)).astype(np.float32)
        values, slopes = _predict(self._point, constants, self._features, self._halvings)
        # A row that cannot run has the same error whatever the constants.
        error = np.nan_to_num((np.log(np.asarray(values, float)) - self._measured) / NOISE)
        error = np.where(np.abs(error) < 1e-6, 1e-6, error)
        residual = np.sign(error) * np.sqrt(2 * np.log1p(error**2 / 2))
        weight = error / (1 + error**2 / 2) / residual / NOISE
        slopes = (
            np.nan_to_num(np.asarray(slopes, float)) * ((logs >= LOW) & (logs <= HIGH))[:, None, :]
        )
        by_constant = (slopes * weight[..., None])[used]
        jacobian = (
            self._members[used.nonzero()[0], :, None] * by_constant[:, None, :] * self._spread
        )
        return residual[used], jacobian.reshape(len(by_constant), x.size)


@partial(jit, static_argnames="features")
def _predict(
    points: Point, constants: Array, features: Features, halvings: Array
) -> tuple[Array, Array]:
    """Each row's METRICS, and their logarithmic slopes by its constants."""

    def scaled(name: str, point: Point, factor: Array) -> Point:
        return _with_constants(point, {name: getattr(point.engine, name) * factor})

    def row(point: Point, values: Array) -> tuple[Array, Array]:
        point = _with_constants(point, dict(zip(CONSTANTS, values, strict=True)))
        changes: list[Change] = [partial(scaled, name) for name in CONSTANTS]
        variables, slopes = predict_with_slopes(point, features, halvings, changes)
        predicted, slopes = together(([variables[metric] for metric in METRICS], slopes))
        return jnp.array(predicted), jnp.array(slopes).T

    return jax.vmap(row)(points, constants)


def _with_constants(point: Point, constants: dict[str, Array]) -> Point:
    engine, prefill = point.engine._replace(**constants), point.prefill_engine._replace(**constants)
    return point._replace(engine=engine, prefill_engine=prefill)
