"""`sweep simulate`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sweep.cli import flags
from sweep.cli.flags import GridArgument
from sweep.cli.output import (
    Destination,
    Format,
    FormatFlag,
    TableFile,
    paragraphs,
    say,
    show_table,
    tell,
)
from sweep.inputs.outputs import check_writable
from sweep.inputs.units import show

if TYPE_CHECKING:
    from sweep.simulation.simulate import Simulation


@flags.with_parameters("workloads", "workload")
def simulate(
    parameters: dict[str, Any],
    grid: GridArgument = None,
    requests: Annotated[str, typer.Option(metavar="COUNT", help="How many to simulate.")] = "20000",
    seed: Annotated[str, typer.Option(metavar="NUMBER", help="Of the random draws.")] = "0",
    plot: Annotated[
        Path | None, typer.Option(help="Draw latency over time, as PNG, SVG or PDF.")
    ] = None,
    form: FormatFlag = Format.table,
    out: TableFile = None,
) -> None:
    """Simulate one point's requests step by step, beside the analytical model."""
    merged, destination = flags.merged(grid, parameters), Destination(form, out)
    from sweep.simulation.simulate import Simulation

    if plot:
        from sweep.presentation.plots import files, timeline

        files.check_format(plot)
        check_writable(plot)
    simulation = Simulation.checked(merged, {}, requests, seed)
    table = simulation.run_and_warn()
    destination.send_frame(table, {"arrival": "s"})
    if destination.wants_text:
        _show(simulation, table)
    if plot:
        limits = {metric: simulation.point[f"{metric}_limit"] for metric in ("ttft", "tpot")}
        files.save(timeline.timeline_figure(table, limits), plot)
        tell(f"Wrote {plot}")


def _show(simulation: "Simulation", table: Any) -> None:
    from sweep.evidence.notes import EQUAL_LENGTHS
    from sweep.simulation.settling import settled

    point, steady = simulation.point, settled(table)
    say(f"{len(table):,} requests {_load(simulation)}. Replicas: {_replicas(simulation)}.\n")

    mean, percentiles = simulation.analytical(), {50, 90, 99}
    if point["percentile"] > 0:
        percentiles.add(point["percentile"])
    rows = [_row("mean", steady.mean(), mean)]
    for percentile in sorted(percentiles):
        predicted = {} if simulation.closed else simulation.analytical(percentile)
        rows.append(_row(f"p{percentile:g}", steady.quantile(percentile / 100), predicted))
    show_table(["", "TTFT simulated", "TTFT analytical", "TPOT simulated", "TPOT analytical"], rows)

    notes = []
    if early := len(table) - len(steady):
        notes.append(f"The first {early:,} requests, which met emptier replicas, are not counted.")
    if math.isnan(mean["ttft"]):
        notes.append("The replicas cannot carry this, so the queue grows for as long as it lasts.")
    if "cache_hit_rate" in table.attrs:
        rates = (show(100 * found["cache_hit_rate"]) for found in (table.attrs, mean))
        notes.append("Prefix cache hits: {}% simulated, {}% analytical.".format(*rates))
    if simulation.traced:
        notes.append("The analytical model takes Poisson arrivals, without the trace's bursts.")
    if not (point["input_cv"] or point["output_cv"]):
        notes.append(EQUAL_LENGTHS)
    say()
    paragraphs(notes)


def _load(simulation: "Simulation") -> str:
    if simulation.closed:
        return f"from {simulation.users:,} users in a closed loop"
    how = "with the trace's own times" if simulation.traced else "at random"
    return f"at {show(simulation.rate)} a second, {how}"


def _replicas(simulation: "Simulation") -> str:
    if simulation.prefills:
        return f"{simulation.prefills} prefill and {simulation.decoders} decode"
    return str(simulation.decoders)


def _row(statistic: str, simulated: Any, predicted: dict[str, float]) -> list[str]:
    cells = [statistic]
    for metric in ("ttft", "tpot"):
        cells += [show(float(simulated[metric]), "s"), show(predicted.get(metric, math.nan), "s")]
    return cells
