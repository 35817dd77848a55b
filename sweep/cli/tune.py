"""`sweep tune`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from sweep.cli import flags
from sweep.cli.output import (
    Destination,
    Format,
    FormatFlag,
    TableFile,
    paragraphs,
    say,
    show_texts,
    tell,
)
from sweep.inputs.errors import InputError

if TYPE_CHECKING:
    from sweep.planning.tuning.tune import Tuning

_DEFAULTS = (
    dict.fromkeys(("model", "engine", "tp", "pp", "replicas"), "the server's")
    | dict.fromkeys(("input_tokens", "output_tokens", "request_rate"), "from the metrics")
    | flags.ASSUMED_SLOS
)


@flags.with_parameters(defaults=_DEFAULTS)
def tune(
    parameters: dict[str, Any],
    server: Annotated[
        list[str],
        typer.Argument(
            metavar="SERVER",
            help="Its command in quotes, or a script, Compose file, manifest or folder with it.",
            show_default=False,
        ),
    ],
    metrics: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE_OR_URL", help="One or two dumps of /metrics, or its URL."),
    ] = None,
    interval: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Between the dumps, or since the start [URL: 30 s]."),
    ] = None,
    out: TableFile = None,
    form: FormatFlag = Format.table,
) -> None:
    """Find a running server's headroom, and the flags worth changing."""
    if len(server) > 1:  # The usual message would repeat the words, and with them any key.
        raise InputError(
            "server: give one. Put its whole command in quotes, and --metrics before each dump."
        )
    destination = Destination(form, out)
    from sweep.planning.tuning.tune import make_tuning

    tuning = make_tuning(server[0], metrics, interval, parameters)
    destination.send_frame(tuning.table, notes=tuning.table.attrs["notes"])
    if destination.wants_text:
        _show(tuning)
    else:
        for note in tuning.table.attrs["notes"]:
            tell(note)


def _show(tuning: "Tuning") -> None:
    import pandas as pd

    from sweep.planning.changes import QUALITY
    from sweep.planning.tuning.findings import as_read
    from sweep.presentation import tuning as tables
    from sweep.presentation.wording import demand

    situation, rows = tuning.situation, tuning.table[1:]
    paragraphs([*as_read(situation, tuning.table), demand(pd.Series(situation.point.row())), ""])
    if situation.comparison:
        show_texts(tables.comparison(situation.comparison.table))
        say()
    warnings = [note for note in tuning.cautions if note.startswith("Warning")]
    paragraphs([*warnings, *tuning.headroom, ""])
    changes, of_precision = rows[~rows["changes_precision"]], rows[rows["changes_precision"]]
    if len(singles := changes[changes["changes"] == 1]):
        show_texts(tables.changes(pd.concat([tuning.table[:1], singles])))
        say()
    paragraphs([tuning.verdict, ""])
    if len(changes):
        say(changes["command"].iloc[0] + "\n")
    if len(of_precision):
        paragraphs([f"Lower precisions, each alone. {QUALITY}"])
        show_texts(tables.changes(of_precision))
        say()
    paragraphs([note for note in tuning.cautions if note not in warnings])
