"""Which of a log's columns mean what: as the user says in `trace_columns`, or by their titles."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sweep.inputs.errors import (
    InputError,
    as_table,
    choose,
    find,
    fold,
    known_keys,
    listing,
    place,
    quote,
)
from sweep.inputs.units import UNITS

# fmt: off
TITLES = {
    "input_tokens": ("ContextTokens", "input_length", "num_prefill_tokens", "input_toks",
                     "prompt_tokens", "Request tokens", "input_sequence_length", "isl"),
    "output_tokens": ("GeneratedTokens", "output_length", "num_decode_tokens", "output_toks",
                      "completion_tokens", "Response tokens", "output_sequence_length", "osl"),
    "arrival": ("timestamp", "arrival_time", "arrived_at", "start_time", "request_start",
                "created", "created_at"),
    "weight": ("weights", "count"),
    "totals_of": ("num_model_requests",),
    "cached_tokens": ("input_cached_tokens", "cached_input_tokens"),
    "cache_read_input_tokens": (),
    "cache_creation_input_tokens": (),
    "hash_ids": (),
    "session": ("session_id", "conversation_id", "thread_id", "chat_id"),
    "parent": ("parent_chat_id",),
    "model": ("model_name",),
    "images": ("NumImages",),
}
# fmt: on
"""Each meaning, and the other titles under which logs have it."""
LENGTHS = ("input_tokens", "output_tokens")
BESIDE_THE_INPUT = ("cache_read_input_tokens", "cache_creation_input_tokens")
"""Anthropic's API counts these apart from `input_tokens`. A `prompt_tokens` includes them."""

EXAMPLE = 'trace_columns = { input_tokens = "TITLE", output_tokens = "TITLE" }'
NAME_THEM = "Name them input_tokens and output_tokens, or say which they are with " + (
    "--trace-columns input_tokens=TITLE,output_tokens=TITLE."
)
_COUNTS = ("requests", "num_requests", "n_requests", "request_count")
_MAYBE_TIMES = re.compile(r"(?i).*(timestamp|date|start|arriv|creat(ed|ion)$).*|time|ts|t")


class Column(NamedTuple):
    """Where a log has one thing."""

    title: str
    unit: str


def read_trace_columns(table: object) -> dict[str, str]:
    """The user's titles by meaning, and any `time_unit`."""
    named = known_keys(as_table(table, EXAMPLE), [*TITLES, "time_unit"])
    if "time_unit" in named:
        with place("time_unit"):
            named["time_unit"] = choose(named["time_unit"], UNITS["s"], "unit")
    return {meaning: str(title) for meaning, title in named.items()}


def known_titles(named: Mapping[str, str]) -> list[str]:
    """Those by which a header can be found."""
    return [*TITLES, *(title for titles in TITLES.values() for title in titles), *named.values()]


def layout_of(titles: Iterable[str], named: Mapping[str, str]) -> dict[str, Column]:
    """The columns by meaning. One that the user names as "none" is left out."""
    titles, found = list(titles), {}
    free = [title for title in titles if not find(title, named.values())]
    for meaning in TITLES:
        if meaning not in named:
            title = _by_title(meaning, free)
        elif fold(named[meaning]) == "none":
            title = None
        else:
            with place(f"trace_columns: {meaning}"):
                stems = {_split(title, meaning).title: title for title in titles}
                title = stems.get(named[meaning]) or choose(named[meaning], titles, "column")
        if title is not None:
            found[meaning] = Column(title, _split(title, meaning).unit)
    for meaning in LENGTHS:
        if meaning not in found:
            raise InputError(f"no {meaning} is among its columns: {listing(titles)}. {NAME_THEM}")
    if not {"weight", "totals_of"} & {*found, *named}:
        _refuse_bare_count(titles)
    return found


def unread_times(titles: Iterable[str]) -> list[str]:
    """The titles that look as if they had arrival times."""
    return [title for title in titles if _MAYBE_TIMES.fullmatch(_split(title, "arrival").title)]


def counts_cache_apart(layout: Mapping[str, Column]) -> bool:
    """Whether the tokens of BESIDE_THE_INPUT are missing from the input's column."""
    return fold(_split(layout["input_tokens"].title, "").title) != fold("prompt_tokens")


def _split(title: str, meaning: str) -> Column:
    """A title without its unit or JSON parents: `metrics.start_ms.value` is `start`, in ms."""
    stem, unit = title, ""
    if bracketed := re.fullmatch(r"(.*?)\s*[\[(](.+)[\])]", title):
        stem, unit = bracketed[1], bracketed[2].strip()
    stem = stem.removesuffix(".value").rpartition(".")[2]
    suffixed = re.fullmatch(r"(.+)[_ ](\w+)", stem)
    if meaning == "arrival" and not unit and suffixed and find(suffixed[2], UNITS["s"]):
        stem, unit = suffixed[1], suffixed[2]
    return Column(stem, "" if fold(unit) in ("utc", "gmt") else unit)


def _by_title(meaning: str, titles: list[str]) -> str | None:
    """Our own name wins, and of times the first that TITLES has. Any other tie is in doubt."""
    names = [meaning, *TITLES[meaning]]
    ranks = {
        title: names.index(name)
        for title in titles
        if (name := find(_split(title, meaning).title, names))
    }
    best = min(ranks.values(), default=0)
    tied = [t for t in ranks if ranks[t] == best or (best > 0 and meaning in LENGTHS)]
    if len(tied) > 1 and meaning != "model":
        raise InputError(
            f"the columns {listing(map(quote, tied))} each give {meaning}. Pick one, as in "
            f"--trace-columns {meaning}={tied[0]}."
        )
    return tied[0] if tied else None


def _refuse_bare_count(titles: list[str]) -> None:
    for title in titles:
        if find(title, _COUNTS):
            raise InputError(
                f"{title}: a row's tokens may be those of each of its requests, or their total. "
                f"Say which, with --trace-columns weight={title} or totals_of={title}."
            )
