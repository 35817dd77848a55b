"""What a fit leaves in a profile besides the constants: the runs it saw, and how sure it is."""

import re
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import AfterValidator, BeforeValidator

from sweep.engines.constants import CONSTANTS
from sweep.engines.retired import RETIRED
from sweep.inputs.errors import InputError, as_table, known_keys
from sweep.inputs.gpus import GpuSpec
from sweep.inputs.parameters import Parameter
from sweep.inputs.schema import Record, like

METRICS = ("ttft", "tpot", "throughput")
MODES = ("aggregated", "disaggregated")
UNCERTAIN = tuple(name for name, constant in CONSTANTS.items() if "setup" in constant.varies_by)
"""The constants that covariances are over, in the order of their rows."""
_UNIT, _ENTRY = 1e-3, re.compile(r"-?[0-9]{1,5}")


def _keyed(keys: Any) -> BeforeValidator:
    return BeforeValidator(lambda table: known_keys(as_table(table, "NAME = 1.0"), keys))


def _complete(keys: tuple[str, ...]) -> AfterValidator:
    def check(table: dict[str, Any]) -> dict[str, Any]:
        if missing := [key for key in keys if key not in table]:
            raise InputError(f"{missing[0]} is missing. Copy it from a shipped profile.")
        return table

    return AfterValidator(check)


def _whole_numbers(rows: dict[str, str]) -> dict[str, str]:
    if not rows:
        raise InputError("it is empty. Run `sweep calibrate` again.")
    for name, row in rows.items():
        numbers = row.split()
        if len(numbers) > len(UNCERTAIN) or not all(map(_ENTRY.fullmatch, numbers)):
            raise InputError(f"{name}: this row is damaged. Run `sweep calibrate` again.")
    return rows


Number = Annotated[float, like(Parameter("factor", "", "number", high=1e6))]
Count = Annotated[int, like(Parameter("runs", "", "count", "count"))]
ByConstant = Annotated[dict[str, Number], _keyed((*CONSTANTS, *RETIRED))]
ByMetric = Annotated[dict[str, Number], _keyed(METRICS)]
ByMode = Annotated[dict[str, Annotated[ByMetric, _complete(METRICS)]], _complete(MODES)]
RunCounts = dict[str, dict[str, dict[str, Count]]]
"""By GPU generation, class of model and kind of layout."""
Root = Annotated[dict[str, str], _keyed(CONSTANTS), AfterValidator(_whole_numbers)]
"""A matrix R with R R' = the covariance of the constants' logarithms. Each constant has its row, in
thousandths, without the zeros at its end."""


def as_root(covariance: np.ndarray) -> dict[str, str]:
    """A covariance over UNCERTAIN, as it is stored."""
    lower = np.linalg.cholesky(covariance + (_UNIT / 10) ** 2 * np.eye(len(UNCERTAIN)))
    rows = (np.trim_zeros(row, "b") for row in np.rint(lower / _UNIT).astype(int))
    return {name: " ".join(map(str, row)) for name, row in zip(UNCERTAIN, rows, strict=True)}


def covariance_of(root: dict[str, str]) -> np.ndarray:
    """The covariance over UNCERTAIN that was stored."""
    lower = np.zeros((len(UNCERTAIN), len(UNCERTAIN)))
    for row, name in zip(lower, UNCERTAIN, strict=True):
        numbers = root.get(name, "").split()
        row[: len(numbers)] = np.array(numbers, float) * _UNIT
    return lower @ lower.T


def independent(spreads: dict[str, float]) -> np.ndarray:
    """The covariance over UNCERTAIN of logarithms with these standard deviations."""
    return np.diag([spreads.get(name, 0.0) ** 2 for name in UNCERTAIN])


class Setup(NamedTuple):
    """A model on a GPU."""

    gpu: GpuSpec
    gpu_name: str
    family: str
    model: str  # its label


class OwnSetup(Record):
    """What a user's runs showed of one model on one GPU."""

    gpu: str
    model: str
    runs: Count
    factors: ByConstant
    covariance: Root  # of all factors together


class Spreads(Record):
    """The standard deviations of the logarithms of factors that a profile does not have."""

    measurer: ByConstant  # one user's machines, releases and habits
    setup: ByConstant  # one model on one GPU of theirs
    family: ByConstant  # one of models that was never measured


class Evidence(Record):
    """What error bars and `evidence` are made from. It has counts of runs, and no run."""

    scale: ByMode  # the 80% interval of held-out runs, in standard deviations
    own_scale: ByMode  # the same on a set-up that `calibrate` was given
    unmeasured: Number = 1.0  # widens the constants' spread where `evidence` is not `measured`
    noise: ByMode  # the standard deviation of ln(metric) that no constant explains
    spreads: Spreads
    family_setups: dict[str, Count] = {}  # that were measured, with any engine
    runs: RunCounts = {}
    # The fit's covariance, for the same GPUs as the profile's factors, and for all others.
    generations: dict[str, Root] = {}
    vendors: dict[str, Root] = {}
    other: Root

    def of_gpu(self, gpu: GpuSpec) -> np.ndarray:
        """The covariance of the engine's constants on a GPU."""
        root = self.generations.get(gpu.generation) or self.vendors.get(gpu.maker) or self.other
        return covariance_of(root)

    def of_family(self, family: str) -> np.ndarray:
        """That of a family's factor. Each set-up that was measured narrows it."""
        return independent(self.spreads.family) / (1 + self.family_setups.get(family, 0))

    def covariance(self, setup: Setup) -> np.ndarray:
        """That of all factors together, on a machine that nobody has measured."""
        unmeasured = independent(self.spreads.measurer) + independent(self.spreads.setup)
        return self.of_gpu(setup.gpu) + self.of_family(setup.family) + unmeasured
