"""Predictions against measurements."""

from typing import Any

import numpy as np
import pandas as pd

from sweep.calibration.measured.measurements import (
    METRICS,
    SCORED,
    Measurements,
    as_run,
    is_scored,
    read_measurements,
)
from sweep.execution.gather import predict_rows
from sweep.grids.columns import Columns
from sweep.grids.tables import table_columns, with_parameters


def validate(table: Measurements, **parameters: Any) -> pd.DataFrame:
    """Compare measured runs with their predictions.

    In a closed loop with more users than the cache holds, the others wait.

    Args:
        table: A DataFrame, or one or several files: CSV, Excel, or the results of a benchmark tool.
        **parameters: Values for every row.

    Returns:
        The table with `predicted_*` and `error_*` columns. An error is predicted / measured - 1. It
        is 1 for a run that is predicted not to work, and NaN for a row with a reason in `exclude`.
    """
    frame = read_measurements(table, parameters)
    columns, common = table_columns(frame, parameters)
    return compare(with_parameters(frame, common, columns), columns)


def _predict(columns: Columns, tails: bool) -> dict[str, np.ndarray]:
    ran = as_run(columns)
    predicted = predict_rows(ran, (*METRICS, "energy_per_token", "status"))
    if not tails:
        return predicted
    # A closed loop opens with all its users asking at once, and those are its slowest first tokens.
    burst = predict_rows(ran.replace(output_tokens=1), ("ttft",))["ttft"]
    slowest = {"ttft": np.maximum(predicted["ttft"], burst), "tpot": predicted["tpot"]}
    if (random := columns["arrivals"] == "poisson").any():
        tail = predict_rows(ran.replace(percentile=np.where(random, 99, np.nan)), tuple(slowest))
        slowest = {name: np.where(random, tail[name], value) for name, value in slowest.items()}
    return predicted | {f"{name}_p99": value for name, value in slowest.items()}


def compare(frame: pd.DataFrame, columns: Columns) -> pd.DataFrame:
    """`frame` with the predictions for its points, and their errors."""
    others = [m for m in SCORED if m not in METRICS and frame[f"measured_{m}"].notna().any()]
    predicted = _predict(columns, any(metric.endswith("_p99") for metric in others))
    scored, added = is_scored(frame), {"status": predicted["status"]}
    for metric in (*METRICS, *others):
        measured, value = frame[f"measured_{metric}"].to_numpy(), predicted[metric].astype(float)
        error = np.where(np.isnan(value), 1.0, value / measured - 1)
        added[f"predicted_{metric}"] = value
        added[f"error_{metric}"] = np.where(scored & ~np.isnan(measured), error, np.nan)
    frame = frame.drop(columns=[f"measured_{m}" for m in SCORED if m not in (*METRICS, *others)])
    names = {
        name: np.broadcast_to(columns[name], len(frame)) for name in ("model", "gpu", "engine")
    }
    return frame.assign(**names, **added)


def error_statistics(validated: pd.DataFrame, by: str | None = None) -> pd.DataFrame:
    """The median, mean and 90th percentile of the absolute errors, by metric and group."""
    rows = []
    for group, part in validated.groupby(by) if by else [("all", validated)]:
        for metric in SCORED:
            errors = part.get(f"error_{metric}", pd.Series()).dropna().abs()
            if len(errors):
                figures = {
                    "median": errors.median(),
                    "mean": errors.mean(),
                    "p90": errors.quantile(0.9),
                }
                rows.append({"group": group, "metric": metric, "rows": len(errors), **figures})
    return pd.DataFrame(rows, columns=["group", "metric", "rows", "median", "mean", "p90"])


def median_errors(validated: pd.DataFrame) -> dict[str, float]:
    """The median absolute error of each metric that was measured."""
    overall = error_statistics(validated)
    return {
        m: round(float(e), 4)
        for m, e in zip(overall["metric"], overall["median"], strict=True)
        if m in METRICS
    }
