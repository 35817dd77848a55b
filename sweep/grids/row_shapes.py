"""`architecture` in a table of points: as a column, or as the columns of a result's keys."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from sweep.grids.columns import Columns
from sweep.grids.definitions import Definitions
from sweep.inputs.errors import InputError, as_table, warn
from sweep.inputs.models.shapes import Sizes, amended, read_sizes, split_name
from sweep.inputs.models.spec import ModelSpec
from sweep.inputs.parameters import PARAMETERS
from sweep.inputs.variables import PARAMETER_COUNTS, VARIABLES

_KEY = re.compile(r"""["']?([a-z]\w*[_.-][\w.-]+)["']?\s*[=:]""", re.IGNORECASE)
"""Config keys have several words, unlike the start of a label such as "MoE: 8 experts"."""
MAX_READ = 200
"""The rows that are read to learn which columns their shapes ask for."""


def key_columns(
    frame: pd.DataFrame, models: np.ndarray, defined: Definitions, is_ours: bool
) -> list[str]:
    """Those that amend the model, which only a table from a result has. In any other they are the
    user's own notes."""
    specs = {name: defined.models[name] for name in set(models) - {""}}
    asked = set().union(*(spec.asked for spec in specs.values()))
    has_shapes = is_ours and set(PARAMETER_COUNTS) <= set(frame)
    if has_shapes:
        asked |= _asked_by_shapes(frame, models, specs)
    keys = [title for title in frame if str(title).partition(".")[0] in asked - PARAMETERS.keys()]
    if has_shapes and keys:
        return keys
    if has_shapes and "architecture" not in frame:
        warn("The table has total_params and no size. Keep the columns of its architecture's keys.")
    for key in keys:
        own = pd.Series(models).map({name: spec.keys.get(key) for name, spec in specs.items()})
        stated, true = (pd.to_numeric(v, errors="coerce") for v in (frame[key].values, own.values))
        if (abs(stated - true) > 0).any():
            warn(
                f"The column {key} differs from the model's own, and changes nothing. To amend the "
                f"model, add a column named architecture, with cells such as {key}=32."
            )
    return []


def _asked_by_shapes(
    frame: pd.DataFrame, models: np.ndarray, specs: dict[str, ModelSpec]
) -> set[str]:
    """One key may bring others into play, as `use_sliding_window` does `sliding_window`."""
    asked: set[str] = set()
    titles = [title for title in frame if title not in (*PARAMETERS, *VARIABLES)]
    for position in np.random.default_rng(0).permutation(len(frame))[:MAX_READ]:
        sizes: dict[str, int] = {}
        for title in titles:
            with suppress(InputError):
                sizes |= row_sizes({str(title): frame[title].iloc[position]})
        if models[position]:
            asked |= amended(specs[models[position]], sizes).asked
    return asked


def _cell_as_table(cell: object) -> dict[str, Any]:
    """A dict, or text such as `hidden_size=4096 num_experts=64`. Other text is a label."""
    if isinstance(cell, dict | list):
        return as_table(cell, "hidden_size=4096")
    _, *parts = _KEY.split(str(cell))
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return {key: value.strip(" ,;}'\"") for key, value in pairs}


def row_sizes(cells: dict[str, Any]) -> Sizes:
    """From a row's filled cells under `architecture` and under config keys."""
    table = read_sizes(_cell_as_table(cells.pop("architecture", "")))
    columns = read_sizes(cells)
    for key in table.keys() & columns.keys():
        if not np.array_equal(np.asarray(table[key]), np.asarray(columns[key])):
            raise InputError(f"{key}: its own column has another value. Remove one of the two.")
    sizes = {key: values for key, values in (columns | table).items() if values is not None}
    if lists := [key for key, values in sizes.items() if values.ndim]:
        raise InputError(f"{lists[0]}: a row takes one value. Put several in several rows.")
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
