"""What the metrics say of a server's traffic, and its prediction calibrated on them."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sweep.calibration.measured.measurements import as_run
from sweep.calibration.residuals import NOISE
from sweep.calibration.update import Update
from sweep.deploy.capacity import context_of
from sweep.deploy.reading.deployment import Deployment
from sweep.deploy.reading.metrics import Observation
from sweep.deploy.servers import sizes_of
from sweep.engines.fitted import METRICS
from sweep.execution.acceptance import acceptance_rate
from sweep.execution.lists import predicted
from sweep.grids.columns import Columns
from sweep.grids.grid import Grid
from sweep.inputs.parameters import LENGTHS
from sweep.inputs.traffic.histograms import requests_like
from sweep.inputs.traffic.traces import summarise

TRACE = "the metrics"
SATURATED = 0.9
"""With this share of its places taken on average, a server is taken to have had a queue."""
_SCALES = np.geomspace(0.05, 4, 400)
_ONE_REPLICA: dict[str, Any] = {
    **dict.fromkeys(("request_rate", "users", "replicas", "think_time", "percentile"), np.nan),
    **dict.fromkeys(("ttft_limit", "tpot_limit"), np.inf),
}


class Comparison(NamedTuple):
    """One replica, with as many requests in flight as were observed."""

    table: pd.DataFrame  # METRICS and cache_tokens: observed, predicted and calibrated
    in_flight: float
    is_saturated: bool


def traffic(observation: Observation, grid: Grid, copies: int) -> dict[str, Any]:
    """The parameters that `grid` lacks. The metrics are of one command, and stand for all."""
    values = {name: value.item() for name, value in grid.values.items()}
    model = grid.definitions.models[values["model"]]
    context = context_of(model, values.get("max_context", math.nan))
    trace = summarise(requests_like(observation.prompts, observation.outputs, context))
    grid.definitions.traces[TRACE] = trace

    found: dict[str, Any] = {"trace": TRACE}
    if values.keys() & LENGTHS:
        found = {name: round(getattr(trace, name)) for name in LENGTHS[:2]}
    if not values.keys() & {"request_rate", "users"}:
        replicas = values["replicas"] * values.get("decode_workers", 1)
        found["request_rate"] = observation.request_rate / copies * replicas
    if not values.keys() & {"prefix_reuse", "trace", "decode_workers"} and observation.hit_rate > 0:
        found["prefix_hit_rate"] = observation.hit_rate
    if values.get("draft_tokens") and observation.tokens_per_step >= 1:
        emitted = observation.tokens_per_step
        found["acceptance_rate"] = acceptance_rate(values["draft_tokens"], emitted)
    if observation.has_fp8_cache:
        found["kv_dtype"] = "fp8"
    if 0 < observation.memory_utilization <= 1:
        found["memory_utilization"] = observation.memory_utilization
    return {name: value for name, value in found.items() if name not in values}


def calibrated(
    point: Columns, observation: Observation, deployment: Deployment
) -> tuple[Columns, Comparison]:
    """The point with the cache's real size, and its profile updated as by one run."""
    is_decode_pool = "disaggregated" in point.traits  # Its TTFT leaves out the prefill.
    rate, outputs = observation.request_rate / deployment.copies, observation.outputs.mean
    seen = {
        "ttft": math.nan if is_decode_pool else observation.ttft,
        "tpot": observation.tpot,
        "throughput": rate * outputs,
        "cache_tokens": observation.cache_tokens,
    }
    latency = np.nansum([observation.ttft, observation.tpot * (outputs - 1)])
    in_flight = rate * latency  # Little's law
    shipped, point = point, _with_cache_size(point, observation.cache_tokens)
    sizes = sizes_of(run := _with_observed_traffic(point, observation))
    is_saturated = bool(in_flight >= SATURATED * min(sizes.batch_cap[0], sizes.cache_cap[0]))

    # Near saturation the latencies leap with the rate, but follow the requests in flight smoothly.
    if is_saturated or (point.uses("users") and not point["think_time"].item() > 0):
        run = as_run(run.replace(arrivals="closed", batch_size=max(round(in_flight), 1)))
    else:
        run = as_run(run.replace(arrivals="poisson", batch_size=max(in_flight, 1e-3)))
    before = _figures(run, shipped)
    engine = point.row()["engine"]
    if in_flight > 0 and before["tpot"] > 0 and point.definitions.engines[engine].spec.is_real:
        frame = pd.DataFrame({f"measured_{name}": [seen.get(name, math.nan)] for name in NOISE})
        profile = {engine: Update(frame, run).profile(np.ones(1, bool))}
        point, run = point.with_engines(profile), run.with_engines(profile)
    figures = {"observed": seen, "predicted": before, "calibrated": _figures(run, point)}
    return point, Comparison(pd.DataFrame(figures), float(in_flight), is_saturated)


def _with_observed_traffic(point: Columns, observation: Observation) -> Columns:
    """The user may have asked about another."""
    trace = point.definitions.traces[TRACE]
    settings = _ONE_REPLICA | {"trace": TRACE} | {name: getattr(trace, name) for name in LENGTHS}
    if observation.hit_rate >= 0 and "disaggregated" not in point.traits:
        settings["prefix_hit_rate"] = observation.hit_rate
    return point.replace(**settings)


def _figures(run: Columns, point: Columns) -> dict[str, float]:
    found = predicted(run)
    tokens = sizes_of(point).cache_tokens[0] if _counts_tokens(point) else math.nan
    return {name: float(found[name][0]) for name in METRICS} | {"cache_tokens": float(tokens)}


def _counts_tokens(point: Columns) -> bool:
    """Whether each token takes the same room. Otherwise the engines count in ways of their own."""
    row = point.row()
    shape = point.definitions.models[row["model"]].architecture
    is_uneven = any(kind[0].is_windowed for kind in shape.attention)
    is_uneven |= any(layer.beside for layer in shape.layers)
    return not (is_uneven or shape.states or row["context_parallel"])


def _with_cache_size(point: Columns, tokens: float) -> Columns:
    """As if the GPU had so much more or less memory, which then holds for any change too."""
    if not (tokens > 0 and _counts_tokens(point)):
        return point
    scaled = point.repeated(len(_SCALES)).replace(capacity_scale=_SCALES)
    return point.replace(capacity_scale=np.interp(tokens, sizes_of(scaled).cache_tokens, _SCALES))
