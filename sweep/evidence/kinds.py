"""The classes of model and the kinds of layout by which measured runs are counted.

Stored profiles have these words, so they cannot change without a migration.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import NamedTuple

import numpy as np

from sweep.engines.fitted import RunCounts
from sweep.grids.columns import Columns, compact
from sweep.grids.support import as_started, by_name, distinct, prefill_columns
from sweep.inputs.gpus import GPUS_IN_A_HOST
from sweep.inputs.models.spec import ModelSpec

WIDE = 56
"""Measured disaggregated pools have up to this many GPUs. One of a whole rack is another matter."""

_ATTENTION = {
    "compressed_attention": "compressed attention",
    "sparse_attention": "sparse attention",
    "linear_attention": "linear attention",
    "latent_attention": "MLA",
}
_STYLES = ("TP", "EP", "DP attention", "DP attention and EP")
_WIDTHS = ("", f" over {GPUS_IN_A_HOST} GPUs", f" over {WIDE} GPUs")
_FEATURES = {
    "context_parallel": "context parallelism",
    "expert_balancing": "EPLB",
    "batch_overlap": "two-batch overlap",
    "draft_tokens": "speculative decoding",
}


class Trait(NamedTuple):
    """What a run bears on. It has one for each pool, and one for each feature that it turns on."""

    engine: str
    generation: str
    model_class: str
    layout: str


class Traits(NamedTuple):
    """One trait of every point, or None for a point without it."""

    different: list[Trait | None]
    numbers: np.ndarray  # of each point's, in `different`


def model_class(model: ModelSpec) -> str:
    """Such as `dense` or `MoE with MLA`, by the least common of its kinds of attention."""
    blocks = model.architecture.layer_mix
    attention = [words for kind, words in _ATTENTION.items() if kind in blocks]
    return " with ".join(["MoE" if "experts" in blocks else "dense", *attention[:1]])


def traits_of(columns: Columns) -> Iterator[Traits]:
    """Those of the points' pools, and then those of their features."""
    columns, defined = as_started(columns).columns, columns.definitions
    classes = by_name(lambda name: {"class": model_class(defined.models[name])}, columns["model"])

    def traits(gpus: np.ndarray, layouts: np.ndarray) -> Traits:
        combinations, numbers = distinct(columns["engine"], gpus, classes["class"], layouts)
        different = [
            Trait(engine, defined.gpus[gpu].generation, str(of_model), layout) if layout else None
            for engine, gpu, of_model, layout in combinations
        ]
        return Traits(different, numbers)

    disaggregated = compact(columns["serving"] == "disaggregated")
    roles = np.where(disaggregated, "a decode pool", "aggregated serving")
    yield traits(columns["gpu"], _layouts(roles, columns.values))
    if disaggregated.any():
        prefill = prefill_columns(columns)
        yield traits(
            prefill["gpu"],
            np.where(disaggregated, _layouts(np.array("a prefill pool"), prefill), ""),
        )
    for name, words in _FEATURES.items():
        if (used := compact(columns[name] > 0)).any():
            yield traits(columns["gpu"], np.where(used, words, ""))


def _layouts(roles: np.ndarray, pool: dict[str, np.ndarray]) -> np.ndarray:
    """Such as `DP attention and EP over 8 GPUs in a decode pool`."""
    styles = (pool["tp"] > 1) * (pool["expert_parallel"] + 2 * pool["attention_dp"])
    widths = np.digitize(pool["tp"], (GPUS_IN_A_HOST, WIDE), right=True)
    combinations, numbers = distinct(
        roles, compact(styles), compact(widths), compact(pool["pp"] > 1)
    )
    words = [
        f"{_STYLES[int(style)]}{_WIDTHS[width]}{' and PP' if pipelined else ''} in {role}"
        for role, style, width, pipelined in combinations
    ]
    return np.array(words, object)[numbers.ravel()].reshape(numbers.shape)


def with_runs(runs: RunCounts, columns: Columns) -> RunCounts:
    """A profile's counts of runs, with those of a list of points added."""
    counts = deepcopy(runs)
    for different, numbers in traits_of(columns):
        for trait in filter(None, (different[n] for n in np.broadcast_to(numbers, columns.shape))):
            by_layout = counts.setdefault(trait.generation, {}).setdefault(trait.model_class, {})
            by_layout[trait.layout] = by_layout.get(trait.layout, 0) + 1
    return counts
