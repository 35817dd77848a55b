"""Each choice as the user's own commands, and in a few words."""

from typing import NamedTuple

from sweep.deploy import bash
from sweep.deploy.reading.command import Command
from sweep.deploy.reading.deployment import Deployment
from sweep.deploy.reading.edits import edited
from sweep.deploy.reading.launches import Launch
from sweep.deploy.servers import servers
from sweep.deploy.shell import start_note
from sweep.engines.server import MODEL, Server
from sweep.grids.columns import Columns
from sweep.inputs.errors import listing
from sweep.inputs.parameters import PARAMETERS
from sweep.inputs.shell.secrets import demanded
from sweep.planning.changes import Change

AS_IT_IS = "none"


class Advice(NamedTuple):
    """A choice's `change` and `command` columns."""

    change: str
    command: str


class _Pool(NamedTuple):
    """A pool before any change."""

    launch: Launch
    command: Command  # with what the user has given in place of its flags
    server: Server
    copies: int


def advice(deployment: Deployment, points: Columns, changes: list[Change]) -> list[Advice]:
    """The first point is the server as it is."""
    every = servers(points)
    pools = _pools(deployment, points, every[0])
    return [
        _advice(pools, after, points.row(number), change)
        for number, (after, change) in enumerate(zip(every, changes, strict=True))
    ]


def _pools(deployment: Deployment, points: Columns, asked: list[Server]) -> list[_Pool]:
    own = points.row()
    typed = {n: PARAMETERS[n].default if v is None else v for n, v in deployment.overridden.items()}
    typed = {name: value for name, value in typed.items() if value != own[name]}
    started = servers(points.replace(**typed))[0] if typed else asked
    changed, pools = _of_either_pool(typed), []
    for launch, old, new in zip(deployment.launches, started, asked, strict=True):
        command = edited(launch.command, old, new, changed).command
        for name in launch.statement.exported:  # Without its key, a server would be open to all.
            if name.endswith("API_KEY"):
                command = command.with_variable(name, demanded(name))
        copies = deployment.copies if new.role != "prefill" and _keeps_copies(changed) else 1
        pools.append(_Pool(launch, command, new, copies))
    return pools


def _of_either_pool(change: Change) -> set[str]:
    return {name.removeprefix("prefill_") for name in change}


def _keeps_copies(changed: set[str]) -> bool:
    return not changed & {"tp", "attention_dp"}


def _advice(pools: list[_Pool], after: list[Server], row: Change, change: Change) -> Advice:
    changed, is_dealt_anew = _of_either_pool(change), bool(_fleet(row, change))
    flags, texts = {}, []
    for pool, new in zip(pools, after, strict=True):
        command, flags[new.role] = edited(pool.command, pool.server, new, changed)
        copies = pool.copies if _keeps_copies(changed) else 1
        count = round(row["replicas"] * row.get(f"{new.role}_workers", 1) / copies)
        notes = _where_it_goes(pool.launch)
        notes += [start_note(new, count, copies)] if count > 1 or is_dealt_anew else []
        if is_dealt_anew:
            command = command.on_other_gpus()
        if is_dealt_anew and count > 1:
            notes.append("Give each its own GPUs and ports, and list them in a router.")
        notes += [note for note in new.notes if note not in pool.server.notes]
        texts.append("\n".join([*bash.comments(notes), str(command)]))

    words = flags[after[-1].role]
    words += [f"{flag} to prefill" for flag in flags.get("prefill", ()) if flag not in words]
    if "weight_dtype" in change and after[-1].checkpoint.name == MODEL:
        words = [f"a checkpoint in {change['weight_dtype']}"]
    return Advice(", ".join([*words, *_fleet(row, change)]) or AS_IT_IS, "\n\n".join(texts))


def _where_it_goes(launch: Launch) -> list[str]:
    if launch.is_alone:
        return []
    variables = listing(name for name in launch.statement.exported if name.isidentifier())
    rest = f"the rest, which sets {variables}" if variables else "the rest"
    return [f"This takes the place of the engine's command in {launch.where!a}. Keep {rest}."]


def _fleet(row: Change, change: Change) -> list[str]:
    if "replicas" in change:
        return [f"as {row['replicas']:.0f} replica{'s' if row['replicas'] > 1 else ''}"]
    if "decode_workers" in change:
        return [f"{row['prefill_workers']:.0f}P + {row['decode_workers']:.0f}D"]
    return []
