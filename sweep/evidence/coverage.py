"""Which GPUs and features the measurements behind a profile cover."""

from collections.abc import Iterator
from functools import reduce

import numpy as np

from sweep.engines.profile import Profile
from sweep.evidence.kinds import Trait, traits_of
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
    "prefix_reuse": "the prefix cache's hit rate",
}
"""The parameters that turn on a feature which few published runs have."""
MEASURED, SIMILAR, EXTRAPOLATED = range(3)


def _never_measured(profile: Profile, trait: Trait) -> list[str]:
    """In words, the parts of a trait that no run of the engine had."""
    runs = profile.basis.runs if profile.basis else {}
    classes = [table for by_class in runs.values() for table in by_class.items()]
    seen = {
        "this GPU's generation": bool(trait.generation) and trait.generation in runs,
        f"a model that is {trait.model_class}": any(
            name == trait.model_class for name, _ in classes
        ),
        trait.layout: any(trait.layout in by_layout for _, by_layout in classes),
    }
    return [words for words, is_seen in seen.items() if not is_seen]


def _level(profile: Profile, trait: Trait) -> int:
    if _never_measured(profile, trait):
        return EXTRAPOLATED
    assert profile.basis
    together = profile.basis.runs[trait.generation].get(trait.model_class, {})
    return MEASURED if trait.layout in together else SIMILAR


def evidence(columns: Columns) -> np.ndarray:
    """The variable: the level of each point's least measured trait."""
    engines = columns.definitions.engines
    levels = (
        np.array([_level(engines[t.engine], t) if t else MEASURED for t in different])[numbers]
        for different, numbers in traits_of(columns)
    )
    return np.asarray(reduce(np.maximum, levels), np.float32)


def never_measured(columns: Columns) -> dict[str, np.ndarray]:
    """In words, what no run of their engine had, and for each the points that have it. A profile
    without counts of runs says nothing."""
    engines, found = columns.definitions.engines, dict[str, np.ndarray]()
    for different, numbers in traits_of(columns):
        lacking = [
            _never_measured(engines[t.engine], t) if t and engines[t.engine].basis else []
            for t in different
        ]
        for words in dict.fromkeys(words for own in lacking for words in own):
            found[words] = (
                found.get(words, False) | np.array([words in own for own in lacking])[numbers]
            )
    return found


def evidence_note(columns: Columns) -> str:
    """What one point's prediction rests on."""
    point, defined = columns.row(), columns.definitions
    profile = defined.engines[point["engine"]]
    if not profile.basis:
        return "Its engine profile records no measured runs, so it has no error bars."
    if own := profile.own(defined.setup(point["gpu"], point["model"])):
        return f"It is calibrated on {own.runs} of your own runs of this model and GPU."
    if lacking := never_measured(columns):
        return f"Extrapolated: no run of this engine was measured with {listing(lacking)}."
    if evidence(columns).item() == SIMILAR:
        return "Its GPU generation, class of model and layout were each measured, but not together."
    return "Runs with this engine, GPU generation, class of model and layout were measured."


def calibrated(columns: Columns) -> np.ndarray:
    """Whether each point's profile was fitted to the generations of its GPUs."""
    defined = columns.definitions

    def covers(engine: str, *gpus: str) -> bool:
        return all(defined.engines[engine].is_calibrated(defined.gpus[gpu]) for gpu in gpus)

    return look_up(covers, columns["engine"], columns["gpu"], prefill_gpus(columns), dtype=bool)


def engine_caveats(name: str, profile: Profile, gpus: dict[str, GpuSpec]) -> Iterator[str]:
    """What to know of an engine on these GPUs."""
    if not profile.spec.is_real:
        yield "The ideal engine is a datasheet roofline, without the overheads of any real one."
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
