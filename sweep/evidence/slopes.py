"""A short list of points with every variable, the error bars, the evidence and SLOPES.

The slopes are those of `formulas.constant_slopes`, but taken as differences. That reuses the traced
program of the predictions, where tracing their gradients would take longer than a whole plan.
"""

import numpy as np
import pandas as pd

from sweep.engines.fitted import METRICS, UNCERTAIN
from sweep.evidence.coverage import evidence
from sweep.evidence.error_bars import ERRORS, KIND, error_bars
from sweep.execution.lists import Arrays, predicted
from sweep.formulas.codes import Bound
from sweep.formulas.constant_slopes import slope_name
from sweep.grids.columns import Columns

SLOPES = [slope_name("throughput", constant) for constant in UNCERTAIN]
"""Those of the throughput at full load, which sizes a fleet. So is `throughput_error` here."""
STEP = 0.04
"""In the logarithm of a constant."""


def with_slopes(columns: Columns) -> pd.DataFrame:
    """The points are all at full load, or all on given replicas with users or with a rate."""
    servings = pd.Series(np.broadcast_to(columns["serving"], columns.shape))
    groups = servings.groupby(servings).indices.values()  # Each has a program of its own.
    return pd.concat(
        _of_one_mode(columns.listing(rows)).set_axis(rows) for rows in groups
    ).sort_index()


def _of_one_mode(columns: Columns) -> pd.DataFrame:
    found = predicted(columns)
    if not columns.at_given_load.any():
        slopes = _at_full_load(columns, found)
    elif columns.uses("users"):
        full = columns.replace(users=np.nan)
        slopes = _differences(columns)
        slopes["throughput"] = _at_full_load(full, predicted(full))["throughput"]
    else:
        slopes = _differences(columns)
        slopes["throughput"] = slopes["fleet_request_throughput"]
    named = {
        slope_name(metric, constant): np.nan_to_num(slope)
        for metric in METRICS
        for constant, slope in zip(UNCERTAIN, slopes[metric], strict=True)
    }
    levels = np.broadcast_to(evidence(columns), columns.shape)
    kinds, bars = error_bars(columns, levels, list(ERRORS))
    inputs = named | {KIND: np.broadcast_to(kinds, columns.shape)}
    found |= {name: bars.derive(name, inputs) for name in ERRORS}
    return pd.DataFrame(found | {"evidence": levels} | {name: named[name] for name in SLOPES})


def _at_full_load(columns: Columns, found: Arrays) -> Arrays:
    """Where an SLO binds, the latencies are taken at the load found, and the throughput follows the
    load that keeps that latency at its SLO."""
    bound, batch = found["limited_by"], found["concurrency"]
    at_slo = (bound == Bound.TTFT_LIMIT) | (bound == Bound.TPOT_LIMIT)
    at_slo &= ~(columns["think_time"] > 0)  # Their search is fine enough to take differences of.
    slopes = _differences(
        columns.replace(batch_size=np.where(at_slo, batch, columns["batch_size"]))
    )

    whole = np.where(batch > 1, np.floor(batch * (1 - STEP)), 2)
    other_batch = np.where(columns["arrivals"] == "closed", whole, batch * (1 - STEP))
    other = predicted(columns.replace(batch_size=other_batch))
    by_load = {metric: np.log(other[metric] / found[metric]) for metric in METRICS}

    def binding(of: Arrays) -> np.ndarray:
        return np.where(bound == Bound.TTFT_LIMIT, of["ttft"], of["tpot"])

    with np.errstate(all="ignore"):
        response = by_load["throughput"] / binding(by_load) * binding(slopes)
    follows = at_slo & np.isfinite(response)
    return slopes | {"throughput": slopes["throughput"] - np.where(follows, response, 0)}


def _differences(columns: Columns) -> Arrays:
    """For the metrics and the fleet's rate: d ln(it) / d ln(constant), by constant and point."""
    count, steps = columns.shape[0], np.eye(1 + len(UNCERTAIN))[1:]
    factors = dict(zip(UNCERTAIN, np.exp(STEP * steps.repeat(count, axis=1)), strict=True))
    every = predicted(columns, factors)
    names = [name for name in (*METRICS, "fleet_request_throughput") if name in every]
    logs = {name: np.log(every[name]).reshape(-1, count) for name in names}
    return {name: (values[1:] - values[0]) / STEP for name, values in logs.items()}
