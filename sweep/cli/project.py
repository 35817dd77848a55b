"""`sweep project`."""

from typing import Annotated, Any

import typer

from sweep.cli import flags
from sweep.cli.flags import GridArgument
from sweep.cli.output import (
    Destination,
    Format,
    FormatFlag,
    TableFile,
    as_table,
    say,
    show_frame,
)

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

    destination = Destination(form, out)
    projected = sweep.project(
        grid,
        measured_throughput=measured_throughput,
        to_gpu=to_gpu and flags.read_flag("to_gpu", to_gpu),
        decode_compute_share=decode_compute_share,
        prefill_compute_share=prefill_compute_share,
        **parameters,
    )
    table = as_table(projected)
    table = table[["to_gpu", *projected.data_vars]]
    destination.send_frame(table)
    if destination.wants_text:
        method = "Amdahl's rule" if projected.attrs["method"] == "amdahl" else "the full model"
        say(f"From {projected['gpu'].item()}, by {method}:\n")
        slowdowns = {
            name: table[name].map("{:.3f}".format) for name in table if name.endswith("slowdown")
        }
        show_frame(table.assign(**slowdowns))
