"""The profiles that a fit comes to."""

import numpy as np

from fitting.hierarchy import (
    IN_ORDER,
    LEVELS,
    TYPICAL,
    Hierarchy,
    generations_in_order,
    groups_of,
)
from fitting.runs import Runs
from sweep.calibration.least_squares import Posterior
from sweep.calibration.logs import PLACES, as_constants, multiplied
from sweep.calibration.measured.measurements import as_run
from sweep.calibration.residuals import HIGH, LOW
from sweep.engines.fitted import METRICS, MODES, Evidence, Spreads, as_root
from sweep.engines.profile import Profile, shipped_profile
from sweep.engines.registry import REAL_ENGINES, engine_spec
from sweep.evidence.kinds import with_runs

FEW_RUNS = 40
"""Fewer cannot tell a vendor's software from one generation, so all its generations share both."""


def profiles(hierarchy: Hierarchy, rows: np.ndarray, found: Posterior) -> dict[str, Profile]:
    """By engine, those of the fit to some runs. `bars` has yet to size their error bars."""
    runs = hierarchy.runs.only(rows)
    return {engine: _profile(engine, runs, found) for engine in REAL_ENGINES}


def _profile(engine: str, runs: Runs, found: Posterior) -> Profile:
    constants = np.clip(TYPICAL + found.logs(groups_of({"engine": engine})), LOW, HIGH)

    def factors(**traits: str) -> np.ndarray:
        return TYPICAL + found.logs(groups_of({"engine": engine} | traits)) - constants

    chips = _chips(engine, runs)
    generations: dict[str, np.ndarray] = {}
    for vendor, names in chips.items():
        measured = {name: factors(vendor=vendor, generation=name) for name in names}
        usual = factors(vendor=vendor)
        if (runs.frame["vendor"] == vendor).sum() < FEW_RUNS:
            usual = measured[names[0]]
        generations |= _in_order(vendor, measured, usual)
    families = sorted(set(runs.frame["family"]))
    pairings: dict[str, dict[str, dict[str, float]]] = {}
    own = runs.frame[runs.frame["engine"] == engine]
    for (generation, family), _ in own.groupby(["generation", "family"]):
        group = ("engine", engine), ("generation", generation), ("family", family)
        pairings.setdefault(generation, {})[family] = multiplied({}, found.logs([group]))
    return Profile.read(
        {
            "engine": engine,
            "fitted_rows": len(runs.frame),
            "constants": as_constants(constants),
            "limits": shipped_profile(engine).to_table()["limits"],
            "generations": {name: multiplied({}, logs) for name, logs in generations.items()},
            "vendors": {vendor: multiplied({}, factors(vendor=vendor)) for vendor in chips},
            "families": {f: multiplied({}, factors(family=f)) for f in families},
            "pairings": pairings,
            "evidence": _evidence(engine, runs, found).to_table(),
        }
    )


def _chips(engine: str, runs: Runs) -> dict[str, list[str]]:
    """By vendor, the generations that the engine runs on and that any engine was measured on."""
    by_vendor = runs.frame.groupby("vendor")["generation"].unique()
    return {v: sorted(names) for v, names in by_vendor.items() if engine_spec(engine).runs_on(v)}


def _evidence(engine: str, runs: Runs, found: Posterior) -> Evidence:
    chips, own_runs = _chips(engine, runs), runs.only((runs.frame["engine"] == engine).to_numpy())
    unscaled = dict.fromkeys(MODES, dict.fromkeys(METRICS, 1.0))
    return Evidence(
        scale=unscaled,
        own_scale=unscaled,
        noise=unscaled,
        spreads=Spreads(measurer={}, setup={}, family={}),
        family_setups=runs.frame.groupby("family")["setup"].nunique().to_dict(),
        runs=with_runs({}, as_run(own_runs.columns)),
        generations={
            name: _root(found, engine=engine, vendor=vendor, generation=name)
            for vendor, names in chips.items()
            for name in names
        },
        vendors={vendor: _root(found, engine=engine, vendor=vendor) for vendor in chips},
        other=_root(found, engine=engine),
    )


def _in_order(
    vendor: str, measured: dict[str, np.ndarray], usual: np.ndarray
) -> dict[str, np.ndarray]:
    """The factors of all of a vendor's generations. One that was not measured has the `usual`
    ones, but its latencies lie between those of its neighbours."""
    order = generations_in_order(vendor)
    factors = {name: measured.get(name, usual).copy() for name in order}
    for place, name in reversed(list(enumerate(order))):
        own = factors[name][IN_ORDER]
        slower = [measured[other][IN_ORDER] for other in order[:place] if other in measured]
        if slower and name not in measured:
            own = np.minimum(own, np.min(slower, axis=0))
        faster = [factors[other][IN_ORDER] for other in order[place + 1 :]]
        factors[name][IN_ORDER] = np.max([own, *faster], axis=0)
    return factors


def _root(found: Posterior, **traits: str) -> dict[str, str]:
    """The covariance of the uncertain constants, if the others are as fitted. A vendor or a
    generation that the traits lack adds its prior."""
    lacking = [level for level in LEVELS if set(level.by) - traits.keys() and level.varies_by]
    priors = [level.spreads**2 for level in lacking if level.varies_by in ("vendor", "generation")]
    covariance = found.covariance(groups_of(traits)) + np.diag(sum(priors, np.zeros(len(LOW))))
    return as_root(np.linalg.inv(np.linalg.inv(covariance)[np.ix_(PLACES, PLACES)]))
