"""A plan's rows as the user gets them."""

import numpy as np
import pandas as pd

from sweep.grids.columns import Columns, is_set
from sweep.grids.row_shapes import shape_columns
from sweep.inputs.parameters import DISAGGREGATED_ONLY, PARAMETERS
from sweep.inputs.variables import OF_A_PLAN, applicable
from sweep.planning.odds import Odds
from sweep.planning.searched import SEARCHED
from sweep.planning.space import Case, Space

_WHOLE_TYPES = {"switch": "bool", "count": "int64"}
_TYPES_WITH_BLANKS = {"switch": "boolean", "count": "Int64"}
_ADDED = [name for name in OF_A_PLAN if name != "plan_rank"]


def as_table(space: Space, case: Case, odds: Odds | None) -> pd.DataFrame:
    """The parameters and variables of a case's deployments. Without any, it has only headings."""
    columns = space.columns(odds.rows) if odds else case.stand_in
    variables = [*applicable(columns.traits, extras=True), *_ADDED]
    found = odds.rows.assign(**odds.columns()) if odds else pd.DataFrame(columns=variables)
    found = found[[name for name in variables if name in found]].reset_index(drop=True)
    table = table_of(columns, set(space.grid.values).union(*space.grid.workloads.values()), found)
    if case.is_traced:
        table["arrivals"] = "trace"
    if "workload" in case.conditions:
        table.insert(0, "workload", case.conditions["workload"])
    return table.iloc[: len(found)]


def table_of(columns: Columns, given: set[str], found: pd.DataFrame) -> pd.DataFrame:
    """Some points' parameters that were `given` or searched, and then their variables."""
    numbers = {name: np.float32 for name in found if found[name].dtype == float}
    codes = dict.fromkeys(found.columns.intersection(["status", "limited_by", "evidence"]), np.int8)
    parameters = _parameters(columns, given).assign(**shape_columns(columns))
    if "model" in parameters:
        parameters["model"] = parameters["model"].map(columns.definitions.base_of)
    return pd.concat([parameters, found.astype(numbers | codes)], axis=1)


def _parameters(columns: Columns, given: set[str]) -> pd.DataFrame:
    """Each in its own type."""
    stated = {*given, *SEARCHED, "arrivals", "max_batch_size"}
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
