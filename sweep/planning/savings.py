"""What lower precisions would save, and what offload does."""

import math

import pandas as pd

from sweep.inputs.errors import listing
from sweep.planning import wording
from sweep.planning.changes import QUALITY, Outcome, outcomes, smaller_cache, smaller_weights
from sweep.planning.fleets import unrounded_score
from sweep.planning.space import Space
from sweep.results.labels import in_words, label
from sweep.results.ranking import complexity

WORTH_A_WORD = 0.05


def savings(space: Space, leader: pd.DataFrame) -> str:
    """In words, for the leader's GPU and engine."""
    case, point, row = space.case_of(leader), space.columns(leader), leader.iloc[0]
    changes = smaller_weights(point, space.asked.sizes) + smaller_cache(point, space.asked.sizes)
    kept = {name: row[name] for name in ("gpu", "engine", "serving")}
    offers = []
    for change, outcome in zip(changes, outcomes(space, case, changes, **kept), strict=True):
        best = _like(outcome, leader)
        if len(best) and (score := best["score"].item()) < (1 - WORTH_A_WORD) * row["score"]:
            fleet = f" ({wording.size(best.iloc[0])})" if case.is_sized else ""
            gain = wording.gain(score, row["score"], case.goal)
            offers.append(f"{in_words(change)} would {gain}{fleet}")
    return f"On this GPU, {listing(offers)}. {QUALITY}" if offers else ""


def offload(space: Space, leader: pd.DataFrame) -> str:
    """In words: the leader against the best like it without offload, or with it if it has none."""
    case, row = space.case_of(leader), leader.iloc[0]
    if not row["models_cache"] or "host_cache" in space.options.given:
        return ""
    if math.isnan(most := space.options.offload(gpu := row["prefill_gpu"] or row["gpu"])):
        return f"To try offload, give host_cache: the memory of a host of {gpu} is not known."
    offloads, kept = row["host_cache"] > 0, {n: row[n] for n in ("gpu", "engine", "serving")}
    (outcome,) = outcomes(space, case, [{"host_cache": 0.0 if offloads else most}], **kept)
    other = _like(outcome, leader.assign(host_cache=most))
    subject = f"Offload of {label('host_cache', most)} for each GPU to the host's memory"
    if other.empty:
        return f"{subject} is needed: nothing like this works without it." if offloads else ""
    with_it, without = (row, other.iloc[0]) if offloads else (other.iloc[0], row)
    if not with_it["score"] < (1 - WORTH_A_WORD) * without["score"]:
        return f"{subject} saves little or nothing here."
    gain = wording.gain(with_it["score"], without["score"], case.goal)
    sizes = f": {wording.size(with_it)} instead of {wording.gpus(without):,.0f}"
    return (
        f"{subject} {'lets you' if offloads else 'might'} {gain}{sizes if case.is_sized else ''}."
    )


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
