"""A plan as a netCDF result, and the question that a saved one answered.

It has the deployments that are listed, with their figures and their ranks, and the others that were
tried. The attribute `plan` says what was asked, as far as the grid does not.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sweep.evidence.error_bars import ERRORS
from sweep.execution.points import with_prefill_defaults
from sweep.formulas.codes import Status
from sweep.grids.columns import as_column
from sweep.grids.grid import DEPLOYMENT, Grid, restored
from sweep.inputs.errors import InputError
from sweep.inputs.models.sources import local_path
from sweep.inputs.outputs import replacing
from sweep.inputs.parameters import DISAGGREGATED_ONLY
from sweep.inputs.variables import OF_A_PLAN, applicable, attributes
from sweep.planning.decision import Decision
from sweep.planning.fleets import copies
from sweep.planning.searched import SEARCHED
from sweep.planning.space import ROOM, Space
from sweep.results.lock import NETCDF
from sweep.results.reader import open_lazily
from sweep.results.recorded import grid_of
from sweep.results.run import compute

MAX_RANKED = 5000
"""Over all cases, since each deployment is stored under the conditions of each."""


def save(space: Space, tried: pd.DataFrame, decisions: list[Decision], path: Path) -> None:
    """Write the plan, whose cases came to `decisions`."""
    listed = [_ranked(space, decision, MAX_RANKED // len(decisions)) for decision in decisions]
    rows = pd.concat([*listed, *_others(space, tried, decisions)], ignore_index=True)
    grid, numbers = _as_grid(space, rows)
    extras = [
        "kv_capacity",
        "evidence",
        *(["cache_hit_rate"] if grid.columns.models_cache.any() else []),
        *(["utilization"] if "load" in grid.columns.traits else []),
    ]
    result = compute(replace(grid, outputs=(*applicable(grid.columns.traits), *extras)))

    ranked = rows.assign(deployment=numbers)[rows["plan_rank"].notna()]
    cells = ranked["place"].to_numpy(int) * result.sizes[DEPLOYMENT] + ranked["deployment"]
    at = np.unravel_index(cells, result["status"].shape)
    for name in (*ERRORS, *OF_A_PLAN):
        empty = np.full(result["status"].shape, np.nan, np.float32)
        result[name] = (result["status"].dims, empty, attributes(name))
    for name in ("ttft", "tpot", "latency", *ERRORS, *OF_A_PLAN) if len(ranked) else ():
        result[name].values[at] = ranked[name].to_numpy(float)
    result = result.assign_coords(arrivals=_arrivals(space, result))
    result.attrs["plan"] = json.dumps(_question(space), ensure_ascii=False)
    with (
        replacing(path) as scratch,
        NETCDF,  # `to_netcdf` would wait for this lock for ever.
        xr.backends.NetCDF4DataStore.open(scratch, "w", lock=NETCDF) as store,
    ):
        result.dump_to_store(store)


def _ranked(space: Space, decision: Decision, most: int) -> pd.DataFrame:
    if decision.odds is None:
        return pd.DataFrame(columns=list(OF_A_PLAN), dtype=float)
    rows = decision.odds.rows.assign(**decision.odds.columns())
    fleet = copies(rows) if space.case_of(rows).is_sized else np.nan
    return rows.assign(plan_rank=np.arange(len(rows)), fleet=fleet).head(most)


def _others(space: Space, tried: pd.DataFrame, decisions: list[Decision]) -> list[pd.DataFrame]:
    """Those that cost more than one that is listed, or if none is, those that do not work. The
    formulas say nothing of a trace's bursts, so there none that works is added."""
    failed = [number for number, decision in enumerate(decisions) if decision.odds is None]
    parts = [tried[tried["case"].isin(failed) & (tried["status"] != Status.OK)]]
    for decision in decisions:
        odds, admitted = decision.odds, decision.admitted
        if odds and not space.case_of(admitted).is_traced:
            parts.append(admitted[admitted["score"] > odds.rows["score"].min()])
    return parts


def _as_grid(space: Space, rows: pd.DataFrame) -> tuple[Grid, np.ndarray]:
    """Every deployment under every condition, and the number of each row's deployment."""
    rows = rows.assign(replicas=rows.get("fleet", np.nan))
    names = [*SEARCHED, *(n for n in ROOM if space.base[n].size == 1)]
    with_load = [case for case in space.cases if case.goal == "fleet_cost_per_hour"]
    if with_load and all(case.is_sized for case in with_load):
        names.append("replicas")
    numbers = rows.groupby(names, dropna=False, sort=False).ngroup().to_numpy()
    rows = with_prefill_defaults(rows[names].drop_duplicates())
    if not (rows["serving"] == "disaggregated").any():
        names = [name for name in names if name not in DISAGGREGATED_ONLY]

    if rows["host_cache"].isna().all():
        names.remove("host_cache")
    listed = {name: as_column(name, rows[name]) for name in names}
    values = {name: v for name, v in space.grid.values.items() if name not in listed}
    workloads = {
        label: {name: v for name, v in table.items() if name not in listed}
        for label, table in space.grid.workloads.items()
    }
    return replace(space.grid, values=values, listed=listed, workloads=workloads), numbers


def _arrivals(space: Space, result: xr.Dataset) -> xr.DataArray:
    """The coordinate, which says `trace` where the trace's own times were simulated."""
    if not space.traced:
        return result["arrivals"]
    labels = result["workload"] if "workload" in result.coords else xr.DataArray("")
    arrivals = xr.where(labels.isin(list(space.traced)), "trace", result["arrivals"])
    return arrivals.reset_coords(drop=True).assign_attrs(result["arrivals"].attrs)


def _question(space: Space) -> dict[str, Any]:
    """The stored deployments take the place of these values."""
    asked, names = space.asked.settings_record(), (*SEARCHED, *ROOM)
    files = space.asked.definitions.trace_files
    return {
        "explore": space.explore,
        "traced": sorted(space.traced),
        "given": {name: v for name, v in asked["parameters"].items() if name in names},
        "workloads": asked["workloads"],
        "trace_files": {name: str(path.resolve()) for name, path in files.items()},
        "trace_columns": space.asked.definitions.trace_columns,
    }


class Reopened:
    """Reads the grid of a result. That of a saved plan is the one that it searched."""

    def __init__(self) -> None:
        self.explore = False

    def grid(self, source: Path | xr.Dataset) -> Grid:
        """As `reader.stored_grid`."""
        if not isinstance(source, xr.Dataset):
            with open_lazily(source) as result:
                return self.grid(result)
        grid = grid_of(source)
        if not grid.listed:
            if "plan" in source.attrs:  # One deployment of it, whose fleet is to be found again.
                grid.values.pop("replicas", None)
            return grid
        if "plan" not in source.attrs:  # An earlier release's says only what it had tried.
            tried = {n: as_column(n, sorted(set(grid.listed[n]))) for n in ("gpu", "engine")}
            return replace(grid, values=grid.values | tried, listed={})
        try:
            return self._as_asked(grid, json.loads(source.attrs["plan"]))
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError):
            raise InputError(
                "the question that this plan records is damaged. Plan again."
            ) from None

    def _as_asked(self, grid: Grid, question: dict[str, Any]) -> Grid:
        self.explore = bool(question["explore"])
        given = {n: restored(n, np.array(v, object)) for n, v in question["given"].items()}
        grid = replace(grid, values=grid.values | given, listed={}, outputs=None)
        for label, table in question["workloads"].items():
            own = {name: restored(name, np.array(v, object))[()] for name, v in table.items()}
            traced = {"arrivals": "trace"} if label in question["traced"] else {}
            grid.workloads[label] = own | traced
        if "" in question["traced"]:
            grid.values["arrivals"] = np.array("trace", object)
        grid.definitions.trace_columns = question["trace_columns"]
        for name, stored in question["trace_files"].items():
            # Without its file a trace still has its lengths, which serve random arrivals.
            if path := local_path(stored, Path()) or local_path(name, Path()):
                grid.definitions.read_trace(name, path)
        return grid
