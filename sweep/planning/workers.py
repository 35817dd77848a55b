"""Whole numbers of prefill and decode workers, around those at which the pools' rates match."""

import numpy as np
import pandas as pd

from sweep.planning.candidates import crossed
from sweep.planning.searched import SEARCHED, WORKERS
from sweep.planning.space import Space

DECODE_STEPS = (-2, -1, 0, 1, 2)
PREFILL_STEPS = (-3, -2, -1, 0, 1, 2)
STEPS_IN_A_COUNT = 30
"""A step is one worker, or in a large pool a thirtieth of them."""

UNIT_DECODERS = (3, 32)
MAX_UNIT_GPUS = 32
"""Without a request rate or a GPU budget, the two pools together stay within this many GPUs,
unless one of them has only a replica or two."""


def with_workers(space: Space, matched: pd.DataFrame) -> pd.DataFrame:
    """Each row, which was evaluated at matched rates, with each pair of counts worth trying."""
    given = {name: space.options.given[name] for name in WORKERS if name in space.options.given}
    if len(given) == len(WORKERS):
        return _with_given(matched, given)

    rows = crossed(crossed(matched, "decode_step", DECODE_STEPS), "prefill_step", PREFILL_STEPS)
    rows["decode_workers"] = _stepped(_matched_decoders(rows), rows["decode_step"])
    rows["prefill_workers"] = _stepped(_matched_prefills(rows), rows["prefill_step"])

    # Under a GPU budget, the largest prefill pool tried is all that the decode pool leaves.
    left = space.setting(rows, "gpu_budget") - _decode_gpus(rows)
    filling = np.floor(left / (rows["prefill_tp"] * rows["prefill_pp"]))
    is_largest = rows["prefill_step"] == max(PREFILL_STEPS)
    rows["prefill_workers"] = rows["prefill_workers"].mask(is_largest & (filling >= 1), filling)

    rows = _with_given(rows, given)
    if "replicas" not in rows:
        rows = rows[_is_small_unit(rows)]
    return rows.drop_duplicates(["place", *SEARCHED]).drop(columns=["decode_step", "prefill_step"])


def _with_given(rows: pd.DataFrame, given: dict[str, list[int]]) -> pd.DataFrame:
    for name, counts in given.items():
        rows = crossed(rows, name, counts)
    return rows


def _matched_decoders(rows: pd.DataFrame) -> pd.Series:
    """Those of the fleet, or without one, as many as a prefill worker feeds."""
    fed = np.round(1 / rows["prefill_replicas_per_decode"]).clip(*UNIT_DECODERS)
    return rows["replicas"].fillna(fed) if "replicas" in rows else fed


def _matched_prefills(rows: pd.DataFrame) -> pd.Series:
    """Those of the fleet, or without one, as many as feed `decode_workers`."""
    feeding = np.round(rows["decode_workers"] * rows["prefill_replicas_per_decode"])
    return rows["prefill_replicas"].fillna(feeding) if "prefill_replicas" in rows else feeding


def _stepped(count: pd.Series, steps: pd.Series) -> pd.Series:
    step = np.maximum(np.round(count / STEPS_IN_A_COUNT), 1)
    return np.maximum(count + steps * step, 1)


def _decode_gpus(rows: pd.DataFrame) -> pd.Series:
    return rows["decode_workers"] * rows["tp"] * rows["pp"]


def _is_small_unit(rows: pd.DataFrame) -> pd.Series:
    gpus = _decode_gpus(rows) + rows["prefill_workers"] * rows["prefill_tp"] * rows["prefill_pp"]
    return (gpus <= MAX_UNIT_GPUS) | (rows[list(WORKERS)].min(axis=1) <= 2)
