"""A process as Bash."""

import shlex
from collections.abc import Iterable

from sweep.deploy.service import PORTS
from sweep.engines.process import Process
from sweep.engines.server import Template

_EXPANSIONS = {
    "THIS_HOST": "${THIS_HOST:-$(hostname)}",
    **{name: f"${name}" for name in ("PORT", "SIDE_PORT", "HOST", "OPTIONS", "FOLDER")},
    **{role.upper(): f"${{{role}[@]}}" for role in PORTS},
    **{f"{role.upper()}_COUNT": f"${{#{role}[@]}}" for role in PORTS},
}
"""Any other variable is the user's to set, and the script stops without it."""


def expanded(text: str) -> str:
    """Our own text, with its variables as Bash spells them."""
    return Template(text).spelled(lambda name: _EXPANSIONS.get(name, f"${{{name}:?}}"))


def quoted(text: str) -> str:
    """One word."""
    if isinstance(text, Template):
        return '"' + expanded(text.replace('"', '\\"')) + '"'
    return shlex.quote(text)


def comments(notes: Iterable[str]) -> list[str]:
    """YAML's are the same. A note has a user's text only as its `ascii()`, so it is one line."""
    return [f"# {note}" for note in notes]


def script(heading: Iterable[str], lines: Iterable[str]) -> str:
    """The whole text of one."""
    return "\n".join(
        ["#!/usr/bin/env bash", *comments(heading), "set -euo pipefail", "", *lines, ""]
    )


def writing(path: str, text: str) -> str:
    """The lines that write our own text to a file."""
    return f"cat > {path} <<END\n{expanded(text)}\nEND"


def one_line(process: Process) -> str:
    """To paste into a terminal."""
    return "\n".join([*_options(process), " ".join(_settings(process) + _words(process))])


def exec_lines(process: Process, *last_words: str) -> list[str]:
    """The end of a script, which the process takes over. Each flag has a line."""
    words = [f"\\\n  {w}" if w.startswith(("--", "$(")) else w for w in _words(process)]
    exports = [f"export {setting}" for setting in _settings(process)]
    return [*exports, *_options(process), " ".join(["exec", *words, *last_words])]


def _options(process: Process) -> list[str]:
    if not process.options:
        return []
    return ["OPTIONS=$(mktemp --suffix .yaml)", writing('"$OPTIONS"', process.options)]


def _settings(process: Process) -> list[str]:
    return [f"{name}={quoted(value)}" for name, value in process.environment.items()]


def _words(process: Process) -> list[str]:
    words = [quoted(word) for word in process.words]
    if process.follower_words:
        words.append(f'$([ "$NODE_RANK" = 0 ] || echo {shlex.join(process.follower_words)})')
    return words
