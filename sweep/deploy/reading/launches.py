"""Find the servers in a command, a script, a Compose file, manifests, or a folder of those."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sweep.deploy import benchmark
from sweep.deploy.reading import manifests
from sweep.deploy.reading.command import Command, command_in
from sweep.deploy.reading.comments import Comments, comments_in
from sweep.deploy.reading.manifests import Container
from sweep.inputs.errors import InputError, place, quote
from sweep.inputs.files import PathLike, as_path, read_text
from sweep.inputs.shell.script import Script, Statement, file_key
from sweep.inputs.shell.secrets import text_without, value_without
from sweep.inputs.shell.words import shown

MAX_BYTES = 4 * 2**20
_POLICIES = {"cache_aware": "cache-aware", "round_robin": "round-robin"}
_AUTOSCALER = re.compile(r"kind: *(HorizontalPodAutoscaler|ScaledObject)")
_CURE = "Give the command that starts vLLM, SGLang or TensorRT-LLM, or a file that has it."


class Launch(NamedTuple):
    """A server's command, and how many run it."""

    command: Command
    replicas: int
    where: str
    statement: Statement
    is_alone: bool  # nothing stands around its command
    comments: Comments


class Launches(NamedTuple):
    """All that were found."""

    servers: list[Launch]
    routing: str | None


def launches_in(source: PathLike) -> Launches:
    """Text is a command, unless a file or folder has that name."""
    if isinstance(source, str) and not os.path.exists(os.path.expanduser(source)):
        if len(source.split()) < 2:
            name = quote(shown(text_without(source.partition("=")[0])))
            raise InputError(f"server: {name} is no file or folder. {_CURE}")
        where, parts = "server", [_in_text(source, Path(), "server")]
    else:
        with place("server"):
            path = as_path(source)
        where = str(path)
        parts = [_in_text(read_text(f, MAX_BYTES), f.parent, str(f)) for f in _files(path)]
    if not (servers := [server for part in parts for server in part.servers]):
        raise InputError(f"{where}: no server is started in it. {_CURE}")
    return Launches(servers, next(filter(None, (part.routing for part in parts)), None))


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    own = (file for file in path.iterdir() if file.suffix in (".sh", ".yaml", ".yml"))
    return sorted(file for file in own if file.name != benchmark.SCRIPT)


def _in_text(text: str, folder: Path, where: str) -> Launches:
    # Pages put no-break spaces into the commands that are copied from them.
    text = shown(text).replace("\u00a0", " ").replace("\r\n", "\n")
    with place(where):
        containers = _containers(text, folder)
    comments, statements = comments_in(text), [s for c in containers for s in c.script.statements]
    if _AUTOSCALER.search(text):
        for statement in statements:
            statement.within.add("an autoscaler")
    servers = [own for each in containers for own in _launches(each, comments, folder, where)]
    return Launches(servers, next(filter(None, (_routing(s.words) for s in statements)), None))


def _launches(
    container: Container, comments: Comments, folder: Path, file: str
) -> Iterator[Launch]:
    where = f"{file}: {container.name}" if container.name else file
    statements = container.script.statements
    for statement in statements:
        if container.replicas == 0 or not (command := command_in(statement.words)):
            continue
        with place(where):
            if container.replicas is None:
                raise InputError("replicas: expected a whole number. Write it in its place.")
            command = _with_options(command, statement, folder)
        replicas = container.replicas * comments.replicas
        around = container.name, statement.exported, statement.within
        is_alone = len(statements) == 1 and not any(around)
        if not command.engine.reader.is_follower(command.given):
            yield Launch(command, replicas, where, statement, is_alone, comments)


def _containers(text: str, folder: Path) -> list[Container]:
    if not manifests.is_manifest(text):
        return [Container("", Script().read(text), 1)]
    lines = read_text(folder / ".env", MAX_BYTES) if (folder / ".env").is_file() else ""
    pairs = re.findall(r"""(?m)^(?:export +)?(\w+) *= *(["']?)(.*?)\2(?: +#.*| *)$""", lines)
    return manifests.containers_in(text, Script({n: v for n, _, v in pairs}).variables)


def _routing(words: list[str]) -> str | None:
    policy = re.search(r"router.* --policy[ =](\w+)", " ".join(words))
    return _POLICIES.get(policy[1]) if policy else None


def _with_options(command: Command, statement: Statement, folder: Path) -> Command:
    """Its file is one that the script wrote, a ConfigMap's, or one that lies here."""
    command = replace(command, variables=statement.variables)
    if not (flag := command.options_flag):
        return command
    path = shown(str(command.given[flag]))
    name = file_key(path)
    text = statement.files.get(name)
    nearby = [
        file for file in (folder / os.path.expanduser(path), folder / name) if os.path.isfile(file)
    ]
    if text is None and not nearby:
        raise InputError(f"{flag}: its file {quote(path)} is not here. Copy it to {folder / name}.")
    with place(path):
        text = read_text(nearby[0], MAX_BYTES) if text is None else text
        documents = manifests.yaml_documents(text)
        if not isinstance(options := next(iter(documents), None) or {}, dict):
            raise InputError("expected the engine's options, as a table. Check the file.")
    return replace(command, options=value_without(options))
