"""What Compose and Kubernetes share: images, a process as a container's words, and YAML."""

from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import yaml

from sweep.deploy import bash
from sweep.deploy.service import Service
from sweep.engines.process import Process
from sweep.engines.server import Server, Template
from sweep.inputs.errors import InputError

PYTHON_IMAGE = "python:3.12-slim"
HUB_CACHE = "/root/.cache/huggingface"
MAX_START_SECONDS = 3600
"""To download a large model, load it and capture its graphs."""
DEMANDED = ("MODEL", "DRAFT_MODEL")
_OPTIONS_PATH = "/tmp/options.yaml"


class Start(NamedTuple):
    """How a container starts, with its texts as the target spells them."""

    program: list[str]
    arguments: list[str]
    environment: dict[str, str]


def start_of(process: Process, variable: Callable[[str], str], first: Sequence[str] = ()) -> Start:
    """`variable` spells a reference to one. `first` is our own Bash, to run before the process."""

    def spelled(text: str) -> str:
        if not isinstance(text, Template):
            return text.replace("$", "$$")  # Both targets read that as one dollar sign.
        return text.spelled(variable)

    process = process.filled(OPTIONS=_OPTIONS_PATH)
    lines = [*first, *([bash.writing(_OPTIONS_PATH, process.options)] if process.options else [])]
    words = [spelled(word) for word in process.words]
    environment = {name: spelled(value) for name, value in process.environment.items()}
    if not lines:
        return Start(words[:1], words[1:], environment)
    script = "\n".join(["set -e", *lines, 'exec "$@"', ""])
    return Start(["bash", "-c", spelled(script), "start"], words, environment)


def image_of(service: Service, server: Server) -> str:
    """Pinned to the version that was read."""
    if image := service.engine.image(server.gpu):
        return image
    raise InputError(
        f"no image of {service.engine.title} {service.engine.version} is known for "
        f'{server.gpu_name}. Use "shell".'
    )


def router_setup(service: Service) -> tuple[str, list[str]]:
    """The router's image, and what must be installed in it."""
    if package := service.router.package:
        return PYTHON_IMAGE, [f"pip install --quiet {package}"]
    return image_of(service, service.pools[0].server), []


def folder_of(server: Server) -> str:
    """The folder to mount, if its checkpoint is not on the Hub."""
    folder = PurePosixPath(server.checkpoint.name)
    if not folder.is_absolute():
        return ""
    # In the Hub's cache, a snapshot's files are links to a folder beside `snapshots`.
    return str(folder.parents[1] if folder.parent.name == "snapshots" else folder)


def notes_of(service: Service) -> list[str]:
    """For the top of a file."""
    notes = [*service.heading, *(note for pool in service.pools for note in pool.server.notes)]
    if set(DEMANDED) & set(service.engine.process(service.pools[0].server).variables):
        notes.append("Give that as a Hub id, or add a volume for its folder.")
    if service.is_disaggregated or service.pools[0].server.multi_host:
        notes.append("The prediction assumes RDMA between servers. Add your own devices for that.")
    return list(dict.fromkeys(notes))


class _Dumper(yaml.SafeDumper):
    """It writes scripts as blocks, and repeats what is shared."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    style = "|" if "\n" in text else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", str(text), style)


_Dumper.add_representer(str, _represent_text)


def as_yaml(notes: list[str], *documents: dict[str, Any]) -> str:
    """The text of a file."""
    text = yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1000)
    return "\n".join([*bash.comments(notes), text])
