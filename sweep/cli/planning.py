"""The commands about one configuration: explain, require and project."""

from typing import Annotated, Any

import typer

from sweep.cli import flags
from sweep.cli.output import (
    Destination,
    Format,
    FormatFlag,
    TableFile,
    say,
    show_frame,
    show_table,
    tell,
)
from sweep.cli.sweeping import GridArgument
from sweep.inputs.errors import listing
from sweep.inputs.units import show


@flags.with_parameters("workloads", "workload")
def explain(
    parameters: dict[str, Any],
    grid: GridArgument = None,
    form: FormatFlag = Format.table,
    out: TableFile = None,
) -> None:
    """Show where one point's time goes, and the commands that launch it."""
    destination, checked = Destination(form, out, grid), flags.load_grid(grid, parameters)
    from sweep.analysis.selection import label
    from sweep.planning import explanation

    table = explanation.explain(checked)
    facts = table.attrs
    destination.send_frame(
        table, explanation.UNITS, command=facts["command"], status=facts["status"]
    )
    if not destination.wants_text:
        if facts["status"] != "ok":
            tell(f"Warning: this point is not ok: {facts['status']}.")
        return
    shown = (
        "status",
        "concurrency",
        "limited_by",
        "ttft",
        "tpot",
        "throughput",
        "weight_memory",
        "kv_memory",
        "cost_per_million_tokens",
    )
    say(
        ", ".join(
            f"{name} {label(name, facts[name])}"
            for name in shown
            if name in facts and facts[name] == facts[name]
        )
    )
    for phase, rows in table.groupby("phase", sort=False):
        step = float(rows["time"].sum())
        compute = rows["time"][rows["bound"] == "compute"].sum() / step
        say(f"\nOne {phase} step on one GPU: {show(step, 's')}, {compute:.0%} compute-bound")
        cells = [
            [
                row["operation"],
                *(
                    show(row[name] / size, unit) if row[name] else "-"
                    for name, size, unit in _COLUMNS
                ),
                f"{row['time'] / step:.0%}",
                row["bound"],
            ]
            for row in rows.to_dict("records")
        ]
        show_table(
            [
                "operation",
                "GFLOP",
                "bytes",
                "compute time",
                "memory time",
                "time",
                "share",
                "bound",
            ],
            cells,
        )
    say("\n".join(["", *facts["notes"]]))
    say(f"\n{facts['command'] or 'It cannot run, so there is no command to serve it.'}")


_COLUMNS = (
    ("ops", 1e9, "1"),
    ("bytes", 1, "bytes"),
    ("compute_time", 1, "s"),
    ("memory_time", 1, "s"),
    ("time", 1, "s"),
)


def _as_table(dataset: Any) -> Any:
    """The variables along the dimensions, without the other coordinates."""
    import pandas as pd

    if dataset.dims:
        return dataset.reset_coords(drop=True).to_dataframe().reset_index()
    return pd.DataFrame(
        {name: values.values.reshape(1) for name, values in dataset.variables.items()}
    )


@flags.with_parameters("workloads", "workload")
def require(
    parameters: dict[str, Any],
    grid: GridArgument = None,
    form: FormatFlag = Format.table,
    out: TableFile = None,
) -> None:
    """Find the least hardware with which one replica meets the limits."""
    from sweep.execution.reader import load_grid
    from sweep.planning.requirement import clearing_gpus, least_hardware

    destination = Destination(form, out, grid)
    checked = load_grid(grid, parameters)
    table, clearing = _as_table(least_hardware(checked)), clearing_gpus(checked)
    destination.send_frame(table, catalog_gpus=clearing)
    if destination.wants_text:
        say("The least hardware per GPU; - means that no bandwidth is enough.\n")
        show_frame(table)
        if table["memory_bandwidth"].isna().all():
            say("\nThe whole load is on one replica here. Raise tp, or give its share of the load.")
        say(f"\nCatalog GPUs that clear it: {listing(clearing, 100) or 'none'}.")


Share = Annotated[
    str | None,
    typer.Option(metavar="SHARE", help="The phase's compute-bound share, for Amdahl's rule."),
]


@flags.with_parameters("workloads", "workload")
def project(
    parameters: dict[str, Any],
    grid: GridArgument = None,
    measured_throughput: Annotated[
        str | None, typer.Option(metavar="TOKENS/S", help="Of one replica on --gpu.")
    ] = None,
    to_gpu: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="The GPUs to carry it to.")
    ] = None,
    decode_compute_share: Share = None,
    prefill_compute_share: Share = None,
    form: FormatFlag = Format.table,
    out: TableFile = None,
) -> None:
    """Carry a measured throughput to other GPUs."""
    import sweep

    destination = Destination(form, out, grid)
    projected = sweep.project(
        grid,
        measured_throughput=measured_throughput,
        to_gpu=to_gpu and flags.read_flag("to_gpu", to_gpu),
        decode_compute_share=decode_compute_share,
        prefill_compute_share=prefill_compute_share,
        **parameters,
    )
    table = _as_table(projected)
    table = table[["to_gpu", *projected.data_vars]]
    destination.send_frame(table)
    if destination.wants_text:
        method = "Amdahl's rule" if projected.attrs["method"] == "amdahl" else "the full model"
        say(f"From {projected['gpu'].item()}, by {method}:\n")
        slowdowns = {
            name: table[name].map("{:.3f}".format) for name in table if name.endswith("slowdown")
        }
        show_frame(table.assign(**slowdowns))
