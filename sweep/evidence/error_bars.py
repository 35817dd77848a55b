"""How far off a prediction may be, going by the held-out runs of its kind."""

import math
from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from sweep.engines.profile import Profile
from sweep.execution.points import look_up, prefill_gpus
from sweep.grids.columns import Columns
from sweep.inputs.gpus import GpuSpec
from sweep.inputs.models.spec import ModelSpec

METRICS = ("ttft", "tpot", "throughput")
ERRORS = tuple(f"{metric}_error" for metric in METRICS)
COVERED = 0.8
"""The share of held-out runs that an error bar holds."""


def kind(disaggregated: bool, drafts: bool, new_generation: bool, new_blocks: bool) -> str:
    """A key of a profile's `error_bars`, such as `split pools, drafts, new generation`."""
    traits = compress(
        ("drafts", "new generation", "new blocks"), (drafts, new_generation, new_blocks)
    )
    return ", ".join(["split pools" if disaggregated else "one pool", *traits])


def kinds() -> Iterator[tuple[bool, ...]]:
    """Every set of arguments of `kind`."""
    return (tuple(bool(number >> bit & 1) for bit in range(4)) for number in range(16))


def blocks_of(model: ModelSpec) -> set[str]:
    """The kinds of block that a model has."""
    return set(model.describe()["layer_mix"])


def _error_bars(
    profile: Profile, model: ModelSpec, gpus: list[GpuSpec], disaggregated: bool, drafts: bool
) -> dict[str, float]:
    """The three variables. They are NaN for a profile without error bars."""
    new_generation = not all(map(profile.is_calibrated, gpus))
    new_blocks = not blocks_of(model) <= set(profile.blocks)
    bars = profile.error_bars.get(kind(disaggregated, drafts, new_generation, new_blocks), {})
    return {f"{metric}_error": bars.get(metric, math.nan) for metric in METRICS}


def error_columns(columns: Columns, dtype: type = np.float32) -> dict[str, Any]:
    """The points' error bars, by variable."""
    defined = columns.definitions

    def bars(
        engine: str, model: str, gpu: str, other: str, disaggregated: bool, drafts: bool
    ) -> Any:
        gpus = [defined.gpus[name] for name in (gpu, other if disaggregated else gpu)]
        return _error_bars(
            defined.engines[engine], defined.models[model], gpus, disaggregated, drafts
        )

    names = (columns[name] for name in ("engine", "model", "gpu"))
    kinds = columns["serving"] == "disaggregated", columns["draft_tokens"] > 0
    return look_up(bars, *names, prefill_gpus(columns), *kinds, dtype=dtype)


def bars_of(columns: Columns) -> pd.DataFrame:
    """The error bars of a list of points, a row for each."""
    bars = error_columns(columns, float)
    return pd.DataFrame({n: np.broadcast_to(v, columns.shape).ravel() for n, v in bars.items()})
