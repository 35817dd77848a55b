"""The pieces that every engine's command lines are made of."""

import json
import shlex
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from sweep.engines.server import PORTS, Server

ROUTER_PORT = 8080
"""Of a router in front of aggregated replicas, one of which may share its host."""


class Shell(str):
    """Our own shell code. Anything else is quoted."""


HEAD, RANK = Shell('"${HEAD_HOST:?}"'), Shell('"${NODE_RANK:?}"')
RUN_ON_EACH_HOST = (
    "Run this on each of its {hosts} hosts, with NODE_RANK from 0 and HEAD_HOST the first one."
)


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


def command(program: str, flags: dict[str, Any]) -> str:
    """One line. A flag that is True has no value, and one that is False or None is left out."""
    words = [program]
    for flag, value in flags.items():
        if value is True:
            words.append(flag)
        elif isinstance(value, Shell):
            words += [flag, value]
        elif value is not False and value is not None:
            text = json.dumps(value) if isinstance(value, dict) else str(value)
            words += [flag, shlex.quote(text)]
    return " ".join(words)


def round_robin_router(program: str, disaggregation_flag: str, disaggregated: bool) -> str:
    """SGLang's router and vLLM's, which is derived from it, take the same flags but for one."""
    port = PORTS["serve"] if disaggregated else ROUTER_PORT
    start = f"{program} --host 0.0.0.0 --port {port} --policy round_robin"
    if not disaggregated:
        return f"{start} --worker-urls {_urls('', 'serve')}"
    pools = " ".join(_urls(f"--{role} ", role) for role in ("prefill", "decode"))
    return f"{start} {disaggregation_flag} {pools}"


def _urls(flag: str, role: str) -> str:
    """Shell code that gives a URL for each host of a role."""
    return f"$(printf -- '{flag}http://%s:{PORTS[role]} ' ${{{role.upper()}_HOSTS:?}})"
