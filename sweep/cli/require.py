"""`sweep require`."""

from typing import Any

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
from sweep.inputs.errors import listing


@flags.with_parameters("workloads", "workload")
def require(
    parameters: dict[str, Any],
    grid: GridArgument = None,
    form: FormatFlag = Format.table,
    out: TableFile = None,
) -> None:
    """Find the least hardware with which one replica meets the SLOs."""
    from sweep.results.reader import load_grid
    from sweep.studies.require import clearing_gpus, least_hardware

    destination = Destination(form, out)
    checked = load_grid(grid, parameters)
    table, clearing = as_table(least_hardware(checked)), clearing_gpus(checked)
    destination.send_frame(table, catalog_gpus=clearing)
    if destination.wants_text:
        say("The least hardware per GPU; - means that no bandwidth is enough.\n")
        show_frame(table)
        if table["memory_bandwidth"].isna().all():
            say("\nThe whole load is on one replica here. Raise tp, or give its share of the load.")
        say(f"\nCatalog GPUs that clear it: {listing(clearing, 100) or 'none'}.")
