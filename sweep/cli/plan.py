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
from sweep.inputs.files import is_netcdf
from sweep.planning.searched import SEARCHED

_DEFAULTS = dict.fromkeys(SEARCHED, "searched") | {
    "input_tokens": "1,024",
    "output_tokens": "256",
    **flags.ASSUMED_SLOS,
    "replicas": "found; it cannot be given",
}


@flags.with_parameters("workloads", "workload", "title", defaults=_DEFAULTS)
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
    explore: Annotated[
        bool, typer.Option("--explore", help="Admit deployments unlike any that was measured.")
    ] = False,
    form: FormatFlag = Format.table,
) -> None:
    """Find the best deployment of a model for a load."""
    source: Any = grid
    if not (grid and is_netcdf(grid)):  # A mistake is then refused before JAX is imported.
        source, parameters = flags.merged(grid, parameters, ["model"]), {}
    from sweep.planning.plan import MAX_ADVISED, make_plan
    from sweep.presentation import plans

    planned = make_plan(source, parameters, out, launch, target, explore)
    if not (destination := Destination(form)).wants_text:
        destination.send_frame(planned.table, notes=planned.table.attrs["notes"])
        for note in planned.table.attrs["notes"]:
            tell(note)
    elif len(planned.answers) > 1:
        show_texts(plans.overview(planned))
        say()
        obstacles = [f"{a.title}: {a.obstacle}" for a in planned.answers if a.obstacle]
        if len(obstacles) > MAX_ADVISED:  # The overview has the gist of each.
            obstacles = []
        paragraphs([*planned.totals, *obstacles, *planned.assumptions, *plans.footnotes(planned)])
    elif (answer := planned.answers[0]).obstacle:
        paragraphs([f"No deployment works. {answer.obstacle}", *planned.assumptions])
    else:
        texts, legend = plans.best_of_each_gpu(answer.table, answer.case.goal)
        paragraphs(plans.recommendation(answer))
        say()
        show_texts(texts)
        paragraphs([legend, "", *answer.remarks, *plans.assumptions(answer, planned.assumed)])
    if planned.written:
        tell(f"Wrote {', '.join(map(str, planned.written))}")
