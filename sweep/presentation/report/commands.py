"""The launch commands of very many points."""

import re

import numpy as np
import pandas as pd

from sweep.deploy.servers import servers
from sweep.deploy.shell import as_command
from sweep.grids.columns import Columns

BATCH = "\0"
"""Stands in a command for the point's `batch_size`. No command line can have this character."""
_UNSAID = ("batch_size", "ttft_limit", "tpot_limit")


def commands(columns: Columns) -> np.ndarray:
    """One for each point of a list. Points that differ only in their batch share one with BATCH in
    it, where the commands of the smallest and the largest differ in just that number."""
    count = columns.shape[0]
    batches = np.broadcast_to(np.nan_to_num(columns["batch_size"]), count)
    varying = {n: v for n, v in columns.values.items() if v.size > 1 and n not in _UNSAID}
    table = pd.DataFrame(varying | {"all": np.zeros(count)}).iloc[np.argsort(batches)]
    groups = [
        table.index[positions]
        for positions in table.groupby(list(table), dropna=False, sort=False).indices.values()
    ]

    def written(places: np.ndarray) -> np.ndarray:
        places, back = np.unique(places, return_inverse=True)
        return np.array(list(map(as_command, servers(columns.listing(places)))), object)[back]

    ends = np.array([[group[0], group[-1]] for group in groups])
    is_rounded = np.broadcast_to(columns["attention_dp"] > 0, count)  # up to whole ranks
    found = np.full(count, "", object)
    for group, pair, texts in zip(groups, ends, written(ends).reshape(-1, 2), strict=True):
        shared = _shared(texts, batches[pair])
        found[group] = "" if BATCH in shared and is_rounded[group[0]] else shared
    if len(rest := np.flatnonzero(found == "")):
        found[rest] = written(rest)
    return found


def _shared(texts: np.ndarray, batches: np.ndarray) -> str:
    """What two commands have in common; nothing if they differ in more than their batch."""
    one, other = (re.split(r"(\d+)", text) for text in texts)
    numbers = tuple(f"{batch:.0f}" for batch in batches)
    pairs = list(zip(one, other, strict=False))
    if len(one) != len(other) or any(a != b and (a, b) != numbers for a, b in pairs):
        return ""
    return "".join(a if a == b else BATCH for a, b in pairs)
