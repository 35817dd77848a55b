"""The commands that sweep, and that summarise or filter what was swept."""

import math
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
    show_table,
    tell,
)
from sweep.inputs.parameters import PARAMETERS

MOST_ROWS = 10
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
    from sweep.execution.reader import is_result, load_grid
    from sweep.execution.run import save

    checked = load_grid(grid, parameters)
    if out is None:
        out = Path("results", f"{grid.stem if grid else 'sweep'}.nc")
        if grid and grid.resolve() == out.resolve():
            out = out.with_stem(f"{out.stem}-again")
    check_output(out, None if grid and is_result(grid) else grid)
    try:
        save(checked, out, scheduler, compress)
    except KeyboardInterrupt:
        tell("Interrupted. Repeat the command to go on from the finished blocks.")
        raise typer.Exit(130) from None
    say(f"Wrote {out}")
    summarise(out)


def summarise(file: Annotated[Path, typer.Argument(help="A saved result.")]) -> None:
    """Summarise a saved result."""
    from sweep.analysis import summary
    from sweep.analysis.selection import dimensions
    from sweep.execution.reader import open_lazily

    with open_lazily(file) as result:
        if title := result.attrs.get("title"):
            say(title)
        counts = summary.status_counts(result)
        points, sizes = (
            sum(counts.values()),
            [f"{name} ({result.sizes[name]:,})" for name in dimensions(result)],
        )
        say(f"{points:,} points: {' x '.join(sizes)}" if sizes else "1 point")
        say(f"{counts.get('ok', 0):,} feasible\n")
        show_table(
            ["status", "points", "share"],
            [[s, f"{n:,}", f"{n / points:.1%}"] for s, n in counts.items()],
        )
        target = summary.goal(result)
        if points == 1 and target:
            _show_point(result)
        elif target and "ok" in counts:
            _show_cases(result, target)
        say()
        for caveat in summary.caveats(result):
            say(caveat)


def _show_point(result: Any) -> None:
    from sweep.analysis.selection import label
    from sweep.inputs.variables import VARIABLES

    say()
    values = {
        name: v.values.item()
        for name, v in result.data_vars.items()
        if v.size == 1 and name != "status"
    }
    rows = [
        [n, VARIABLES[n].flags[v] if n == "limited_by" else label(n, v)] for n, v in values.items()
    ]
    show_table(["variable", "value"], rows)


def _show_cases(result: Any, target: str) -> None:
    from sweep.analysis import summary

    cases, count = summary.chosen_cases(result)
    for case in cases:
        if target.startswith("fleet"):
            heading = "Largest fleets within the budget" if summary.sign(target) < 0 else "Cheapest fleets that meet the limits"
            best = summary.best_of_each(case.points, target).head(MOST_ROWS)
        elif "limited_by" in result and "tpot_limit" in result.coords and (case.points["tpot_limit"] < math.inf).all():
            # Every batch has grown up to the TPOT limit, so a front against TPOT would be noise.
            heading = f"Best configuration of each GPU within the limits, by {target}"
            best = summary.best_of_each(case.points, target).head(MOST_ROWS)
        else:
            heading, front = f"Pareto configurations, {target} against tpot", summary.trade_off(case.points, target)
            best = summary.landmarks(front, summary.choices(case.points), MOST_ROWS)
            heading += f" ({len(best)} of {len(front):,})" * (len(best) < len(front))
        say(f"\n{heading}{', for ' * bool(case.title)}{case.title}:")
        if best.empty:
            say("None is feasible" + " and has a price." * ("cost" in target))
        else:
            show_frame(best[summary.points_of_interest(best, case.points, target)])
    if count > len(cases):
        say(
            f"\nThat is {len(cases)} of {count:,} sets of conditions. `sweep pareto` gives the front of each."
        )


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
    objectives = [flags.names(minimize), flags.names(maximize)]
    front = sweep.pareto(
        source,
        *objectives,
        flags.names(by),
        flags.selection(select),
        scheduler=scheduler,
        **parameters,
    )
    destination.send_frame(front)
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
                f"\nThe first {MOST_FRONT_ROWS} of {len(front):,} points. Narrow them with --select, or use --format csv."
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
    if destination.form is Format.table:
        shown = ("concurrency", "ttft", "tpot", "throughput", "cost_per_million_tokens", "status")
        show_frame(
            points[
                [
                    name
                    for name in points
                    if name in PARAMETERS or name in shown or "outputs" in parameters
                ]
            ]
        )
