"""Where the time of one point goes."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from sweep.deploy.servers import servers
from sweep.deploy.shell import as_command
from sweep.evidence.notes import point_notes
from sweep.evidence.variables import evidence_of
from sweep.execution import interpreter, points
from sweep.execution.gather import predict_rows
from sweep.formulas.breakdown import Line, breakdown
from sweep.grids.grid import Grid, one_point
from sweep.inputs.variables import VARIABLES, computed
from sweep.results.reader import GridLike, load_grid

UNITS = dict.fromkeys(Line._fields, "s") | {"ops": "FLOP", "bytes": "bytes"}
_NO_WORK = (0,) * (len(Line._fields) - 1)


def explain(grid: GridLike = None, **parameters: Any) -> pd.DataFrame:
    """Show where one point's time goes.

    Args:
        grid: A grid file, a dict of parameters or a saved result, with one value of each.
        **parameters: Values that override the grid's.

    Returns:
        A row for each phase and operation, over all layers, on one GPU. `ops` and `compute_time`
        are the useful arithmetic, and `padding_time` that of empty tiles and dequantising. `bound`
        is compute, memory, communication or overhead. `attrs` holds the point's variables, the
        GPU's rates in each phase (`roofs`), the engine's launch `command`, and `notes` on how far
        to trust the point.
    """
    return explain_grid(one_point(load_grid(grid, parameters), "explain"))


def _operation(name: str, kind: str, kinds: Sequence[str]) -> str:
    """Such as `decode_local_attention`. Sparse attention is named so only beside full attention."""
    word = {"sliding": "local_", "chunked": "local_", "compressed": "compressed_"}.get(kind, "")
    word = "sparse_" if kind == "sparse" and "full" in kinds else word
    return name.replace("attention", f"{word}attention")


def explain_grid(grid: Grid) -> pd.DataFrame:
    """`explain` for a checked grid without dimensions."""
    columns = grid.columns
    point, features = points.point(columns, few=True), points.features(columns, few=True)
    halvings = points.halvings(point, features)
    steps = interpreter.call_once(breakdown, point, halvings, features=features)
    steps = jax.tree.map(float, steps)
    kinds = columns.definitions.models[columns["model"].item()].architecture.attention
    names = [layers[0].kind for layers in kinds]
    rows = []
    for phase in ("prefill", "decode"):
        step = steps[phase]
        for kind, lines in zip(["", *names], step.rooflines, strict=True):
            for name, line in lines.items():
                bound = "compute" if line.compute_time > line.memory_time else "memory"
                rows.append((phase, _operation(name, kind, names), *line, bound))
        # With batch_overlap, only a part of the communication adds to the step.
        sent = sum(step.communication.values())
        exposed = (
            step.total
            - step.overhead
            - step.waiting
            - sum(line.time for g in step.rooflines for line in g.values())
        )
        share = exposed / sent if sent and columns["batch_overlap"] else 1
        rows += [
            (phase, name, *_NO_WORK, time * share, "communication")
            for name, time in step.communication.items()
        ]
        rows.append((phase, "engine_overhead", *_NO_WORK, step.overhead, "overhead"))
        rows.append((phase, "waiting_for_cpu", *_NO_WORK, step.waiting, "overhead"))
    table = pd.DataFrame(rows, columns=["phase", "operation", *Line._fields, "bound"])
    sums = dict.fromkeys(Line._fields, "sum") | {"bound": "first"}
    table = (
        table[table["time"] > 0]
        .groupby(["phase", "operation"], sort=False, as_index=False)
        .agg(sums)
    )

    wanted = computed(columns.traits)
    variables = {name: values.item() for name, values in predict_rows(columns, wanted).items()}
    variables |= evidence_of(columns).to_dict("records")[0]
    coded = {n: VARIABLES[n].flags[v] for n, v in variables.items() if VARIABLES[n].flags}
    roofs = {phase: (step.peak_flops, step.memory_bandwidth) for phase, step in steps.items()}
    command = ""
    if not np.isnan(variables["tpot"]):
        command = as_command(servers(columns.repeated())[0])
    table.attrs = (
        variables
        | coded
        | {"roofs": roofs, "command": command, "notes": point_notes(columns, variables)}
    )
    return table
