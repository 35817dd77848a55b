"""What lower precisions would save."""

import pandas as pd

from sweep.inputs.errors import listing
from sweep.planning import wording
from sweep.planning.changes import QUALITY, Outcome, outcomes, smaller_cache, smaller_weights
from sweep.planning.fleets import unrounded_score
from sweep.planning.space import Space
from sweep.results.ranking import complexity
from sweep.results.selection import in_words

WORTH_A_WORD = 0.05


def savings(space: Space, leader: pd.DataFrame) -> str:
    """In words, for the leader's GPU and engine."""
    case, point, row = space.case_of(leader), space.columns(leader), leader.iloc[0]
    changes = smaller_weights(space, point) + smaller_cache(space, point)
    kept = {name: row[name] for name in ("gpu", "engine", "serving")}
    offers = []
    for change, outcome in zip(changes, outcomes(space, case, changes, **kept), strict=True):
        best = _like(outcome, leader)
        if len(best) and (score := best["score"].item()) < (1 - WORTH_A_WORD) * row["score"]:
            fleet = f" ({wording.size(best.iloc[0])})" if case.is_sized else ""
            gain = wording.gain(score, row["score"], case.goal)
            offers.append(f"{in_words(change)} would {gain}{fleet}")
    return f"On this GPU, {listing(offers)}. {QUALITY}" if offers else ""


def _like(outcome: Outcome, leader: pd.DataFrame) -> pd.DataFrame:
    """The best row that is no more complex. It is simulated if the formulas alone would have fallen
    short for the leader."""
    if (rows := outcome.rows).empty:
        return rows
    rows = rows[complexity(rows) <= complexity(leader).item()]
    if len(rows) and outcome.space.case_of(rows).is_traced:
        return outcome._replace(rows=rows.loc[[unrounded_score(rows).idxmin()]]).confirmed()
    if leader["needed_room"].item():
        return outcome._replace(rows=rows[:1]).confirmed()
    return rows[:1]
