"""`sweep run`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sweep.cli import flags
from sweep.cli.flags import GridArgument
from sweep.cli.open import summarise
from sweep.cli.output import (
    SchedulerFlag,
    say,
    tell,
)
from sweep.inputs.outputs import check_writable, is_input


@flags.with_parameters("workloads", "workload", "title", "outputs", "sensitivities")
def run(
    parameters: dict[str, Any],
    grid: GridArgument = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The netCDF file [results/GRID.nc]")
    ] = None,
    compress: Annotated[
        bool, typer.Option("--compress", help="A smaller file, written more slowly.")
    ] = False,
    scheduler: SchedulerFlag = None,
) -> None:
    """Sweep a grid into a netCDF file, and summarise it."""
    checked = flags.load_grid(grid, parameters)
    if out is None:
        out = Path("results", f"{grid.stem if grid else 'sweep'}.nc")
        if is_input(out):
            out = out.with_stem(f"{out.stem}-again")
    check_writable(out)
    from sweep.results.run import save

    try:
        save(checked, out, scheduler, compress)
    except KeyboardInterrupt:
        tell("Interrupted. Repeat the command to go on from the finished blocks.")
        raise typer.Exit(130) from None
    say(f"Wrote {out}")
    summarise(out)
