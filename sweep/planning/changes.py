"""Try changes to what a plan was asked, so that no advice is given untried."""

from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sweep.grids.columns import Columns, as_column
from sweep.inputs.models.quantization import CACHE_WIDTHS, FORMATS
from sweep.planning import wording
from sweep.planning.confirmation import Confirmation
from sweep.planning.decision import admitted
from sweep.planning.search import search
from sweep.planning.space import Case, Space

Change = dict[str, Any]
"""Values of parameters."""

QUALITY = "Check the model's quality first."
MUCH_SMALLER = 0.75
"""A type is worth naming if its weights take less than this share of the present bytes."""
_OWN_4_BIT = {"nvidia": "nvfp4", "amd": "mxfp4"}


class Outcome(NamedTuple):
    """The deployments that a plan would admit after a change, cheapest first."""

    space: Space
    rows: pd.DataFrame

    def confirmed(self) -> pd.DataFrame:
        """The cheapest that the simulation passes, or no row."""
        return Confirmation(self.space, self.rows).cheapest()[:1] if len(self.rows) else self.rows


def outcomes(space: Space, case: Case, changes: list[Change], **kept: Any) -> Iterator[Outcome]:
    """Those of some changes to a case. One search serves them all, as workloads. `kept` narrows it
    to some values of the searched parameters."""
    if not changes:
        return
    changed = {name for change in changes for name in change}
    values = space.values_of(case) | {name: as_column(name, v) for name, v in kept.items()}
    if changed & {"ttft_limit", "tpot_limit"}:
        values.pop("slo", None)
    workloads = {str(number): change for number, change in enumerate(changes)}
    values["workload"] = np.array(list(workloads), object)
    grid = replace(space.asked, values=values, workloads=workloads)
    other = Space(grid, set(workloads) if case.is_traced else set(), space.explore)
    searched = search(other)
    for each in other.cases:
        yield Outcome(other, admitted(other, searched.of_case(each).tried))


def smaller_weights(point: Columns, listed: Container[str] = ()) -> list[Change]:
    """FP8, and then 4 bits of the GPU's own type, as far as they are less. `listed` has
    the parameters of which the user has asked for several values."""
    if "weight_dtype" in listed or point.uses("peak_flops"):  # That is of one precision.
        return []
    gpu = point.definitions.gpus[point.row()["gpu"]]
    four_bit = _OWN_4_BIT.get(gpu.maker, "int4") if "fp4" in gpu.flops else "int4"
    weight_dtype, _ = wording.precision(point)
    width = MUCH_SMALLER * FORMATS[weight_dtype].width
    return [{"weight_dtype": t} for t in ("fp8", four_bit) if FORMATS[t].width < width]


def smaller_cache(point: Columns, listed: Container[str] = ()) -> list[Change]:
    """FP8, if that is less."""
    _, kv_dtype = wording.precision(point)
    is_wide = CACHE_WIDTHS[kv_dtype] > 1
    return [{"kv_dtype": "fp8"}] if is_wide and "kv_dtype" not in listed else []
