"""The cells of a CSV or Excel file, as people save them."""

import csv
import io
import re
import zipfile
from collections.abc import Collection
from itertools import product
from pathlib import Path

import pandas as pd

from sweep.inputs.errors import InputError, find
from sweep.inputs.files import read_text
from sweep.inputs.outputs import note_input

HEADER_WITHIN = 50
BLANKS = ("", "na", "n/a", "#n/a", "nan", "null", "-", "\u2013", "\u2014")
"""What programs and people write in a cell that has no value."""
NOTHING = (*BLANKS, "none")
"""The same, in a column where "none" is no value of its own."""


def is_workbook(path: Path) -> bool:
    """Going by its name."""
    return path.suffix.lower() in (".xlsx", ".xlsm")


def sheet_text(path: Path) -> str:
    """A text file, or a workbook's first sheet as CSV."""
    if not is_workbook(path):
        return read_text(path)
    note_input(path)
    try:
        return pd.read_excel(path, header=None, dtype=object, engine="openpyxl").to_csv(
            header=False, index=False, lineterminator="\n"
        )
    except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path}: cannot be read as a workbook ({error}). Check the path, or save it as CSV."
        ) from None


def split_unit(title: str, known: Collection[str]) -> tuple[str, str]:
    """A known column may give its unit in brackets, as exported tables do."""
    match = re.fullmatch(r"(.*?)\s*[\[(](.+)[\])]", title)
    return (match[1], match[2].strip()) if match and find(match[1], known) else (title, "")


def header_cells(line: str, delimiter: str) -> list[str]:
    """The cells of one line."""
    cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip(" '\t\u00a0") for cell in cells]


def find_header(lines: list[str], known: Collection[str], cure: str) -> tuple[int, str]:
    """The line and the delimiter that give the most known columns; the first such line."""

    def count(place: tuple[int, str]) -> int:
        titles = header_cells(lines[place[0]], place[1])[:200]
        return sum(find(split_unit(title, known)[0], known) is not None for title in titles)

    best = max(product(range(min(len(lines), HEADER_WITHIN)), ",;\t|"), key=count)
    if not count(best):
        raise InputError(f"no header found in the first {HEADER_WITHIN} lines. {cure}")
    return best


def read_rows(lines: list[str], first: int, delimiter: str) -> dict[int, list[str]]:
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
