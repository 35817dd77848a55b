"""A trace file's requests: its cells as numbers, less the rows that are no requests."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sweep.inputs.errors import InputError, listing, quote, warn
from sweep.inputs.parameters import MAX_COUNT, Parameter
from sweep.inputs.sheets import NOTHING
from sweep.inputs.traffic import trace_layout
from sweep.inputs.traffic.block_ids import BlockIds
from sweep.inputs.traffic.requests import Requests
from sweep.inputs.traffic.session_files import holds_sessions, read_sessions
from sweep.inputs.traffic.sessions import SessionLabels, growing_prompts, pauses_after
from sweep.inputs.traffic.trace_layout import BESIDE_THE_INPUT, LENGTHS, Column
from sweep.inputs.traffic.trace_pieces import pieces
from sweep.inputs.traffic.trace_times import SPREADSHEET_DAYS, Times
from sweep.inputs.units import plain_number
from sweep.inputs.values import read_value

MAX_REQUESTS = 20_000_000
TOO_MANY = (
    f"it has more than the {MAX_REQUESTS:,} requests that a trace may have. Give a part of it, or "
    "a histogram with a weight column."
)
ESSENTIAL = (*LENGTHS, "arrival", "weight", "totals_of")
"""A row that lacks one of these, where the file has it, is skipped."""

_TOKENS = Parameter("", "", "count", "tokens", high=MAX_COUNT)
_TOTAL = Parameter("", "", "count", "tokens", high=1e15)
_WEIGHT = Parameter("", "", "number", "share", high=1e15)
_SUMMARY = re.compile(r"(?i)\s*((grand |sub)?totals?|sum|summe|gesamt|average|mean)\s*:?\s*")
LAST_ROWS = 3


def read_requests(path: Path, named: Mapping[str, str]) -> Requests:
    """`named` is the user's `trace_columns`. What is skipped or left out is warned of."""
    if holds_sessions(path):
        return read_sessions(path)
    log = _Log(named)
    with pieces(path, trace_layout.known_titles(named)) as parts:
        for piece in parts:
            log.add(piece)
        requests = log.requests()
    for remark in log.remarks():
        warn(f"{path}: {remark}")
    return requests


class _Log:
    """What has been read of a file so far."""

    def __init__(self, named: Mapping[str, str]) -> None:
        self.named = named
        self.titles: list[str] = []
        self.layout: dict[str, Column] = {}
        self.fields: dict[str, list[np.ndarray]] = {}
        self.times, self.ids, self.sessions = Times(), BlockIds(), SessionLabels()
        self.rows = self.empty = self.images = self.last_line = 0
        self.cached_tokens = 0.0
        self.incomplete: list[int] = []  # lines
        self.models: set[str] = set()
        self.notes: list[str] = []

    def add(self, piece: pd.DataFrame) -> None:
        """Read the next piece."""
        if (rows := self.rows + len(piece)) > MAX_REQUESTS:
            raise InputError(TOO_MANY)
        self.rows, self.titles = rows, list(map(str, piece.columns))
        layout = trace_layout.layout_of(self.titles, self.named)
        if self.layout and any((name in layout) != (name in self.layout) for name in ESSENTIAL):
            raise InputError("only some lines have a time or a weight. Give it on all, or on none.")
        self.layout = layout
        piece = self._complete(self._without_summaries(piece))

        fields = self._numbers(piece)
        kept = np.logical_and.reduce([values > 0 for values in fields.values()])
        self.empty += int((~kept).sum())
        piece, fields = piece[kept], {name: values[kept] for name, values in fields.items()}
        for name, values in (fields | self._sharing(piece, fields["input_tokens"])).items():
            self.fields.setdefault(name, []).append(values)
        self._add_the_rest(piece, fields)

    def _without_summaries(self, piece: pd.DataFrame) -> pd.DataFrame:
        """Spreadsheets end in rows such as "Total". A label that requests have too is no such."""
        for line, row in piece.tail(LAST_ROWS).iterrows():
            for title, cell in row.items():
                if _SUMMARY.fullmatch(str(cell)) and (piece[title] == cell).sum() == 1:
                    self.notes.append(f"line {line}: left out, since it is labelled {quote(cell)}.")
                    piece = piece.drop(line)
                    break
        return piece

    def _complete(self, piece: pd.DataFrame) -> pd.DataFrame:
        needed = [self.layout[name].title for name in ESSENTIAL if name in self.layout]
        lacking = np.logical_or.reduce([_is_blank(piece[title]) for title in needed])
        self.incomplete += piece.index[lacking].tolist()
        return piece[~lacking]

    def _read(self, piece: pd.DataFrame, name: str) -> np.ndarray:
        """A column of numbers. One that the file lacks is all zeros."""
        if name not in self.layout:
            return np.zeros(len(piece))
        tokens = _TOTAL if "totals_of" in self.layout else _TOKENS
        title, unit = self.layout[name]
        parameter = _WEIGHT if name == "weight" else tokens
        cells = piece[title].mask(_is_blank(piece[title]), 0)
        return _as_numbers(cells.rename(name), parameter, unit, piece.attrs["mark"])

    def _numbers(self, piece: pd.DataFrame) -> dict[str, np.ndarray]:
        """The lengths of each row's requests, and how many it stands for."""
        names = [name for name in ESSENTIAL if name in self.layout and name != "arrival"]
        fields = {name: self._read(piece, name) for name in names}
        if trace_layout.counts_cache_apart(self.layout):
            fields["input_tokens"] += sum(self._read(piece, name) for name in BESIDE_THE_INPUT)
        for name in LENGTHS:
            each = np.rint(fields[name] / np.maximum(fields.get("totals_of", 1), 1))
            if (beyond := each > MAX_COUNT).any():
                raise InputError(f"line {piece.index[beyond][0]}: {name}: too long. Mend it.")
            fields[name] = each.astype(np.int32)
        return fields

    def _sharing(self, piece: pd.DataFrame, prompts: np.ndarray) -> dict[str, np.ndarray]:
        """Each row's blocks and session. A piece of JSON Lines may lack a key that others have."""

        def cells(name: str) -> pd.Series:
            blank = pd.Series(None, piece.index, object)
            return piece[self.layout[name].title] if name in self.layout else blank

        fields: dict[str, np.ndarray] = {
            "branch": np.full(len(piece), -1, np.int32),
            "blocks": np.zeros(len(piece), np.int8),
        }
        if "hash_ids" in self.layout:
            fields = self.ids.read(cells("hash_ids"), prompts)
        fields["session"] = np.full(len(piece), -1, np.int32)
        if "session" in self.layout:
            labels = cells("session").mask(_is_blank(cells("session")))
            parents = cells("parent") if "parent" in self.layout else None
            fields["session"] = self.sessions.read(labels, parents)
        return fields

    def _add_the_rest(self, piece: pd.DataFrame, fields: dict[str, np.ndarray]) -> None:
        layout, prompts = self.layout, fields["input_tokens"]
        self.last_line = piece.index[-1] if len(piece) else self.last_line
        if "arrival" in layout:
            self.times.add(piece[layout["arrival"].title], piece.attrs["mark"])
        if "model" in layout:
            self.models.update(map(str, piece[layout["model"].title].dropna().astype(str).unique()))
        self.images += int(self._read(piece, "images").sum())

        counts = "cached_tokens", "cache_read_input_tokens"
        cached = np.maximum(*(self._read(piece, n) for n in counts))
        if (beyond := cached > (prompts + 0.5) * fields.get("totals_of", 1)).any():
            raise InputError(
                f"line {piece.index[beyond][0]}: it has more cached tokens than input tokens. Give "
                "the whole prompt as input_tokens."
            )
        self.cached_tokens += float((cached * fields.get("weight", 1)).sum())

    def requests(self) -> Requests:
        """All of them, in the order of their arrival."""
        fields: dict[str, Any] = {name: np.concatenate(p) for name, p in self.fields.items()}
        self.fields.clear()
        if not len(fields.get("input_tokens", ())):
            raise InputError(
                "it has no request with both a prompt and an output. Give at least one."
            )
        if all(_ends_in_total(fields[name]) for name in LENGTHS):
            raise InputError(f"line {self.last_line}: it is the sum of the others. Remove it.")
        if "arrival" in self.layout:
            fields["arrival"] = self._arrival()
        if "totals_of" in fields:
            self.notes.append("its rows are totals, which hide long requests and short bursts.")
            fields = _one_by_one(fields)
        if "arrival" in fields and (np.diff(fields["arrival"]) < 0).any():
            order = np.argsort(fields["arrival"], kind="stable")
            fields = {name: values[order] for name, values in fields.items()}

        prompt_tokens = (fields["input_tokens"] * fields.get("weight", 1.0)).sum()
        hit_rate = min(self.cached_tokens / prompt_tokens, 1)
        skipped = self.empty + len(self.incomplete)
        sharing = [fields.pop(name) for name in ("branch", "blocks", "session")]
        requests = Requests(**fields, prefix_hit_rate=hit_rate, skipped=skipped)
        return self._with_sharing(requests, *sharing)

    def _with_sharing(
        self, requests: Requests, branch: np.ndarray, blocks: np.ndarray, session: np.ndarray
    ) -> Requests:
        prompts, times, labelled = requests.input_tokens, requests.arrival, session[session >= 0]
        has_sessions = len(labelled) > len(np.unique(labelled))
        if not (has_sessions or blocks.any()):
            return requests
        if self.layout.keys() & {"weight", "totals_of"}:
            self.notes.append(
                "its sessions and block ids were not read, since a row stands for several "
                "requests. Give prefix_reuse."
            )
            return requests
        if has_sessions:
            session = np.where(session < 0, -1 - np.arange(len(session)), session)
            pauses = None if times is None else pauses_after(session, times, times)
            requests = requests._replace(session=session, pause=pauses)
        if not blocks.any():
            tree, branch = growing_prompts(session, prompts)
            return requests._replace(tree=tree, branch=branch, prefix_end=prompts)
        ends = np.minimum(blocks * float(self.ids.block_size), prompts).astype(np.int32)
        return requests._replace(tree=self.ids.tree(), branch=branch, prefix_end=ends)

    def _arrival(self) -> np.ndarray:
        column = self.layout["arrival"]
        column = column._replace(unit=self.named.get("time_unit", column.unit))
        times = self.times.seconds(column, self.titles)
        in_days = SPREADSHEET_DAYS[0] < times.min() and times.max() < SPREADSHEET_DAYS[1]
        if in_days and self.times.are_numbers and not column.unit:
            self.notes.append(
                "its times were read as seconds. If they are days, save them as dates."
            )
        return times - times.min()

    def remarks(self) -> list[str]:
        """What the user should know of how the file was read."""
        remarks = list(self.notes)
        if self.empty:
            remarks.append(
                f"skipped {self.empty:,} of its requests, which have zero tokens or weight."
            )
        if self.incomplete:
            count, lines = len(self.incomplete), listing(self.incomplete, 3)
            remarks.append(f"skipped {count:,} of its requests for an empty cell, on line {lines}.")
        if len(self.models) > 1:
            remarks.append(
                f"the requests of several models are pooled: {listing(sorted(self.models))}. "
                "To size one, keep only its rows."
            )
        if self.images:
            remarks.append(f"the work of encoding its {self.images:,} images is not modelled.")
        unread = trace_layout.unread_times(self.titles)
        if unread and "arrival" not in {*self.layout, *self.named}:
            remarks.append(
                f"no times were read. If {quote(unread[0])} has them, say so with --trace-columns "
                f"arrival={unread[0]}."
            )
        return remarks


def _is_blank(cells: pd.Series) -> np.ndarray:
    spellings = {spelled for word in NOTHING for spelled in (word, word.upper(), word.title())}
    return (cells.isna() | cells.isin({*spellings, "NaN"})).to_numpy()


def _as_numbers(column: pd.Series, parameter: Parameter, unit: str, mark: str) -> np.ndarray:
    """Each different cell is read once."""
    texts = pd.api.types.infer_dtype(column) == "string"
    codes, cells = pd.factorize(column if texts or column.dtype != object else column.map(str))
    values = np.empty(len(cells))
    for code, cell in enumerate(cells.tolist()):
        if str(cell).isdecimal() and len(str(cell)) < len(str(MAX_COUNT)) and not unit:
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


def _one_by_one(fields: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The requests of rows that total an interval, evenly spread over it."""
    counts = fields.pop("totals_of").astype(np.int64)
    if counts.sum() > MAX_REQUESTS:
        raise InputError(TOO_MANY)
    each = {name: np.repeat(values, counts) for name, values in fields.items()}
    if "arrival" in fields and len(gaps := np.diff(np.unique(fields["arrival"]))):
        within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        each["arrival"] += gaps.min() * within / np.repeat(counts, counts)
    return each


def _ends_in_total(lengths: np.ndarray) -> bool:
    """Whether the last of several is the sum of the others, as under a spreadsheet's column."""
    return len(lengths) > 3 and int(lengths[-1]) == lengths[:-1].sum()
