"""`plan`: from a model and a load to the best deployments."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sweep.deploy.folder import TARGETS, LaunchFolder
from sweep.execution.progress import announced
from sweep.formulas.codes import Status
from sweep.grids.columns import Columns, as_column
from sweep.grids.grid import Grid, merged_grid
from sweep.inputs.errors import InputError, choose, place, warn
from sweep.inputs.files import PathLike, as_path
from sweep.inputs.outputs import check_writable, protecting_inputs, replacing
from sweep.planning.candidates import SEARCHED
from sweep.planning.confirmation import confirmed
from sweep.planning.defaults import with_defaults
from sweep.planning.obstacles import obstacle
from sweep.planning.search import Searched, search
from sweep.planning.space import Space
from sweep.planning.tables import as_grid, as_table
from sweep.results.export import cells_of, form_of, table_text
from sweep.results.ranking import goal_of_each, ranked
from sweep.results.reader import GridLike, stored_grid
from sweep.results.run import save
from sweep.results.selection import in_words
from sweep.simulation.simulate import without_trace_times

MAX_PLACES = 200
KEPT = 5
"""Rows for each GPU, engine and serving mode."""


@protecting_inputs()
def plan(
    grid: GridLike = None,
    *,
    out: PathLike | None = None,
    launch: PathLike | None = None,
    target: str = "shell",
    **parameters: Any,
) -> pd.DataFrame:
    """Search every choice that is not given, and return the deployments that work, best first.

    With `request_rate` the best is the cheapest fleet; with only `gpu_budget`, the most load; with
    neither, the least cost per token. Each combination of conditions has its own ranking.

    Args:
        grid: A grid file, a mapping of parameters, or a saved plan to search again.
        out: A netCDF file for the points searched, less those that the simulation ruled out; or a
            CSV or JSON file for the table.
        launch: A folder for the launch files of the best deployment.
        target: What they are for: "shell", "compose" or "kubernetes".
        **parameters: Values or lists that override the grid's. Only `model` is required.

    Returns:
        A row for each deployment. `attrs["notes"]` has the defaults that were assumed, what the
        simulation found, and any obstacle.
    """
    planned = make_plan(grid, parameters, out, launch, target)
    for case in planned.cases:
        if case.obstacle:
            where = f" for {case.title}" if case.title else ""
            warn(f"No deployment works{where}. {case.obstacle}")
    return planned.table


@dataclass(frozen=True)
class Case:
    """One combination of conditions."""

    title: str
    goal: str
    table: pd.DataFrame  # its deployments, best first
    columns: Columns  # the same, or one stand-in if there are none
    verdict: str  # the simulation's, on the best
    obstacle: str


@dataclass(frozen=True)
class Plan:
    """All that a search found."""

    cases: list[Case]
    assumed: dict[str, float]
    searched: int
    written: list[Path]

    @property
    def assumptions(self) -> list[str]:
        """A note on the defaults that were used, if any were."""
        return [f"Assumed: {in_words(self.assumed)}."] if self.assumed else []

    @property
    def table(self) -> pd.DataFrame:
        """The deployments of every case."""
        tables = [case.table for case in self.cases if len(case.table)] or [self.cases[0].table]
        table = pd.concat(tables, ignore_index=True)
        findings = [
            f"{case.title}: {text}" if case.title else text
            for case in self.cases
            for text in (case.verdict, case.obstacle)
            if text
        ]
        table.attrs = {"notes": self.assumptions + findings}
        return table


class _Decision(NamedTuple):
    case: Case
    leaders: pd.DataFrame  # the rows of its table
    others: pd.DataFrame  # all that were tried, less those that the simulation ruled out


def make_plan(
    source: GridLike, parameters: dict[str, Any], out: Any, launch: Any, target: Any
) -> Plan:
    """`plan`, with what its summary needs."""
    grid, traced = without_trace_times(merged_grid(source, parameters, stored_grid, ["model"])[0])
    grid, assumed = with_defaults(_reopened(grid), bool(traced))
    if math.prod(n for name, n in grid.sizes.items() if name not in SEARCHED) > MAX_PLACES:
        raise InputError(
            f"plan takes up to {MAX_PLACES} combinations of what it does not search. List fewer."
        )
    space = Space(grid)
    if space.base.uses("replicas"):
        raise InputError("replicas: plan finds their number. Bound the fleet with gpu_budget.")
    if out is not None:
        with place("out"):
            check_writable(out := as_path(out))
    folder = _launch_folder(space, launch, target)

    with announced("Searching deployments..."):
        searched = search(space)
    decisions = [_decide(space, searched, case, traced) for case in np.unique(space.places["case"])]
    cases, leaders, others = zip(*decisions, strict=True)

    planned = Plan(list(cases), assumed, len(searched.tried), written=[])
    files = {}
    if folder and len(cases[0].table):
        best = cases[0].columns.listing(np.zeros(1, int))
        files = folder.files(best, cases[0].table.iloc[0].to_dict(), bool(traced))
    if out and form_of(out):
        text = table_text(
            form_of(out), *cells_of(planned.table), notes=planned.table.attrs["notes"]
        )
        with replacing(out) as scratch:
            scratch.write_text(text, encoding="utf-8")
        planned.written.append(out)
    elif out and any(len(rows) for rows in leaders + others):
        save(as_grid(space, pd.concat(leaders), pd.concat(others)), out, None, True)
        planned.written.append(out)
    if folder:
        planned.written.extend(folder.write(files))
    return planned


def _reopened(grid: Grid) -> Grid:
    """A saved plan lists deployments. It is searched again, over their GPUs and engines."""
    if not grid.listed:
        return grid
    machines = {name: as_column(name, sorted(set(grid.listed[name]))) for name in ("gpu", "engine")}
    return replace(grid, values=grid.values | machines, listed={})


def _launch_folder(space: Space, launch: Any, target: Any) -> LaunchFolder | None:
    with place("target"):
        target = choose(target, TARGETS, "target")
        if launch is None and target != "shell":
            raise InputError(f"the files for {target} need a folder. Name one with launch.")
    if launch is None:
        return None
    with place("launch"):
        folder = LaunchFolder(as_path(launch), target)
        if space.places["case"].nunique() > 1:
            raise InputError("the files are for one deployment. Give each condition one value.")
    folder.refuse_foreign()
    return folder


def _decide(space: Space, searched: Searched, case: int, traced: set[str]) -> _Decision:
    """Rank one case's deployments, and under Poisson arrivals have the simulation check them."""
    first_place = space.places["place"][space.places["case"] == case].iloc[0]
    stand_in = space.base.listing(np.array([first_place]))
    conditions, goal = _conditions(space, first_place), str(goal_of_each(stand_in)[0])
    only_workload = np.ravel(space.grid.values.get("workload", ""))[0]
    bursts = conditions.get("workload", only_workload) in traced

    tried, refused = (rows[rows["case"] == case] for rows in searched)
    others = tried = tried.assign(max_load=space.setting(tried, "max_load"))
    rows = ranked(tried[tried["status"] == Status.OK], goal) if len(tried) else tried
    over_budget = tried[tried["status"] == Status.OVER_BUDGET]
    if bursts and rows.empty and len(over_budget):
        rows = over_budget.nsmallest(1, "fleet_gpus")  # The simulation says what it would take.
    if len(rows) and stand_in["arrivals"].item() == "poisson":
        with announced("Simulating the finalists..."):
            predicted, rows = rows, confirmed(space, rows, bursts)
        best_score = rows["score"].where(rows["status"] == Status.OK).min()
        others = tried.drop(predicted.index[(predicted["score"] < best_score) | bursts])

    leaders = rows[rows["status"] == Status.OK].groupby(["gpu", "engine", "serving"]).head(KEPT)
    if len(leaders):
        columns, reason = space.columns(leaders), ""
        verdict = leaders["verdict"].iloc[0] if "verdict" in leaders else ""
    else:
        columns, verdict = stand_in, ""
        reason = obstacle(space, rows if len(rows) else tried, refused)
    table = as_table(space, leaders, columns)
    if "workload" in conditions:
        table.insert(0, "workload", conditions["workload"])
    return _Decision(
        Case(in_words(conditions), goal, table, columns, verdict, reason), leaders, others
    )


def _conditions(space: Space, where: int) -> dict[str, Any]:
    """The values of the swept conditions at a place."""
    position = np.unravel_index(where, space.base.shape or (1,))
    point = space.base.listing(np.array([where]))
    return {
        name: space.grid.values[name][index] if name == "workload" else point[name].item()
        for name, index in zip(space.grid.sizes, position, strict=False)
        if name in space.conditions
    }
