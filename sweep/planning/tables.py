"""A plan's rows as the user gets them: a table to read, and a grid to save."""

from dataclasses import replace

import numpy as np
import pandas as pd

from sweep.evidence.error_bars import ERRORS
from sweep.evidence.variables import evidence_of
from sweep.execution.points import with_prefill_defaults
from sweep.grids.columns import Columns, as_column, is_set
from sweep.grids.grid import Grid
from sweep.inputs.parameters import DISAGGREGATED_ONLY, PARAMETERS
from sweep.inputs.variables import applicable
from sweep.planning.candidates import SEARCHED, crossed
from sweep.planning.space import Space

LIGHTER = (0.8, 0.6, 0.4, 0.25, 0.1)
"""A saved plan has its best deployments at these shares of their batch too, for tighter SLOs."""

_WHOLE_TYPES = {"switch": "bool", "count": "int64"}
_TYPES_WITH_BLANKS = {"switch": "boolean", "count": "Int64"}


def as_table(space: Space, rows: pd.DataFrame, columns: Columns) -> pd.DataFrame:
    """The parameters, variables and error bars of `rows`, whose points are `columns`.

    If there are no rows, `columns` is a stand-in, which gives the empty table its headings.
    """
    variables = [name for name in applicable(columns.traits, True) if name in rows]
    parts = [
        _parameters(space, columns).iloc[: len(rows)],
        rows[variables].reset_index(drop=True),
        evidence_of(columns).iloc[: len(rows)][list(ERRORS)],
    ]
    return pd.concat(parts, axis=1)


def _parameters(space: Space, columns: Columns) -> pd.DataFrame:
    """Those that were given or searched, each in its own type."""
    stated = {*space.grid.values, *SEARCHED, "arrivals"}.union(*space.grid.workloads.values())
    if (columns["max_load"] != PARAMETERS["max_load"].default).any():
        stated.add("max_load")
    disaggregated = np.broadcast_to(columns["serving"] == "disaggregated", columns.shape)
    table = pd.DataFrame(index=range(columns.shape[0]))
    for name, parameter in PARAMETERS.items():
        if name in stated and columns.uses(name):
            values = np.broadcast_to(columns[name], columns.shape)
            applies = is_set(values) & (disaggregated | (name not in DISAGGREGATED_ONLY))
            table[name] = pd.Series(values).where(applies)
            types = _WHOLE_TYPES if applies.all() else _TYPES_WITH_BLANKS
            if parameter.kind in types:
                table[name] = table[name].astype(types[parameter.kind])
    return table


def as_grid(space: Space, leaders: pd.DataFrame, others: pd.DataFrame) -> Grid:
    """Every deployment that was tried, under every condition, with the leaders first."""
    names, rows = list(SEARCHED), pd.concat([leaders, others])
    if space.base["max_load"].size == 1:
        names.append("max_load")
    if not space.base.uses("max_batch_size") and not space.base.uses("batch_size"):
        best = crossed(leaders.groupby(["case", "gpu", "serving"]).head(1), "share", LIGHTER)
        lighter = best.assign(max_batch_size=np.ceil(best["concurrency"] * best["share"]))
        rows = pd.concat([rows, lighter])
        names.append("max_batch_size")
    rows = with_prefill_defaults(rows[names].drop_duplicates())
    if not (rows["serving"] == "disaggregated").any():
        names = [name for name in names if name not in DISAGGREGATED_ONLY]

    listed = {name: as_column(name, rows[name]) for name in names}
    values = {name: v for name, v in space.grid.values.items() if name not in listed}
    workloads = {
        label: {name: v for name, v in table.items() if name not in listed}
        for label, table in space.grid.workloads.items()
    }
    return replace(space.grid, values=values, listed=listed, workloads=workloads)
