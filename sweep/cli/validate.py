"""`sweep validate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sweep.cli import flags
from sweep.cli.flags import Measurements
from sweep.cli.measurements import show_as_read, show_errors
from sweep.cli.output import (
    Destination,
    Format,
    FormatFlag,
    TableFile,
    say,
)
from sweep.inputs.outputs import check_writable


@flags.with_parameters()
def validate(
    parameters: dict[str, Any],
    files: Measurements,
    plot: Annotated[
        Path | None, typer.Option(help="Draw predicted against measured, as PNG, SVG or PDF.")
    ] = None,
    form: FormatFlag = Format.table,
    out: TableFile = None,
) -> None:
    """Compare predictions with measurements."""
    import sweep

    destination = Destination(form, out)
    if plot:
        from sweep.presentation.plots import accuracy
        from sweep.presentation.plots import files as pictures

        pictures.check_format(plot)
    validated = sweep.validate(files, **parameters)
    if plot:
        check_writable(plot)
    destination.send_frame(validated)
    if destination.wants_text:
        show_as_read(validated)
        for by in (None, "gpu", "model", "engine"):
            say(f"\nAbsolute error by {by}:" if by else "\nAbsolute error:")
            show_errors(validated, by)
    if plot:
        pictures.save(accuracy.accuracy_figure(validated), plot)
