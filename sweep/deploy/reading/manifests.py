"""What the containers of a Compose file or of Kubernetes manifests run."""

import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import yaml

from sweep.engines.registry import REAL_ENGINES
from sweep.inputs.documents import section
from sweep.inputs.errors import InputError, place
from sweep.inputs.shell.script import Script, file_key
from sweep.inputs.shell.secrets import demanded, is_secret
from sweep.inputs.shell.words import unknown

_MANIFEST = re.compile(r'(?m)^(services|apiVersion|kind) *:|^[ {]*"(services|apiVersion)":')
_SCRIPT = re.compile(r"""(?m)^#!|<<-? *['"]?\w+['"]?( |$)""")
_IN_COMPOSE = re.compile(r"\$\$|\$(\w+)|\$\{(\w+)(?:(:?[-?+])((?:[^{}]|\{[^{}]*\})*))?\}")
_IN_KUBERNETES = re.compile(r"\$\$|\$\((\w+)\)")


class Container(NamedTuple):
    """One kind of them."""

    name: str
    script: Script
    replicas: int | None  # if it is a whole number


def is_manifest(text: str) -> bool:
    """As against a script, which may also write one."""
    start = _MANIFEST.search(text)
    return start is not None and not _SCRIPT.search(text[: start.start()])


def yaml_documents(text: str) -> list[Any]:
    """The error names the line alone, since its text may be a key."""
    try:
        return list(yaml.safe_load_all(text))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        raise InputError(
            f"{f'line {mark.line + 1}: ' if mark else ''}not plain YAML. Mend it, or give what "
            "`helm template` or `docker compose config` prints."
        ) from None


def containers_in(text: str, variables: Mapping[str, str]) -> list[Container]:
    """`variables` are those of the `.env` file beside it, which Compose reads."""
    documents = _tables(yaml_documents(text))
    documents += [item for document in documents for item in _tables(document.get("items"))]
    maps = {_name(d): section(d, "data") for d in documents if d.get("kind") == "ConfigMap"}
    found: list[Container] = []
    for document in documents:
        for name, service in section(document, "services").items():
            with place(name):
                found += [_of_service(str(name), own, variables) for own in _tables([service])]
        with place(_name(document)):
            found += _of_workload(document, maps)
    return found


def _tables(items: Any) -> list[dict[str, Any]]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _name(document: dict[str, Any]) -> str:
    return str(section(document, "metadata").get("name", ""))


def _count(replicas: Any) -> int | None:
    return int(replicas) if str(replicas).isdecimal() else None


def _text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _started(image: Any, program: list[str], arguments: list[str]) -> list[str]:
    """An image may bring its own program."""
    for reader in (engine.reader for engine in REAL_ENGINES.values()):
        own = reader.programs[0].split()
        if reader.image and reader.image in str(image) and arguments[:2] != own:
            program = program or own
    return program + arguments


def _of_service(name: str, service: dict[str, Any], variables: Mapping[str, str]) -> Container:
    assumed = set()

    def variable(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if not name:
            return "$"
        if variables.get(name):
            return variables[name]
        if (match[3] or "").endswith("-") and not is_secret(name):
            assumed.add(name)
            return _IN_COMPOSE.sub(variable, match[4])
        return unknown(f"${{{name}}}")

    def filled(value: Any) -> str:
        return _IN_COMPOSE.sub(variable, _text(value))

    def words(key: str) -> list[str]:
        if isinstance(value := service.get(key) or [], list):
            return [filled(word) for word in value]
        try:
            return shlex.split(filled(value).replace("\\\n", " "))
        except ValueError:
            raise InputError(f"{key}: a quote is left open. Close it.") from None

    environment = service.get("environment")
    pairs = (_text(item).split("=", 1) for item in environment) if type(environment) is list else ()
    environment = section(service, "environment") | dict(p for p in pairs if len(p) == 2)
    script = Script({str(k): filled(v) for k, v in environment.items() if v is not None})
    assumed.clear()
    started = _started(service.get("image"), words("entrypoint"), words("command"))
    replicas = filled(section(service, "deploy").get("replicas", service.get("scale", 1)))
    for statement in script.run(started).statements:
        statement.assumed.update(assumed)
    return Container(name, script, _count(replicas))


def _of_workload(document: dict[str, Any], maps: dict[str, dict[str, Any]]) -> Iterator[Container]:
    """Of a LeaderWorkerSet, the leader has the server's command."""
    spec = section(document, "spec")
    group = section(spec, "leaderWorkerTemplate")
    template = section(group, "leaderTemplate") or section(group, "workerTemplate")
    template = template or section(spec, "template") or document
    files = _files(section(template, "spec"), maps)
    for container in _tables(section(template, "spec").get("containers")):
        variables = _environment(container, maps)
        program, arguments = (
            [_filled(word, variables) for word in words] if isinstance(words, list) else []
            for words in (container.get("command"), container.get("args"))
        )
        script = Script(variables, files).run(_started(container.get("image"), program, arguments))
        yield Container(_name(document), script, _count(spec.get("replicas", 1)))


def _files(pod: dict[str, Any], maps: dict[str, dict[str, Any]]) -> dict[str, str]:
    """Those of the ConfigMaps. Where several have a file of one name, the pod's own counts."""
    volumes = _tables(pod.get("volumes"))
    volumes += [
        each for own in volumes for each in _tables(section(own, "projected").get("sources"))
    ]
    mounted = [maps.get(str(section(own, "configMap").get("name")), {}) for own in volumes]
    tables = (*maps.values(), *mounted)
    return {file_key(key): _text(text) for data in tables for key, text in data.items()}


def _environment(container: dict[str, Any], maps: dict[str, dict[str, Any]]) -> dict[str, str]:
    """Secrets are never looked up."""
    variables: dict[str, str] = {}
    for source in _tables(container.get("envFrom")):
        data = maps.get(str(section(source, "configMapRef").get("name")), {})
        variables |= {str(key): _text(value) for key, value in data.items()}
    for entry in _tables(container.get("env")):
        reference = section(section(entry, "valueFrom"), "configMapKeyRef")
        mapped = maps.get(str(reference.get("name")), {}).get(str(reference.get("key")))
        if (value := entry.get("value", mapped)) is not None:
            variables[str(entry.get("name"))] = _filled(value, variables)
        elif is_secret(name := str(entry.get("name"))):
            variables[name] = demanded(name)
    return variables


def _filled(value: Any, variables: Mapping[str, str]) -> str:
    def variable(match: re.Match[str]) -> str:
        if not (name := match[1]):
            return "$"
        if name in variables and not is_secret(name):
            return variables[name]
        return unknown(f"${{{name}}}") if name.isupper() else match[0]  # That is for a shell.

    return _IN_KUBERNETES.sub(variable, _text(value))
