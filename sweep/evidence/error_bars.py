"""Each point's own 80% interval.

With J the slopes of ln(metric) by the logarithms of the constants, and C their covariance:

    error = scale x sqrt(J C J' + noise^2)

So a bar is wide where the prediction leans on constants that few runs bear on.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from sweep.engines.fitted import METRICS, MODES, UNCERTAIN, Setup, covariance_of
from sweep.engines.profile import Profile
from sweep.evidence.coverage import MEASURED
from sweep.execution.points import prefill_gpus
from sweep.formulas.constant_slopes import slope_name
from sweep.grids.columns import Columns, compact
from sweep.grids.support import distinct

ERRORS = tuple(f"{metric}_error" for metric in METRICS)
COVERED = 0.8
"""The share of held-out runs that an error bar holds."""
SLOPES_EFFORT = 16
"""A point keeps about a hundred slopes, so its blocks are this many times smaller."""
KIND = "uncertainty"
"""The label that numbers each point's entry of `ErrorBars`."""


def interval(values: Any, errors: Any) -> list[Any]:
    """Its two ends. They are the same factor from the prediction, so neither is negative."""
    return [values / (1 + errors), values * (1 + errors)]


@dataclass(frozen=True)
class ErrorBars:
    """The `blocks.Derivation` of some error bars. Arrays are by kind of point, and NaN for a
    profile without evidence."""

    inputs: Mapping[str, tuple[str, ...]]
    covariances: np.ndarray
    noises: np.ndarray  # by kind and metric
    scales: np.ndarray
    constants: tuple[str, ...] = UNCERTAIN

    def derive(self, variable: str, outputs: Mapping[str, np.ndarray]) -> np.ndarray:
        """One of ERRORS."""
        kinds, *slopes = (outputs[name].ravel() for name in self.inputs[variable])
        stacked, metric = np.stack(slopes), ERRORS.index(variable)
        bars = np.empty(len(kinds), np.float32)
        is_uniform = kinds.min() == kinds.max()
        for kind in map(int, kinds[:1] if is_uniform else np.unique(kinds)):
            own = slice(None) if is_uniform else kinds == kind
            variance = np.einsum(
                "cp,cp->p", self.covariances[kind] @ stacked[:, own], stacked[:, own]
            )
            bars[own] = self.scales[kind, metric] * np.sqrt(
                variance + self.noises[kind, metric] ** 2
            )
        return bars.reshape(outputs[KIND].shape)


def error_bars(
    columns: Columns, evidence: np.ndarray, wanted: list[str]
) -> tuple[np.ndarray, ErrorBars]:
    """Each point's kind, and how some of ERRORS follow from that and its slopes."""
    defined, disaggregated = columns.definitions, compact(columns["serving"] == "disaggregated")
    prefills = np.where(disaggregated, prefill_gpus(columns), columns["gpu"])
    names = columns["engine"], columns.setup_models, columns["gpu"], prefills
    combinations, kinds = distinct(*names, disaggregated, evidence == MEASURED)

    @cache
    def of_pool(engine: str, model: str, gpu: str) -> tuple[np.ndarray, bool]:
        return _covariance(defined.engines[engine], defined.setup(gpu, model))

    covariances = np.full((len(combinations), len(UNCERTAIN), len(UNCERTAIN)), np.nan, np.float32)
    noises, scales = np.full((2, len(combinations), len(METRICS)), np.nan, np.float32)
    for kind, (engine, model, *gpus, in_two_pools, is_measured) in enumerate(combinations):
        if basis := defined.engines[engine].basis:
            # Of two pools on unlike GPUs, the less certain one counts.
            pools = (of_pool(engine, model, gpu) for gpu in gpus)
            covariance, is_own = max(pools, key=lambda pool: np.trace(pool[0]))
            covariances[kind] = covariance * (1 if is_measured else basis.unmeasured**2)
            mode, scale = MODES[int(in_two_pools)], basis.own_scale if is_own else basis.scale
            noises[kind] = [basis.noise[mode][metric] for metric in METRICS]
            scales[kind] = [scale[mode][metric] for metric in METRICS]
    inputs = {
        name: (KIND, *(slope_name(name.removesuffix("_error"), constant) for constant in UNCERTAIN))
        for name in wanted
    }
    return kinds.astype(np.float32), ErrorBars(inputs, covariances, noises, scales)


def _covariance(profile: Profile, setup: Setup) -> tuple[np.ndarray, bool]:
    """That of a set-up's constants, and whether it comes from the user's own runs."""
    assert profile.basis
    own = profile.own(setup)
    return (
        (covariance_of(own.covariance), True) if own else (profile.basis.covariance(setup), False)
    )
