"""The hierarchical fit: all engines together, since they share their GPUs and many kernels.

A run's constants are their typical values times a factor for each group that it belongs to. A
group has a factor only on the constants that may vary by what its runs have in common.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from fitting.kernels import KernelTiming
from fitting.runs import EARLIER, FIELD, TUNED, Runs, as_fitted
from sweep.calibration.least_squares import SETTLED, Posterior, Problem, Reading, Unknowns
from sweep.calibration.measured.measurements import as_run
from sweep.calibration.residuals import HIGH, LOW, NOISE, Residuals
from sweep.engines.constants import CONSTANTS
from sweep.engines.registry import REAL_ENGINES, engine_spec
from sweep.inputs.gpus import gpu_catalog

Group = tuple[tuple[str, str], ...]
"""What its runs have in common, such as (("engine", "vllm"), ("generation", "hopper"))."""

TYPICAL = np.log([constant.typical for constant in CONSTANTS.values()])
SPREAD = (HIGH - LOW) / 6 * np.array([constant.doubt for constant in CONSTANTS.values()])
"""The unit of a level's spread: a sixth of each constant's range, in logarithms."""
ALONE = np.eye(len(CONSTANTS))
"""For each constant, the weights that pick it out."""


class Level(NamedTuple):
    """A factor for each group of runs that agree in `by`."""

    by: tuple[str, ...]
    varies_by: str  # what a constant must vary by to have it; "" for all
    spread: float

    @property
    def spreads(self) -> np.ndarray:
        """The prior's standard deviation for the logarithm of each constant."""
        has = [not self.varies_by or self.varies_by in c.varies_by for c in CONSTANTS.values()]
        return self.spread * SPREAD * has

    @property
    def loading(self) -> np.ndarray:
        """One unknown for each constant that it applies to."""
        return np.diag(self.spreads)[:, self.spreads > 0]


FAMILY = Level(("family",), "family", 0.28)
MEASURER = Level(("measurer",), "setup", 0.01)
SETUP = Level(("setup",), "setup", 0.007)
LEVELS = (
    Level((), "", 1.0),
    Level(("engine",), "", 0.4),
    Level(("vendor",), "vendor", 0.25),
    Level(("generation",), "generation", 0.2),
    # An engine's kernels are tuned anew for each generation.
    Level(("engine", "generation"), "generation", 0.4),
    FAMILY,
    Level(("engine", "family"), "family", 0.45),
    Level(("engine", "generation", "family"), "pairing", 0.45),
    MEASURER,
)
"""Profiles leave out the measurers'. No GPU has one, which could put it ahead of a faster one."""

OLD_ENGINE_SPREAD = 90.0
"""Times a measurer's spread, so that old engines lend their ratios and not their level."""
ROW_WEIGHT, SETUP_ROWS = 0.55, 400.0
TABLE_WEIGHTS = {EARLIER: 2.6, FIELD: 2.2}
SOURCE_WEIGHTS = {"inferencex-runs": 2.3}
"""These are InferenceX's own records. Its other runs are second-hand medians over releases."""
TTFT_NOISE = 0.07
"""Most runs have no TTFT, so those that have count for more than a user's would."""
TUNED_WEIGHT, TUNED_NOISE = 40.0, 0.15
"""The tuned pools are the only witnesses of their switches. Two teams measured them, and the wide
noise keeps the fit between the two, where it would else take one's figures for outliers."""
KERNELS, KERNEL_NOISE = "kernels", 0.1
"""Kernels timed alone are like one more engine, which has no serving runs."""
ORDER_NOISE = 0.03
IN_ORDER = [n for n, constant in enumerate(CONSTANTS.values()) if "in order" in constant.varies_by]


def generations_in_order(vendor: str) -> list[str]:
    """The catalog's, slowest first, by the memory bandwidth of each one's fastest GPU."""
    gpus = sorted(gpu_catalog().values(), key=lambda gpu: -gpu.memory_bandwidth)
    return list(dict.fromkeys(gpu.generation for gpu in gpus if gpu.vendor == vendor))[::-1]


def groups_of(traits: Mapping[str, Any]) -> list[Group]:
    """Those of every level that the traits have a value for."""
    known = (level.by for level in LEVELS if set(level.by) <= traits.keys())
    return [tuple((name, traits[name]) for name in by) for by in known]


class Hierarchy:
    """The published runs, ready to be fitted in whole or in part."""

    def __init__(self, runs: Runs, kernels: list[KernelTiming]) -> None:
        self.runs, self._kernels, frame = runs, kernels, runs.frame
        setups = frame.drop_duplicates("setup").sort_values("setup").to_dict("records")
        groups = [groups_of(setup) for setup in setups]
        others = [_kernel_groups(timing) for timing in kernels] + [
            groups_of({"engine": engine, "vendor": vendor, "generation": generation})
            for engine, generation, vendor in self._pairings()
        ]
        others += [
            groups_of({"engine": engine, "family": family})
            for engine, family in product(REAL_ENGINES, frame["family"].unique())
        ]
        old = {(("measurer", name),) for name in frame["measurer"][frame["is_old"]]}
        by_traits = {level.by: level.loading for level in LEVELS}
        loadings: dict[Any, np.ndarray] = {
            group: by_traits[tuple(dict(group))] * (OLD_ENGINE_SPREAD if group in old else 1)
            for each in groups + others
            for group in each
        }
        usual = list((NOISE | {"ttft": TTFT_NOISE}).values())
        noise = np.where(frame[["table"]] == TUNED, TUNED_NOISE, usual)
        self.residuals = Residuals(as_fitted(frame), as_run(runs.columns), noise)
        self.start = np.tile(TYPICAL, (len(frame), 1))
        self._problem = Problem(
            self.residuals,
            self.start,
            frame["setup"].to_numpy(),
            factors_of=groups,
            loadings=loadings,
            own_loadings=np.array([SETUP.loading] * len(setups)),
        )

    def has(self, group: Group) -> bool:
        """Whether the group has a factor."""
        return group in self._problem.loadings

    def fit(
        self,
        rows: np.ndarray,
        near: Unknowns | None = None,
        known: Sequence[Reading] = (),
        settled: float = SETTLED,
    ) -> Posterior:
        """To some runs, to the kernel timings of their GPUs, and to what else is `known`."""
        gpus = set(self.runs.frame["gpu"][rows])
        readings = [_reading(timing) for timing in self._kernels if timing.gpu in gpus]
        readings += [*self._orders(), *known]
        return self._problem.fit(rows * self._weights(), readings, near, settled)

    def _weights(self) -> np.ndarray:
        frame = self.runs.frame
        # Runs of one set-up share their surprises, so a hundred are not a hundred witnesses.
        each = ROW_WEIGHT / (1 + frame.groupby("setup")["setup"].transform("size") / SETUP_ROWS)
        # TPOT and throughput say much the same, so a run with one of them counts as one with both.
        each *= 2 / frame[["measured_tpot", "measured_throughput"]].count(axis=1).clip(1)
        each *= frame["table"].map(TABLE_WEIGHTS).fillna(1)
        each *= frame["source"].map(SOURCE_WEIGHTS).fillna(1)
        return each.where(frame["table"] != TUNED, TUNED_WEIGHT).to_numpy()

    def _pairings(self) -> Iterator[tuple[str, str, str]]:
        """Each engine with each measured generation that it runs on, slowest first, and vendor."""
        measured = set(self.runs.frame["generation"])
        for engine, vendor in product(REAL_ENGINES, self.runs.frame["vendor"].unique()):
            if engine_spec(engine).runs_on(vendor):
                order = generations_in_order(vendor)
                yield from ((engine, name, vendor) for name in order if name in measured)

    def _orders(self) -> Iterator[Reading]:
        """A latency is no longer on a vendor's faster generation."""
        for (engine, slow, vendor), (other, fast, its_vendor) in pairwise(self._pairings()):
            if (engine, vendor) == (other, its_vendor):
                slower, faster = (
                    groups_of({"engine": engine, "generation": g}) for g in (slow, fast)
                )
                for alone in ALONE[IN_ORDER]:
                    yield Reading([(faster, alone), (slower, -alone)], 0, ORDER_NOISE, at_most=True)


def _kernel_groups(timing: KernelTiming) -> list[Group]:
    gpu = gpu_catalog()[timing.gpu]
    return groups_of({"engine": KERNELS, "vendor": gpu.vendor, "generation": gpu.generation})


def _reading(timing: KernelTiming) -> Reading:
    alone = ALONE[list(CONSTANTS).index(timing.constant)]
    off_typical = np.log(timing.value / CONSTANTS[timing.constant].typical)
    return Reading([(_kernel_groups(timing), alone)], off_typical, KERNEL_NOISE)
