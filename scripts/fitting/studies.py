"""Runs as fits that never saw them predict them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from fitting.bars import Sizes, Slopes, with_sizes
from fitting.hierarchy import Hierarchy
from fitting.profiles import profiles
from fitting.runs import EARLIER, FIELD, OF_2026, Runs, as_fitted
from sweep.calibration.logs import PLACES, log_constants
from sweep.calibration.measured.measurements import as_run
from sweep.calibration.update import Update
from sweep.calibration.validate import compare
from sweep.engines.fitted import METRICS
from sweep.engines.profile import Profile
from sweep.evidence.coverage import evidence
from sweep.evidence.variables import evidence_of

STUDIES = ("campaign", "gpu", "model")
BATCHES = 2
OWN_RUNS, MIN_RUNS = 3, 8
"""A set-up is calibrated on so many of its runs, if it has at least that many."""


class Fold(NamedTuple):
    """The runs that have one value in a column."""

    column: str
    value: str

    def rows(self, frame: pd.DataFrame) -> np.ndarray:
        """As a mask."""
        return (frame[self.column] == self.value).to_numpy()


class HeldOut(NamedTuple):
    """A fold's runs under the fit to all others."""

    fold: Fold
    profiles: dict[str, Profile]
    runs: pd.DataFrame
    slopes: Slopes


def batches(frame: pd.DataFrame) -> Iterator[list[Fold]]:
    """Each campaign of other measurers with recent engines, and each GPU and model of the rest."""
    field = frame[(frame["table"] == FIELD) & ~frame["is_old"]]
    others = frame[frame["table"].isin((EARLIER, *OF_2026))]
    for column in STUDIES:
        values = (field if column == "campaign" else others)[column].value_counts().index
        yield from ([Fold(column, v) for v in values[first::BATCHES]] for first in range(BATCHES))


def fit_without(hierarchy: Hierarchy, batch: list[Fold]) -> list[HeldOut]:
    """Each fold's fit starts from that without the whole batch. Starting from the fit to all runs
    would be quicker, but would keep some of what the fold had taught it."""
    masks = [fold.rows(hierarchy.runs.frame) for fold in batch]
    start, found = hierarchy.fit(~np.any(masks, axis=0)).unknowns, []
    for fold, own in zip(batch, masks, strict=True):
        fitted = profiles(hierarchy, ~own, hierarchy.fit(~own, near=start))
        frame, columns = hierarchy.runs.only(own)
        columns = columns.with_engines(fitted)
        runs = compare(frame, columns).assign(
            evidence=evidence(as_run(columns)) + np.zeros(len(frame))
        )
        found.append(HeldOut(fold, fitted, _labelled(runs, fold), _slopes(hierarchy, own, fitted)))
    return found


def _slopes(hierarchy: Hierarchy, own: np.ndarray, fitted: dict[str, Profile]) -> Slopes:
    frame, defined = hierarchy.runs.frame, hierarchy.runs.columns.definitions
    logs, covariances, family_setups = hierarchy.start.copy(), [], []
    for row, run in frame[own].iterrows():
        profile, setup = fitted[run["engine"]], defined.setup(run["gpu"], run["model"])
        assert profile.evidence
        logs[row] = log_constants(profile.constants_for(setup))
        covariances.append(profile.evidence.of_gpu(setup.gpu))
        family_setups.append(profile.evidence.family_setups.get(setup.family, 0))
    slopes = np.nan_to_num(hierarchy.residuals.predicted(logs)[1][own, : len(METRICS)][..., PLACES])
    variances = np.einsum("rmi,rij,rmj->rm", slopes, np.array(covariances), slopes)
    return Slopes(slopes, variances, np.array(family_setups))


def _labelled(runs: pd.DataFrame, fold: Fold) -> pd.DataFrame:
    return runs.assign(fold=fold.column).reset_index(names="run")


def pooled(folds: list[HeldOut]) -> tuple[pd.DataFrame, Slopes]:
    """The runs of all folds that count toward the headline figures, and their slopes."""
    runs = pd.concat([held.runs for held in folds], ignore_index=True)
    counts, parts = _is_headline(runs).to_numpy(), zip(*(h.slopes for h in folds), strict=True)
    return runs[counts], Slopes(*(np.concatenate(part)[counts] for part in parts))


def scored(runs: Runs, fitted: dict[str, Profile]) -> pd.DataFrame:
    """Each run with its errors, its error bars and its evidence under some profiles."""
    columns = runs.columns.with_engines(fitted)
    bars = evidence_of(as_run(columns)).set_index(runs.frame.index)
    return compare(runs.frame, columns).join(bars)


def checked(runs: Runs, held: HeldOut, sizes: Sizes) -> pd.DataFrame:
    """A fold's runs with their unscaled bars, before and after a few runs of their own."""
    own = runs.only(held.fold.rows(runs.frame))
    fitted = {engine: with_sizes(profile, sizes) for engine, profile in held.profiles.items()}
    tables = [scored(own, fitted).assign(is_calibrated=False)]
    if held.fold.column != "model":  # Its set-ups are those of the GPUs' folds again.
        tables += [table.assign(is_calibrated=True) for table in _after_own_runs(own, fitted)]
    return _labelled(pd.concat(tables), held.fold)


def _after_own_runs(runs: Runs, fitted: dict[str, Profile]) -> Iterator[pd.DataFrame]:
    """For each large set-up, its other runs once it is calibrated on a few, drawn at random."""
    recent = runs.frame[(runs.frame["table"] != EARLIER) & ~runs.frame["is_old"]]
    sizes = recent.groupby("setup")["measured_tpot"].count()
    for setup in sizes.index[sizes >= MIN_RUNS]:
        own = runs.only((runs.frame["setup"] == setup).to_numpy())
        timed = np.flatnonzero(own.frame["measured_tpot"].notna())
        drawn = np.random.default_rng(setup).choice(timed, OWN_RUNS, replace=False)
        is_drawn = np.isin(np.arange(len(own.frame)), drawn)
        given = own.only(is_drawn)
        update = Update(as_fitted(given.frame), given.columns.with_engines(fitted))
        calibrated = {own.frame["engine"].iloc[0]: update.profile(np.ones(OWN_RUNS, bool))}
        yield scored(own.only(~is_drawn), calibrated)


def _is_headline(held: pd.DataFrame) -> pd.Series:
    return held["table"].isin(OF_2026) | (held["fold"] == "campaign")


def headlines(held: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The campaigns' folds, and the GPUs' and the models' on the tables of 2026."""
    return {name: held[_is_headline(held) & (held["fold"] == name)] for name in STUDIES}


def decode_energy_errors(runs: Runs, fitted: dict[str, Profile]) -> pd.Series:
    """Those of disaggregated runs as InferenceX counts energy: without the prefill pool's."""
    frame = runs.frame
    is_disaggregated = frame["serving"] == "disaggregated"
    split = runs.only((is_disaggregated & frame["measured_energy_per_token"].notna()).to_numpy())
    columns = split.columns.with_engines(fitted)
    gpus = columns.definitions.gpus
    unpowered = {f"{name}, off": gpu.model_copy(update={"power": 0}) for name, gpu in gpus.items()}
    columns.definitions.gpus = gpus | unpowered
    errors = compare(split.frame, columns.replace(prefill_gpu=columns["gpu"] + ", off"))
    return errors["error_energy_per_token"]
