"""Fit an engine profile to a user's own measurements."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sweep.calibration.least_squares import HIGH, LOW, Factor, Problem
from sweep.calibration.measured.measurements import Measurements, is_scored, read_measurements
from sweep.calibration.validate import compare, median_errors
from sweep.engines.constants import CONSTANTS
from sweep.engines.profile import Profile
from sweep.grids.columns import Columns
from sweep.grids.tables import table_columns, with_parameters
from sweep.inputs.errors import InputError, find, listing, place, warn
from sweep.inputs.files import PathLike, as_path, check_writable, replacing
from sweep.inputs.gpus import GpuSpec

FOLDS = 5


def calibrate(
    table: Measurements, *, out: PathLike | None = None, **parameters: Any
) -> pd.DataFrame:
    """Fit the profile of the table's engine to the table, and write it to `out`.

    The input is as for `validate`, and so is the result, but each row's prediction comes from a fit
    that did not see that row. `attrs["profile"]` is the file's path, which `engine=` accepts; by
    default `results/ENGINE-profile.toml`. If the table has several engines, `engine` picks one.
    """
    frame = _rows_of_engine(read_measurements(table, parameters), parameters.get("engine"))
    columns, common = table_columns(frame, parameters)
    frame, engines = with_parameters(frame, common), sorted(columns.names("engine"))
    if len(engines) > 1:
        raise InputError(
            f"engine: the table has runs of {listing(engines)}, and a profile is for one. Pick it, "
            f"as in --engine {engines[0]}."
        )
    start = columns.definitions.engines[engines[0]]
    if not start.constants["kernel_overhead"]:
        raise InputError(
            f"engine: {engines[0]} has no fitted constants to start from. "
            "Use vllm, sglang or trtllm."
        )
    with place("out"):
        path = Path(f"results/{start.engine}-profile.toml") if out is None else as_path(out)
    check_writable(path)

    scored, before = is_scored(frame), compare(frame, columns)
    usable = scored & before["predicted_tpot"].notna().to_numpy()
    if not usable.any():
        raise InputError(
            "no row can be fitted: each is excluded, or predicted not to run. Check tp and the "
            "dtypes; `sweep validate` shows each row's status."
        )
    if (scored & ~usable).any():
        warn(
            f"{(scored & ~usable).sum()} rows are predicted not to run. "
            "They count as errors of 100%."
        )

    fit = _Fit(frame, columns, start)
    folds = np.cumsum(usable) % min(FOLDS, usable.sum())
    parts = [
        compare(frame, with_profiles(columns, {engines[0]: fit.profile(usable & (folds != fold))}))
        for fold in range(folds.max() + 1)
    ]
    left_out = pd.concat(parts).iloc[folds * len(frame) + np.arange(len(frame))]
    profile = fit.profile(usable).model_copy(update={"left_out_error": median_errors(left_out)})
    with replacing(path) as scratch:
        scratch.write_text(profile.to_toml(), encoding="utf-8")
    left_out.attrs = frame.attrs | {"profile": str(path), "error_before": median_errors(before)}
    return left_out


def _rows_of_engine(frame: pd.DataFrame, engine: object) -> pd.DataFrame:
    names = frame["engine"].dropna().astype(str) if "engine" in frame else pd.Series()
    if names.nunique() < 2 or not find(engine, names.unique()):
        return frame
    return frame[[bool(find(engine, [str(name)])) for name in frame["engine"]]]


def with_profiles(columns: Columns, profiles: dict[str, Profile]) -> Columns:
    """The same points, with engines' names standing for other profiles."""
    return replace(columns, definitions=columns.definitions.with_engines(profiles))


def generations_of(columns: Columns) -> np.ndarray:
    """The GPU generation of each row."""
    gpus = np.broadcast_to(columns["gpu"], columns.shape)
    return np.array([columns.definitions.gpus[name].generation for name in gpus])


def as_constants(logs: np.ndarray, clip: bool = False) -> dict[str, float]:
    """Constants or factors by name, from their logarithms, to the four digits that are stored."""
    values = np.exp(np.clip(logs, LOW, HIGH) if clip else logs)
    return {name: float(f"{value:.4g}") for name, value in zip(CONSTANTS, values, strict=True)}


class _Fit:
    """Factors on a profile: one for the engine, and a tighter one for each generation measured."""

    def __init__(self, frame: pd.DataFrame, columns: Columns, start: Profile) -> None:
        self.start, self.generations = start, generations_of(columns)
        # A constant that came after the profile was made is at its ideal value, which may be 0.
        logs = np.log([start.constants[name] or c.low for name, c in CONSTANTS.items()])
        self.constants = np.clip(logs, LOW, HIGH)
        self.gpus = [
            columns.definitions.gpus[name]
            for name in np.broadcast_to(columns["gpu"], columns.shape)
        ]
        factors = {"": Factor(np.ones(len(frame), bool), 1 / 2)}
        for name in sorted(set(self.generations) - {""}):
            factors[name] = Factor(self.generations == name, 1 / 3)
        logs = self.constants + np.array([self._factors(gpu) for gpu in self.gpus])
        self.problem = Problem(frame, replace(columns, measured=True), logs, factors)

    def _factors(self, gpu: GpuSpec) -> np.ndarray:
        known = self.start.factors_on(gpu)
        return np.log([known.get(name) or 1 for name in CONSTANTS])

    def profile(self, rows: np.ndarray) -> Profile:
        """The profile that fits `rows`."""
        if not rows.any():
            return self.start
        fitted = self.problem.fit(rows)
        unclipped = self.constants + fitted[""]
        logs = np.clip(unclipped, LOW, HIGH)
        generations = dict(self.start.generations)
        for name in sorted(set(self.generations[rows]) - {""}):
            known = self._factors(self.gpus[list(self.generations).index(name)])
            generations[name] = as_constants(known + fitted[name] + unclipped - logs)
        changed = {"constants": as_constants(logs), "generations": generations}
        return self.start.model_copy(update=changed | {"fitted_rows": int(rows.sum())})
