"""What a plan searches in: the user's grid, and tables of candidates placed in it.

A table has a row for each candidate and a column for each searched parameter. Two more columns
tie a row to the grid of all that is not searched: `place` is its point there, and `case` numbers
its combination of conditions. Each case gets a ranking of its own.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sweep.evidence.coverage import never_measured
from sweep.execution.gather import predict_rows
from sweep.execution.points import listed_prices, prefill_gpus
from sweep.grids.columns import Columns, as_column, is_set
from sweep.grids.grid import Grid
from sweep.inputs.errors import InputError
from sweep.inputs.variables import VARIABLES, computed
from sweep.planning.candidates import Options
from sweep.planning.searched import SEARCHED, WORKERS
from sweep.results.ranking import goal_of_each, score
from sweep.results.selection import is_condition

ROOM = ("max_load", "max_batch_size")
"""The parameters by which a row's replicas are given less load than the formulas allow."""


class Case(NamedTuple):
    """One combination of conditions."""

    number: int
    conditions: dict[str, Any]  # the values of those that are swept
    stand_in: Columns  # a point with them
    goal: str
    is_traced: bool  # its requests come at a trace's own times

    @property
    def is_sized(self) -> bool:
        """Whether it has a load that any number of replicas can be evaluated at."""
        point = self.stand_in.row()
        return point["users"] > 0 or (point["request_rate"] > 0 and point["arrivals"] == "poisson")


class Space:
    """One plan's grid, divided into the `options` to search and the `places` to search at.

    `traced` has the workloads whose arrivals are a trace's own, as `without_trace_times` gives.
    """

    def __init__(self, grid: Grid, traced: set[str], explore: bool) -> None:
        self.asked, self.traced, self.explore = grid, traced, explore
        self.options = Options(grid, explore)
        self.grid = _unsearched(grid, self.options)
        self.base = self.grid.columns
        if "static" in self.options.of("serving", []) and self.has_poisson_arrivals:
            raise InputError("serving: static batches have no random arrivals. Plan them alone.")
        self.conditions = [name for name in self.grid.sizes if is_condition(name)]
        self.places = self._places()
        self.cases = [self._case(row) for _, row in self.places.drop_duplicates("case").iterrows()]
        self._set_by_workloads = {
            name: self._of_workloads(grid, name)
            for name in SEARCHED
            if any(name in table for table in grid.workloads.values())
        }

    @property
    def has_poisson_arrivals(self) -> bool:
        """Whether any place has them."""
        return "poisson" in self.base.names("arrivals")

    @property
    def fixes_workers(self) -> bool:
        """Whether the user gave counts of workers."""
        return self.options.any_given(WORKERS) or bool(self._set_by_workloads.keys() & WORKERS)

    @cached_property
    def machines(self) -> list[tuple[str, str]]:
        """The pairs of GPU and engine to search."""
        return self.options.machines(self.base.names("price_list"), self.base.uses("price"))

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
                "models_cache": self._at_each_place(self.base.models_cache),
                "kv_heads": [model.kv_heads for model in models],
                **{name: self._at_each_place(self.base[name]) for name in ROOM},
                "prefill_gpu": self._at_each_place(self.base["prefill_gpu"]),
            }
        )

    def _case(self, first: pd.Series) -> Case:
        position = np.unravel_index(first["place"], self.base.shape or (1,))
        point = self.base.listing(np.array([first["place"]]))
        conditions = {
            name: self.grid.values[name][index : index + 1].item()
            for name, index in zip(self.grid.sizes, position, strict=False)
            if name in self.conditions
        }
        workload = conditions.get("workload", np.ravel(self.grid.values.get("workload", ""))[0])
        goal = str(goal_of_each(point)[0])
        return Case(first["case"], conditions, point, goal, workload in self.traced)

    def case_of(self, rows: pd.DataFrame) -> Case:
        """That of some rows which share it."""
        return self.cases[rows["case"].iloc[0]]

    def values_of(self, case: Case) -> dict[str, np.ndarray]:
        """What was asked, as the values of a grid with that one case and no workloads."""
        values = dict(self.asked.values)
        values |= {name: np.array(v, values[name].dtype) for name, v in case.conditions.items()}
        workload = self.asked.workloads.get(values.pop("workload", np.array("")).item(), {})
        return values | {name: as_column(name, value) for name, value in workload.items()}

    def _of_workloads(self, grid: Grid, name: str) -> np.ndarray:
        """At each place, the value that its workload gives a searched parameter, or None."""
        values = [grid.workloads[label].get(name) for label in grid.values["workload"].flat]
        shape = [len(values) if dimension == "workload" else 1 for dimension in self.grid.sizes]
        return self._at_each_place(np.array(values, object).reshape(shape))

    def columns(self, rows: pd.DataFrame, **settings: Any) -> Columns:
        """The points that rows stand for, with `settings` in place of their own values."""
        own = {name: as_column(name, rows[name]) for name in (*SEARCHED, *ROOM) if name in rows}
        return self.base.listing(rows["place"].to_numpy()).replace(**own | settings)

    def setting(self, rows: pd.DataFrame, name: str) -> np.ndarray:
        """Each row's value of a parameter that is not searched."""
        return self._at_each_place(self.base[name])[rows["place"].to_numpy()]

    def prices(self, rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """For each row, that of a GPU that decodes and that of one that prefills."""
        columns = self.columns(rows)

        def of(names: np.ndarray) -> np.ndarray:
            is_given = is_set(columns["price"]) & (names == columns["gpu"])
            return np.where(is_given, columns["price"], listed_prices(columns, names))

        disaggregated = columns["serving"] == "disaggregated"
        return of(columns["gpu"]), of(
            np.where(disaggregated, prefill_gpus(columns), columns["gpu"])
        )

    def doubts(self, rows: pd.DataFrame) -> np.ndarray:
        """For each row, how many of its traits no measured run of its engine had."""
        masks = never_measured(self.columns(rows)).values() if len(rows) else ()
        return sum(masks, np.zeros(len(rows), int))

    def evaluated(self, rows: pd.DataFrame, **settings: Any) -> pd.DataFrame:
        """Rows with their variables, and the `score` by which they rank: the lower the better."""
        rows = rows.reset_index(drop=True)
        for name, values in self._set_by_workloads.items():
            fixed = pd.Series(values[rows["place"]])
            rows[name] = fixed.fillna(rows[name]) if name in rows else fixed
        if rows.empty:
            return rows.assign(**dict.fromkeys([*VARIABLES, "score"], np.nan))
        columns = self.columns(rows, **settings)
        found = pd.DataFrame(predict_rows(columns, computed(columns.traits)))
        rows = rows.drop(columns=found.columns, errors="ignore").join(found).assign(score=np.nan)
        goals = goal_of_each(columns)
        for goal in set(goals):
            rows["score"] = rows["score"].mask(goals == goal, score(rows, goal))
        gpus = self.base.definitions.gpus
        return rows.assign(per_host=rows["gpu"].map({n: gpu.per_host for n, gpu in gpus.items()}))


def _unsearched(grid: Grid, options: Options) -> Grid:
    """The grid without the searched parameters, but for stand-ins that keep it valid."""
    values = {name: v for name, v in grid.values.items() if name not in SEARCHED}
    values["gpu"] = np.array(options.of("gpu", ["h100-sxm"])[0], object)
    if any(name.startswith(("prefill_", "kv_transfer")) for name in values):
        values["serving"] = np.array("disaggregated", object)
    if options.of("serving", []) == ["static"]:  # It changes the default arrivals.
        values["serving"] = np.array("static", object)
    return replace(grid, values=values, listed={})
