"""From the deployments that one case's search tried to those that its plan lists."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from sweep.evidence.draws import overestimates
from sweep.evidence.error_bars import ERRORS
from sweep.evidence.slopes import SLOPES, with_slopes
from sweep.formulas.codes import Status
from sweep.planning.confirmation import SIMULATED, Confirmation
from sweep.planning.fleets import at_load, fleets_if_wrong, with_needs
from sweep.planning.odds import Odds
from sweep.planning.searched import SEARCHED, WORKERS
from sweep.planning.space import Space
from sweep.results.ranking import complexity, ranked

KIND = ["gpu", "engine", "serving"]
KEPT = 3
"""The cheapest rows of each kind. Simpler ones are kept besides."""
SIMULATED_GPUS, TRACED_GPUS, FINALISTS_PER_GPU = 2, 4, 4


class Decision(NamedTuple):
    """What became of one case's deployments."""

    odds: Odds | None  # those that are listed, best first and at the user's load
    admitted: pd.DataFrame  # all that work by the formulas, and are not left out
    left_out: pd.DataFrame  # as extrapolated
    failure: str  # what the simulation found, if it passed none


def admitted(space: Space, tried: pd.DataFrame) -> pd.DataFrame:
    """The rows that work and rest on the fewest things that were never measured, cheapest first.

    Each choice that the user listed keeps its own. A layout keeps its best counts of workers.
    """
    return _least_doubtful(space, _working(space, tried))


def _least_doubtful(space: Space, rows: pd.DataFrame) -> pd.DataFrame:
    if space.explore or rows.empty:
        return rows
    choices = ["place", *space.options.given]
    doubts = pd.Series(space.doubts(rows), rows.index)
    fewest = doubts.groupby([rows[name] for name in choices], dropna=False).transform("min")
    return rows[doubts == fewest]


def _working(space: Space, tried: pd.DataFrame) -> pd.DataFrame:
    if (rows := tried[tried["status"] == Status.OK]).empty:
        return rows
    rows = ranked(rows, space.case_of(rows).goal)
    layout = [name for name in SEARCHED if name not in WORKERS or name in space.options.given]
    rows = with_needs(space, rows.drop_duplicates(["place", *layout]))
    untried = {"simulated_ttft": np.nan, "simulated_tpot": np.nan}
    return rows.assign(verdict="", confirmed=False, needed_room=False, **untried)


def decide(space: Space, tried: pd.DataFrame, simulates: bool) -> Decision:
    """Rank one case's deployments, and have the simulation check those that lead."""
    working = _working(space, tried)
    predicted = _least_doubtful(space, working)
    left_out = working.drop(predicted.index)
    if predicted.empty:
        return Decision(None, predicted, left_out, "")
    confirmation = Confirmation(space, predicted)
    rows = confirmation.with_cheapest() if space.case_of(predicted).is_sized else predicted
    if len(rows):
        rows = _assessed(space, _shortlist(rows))
    if len(rows) and simulates:
        rows = _with_simulated_lead(space, confirmation, rows)
    if rows.empty:
        return Decision(None, predicted, left_out, "".join(confirmation.failures[:1]))
    return Decision(_odds(space, rows).in_order(), predicted, left_out, "")


def _shortlist(rows: pd.DataFrame) -> pd.DataFrame:
    """Of each kind the cheapest few, each that is simpler than all cheaper ones, and all that were
    simulated."""
    rows = rows.sort_values("score", kind="stable")
    kinds = [rows[name] for name in KIND]
    simplest = complexity(rows).groupby(kinds).cummin()
    is_simpler = simplest != simplest.groupby(kinds).shift()
    return rows[(rows.groupby(KIND).cumcount() < KEPT) | is_simpler | (rows["verdict"] != "")]


def _odds(space: Space, rows: pd.DataFrame) -> Odds:
    errors = overestimates(space.columns(rows), rows)
    return Odds(rows, *fleets_if_wrong(space, rows, errors))


def _with_simulated_lead(
    space: Space, confirmation: Confirmation, rows: pd.DataFrame
) -> pd.DataFrame:
    """Rows, after the best of each of the best few GPUs has been simulated, and less any that would
    then lead untried. A trace keeps only those that were simulated, with the latencies found."""
    case = space.case_of(rows)
    gpus = TRACED_GPUS if case.is_traced else SIMULATED_GPUS if case.is_sized else 1
    for _ in range(FINALISTS_PER_GPU * gpus):
        leaders = _odds(space, rows).leaders(gpus) if len(rows) else rows
        if (untried := leaders[leaders["verdict"] == ""]).empty:
            break
        rows = _after_simulating(space, confirmation, rows, untried[:1])
    trials_ran_out = not untried.empty
    if (rows["verdict"] == "").all():  # Every finalist failed, so any that passes will do.
        rows = confirmation.cheapest()
        rows = _assessed(space, rows) if len(rows) else rows
    if case.is_traced or rows.empty:
        return _as_simulated(space, rows[rows["verdict"] != ""])
    while trials_ran_out and (first := _odds(space, rows).leaders(1))["verdict"].item() == "":
        rows = rows[~_untried_like(rows, first)]
    return rows


def _untried_like(rows: pd.DataFrame, row: pd.DataFrame) -> pd.Series:
    alike = (rows["gpu"] == row["gpu"].item()) & (rows["serving"] == row["serving"].item())
    return alike & (rows["verdict"] == "")


def _after_simulating(
    space: Space, confirmation: Confirmation, rows: pd.DataFrame, row: pd.DataFrame
) -> pd.DataFrame:
    """If it needs more room, the untried rows like it that would now beat it are dropped."""
    found, others = confirmation.with_room(row.index[0]), rows.drop(row.index)
    if found.empty:
        return others[~_untried_like(others, row)]
    score = found["score"].item()
    if score == row["score"].item():
        return pd.concat([row.assign(**{name: found[name] for name in SIMULATED}), others])
    doubted = _untried_like(others, row) & (others["score"] < score) & (score > row["score"].item())
    return pd.concat([_assessed(space, found), others[~doubted]])


def _assessed(space: Space, rows: pd.DataFrame) -> pd.DataFrame:
    """With their error bars, and with the variables of their fleets at the user's load."""
    found = with_slopes(at_load(space, rows)).set_axis(rows.index)
    found = found.fillna({"prefill_replicas": 0, "prefill_replicas_per_decode": 0})
    if not space.case_of(rows).is_sized:
        found = found[[*ERRORS, "evidence", *SLOPES]]
    rows = rows.drop(columns=found.columns, errors="ignore").join(found)
    return rows[rows["status"] == Status.OK]


def _as_simulated(space: Space, rows: pd.DataFrame) -> pd.DataFrame:
    ttft, tpot = (rows[f"simulated_{m}"].fillna(rows[m]) for m in ("ttft", "tpot"))
    latency = ttft + tpot * (space.setting(rows, "output_tokens") - 1)
    return rows.assign(ttft=ttft, tpot=tpot, latency=latency)
