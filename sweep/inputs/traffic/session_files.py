"""Agent sessions as kv-cache-tester saves them: a JSON file for each, in one folder."""

import os
import re
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from sweep.inputs.errors import InputError, place
from sweep.inputs.files import COMPRESSED, opened, read_head, read_json
from sweep.inputs.parameters import MAX_COUNT
from sweep.inputs.traffic.prefix_tree import TreeOfBlocks
from sweep.inputs.traffic.requests import Requests
from sweep.inputs.traffic.sessions import pauses_after

Seconds = Annotated[float, Field(ge=0, lt=1e12)]
Tokens = Annotated[int, Field(ge=0, le=MAX_COUNT)]
_NAMES = tuple(f".json{suffix}" for suffix in ("", *COMPRESSED))


class _Turn(BaseModel):
    t: Seconds
    prompt: Tokens = Field(alias="in", gt=0)
    out: Tokens
    hash_ids: list[Annotated[int, Field(ge=-(2**63), lt=2**63)]]
    api_time: Seconds | None = None


class _Agent(BaseModel):
    """A session, or a sub-agent in one."""

    t: Seconds = 0
    requests: list[dict[str, Any]]


class _Session(_Agent):
    block_size: Tokens = Field(gt=0)
    hash_id_scope: str = "local"


def holds_sessions(path: Path) -> bool:
    """Whether it is a folder, or the file of one session."""
    if not (os.path.isfile(path) and path.name.lower().endswith(_NAMES)):
        return os.path.isdir(path)
    with opened(path) as file:
        return bool(re.search(r'"requests"\s*:\s*\[', read_head(file, path)[0]))


def read_sessions(path: Path) -> Requests:
    """A user sends one request at a time, so a sub-agent's take their turns among the others."""
    blocks, sessions = TreeOfBlocks(), []
    for number, file in enumerate(_files(path)):
        document = read_json(file)
        with place(file):
            sessions.append(_rows(document, number, blocks))
    if not len(rows := np.concatenate(sessions)):
        raise InputError(f"{path}: it has no request. Give at least one.")
    *counts, asked, answered = rows.T
    session, prompt, output, branch, end = (column.astype(np.int32) for column in counts)
    has_pauses = len(np.unique(session)) < len(session)
    return Requests(
        input_tokens=prompt,
        output_tokens=np.maximum(output, 1),  # Its prompt was read, even if nothing came back.
        tree=blocks.tree,
        branch=branch,
        prefix_end=end,
        session=session,
        pause=pauses_after(session, asked, answered) if has_pauses else None,
        only_sessions=True,
    )


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = [p for p in path.glob("[!.]*") if p.name.lower().endswith(_NAMES)]
    if not found:
        raise InputError(
            f"{path}: this folder has no .json file of a session. Give one that has, or a log."
        )
    return sorted(found)


def _rows(document: object, number: int, blocks: TreeOfBlocks) -> np.ndarray:
    session, rows = _checked(_Session, document), []
    size = session.block_size
    if session.hash_id_scope != "global":
        blocks.forget()
    for asked, turn in sorted(_turns(session, 0.0, size), key=lambda timed: timed[0]):
        branch = blocks.add(array("q", turn.hash_ids), size)
        end = min(len(turn.hash_ids) * size, turn.prompt)
        rows.append(
            (number, turn.prompt, turn.out, branch, end, asked, asked + (turn.api_time or 0))
        )
    return np.array(rows, float).reshape(-1, 7)


def _turns(agent: _Agent, began: float, size: int) -> Iterator[tuple[float, _Turn]]:
    """Each with its seconds since the session's start."""
    for position, entry in enumerate(agent.requests, 1):
        with place(f"request {position}"):
            if "requests" in entry:
                helper = _checked(_Agent, entry)
                yield from _turns(helper, began + helper.t, size)
                continue
            turn = _checked(_Turn, entry)
            if abs(len(turn.hash_ids) * size - turn.prompt) >= size:
                raise InputError(
                    f"hash_ids: it has {len(turn.hash_ids):,} ids for {turn.prompt:,} tokens, "
                    f"which fill {turn.prompt // size:,} blocks of {size}. Mend the ids."
                )
        yield began + turn.t, turn


def _checked(kind: Any, entry: object) -> Any:
    try:
        return kind.model_validate(entry)
    except ValidationError as error:
        first = error.errors()[0]
    where = f"{first['loc'][0]}: " if first["loc"] else ""
    cause = first["msg"].lower() if where else "it is no session"
    raise InputError(f"{where}{cause}. Mend it, or move this file out of the folder.")
