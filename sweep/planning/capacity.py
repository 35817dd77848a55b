"""What a deployment's memory holds."""

import math
from statistics import NormalDist
from typing import Any

import numpy as np

from sweep.execution.run import predict_rows
from sweep.formulas.quantiles import LONGEST
from sweep.inputs.columns import Columns
from sweep.inputs.definitions import Definitions

TIGHT = 3 * 2**30
"""Older releases of the engines held back this many bytes more than today's."""

AT_REST: dict[str, Any] = {
    "batch_size": 1,
    "arrivals": "closed",
    "ttft_limit": np.inf,
    "tpot_limit": np.inf,
}
AT_REST |= dict.fromkeys(
    ("percentile", "request_rate", "gpu_budget", "prefill_workers", "decode_workers"), np.nan
)
AT_REST |= {"kv_transfer_bandwidth": 1e18}
"""One request, and nothing asked of it."""


def longest_request(point: dict[str, Any], definitions: Definitions) -> float:
    """Its tokens, in and out."""
    if point["trace"]:
        lengths = point["input_tokens"] + point["output_tokens"]
        return round(definitions.traces[point["trace"]].shape.longest * lengths)
    sigmas = {s: math.sqrt(math.log1p(point[f"{s}_cv"] ** 2)) for s in ("input", "output")}
    deviate = NormalDist().inv_cdf(LONGEST)
    return sum(point[f"{s}_tokens"] * math.exp(v * (deviate - v / 2)) for s, v in sigmas.items())


def longest_context(columns: Columns) -> np.ndarray:
    """For each point of a list, the longest request that the model and the cache allow."""
    models = columns.definitions.models
    names = np.broadcast_to(columns["model"], columns.shape)
    high = np.array([min(models[name].architecture.context, 2**24) for name in names], float)
    one = columns.replace(
        **AT_REST, output_tokens=1, input_cv=0, output_cv=0, trace="", shared_prefix_tokens=0
    )
    # The cache of a long request is a straight line in its length, but for windows at the start.
    lengths = np.floor(high / 2), high
    found = [
        predict_rows(one.replace(input_tokens=n - 1), ("kv_memory", "kv_capacity")) for n in lengths
    ]
    half, whole = (each["kv_memory"].astype(float) for each in found)
    excess = np.maximum(whole - found[1]["kv_capacity"], 0)
    fitting = high - excess * (high - lengths[0]) / np.maximum(whole - half, 1)
    return np.where(excess > 0, np.floor(np.maximum(fitting, 0) * 0.99), high)


def spare_bytes(columns: Columns, variables: dict[str, float]) -> float:
    """The cache that one point could lose and still run: a batch that is "max" can shrink."""
    point, needed = columns.row(), variables["kv_memory"]
    if np.isnan(point["batch_size"]):
        ranks = point["tp"] if point["attention_dp"] else 1
        held = variables["concurrency"]
        needed /= np.ceil(held / ranks) if ranks > 1 else held
    return variables["kv_capacity"] - needed
