"""Whether a simulation has reached a steady state, and which of its requests belong to that."""

import pandas as pd

from sweep.inputs.units import show

OPENING = 0.1
"""The share of random or looping requests that pass before the replicas have filled up."""
MIN_JUDGED = 200
"""Fewer requests show chance rather than a trend."""
MAX_RISE, MAX_FALL = 1.5, 2.0
"""The factors by which the mean TTFT may differ between the halves of a run that has settled."""


def settled(table: pd.DataFrame) -> pd.DataFrame:
    """The requests that met replicas under their full load. A closed loop takes two rounds."""
    if table.attrs["arrivals"] == "trace":
        return table
    users = table.attrs.get("users", 0)
    for opening in (2 * users, users):
        if (opening := max(int(OPENING * len(table)), opening)) < len(table):
            return table.iloc[opening:]
    return table


def drift(table: pd.DataFrame) -> str:
    """How the TTFT moved, if it is not steady. A trace's own times need not make it so."""
    ttft = settled(table)["ttft"].to_numpy()
    if table.attrs["arrivals"] == "trace" or len(ttft) < MIN_JUDGED:
        return ""
    first, second = ttft[: len(ttft) // 2].mean(), ttft[len(ttft) // 2 :].mean()
    if first / MAX_FALL < second < first * MAX_RISE:
        return ""
    return f"the mean TTFT is {show(first, 's')} in its first half and {show(second, 's')} after"
