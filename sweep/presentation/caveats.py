"""How far to trust a result, and what to try when none of its points is feasible."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from sweep.evidence.coverage import THINLY_MEASURED, engine_caveats, feature_caveats
from sweep.formulas.codes import Status
from sweep.inputs.errors import listing
from sweep.inputs.gpus import DEFAULT_LINK, GpuSpec
from sweep.inputs.units import show
from sweep.inputs.variables import STATUS
from sweep.results.labels import label
from sweep.results.prices import COSTS, price_warnings
from sweep.results.ranking import goal
from sweep.results.recorded import definitions_of
from sweep.results.sources import DatasetSource

_NEAREST = {
    "ttft_limit_missed": ("ttft", "Of those that miss the TTFT SLO, the quickest takes {}."),
    "tpot_limit_missed": ("tpot", "Of those that miss the TPOT SLO, the quickest takes {}."),
    "over_budget": ("fleet_gpus", "The smallest fleet that meets the SLOs has {} GPUs."),
}


def caveats(result: xr.Dataset) -> list[str]:
    """What may make the error larger than a point's error bars say."""
    defined = definitions_of(result)
    used = sorted({*_values(result, "gpu"), *_values(result, "prefill_gpu")} - {""})
    gpus = {str(name): defined.gpus[name] for name in used}
    engines = dict.fromkeys(map(str, _values(result, "engine")))
    notes = [note for name in engines for note in engine_caveats(name, defined.engines[name], gpus)]
    notes += _of_features(result, gpus)
    return notes + (price_warnings(result) if goal(result) in COSTS else [])


def _values(result: xr.Dataset, name: str) -> np.ndarray:
    return result[name].values.reshape(-1) if name in result.coords else np.zeros(0)


def _of_features(result: xr.Dataset, gpus: dict[str, GpuSpec]) -> Iterator[str]:
    yield from feature_caveats({name: _values(result, name) for name in THINLY_MEASURED})
    if "prefill_gpu" in result.coords and len(gpus) > 1:
        yield "Unlike GPUs are assumed able to exchange their KV cache, whatever the vendor."
    default = DEFAULT_LINK
    unlinked = [g for g in gpus if gpus[g].link_bandwidth == default and not gpus[g].source]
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
    hints = [cure for status in counts if (cure := Status[status.upper()].cure)]
    if "context_too_long" in counts:
        models = definitions_of(result).models
        for name in dict.fromkeys(_values(result, "model")):
            hints.append(f"{name} holds {models[name].architecture.context:,} tokens of context.")
    for status, (name, hint) in _NEAREST.items():
        if status in counts and name in result:
            hints.append(hint.format(label(name, _least(result, name, STATUS.index(status)))))
    return [
        *hints,
        "`sweep plan` with the same model and load searches the GPUs and layouts for you.",
    ]


def _least(result: xr.Dataset, name: str, status: int) -> float:
    source = DatasetSource(result[[name, "status"]])
    blocks = source.read([name, "status"], range(len(source.boxes)))
    return min(float(b[name].min(initial=np.inf, where=b["status"] == status)) for _, b in blocks)
