"""Each choice as the user's own commands, and in a few words."""

from typing import NamedTuple

from sweep.deploy import bash
from sweep.deploy.reading.deployment import Deployment
from sweep.deploy.reading.edits import edited
from sweep.deploy.servers import servers
from sweep.deploy.shell import start_note
from sweep.engines.server import MODEL, Server
from sweep.grids.columns import Columns
from sweep.planning.changes import Change

AS_IT_IS = "none"


class Advice(NamedTuple):
    """The columns of these names."""

    change: str
    command: str


def advice(deployment: Deployment, points: Columns, changes: list[Change]) -> list[Advice]:
    """The first point is the server as it is."""
    every = servers(points)
    return [
        _advice(deployment, every[0], after, points.row(number), change)
        for number, (after, change) in enumerate(zip(every, changes, strict=True))
    ]


def _advice(
    deployment: Deployment, before: list[Server], after: list[Server], row: Change, change: Change
) -> Advice:
    changed = {name.removeprefix("prefill_") for name in change}
    copies = 1 if changed & {"tp", "attention_dp"} else deployment.copies
    flags, texts = [], []
    for command, old, new in zip(deployment.commands, before, after, strict=True):
        command, own = edited(command, old, new, changed)
        flags += [f"{flag} to prefill" if new.role == "prefill" else flag for flag in own]
        together = 1 if new.role == "prefill" else copies
        count = round(row["replicas"] * row.get(f"{new.role}_workers", 1) / together)
        notes = [start_note(new, count, together)] if count > 1 or "replicas" in change else []
        notes += [note for note in new.notes if note not in old.notes]
        texts.append("\n".join([*bash.comments(notes), str(command)]))
    flags = [flag for flag in flags if flag.removesuffix(" to prefill") not in set(flags) - {flag}]
    if "weight_dtype" in change and after[-1].checkpoint.name == MODEL:
        flags = [f"a checkpoint in {change['weight_dtype']}"]
    return Advice(", ".join([*flags, *_fleet(row, change)]) or AS_IT_IS, "\n\n".join(texts))


def _fleet(row: Change, change: Change) -> list[str]:
    if "replicas" in change:
        return [f"as {row['replicas']:.0f} replica{'s' if row['replicas'] > 1 else ''}"]
    if "decode_workers" in change:
        return [f"{row['prefill_workers']:.0f}P + {row['decode_workers']:.0f}D"]
    return []
