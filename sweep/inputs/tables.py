"""Tables with one point in each row, from a DataFrame, dicts or a CSV file as people save them."""

import csv
import difflib
import io
import re
from collections.abc import Iterable, Mapping
from itertools import product
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from sweep.inputs.columns import Columns, as_column, blank, complete, coordinate
from sweep.inputs.errors import InputError, find, place, quote
from sweep.inputs.files import PathLike, as_path, read_text
from sweep.inputs.grid import Grid, read_one
from sweep.inputs.parameters import PARAMETERS, REQUIRED
from sweep.inputs.variables import VARIABLES

TableLike: TypeAlias = pd.DataFrame | PathLike | Iterable[Mapping[str, Any]] | Mapping[str, Any]

MEASURED = ("measured_ttft", "measured_tpot", "measured_throughput")
KNOWN = (*PARAMETERS, *MEASURED, "exclude")
HEADER_WITHIN = 50
_EMPTY = ("", "na", "n/a", "#n/a", "nan", "null", "-", "\u2013", "\u2014")


def read_table(table: TableLike) -> pd.DataFrame:
    """The table with its known columns in their proper spelling. `attrs` say where it came from."""
    if isinstance(table, str) or hasattr(table, "__fspath__"):
        path = as_path(table)
        text = read_text(path)
        with place(path):
            return _from_csv(text, path)
    try:
        frame = pd.DataFrame(table).copy()
    except (TypeError, ValueError):
        raise InputError(
            f"table: expected a DataFrame, a list of dicts or a CSV file, not {quote(table)}."
        ) from None
    if not len(frame):
        raise InputError("table: it has no rows. Give at least one.")
    frame.columns = _header(list(frame.columns))
    return frame


def _header(names: list[Any]) -> list[Any]:
    header = [find(name, KNOWN) or name for name in names]
    for name in header:
        if header.count(name) > 1:
            raise InputError(f"the column {quote(name)} is there twice. Remove one.")
        if name not in KNOWN and name not in VARIABLES and name != "engine_version":
            for nearest in difflib.get_close_matches(str(name).lower(), KNOWN, 1, 0.86):
                raise InputError(
                    f'no column is named {quote(name)}. Did you mean "{nearest}"? If it is your '
                    "own, give it a less similar name."
                )
    return header


def _find_header(lines: list[str]) -> tuple[int, str]:
    """The line and the delimiter that give the most known columns; the first such line."""

    def known(place: tuple[int, str]) -> int:
        cells = lines[place[0]][:10_000].split(place[1])
        return sum(find(_split_unit(cell.strip(" \"'"))[0], KNOWN) is not None for cell in cells)

    best = max(product(range(min(len(lines), HEADER_WITHIN)), ",;\t|"), key=known)
    if not known(best):
        raise InputError(
            f"no header found in the first {HEADER_WITHIN} lines. Name the columns as the "
            "parameters: model, gpu, input_tokens, output_tokens and so on."
        )
    return best


def _read_rows(lines: list[str], first: int, delimiter: str) -> dict[int, list[str]]:
    """The cells by line number, from the header on."""
    text, rows = io.StringIO("\n".join(lines[first:])), {}
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            rows[first + reader.line_num] = [cell.strip() for cell in row]
    except csv.Error as error:
        raise InputError(
            f"line {first + reader.line_num}: not valid CSV ({error}). Check its quotes."
        ) from None
    return rows


def _from_csv(text: str, path: Path) -> pd.DataFrame:
    lines = text.split("\n")
    first, delimiter = _find_header(lines)
    rows = _read_rows(lines, first, delimiter)
    titles = rows.pop(min(rows))
    names, units = zip(*map(_split_unit, titles), strict=True)
    rows = {
        n: row
        for n, row in rows.items()
        if any(row) and row != titles and not row[0].startswith("#")
    }
    for line, row in rows.items():
        if any(row[len(names) :]):
            raise InputError(
                f"line {line}: it has {len(row)} cells under {len(names)} columns. Put a cell that "
                f"contains {quote(delimiter)} in quotes."
            )
        row[:] = (row + [""] * len(names))[: len(names)]
    if not rows:
        raise InputError("there are no rows under the header. Give at least one.")

    cells = {n: [row[n] for row in rows.values()] for n in range(len(names))}
    kept = [n for n in cells if names[n] or any(cells[n])]
    header = _header([names[n] or f"column_{n + 1}" for n in kept])
    numeric = [
        cell for n, name in zip(kept, header, strict=True) if name in KNOWN for cell in cells[n]
    ]
    decimal_commas = delimiter != "," and any(
        re.fullmatch(r"0,\d+.*|\d+,(\d\d?|\d{4,})(\D.*)?", c) for c in numeric
    )
    frame = pd.DataFrame(
        {
            name: _cells(name, cells[n], units[n], decimal_commas)
            for n, name in zip(kept, header, strict=True)
        }
    )
    places = {row: f"{path}: line {line}" for row, line in enumerate(rows)}
    frame.attrs = {"folder": str(path.parent), "places": places}
    return frame


def _split_unit(title: str) -> tuple[str, str]:
    """A known column may give its unit in brackets, as exported tables do."""
    match = re.fullmatch(r"(.*?)\s*[\[(](.+)[\])]", title)
    return (match[1], match[2]) if match and find(match[1], KNOWN) else (title, "")


def _cells(name: str, cells: list[str], unit: str, decimal_commas: bool) -> Any:
    """Plain numbers become numbers; whatever else is left for the parameter's own reader."""
    values: list[Any] = [
        None if cell.lower() in _EMPTY[: None if name in KNOWN else 1] else cell for cell in cells
    ]
    if name not in KNOWN or name == "exclude" or (name in PARAMETERS and PARAMETERS[name].is_text):
        return values
    counts = name in PARAMETERS and PARAMETERS[name].unit in ("tokens", "count")
    for row, cell in enumerate(values):
        if cell is None:
            continue
        if decimal_commas and re.fullmatch(r"([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d+)?([^.,]*)", cell):
            cell = cell.replace(".", "").replace(",", ".")
        plain = re.fullmatch(r"\d+\.?\d*([eE][+-]?\d{1,2})?", cell)
        if plain and unit not in ("", "1"):
            cell = f"{cell} {unit}"
        elif plain and (
            decimal_commas or not (counts and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", cell))
        ):
            cell = int(cell) if cell.isdigit() and len(cell) < 18 else float(cell)
        values[row] = {"true": True, "false": False}.get(str(cell).lower(), cell)
    return values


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
    common = Grid()
    common.definitions.folder = Path(frame.attrs.get("folder", "."))
    common.update(parameters)
    for name in common.sizes:
        raise InputError(f"{name}: with a table it takes one value. Put several in its rows.")
    given = {name: values.reshape(1) for name, values in common.values.items()}
    for name in (
        column for column in frame.columns if column in PARAMETERS.keys() - common.values.keys()
    ):
        read: dict[str, Any] = {}
        keys = [repr(cell) for cell in frame[name]]
        for position, (key, cell) in enumerate(zip(keys, frame[name], strict=True)):
            if key not in read:
                with place(row_place(frame, position)):
                    read[key] = (
                        blank(name) if is_empty(cell) else read_one(name, cell, common.definitions)
                    )
        given[name] = as_column(name, [read[key] for key in keys])

    for name in REQUIRED:
        if name not in given:
            flag = PARAMETERS[name].flag
            raise InputError(
                f"{name} is missing. Add that column, or give it for all rows with {flag}."
            )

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


def with_parameters(frame: pd.DataFrame, common: Grid) -> pd.DataFrame:
    """The table, with a column for each parameter that applies to every row."""
    return frame.assign(**{name: coordinate(name, v).item() for name, v in common.values.items()})
