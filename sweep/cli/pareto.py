"""`sweep pareto`."""

from typing import Annotated, Any

import typer

from sweep.cli import flags
from sweep.cli.flags import GridArgument
from sweep.cli.output import (
    Destination,
    Format,
    FormatFlag,
    SchedulerFlag,
    SelectFlag,
    TableFile,
    say,
    show_frame,
    tell,
    tell_if_equal_lengths,
)

MAX_FRONT_ROWS = 60


NamesFlag = list[str] | None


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

    destination = Destination(form, out)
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
    tell_if_equal_lengths(front)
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
            front[[name for name in dict.fromkeys(wanted) if name in front]].head(MAX_FRONT_ROWS)
        )
        if len(front) > MAX_FRONT_ROWS:
            say(
                f"\nThe first {MAX_FRONT_ROWS} of {len(front):,} points. "
                "Narrow them with --select, or use --format csv."
            )
