"""Tables of measured runs."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from sweep.calibration.measured.benchmarks import is_benchmark, read_benchmarks
from sweep.grids.columns import Columns, is_set
from sweep.grids.tables import Places, TableLike, is_empty, read_table, row_place, table_in
from sweep.inputs.errors import InputError, find, fold, warn
from sweep.inputs.files import PathLike, as_path
from sweep.inputs.parameters import MEASURED_THROUGHPUT, Parameter
from sweep.inputs.sheets import sheet_text
from sweep.inputs.values import read_value

Measurements: TypeAlias = TableLike | Sequence[PathLike]

METRICS = {
    "ttft": Parameter("ttft", "", "number", "s", low=1e-9, high=1e6, plausible=(0, 300)),
    "tpot": Parameter("tpot", "", "number", "s", low=1e-9, high=1e6, plausible=(0, 2)),
    "throughput": MEASURED_THROUGHPUT,
}
SCORED = METRICS | {
    "energy_per_token": Parameter("energy", "", "number", "J", low=1e-9, high=1e9),
    "ttft_p99": METRICS["ttft"],
    "tpot_p99": replace(METRICS["tpot"], plausible=(0, 5)),
}
ENOUGH_RUNS, USUAL_TTFT = 10, 30
"""So many bare TTFTs with a median below this are in seconds."""


def read_measurements(source: Measurements, given: dict[str, Any]) -> pd.DataFrame:
    """One table from a table or from files, with `measured_*` in base units.

    `given` are the parameters that the user supplied beside them.
    """
    sources: list[Any] = [source]
    if isinstance(source, list | tuple) and source and isinstance(source[0], str | os.PathLike):
        sources = list(source)
    frames = [_read(item, given) for item in sources]
    frame = frames[0]
    if len(frames) > 1:
        places = [row_place(part, row) for part in frames for row in range(len(part))]
        frame = pd.concat(map(_with_whole_paths, frames), ignore_index=True)
        frame.attrs = {"places": Places(enumerate(places))}
    for metric, parameter in SCORED.items():
        frame[f"measured_{metric}"] = _in_base_units(frame, f"measured_{metric}", parameter)
    if frame[[f"measured_{metric}" for metric in SCORED]].isna().all(axis=None):
        raise InputError(
            "the table has no measurements. Give measured_ttft or measured_tpot in seconds, or "
            "measured_throughput in output tokens/s."
        )
    return frame


def _with_whole_paths(frame: pd.DataFrame) -> pd.DataFrame:
    """Where a cell names a file beside its table, with that folder in front."""
    folder = frame.attrs.get("folder", "")

    def whole(cell: Any) -> Any:
        is_beside = isinstance(cell, str) and cell and os.path.exists(os.path.join(folder, cell))
        return os.path.join(folder, cell) if is_beside else cell

    names = [name for name in ("model", "engine", "trace") if name in frame]
    return frame.assign(**{name: frame[name].map(whole) for name in names})


def _in_base_units(frame: pd.DataFrame, column: str, parameter: Parameter) -> np.ndarray:
    values, cells = np.full(len(frame), np.nan), list(frame.get(column, ()))
    bare = [cell for cell in cells if isinstance(cell, int | float) and not is_empty(cell)]
    # An overloaded run waits for minutes. Among enough others that are in seconds, so is it.
    if "ttft" in column and len(bare) >= ENOUGH_RUNS and np.median(bare) < USUAL_TTFT:
        parameter = replace(parameter, plausible=(0, parameter.high))
    for row, cell in enumerate(cells):
        if not is_empty(cell):
            try:
                values[row] = read_value(parameter, cell)
            except InputError as error:
                raise InputError(f"{row_place(frame, row)}: {column}: {error}") from None
    return values


def _read(source: Any, given: dict[str, Any]) -> pd.DataFrame:
    if not isinstance(source, str | os.PathLike):
        return read_table(source)
    path = as_path(source)
    path = path / "profile_export_aiperf.json" if path.is_dir() else path
    text = sheet_text(path)
    if not is_benchmark(text, path):
        return table_in(text, path)
    frame = read_table(read_benchmarks(text, path, given))
    frame.attrs = {"places": Places(frame["source"].items())}
    for name, default in (("tp", 1), ("engine", "vllm")):
        if frame[name].isna().any() and not find(name, given):
            warn(f"{path} does not record {name}, so {default} is assumed. Set it with --{name}.")
    return frame.dropna(axis="columns", how="all")


def as_run(columns: Columns) -> Columns:
    """The points that measured runs stand for. A run had one replica unless it says otherwise, and
    a closed loop's batch is its users, of whom those without room queued."""
    users, batch, replicas = columns["users"], columns["batch_size"], columns["replicas"]
    looped = (columns["arrivals"] == "closed") & (columns["serving"] == "continuous")
    batched = looped & is_set(batch) & ~is_set(users)
    loaded = is_set(users) | (is_set(columns["request_rate"]) & ~is_set(batch))
    replicas = np.where(~is_set(replicas) & (loaded | batched), 1.0, replicas)
    columns = columns.replace(users=np.where(batched, batch * replicas, users), replicas=replicas)
    return replace(columns, measured=True)


def is_scored(frame: pd.DataFrame) -> np.ndarray:
    """The rows with no reason in `exclude`."""
    cells = frame.get("exclude", [None] * len(frame))
    return np.array(
        [is_empty(cell) or fold(str(cell)) in ("false", "no", "0", "0.0") for cell in cells]
    )
