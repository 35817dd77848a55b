"""Carry a measured throughput to other GPUs."""

from typing import Any

import numpy as np
import xarray as xr

from sweep.execution.gather import predict_rows
from sweep.formulas.codes import Bound, Status
from sweep.grids.grid import Grid, one_point
from sweep.inputs.errors import InputError, listing, place, warn
from sweep.inputs.parameters import MEASURED_THROUGHPUT, ROOM_FOR_ALL, Parameter
from sweep.inputs.values import read_value
from sweep.inputs.variables import STATUS
from sweep.results.dataset import skeleton, variable_attributes
from sweep.results.reader import GridLike, load_grid

PHASES = {"decode": "tpot", "prefill": "ttft"}
_NO_ROOM = [Status.KV_CACHE_DOES_NOT_FIT, Status.BATCH_TOO_LARGE]
_SHARE = Parameter("share", "", "number", "share", high=1)


def project(
    grid: GridLike = None,
    *,
    measured_throughput: float | str | None = None,
    to_gpu: str | list[str] | None = None,
    decode_compute_share: float | str | None = None,
    prefill_compute_share: float | str | None = None,
    **parameters: Any,
) -> xr.Dataset:
    """Carry a throughput that you measured on one GPU over to others.

    With a compute share given, this is Amdahl's rule at an unchanged TPOT. Without, the full model
    runs the same point on both GPUs and supplies the ratio; a batch that no longer fits shrinks.

    Args:
        grid: The point that was measured, as a grid file, a dict of parameters or a saved result.
        measured_throughput: Its output tokens per second, on `gpu`.
        to_gpu: The GPU to project to, or a list.
        decode_compute_share: The share of decode time that compute bounds, as you profiled it.
        prefill_compute_share: The same for prefill.
        **parameters: Values that override the grid's.

    Returns:
        A dataset with the `throughput` to expect on each of `to_gpu`.
    """
    for name, value in (("measured_throughput", measured_throughput), ("to_gpu", to_gpu)):
        if value is None:
            example = "2520" if name == "measured_throughput" else "mi300a"
            raise InputError(
                f"{name} is missing. Give it, as in --{name.replace('_', '-')} {example}."
            )
    source = one_point(load_grid(grid, parameters), "project")
    with place("measured_throughput"):
        measured = read_value(MEASURED_THROUGHPUT, measured_throughput)
    with place("to_gpu"):
        gpus = source.read("gpu", to_gpu)
    shares = {}
    for phase, given in (("decode", decode_compute_share), ("prefill", prefill_compute_share)):
        if given is not None:
            with place(f"{phase}_compute_share"):
                shares[phase] = read_value(_SHARE, given)

    target = source.on_gpus(gpus)
    here = predict_rows(source.columns)
    needs_model = len(shares) < 2 or "search" in source.columns.traits
    if needs_model and np.isnan(here["throughput"]):
        raise InputError(
            f"the measured point is predicted not to run ({STATUS[here['status']]}). Check tp, the "
            "dtypes and batch_size against the measurement."
        )
    found = _by_amdahl(source, target, here, shares) if shares else _by_model(source, target, here)
    found["throughput"] = found["throughput"] * measured

    dimensions = ("to_gpu",) * gpus.ndim
    variables = {}
    for name, values in found.items():
        slowdown = {
            "units": "1",
            "long_name": f"Time of a {name.split('_')[0]} step, relative to the measured GPU",
        }
        attributes = slowdown if name.endswith("slowdown") else variable_attributes(name)
        dtype = np.int8 if "flag_values" in attributes else np.float32
        variables[name] = (
            dimensions,
            np.broadcast_to(values, gpus.shape).astype(dtype),
            attributes,
        )
    coordinates = {"to_gpu": (dimensions, gpus.astype(str)), "gpu": source.columns["gpu"].item()}
    return xr.Dataset(variables, coordinates, {"method": "amdahl" if shares else "model"})


def _rates(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    frame = skeleton(grid)
    return (
        (frame["peak_flops"] * frame["compute_scale"]).values,
        (frame["memory_bandwidth"] * frame["bandwidth_scale"]).values,
    )


def _by_amdahl(
    source: Grid, target: Grid, here: dict[str, Any], shares: dict[str, float]
) -> dict[str, Any]:
    compute, bandwidth = (
        new / old for new, old in zip(_rates(target), _rates(source), strict=True)
    )
    found = {}
    for phase in PHASES:
        share = shares.get(phase, here[f"{phase}_compute_share"])
        found[f"{phase}_slowdown"] = share / compute + (1 - share) / bandwidth
    exact = here["concurrency"] / found["decode_slowdown"]
    batch = np.maximum(np.floor(exact + 0.5), 1)
    check = predict_rows(target.columns.replace(batch_size=batch))
    if (stuck := np.isnan(check["tpot"])).any():
        warn(
            f"Amdahl's rule ignores memory, and on {listing(target.columns['gpu'][stuck])} this "
            "batch is predicted not to run. Leave the shares out to use the full model."
        )
    # Where the batch rounds to nothing, one request runs slower than those that were measured.
    too_slow = exact < 0.5
    return found | {
        "concurrency": batch,
        "throughput": np.where(too_slow, exact, batch) / here["concurrency"],
        "status": np.where(too_slow, Status.TPOT_LIMIT_MISSED, Status.OK),
    }


def _by_model(source: Grid, target: Grid, here: dict[str, Any]) -> dict[str, Any]:
    there = predict_rows(target.columns)
    limited_by = there.get("limited_by", Bound.NONE)
    if (shrinks := np.isin(there["status"], _NO_ROOM)).any():
        most = target.columns.replace(
            batch_size=np.nan, max_batch_size=np.ceil(here["concurrency"])
        )
        smaller = predict_rows(most)
        there = {name: np.where(shrinks, smaller[name], values) for name, values in there.items()}
        limited_by = np.where(
            shrinks,
            np.where(smaller["status"] == Status.OK, smaller["limited_by"], Bound.MEMORY),
            limited_by,
        )

    # The phases apart, at the measured batch, whether or not it fits.
    apart = {"serving": "static", "arrivals": "closed", "percentile": np.nan}
    apart |= {"capacity_scale": ROOM_FOR_ALL, "batch_size": np.ceil(here["concurrency"])}
    before, after = (predict_rows(grid.columns.replace(**apart)) for grid in (source, target))
    return {
        **{f"{phase}_slowdown": after[metric] / before[metric] for phase, metric in PHASES.items()},
        "concurrency": there["concurrency"],
        "throughput": there["throughput"] / here["throughput"],
        "status": there["status"],
        "limited_by": limited_by,
    }
