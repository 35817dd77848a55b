"""Fit engine profiles to measured runs. `calibrate` and the shipped profiles both come from here.

A run's constants are those of the profile that the fit starts from, times a factor for each group
that the run belongs to: its engine, its GPU generation, that engine on that generation, and so on.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from sweep.calibration.least_squares import HIGH, LOW, Factor, Problem, Reading
from sweep.calibration.measured.measurements import as_run
from sweep.calibration.validate import compare
from sweep.engines.constants import CONSTANTS
from sweep.engines.profile import Profile
from sweep.grids.columns import Columns
from sweep.inputs.gpus import GpuSpec

KERNELS = "kernels"
"""Kernels timed alone are like one more engine, which has no serving runs."""
KERNEL_NOISE = 0.1

Group = frozenset[tuple[str, str]]
"""What its runs have in common, such as {("engine", "vllm"), ("vendor", "amd")}."""


@dataclass(frozen=True)
class Level:
    """A factor on every constant, for each group of runs that agree in `by`."""

    by: tuple[str, ...]  # of "engine", "vendor" and "generation"
    spread: float  # how far a factor may stray from one; see `least_squares.Factor`
    fewest_runs: int = 1  # a smaller group gets no factor


@dataclass(frozen=True)
class KernelTiming:
    """A constant on one GPU, as kernels timed alone show it."""

    gpu: str
    constant: str
    value: float


class Fit:
    """Measured runs, ready to be fitted in whole or in part.

    `starts` has the profile to start from for each engine of the runs. A run of weight 0 is
    predicted, but never fitted.
    """

    def __init__(
        self,
        frame: pd.DataFrame,
        columns: Columns,
        starts: Mapping[str, Profile],
        levels: Sequence[Level],
        weights: np.ndarray,
        kernels: Sequence[KernelTiming] = (),
    ) -> None:
        self.frame, self.columns, self.starts = frame, columns, starts
        self.levels, self.weights, self.kernels = levels, weights, kernels
        self.gpu_names = np.broadcast_to(columns["gpu"], len(frame))
        self.gpus = [columns.definitions.gpus[name] for name in self.gpu_names]
        engines = np.broadcast_to(columns["engine"], len(frame))
        runs = list(zip(engines, self.gpus, strict=True))
        self.traits = pd.DataFrame([_traits(engine, gpu) for engine, gpu in runs])
        start = [_log_constants(starts[e]) + _logs(starts[e].factors_on(gpu)) for e, gpu in runs]
        self._problem = Problem(frame, as_run(columns), np.array(start), self._factors())

    def _factors(self) -> dict[Group, Factor]:
        factors = {}
        for level in self.levels:
            traits = self.traits[list(level.by)].to_numpy()
            for values in sorted(set(map(tuple, traits))):
                rows = (traits == values).all(axis=1)
                if all(values) and rows.sum() >= level.fewest_runs:
                    group = frozenset(zip(level.by, values, strict=True))
                    factors[group] = Factor(rows, level.spread)
            if self.kernels and level.by == ("engine",):
                nobody = np.zeros(len(self.frame), bool)
                factors[frozenset([("engine", KERNELS)])] = Factor(nobody, level.spread)
        return factors

    def profiles(self, rows: np.ndarray) -> dict[str, Profile]:
        """By engine, the profiles that fit `rows` and the kernel timings of those rows' GPUs."""
        rows = rows & (self.weights > 0)
        if not rows.any():
            return dict(self.starts)
        readings = [self._reading(k) for k in self.kernels if k.gpu in self.gpu_names[rows]]
        fitted = self._problem.fit(rows * self.weights, readings)
        return {engine: self._profile(engine, fitted, rows) for engine in self.starts}

    def _reading(self, timing: KernelTiming) -> Reading:
        traits = _traits(KERNELS, self.columns.definitions.gpus[timing.gpu])
        groups = [group for group in self._problem.names if group <= set(traits.items())]
        off_typical = np.log(timing.value / CONSTANTS[timing.constant].typical)
        return Reading(groups, list(CONSTANTS).index(timing.constant), off_typical, KERNEL_NOISE)

    def _profile(self, engine: str, fitted: dict[Group, np.ndarray], rows: np.ndarray) -> Profile:
        """A profile has the engine's constants, and a factor for each vendor and generation."""
        start = self.starts[engine]

        def log_constants(**traits: str) -> np.ndarray:
            own = [logs for group, logs in fitted.items() if group <= set(traits.items())]
            return _log_constants(start) + np.sum(own, axis=0)

        constants = np.clip(log_constants(engine=engine), LOW, HIGH)
        vendors, generations = dict(start.vendors), dict(start.generations)
        measured = {gpu.generation: gpu for gpu, seen in zip(self.gpus, rows, strict=True) if seen}
        for generation, gpu in sorted(measured.items()):
            if not generation or not start.runs_on(gpu):
                continue
            factors = log_constants(**_traits(engine, gpu)) - constants
            generations[generation] = _stored(_logs(start.factors_on(gpu)) + factors)
            if any("vendor" in level.by for level in self.levels):
                factors = log_constants(engine=engine, vendor=gpu.vendor) - constants
                vendors[gpu.vendor] = _stored(_logs(start.vendors.get(gpu.vendor, {})) + factors)
        changed = {"constants": _stored(constants), "vendors": vendors, "generations": generations}
        return start.model_copy(update=changed | {"fitted_rows": int(rows.sum())})

    def errors(self, profiles: dict[str, Profile]) -> pd.DataFrame:
        """Every run beside its prediction under `profiles`, as `validate` gives it."""
        definitions = self.columns.definitions.with_engines(profiles)
        return compare(self.frame, replace(self.columns, definitions=definitions))

    def held_out_errors(self, folds: np.ndarray) -> pd.DataFrame:
        """Every run's errors under the fit to the runs of all the other folds."""
        labels, fold_of_run = np.unique(folds, return_inverse=True)
        tables = pd.concat(self.errors(self.profiles(folds != label)) for label in labels)
        return tables.iloc[fold_of_run * len(folds) + np.arange(len(folds))]


def _traits(engine: str, gpu: GpuSpec) -> dict[str, str]:
    return {"engine": engine, "vendor": gpu.vendor, "generation": gpu.generation}


def _log_constants(profile: Profile) -> np.ndarray:
    """A constant that came after the profile was made is at its ideal value, which may be 0."""
    values = [profile.constants[name] or constant.low for name, constant in CONSTANTS.items()]
    return np.clip(np.log(values), LOW, HIGH)


def _logs(factors: Mapping[str, float]) -> np.ndarray:
    return np.log([factors.get(name) or 1 for name in CONSTANTS])


def _stored(logs: np.ndarray) -> dict[str, float]:
    """Constants or factors by name, to the four digits that a profile keeps."""
    values = np.exp(logs)
    return {name: float(f"{value:.4g}") for name, value in zip(CONSTANTS, values, strict=True)}
