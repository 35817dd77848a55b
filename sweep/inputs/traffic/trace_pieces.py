"""A trace's cells, in pieces so that millions of requests take little memory.

A piece is a table under the file's own titles, indexed by line. Its `attrs["mark"]` is the decimal
mark of its numbers.
"""

import io
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO

import pandas as pd
from pydantic_core import from_json

from sweep.inputs.errors import InputError, place
from sweep.inputs.files import opened, read_head
from sweep.inputs.sheets import find_header, header_cells, is_workbook, sheet_text
from sweep.inputs.traffic.trace_layout import NAME_THEM
from sweep.inputs.units import decimal_mark

PIECE = 200_000
PIECE_CHARACTERS = 2**24
"""Lines with block ids are long, so a piece has fewer of them."""
MAX_LINE = 2**26


@contextmanager
def pieces(path: Path, known: Collection[str]) -> Iterator[Iterator[pd.DataFrame]]:
    """Those of a CSV, Excel or JSON Lines file, whose header has some of the `known` titles."""
    with _seekable(path) as file:
        head, encoding = read_head(file, path)
        text = io.TextIOWrapper(file, encoding, errors="replace")
        is_json = head.lstrip().startswith(("{", "["))
        with place(path), text:
            yield _json_pieces(text, head) if is_json else _csv_pieces(text, head, known)


@contextmanager
def _seekable(path: Path) -> Iterator[IO[bytes]]:
    """A pipe can be read only once, so what it holds is kept in a temporary file."""
    if is_workbook(path):
        yield io.BytesIO(sheet_text(path).encode())
        return
    with opened(path) as file:
        if path.is_file():
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy


def _csv_pieces(text: IO[str], head: str, known: Collection[str]) -> Iterator[pd.DataFrame]:
    lines = head.split("\n")
    first, delimiter = find_header(lines, known, f"It needs the two lengths. {NAME_THEM}")
    header = header_cells(lines[first], delimiter)
    titles = [title or f"column {n}" for n, title in enumerate(header)]
    cells = (c.strip('" ') for line in lines[first + 1 : -1] for c in header_cells(line, delimiter))
    mark = decimal_mark(cells, delimiter)
    rows = min(PIECE, 4 * PIECE_CHARACTERS // max(map(len, lines)))
    for _ in range(first + 1):
        text.readline()
    try:
        with pd.read_csv(
            text, sep=delimiter, header=None, names=[*titles, ""], dtype=object,
            skip_blank_lines=False, skipinitialspace=True, chunksize=rows,
            keep_default_na=False, na_values=[""],
        ) as reader:  # fmt: skip
            for piece in reader:
                if not isinstance(piece.index, pd.RangeIndex):
                    raise InputError(f"line {first + 2} has too many cells. Mend that line.")
                piece.index += first + 2
                if (extra := piece.pop("").first_valid_index()) is not None:
                    raise InputError(f"line {extra} has more cells than the header. Mend it.")
                piece = _without_headers(piece.dropna(how="all"), header)
                _refuse_merged_rows(piece, delimiter)
                piece.attrs = {"mark": mark}
                yield piece
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"not valid CSV: {_cause(error, first)}. Mend that line.") from None


def _cause(error: ValueError, header_line: int) -> str:
    """The parser's message, with the file's own line numbers. It counts rows from 0."""
    cause = str(error).strip().removeprefix("Error tokenizing data. C error: ")
    cause = re.sub(r"line (\d+)", lambda at: f"line {int(at[1]) + header_line + 1}", cause)
    return re.sub(
        r"EOF inside string starting at row (\d+)",
        lambda at: f"line {int(at[1]) + header_line + 2} opens a quote that is never closed",
        cause,
    )


def _without_headers(piece: pd.DataFrame, header: list[str]) -> pd.DataFrame:
    """Files that were joined repeat their header."""
    last = max(n for n, title in enumerate(header) if title)
    suspects = piece[piece.iloc[:, last] == header[last]].fillna("")
    repeats = [line for line, *row in suspects.itertuples() if row[1:] == header[1:]]
    return piece.drop(repeats)


def _refuse_merged_rows(piece: pd.DataFrame, delimiter: str) -> None:
    """Two stray quotes make one cell of the rows between them. A prompt may have lines too, but
    they do not look like rows."""
    for title in piece:
        cells = piece[title].dropna()
        if "\n" not in "".join(cells):
            continue
        for line, *row in piece.loc[cells.index[cells.str.contains("\n")]].fillna("").itertuples():
            parts = [text.split(delimiter) for text in delimiter.join(row).split("\n")]
            whole = [part for part in parts if len(part) == len(row)]
            if sum(sum(cell.strip().isdecimal() for cell in part) >= 2 for part in whole) > 1:
                raise InputError(
                    f"line {line}: {title}: a quote is not closed, so the cell runs on over other "
                    "requests. Close or remove it."
                )


def _json_pieces(text: IO[str], head: str) -> Iterator[pd.DataFrame]:
    if head.lstrip().startswith("["):
        raise InputError("this is one JSON list. Write a request on each line, as JSON Lines.")
    lines = iter(lambda: text.readline(MAX_LINE), "")
    numbered = ((n, line.lstrip("\ufeff")) for n, line in enumerate(lines, 1) if not line.isspace())
    while piece := dict(_up_to_a_piece(islice(numbered, PIECE // 10))):
        try:
            rows = from_json(f"[{','.join(piece.values())}]")
            if len(rows) != len(piece) or set(map(type, rows)) != {dict}:
                raise ValueError
        except ValueError:
            broken = next(n for n, line in piece.items() if not _is_object(line))
            raise InputError(f"line {broken}: not one JSON object. Mend or remove it.") from None
        nested = any(isinstance(value, dict) for row in rows for value in row.values())
        table = pd.json_normalize(rows) if nested else pd.DataFrame(rows)
        table.index, table.attrs = pd.Index(list(piece)), {"mark": "."}
        yield table


def _up_to_a_piece(numbered: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    characters = 0
    for number, line in numbered:
        yield number, line
        if (characters := characters + len(line)) > PIECE_CHARACTERS:
            return


def _is_object(line: str) -> bool:
    try:
        return isinstance(from_json(line), dict)
    except ValueError:
        return False
