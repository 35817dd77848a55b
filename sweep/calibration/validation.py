"""Predictions against measurements."""

from typing import Any

import numpy as np
import pandas as pd

from sweep.execution.run import predict_rows
from sweep.inputs.columns import Columns
from sweep.inputs.measurements import METRICS, Measurements, is_scored, read_measurements
from sweep.inputs.tables import table_columns, with_parameters


def validate(table: Measurements, **parameters: Any) -> pd.DataFrame:
    """Predict each measured run, and return the table with `predicted_*` and `error_*` columns.

    `table` is a DataFrame, or one or several files: CSV, or results of `vllm bench serve`, SGLang
    or AIPerf. `parameters` apply to every row. An error is predicted / measured - 1. It is 1 for a
    run that is predicted not to work, and NaN for a row with a reason in `exclude`.
    """
    frame = read_measurements(table, parameters)
    columns, common = table_columns(frame, parameters)
    return compare(with_parameters(frame, common), columns)


def compare(frame: pd.DataFrame, columns: Columns) -> pd.DataFrame:
    """`frame` with the predictions for its points, and their errors."""
    predicted = predict_rows(columns, (*METRICS, "status"))
    scored, added = is_scored(frame), {"status": predicted["status"]}
    for metric in METRICS:
        measured, value = frame[f"measured_{metric}"].to_numpy(), predicted[metric].astype(float)
        error = np.where(np.isnan(value), 1.0, value / measured - 1)
        added[f"predicted_{metric}"] = value
        added[f"error_{metric}"] = np.where(scored & ~np.isnan(measured), error, np.nan)
    names = {
        name: np.broadcast_to(columns[name], len(frame)) for name in ("model", "gpu", "engine")
    }
    return frame.assign(**names, **added)


def error_statistics(validated: pd.DataFrame, by: str | None = None) -> pd.DataFrame:
    """The median, mean and 90th percentile of the absolute errors, by metric and group."""
    rows = []
    for group, part in validated.groupby(by) if by else [("all", validated)]:
        for metric in METRICS:
            errors = part[f"error_{metric}"].dropna().abs()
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
        m: round(float(e), 4) for m, e in zip(overall["metric"], overall["median"], strict=True)
    }
