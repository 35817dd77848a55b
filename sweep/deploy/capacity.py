"""What a deployment's memory holds."""

from typing import Any

import numpy as np

from sweep.execution import interpreter, points
from sweep.execution.gather import predict_rows
from sweep.formulas.traffic import lengths
from sweep.grids.columns import Columns, or_else
from sweep.grids.support import as_started, prefill_columns
from sweep.inputs.models.spec import ModelSpec
from sweep.inputs.parameters import MAX_COUNT

AT_REST: dict[str, Any] = {
    "batch_size": 1,
    "arrivals": "closed",
    "ttft_limit": np.inf,
    "tpot_limit": np.inf,
    "percentile": np.nan,
    "request_rate": np.nan,
    "users": np.nan,
    "replicas": np.nan,
    "gpu_budget": np.nan,
    "prefill_workers": np.nan,
    "decode_workers": np.nan,
    "kv_transfer_bandwidth": 1e18,
    "disk_cache": np.nan,
}
"""One request, and nothing asked of it."""
SAFE_SHARE = 0.9
"""Of the predicted cache. An engine whose real one cannot hold a whole context does not start."""


def longest_request(columns: Columns) -> np.ndarray:
    """For each point of a list, the tokens in and out of its longest request."""
    longest = interpreter.call(lengths.longest_request, points.point(columns, few=True))
    return np.broadcast_to(longest, columns.shape).astype(float)


def served_context(columns: Columns) -> np.ndarray:
    """For each point of a list, its `max_context`, or else the longest that its pools allow."""
    columns = as_started(columns).columns
    fitting = _fitting_context(columns)
    if "disaggregated" in columns.traits:
        prefill = _fitting_context(
            columns.replace(**prefill_columns(columns), serving="continuous")
        )
        fitting = np.where(
            columns["serving"] == "disaggregated", np.fmin(fitting, prefill), fitting
        )
    return or_else(columns["max_context"], np.fmax(fitting, np.ceil(longest_request(columns))))


def context_of(model: ModelSpec, max_context: float = np.nan) -> float:
    """The longest request that a server accepts."""
    return float(np.fmin(max_context, min(model.architecture.context, MAX_COUNT)))


def _fitting_context(columns: Columns) -> np.ndarray:
    """The model's context, or safely less than what the cache holds."""
    models = columns.definitions.models
    names = np.broadcast_to(columns["model"], columns.shape)
    high = np.array([context_of(models[name]) for name in names])
    one = columns.replace(**AT_REST, output_tokens=1, max_context=np.nan, shared_prefix_tokens=0)
    one = one.replace(input_cv=0, output_cv=0, trace="")
    # The cache of a long request is a straight line in its length, but for windows at the start.
    probes = np.floor(high / 2), high
    found = [
        predict_rows(one.replace(input_tokens=n - 1), ("kv_memory", "kv_capacity")) for n in probes
    ]
    half, whole = (each["kv_memory"].astype(float) for each in found)
    excess = np.maximum(whole - SAFE_SHARE * found[1]["kv_capacity"], 0)
    return np.floor(high - excess * (high - probes[0]) / np.maximum(whole - half, 1))
