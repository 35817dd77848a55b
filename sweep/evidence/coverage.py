"""Which GPUs and features the measurements behind a profile cover."""

from collections.abc import Iterator

import numpy as np

from sweep.engines.profile import Profile
from sweep.execution.points import look_up, prefill_gpus
from sweep.grids.columns import Columns
from sweep.inputs.errors import listing
from sweep.inputs.gpus import GpuSpec

THINLY_MEASURED = {
    "pp": "pipeline parallelism",
    "context_parallel": "context parallelism",
    "expert_balancing": "EPLB",
    "batch_overlap": "two-batch overlap",
    "prefix_hit_rate": "prefix caching",
}
"""The parameters that turn on a feature which few published runs have."""


def calibrated(columns: Columns) -> np.ndarray:
    """Whether each point's profile was fitted to the generations of its GPUs."""
    defined = columns.definitions

    def covers(engine: str, *gpus: str) -> bool:
        return all(defined.engines[engine].is_calibrated(defined.gpus[gpu]) for gpu in gpus)

    return look_up(covers, columns["engine"], columns["gpu"], prefill_gpus(columns), dtype=bool)


def engine_caveats(name: str, profile: Profile, gpus: dict[str, GpuSpec]) -> Iterator[str]:
    """What to know of an engine on these GPUs."""
    if not profile.spec.is_real:
        yield "The ideal engine is a datasheet roofline: a bound that no real engine reaches."
    elif strangers := [
        n for n, g in gpus.items() if profile.runs_on(g) and not profile.is_calibrated(g)
    ]:
        yield (
            f"Not calibrated for {name}: {listing(strangers, 40)}. No GPU of their generations "
            "was measured, so they may be further off."
        )


def feature_caveats(values: dict[str, np.ndarray]) -> Iterator[str]:
    """What to know of the features in use, from the values of THINLY_MEASURED's parameters."""
    off = {name: 1 if name == "pp" else 0 for name in THINLY_MEASURED}
    if used := [
        words for name, words in THINLY_MEASURED.items() if (values[name] > off[name]).any()
    ]:
        yield f"Checked against few measurements or none, so less certain: {listing(used)}."
