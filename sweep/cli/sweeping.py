"""The commands that sweep, and that filter what was swept."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from sweep.cli import flags
from sweep.cli.output import (
    Destination,
    Format,
    FormatFlag,
    SchedulerFlag,
    SelectFlag,
    TableFile,
    check_output,
    say,
    show_frame,
    tell,
)
from sweep.cli.summary import summarise
from sweep.inputs.files import is_netcdf
from sweep.inputs.parameters import PARAMETERS

MOST_FRONT_ROWS = 60

GridArgument = Annotated[
    Path | None, typer.Argument(help="A grid file, or a saved result.", show_default=False)
]
NamesFlag = list[str] | None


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
        if grid and os.path.realpath(grid) == os.path.realpath(out):
            out = out.with_stem(f"{out.stem}-again")
    check_output(out, None if grid and is_netcdf(grid) else grid)
    from sweep.execution.run import save

    try:
        save(checked, out, scheduler, compress)
    except KeyboardInterrupt:
        tell("Interrupted. Repeat the command to go on from the finished blocks.")
        raise typer.Exit(130) from None
    say(f"Wrote {out}")
    summarise(out)


@flags.with_parameters("workloads", "workload", "outputs", "sensitivities")
def pareto(
    parameters: dict[str, Any],
    source: GridArgument = None,
    minimize: Annotated[
        NamesFlag, typer.Option(metavar="NAMES", help="[cost_per_million_tokens,tpot]")
    ] = None,
    maximize: Annotated[
        NamesFlag, typer.Option(metavar="NAMES", help="Objectives to maximise.")
    ] = None,
    by: Annotated[
        NamesFlag,
        typer.Option(metavar="NAMES", help="A front for each; none pools all [the conditions]"),
    ] = None,
    select: SelectFlag = None,
    form: FormatFlag = Format.table,
    out: TableFile = None,
    scheduler: SchedulerFlag = None,
) -> None:
    """Print the non-dominated points of a result, or of a grid without storing it."""
    import sweep

    destination = Destination(form, out, source)
    front = sweep.pareto(
        source,
        minimize=flags.names(minimize),
        maximize=flags.names(maximize),
        by=flags.names(by),
        select=flags.selection(select),
        scheduler=scheduler,
        **parameters,
    )
    destination.send_frame(front)
    _say_if_equal(front)
    if front.empty:
        tell("The front is empty: no point is ok and has every objective.")
    elif destination.form is Format.table:
        wanted = [
            *front.attrs["dimensions"],
            "concurrency",
            "ttft",
            "tpot",
            "throughput_per_gpu",
            *front.attrs["objectives"],
            "limited_by",
        ]
        if "batch_size" in wanted:
            wanted.remove("concurrency")
        show_frame(
            front[[name for name in dict.fromkeys(wanted) if name in front]].head(MOST_FRONT_ROWS)
        )
        if len(front) > MOST_FRONT_ROWS:
            say(
                f"\nThe first {MOST_FRONT_ROWS} of {len(front):,} points. "
                "Narrow them with --select, or use --format csv."
            )


@flags.with_parameters("outputs", "sensitivities")
def evaluate(
    parameters: dict[str, Any],
    table: Annotated[Path, typer.Argument(help="A CSV file with one point in each row.")],
    form: FormatFlag = Format.table,
    out: TableFile = None,
) -> None:
    """Predict one point for each row of a table."""
    import sweep

    destination = Destination(form, out, table)
    points = sweep.evaluate(table, **parameters)
    destination.send_frame(points)
    _say_if_equal(points)
    if destination.form is Format.table:
        shown = ("concurrency", "ttft", "tpot", "throughput", "cost_per_million_tokens", "status")
        wanted = [n for n in points if n in PARAMETERS or n in shown or "outputs" in parameters]
        show_frame(points[wanted])


def _say_if_equal(points: Any) -> None:
    from sweep.analysis.summary import has_equal_percentiles
    from sweep.planning.trust import EQUAL_LENGTHS

    if has_equal_percentiles(points):
        tell(EQUAL_LENGTHS)
