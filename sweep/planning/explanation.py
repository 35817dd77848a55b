"""Where the time of one point goes."""

from typing import Any

import jax
import numpy as np
import pandas as pd

from sweep.execution import points
from sweep.execution.kernel import jit
from sweep.execution.reader import GridLike, load_grid
from sweep.execution.run import predict_rows
from sweep.formulas.breakdown import Line, breakdown
from sweep.inputs.errors import InputError, listing
from sweep.inputs.grid import Grid
from sweep.inputs.variables import VARIABLES
from sweep.planning.serve_command import serve_command

_breakdown = jit(breakdown, static_argnames="features")

UNITS = {"ops": "FLOP", "bytes": "bytes", "compute_time": "s", "memory_time": "s", "time": "s"}


def explain(grid: GridLike = None, **parameters: Any) -> pd.DataFrame:
    """One row for each phase and operation of one point: one step, over all layers, on one GPU.

    `bound` is compute, memory, communication or overhead. `attrs` holds the point's variables, the
    GPU's rates in each phase (`roofs`) and the matching `vllm serve` command (`command`).
    """
    return explain_grid(one_point(load_grid(grid, parameters), "explain"))


def one_point(grid: Grid, job: str) -> Grid:
    """A grid of one point, without dimensions."""
    if swept := [name for name, size in grid.sizes.items() if size > 1]:
        raise InputError(
            f"{listing(swept)}: {job} takes one point. Give each one value, as in "
            f"--{swept[0].replace('_', '-')} VALUE."
        )
    return grid.variant({name: grid.values[name].reshape(()) for name in grid.sizes})


def explain_grid(grid: Grid) -> pd.DataFrame:
    """`explain` for a checked grid without dimensions."""
    columns = grid.columns
    point, features = points.point(columns), points.features(columns)
    steps = jax.tree.map(
        float, _breakdown(point, features, np.int32(points.halvings(point, features)))
    )
    rows = []
    for phase in ("prefill", "decode"):
        step = steps[phase]
        for name, line in step.rooflines.items():
            rows.append(
                (
                    phase,
                    name,
                    *line,
                    "compute" if line.compute_time > line.memory_time else "memory",
                )
            )
        rows += [
            (phase, name, 0, 0, 0, 0, time, "communication")
            for name, time in step.communication.items()
        ]
        rows.append((phase, "engine_overhead", 0, 0, 0, 0, step.overhead, "overhead"))
    table = pd.DataFrame(rows, columns=["phase", "operation", *Line._fields, "bound"])
    table = table[table["time"] > 0].reset_index(drop=True)

    variables = {name: values.item() for name, values in predict_rows(columns).items()}
    coded = {n: VARIABLES[n].flags[v] for n, v in variables.items() if VARIABLES[n].flags}
    roofs = {phase: (step.peak_flops, step.memory_bandwidth) for phase, step in steps.items()}
    table.attrs = variables | coded | {"roofs": roofs, "command": serve_command(columns, variables)}
    return table
