"""Tables with one point in each row, from a DataFrame, dicts or a CSV or Excel file."""

import difflib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from sweep.grids.columns import Columns, as_column, blank, complete, coordinate
from sweep.grids.grid import Grid, read_one
from sweep.grids.row_shapes import key_columns, row_sizes, shape_columns
from sweep.grids.shapes import check_shapes
from sweep.inputs.errors import InputError, find, place, quote
from sweep.inputs.files import PathLike, as_path
from sweep.inputs.parameters import FLEET, LENGTHS, PARAMETERS, REQUIRED
from sweep.inputs.sheets import BLANKS, find_header, read_rows, sheet_text, split_unit
from sweep.inputs.units import AS_TYPED, decimal_mark, plain_number
from sweep.inputs.variables import STATUS, VARIABLES

TableLike: TypeAlias = pd.DataFrame | PathLike | Iterable[Mapping[str, Any]] | Mapping[str, Any]

MEASURED: tuple[str, ...] = ("measured_ttft", "measured_tpot", "measured_throughput")
MEASURED += ("measured_energy_per_token", "measured_ttft_p99", "measured_tpot_p99")
KNOWN = (*PARAMETERS, *MEASURED, "exclude")
NUMERIC = (*(name for name, parameter in PARAMETERS.items() if not parameter.is_text), *MEASURED)
TYPO = 0.86
"""A column's name that is so like a known one is taken for a slip."""
_LOOKS_MEANT = re.compile(
    r"(?i)engine_version|(predicted|error)_.*|measured_.*_(p[\d._]+|median|mean|std|min|max)"
)


class Places(dict):
    """Where each row stands in its file. pandas copies `attrs` at every turn, so this is shared."""

    def __deepcopy__(self, _: object) -> "Places":
        return self


def read_table(table: TableLike) -> pd.DataFrame:
    """The table with its known columns in their proper spelling. `attrs` say where it came from."""
    if isinstance(table, str) or hasattr(table, "__fspath__"):
        path = as_path(table)
        return table_in(sheet_text(path), path)
    try:
        frame = pd.DataFrame(table).copy()
    except (TypeError, ValueError):
        raise InputError(
            f"table: expected a DataFrame, a list of dicts or a CSV file, not {quote(table)}."
        ) from None
    if not len(frame):
        raise InputError("table: it has no rows. Give at least one.")
    titles = [split_unit(t, KNOWN) if isinstance(t, str) else (t, "") for t in frame.columns]
    frame.columns = _header([name for name, _ in titles])
    for name, (_, unit) in zip(frame.columns, titles, strict=True):
        if unit and name in NUMERIC:
            cells = (None if is_empty(cell) else str(cell) for cell in frame[name])
            with place(name):
                frame[name] = [cell and plain_number(cell, ".", unit, False) for cell in cells]
    return frame


def table_in(text: str, path: Path) -> pd.DataFrame:
    """`read_table` for a file that has been read already, which a pipe can be only once."""
    with place(path):
        return _from_csv(text, path)


def _header(names: list[Any]) -> list[Any]:
    header = [find(name, (*KNOWN, "architecture")) or name for name in names]
    for name in header:
        if header.count(name) > 1:
            raise InputError(f"the column {quote(name)} is there twice. Remove one.")
        if name in KNOWN or find(name, VARIABLES) or _LOOKS_MEANT.fullmatch(str(name)):
            continue
        if nearest := difflib.get_close_matches(str(name).lower(), KNOWN, 1, TYPO):
            raise InputError(
                f'no column is named {quote(name)}. Did you mean "{nearest[0]}"? If it is your '
                "own, give it a less similar name."
            )
    return header


def _from_csv(text: str, path: Path) -> pd.DataFrame:
    lines = text.split("\n")
    cure = "Name the columns as the parameters: model, gpu, input_tokens, output_tokens and so on."
    first, delimiter = find_header(lines, KNOWN, cure)
    rows = read_rows(lines, first, delimiter)
    titles = rows.pop(min(rows))
    names, units = zip(*(split_unit(title, (*KNOWN, *VARIABLES)) for title in titles), strict=True)

    def is_comment(row: list[str]) -> bool:
        """A column of the user's own may have a label such as `#1`, in a row that is filled in."""
        whole = len(row) >= len(names) or sum(map(bool, row)) > len(names) / 2
        filled = any(row[1:]) and (whole or row[0][1:2].isdigit())
        return row[0].startswith("#") and not (
            filled and not find(names[0], (*PARAMETERS, *MEASURED))
        )

    rows = {n: row for n, row in rows.items() if any(row) and row != titles and not is_comment(row)}
    for line, row in rows.items():
        if any(row[len(names) :]):
            raise InputError(
                f"line {line}: it has {len(row)} cells under {len(names)} columns. Put a cell that "
                f"contains {quote(delimiter)} in quotes."
            )
        row[:] = (row + [""] * len(names))[: len(names)]
    if not rows:
        raise InputError("there are no rows under the header. Give at least one.")

    kept = [n for n, name in enumerate(names) if name or any(row[n] for row in rows.values())]
    header = dict(zip(kept, _header([names[n] or f"column_{n + 1}" for n in kept]), strict=True))
    numeric = [n for n, name in header.items() if name in NUMERIC]
    mark = decimal_mark((row[n] for row in rows.values() for n in numeric), delimiter)
    frame = pd.DataFrame(
        {
            name: _cells(name, {line: row[n] for line, row in rows.items()}, units[n], mark)
            for n, name in header.items()
        }
    )
    places = Places(enumerate(f"{path}: line {line}" for line in rows))
    frame.attrs = {"folder": str(path.parent), "places": places}
    return frame


def _cells(name: str, cells: dict[int, str], unit: str, mark: str) -> list[Any]:
    """A column, from its cells by line."""
    whole = name in PARAMETERS and PARAMETERS[name].kind == "count"
    read: dict[str, Any] = {}
    for line, cell in cells.items():
        if cell in read:
            continue
        if not cell or (name in KNOWN and cell.lower() in BLANKS):
            read[cell] = None
        elif name not in NUMERIC:
            read[cell] = cell
        elif cell.lower() in ("true", "false"):
            read[cell] = cell.lower() == "true"
        else:
            with place(f"line {line}: {name}"):
                read[cell] = plain_number(
                    cell,
                    mark,
                    unit,
                    whole or (name == "batch_size" and "," in cell and mark == AS_TYPED),
                )
    return [read[cell] for cell in cells.values()]


def _is_our_output(frame: pd.DataFrame) -> bool:
    codes = {*STATUS, *map(str, range(len(STATUS)))}
    results = [c for c in frame if c in VARIABLES or str(c).startswith("predicted_")]
    own = "status" in frame and set(frame["status"].astype(str)) <= codes
    return own and (set(results) != {"status", "concurrency"} or frame["status"].dtype == np.int8)


def _has_sized_fleets(frame: pd.DataFrame) -> bool:
    """Whether its `replicas` are the variable, which we write after `status`, and so no input."""
    titles = list(frame.columns)
    if "replicas" not in titles or not _is_our_output(frame):
        return False
    replicas = frame["replicas"]
    as_written = replicas.dtype == np.float32 or (
        "fleet_gpus" in titles and replicas.dtype == float
    )
    return as_written and titles.index("replicas") > titles.index("status")


def _planned_fleets(frame: pd.DataFrame, given: dict[str, np.ndarray]) -> np.ndarray:
    """The parameter `replicas` that gives a plan's rows again, where they are at a given load."""
    users, rate, workers = (
        given.get(n, np.nan) for n in ("users", "request_rate", "decode_workers")
    )
    is_loaded = (users > 0) | ((rate > 0) & (given["arrivals"] == "poisson"))
    decoders = pd.to_numeric(frame["replicas"], errors="coerce").to_numpy(float)
    return np.where(is_loaded, decoders / np.nan_to_num(workers, nan=1), np.nan)


def refuse_overwriting(frame: pd.DataFrame, names: Iterable[str] = VARIABLES) -> None:
    """A column that has a variable's name would be ignored and then replaced, unless it is ours."""
    for title in () if _is_our_output(frame) else frame.columns:
        if (name := find(title, names)) and name not in PARAMETERS:
            meant = "batch_size" if name == "concurrency" else f"measured_{name}"
            cure = f"Name it {meant}" if meant in KNOWN else "Give it another name"
            raise InputError(
                f"the column {quote(title)} is a result of sweep, and no input. {cure}."
            )


def row_place(frame: pd.DataFrame, position: int) -> str:
    """Where a row stands, for a message."""
    label = frame.index[position]
    return str(frame.attrs.get("places", {}).get(label, f"row {label}"))


def is_empty(cell: object) -> bool:
    """Whether a cell holds nothing."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell is pd.NA or (isinstance(cell, float | np.floating) and cell != cell)


def table_columns(frame: pd.DataFrame, parameters: Mapping[str, Any]) -> tuple[Columns, Grid]:
    """The points of a table, and the grid of `parameters`, which apply to every row."""
    refuse_overwriting(frame, ["concurrency"])
    common = Grid()
    common.definitions.folder = Path(frame.attrs.get("folder", "."))
    common.update(parameters)
    if common.workloads:
        raise InputError("workloads: a table takes none. Put their values in its rows.")
    if swept := list(common.sizes):
        raise InputError(f"{swept[0]}: with a table it takes one value. Put several in its rows.")
    given = {name: values.reshape(1) for name, values in common.values.items()}
    own = PARAMETERS.keys() - common.values.keys()
    if _has_sized_fleets(frame):
        own.discard("replicas")
    if is_plan := {"chance_cheapest", "arrivals"} <= set(frame) and _is_our_output(frame):
        frame = frame.assign(arrivals=frame["arrivals"].replace("trace", "poisson"))
    for name in (column for column in frame.columns if column in own):
        read: dict[str, Any] = {}
        keys = [repr(cell) for cell in frame[name]]
        for position, (key, cell) in enumerate(zip(keys, frame[name], strict=True)):
            if key not in read:
                with place(row_place(frame, position)):
                    read[key] = (
                        blank(name) if is_empty(cell) else read_one(name, cell, common.definitions)
                    )
        given[name] = as_column(name, [read[key] for key in keys])
    has_other_load = common.values.keys() & set(FLEET)
    if is_plan and _has_sized_fleets(frame) and not has_other_load:
        given["replicas"] = _planned_fleets(frame, given)

    for name in REQUIRED:
        if name not in given and not (name in LENGTHS and "trace" in given):
            flag = PARAMETERS[name].flag
            raise InputError(
                f"{name} is missing. Add that column, or give it for all rows with {flag}."
            )

    if "trace" in given and _is_our_output(frame):  # Its lengths are those of the trace.
        for name in given.keys() & LENGTHS:
            given[name] = np.where(given["trace"] == "", given[name], np.nan)

    given["model"] = _amended(given["model"], frame, common)

    def first_rows(count: int) -> Columns:
        return complete({n: v[:count] for n, v in given.items()}, (count,), common.definitions)

    try:
        return first_rows(len(frame)), common
    except InputError as error:
        failure, good, bad = error, 0, len(frame)
    while bad - good > 1:  # Find the first row that makes no sense.
        middle = (good + bad) // 2
        try:
            first_rows(middle)
            good = middle
        except InputError as error:
            bad, failure = middle, error
    raise InputError(f"{row_place(frame, bad - 1)}: {failure}")


def _amended(models: np.ndarray, frame: pd.DataFrame, common: Grid) -> np.ndarray:
    """Each row's model with its `architecture`."""
    defined, each = common.definitions, np.broadcast_to(models, len(frame))
    titles = key_columns(frame, each, defined, _is_our_output(frame))
    titles += [title for title in frame if title == "architecture"]
    if not (titles or common.architecture):
        return models
    names, for_all = [], {key: values.item() for key, values in common.architecture.items()}
    for position, model in enumerate(each):
        cells = {title: frame[title].iloc[position] for title in titles}
        with place(row_place(frame, position)), place("architecture"):
            sizes = {**row_sizes({t: c for t, c in cells.items() if not is_empty(c)}), **for_all}
        names.append(defined.shape(model, sizes) if model and sizes else model)
    if for_all or "architecture" in titles:
        check_shapes(as_column("model", names), defined)
    return as_column("model", names)


def with_parameters(frame: pd.DataFrame, common: Grid, columns: Columns) -> pd.DataFrame:
    """The table, with a column for each parameter that applies to every row, and for the sizes of
    any shapes."""
    added = {name: coordinate(name, v).item() for name, v in common.values.items()}
    return frame.assign(**added | shape_columns(columns))
