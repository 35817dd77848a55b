"""`sweep simulate`."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from sweep.cli import flags
from sweep.cli.flags import GridArgument
from sweep.cli.output import (
    Destination,
    Format,
    FormatFlag,
    TableFile,
    check_output,
    paragraphs,
    say,
    show_table,
    tell,
)
from sweep.inputs.units import show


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
    from sweep.simulation.simulate import Simulation

    if plot:
        from sweep.presentation.plots import files, timeline

        files.check_format(plot)
        check_output(plot, grid)
    replay = Simulation.checked(merged, {}, requests, replicas, seed)
    table = replay.run()
    destination.send_frame(table, {"arrival": "s"})
    if destination.wants_text:
        _show_replay(replay, table)
    if plot:
        limits = {metric: replay.point[f"{metric}_limit"] for metric in ("ttft", "tpot")}
        files.save(timeline.timeline_figure(table, limits), plot)
        tell(f"Wrote {plot}")


def _show_replay(replay: Any, table: Any) -> None:
    from sweep.evidence.notes import EQUAL_LENGTHS
    from sweep.simulation.simulate import settled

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
    rows, mean = [], replay.analytical()
    for percentile in [
        math.nan,
        *sorted({50, 90, 99, *[point["percentile"]] * (point["percentile"] > 0)}),
    ]:
        tail = percentile > 0
        closed = (replay.analytical(percentile) if not replay.closed else {}) if tail else mean
        cells = [f"p{percentile:g}" if tail else "mean"]
        for metric in ("ttft", "tpot"):
            seen = steady[metric].quantile(percentile / 100) if tail else steady[metric].mean()
            cells += [show(float(seen), "s"), show(closed.get(metric, math.nan), "s")]
        rows.append(cells)
    show_table(["", "TTFT replayed", "TTFT closed form", "TPOT replayed", "TPOT closed form"], rows)
    early, overloaded = len(table) - len(steady), math.isnan(mean["ttft"])
    uneven = not replay.closed and (replay.traced or replay.decoders > 1)
    notes = {
        f"Raise --requests to replay the trace's other {replay.omitted:,}.": replay.omitted,
        f"The first {early:,} requests, which met emptier replicas, are not counted.": early,
        "The replicas cannot carry this, so the queue grows while the replay lasts.": overloaded,
        "The closed form takes Poisson arrivals at each replica, without bursts or turns.": uneven,
        EQUAL_LENGTHS: not (point["input_cv"] or point["output_cv"]),
    }
    say()
    paragraphs([note for note, applies in notes.items() if applies])
