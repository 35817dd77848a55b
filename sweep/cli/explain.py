"""`sweep explain`."""

from typing import Any

from sweep.cli import flags
from sweep.cli.flags import GridArgument
from sweep.cli.output import (
    Destination,
    Format,
    FormatFlag,
    TableFile,
    say,
    show_table,
    tell,
)
from sweep.inputs.units import show

_COLUMNS = (
    ("ops", 1e9, "1"),
    ("bytes", 1, "bytes"),
    ("compute_time", 1, "s"),
    ("padding_time", 1, "s"),
    ("memory_time", 1, "s"),
    ("time", 1, "s"),
)


@flags.with_parameters("workloads", "workload")
def explain(
    parameters: dict[str, Any],
    grid: GridArgument = None,
    form: FormatFlag = Format.table,
    out: TableFile = None,
) -> None:
    """Show where one point's time goes, and the commands that launch it."""
    destination, checked = Destination(form, out), flags.load_grid(grid, parameters)
    import pandas as pd

    from sweep.results.labels import label
    from sweep.studies import explain as explanation

    table = explanation.explain(checked)
    facts = table.attrs
    destination.send_frame(
        table, explanation.UNITS, command=facts["command"], status=facts["status"]
    )
    if not destination.wants_text:
        if facts["status"] != "ok":
            why = facts["notes"] if facts["status"] == "unsupported" else []
            tell(" ".join([f"Warning: this point is not ok: {facts['status']}.", *why]))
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
            f"{name} {label(name, facts[name])}" for name in shown if pd.notna(facts.get(name))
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
                "padding",
                "memory time",
                "time",
                "share",
                "bound",
            ],
            cells,
        )
    say("\n".join(["", *facts["notes"]]))
    say(f"\n{facts['command'] or 'It cannot run, so there is no command to serve it.'}")
