"""The commands that size a deployment and check it: plan and simulate."""

import math
import shutil
import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

from sweep.cli import flags
from sweep.cli.output import (
    Destination,
    Format,
    FormatFlag,
    TableFile,
    check_output,
    say,
    show_table,
    show_texts,
    tell,
)
from sweep.cli.sweeping import GridArgument
from sweep.inputs.files import is_netcdf
from sweep.inputs.units import show


def _paragraphs(lines: list[str]) -> None:
    width = min(shutil.get_terminal_size((120, 24)).columns, 120)
    for line in lines:
        say(
            textwrap.fill(
                line, width, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
            )
        )


@flags.with_parameters("workloads", "workload", "title")
def plan(
    parameters: dict[str, Any],
    grid: GridArgument = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="Save the points searched as netCDF.")
    ] = None,
    launch: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the best one's launch scripts.")
    ] = None,
    form: FormatFlag = Format.table,
) -> None:
    """Find the best deployment of a model for a load."""
    check_output(out, None if grid and is_netcdf(grid) else grid)
    merged = flags.merged(grid, parameters, ["model"])
    from sweep.planning.plan import make_plan
    from sweep.presentation import plans

    planned, destination = make_plan(merged, {}, out, launch), Destination(form)
    if not destination.wants_text:
        destination.send_frame(planned.table, notes=planned.table.attrs["notes"])
        for note in planned.table.attrs["notes"]:
            tell(note)
    elif len(planned.cases) > 1:
        show_texts(plans.overview(planned))
        say()
        obstacles = [f"{case.title}: {case.obstacle}" for case in planned.cases if case.obstacle]
        _paragraphs(
            [
                *obstacles * (len(obstacles) < 4),
                *planned.table.attrs["notes"][: bool(planned.assumed)],
                *plans.footnotes(planned),
            ]
        )
    elif (case := planned.cases[0]).obstacle:
        _paragraphs([f"No deployment works. {case.obstacle}", *planned.table.attrs["notes"][:-1]])
    else:
        _paragraphs(plans.recommendation(case))
        say(f"\nThe best on each GPU, of {planned.searched:,} tried:")
        show_texts(plans.best_of_each_gpu(case))
        say()
        _paragraphs(plans.facts(case, planned.assumed))
    if planned.written:
        tell(f"Wrote {', '.join(map(str, planned.written))}")


@flags.with_parameters("workloads", "workload")
def simulate(
    parameters: dict[str, Any],
    grid: GridArgument = None,
    requests: Annotated[str, typer.Option(metavar="COUNT", help="How many to replay.")] = "20000",
    replicas: Annotated[str, typer.Option(metavar="COUNT", help="They are fed in turn.")] = "1",
    seed: Annotated[str, typer.Option(metavar="NUMBER", help="Of the random draws.")] = "0",
    plot: Annotated[
        Path | None, typer.Option(help="Draw latency over time, as PNG, SVG or PDF.")
    ] = None,
    form: FormatFlag = Format.table,
    out: TableFile = None,
) -> None:
    """Replay one point's requests step by step, beside the closed form."""
    destination, merged = (
        Destination(form, out, grid, parameters.get("trace")),
        flags.merged(grid, parameters),
    )
    from sweep.planning.replay.simulation import Replay

    if plot:
        from sweep.presentation.plots import files, timeline

        files.check_format(plot)
        check_output(plot, grid)
    replay = Replay.checked(merged, {}, requests, replicas, seed)
    table = replay.run()
    destination.send_frame(table, {"arrival": "s"})
    if destination.wants_text:
        _show_replay(replay, table)
    if plot:
        limits = {metric: replay.point[f"{metric}_limit"] for metric in ("ttft", "tpot")}
        files.save(timeline.timeline_figure(table, limits), plot)
        tell(f"Wrote {plot}")


def _show_replay(replay: Any, table: Any) -> None:
    from sweep.planning.replay.simulation import settled
    from sweep.planning.trust import EQUAL_LENGTHS

    point, steady = replay.point, settled(table)
    load = "in a closed loop" if replay.closed else f"at {show(replay.rate)} a second"
    how = {"trace": ", with the trace's own times", "poisson": ", at random"}.get(
        table.attrs["arrivals"], ""
    )
    pools = (
        f"{replay.prefills} prefill and {replay.decoders} decode"
        if replay.prefills
        else replay.decoders
    )
    say(f"{len(table):,} requests {load}{how}. Replicas: {pools}.\n")
    rows, mean = [], replay.closed_form()
    for percentile in [
        math.nan,
        *sorted({50, 90, 99, *[point["percentile"]] * (point["percentile"] > 0)}),
    ]:
        tail = percentile > 0
        closed = (replay.closed_form(percentile) if not replay.closed else {}) if tail else mean
        cells = [f"p{percentile:g}" if tail else "mean"]
        for metric in ("ttft", "tpot"):
            seen = steady[metric].quantile(percentile / 100) if tail else steady[metric].mean()
            cells += [show(float(seen), "s"), show(closed.get(metric, math.nan), "s")]
        rows.append(cells)
    show_table(["", "TTFT replayed", "TTFT closed form", "TPOT replayed", "TPOT closed form"], rows)
    early, overloaded = len(table) - len(steady), math.isnan(mean["ttft"])
    uneven = not replay.closed and (replay.traced or replay.decoders > 1)
    notes = {
        f"Raise --requests to replay the trace's other {replay.left_out:,}.": replay.left_out,
        f"The first {early:,} requests, which met emptier replicas, are not counted.": early,
        "The replicas cannot carry this, so the queue grows while the replay lasts.": overloaded,
        "The closed form takes Poisson arrivals at each replica, without bursts or turns.": uneven,
        EQUAL_LENGTHS: not (point["input_cv"] or point["output_cv"]),
    }
    say()
    _paragraphs([note for note, applies in notes.items() if applies])
