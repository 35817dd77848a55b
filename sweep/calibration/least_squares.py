"""Fit factors on the engine constants to measurements, through the formulas' own gradients.

A run's constants are a product of factors, and so a sum in logarithms. Each factor's logarithms are
`loading @ x`, where the prior of x is a standard normal distribution. Runs come in set-ups: each
shares some factors with other set-ups, and has one of its own.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import splu

from sweep.calibration.residuals import HIGH, LOW, Residuals

MAX_STEPS = 40
FIRST_DAMPING, DAMPING_FACTOR = 30.0, 3
SETTLED = 2e-4
"""The fit ends when two steps gain less than this share of the loss. The formulas have kinks, so
one short step is no sign of the end."""

Loadings = Mapping[Hashable, np.ndarray]
"""By the name of each shared factor, a matrix of the constants by its unknowns."""


@dataclass(frozen=True)
class Reading:
    """What is known without the runs: a weighted sum of logarithms is `value`, or `at_most` that.

    Each term has some factors, and for each constant the weight of their product's logarithm.
    """

    terms: Sequence[tuple[Sequence[Hashable], np.ndarray]]
    value: float
    noise: float
    at_most: bool = False


class Unknowns(NamedTuple):
    """In units of their priors' spread."""

    shared: np.ndarray
    own: np.ndarray  # by set-up


class _Expansion(NamedTuple):
    """The runs' loss, and by set-up its gradient and curvature in the constants' logarithms."""

    loss: float
    gradients: np.ndarray
    curvatures: np.ndarray


class _Reduced(NamedTuple):
    """The normal equations of the shared unknowns, with each set-up's own ones solved for."""

    gradient: np.ndarray
    curvature: np.ndarray
    own_covariances: np.ndarray  # given the shared unknowns
    own_gradients: np.ndarray


class Problem:
    """Measured runs, and the factors that explain them."""

    def __init__(
        self,
        residuals: Residuals,
        start: np.ndarray,
        setups: np.ndarray,
        factors_of: Sequence[Sequence[Hashable]],
        loadings: Loadings,
        own_loadings: np.ndarray,
    ) -> None:
        """`start` has each run's logarithms with every factor at one, `setups` the number of its
        set-up, `factors_of` each set-up's shared factors, and `own_loadings` those of its own."""
        self.residuals, self.start, self.setups = residuals, start, setups
        self.loadings, self.own_loadings = loadings, own_loadings
        ends = np.cumsum([0, *(loading.shape[1] for loading in loadings.values())])
        self._places = dict(zip(loadings, map(np.arange, ends[:-1], ends[1:]), strict=True))
        self.size, self.sums = int(ends[-1]), [self.sum_of(names) for names in factors_of]

    def sum_of(self, factors: Sequence[Hashable]) -> tuple[np.ndarray, np.ndarray]:
        """The unknowns that the sum of some factors depends on, and its loading on them."""
        places = [np.zeros(0, int), *(self._places[name] for name in factors)]
        loadings = [np.zeros((len(LOW), 0)), *(self.loadings[name] for name in factors)]
        return np.concatenate(places), np.hstack(loadings)

    def fit(
        self,
        weights: np.ndarray,
        readings: Sequence[Reading] = (),
        near: Unknowns | None = None,
        settled: float = SETTLED,
    ) -> "Posterior":
        """The factors that best explain the runs, each with its weight, by Levenberg and
        Marquardt's method. It ends sooner if it starts `near` the answer."""
        prior = self._prior(readings)
        own = np.zeros((len(self.sums), self.own_loadings.shape[2]))
        at, damping = (near, 0.0) if near else (Unknowns(np.zeros(self.size), own), FIRST_DAMPING)
        here = self._expand(at, weights)
        losses = [here.loss + prior.loss(at)]
        for _ in range(MAX_STEPS):
            trial = self._step(at, here, prior, damping)
            there = self._expand(trial, weights)
            if (loss := there.loss + prior.loss(trial)) >= losses[-1]:
                if loss < losses[-1] * (1 + settled / 10):
                    break
                damping = DAMPING_FACTOR * damping + 1
                continue
            at, here, damping = trial, there, damping / DAMPING_FACTOR
            losses.append(loss)
            if len(losses) > 2 and losses[-3] - loss < settled * loss:
                break
        return Posterior(self, at, here.curvatures, self._reduce(at, here, prior, damping=0.0))

    def _prior(self, readings: Sequence[Reading]) -> "_Prior":
        lines = np.zeros((len(readings), self.size))
        for line, reading in zip(lines, readings, strict=True):
            for factors, weights in reading.terms:
                places, loading = self.sum_of(factors)
                line[places] += weights @ loading / reading.noise
        targets = np.array([reading.value / reading.noise for reading in readings])
        return _Prior(lines, targets, np.array([reading.at_most for reading in readings], bool))

    def _expand(self, at: Unknowns, weights: np.ndarray) -> _Expansion:
        """Cauchy's loss, and its curvature as reweighted least squares has it."""
        factors = np.array([loading @ at.shared[places] for places, loading in self.sums])
        logs = self.start + (factors + _each(self.own_loadings, at.own))[self.setups]
        runs, errors, slopes = self.residuals.at(logs, weights > 0)
        slopes = slopes * ((logs >= LOW) & (logs <= HIGH))[runs]
        pulls = weights[runs] / (1 + errors**2 / 2)

        gradients = np.zeros((len(self.sums), len(LOW)))
        curvatures = np.zeros((len(self.sums), len(LOW), len(LOW)))
        for setup in np.unique(of_each := self.setups[runs]):
            own = of_each == setup
            pulled = slopes[own].T * pulls[own]
            gradients[setup], curvatures[setup] = pulled @ errors[own], pulled @ slopes[own]
        return _Expansion(float(weights[runs] @ np.log1p(errors**2 / 2)), gradients, curvatures)

    def _reduce(self, at: Unknowns, here: _Expansion, prior: "_Prior", damping: float) -> _Reduced:
        """Schur's complement. It keeps the cost of a step linear in the number of set-ups."""
        own, coupling = self.own_loadings, here.curvatures @ self.own_loadings
        own_covariances = np.linalg.inv(own.mT @ coupling + (1 + damping) * np.eye(own.shape[2]))
        own_gradients = _each(own.mT, here.gradients) + at.own
        absorbed = coupling @ own_covariances
        gradients = here.gradients - _each(absorbed, own_gradients)
        curvatures = here.curvatures - absorbed @ coupling.mT

        gradient, curvature = prior.gradient(at), prior.curvature(at, damping)
        for setup in np.flatnonzero(here.curvatures.any(axis=(1, 2))):
            places, loading = self.sums[setup]
            gradient[places] += gradients[setup] @ loading
            _add_block(curvature, places, loading.T @ curvatures[setup] @ loading)
        return _Reduced(gradient, curvature, own_covariances, own_gradients)

    def _step(self, at: Unknowns, here: _Expansion, prior: "_Prior", damping: float) -> Unknowns:
        reduced = self._reduce(at, here, prior, damping)
        shared = -_solve(reduced.curvature, reduced.gradient)
        moved = np.array([loading @ shared[places] for places, loading in self.sums])
        gradients = reduced.own_gradients + _each(
            self.own_loadings.mT, _each(here.curvatures, moved)
        )
        return Unknowns(at.shared + shared, at.own - _each(reduced.own_covariances, gradients))


def _solve(curvature: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Most pairs of factors share no run, so the curvature is sparse. It is positive definite too,
    and so needs no pivoting."""
    factors = splu(
        sparse.csc_array(curvature),
        permc_spec="MMD_AT_PLUS_A",
        diag_pivot_thresh=0,
        options={"SymmetricMode": True},
    )
    return factors.solve(gradient)


def _add_block(matrix: np.ndarray, places: np.ndarray, block: np.ndarray) -> None:
    """matrix[places, places] += block. Places come in runs, and slices are far quicker."""
    starts = np.flatnonzero(np.diff(places, prepend=-2) != 1)
    runs = [
        (slice(start, end), slice(places[start], places[end - 1] + 1))
        for start, end in pairwise([*starts, len(places)])
    ]
    for (own_rows, rows), (own_columns, columns) in product(runs, repeat=2):
        matrix[rows, columns] += block[own_rows, own_columns]


def _each(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Each set-up's matrix times its vector."""
    return np.einsum("sij,sj->si", matrices, vectors)


class _Prior(NamedTuple):
    """What is known without the runs: unknowns are near zero, and lines @ shared near targets."""

    lines: np.ndarray
    targets: np.ndarray
    at_most: np.ndarray

    def off(self, at: Unknowns) -> np.ndarray:
        excess = self.lines @ at.shared - self.targets
        return np.where(self.at_most, excess.clip(min=0), excess)

    def loss(self, at: Unknowns) -> float:
        return float(sum(np.sum(part**2) for part in (*at, self.off(at)))) / 2

    def gradient(self, at: Unknowns) -> np.ndarray:
        return at.shared + self.lines.T @ self.off(at)

    def curvature(self, at: Unknowns, damping: float) -> np.ndarray:
        binding = sparse.csr_array(self.lines[~self.at_most | (self.off(at) > 0)])
        return ((1 + damping) * sparse.eye_array(len(at.shared)) + binding.T @ binding).toarray("C")


class Posterior:
    """The factors that were found, and how well they are known (Laplace's approximation)."""

    def __init__(
        self, problem: Problem, unknowns: Unknowns, curvatures: np.ndarray, reduced: _Reduced
    ) -> None:
        self._problem, self.unknowns, self._curvatures = problem, unknowns, curvatures
        self._own_covariances = reduced.own_covariances
        self._root = linalg.cholesky(reduced.curvature, lower=True)

    def logs(self, factors: Sequence[Hashable]) -> np.ndarray:
        """The logarithms of the product of some shared factors."""
        places, loading = self._problem.sum_of(factors)
        return loading @ self.unknowns.shared[places]

    def covariance(self, factors: Sequence[Hashable]) -> np.ndarray:
        """That of those logarithms."""
        return self._covariance(*self._problem.sum_of(factors))

    def own_logs(self, setup: int) -> np.ndarray:
        """The logarithms of a set-up's own factor."""
        return self._problem.own_loadings[setup] @ self.unknowns.own[setup]

    def covariance_at(self, setup: int) -> np.ndarray:
        """That of all factors of a set-up together. Its own makes up for errors in the others."""
        own, (places, loading) = self._problem.own_loadings[setup], self._problem.sums[setup]
        given_shared = own @ self._own_covariances[setup] @ own.T
        left = loading - given_shared @ self._curvatures[setup] @ loading
        return self._covariance(places, left) + given_shared

    def _covariance(self, places: np.ndarray, loading: np.ndarray) -> np.ndarray:
        whole = np.zeros((self._problem.size, len(loading)))
        whole[places] = loading.T
        half = linalg.solve_triangular(self._root, whole, lower=True)
        return half.T @ half
