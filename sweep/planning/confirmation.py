"""Give deployments the least room in which the simulation meets their SLOs.

A row that was simulated has a `verdict` in words, and the figures of its `Trial`.
"""

import math
from bisect import bisect_left
from functools import cache

import numpy as np
import pandas as pd

from sweep.formulas.codes import Status
from sweep.planning.fleets import grown, unrounded_score, with_more_room
from sweep.planning.space import Space
from sweep.planning.trial import MAX_TRACED, Trial, simulation_name, trial

TRIALS, TRACED_TRIALS, TRACED_REQUESTS = 16, 200, 1_500_000
"""The search for the cheapest ends after so many simulations, or so many requests of a trace."""
SIMULATED = ("verdict", "confirmed", "simulated_ttft", "simulated_tpot", "needed_room")
"""The columns that a simulation fills."""
STRIDES = 200
"""Of many sizes of fleet, the first step skips one in so many."""
TIED = 1 - 1e-4
"""Scores are rounded, which must not give a fleet of the same cost another replica."""


class Confirmation:
    """The simulations of one case, whose deployments have the sizes that the formulas give."""

    def __init__(self, space: Space, predicted: pd.DataFrame) -> None:
        self._space, self._predicted, self._trials = space, predicted, 0
        self._case = space.case_of(predicted)
        self.failures: list[str] = []

    def cheapest(self) -> pd.DataFrame:
        """The rows that the simulation passed on its way to the cheapest, which comes first.

        Once one has passed, each that the formulas find cheaper still gets a trial with the most
        room that would cost less.
        """
        rows = self._predicted.assign(unrounded=unrounded_score(self._predicted))
        # The formulas know nothing of a trace's bursts, which fill any fleet.
        keys = ["unrounded"] if self._case.is_traced else ["score", "unrounded"]
        passed, best, most = [self._predicted.iloc[:0]], math.inf, self._max_trials()
        for number, score in rows.sort_values(keys, kind="stable")["score"].items():
            if self._trials >= most:
                break
            if score < best and len(found := self.with_room(number, best)):
                passed.insert(0, found)
                best = found["score"].item()
        return pd.concat(passed)

    def _max_trials(self) -> float:
        if not self._case.is_traced:
            return TRIALS
        columns = self._space.columns(self._predicted.iloc[:1])
        requests = min(columns.definitions.traces[columns["trace"].item()].requests, MAX_TRACED)
        return np.clip(TRACED_REQUESTS / requests, TRIALS, TRACED_TRIALS)

    def with_cheapest(self) -> pd.DataFrame:
        """All rows, of which none is cheaper than one that has passed; or none, if none passes."""
        if (passed := self.cheapest()).empty:
            return passed
        others, cheapest = self._predicted.drop(passed.index), passed.iloc[:1]
        growth = cheapest["score"].item() / unrounded_score(others)
        if self._case.is_traced:  # Until they are simulated, all need as much room for the bursts.
            growth = np.maximum(growth, (cheapest["score"] / unrounded_score(cheapest)).item())
        growth = growth.fillna(1).to_numpy() * TIED  # A price may be 0.
        others = grown(self._space, others, growth)
        return pd.concat([passed, others[others["status"] == Status.OK]])

    def with_room(self, number: int, ceiling: float = math.inf) -> pd.DataFrame:
        """A row with the least room that passes and scores below `ceiling`, or else no row."""
        space, row = self._space, self._predicted.loc[[number]]

        @cache
        def rungs() -> pd.DataFrame:
            found = with_more_room(space, row)
            return found[found["score"] < ceiling]

        @cache
        def tried(rung: int) -> Trial:
            self._trials += 1
            return trial(space, rungs().iloc[[rung]] if rung else row)

        if ceiling < math.inf and tried(len(rungs()) - 1).missed:
            return row.iloc[:0]
        low, high = -1, 0
        while missed := tried(high).missed:
            if high == len(rungs()) - 1:
                room = ", even with the most room that was tried" if high else ""
                self.failures.append(f"In {simulation_name(space, row)}, {missed}{room}.")
                return row.iloc[:0]
            low, high = high, min(2 * high + 1 + len(rungs()) // STRIDES, len(rungs()) - 1)
        rung = bisect_left(range(high), True, low + 1, key=lambda rung: not tried(rung).missed)
        found, last = rungs().iloc[[rung]] if rung else row, tried(rung)
        return found.assign(
            verdict=_verdict(simulation_name(space, row), row.iloc[0], found.iloc[0], last),
            confirmed=last.confirmed,
            needed_room=rung > 0,
            simulated_ttft=last.ttft,
            simulated_tpot=last.tpot,
        )


def _verdict(simulation: str, before: pd.Series, after: pd.Series, last: Trial) -> str:
    if not last.confirmed:
        why = "A static batch is not simulated"
        return f"{why if after['serving'] == 'static' else 'No simulation of it settled'}."
    if after["score"] == before["score"]:
        return f"Confirmed by {simulation}."
    if after.get("fleet_gpus", math.nan) > before.get("fleet_gpus", math.nan):
        fewer = f"{before['fleet_gpus']:,.0f}"
        return (
            f"Confirmed by {simulation}, in which the {fewer} that the formulas give were too few."
        )
    relief = 1 - after["throughput"] / before["throughput"]
    return f"Confirmed by {simulation}, at {relief:.0%} less load than the formulas allow."
