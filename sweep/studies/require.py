"""The least hardware that meets the SLOs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from sweep.execution.gather import predict_rows
from sweep.formulas.codes import Status
from sweep.grids.columns import Columns, is_set
from sweep.grids.grid import Grid
from sweep.inputs.errors import InputError, place
from sweep.inputs.gpus import gpu_catalog
from sweep.inputs.parameters import ROOM_FOR_ALL
from sweep.inputs.variables import STATUS, attributes
from sweep.results.dataset import skeleton
from sweep.results.reader import GridLike, load_grid

BANDWIDTHS = (1e9, 1e16)
CAPACITIES = (1e8, 1e15)
PROBES, ROUNDS = 48, 3
MARGIN = 1.005
"""On the bandwidth, so that a finite memory is enough under random arrivals."""
ROUNDING = 1.0001
"""On the capacity, so that float32 does not leave it just short."""

MAX_POINTS = 20_000


def require(grid: GridLike = None, **parameters: Any) -> xr.Dataset:
    """Find the least hardware with which one replica meets the SLOs.

    Args:
        grid: As for `run`, with an SLO and with `batch_size` or `request_rate`. Its `gpu` supplies
            the links and the engine's constants.
        **parameters: Values that override the grid's.

    Returns:
        For each GPU of the replica, the least `memory_bandwidth` at each `peak_flops`, and the
        `memory_capacity` needed. The bandwidth is NaN where none is enough; the capacity serves
        every `peak_flops` that has a bandwidth.
    """
    return least_hardware(load_grid(grid, parameters))


def least_hardware(grid: Grid) -> xr.Dataset:
    """`require` for a checked grid."""
    _check(grid)
    grid = _with_flops_axis(grid)
    if grid.points > MAX_POINTS:
        raise InputError(
            f"require takes up to {MAX_POINTS:,} points, not {grid.points:,}. Use fewer."
        )
    columns = grid.columns
    probing = replace(
        columns,
        values={name: values[..., None] for name, values in columns.values.items()},
        shape=(*columns.shape, PROBES),
    )

    def meets(**figures: Any) -> np.ndarray:
        return _meets(probing.replace(**figures))

    plenty = CAPACITIES[1]
    bandwidth = MARGIN * _least(
        lambda b: meets(memory_bandwidth=b, memory_capacity=plenty), BANDWIDTHS, columns
    )
    # Where no bandwidth is enough, the capacity is still that of the load without its SLOs.
    hopeless = np.isnan(bandwidth)[..., None]
    limits = {
        name: np.where(hopeless, np.inf, probing[name]) for name in ("ttft_limit", "tpot_limit")
    }
    fastest = np.where(hopeless, BANDWIDTHS[1], bandwidth[..., None])
    capacity = _least(
        lambda c: meets(memory_bandwidth=fastest, memory_capacity=c, **limits), CAPACITIES, columns
    )
    axis = list(grid.sizes).index("peak_flops")
    counted = ~np.isnan(bandwidth) | np.isnan(bandwidth).all(axis, keepdims=True)
    capacity = np.fmax.reduce(np.where(counted, capacity, np.nan), axis) * ROUNDING

    frame = skeleton(grid).drop_vars(["memory_bandwidth", "memory_capacity"])
    others = [name for name in grid.sizes if name != "peak_flops"]
    variables = {
        "memory_bandwidth": (
            list(grid.sizes),
            bandwidth.astype(np.float32),
            attributes("memory_bandwidth"),
        ),
        "memory_capacity": (others, capacity.astype(np.float32), attributes("memory_capacity")),
    }
    return xr.Dataset(variables, frame.coords)


def clearing_gpus(grid: Grid) -> list[str]:
    """The catalog GPUs on which one replica meets the same demand, at any point of the grid."""
    everywhere = grid.on_gpus(np.array(list(gpu_catalog()), object))
    axis = list(everywhere.sizes).index("gpu")
    clears = np.moveaxis(_meets(everywhere.columns), axis, 0).reshape(len(gpu_catalog()), -1)
    return [name for name, row in zip(gpu_catalog(), clears, strict=True) if row.any()]


def _meets(columns: Columns) -> np.ndarray:
    fleet = "fleet" in columns.traits
    result = predict_rows(columns, ("status", "replicas") if fleet else ("status",))
    ok = result["status"] == Status.OK
    return ok & ~(_has_load(columns) & (result["replicas"] > 1)) if fleet else ok


def _has_load(columns: Columns) -> np.ndarray:
    return is_set(columns["request_rate"]) | is_set(columns["users"])


def _least(
    meets: Callable[[np.ndarray], np.ndarray], bounds: tuple[float, float], columns: Columns
) -> np.ndarray:
    """The first value that meets the demand, by ever finer scans from below.

    Bisection could step over it, since TTFT is not always monotone in the hardware.
    """
    low, high = (np.full(columns.shape, bound) for bound in bounds)
    possible = None
    for _ in range(ROUNDS):
        probes = np.geomspace(low, high, PROBES, axis=-1)
        passed = meets(probes)
        possible = passed.any(-1) if possible is None else possible
        first = np.where(passed.any(-1), passed.argmax(-1), PROBES - 1)[..., None]
        high = np.take_along_axis(probes, first, -1)[..., 0]
        low = np.take_along_axis(probes, np.maximum(first - 2, 0), -1)[..., 0]
    return np.where(possible, high, np.nan)  # type: ignore[arg-type]


def _check(grid: Grid) -> None:
    columns = grid.columns
    for name in ("memory_bandwidth", "memory_capacity", "replicas", "gpu_budget"):
        if columns.uses(name):
            raise InputError(
                f"{name}: require finds the hardware of one replica itself. Leave it out."
            )
    has_load, has_batch = _has_load(columns), is_set(columns["batch_size"])
    if not (has_load | has_batch).all():
        raise InputError(
            "require needs a load. Give batch_size as a number, users or request_rate."
        )
    if not (
        has_load | np.isfinite(columns["ttft_limit"]) | np.isfinite(columns["tpot_limit"])
    ).all():
        raise InputError("require needs an SLO to meet. Give ttft_limit, tpot_limit or slo.")
    if "disaggregated" in columns.traits:
        raise InputError('serving: require sizes one replica. Use "continuous" or "static".')
    status = predict_rows(columns.replace(capacity_scale=ROOM_FOR_ALL), ("status",))["status"]
    for fault in ("invalid_parallelism", "context_too_long", "batch_too_large"):
        if (status == STATUS.index(fault)).all():
            raise InputError(
                f"no hardware can run this: {fault}. Change tp, the lengths or max_batched_tokens."
            )


def _with_flops_axis(grid: Grid) -> Grid:
    """The rates that were given, or an eighth to eight times the GPU's."""
    if "peak_flops" in grid.values:
        return grid.variant({"peak_flops": grid.values["peak_flops"].reshape(-1)})
    own = float(skeleton(grid)["peak_flops"].median())
    rates = np.array([float(f"{own * 2 ** (step / 2):.4g}") for step in range(-6, 7)])
    with place("require"):
        widened = grid.variant({"peak_flops": rates})
        widened.columns  # noqa: B018 - refuses several weight dtypes
    return widened
