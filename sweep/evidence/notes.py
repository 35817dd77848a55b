"""How far to trust one point, in words."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from sweep.evidence.coverage import evidence_note
from sweep.evidence.variables import evidence_of
from sweep.execution.gather import predict_rows
from sweep.execution.points import look_up
from sweep.grids.columns import Columns
from sweep.grids.support import as_started, reasons, worded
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
    notes, profile = reasons(columns), columns.definitions.engines[columns["engine"].item()]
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
    return notes + [note.item() for note in cautions(columns, variables) if note.item()]


def cautions(columns: Columns, variables: Mapping[str, Any]) -> list[np.ndarray]:
    """For each thing that a reader should know, a text or none for every point."""
    engines = columns.definitions.engines
    is_real = look_up(lambda name: engines[name].spec.is_real, columns["engine"], dtype=bool)
    spare = _spare_bytes(columns, variables)
    tight = np.where(is_real & (spare < TIGHT), np.round(np.maximum(spare, 0) / 2**30, 1), -1)
    hits = np.where(columns.models_cache, np.round(variables.get("cache_hit_rate", np.nan), 2), -1)
    reuse, follows = (
        np.nan_to_num(columns["prefix_reuse"]),
        as_started(columns).columns.follows_cache,
    )
    are_equal = (columns["input_cv"] == 0) & (columns["output_cv"] == 0)
    return [
        worded(_of_memory, tight),
        worded(_of_cache, np.nan_to_num(hits, nan=-1), reuse, follows),
        worded(_of_drafts, columns["draft_tokens"] > 0, columns["acceptance_rate"]),
        np.where((columns["percentile"] > 0) & are_equal, np.array(EQUAL_LENGTHS, object), ""),
    ]


def _of_memory(spare_gib: float) -> str:
    if spare_gib < 0:
        return ""
    return (
        f"Warning: memory is tight, with {spare_gib:.1f} GiB to spare on each GPU. Older engine "
        "releases hold back up to 3 GiB more, and may not start."
    )


def _of_cache(hit_rate: float, reuse: float, is_followed: bool) -> str:
    if hit_rate < 0:
        return ""
    return (
        f"With {'cache-aware' if is_followed else 'round-robin'} routing the prefix cache has "
        f"{hit_rate:.0%} of each prompt, of {reuse:.0%} that could be reused. The expected error "
        "leaves out that of this rate."
    )


def _of_drafts(speculates: bool, acceptance_rate: float) -> str:
    if not speculates:
        return ""
    return (
        f"Speculative decoding assumes an acceptance rate of {acceptance_rate:.0%} "
        "(acceptance_rate)."
    )


def _spare_bytes(columns: Columns, variables: Mapping[str, Any]) -> np.ndarray:
    """The cache that a point could lose and still run: a batch that is "max" can shrink."""
    held = variables["concurrency"]
    ranks = np.where(columns["attention_dp"] > 0, columns["tp"], 1)
    on_a_rank = np.where(ranks > 1, np.ceil(held / ranks), held)
    sequences = np.where(np.isnan(columns["batch_size"]), on_a_rank, 1)
    return variables["kv_capacity"] - variables["kv_memory"] / sequences
