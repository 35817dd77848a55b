"""Tables as CSV or JSON, in base units."""

import csv
import io
import json
import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sweep.inputs.parameters import MAX_COUNT, PARAMETERS
from sweep.inputs.values import read_value
from sweep.inputs.variables import VARIABLES, unit_of

if TYPE_CHECKING:
    import pandas as pd


def form_of(path: Path) -> str:
    """The form of table that a file's name asks for, if any."""
    return {".csv": "csv", ".json": "json"}.get(path.suffix.lower(), "")


def with_flag_names(table: "pd.DataFrame") -> "pd.DataFrame":
    """The table with `status` and `limited_by` in words."""
    coded = [
        n
        for n in table.columns
        if n in VARIABLES and VARIABLES[n].flags and table[n].dtype.kind in "iu"
    ]
    return table.assign(
        **{name: table[name].map(dict(enumerate(VARIABLES[name].flags))) for name in coded}
    )


def cells_of(frame: "pd.DataFrame") -> tuple[list[str], list[list[Any]]]:
    """The names and the rows, with codes in words and no more digits than a float32 has."""
    single = {n: frame[n].astype(str).astype(float) for n in frame if frame[n].dtype == "float32"}
    typed = [n for n in frame if n in PARAMETERS and frame[n].dtype.kind == "O"]
    numbers = {n: frame[n].astype(object).map(partial(_in_base_units, n)) for n in typed}
    frame = with_flag_names(frame.assign(**single, **numbers)).astype(object)
    return list(frame.columns), frame.where(frame.notna(), None).to_numpy().tolist()


def _in_base_units(name: str, cell: Any) -> Any:
    """A user's `30 ms` as 0.03. Words such as `max` stay."""
    if PARAMETERS[name].is_text or not (isinstance(cell, str) and re.match(r"\s*[\d.]", cell)):
        return cell
    value = read_value(PARAMETERS[name], cell)
    return int(value) if value.is_integer() and abs(value) < MAX_COUNT else value


def table_text(
    form: str,
    names: Sequence[str],
    rows: Sequence[Sequence[Any]],
    units: Mapping[str, str] = {},
    **facts: Any,
) -> str:
    """`units` are those of the columns that are no parameter or variable. JSON carries `facts`."""
    stated = {n: units.get(n) or unit_of(re.sub("^(measured|predicted)_", "", n)) for n in names}
    stated = {name: unit for name, unit in stated.items() if unit != "1"}
    rows = [[_plain(cell) for cell in row] for row in rows]
    if form == "json":
        records = [dict(zip(names, row, strict=True)) for row in rows]
        document = {"units": stated, "rows": records, **facts}
        return json.dumps(document, indent=1, ensure_ascii=False, default=str) + "\n"
    buffer = io.StringIO()
    header = [f"{name} [{stated[name]}]" if name in stated else name for name in names]
    csv.writer(buffer, lineterminator="\n").writerows(map(_inert, row) for row in [header, *rows])
    return buffer.getvalue()


def _plain(cell: Any) -> Any:
    """JSON has neither NaN nor infinity, which here is a limit of none."""
    if isinstance(cell, float) and not math.isfinite(cell):
        return None if math.isnan(cell) else "none"
    return cell


def _inert(cell: Any) -> Any:
    """Keep a spreadsheet from running a user's text as a formula."""
    risky = (
        isinstance(cell, str)
        and re.match(r"\s*[=+@-]|[\t\r]", cell)
        and not re.fullmatch(r"[-+][\d.]*", cell)
    )
    return f"'{cell}" if risky else cell
