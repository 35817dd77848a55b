"""The order of one case's deployments, given that every prediction may be wrong.

A search over thousands of predictions finds those that err upward. So deployments rank by a
cautious estimate, and a simpler one goes first unless the evidence tells the two apart.
"""

from collections.abc import Iterator
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import pandas as pd

from sweep.results.ranking import complexity, rounded

CAUTION = 0.8
"""The cautious estimate is the score that a deployment keeps to in this share of the draws."""
CAUTIOUS_DEVIATIONS = NormalDist().inv_cdf(CAUTION)
TAIL = 0.1
"""The share of the draws on each side of an 80% interval."""
TIE = 0.4
"""The chance to be no worse at which one feature less is preferred. It falls with each further
one, so aggregated serving goes first unless the 80% interval of the difference is against it."""


class Odds(NamedTuple):
    """Some deployments, and for each draw of the errors what they would score."""

    rows: pd.DataFrame
    scores: np.ndarray
    gpus: np.ndarray  # that their fleets would need

    def best_first(self) -> Iterator[int]:
        """The positions of the rows."""
        scores, level = self.scores, complexity(self.rows).to_numpy()
        cautious = rounded(np.quantile(scores, CAUTION, axis=1, method="higher"))
        usual = np.median(scores, axis=1)
        # The bar of the difference between a row and another that is just as certain.
        reach = usual * (1 + np.sqrt(2) * self.rows["throughput_error"].fillna(0).to_numpy())
        left = np.lexsort((rounded(scores.mean(axis=1)), level, cautious))
        while len(left):
            best = left[0]
            # A wide error bar alone makes no tie, so it must be within reach of the best too.
            simpler = left[(level[left] < level[best]) & (usual[left] <= reach[best])]
            chances = (scores[simpler] <= scores[best] * (1 + 1e-5)).mean(axis=1)
            ties = simpler[chances >= np.maximum(TIE / (level[best] - level[simpler]), TAIL)]
            taken = [*ties[np.argsort(level[ties], kind="stable")], best]
            yield from taken
            left = left[~np.isin(left, taken)]

    def in_order(self) -> "Odds":
        """The same, best first."""
        order = list(self.best_first())
        return Odds(self.rows.iloc[order], self.scores[order], self.gpus[order])

    def leaders(self, count: int) -> pd.DataFrame:
        """The best row of each of the best few GPUs."""
        gpus, firsts = self.rows["gpu"].to_numpy(), dict[str, int]()
        for position in self.best_first():
            firsts.setdefault(gpus[position], position)
            if len(firsts) == count:
                break
        return self.rows.iloc[list(firsts.values())]

    def columns(self) -> dict[str, np.ndarray]:
        """Each row's 80% interval of GPUs, and its chance to be the cheapest. Of equals in a draw,
        the earlier row counts."""
        wins = np.bincount(rounded(self.scores).argmin(axis=0), minlength=len(self.rows))
        return {
            "fleet_gpus_low": np.quantile(self.gpus, TAIL, axis=1, method="lower"),
            "fleet_gpus_high": np.quantile(self.gpus, 1 - TAIL, axis=1, method="higher"),
            "chance_cheapest": wins / wins.sum(),
        }

    def chance_cheaper(self, one: int, other: int) -> float:
        """That the row at one position beats that at another."""
        return float(np.mean(rounded(self.scores[one]) < rounded(self.scores[other])))

    def leads_at(self, gpu: str, factor: float) -> bool:
        """Whether a GPU would lead if its price were multiplied by `factor`."""
        own = (self.rows["gpu"] == gpu).to_numpy()
        repriced = self._replace(scores=self.scores * np.where(own, factor, 1)[:, None])
        return bool(own[next(repriced.best_first())])
