"""`sweep plan`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sweep.cli import flags
from sweep.cli.flags import GridArgument
from sweep.cli.output import (
    Destination,
    Format,
    FormatFlag,
    paragraphs,
    say,
    show_texts,
    tell,
)

MAX_OBSTACLES = 3


@flags.with_parameters("workloads", "workload", "title")
def plan(
    parameters: dict[str, Any],
    grid: GridArgument = None,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", help="Save the search (.nc) or the table (.csv, .json)."),
    ] = None,
    launch: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the best one's launch files.")
    ] = None,
    target: Annotated[
        str, typer.Option(metavar="NAME", help="What they are for: shell, compose or kubernetes.")
    ] = "shell",
    form: FormatFlag = Format.table,
) -> None:
    """Find the best deployment of a model for a load."""
    merged = flags.merged(grid, parameters, ["model"])
    from sweep.planning.plan import make_plan
    from sweep.presentation import plans

    planned, destination = make_plan(merged, {}, out, launch, target), Destination(form)
    if not destination.wants_text:
        destination.send_frame(planned.table, notes=planned.table.attrs["notes"])
        for note in planned.table.attrs["notes"]:
            tell(note)
    elif len(planned.cases) > 1:
        show_texts(plans.overview(planned))
        say()
        obstacles = [f"{case.title}: {case.obstacle}" for case in planned.cases if case.obstacle]
        if len(obstacles) > MAX_OBSTACLES:  # The overview has the gist of each.
            obstacles = []
        paragraphs([*obstacles, *planned.assumptions, *plans.footnotes(planned)])
    elif (case := planned.cases[0]).obstacle:
        paragraphs([f"No deployment works. {case.obstacle}", *planned.assumptions])
    else:
        paragraphs(plans.recommendation(case))
        say(f"\nThe best on each GPU, of {planned.searched:,} tried:")
        show_texts(plans.best_of_each_gpu(case))
        say()
        paragraphs(plans.facts(case, planned.assumed))
    if planned.written:
        tell(f"Wrote {', '.join(map(str, planned.written))}")
