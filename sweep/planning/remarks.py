"""How sure a plan is of its leader, and what else might do better."""

import math
from bisect import bisect_left

import numpy as np
import pandas as pd

from sweep.evidence.coverage import never_measured
from sweep.inputs.errors import listing
from sweep.inputs.units import show_number
from sweep.planning import wording
from sweep.planning.decision import Decision
from sweep.planning.fleets import grown, unrounded_score
from sweep.planning.odds import Odds
from sweep.planning.space import Space
from sweep.results.ranking import complexity

WORTH_A_WORD, MUCH = 0.03, 0.15
"""The shares that a more complex and an extrapolated deployment must save to be mentioned."""
CLOSE = 0.25
"""A rival with this chance to be the cheaper makes a close call."""
PRICE_STEPS = FLEET_STEPS = 200


def remarks(space: Space, decision: Decision) -> list[str]:
    """A few sentences on a decision that lists something."""
    assert decision.odds
    odds, rows = decision.odds, decision.odds.rows
    other_gpus = np.flatnonzero((rows["gpu"] != rows["gpu"].iloc[0]).to_numpy())
    complex_ones = (complexity(rows) > complexity(rows).iloc[0]).to_numpy()
    cheaper = (rows["score"] < (1 - WORTH_A_WORD) * rows["score"].iloc[0]).to_numpy()
    runner_up, more_complex = other_gpus[:1].tolist(), np.flatnonzero(complex_ones & cheaper)[:1]
    sentences = [
        *(_more_complex(space, odds, position) for position in more_complex),
        " ".join([_chance(space, odds), *(_price_to_win(space, odds, n) for n in runner_up)]),
        _close_call(space, odds, [*runner_up, *more_complex]),
        _extrapolated(space, decision),
    ]
    return [sentence.strip() for sentence in sentences if sentence.strip()]


def _named(row: pd.Series) -> str:
    return f"{wording.size(row)} ({wording.layout(row)})"


def _best_word(space: Space, rows: pd.DataFrame) -> str:
    return "best" if space.case_of(rows).goal == "fleet_request_throughput" else "cheapest"


def _more_complex(space: Space, odds: Odds, position: int) -> str:
    leader, other = odds.rows.iloc[0], odds.rows.iloc[position]
    gain = wording.gain(other["score"], leader["score"], space.case_of(odds.rows).goal)
    return (
        f"The more complex {_named(other)} might {gain}; it does better with a chance of "
        f"{odds.chance_cheaper(position, 0):.0%}."
    )


def _chance(space: Space, odds: Odds) -> str:
    rows, chances = odds.rows, odds.columns()["chance_cheapest"]
    if len(rows) == 1 or rows["throughput_error"].isna().all():
        return ""
    gpu, best = rows["gpu"].iloc[0], _best_word(space, rows)
    own = f"{chances[0]:.0%}" if chances[0] >= 0.005 else "under 1%"
    words = f"Its chance to be the {best} of all {len(rows):,} deployments is {own}"
    if rows["gpu"].nunique() == 1:
        return f"{words}."
    return f"{words}; that of any on {gpu} is {chances[rows['gpu'].to_numpy() == gpu].sum():.0%}."


def _price_to_win(space: Space, odds: Odds, position: int) -> str:
    row = odds.rows.iloc[[position]]
    gpu, price = row["gpu"].item(), space.prices(row)[0].item()
    if _best_word(space, row) != "cheapest" or space.base.uses("prefill_gpu") or not price > 0:
        return ""
    cents = np.unique(np.floor(np.linspace(0, 100 * price, PRICE_STEPS, endpoint=False)))
    prices = cents[cents > 0] / 100
    losing = bisect_left(prices, True, key=lambda lower: not odds.leads_at(gpu, lower / price))
    if not losing:
        return ""
    return f"{gpu} would lead at {prices[losing - 1]:.2f} USD per GPU-hour (now {price:.2f})."


def _close_call(space: Space, odds: Odds, rivals: list[int]) -> str:
    """Measuring the less certain of the two says the most about their difference."""
    rival = max(rivals, key=lambda position: odds.chance_cheaper(position, 0), default=None)
    if rival is None or odds.chance_cheaper(rival, 0) < CLOSE:
        return ""
    pair = odds.rows.iloc[[0, rival]].sort_values("throughput_error", ascending=False)
    if pair[space.case_of(pair).goal].isna().any():
        return ""
    for measured, other in (pair.iloc[:1], pair.iloc[1]), (pair.iloc[1:], pair.iloc[0]):
        if needed := _load_to_win(space, measured, other["score"]):
            row = measured.iloc[0]
            return (
                f"To settle this close call, benchmark {row['gpu']} ({wording.layout(row)}): it "
                f"wins if it carries {needed} per GPU within the SLOs."
            )
    return ""


def _load_to_win(space: Space, row: pd.DataFrame, score: float) -> str:
    """The load on each of its GPUs at which a row would beat `score`, if any would."""
    own, point = row.iloc[0], space.columns(row).row()
    if "decoders_needed" not in row:
        return f"{show_number(own['throughput_per_gpu'] * own['score'] / score)} output tokens/s"
    smallest = row.assign(replicas=0, prefill_replicas=0)
    growth = np.linspace(0, score / unrounded_score(row).item(), FLEET_STEPS + 1)[1:]
    fleets = grown(space, smallest.iloc[np.zeros(FLEET_STEPS, int)], growth)
    if math.isnan(most := fleets["fleet_gpus"][fleets["score"].to_numpy() < score].max()):
        return ""
    if point["users"] > 0:
        return f"{show_number(point['users'] / most)} users"
    return f"{show_number(point['request_rate'] / most)} requests/s"


def _extrapolated(space: Space, decision: Decision) -> str:
    """By the formulas on both sides, since what is left out was not simulated."""
    case, row = space.case_of(decision.admitted), decision.left_out.iloc[:1]
    least = decision.admitted["score"].min()
    if row.empty or case.is_traced or not row["score"].item() < (1 - MUCH) * least:
        return ""
    return (
        f"With explore, {wording.size(row.iloc[0])} might "
        f"{wording.gain(row['score'].item(), least, case.goal)} over the {_best_word(space, row)} "
        f"here, but no run of {row['engine'].item()} was measured with "
        f"{listing(never_measured(space.columns(row)), 2)}."
    )
