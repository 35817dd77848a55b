"""What the comments of a plan's launch files say, and their flags cannot."""

import ast
import re
from typing import NamedTuple

_NAME = r"""('(?:[^'\\\n]|\\.)*'|"[^"\\\n]*")"""


class Comments(NamedTuple):
    """Any other file has none of these."""

    replicas: int
    gpus: dict[str, str]  # by role; that of a script's one server is under ""
    model: tuple[str, str] | None  # and weight_dtype, where the user must name the checkpoint
    disk_cache: str | None  # of a replica


def comments_in(text: str) -> Comments:
    """Those of one file."""
    started = re.search(rf"(?m)^# Start (\d+) of these, each on \d+ x {_NAME}\.$", text)
    gpus = re.findall(rf"(?m)^# The (\w+) \w+ need {_NAME}\.", text)
    model = re.search(rf"(?m)^# Set MODEL to a checkpoint of {_NAME} in (\w+)\.$", text)
    disk = re.search(r"(?m)^# Mount a fast disk at \S+, with (.+) for each replica\.$", text)
    return Comments(
        replicas=int(started[1]) if started else 1,
        gpus={role: _text(name) for role, name in ([("", started[2])] if started else gpus)},
        model=model and (_text(model[1]), model[2]),
        disk_cache=disk and disk[1],
    )


def _text(literal: str) -> str:
    try:
        return ast.literal_eval(literal)
    except (SyntaxError, ValueError):
        return literal
