"""What keeps the page of a saved plan to the plan: what it offers, and in which order."""

import numpy as np
import pandas as pd

from sweep.evidence.draws import DEVIATIONS_IN_A_BAR
from sweep.evidence.error_bars import ERRORS
from sweep.inputs.variables import OF_A_PLAN
from sweep.planning.odds import CAUTIOUS_DEVIATIONS
from sweep.results.ranking import UNPRICED, score

KIND = ["gpu", "serving"]
BEHIND = 1.0001
"""The least by which a row's standing is worse than that of the row before it."""


def on_offer(rows: pd.DataFrame, stored: pd.DataFrame) -> pd.DataFrame:
    """Those that the plan lists, and those that are no better than the best of their kind that it
    lists among `stored`. A better one was rejected, or needed more room than the formulas give."""
    listed = stored[stored["plan_rank"].notna()]
    best = rows[KIND].join(listed.groupby(KIND)["score"].min(), on=KIND)["score"]
    return rows[rows["plan_rank"].notna() | (rows["score"] >= best)]


def unsized(rows: pd.DataFrame) -> pd.DataFrame:
    """Deployments without the fleets that the plan chose, or what it found of those."""
    rows = rows.assign(**dict.fromkeys([*OF_A_PLAN, *ERRORS], np.nan))
    if "replicas" not in rows or rows["replicas"].isna().all():
        return rows
    counts = rows.columns.intersection(["replicas", "prefill_workers", "decode_workers"])
    return rows.assign(**dict.fromkeys(counts, np.nan))


def handicaps(rows: pd.DataFrame, goal: str) -> pd.Series:
    """For one case, the factors on each row's goal that give the plan's order.

    A listed row stands at its cautious estimate, or just behind the row before it. Any other has
    the largest factor of its kind.
    """
    listed = rows[rows["plan_rank"].notna()].sort_values("plan_rank")
    scores = score(listed, goal)
    caution = (1 + listed["throughput_error"].fillna(0)) ** (
        CAUTIOUS_DEVIATIONS / DEVIATIONS_IN_A_BAR
    )
    behind = BEHIND ** listed["plan_rank"].astype(float)
    # Scores without a price say nothing of another GPU's.
    comparable = listed["gpu"].where(scores > UNPRICED**0.5, "")
    standing = (scores * caution / behind).groupby(comparable).cummax() * behind
    factors = (standing / scores).fillna(1).rename("factor")
    of_kind = factors.groupby([listed[name] for name in KIND]).max() * BEHIND
    return factors.reindex(rows.index).fillna(rows[KIND].join(of_kind, on=KIND)["factor"])
