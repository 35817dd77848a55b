"""Fit engine constants to measurements, through the formulas' own gradients.

A row's constants are products of factors: its engine's, its GPU generation's and so on. In
logarithms that is a sum, and each factor has a normal prior around zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from scipy import linalg

from sweep.engines.constants import CONSTANTS
from sweep.execution import compiler, points
from sweep.formulas.point import differentiable
from sweep.formulas.records import Features, Point
from sweep.grids.columns import Columns, is_set

NOISE = {"ttft": 0.1, "tpot": 0.07, "throughput": 0.09, "energy_per_token": 0.15}
"""How far a good prediction may be off; errors beyond that weigh less and less."""

LOW = np.log([constant.low for constant in CONSTANTS.values()])
HIGH = np.log([constant.high for constant in CONSTANTS.values()])
SPREAD = (HIGH - LOW) / 6 * np.array([constant.doubt for constant in CONSTANTS.values()])
"""How far a constant's logarithm is expected to differ between set-ups: a sixth of its range."""

MAX_STEPS = 40


@dataclass(frozen=True)
class Factor:
    """A factor on every constant, for some of the rows."""

    rows: np.ndarray
    spread: float  # the prior's standard deviation of its logarithms, in units of SPREAD


@dataclass(frozen=True)
class Reading:
    """A direct measurement of one constant: the sum of some factors' logarithms is `value`."""

    factors: Sequence[Any]  # their names
    constant: int
    value: float
    noise: float


class Problem:
    """Measured rows, and the factors that explain them."""

    def __init__(
        self, frame: pd.DataFrame, columns: Columns, start: np.ndarray, factors: dict[Any, Factor]
    ) -> None:
        """`start` has the logarithms of each row's constants, with every factor at one."""
        self.start, self.names = start, list(factors)
        self.measured = np.log(frame[[f"measured_{metric}" for metric in NOISE]].to_numpy())
        self.spreads = np.array([factor.spread for factor in factors.values()])
        members = np.array([factor.rows for factor in factors.values()], float).T
        self.patterns, self.pattern = np.unique(members, axis=0, return_inverse=True)
        # Rows of one kind share compiled code, which has only what they need.
        traits = columns["serving"], columns["arrivals"], is_set(columns["batch_size"])
        kinds = pd.DataFrame({n: np.broadcast_to(t, len(frame)) for n, t in enumerate(traits)})
        self.parts = []
        for rows in kinds.groupby(list(kinds)).indices.values():
            part = columns.listing(rows)
            point, features = points.point(part), points.features(part)
            leaves, structure = jax.tree.flatten(point)
            whole = jax.tree.unflatten(structure, [np.broadcast_to(x, len(rows)) for x in leaves])
            self.parts.append(
                (rows, jax.device_put(whole), points.halvings(point, features), features)
            )

    def fit(self, weights: np.ndarray, readings: Sequence[Reading] = ()) -> dict[Any, np.ndarray]:
        """The logarithms of the factors that best explain the rows, each with its weight.

        Levenberg and Marquardt's method, on the normal equations, in units of the priors' spread.
        The unknowns are only those mixtures of factors that some row or reading depends on.
        """
        direct = np.array([[name in item.factors for name in self.names] for item in readings])
        sums = np.vstack([self.patterns, direct.reshape(-1, len(self.names))]) * self.spreads
        basis = linalg.orth(sums.T)
        by_pattern, by_reading = np.split(sums @ basis, [len(self.patterns)])
        size = basis.shape[1] * len(SPREAD)
        lines = np.zeros((len(readings), basis.shape[1], len(SPREAD)))
        for line, mixture, item in zip(lines, by_reading, readings, strict=True):
            line[:, item.constant] = mixture * SPREAD[item.constant] / item.noise
        lines, targets = lines.reshape(-1, size), [item.value / item.noise for item in readings]
        prior_curvature = np.eye(size) + lines.T @ lines

        def expand(x: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
            loss, gradient, curvature = self._expand(x, by_pattern, np.asarray(weights, float))
            off = lines @ x - targets
            loss += (x @ x + off @ off) / 2
            return loss, gradient + x + lines.T @ off, curvature + prior_curvature

        x, damping = np.zeros(size), 30.0
        loss, gradient, curvature = expand(x)
        losses = [loss]
        for _ in range(MAX_STEPS):
            damped = linalg.cho_factor(curvature + damping * np.eye(size))
            trial = x - linalg.cho_solve(damped, gradient)
            found = expand(trial)
            if found[0] >= loss:
                damping = 3 * damping + 1
                continue
            x, damping, (loss, gradient, curvature) = trial, damping / 2, found
            losses.append(loss)
            # The formulas have kinks, so one short step is no sign of the end.
            if len(losses) > 3 and losses[-4] - loss < 1.5e-3 * loss:
                break
        logs = self.spreads[:, None] * basis @ x.reshape(-1, len(SPREAD)) * SPREAD
        return dict(zip(self.names, logs, strict=True))

    def _expand(
        self, x: np.ndarray, by_pattern: np.ndarray, weights: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """Cauchy's loss, its gradient, and its curvature as reweighted least squares has it."""
        mixtures = by_pattern[self.pattern]
        logs = self.start + mixtures @ x.reshape(-1, len(SPREAD)) * SPREAD
        values, slopes = np.empty(self.measured.shape), np.empty((*self.measured.shape, len(LOW)))
        for rows, point, halvings, features in self.parts:
            clipped = np.clip(logs[rows], LOW, HIGH).astype(np.float32)
            values[rows], slopes[rows] = compiler.call(
                _predict, point, clipped, halvings, hot=len(rows) > 500, features=features
            )
        # A row that cannot run has the same error whatever the constants.
        noise = np.array(list(NOISE.values()))
        error = (values - self.measured) / noise
        row, metric = np.nonzero(np.isfinite(error) & (weights > 0)[:, None])
        error, free = error[row, metric], (logs >= LOW) & (logs <= HIGH)
        by_constant = np.nan_to_num(slopes[row, metric]) * free[row] * SPREAD / noise[metric, None]
        pull = weights[row] / (1 + error**2 / 2)

        # Rows with the same factors add to the curvature alike.
        owns = [self.pattern[row] == number for number in range(len(by_pattern))]
        blocks = np.array([(by_constant[own].T * pull[own]) @ by_constant[own] for own in owns])
        curvature = np.einsum("pa,pb,pij->aibj", by_pattern, by_pattern, blocks, optimize=True)
        gradient = mixtures[row].T @ (by_constant * (pull * error)[:, None])
        loss = float(weights[row] @ np.log1p(error**2 / 2))
        return loss, gradient.ravel(), curvature.reshape(x.size, x.size)


def _predict(
    points: Point, logs: Array, halvings: Array, features: Features
) -> tuple[Array, Array]:
    """The logarithms of each row's metrics, and their slopes by those of its constants."""

    def metrics(logs: Array, point: Point) -> Array:
        constants = dict(zip(CONSTANTS, jnp.unstack(jnp.exp(logs)), strict=True))
        decode, prefill = (
            machine and machine._replace(engine=machine.engine._replace(**constants))
            for machine in (point.decode, point.prefill)
        )
        assert decode is not None
        variables = differentiable(
            point._replace(decode=decode, prefill=prefill), halvings, features
        )
        return jnp.log(jnp.stack([variables[metric] for metric in NOISE]))

    def row(logs: Array, point: Point) -> tuple[Array, Array]:
        values, backward = jax.vjp(lambda logs: metrics(logs, point), logs)
        return values, jax.lax.map(lambda metric: backward(metric)[0], jnp.eye(len(NOISE)))

    return jax.vmap(row)(logs, points)
