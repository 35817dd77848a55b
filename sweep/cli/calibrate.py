"""`sweep calibrate`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from sweep.cli import flags
from sweep.cli.flags import Measurements
from sweep.cli.measurements import show_as_read, show_errors
from sweep.cli.output import (
    say,
)


@flags.with_parameters()
def calibrate(
    parameters: dict[str, Any],
    files: Measurements,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The profile [results/ENGINE-profile.toml]")
    ] = None,
) -> None:
    """Fit an engine profile to measurements."""
    import sweep

    held_out = sweep.calibrate(files, out=out, **parameters)
    show_as_read(held_out)
    say("\nAbsolute error on held-out rows:")
    show_errors(held_out, None)
    before = ", ".join(
        f"{metric} {error:.1%}" for metric, error in held_out.attrs["error_before"].items()
    )
    say(f"\nMedian error before calibration: {before}.")
    say(
        f"Wrote {held_out.attrs['profile']}. Use it with --engine "
        f"{shlex.quote(held_out.attrs['profile'])}"
    )
