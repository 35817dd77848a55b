"""The fit's algebra, on runs that are linear in the logarithms, against one dense system."""

import numpy as np
import pytest
from pytest import approx

from sweep.calibration.least_squares import Problem, Reading
from sweep.calibration.logs import as_constants
from sweep.calibration.residuals import HIGH, LOW
from sweep.engines.constants import CONSTANTS

SIZE, SETUPS = len(LOW), np.repeat([0, 1, 2], 6)
FACTORS = [["all", "a"], ["all", "a"], ["all", "b"]]
MIDDLE = (LOW + HIGH) / 2


class Linear:
    """Errors so small that the robust loss is a square."""

    def __init__(self, random):
        self.slopes = 30 * random.normal(size=(len(SETUPS), SIZE))
        self.measured = 0.01 * random.normal(size=len(SETUPS))

    def at(self, logs, wanted):
        errors = ((logs - MIDDLE) * self.slopes).sum(axis=1) - self.measured
        return np.flatnonzero(wanted), errors[wanted], self.slopes[wanted]


@pytest.fixture
def parts():
    random = np.random.default_rng(0)
    loadings = {name: 0.01 * random.normal(size=(SIZE, 2)) for name in ("all", "a", "b", "own")}
    own, runs = loadings.pop("own"), Linear(random)
    problem = Problem(
        runs, np.tile(MIDDLE, (len(SETUPS), 1)), SETUPS, FACTORS, loadings, np.array([own] * 3)
    )
    # For each set-up, its logarithms from all twelve unknowns.
    sums = [
        np.hstack(
            [loading * (name in names) for name, loading in loadings.items()]
            + [own * (other == setup) for other in range(3)]
        )
        for setup, names in enumerate(FACTORS)
    ]
    return problem, runs, sums


def test_the_mean_and_the_covariance_are_those_of_ridge_regression(parts):
    problem, runs, sums = parts
    design = np.array([slopes @ sums[n] for slopes, n in zip(runs.slopes, SETUPS, strict=True)])
    covariance = np.linalg.inv(design.T @ design + np.eye(12))
    mean = covariance @ design.T @ runs.measured

    found = problem.fit(np.ones(len(SETUPS)))
    for setup, names in enumerate(FACTORS):
        whole, shared = sums[setup], sums[setup] * (np.arange(12) < 6)
        assert found.logs(names) + found.own_logs(setup) == approx(whole @ mean, abs=2e-6)
        assert found.covariance_at(setup) == approx(whole @ covariance @ whole.T, abs=1e-7)
        assert found.covariance(names) == approx(shared @ covariance @ shared.T, abs=1e-7)


@pytest.mark.parametrize(("bound", "expected"), [(-0.004, -0.004), (0.004, 0)])
def test_a_bound_holds_only_where_it_would_be_passed(parts, bound, expected):
    fourth = np.eye(SIZE)[3]
    order = Reading([(["a"], fourth), (["b"], -fourth)], value=bound, noise=1e-5, at_most=True)
    found = parts[0].fit(np.zeros(len(SETUPS)), [order])
    assert found.logs(["a"])[3] - found.logs(["b"])[3] == approx(expected, abs=1e-4)


@pytest.mark.parametrize("logs", [LOW, HIGH, HIGH + 1])
def test_constants_at_the_ends_of_their_ranges_are_stored_within_them(logs):
    stored = as_constants(logs)
    assert stored["prefill_pack"] in (1024, 65536)
    assert all(c.low <= stored[name] <= c.high for name, c in CONSTANTS.items())
