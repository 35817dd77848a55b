"""Which configuration is the best: the goal that ranks them, and the order among equals."""

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from sweep.grids.columns import Columns
from sweep.inputs.gpus import GPUS_IN_A_HOST
from sweep.inputs.variables import PARAMETER_COUNTS, VARIABLES

GOAL_WORDS = {
    "cost_per_million_tokens": ("the lowest cost", "USD per million output tokens"),
    "fleet_cost_per_hour": ("the cheapest fleet", "USD per hour"),
    "fleet_gpus": ("the smallest fleet", "GPUs"),
    "fleet_request_throughput": ("the most traffic within the GPU budget", "requests per second"),
    "throughput_per_gpu": ("the most output per GPU", "tokens per second per GPU"),
    "throughput": ("the most output", "tokens per second"),
    "tpot": ("the fastest tokens", "seconds per token"),
    "ttft": ("the earliest first token", "seconds"),
}
"""What each goal aims at, and its unit."""

WITHOUT_PRICE = {
    "cost_per_million_tokens": "throughput_per_gpu",
    "fleet_cost_per_hour": "fleet_gpus",
}
"""Each goal that a price scales, and the goal that ranks one GPU's points alike without it."""

UNPRICED = 1e15
"""The factor that puts the scores of points without a price behind all others."""

TWO_POOLS, MORE_PARTS = 4, 2
"""Disaggregation is as hard to run as so many features, and a pipeline or more hosts as that."""
FEATURES = (
    *("expert_parallel", "attention_dp", "context_parallel", "expert_balancing"),
    *("batch_overlap", "draft_tokens", "prefill_expert_parallel", "prefill_attention_dp"),
    "host_cache",
)


def goals(has_load: bool, has_gpu_budget: bool) -> list[str]:
    """The variables to rank by. The first is the goal, and the rest serve a result without it."""
    per_token = ["cost_per_million_tokens", "throughput_per_gpu", "throughput", "tpot", "ttft"]
    if has_load:
        return ["fleet_cost_per_hour", "fleet_gpus", *per_token]
    if has_gpu_budget:
        return ["fleet_request_throughput", *per_token]
    return per_token


def goal(result: xr.Dataset) -> str | None:
    """The variable of a result that says best which configuration to buy."""

    def all_have(name: str) -> bool:
        return name in result.coords and bool(np.isfinite(result[name]).all())

    priced = "price" in result.coords and bool(result["price"].notnull().any())
    for name in goals(all_have("request_rate") or all_have("users"), all_have("gpu_budget")):
        if name in result and (priced or name not in WITHOUT_PRICE):
            return name
    return None


def goal_of_each(columns: Columns) -> np.ndarray:
    """The goal of each point, since one workload may have a rate where another has none."""
    first_goal = np.vectorize(lambda *given: goals(*given)[0], otypes=[object])
    found = first_goal(
        (columns["request_rate"] > 0) | (columns["users"] > 0), columns["gpu_budget"] > 0
    )
    return np.broadcast_to(found, columns.shape)


def sign(name: str) -> int:
    """1 for a variable to minimise, -1 for one to maximise."""
    more_is_better = (
        VARIABLES[name].more_is_better if name in VARIABLES else name in PARAMETER_COUNTS
    )
    return -1 if more_is_better else 1


def score(rows: pd.DataFrame, goal: str) -> pd.Series:
    """The goal as a cost: the lower, the better. Rows without a price come last, by their GPUs."""
    values = rows[goal].astype(float)
    costs = values if sign(goal) > 0 else 1 / values
    if goal in WITHOUT_PRICE and WITHOUT_PRICE[goal] in rows:
        costs = costs.fillna(UNPRICED * score(rows, WITHOUT_PRICE[goal]))
    return pd.Series(rounded(costs), rows.index)


def rounded(costs: ArrayLike) -> np.ndarray:
    """To about five digits, so that equal costs which were summed in other ways are equal."""
    with np.errstate(divide="ignore"):
        return np.exp(np.round(np.log(np.asarray(costs, float)), 5))


def complexity(rows: pd.DataFrame) -> pd.Series:
    """How much there is to set up and to go wrong, in units of one feature turned on."""
    disaggregated = rows["serving"] == "disaggregated"

    def exceeds(name: str, off: int) -> np.ndarray:
        is_on = (
            rows[name].to_numpy(float, na_value=0) > off
            if name in rows
            else np.zeros(len(rows), bool)
        )
        return is_on & disaggregated.to_numpy() if name.startswith("prefill_") else is_on

    features = sum(exceeds(name, 0) for name in FEATURES)
    pipelined = exceeds("pp", 1) | exceeds("prefill_pp", 1)
    multi_host = rows["tp"] * rows["pp"] > rows.get("per_host", GPUS_IN_A_HOST)
    return features + TWO_POOLS * disaggregated + MORE_PARTS * pipelined + MORE_PARTS * multi_host


def ranked(rows: pd.DataFrame, goal: str) -> pd.DataFrame:
    """Best first. Of equals the simpler leads, then that with more headroom, then the faster."""
    keys = {"score": score(rows, goal), "complexity": complexity(rows)}
    for name in ("throughput_per_gpu", "tpot", "ttft"):
        if name in rows:
            keys[name] = score(rows, name)
    order = np.lexsort([key.to_numpy() for key in reversed(keys.values())])
    return rows.iloc[order]
