"""Between a profile's tables and the vectors of logarithms that a fit works in."""

from collections.abc import Mapping

import numpy as np

from sweep.engines.constants import CONSTANTS
from sweep.engines.fitted import UNCERTAIN

PLACES = [list(CONSTANTS).index(name) for name in UNCERTAIN]
"""Those of the uncertain constants among all."""


def log_constants(constants: Mapping[str, float]) -> np.ndarray:
    """A constant that came after its profile was made is at its ideal value, which may be 0."""
    return np.log([constants[name] or constant.low for name, constant in CONSTANTS.items()])


def _rounded(logs: np.ndarray) -> dict[str, float]:
    """Constants or factors by name, to the four digits that a profile keeps."""
    values = np.exp(logs)
    return {name: float(f"{value:.4g}") for name, value in zip(CONSTANTS, values, strict=True)}


def as_constants(logs: np.ndarray) -> dict[str, float]:
    """By name, each within its range, which rounding alone could take it out of."""
    return {name: CONSTANTS[name].kept_in_range(value) for name, value in _rounded(logs).items()}


def multiplied(factors: Mapping[str, float], logs: np.ndarray) -> dict[str, float]:
    """A table of factors times further ones. Those that come to 1 are left out."""
    product = _rounded(np.log([factors.get(name) or 1 for name in CONSTANTS]) + logs)
    return {name: value for name, value in (dict(factors) | product).items() if value != 1}


def loading_of(covariance: np.ndarray) -> np.ndarray:
    """The loading of a factor on the uncertain constants that has this covariance."""
    variances, directions = np.linalg.eigh(covariance)
    loading = np.zeros((len(CONSTANTS), len(UNCERTAIN)))
    loading[PLACES] = directions * np.sqrt(variances.clip(min=0))
    return loading
