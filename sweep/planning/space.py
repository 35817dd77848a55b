"""What a plan searches in: the user's grid, and tables of candidates placed in it.

A table has a row for each candidate and a column for each searched parameter. Two more columns
tie a row to the grid of all that is not searched: `place` is its point there, and `case` numbers
its combination of conditions. Each case gets a ranking of its own.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sweep.execution.gather import predict_rows
from sweep.grids.columns import Columns, as_column
from sweep.grids.grid import Grid
from sweep.inputs.errors import InputError
from sweep.inputs.variables import VARIABLES, computed
from sweep.planning.candidates import SEARCHED, Options
from sweep.results.ranking import goal_of_each, score
from sweep.results.selection import is_condition


class Space:
    """One plan's grid, divided into the `options` to search and the `places` to search at."""

    def __init__(self, grid: Grid) -> None:
        self.options = Options(grid)
        self.grid = _unsearched(grid, self.options)
        self.base = self.grid.columns
        if "static" in self.options.of("serving", []) and self.has_poisson_arrivals:
            raise InputError("serving: static batches have no random arrivals. Plan them alone.")
        self.conditions = [name for name in self.grid.sizes if is_condition(name)]
        self.places = self._places()
        self._set_by_workloads = {
            name: self._of_workloads(grid, name)
            for name in SEARCHED
            if any(name in table for table in grid.workloads.values())
        }

    @property
    def has_poisson_arrivals(self) -> bool:
        """Whether any place has them."""
        return "poisson" in self.base.names("arrivals")

    def _at_each_place(self, values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values, self.base.shape).ravel()

    def _places(self) -> pd.DataFrame:
        """Each place with its case, and with what the choice of features asks of its model."""
        shape = [n if name in self.conditions else 1 for name, n in self.grid.sizes.items()]
        cases = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        defined = self.base.definitions.models
        models = [defined[name].architecture for name in self._at_each_place(self.base["model"])]
        return pd.DataFrame(
            {
                "place": np.arange(len(models)),
                "case": self._at_each_place(cases),
                "draft_head": [model.draft_layers > 0 for model in models],
                "kv_heads": [
                    min((kind[0].kv_heads for kind in model.attention), default=np.inf)
                    for model in models
                ],
            }
        )

    def _of_workloads(self, grid: Grid, name: str) -> np.ndarray:
        """At each place, the value that its workload gives a searched parameter, or None."""
        values = [grid.workloads[label].get(name) for label in grid.values["workload"].flat]
        shape = [len(values) if dimension == "workload" else 1 for dimension in self.grid.sizes]
        return self._at_each_place(np.array(values, object).reshape(shape))

    def columns(self, rows: pd.DataFrame, **settings: Any) -> Columns:
        """The points that rows stand for, with `settings` in place of their own values."""
        names = [name for name in (*SEARCHED, "max_load", "max_batch_size") if name in rows]
        own = {name: as_column(name, rows[name]) for name in names}
        return self.base.listing(rows["place"].to_numpy()).replace(**own | settings)

    def setting(self, rows: pd.DataFrame, name: str) -> np.ndarray:
        """Each row's value of a parameter that is not searched."""
        return self._at_each_place(self.base[name])[rows["place"].to_numpy()]

    def evaluated(self, rows: pd.DataFrame, **settings: Any) -> pd.DataFrame:
        """Rows with their variables, and the `score` by which they rank: the lower the better."""
        rows = rows.reset_index(drop=True)
        for name, values in self._set_by_workloads.items():
            fixed = pd.Series(values[rows["place"]])
            rows[name] = fixed.fillna(rows[name]) if name in rows else fixed
        if rows.empty:
            return rows.assign(**dict.fromkeys([*VARIABLES, "score"], np.nan))
        columns = self.columns(rows, **settings)
        rows = rows.assign(**predict_rows(columns, computed(columns.traits)), score=np.nan)
        goals = goal_of_each(columns)
        for goal in set(goals):
            rows["score"] = rows["score"].mask(goals == goal, score(rows, goal))
        return rows


def _unsearched(grid: Grid, options: Options) -> Grid:
    """The grid without the searched parameters, but for stand-ins that keep it valid."""
    values = {name: v for name, v in grid.values.items() if name not in SEARCHED}
    values["gpu"] = np.array(options.of("gpu", ["h100-sxm"])[0], object)
    if any(name.startswith(("prefill_", "kv_transfer")) for name in values):
        values["serving"] = np.array("disaggregated", object)
    if options.of("serving", []) == ["static"]:  # It changes the default arrivals.
        values["serving"] = np.array("static", object)
    return replace(grid, values=values, listed={})
