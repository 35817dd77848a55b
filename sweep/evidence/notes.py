"""How far to trust one point, in words."""

import math

import numpy as np

from sweep.evidence.coverage import evidence_note
from sweep.evidence.variables import evidence_of
from sweep.execution.gather import predict_rows
from sweep.grids.columns import Columns
from sweep.grids.support import as_started, reasons
from sweep.inputs.errors import listing

METRICS = {"tpot": "TPOT", "throughput": "throughput", "ttft": "TTFT"}
TIGHT = 3 * 2**30
"""Older releases of the engines held back this many bytes more than today's."""
EQUAL_LENGTHS = (
    "The percentile is for requests of equal lengths. Real traffic has longer tails: give a trace, "
    "or input_cv and output_cv."
)


def point_notes(columns: Columns, variables: dict[str, float] | None = None) -> list[str]:
    """The error bars of one point, and what else its reader should know."""
    point = columns.row()
    notes = reasons(columns)
    profile = columns.definitions.engines[point["engine"]]
    if variables is None:
        wanted = ("tpot", "concurrency", "kv_memory", "kv_capacity", "cache_hit_rate")
        variables = {name: values.item() for name, values in predict_rows(columns, wanted).items()}
    if math.isnan(variables["tpot"]):
        return notes
    bars = variables if "tpot_error" in variables else evidence_of(columns).iloc[0]
    if not math.isnan(bars["tpot_error"]):
        figures = listing(f"{text} {bars[f'{m}_error']:.0%}" for m, text in METRICS.items())
        notes.append(f"Expected error (80% interval): {figures}. {evidence_note(columns)}")
    elif errors := profile.left_out_error:
        figures = listing(f"{text} {errors[m]:.0%}" for m, text in METRICS.items() if m in errors)
        notes.append(f"Expected error of its profile, at the median of held-out runs: {figures}.")
    if profile.spec.is_real and (spare := _spare_bytes(columns, variables)) < TIGHT:
        notes.append(
            f"Warning: memory is tight, with {max(spare, 0) / 2**30:.1f} GiB to spare on each "
            "GPU. Older engine releases hold back up to 3 GiB more, and may not start."
        )
    if columns.models_cache.any() and "cache_hit_rate" in variables:
        router = "cache-aware" if as_started(columns).columns.follows_cache.any() else "round-robin"
        notes.append(
            f"With {router} routing the prefix cache has {variables['cache_hit_rate']:.0%} of each "
            f"prompt, of {point['prefix_reuse']:.0%} that could be reused. The expected error "
            "leaves out that of this rate."
        )
    if point["draft_tokens"]:
        notes.append(
            f"Speculative decoding assumes an acceptance rate of {point['acceptance_rate']:.0%} "
            "(acceptance_rate)."
        )
    if point["percentile"] > 0 and not (point["input_cv"] or point["output_cv"]):
        notes.append(EQUAL_LENGTHS)
    return notes


def _spare_bytes(columns: Columns, variables: dict[str, float]) -> float:
    """The cache that one point could lose and still run: a batch that is "max" can shrink."""
    point, needed = columns.row(), variables["kv_memory"]
    if np.isnan(point["batch_size"]):
        ranks = point["tp"] if point["attention_dp"] else 1
        held = variables["concurrency"]
        needed /= np.ceil(held / ranks) if ranks > 1 else held
    return variables["kv_capacity"] - needed
