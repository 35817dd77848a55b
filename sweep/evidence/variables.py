"""The error bars and `evidence`, as variables beside the formulas' own."""

import pandas as pd

from sweep.evidence.coverage import evidence
from sweep.evidence.error_bars import ERRORS, KIND, error_bars
from sweep.execution.blocks import Blocks
from sweep.execution.gather import gather
from sweep.execution.stream import stream
from sweep.execution.tiling import Tiling, flat_tiling
from sweep.grids.columns import Columns


def blocks_with_evidence(
    columns: Columns,
    tiling: Tiling,
    variables: tuple[str, ...],
    sensitivities: tuple[str, ...] = (),
) -> Blocks:
    """The blocks of any variables. Those that are not asked for cost nothing."""
    wanted = [name for name in variables if name in ERRORS]
    if not wanted and "evidence" not in variables:
        return Blocks(columns, tiling, variables, sensitivities)
    labels, bars = {"evidence": evidence(columns)}, None
    if wanted:
        labels[KIND], bars = error_bars(columns, labels["evidence"], wanted)
    return Blocks(columns, tiling, variables, sensitivities, labels, bars)


def evidence_of(columns: Columns) -> pd.DataFrame:
    """The error bars and the evidence of some points, a row for each."""
    blocks = blocks_with_evidence(columns, flat_tiling(columns.shape), (*ERRORS, "evidence"))
    arrays = gather(blocks, stream(blocks, range(len(blocks.boxes))))
    return pd.DataFrame({name: values.ravel() for name, values in arrays.items()})
