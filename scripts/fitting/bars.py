"""Size the error bars on held-out runs.

The fit's priors for measurers and set-ups are narrow, so that the factors which are shipped explain
all they can. How far real set-ups stray is learnt here, from the errors of runs that a fit never
saw and from their slopes.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize

from fitting.hierarchy import FAMILY, SPREAD
from sweep.calibration.logs import PLACES
from sweep.engines.fitted import METRICS, MODES, UNCERTAIN, Spreads, as_root, covariance_of
from sweep.engines.profile import Profile
from sweep.evidence.coverage import MEASURED
from sweep.evidence.error_bars import COVERED
from sweep.formulas.codes import Status

Scale = dict[str, dict[str, float]]
"""By serving mode and metric."""

MEASURER_SHARE = 0.2
"""Of a set-up's variance, the part that it shares with its measurer's other set-ups (assumed)."""
DEGREES_OF_FREEDOM = 4
"""Errors have heavy tails, so they are taken to follow Student's t."""
SHRINKAGE = 0.5
"""The prior's standard deviation of the logarithm of a noise, or of one constant's spread."""
WITNESSES, SETUP_RUNS = 1500, 20
"""The runs count as so many independent ones, and those of one set-up as that many at most."""
FACTORS, NOISES = 4, len(MODES) * len(METRICS)
"""The optimiser's unknowns start with so many of each. Then comes one for each constant."""
GUESSED_LEVEL, GUESSED_NOISE = 0.4, np.array([0.3, 0.06, 0.06])


class Slopes(NamedTuple):
    """Of held-out runs, by run and metric."""

    by_constant: np.ndarray  # of ln(metric), by the logarithms of the uncertain constants
    fit_variance: np.ndarray  # from the covariance of the fit
    family_setups: np.ndarray  # by run


class Sizes(NamedTuple):
    """What is learnt."""

    setup: np.ndarray  # the spread of each uncertain constant
    family: float  # factors on the fit's own spreads
    fit: float
    unmeasured: float  # on everything, where the evidence is less than `measured`
    noise: np.ndarray  # by mode and metric

    @classmethod
    def of(cls, logs: np.ndarray) -> "Sizes":
        """From the optimiser's unknowns, which are all 0 at a first guess."""
        factors, noise, each = np.split(np.exp(logs), [FACTORS, FACTORS + NOISES])
        level, family, fit, unmeasured = factors
        setup = GUESSED_LEVEL * level * each * SPREAD[PLACES]
        noise = GUESSED_NOISE * noise.reshape(len(MODES), len(METRICS))
        return cls(setup, family, fit, unmeasured, noise)


def modes(runs: pd.DataFrame) -> np.ndarray:
    """Each run's place in MODES."""
    return (runs["serving"] == "disaggregated").to_numpy(int)


def learnt_sizes(runs: pd.DataFrame, slopes: Slopes) -> Sizes:
    """Those under which the runs' errors are the most likely."""
    errors = np.log1p(
        runs[[f"error_{m}" for m in METRICS]].mask(runs["status"] != Status.OK).to_numpy()
    )
    in_setup = runs.groupby(["fold", "setup"])["run"].transform("size")
    weights = 1 / np.sqrt(runs.groupby("fold")["run"].transform("size")) / (SETUP_RUNS + in_setup)
    weights = (WITNESSES * weights / weights.sum()).to_numpy()[:, None]
    squares, is_measured = slopes.by_constant**2, (runs["evidence"] == MEASURED).to_numpy()[:, None]
    of_family = squares @ FAMILY.spreads[PLACES] ** 2 / (1 + slopes.family_setups[:, None])
    mode = modes(runs)

    def loss(logs: np.ndarray) -> float:
        sizes, nu = Sizes.of(logs), DEGREES_OF_FREEDOM
        variance = squares @ sizes.setup**2 + sizes.family**2 * of_family
        variance += sizes.fit**2 * slopes.fit_variance
        variance = variance * np.where(is_measured, 1, sizes.unmeasured**2) + sizes.noise[mode] ** 2
        each = np.log(variance) / 2 + (nu + 1) / 2 * np.log1p(errors**2 / variance / nu)
        return float(np.nansum(weights * each) + np.sum((logs[FACTORS:] / SHRINKAGE) ** 2) / 2)

    guess = np.zeros(FACTORS + NOISES + len(UNCERTAIN))
    return Sizes.of(optimize.minimize(loss, guess, method="L-BFGS-B").x)


def with_sizes(profile: Profile, sizes: Sizes) -> Profile:
    """A profile that has the fit's own covariances, with those of its error bars."""
    evidence = profile.evidence
    assert evidence

    def spreads(values: np.ndarray) -> dict[str, float]:
        return {n: float(s) for n, s in zip(UNCERTAIN, values.round(3), strict=True) if s}

    def widened(root: dict[str, str]) -> dict[str, str]:
        return as_root(sizes.fit**2 * covariance_of(root))

    changed = {
        "spreads": Spreads(
            measurer=spreads(sizes.setup * MEASURER_SHARE**0.5),
            setup=spreads(sizes.setup * (1 - MEASURER_SHARE) ** 0.5),
            family=spreads(sizes.family * FAMILY.spreads[PLACES]),
        ),
        "unmeasured": round(float(sizes.unmeasured), 3),
        "noise": _by_mode(sizes.noise),
        "generations": {name: widened(root) for name, root in evidence.generations.items()},
        "vendors": {name: widened(root) for name, root in evidence.vendors.items()},
        "other": widened(evidence.other),
    }
    return profile.model_copy(update={"evidence": evidence.model_copy(update=changed)})


def scale_of(studies: list[pd.DataFrame]) -> Scale:
    """The factors at which unscaled bars hold their share of the runs. Each study counts alike."""
    runs = pd.concat([study.assign(weight=1 / len(study)) for study in studies], ignore_index=True)

    def scale(mode: int, metric: str) -> float:
        ratios = runs[f"error_{metric}"].abs() / runs[f"{metric}_error"]
        own = (modes(runs) == mode) & ratios.notna()
        return np.quantile(ratios[own], COVERED, weights=runs["weight"][own], method="inverted_cdf")

    return _by_mode(np.array([[scale(mode, m) for m in METRICS] for mode in range(len(MODES))]))


def rescaled(runs: pd.DataFrame, scale: Scale) -> pd.DataFrame:
    """Runs whose bars were not scaled, with those that they have at `scale`."""
    factors = pd.DataFrame([scale[MODES[mode]] for mode in modes(runs)], runs.index)
    return runs.assign(**{f"{m}_error": runs[f"{m}_error"] * factors[m] for m in METRICS})


def _by_mode(values: np.ndarray) -> Scale:
    return pd.DataFrame(values.round(3), MODES, METRICS).to_dict("index")
