"""How far off a prediction may be, going by the left-out runs of its kind."""

import math
from collections.abc import Iterator
from itertools import compress

from sweep.inputs.hardware.engines import Profile
from sweep.inputs.hardware.gpus import GpuSpec
from sweep.inputs.models.spec import ModelSpec

METRICS = ("ttft", "tpot", "throughput")
COVERED = 0.8
"""The share of left-out runs that an error bar holds."""


def kind(split: bool, drafts: bool, new_generation: bool, new_blocks: bool) -> str:
    """Such as `split pools, drafts, new generation`."""
    traits = compress(
        ("drafts", "new generation", "new blocks"), (drafts, new_generation, new_blocks)
    )
    return ", ".join(["split pools" if split else "one pool", *traits])


def kinds() -> Iterator[tuple[bool, ...]]:
    """Every set of arguments of `kind`."""
    return (tuple(bool(number >> bit & 1) for bit in range(4)) for number in range(16))


def blocks_of(model: ModelSpec) -> set[str]:
    """The kinds of block that a model has."""
    return set(model.describe()["layer_mix"])


def error_bars(
    profile: Profile, model: ModelSpec, gpus: list[GpuSpec], split: bool, drafts: bool
) -> dict[str, float]:
    """The three variables. They are NaN for a profile without error bars."""
    new_generation = not all(map(profile.is_calibrated, gpus))
    new_blocks = not blocks_of(model) <= set(profile.blocks)
    bars = profile.error_bars.get(kind(split, drafts, new_generation, new_blocks), {})
    return {f"{metric}_error": bars.get(metric, math.nan) for metric in METRICS}
