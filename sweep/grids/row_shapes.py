"""`architecture` in a table of points: as a column, or as the columns of a result's keys."""

import re
from typing import Any

import numpy as np
import pandas as pd

from sweep.grids.columns import Columns
from sweep.grids.definitions import Definitions
from sweep.inputs.errors import InputError, warn
from sweep.inputs.models.shapes import Sizes, read_sizes, split_name
from sweep.inputs.parameters import PARAMETERS
from sweep.inputs.variables import PARAMETER_COUNTS

_SETTING = re.compile(r"([\w.]+)\s*=\s*(\w+)[,;\s]*")


def key_columns(
    frame: pd.DataFrame, models: np.ndarray, defined: Definitions, is_ours: bool
) -> list[str]:
    """Those that amend the model, which only a table from a result has. In any other they are the
    user's own notes."""
    specs = {name: defined.models[name] for name in set(models) - {""}}
    asked = set().union(*(spec.asked for spec in specs.values())) - PARAMETERS.keys()
    keys = [title for title in frame if str(title).partition(".")[0] in asked]
    if is_ours and set(PARAMETER_COUNTS) <= set(frame):
        return keys
    for key in keys:
        own = pd.Series(models).map({name: spec.keys.get(key) for name, spec in specs.items()})
        stated, true = (pd.to_numeric(v, errors="coerce") for v in (frame[key].values, own.values))
        if (abs(stated - true) > 0).any():
            warn(
                f"The column {key} differs from the model's own, and changes nothing. To amend the "
                f"model, add a column named architecture, with cells such as {key}=32."
            )
    return []


def row_sizes(cells: dict[str, Any]) -> Sizes:
    """From a row's filled cells under `architecture` and under config keys."""
    table = cells.pop("architecture", {})
    if not isinstance(table, dict):  # Text of any other form is a label, such as "MoE".
        is_settings = not _SETTING.sub("", str(table)).strip()
        table = dict(_SETTING.findall(str(table))) if is_settings else {}
    sizes = {key: values for key, values in read_sizes(cells | table).items() if values is not None}
    for key in (key for key, values in sizes.items() if values.ndim):
        raise InputError(f"{key}: a row takes one value. Put several in several rows.")
    return {key: values.item() for key, values in sizes.items()}


def shape_columns(columns: Columns) -> dict[str, np.ndarray]:
    """The keys and the parameter counts of a list's shapes; none if it has no shape."""
    defined, names = columns.definitions, np.broadcast_to(columns["model"], columns.shape)
    if defined.shapes.keys().isdisjoint(names):
        return {}
    table = pd.DataFrame(
        {**split_name(name)[1], **defined.models[name].parameter_counts()} for name in names
    )
    order = [*table.columns.drop(list(PARAMETER_COUNTS)), *PARAMETER_COUNTS]
    return {title: table[title].to_numpy() for title in order}
