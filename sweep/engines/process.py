"""A program to start, as data. `deploy` renders it for each target."""

import json
import string
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sweep.engines.server import Server, Template

PORT, SIDE_PORT = Template("${PORT}"), Template("${SIDE_PORT}")
"""Of a replica's API, and the first of those by which it hands caches over."""
THIS_HOST, HEAD_HOST = Template("${THIS_HOST}"), Template("${HEAD_HOST}")
NODE_RANK, HOSTS = Template("${NODE_RANK}"), Template("${HOSTS}")
OPTIONS = Template("${OPTIONS}")
"""The path of `Process.options`."""


@dataclass(frozen=True)
class Process:
    """Any of its texts may be a `Template`."""

    words: tuple[str, ...]
    environment: dict[str, str] = field(default_factory=dict)
    options: str = ""  # the text of a file that it reads
    follower_words: tuple[str, ...] = ()  # added on all hosts of a replica but the first

    def filled(self, **values: object) -> "Process":
        """With our own values in place of some variables."""
        return replace(
            self,
            words=tuple(fill(word, values) for word in self.words),
            environment={name: fill(text, values) for name, text in self.environment.items()},
            options=fill(self.options, values),
        )

    @property
    def variables(self) -> list[str]:
        """Those that are still open."""
        texts = (*self.words, *self.environment.values(), self.options)
        templates = (string.Template(text) for text in texts if isinstance(text, Template))
        return list(dict.fromkeys(name for t in templates for name in t.get_identifiers()))


def fill(text: str, values: Mapping[str, object]) -> str:
    """A user's text is never filled."""
    if not isinstance(text, Template):
        return text
    filled = string.Template(text).safe_substitute(values)
    return Template(filled) if "${" in filled else filled


class Flag(NamedTuple):
    """One setting of an engine, as it is spelled there."""

    name: str
    value: Callable[[Server], Any]  # None leaves it out
    parameter: str = ""  # ours that it stands for, as the manual lists it


def when(condition: object, value: Any) -> Any:
    """A flag's value, or None."""
    return value if condition else None


def values_of(flags: Iterable[Flag], server: Server) -> dict[str, Any]:
    """The flags that a server has, by name."""
    values = {flag.name: flag.value(server) for flag in flags}
    return {name: value for name, value in values.items() if value is not None}


def as_words(flags: Mapping[str, Any]) -> tuple[str, ...]:
    """A flag that is True has no value, and one that is False or None is left out."""
    words = []
    for flag, value in flags.items():
        if value is True:
            words.append(flag)
        elif isinstance(value, dict):
            words += [flag, fill(Template(json.dumps(value)), {})]
        elif value is not False and value is not None:
            words += [flag, value if isinstance(value, str) else str(value)]
    return tuple(words)
