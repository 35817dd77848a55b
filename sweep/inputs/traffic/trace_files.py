"""Traces as CSV or JSON Lines, read in pieces so that millions of requests take little memory."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic_core import from_json

from sweep.inputs.errors import InputError, find, place, quote, warn
from sweep.inputs.files import read_head
from sweep.inputs.parameters import MAX_COUNT, Parameter
from sweep.inputs.sheets import find_header, header_cells, split_unit
from sweep.inputs.traffic.traces import Requests
from sweep.inputs.units import decimal_mark, plain_number, read_quantity
from sweep.inputs.values import read_value

MAX_REQUESTS = 20_000_000
PIECE = 200_000
HASHED_REQUESTS = 100_000
"""Prefix hits are counted over this many requests, as if the cache forgot nothing."""
HASH_BLOCK = 512
SPREADSHEET_DAYS = 43831, 49310
"""The years 2020 to 2034, as a spreadsheet counts dates."""

COLUMNS = {
    "input_tokens": (
        "ContextTokens",
        "input_length",
        "num_prefill_tokens",
        "input_toks",
        "prompt_tokens",
    ),
    "output_tokens": (
        "GeneratedTokens",
        "output_length",
        "num_decode_tokens",
        "output_toks",
        "completion_tokens",
    ),
    "arrival": ("timestamp", "arrival_time", "arrived_at"),
    "weight": ("weights", "count"),
    "hash_ids": (),
}
_NAMES = {alias: name for name, aliases in COLUMNS.items() for alias in (name, *aliases)}
_NUMBERS = {
    "input_tokens": Parameter("", "", "count", "tokens", high=MAX_COUNT),
    "output_tokens": Parameter("", "", "count", "tokens", high=MAX_COUNT),
    "weight": Parameter("", "", "number", "share", high=1e15),
}


def read_requests(path: Path) -> Requests:
    """Requests of no tokens are skipped, with a warning."""
    head, encoding = read_head(path)
    parts: dict[str, list[np.ndarray]] = {}
    hashes, count = _Hashes(), 0
    with place(path):
        read = _json_pieces if head.lstrip().startswith(("{", "[")) else _csv_pieces
        for piece in read(path, head, encoding):
            if (count := count + len(piece)) > MAX_REQUESTS:
                raise InputError(
                    f"it has more than the {MAX_REQUESTS:,} requests that a trace may have. "
                    "Give a part of it, or a histogram with a weight column."
                )
            for name, values in _read_piece(piece).items():
                parts.setdefault(name, []).append(values)
            if "hash_ids" in piece:
                hashes.add(piece["hash_ids"], parts["input_tokens"][-1])
        if len({sum(map(len, pieces)) for pieces in parts.values()}) > 1:
            raise InputError("only some lines have a time or a weight. Give it on all, or on none.")
        fields = {name: np.concatenate(parts.pop(name)) for name in list(parts)}
        if not count or not (kept := _has_tokens(fields)).any():
            raise InputError(
                "it has no request with both a prompt and an output. Give at least one."
            )
    if skipped := int(count - kept.sum()):
        warn(f"{path}: skipped {skipped:,} requests of zero tokens or weight.")
    order: Any = kept if skipped else ...
    if "arrival" in fields:
        if (np.diff(fields["arrival"]) < 0).any():
            order = np.flatnonzero(kept)[np.argsort(fields["arrival"][kept], kind="stable")]
        if all(SPREADSHEET_DAYS[0] < t < SPREADSHEET_DAYS[1] for t in fields["arrival"][[0, -1]]):
            warn(f"{path}: its times were read as seconds. If they are days, save them as dates.")
        fields["arrival"] -= fields["arrival"][order][0]
    fields = {name: values[order] for name, values in fields.items()}
    return Requests(**fields, prefix_hit_rate=hashes.hit_rate, skipped=skipped)


def _has_tokens(fields: dict[str, np.ndarray]) -> np.ndarray:
    return np.logical_and.reduce([fields[name] > 0 for name in _NUMBERS if name in fields])


def _renamed(piece: pd.DataFrame) -> pd.DataFrame:
    """The known columns under our names. `attrs` get the units that their titles give."""
    names, units = {}, {}
    for title in piece.columns:
        alias, unit = split_unit(str(title), _NAMES)
        if name := _NAMES.get(find(alias, _NAMES) or ""):
            if name in units:
                raise InputError(f"two columns give {name}. Remove one.")
            names[title], units[name] = name, unit
            # Mooncake's layout counts milliseconds.
            if find(alias, ["timestamp"]) and find("input_length", map(str, piece.columns)):
                units[name] = unit or "ms"
                if (
                    not unit
                    and pd.to_numeric(piece[title], errors="coerce").between(1e9, 1e10).all()
                ):
                    raise InputError(
                        f"{title}: these may be seconds since 1970, but this layout counts "
                        'milliseconds. Give the unit, as in "timestamp [s]".'
                    )
    for name in ("input_tokens", "output_tokens"):
        if name not in units:
            raise InputError(
                f"there is no {name} column. Name the lengths input_tokens and output_tokens."
            )
    renamed = piece[list(names)].rename(columns=names)
    renamed.attrs = piece.attrs | {"units": units}
    return renamed


def _csv_pieces(path: Path, head: str, encoding: str) -> Iterator[pd.DataFrame]:
    """Each is indexed by line."""
    lines = head.split("\n")
    first, delimiter = find_header(
        lines, _NAMES, "Name the lengths input_tokens and output_tokens."
    )
    titles = [
        title or f"column {n}" for n, title in enumerate(header_cells(lines[first], delimiter))
    ]
    mark = decimal_mark(
        (c.strip('" ') for line in lines[first + 1 : -1] for c in header_cells(line, delimiter)),
        delimiter,
    )
    timed = ("arrival", *COLUMNS["arrival"])
    types = {t: object if find(split_unit(t, timed)[0], timed) else "category" for t in titles}
    try:
        with pd.read_csv(
            path, sep=delimiter, header=None, names=[*titles, ""], dtype=types | {"": "category"},
            skiprows=first + 1, skip_blank_lines=False, skipinitialspace=True, encoding=encoding,
            encoding_errors="replace", chunksize=PIECE, keep_default_na=False, na_values=[""],
        ) as reader:  # fmt: skip
            for piece in reader:
                if not isinstance(piece.index, pd.RangeIndex):
                    raise ValueError(f"line {first + 2} has too many cells")
                piece.index += first + 2
                if (extra := piece[""].first_valid_index()) is not None:
                    raise ValueError(f"line {extra} has more cells than the header")
                piece.attrs = {"mark": mark}
                piece = piece.dropna(how="all")
                yield _renamed(piece[piece[titles[0]] != titles[0]])
    except InputError:
        raise
    except ValueError as error:
        cause = str(error).strip().removeprefix("Error tokenizing data. C error: ")
        raise InputError(f"not valid CSV: {cause}. Mend that line.") from None


def _json_pieces(path: Path, head: str, encoding: str) -> Iterator[pd.DataFrame]:
    if head.lstrip().startswith("["):
        raise InputError("this is one JSON list. Write a request on each line, as JSON Lines.")
    with path.open(encoding=encoding, errors="replace") as file:
        numbered = (
            (n, line.lstrip("\ufeff")) for n, line in enumerate(file, 1) if not line.isspace()
        )
        while piece := dict(islice(numbered, PIECE // 10)):
            try:
                rows = from_json(f"[{','.join(piece.values())}]")
                if len(rows) != len(piece) or set(map(type, rows)) != {dict}:
                    raise ValueError
            except ValueError:
                broken = next(n for n, line in piece.items() if not _is_object(line))
                raise InputError(
                    f"line {broken}: not one JSON object. Mend or remove it."
                ) from None
            yield _renamed(pd.DataFrame(rows, index=list(piece)))


def _is_object(line: str) -> bool:
    try:
        return isinstance(from_json(line), dict)
    except ValueError:
        return False


def _read_piece(piece: pd.DataFrame) -> dict[str, np.ndarray]:
    fields, mark = {}, piece.attrs.get("mark", ".")
    for name in piece.columns.drop("hash_ids", errors="ignore"):
        column, unit = piece[name], piece.attrs["units"][name]
        if (empty := column.isna()).any():
            raise InputError(
                f"line {empty.idxmax()}: {name} is missing. Give it, or remove the line."
            )
        read = _times(column, unit, mark) if name == "arrival" else _numbers(column, unit, mark)
        fields[name] = read.astype(np.int32) if name.endswith("_tokens") else read
    return fields


def _numbers(column: pd.Series, unit: str, mark: str) -> np.ndarray:
    """Each different cell is read once."""
    parameter = _NUMBERS[str(column.name)]
    codes, cells = pd.factorize(column.map(str) if column.dtype == object else column)
    values = np.empty(len(cells))
    for code, cell in enumerate(cells.tolist()):
        if str(cell).isdecimal() and int(cell) <= MAX_COUNT and not unit:
            values[code] = int(cell)
            continue
        try:
            if isinstance(cell, str):
                cell = plain_number(cell, mark, unit, parameter.kind == "count")
            values[code] = read_value(parameter, cell)
        except InputError as error:
            line = column.index[np.argmax(codes == code)]
            raise InputError(f"line {line}: {column.name}: {error}") from None
    return values[codes]


def _times(column: pd.Series, unit: str, mark: str) -> np.ndarray:
    """Seconds, from numbers or from dates that start with the year."""
    if re.match(r"\d{4}[-/]\d\d?[-/]", str(column.iloc[0]) if len(column) else ""):
        dates = pd.to_datetime(column, format="ISO8601", errors="coerce", utc=True)
        seconds = (dates - pd.Timestamp(2020, 1, 1, tz="UTC")).dt.total_seconds()
    else:
        text = column.str.replace(".", "").str.replace(",", ".") if mark == "," else column
        seconds = pd.to_numeric(text, errors="coerce").astype(float)
        if not unit and seconds.max() > 1e11:
            raise InputError('arrival: these are not seconds. Give the unit, as in "arrival [ms]".')
        seconds *= read_quantity(f"1 {unit or 's'}", "s")[0]
    if (bad := ~np.isfinite(seconds)).any():
        raise InputError(
            f"line {bad.idxmax()}: arrival: {quote(column[bad.idxmax()])} is not a time. Give "
            "seconds, or a date such as 2026-03-01 12:00:00.5."
        )
    return seconds.to_numpy(copy=True)


class _Hashes:
    """Counts the prompt tokens in leading blocks that an earlier request had too."""

    def __init__(self) -> None:
        self.seen: set[str] = set()
        self.requests, self.tokens, self.hits = 0, 0, 0.0

    def add(self, cells: pd.Series, lengths: np.ndarray) -> None:
        room = max(HASHED_REQUESTS - self.requests, 0)
        for cell, length in zip(cells.iloc[:room], lengths.tolist(), strict=False):
            blocks = re.findall(r"[\w-]+", str(cell)) if isinstance(cell, list | str) else []
            known = next(
                (n for n, block in enumerate(blocks) if block not in self.seen), len(blocks)
            )
            self.seen.update(blocks)
            self.hits += min(known * self._block(length, len(blocks)), length)
            self.tokens += length
        self.requests += len(cells)

    @staticmethod
    def _block(length: int, blocks: int) -> float:
        return HASH_BLOCK if blocks == -(-length // HASH_BLOCK) else length / max(blocks, 1)

    @property
    def hit_rate(self) -> float:
        return self.hits / max(self.tokens, 1)
