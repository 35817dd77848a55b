"""A user's command, with the flags changed in which two of our own servers would differ."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from sweep.deploy.reading.command import Command, as_json
from sweep.engines.process import values_of
from sweep.engines.server import Server, Template
from sweep.inputs.shell.secrets import demanded
from sweep.inputs.shell.words import shown


class Edited(NamedTuple):
    """A new command, and in words its changed flags that stand for the changed parameters."""

    command: Command
    flags: list[str]


def edited(command: Command, before: Server, after: Server, changed: Collection[str]) -> Edited:
    """`before` is what the command starts, and `changed` the parameters that make it `after`."""
    engine = command.engine
    old, new = (_flags(command, server) for server in (before, after))
    replaced = [flag for name in changed for flag in engine.reader.replaced.get(name, ())]
    edits = {flag: new.get(flag) for flag in replaced} | dict(_differences(old, new))
    edits = {flag: v for flag, v in edits.items() if v is not None or _has(command, flag)}
    for flag in engine.reader.graph_limits if "max_batch_size" in changed else ():
        if 0 < (command.given.number(flag) or 0) < after.capacity.max_sequences:
            edits[flag] = after.capacity.max_sequences
    for flag, value in edits.items():
        command = command.with_flag(flag, value)
    variables, new_variables = (engine.process(server).environment for server in (before, after))
    for name, value in _differences(variables, new_variables):
        command = command.with_variable(name, value)

    meant = {*changed, "attention_dp"} if "tp" in changed else changed
    named = [flag.name for flag in engine.flags if flag.parameter in meant]
    named += [engine.reader.model_flag, *(flag for flag in replaced if flag not in new)]
    main = [flag for flag in edits if flag in named or flag.partition(".")[0] in named]
    return Edited(command, [_in_words(flag, edits[flag]) for flag in main or edits])


def _has(command: Command, flag: str) -> bool:
    return command.given[flag] is not None


def _flags(command: Command, server: Server) -> dict[str, Any]:
    """A switch that is off is left out of a command line, but must be said in a file."""
    flags = values_of(command.engine.flags, server)
    flags[command.engine.reader.model_flag] = server.checkpoint.name
    return {name: v for name, v in flags.items() if v is not False or not name.startswith("-")}


def _differences(
    old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """The new values, None where one has gone. Of a table, only the entries that differ."""
    for name in {**old, **new}:
        one, other = old.get(name), new.get(name)
        if isinstance(one, dict) and isinstance(other, dict):
            yield from _differences(one, other, f"{prefix}{name}.")
        elif one != other:
            yield prefix + name, _demanding(other)


def _demanding(value: Any) -> Any:
    """Our own variables become ones that the user must set."""
    if isinstance(value, dict):
        return {key: _demanding(own) for key, own in value.items()}
    return value.spelled(demanded) if isinstance(value, Template) else value


def _in_words(flag: str, value: Any) -> str:
    if value is None:
        return f"removing {flag}"
    text = shown(value if isinstance(value, str) else as_json(value))
    if not flag.startswith("-"):
        return f"{flag}: {text}"
    return flag if value is True else f"{flag} {text}"
