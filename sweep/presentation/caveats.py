"""How far to trust a result, and what to try when none of its points is feasible."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr

from sweep.analysis.pareto import COSTS, price_warnings
from sweep.analysis.selection import label
from sweep.analysis.sources import DatasetSource
from sweep.analysis.summary import goal
from sweep.execution.recorded import grid_of, record_of
from sweep.inputs.errors import listing
from sweep.inputs.gpus import GpuSpec
from sweep.inputs.units import show
from sweep.inputs.variables import STATUS

_METRICS = {"tpot": "TPOT", "throughput": "throughput", "ttft": "TTFT"}
_CURES = {
    "invalid_parallelism": "tp must divide the heads, and with expert_parallel the experts.",
    "weights_do_not_fit": "To fit the weights, raise tp or pp, or narrow weight_dtype.",
    "kv_cache_does_not_fit": "To fit the cache, lower batch_size, raise tp, or narrow kv_dtype.",
    "batch_too_large": "Raise max_batched_tokens to at least the batch.",
}
_NEAREST = {
    "ttft_limit_missed": ("ttft", "Of those that miss the TTFT limit, the quickest takes {}."),
    "tpot_limit_missed": ("tpot", "Of those that miss the TPOT limit, the quickest takes {}."),
    "over_budget": ("fleet_gpus", "The smallest fleet that keeps the limits has {} GPUs."),
}


def caveats(result: xr.Dataset) -> list[str]:
    """The expected error, and what may make it larger."""
    record = record_of(result)
    used = {*_values(result, "gpu"), *_values(result, "prefill_gpu")}
    gpus = {name: gpu for name, gpu in record.get("gpus", {}).items() if name in used}
    notes = [
        note
        for name, profile in record.get("engines", {}).items()
        for note in _of_engine(name, profile, gpus)
    ]
    notes += _of_features(result, gpus)
    return notes + (price_warnings(result) if goal(result) in COSTS else [])


def _values(result: xr.Dataset, name: str) -> np.ndarray:
    return result[name].values.reshape(-1) if name in result.coords else np.zeros(0)


def _of_engine(name: str, profile: dict[str, Any], gpus: dict[str, Any]) -> Iterator[str]:
    if profile["engine"] == "ideal":
        yield "The ideal engine is a datasheet roofline: a bound that no real engine reaches."
        return
    errors = profile["left_out_error"]
    if figures := [f"{text} {errors[key]:.0%}" for key, text in _METRICS.items() if key in errors]:
        yield f"Expected error of {name} (median, on runs left out of its fit): {listing(figures)}."
    if strangers := [g for g in gpus if gpus[g].get("generation") not in profile["generations"]]:
        yield (
            f"Not calibrated for {name}: {listing(strangers, 40)}. No GPU of their generations "
            "was measured, so they have neutral constants and may be further off."
        )


def _of_features(result: xr.Dataset, gpus: dict[str, Any]) -> Iterator[str]:
    features = {
        "split pools": "disaggregated" in _values(result, "serving").tolist(),
        "pipeline parallelism": (_values(result, "pp") > 1).any(),
        "speculation": _values(result, "draft_tokens").any(),
        "prefix caching": _values(result, "prefix_hit_rate").any(),
    }
    if unchecked := [name for name, used in features.items() if used]:
        yield f"Not checked against any measurement, and so less certain: {listing(unchecked)}."
    if "prefill_gpu" in result.coords and len(gpus) > 1:
        yield "Unlike GPUs are assumed able to exchange their KV cache, whatever the vendor."
    default = GpuSpec.link_bandwidth
    unlinked = [g for g in gpus if gpus[g]["link_bandwidth"] == default and "source" not in gpus[g]]
    if (
        unlinked
        and (_values(result, "tp") > 1).any()
        and default in _values(result, "link_bandwidth")
    ):
        yield (
            f"The links of {listing(unlinked)} have the default {show(default, 'bytes/s')}, which "
            "slows tensor parallelism. Give link_bandwidth if they are faster."
        )


def ways_out(result: xr.Dataset, counts: dict[str, int]) -> list[str]:
    """For a result without an `ok` point, a hint for each status in `counts`."""
    if "ok" in counts:
        return []
    hints = [_CURES[status] for status in counts if status in _CURES]
    if "context_too_long" in counts:
        models = grid_of(result).definitions.models
        for name in dict.fromkeys(_values(result, "model")):
            hints.append(f"{name} holds {models[name].architecture.context:,} tokens of context.")
    for status, (name, hint) in _NEAREST.items():
        if status in counts and name in result:
            hints.append(hint.format(label(name, _least(result, name, STATUS.index(status)))))
    return hints


def _least(result: xr.Dataset, name: str, status: int) -> float:
    source = DatasetSource(result[[name, "status"]])
    blocks = source.read([name, "status"], range(len(source.boxes)))
    return min(float(b[name].min(initial=np.inf, where=b["status"] == status)) for _, b in blocks)
