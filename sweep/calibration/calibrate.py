"""Fit an engine profile to a user's own measurements."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sweep.calibration.measured.measurements import Measurements, is_scored, read_measurements
from sweep.calibration.update import Update
from sweep.calibration.validate import compare, median_errors
from sweep.engines.registry import REAL_ENGINES
from sweep.execution.interrupts import interruptible
from sweep.grids.tables import table_columns, with_parameters
from sweep.inputs.errors import InputError, find, listing, place, warn
from sweep.inputs.files import PathLike, as_path
from sweep.inputs.outputs import check_writable, protecting_inputs, replacing

FOLDS = 5
NOTICEABLE = 0.005


@protecting_inputs()
def calibrate(
    table: Measurements, *, out: PathLike | None = None, **parameters: Any
) -> pd.DataFrame:
    """Update the profile of the table's engine with the table, and write it to `out`.

    Args:
        table: Measured runs, as for `validate`.
        out: The profile file to write; by default `results/ENGINE-profile.toml`.
        **parameters: Values for the columns that the table lacks. If the table has several
            engines, `engine` picks one.

    Returns:
        As `validate`, but each row's prediction comes from a fit that held that row out.
        `attrs["profile"]` is the file's path, which `engine=` accepts.
    """
    frame = _rows_of_engine(read_measurements(table, parameters), parameters.get("engine"))
    columns, common = table_columns(frame, parameters)
    frame, engines = with_parameters(frame, common, columns), sorted(columns.names("engine"))
    if len(engines) > 1:
        raise InputError(
            f"engine: the table has runs of {listing(engines)}, and a profile is for one. Pick it, "
            f"as in --engine {engines[0]}."
        )
    start = columns.definitions.engines[engines[0]]
    if not start.constants["kernel_overhead"]:
        raise InputError(
            f"engine: {engines[0]} has no fitted constants to start from. "
            f"Use one of {listing(REAL_ENGINES)}."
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

    with interruptible():
        update, folds = Update(frame, columns), np.cumsum(usable) % min(FOLDS, usable.sum())
        held_out = _held_out(update, usable, folds)
        profile = update.profile(usable)
    _warn_if_worse(median_errors(before), median_errors(held_out))
    profile = profile.model_copy(update={"left_out_error": median_errors(held_out)})
    with replacing(path) as scratch:
        scratch.write_text(profile.to_toml(), encoding="utf-8")
    held_out.attrs = frame.attrs | {"profile": str(path), "error_before": median_errors(before)}
    return held_out


def _held_out(update: Update, usable: np.ndarray, folds: np.ndarray) -> pd.DataFrame:
    """Every run's errors under the fit to the usable runs of all the other folds."""
    labels, fold_of_run = np.unique(folds, return_inverse=True)
    others = (update.columns_after(usable & (folds != label)) for label in labels)
    tables = pd.concat(compare(update.frame, columns) for columns in others)
    return tables.iloc[fold_of_run * len(folds) + np.arange(len(folds))]


def _warn_if_worse(before: dict[str, float], after: dict[str, float]) -> None:
    worse = [
        f"{metric} from {error:.1%} to {after[metric]:.1%}"
        for metric, error in before.items()
        if after[metric] > error + NOTICEABLE
    ]
    if worse:
        warn(
            f"Calibrating made the median error on held-out rows worse: {listing(worse)}. Look for "
            "rows that disagree, or keep the profile that you started from."
        )


def _rows_of_engine(frame: pd.DataFrame, engine: object) -> pd.DataFrame:
    names = frame["engine"].dropna().astype(str) if "engine" in frame else pd.Series()
    if names.nunique() < 2 or not find(engine, names.unique()):
        return frame
    return frame[[bool(find(engine, [str(name)])) for name in frame["engine"]]]
