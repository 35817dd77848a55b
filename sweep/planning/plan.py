"""`plan`: from a model and a load to the best deployments."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sweep.deploy.shell import scripts, write_scripts
from sweep.evidence.error_bars import bars_of
from sweep.execution.progress import announced
from sweep.formulas.codes import Status
from sweep.grids.columns import Columns, as_column, is_set
from sweep.grids.grid import Grid, merged_grid
from sweep.inputs.errors import InputError, place, warn
from sweep.inputs.files import PathLike, as_path, check_writable
from sweep.inputs.parameters import LENGTHS, PARAMETERS, SPLIT_ONLY
from sweep.inputs.variables import applicable
from sweep.planning.candidates import LAYOUT, PREFILL, SEARCHED, SWITCHES, crossed
from sweep.planning.confirmation import confirmed
from sweep.planning.obstacles import obstacle
from sweep.planning.search import MACHINE, Search, goals
from sweep.results.reader import GridLike, stored_grid
from sweep.results.run import save
from sweep.results.selection import in_words
from sweep.simulation.simulate import without_trace_times

DEFAULTS = {"input_tokens": 1024, "output_tokens": 256, "tpot_limit": 0.05}
TTFT_DEFAULT, PROMPT_TOKENS_PER_SECOND = 2.0, 4000
"""The default TTFT limit, or for long prompts the time that they take at this rate."""
ERRORS = ["ttft_error", "tpot_error", "throughput_error"]
MAX_PLACES = 200
KEPT = 5
"""Rows for each GPU, engine and serving mode."""
LIGHTER = (0.8, 0.6, 0.4, 0.25, 0.1)
"""A saved plan has its best deployments at these shares of their batch too, for tighter limits."""


def plan(
    grid: GridLike = None,
    *,
    out: PathLike | None = None,
    launch: PathLike | None = None,
    **parameters: Any,
) -> pd.DataFrame:
    """Search every choice that is not given, and return the deployments that work, best first.

    With `request_rate` the best is the cheapest fleet; with only `gpu_budget`, the most load; with
    neither, the least cost per token. Each combination of conditions has its own ranking. `out`
    saves the points searched as a result, less those that the replay ruled out, and `launch` is a
    folder for the best one's scripts. `attrs["notes"]` has the defaults that were assumed, what
    the replay found, and any obstacle.
    """
    planned = make_plan(grid, parameters, out, launch)
    for case in planned.cases:
        if case.obstacle:
            warn(f"No deployment works{f' for {case.title}' * bool(case.title)}. {case.obstacle}")
    return planned.table


@dataclass(frozen=True)
class Case:
    """One combination of conditions."""

    title: str
    goal: str
    table: pd.DataFrame  # its deployments, best first
    columns: Columns  # the same, or one stand-in if there are none
    replay: str
    obstacle: str


@dataclass(frozen=True)
class Plan:
    """All that a search found."""

    cases: list[Case]
    assumed: dict[str, float]
    searched: int
    written: list[Path]

    @property
    def table(self) -> pd.DataFrame:
        """The deployments of every case."""
        tables = [case.table for case in self.cases if len(case.table)] or [self.cases[0].table]
        table = pd.concat(tables, ignore_index=True)
        notes = [f"Assumed: {in_words(self.assumed)}."] * bool(self.assumed)
        for case in self.cases:
            notes += [
                f"{case.title}: {text}".removeprefix(": ")
                for text in (case.replay, case.obstacle)
                if text
            ]
        table.attrs = {"notes": notes}
        return table


def make_plan(source: GridLike, parameters: dict[str, Any], out: Any, launch: Any) -> Plan:
    """`plan`, with what its summary needs."""
    grid, traced = without_trace_times(merged_grid(source, parameters, stored_grid, ["model"])[0])
    if grid.listed:  # A saved plan is searched again, over its machines.
        machines = {name: as_column(name, sorted(set(grid.listed[name]))) for name in MACHINE[1:]}
        grid = replace(grid, values=grid.values | machines, listed={})
    grid, assumed = _with_defaults(grid, bool(traced))
    if np.prod([n for name, n in grid.sizes.items() if name not in SEARCHED]) > MAX_PLACES:
        raise InputError(
            f"plan takes up to {MAX_PLACES} combinations of what it does not search. List fewer."
        )
    search = Search(grid)
    paths = {}
    for name, given in (("out", out), ("launch", launch)):
        if given is not None:
            with place(name):
                paths[name] = as_path(given)
                check_writable(paths[name] / "serve.sh" if name == "launch" else paths[name])
    if "launch" in paths and search.places["case"].nunique() > 1:
        raise InputError(
            "launch: the scripts are for one deployment. Give each condition one value."
        )

    with announced("Searching deployments..."):
        tried = search.run()
    tried = tried.assign(max_load=search.setting(tried, "max_load"))
    decided = [_decide(search, tried, case, traced) for case in np.unique(search.places["case"])]
    cases, leaders, others = zip(*decided, strict=True)

    written = []
    if "out" in paths and any(len(rows) for rows in leaders + others):
        save(_as_grid(search, pd.concat(others), pd.concat(leaders)), paths["out"], None, True)
        written.append(paths["out"])
    if "launch" in paths and len(cases[0].table):
        files = scripts(
            cases[0].columns.listing(np.zeros(1, int)), cases[0].table.iloc[0].to_dict()
        )
        write_scripts(paths["launch"], files)
        written += [paths["launch"] / name for name in files]
    return Plan(list(cases), assumed, len(tried), written)


def _decide(
    search: Search, tried: pd.DataFrame, case: int, traced: set[str]
) -> tuple[Case, pd.DataFrame, pd.DataFrame]:
    """One case, its best rows, and those of its other rows that the replay did not rule out."""
    where = search.places["place"][search.places["case"] == case].iloc[0]
    stand_in, own = search.base.listing(np.array([where])), tried[tried["case"] == case]
    only = np.ravel(search.grid.values.get("workload", ""))[0]
    bursts = _title(search, where).get("workload", only) in traced
    rows = _ranked(own[own["status"] == Status.OK])
    if bursts and rows.empty and len(over := own[own["status"] == Status.OVER_BUDGET]):
        rows = _ranked(over.nsmallest(1, "fleet_gpus"))  # The replay says what it would take.
    if len(rows) and stand_in["arrivals"].item() == "poisson":
        with announced("Replaying the finalists..."):
            ranked, rows = rows, confirmed(search, rows, bursts)
        best = rows["score"].where(rows["status"] == Status.OK).min()
        own = own.drop(ranked.index[(ranked["score"] < best) | bursts])
    working = rows[rows["status"] == Status.OK].groupby(["gpu", "engine", "serving"]).head(KEPT)
    reason = "" if len(working) else obstacle(search, rows if len(rows) else tried, case)
    return _case(search, working, stand_in, where, reason), working, own


def _with_defaults(grid: Grid, traced: bool) -> tuple[Grid, dict[str, float]]:
    """Fill in lengths and limits, where neither the grid nor every workload has them."""
    tables = [
        grid.values | grid.workloads[name] for name in np.ravel(grid.values.get("workload", []))
    ] or [grid.values]
    traces = [grid.definitions.traces[n] for t in tables for n in np.ravel(t.get("trace", []))]
    prompts = [np.max(t.get("input_tokens", 0)) for t in tables] + [t.input_tokens for t in traces]
    ttft = max(TTFT_DEFAULT, float(np.ceil(max(prompts) / PROMPT_TOKENS_PER_SECOND)))
    defaults: dict[str, Any] = DEFAULTS | {"ttft_limit": ttft}
    if (
        traced
        and len(traces) == 1
        and not any("gpu_budget" in t for t in tables)
        and traces[0].request_rate > 0
    ):
        defaults["request_rate"] = round(traces[0].request_rate, 4)
    assumed = {}
    for name, value in defaults.items():
        instead = "trace" if name in LENGTHS else "slo" if name.endswith("_limit") else name
        if not any(instead in table for table in tables) and not all(
            name in table for table in tables
        ):
            assumed[name] = value
    values = {name: np.array(float(value)) for name, value in assumed.items()} | grid.values
    if "percentile" in values and not any("arrivals" in table for table in tables):
        values["arrivals"] = np.array("poisson", object)
    return replace(grid, values=values), assumed


def complexity(rows: pd.DataFrame) -> pd.Series:
    """How much there is to set up and to go wrong."""
    extras = (rows[[*LAYOUT[2:], *SWITCHES, "draft_tokens"]].astype(float) > 0).sum(axis=1)
    return (
        extras
        + 4 * (rows["serving"] == "disaggregated")
        + 2 * (rows["pp"] > 1)
        + 2 * (rows["tp"] > 8)
    )


def _ranked(rows: pd.DataFrame) -> pd.DataFrame:
    """Of equals, the simpler comes first, and then that with more room to grow."""
    rows = rows.assign(score=rows["score"].astype(np.float32), complexity=complexity(rows))
    return rows.sort_values(
        ["score", "complexity", "throughput_per_gpu"], ascending=[True, True, False]
    )


def _title(search: Search, where: int) -> dict[str, Any]:
    """The conditions of a place."""
    at, point = (
        np.unravel_index(where, search.base.shape or (1,)),
        search.base.listing(np.array([where])),
    )
    return {
        name: search.grid.values[name][index] if name == "workload" else point[name].item()
        for name, index in zip(search.grid.sizes, at, strict=False)
        if name in search.conditions
    }


def _case(search: Search, rows: pd.DataFrame, stand_in: Columns, where: int, reason: str) -> Case:
    columns = search.columns(rows) if len(rows) else stand_in
    stated = {
        *search.grid.values,
        *(name for t in search.grid.workloads.values() for name in t),
        *SEARCHED,
        "arrivals",
    }
    stated |= (
        {"max_load"} if (columns["max_load"] != PARAMETERS["max_load"].default).any() else set()
    )
    split = np.broadcast_to(columns["serving"] == "disaggregated", columns.shape)
    table = pd.DataFrame(index=range(columns.shape[0]))
    for name, parameter in PARAMETERS.items():
        values = pd.Series(np.broadcast_to(columns[name], columns.shape))
        if name in stated and is_set(columns[name]).any():
            values = values.where(is_set(values.to_numpy()) & (split | (name not in SPLIT_ONLY)))
            kind = {"switch": "boolean", "count": "Int64"}.get(parameter.kind)
            kind = kind and (
                kind if values.isna().any() else {"boolean": "bool", "Int64": "int64"}[kind]
            )
            table[name] = values.astype(kind) if kind else values
    table = table.iloc[: len(rows)]
    bars = bars_of(columns).iloc[: len(rows)][ERRORS]
    found = rows[[name for name in applicable(columns.traits, True) if name in rows]]
    table = pd.concat([table, found.reset_index(drop=True), bars], axis=1)
    title = _title(search, where)
    if "workload" in title:
        table.insert(0, "workload", title["workload"])
    replay = rows["replay"].iloc[0] if "replay" in rows and len(rows) else ""
    return Case(in_words(title), str(goals(stand_in)[0]), table, columns, replay, reason)


def _as_grid(search: Search, tried: pd.DataFrame, leaders: pd.DataFrame) -> Grid:
    """Every deployment that was tried, under every condition."""
    names = [*SEARCHED, *["max_load"] * (search.base["max_load"].size == 1)]
    best = crossed(leaders.groupby(["case", "gpu", "serving"]).head(1), "share", LIGHTER)
    rows = pd.concat([leaders, tried])
    if not search.base.uses("max_batch_size") and not search.base.uses("batch_size"):
        rows = pd.concat(
            [rows, best.assign(max_batch_size=np.ceil(best["concurrency"] * best["share"]))]
        )
        names.append("max_batch_size")
    rows = rows[names].drop_duplicates()
    for name in PREFILL:
        rows[name] = rows[name].fillna(rows[name.removeprefix("prefill_")])
    if not (rows["serving"] == "disaggregated").any():
        names = [name for name in names if name not in SPLIT_ONLY]
    listed = {name: as_column(name, rows[name]) for name in names}
    values = {name: v for name, v in search.grid.values.items() if name not in listed}
    workloads = {
        label: {n: v for n, v in t.items() if n not in listed}
        for label, t in search.grid.workloads.items()
    }
    return replace(search.grid, values=values, listed=listed, workloads=workloads)
