"""How far to trust one point, in words."""

import math

import numpy as np
import pandas as pd

from sweep.execution.points import error_columns
from sweep.execution.run import predict_rows
from sweep.inputs.columns import Columns
from sweep.inputs.errors import listing
from sweep.planning.capacity import TIGHT, spare_bytes

METRICS = {"tpot": "TPOT", "throughput": "throughput", "ttft": "TTFT"}
EQUAL_LENGTHS = (
    "The percentile is for requests of equal lengths. Real traffic has longer tails: give a trace, "
    "or input_cv and output_cv."
)


def bars_of(columns: Columns) -> pd.DataFrame:
    """The error bars of a list of points, a row for each."""
    bars = error_columns(columns, float)
    return pd.DataFrame({n: np.broadcast_to(v, columns.shape).ravel() for n, v in bars.items()})


def point_notes(columns: Columns, variables: dict[str, float] | None = None) -> list[str]:
    """The error bars of one point, and what else its reader should know."""
    point = columns.row()
    notes: list[str] = []
    profile = columns.definitions.engines[point["engine"]]
    if variables is None:
        wanted = ("tpot", "concurrency", "kv_memory", "kv_capacity")
        variables = {name: values.item() for name, values in predict_rows(columns, wanted).items()}
    if math.isnan(variables["tpot"]):
        return notes
    bars = bars_of(columns).iloc[0]
    if not math.isnan(bars["tpot_error"]):
        figures = listing(f"{text} {bars[f'{m}_error']:.0%}" for m, text in METRICS.items())
        notes.append(
            f"Expected error: four in five left-out runs of this kind were within {figures}."
        )
    elif errors := profile.left_out_error:
        figures = listing(f"{text} {errors[m]:.0%}" for m, text in METRICS.items() if m in errors)
        notes.append(f"Expected error of its profile, at the median of left-out runs: {figures}.")
    if profile.engine != "ideal" and (spare := spare_bytes(columns, variables)) < TIGHT:
        notes.append(
            f"Warning: memory is tight, with {max(spare, 0) / 2**30:.1f} GiB to spare on each "
            "GPU. Older engine releases hold back up to 3 GiB more, and may not start."
        )
    if point["draft_tokens"]:
        notes.append(
            f"Drafts are assumed to be accepted at a rate of {point['acceptance_rate']:.0%} "
            "(acceptance_rate)."
        )
    if point["percentile"] > 0 and not (point["input_cv"] or point["output_cv"]):
        notes.append(EQUAL_LENGTHS)
    return notes
