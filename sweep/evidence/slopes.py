"""A short list of points with every variable, the error bars, the evidence and SLOPES.

The slopes are those of `formulas.constant_slopes`, but taken as differences. That reuses the traced
program of the predictions, where tracing their gradients would take longer than a whole plan.
"""

import jax
import numpy as np
import pandas as pd

from sweep.engines.fitted import METRICS, UNCERTAIN
from sweep.evidence.coverage import evidence
from sweep.evidence.error_bars import ERRORS, KIND, error_bars
from sweep.execution import interpreter, points
from sweep.formulas.codes import Bound
from sweep.formulas.constant_slopes import slope_name
from sweep.formulas.point import predict
from sweep.formulas.records import Engine
from sweep.grids.columns import Columns
from sweep.inputs.variables import computed

SLOPES = [slope_name("throughput", constant) for constant in UNCERTAIN]
"""Those of the throughput at full load, which sizes a fleet. So is `throughput_error` here."""
STEP = 0.04
"""In the logarithm of a constant."""

Arrays = dict[str, np.ndarray]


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


def predicted(columns: Columns, factors: Arrays | None = None) -> Arrays:
    """The variables. With `factors` on some constants, the points repeat to the length of those."""
    size = len(next(iter(factors.values()))) if factors else columns.shape[0]

    def changed(engine: Engine) -> Engine:
        return engine._replace(**{n: getattr(engine, n) * by for n, by in (factors or {}).items()})

    point = points.point(columns, few=True)
    point = jax.tree.map(lambda leaf: np.resize(leaf, size) if leaf.size > 1 else leaf, point)
    features = points.features(columns, few=True)._replace(search=True)
    names = tuple(sorted(computed(columns.traits | {"search"})))
    halvings = points.halvings(point, features)
    found = interpreter.call(
        predict, point.with_engines(changed), halvings, only=names, features=features
    )
    return {name: np.broadcast_to(values, size) for name, values in found.items()}
