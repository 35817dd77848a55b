"""`sweep evaluate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sweep.cli import flags
from sweep.cli.output import (
    Destination,
    Format,
    FormatFlag,
    TableFile,
    show_frame,
    tell_if_equal_lengths,
)
from sweep.inputs.parameters import PARAMETERS
from sweep.inputs.variables import PARAMETER_COUNTS


@flags.with_parameters("outputs", "sensitivities")
def evaluate(
    parameters: dict[str, Any],
    table: Annotated[Path, typer.Argument(help="A CSV file with one point in each row.")],
    form: FormatFlag = Format.table,
    out: TableFile = None,
) -> None:
    """Predict one point for each row of a table."""
    import sweep

    destination = Destination(form, out)
    points = sweep.evaluate(table, **parameters)
    destination.send_frame(points)
    tell_if_equal_lengths(points)
    if destination.form is Format.table:
        shown = ("concurrency", "ttft", "tpot", "throughput", "cost_per_million_tokens", "status")
        known = (*PARAMETERS, *PARAMETER_COUNTS, *shown)
        wanted = [name for name in points if name in known or "outputs" in parameters]
        show_frame(points[wanted])
