"""The grid behind a result, which xarray may since have sliced, reduced or concatenated."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sweep.execution.gather import predict_rows
from sweep.grids.columns import blank
from sweep.grids.definitions import NAMED, Definitions
from sweep.grids.grid import DEPLOYMENT, Grid, is_config_key, restored
from sweep.inputs.errors import InputError, listing, place
from sweep.inputs.parameters import DISAGGREGATED_ONLY, PARAMETERS
from sweep.results.dataset import skeleton
from sweep.version import FORMAT_VERSION, __version__

TOLERANCE = 0.02
"""Within this share, a joined result's coordinates must give back its values."""
MAX_CHECKED = 64


def check_format(result: xr.Dataset) -> None:
    """Refuse what is no whole result of a known format."""
    version = result.attrs.get("format_version")
    if "incomplete" in result.attrs:
        raise InputError("this result is incomplete. Repeat the command that wrote it.")
    if version is None or "grid" not in result.attrs:
        raise InputError(
            "not a result of sweep, or one that has lost its attributes. Run the grid again."
        )
    if version != FORMAT_VERSION:
        raise InputError(
            f"its format_version is {version}, and this release reads {FORMAT_VERSION}. "
            "Upgrade llm-sweep."
        )


def record_of(result: xr.Dataset) -> dict[str, Any]:
    """The resolved grid in a result's attributes; empty if they were lost."""
    try:
        return json.loads(result.attrs.get("grid", "{}"))
    except (TypeError, ValueError):
        raise InputError("the grid that this result records is damaged. Run it again.") from None


def config_keys(result: xr.Dataset) -> list[str]:
    """The keys of its `architecture`."""
    return list(filter(is_config_key, record_of(result).get("parameters", ())))


def lacking(name: str) -> InputError:
    """The error for a coordinate that a reduction or `drop=True` has removed."""
    return InputError(
        f"{name}: the result no longer says which {name} its points have. Select with "
        f".sel({name}=...) and without drop=True, in place of reducing over it."
    )


def check_whole(result: xr.Dataset) -> None:
    """Refuse a result whose points cannot be told apart any more."""
    for name, stored in record_of(result).get("parameters", {}).items():
        swept = stored == "coordinate" or (isinstance(stored, list) and len(stored) > 1)
        if swept and name not in result.coords:
            raise lacking(name)
    for name in ("gpu", "serving", "model"):
        if "grid" in result.attrs and name not in result.coords:
            raise lacking(name)


def definitions_of(result: xr.Dataset) -> Definitions:
    """What the names in a result stand for. A part that was concatenated on has the catalog's."""
    definitions = Definitions()
    definitions.restore(record_of(result))
    for parameter in NAMED:
        for name in set(result[parameter].values.flat) - {""} if parameter in result.coords else ():
            if not definitions.knows(parameter, str(name)):
                raise InputError(
                    f'{parameter}: the result has no definition of "{name}", since concatenating '
                    "keeps only the first part's. Use that part's own file, or sweep both together."
                )
            with place(parameter):
                definitions.name(parameter, str(name))
    return definitions


def grid_of(result: xr.Dataset) -> Grid:
    """The grid of a result's points. Its coordinates win over the grid that it records."""
    check_format(result)
    try:
        grid = _reconciled(_as_recorded(result), result)
        _check_joined(grid, result)
        return grid
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"the grid that this result records is damaged ({error}). Run it again."
        ) from None


def _axis(result: xr.Dataset, name: str) -> np.ndarray:
    coordinate = result[name]
    if coordinate.dims not in ((), (name,)):
        raise InputError(
            f"{name}: it varies along {listing(coordinate.dims)} in this result, which a grid "
            f"cannot say. Select one value of {coordinate.dims[0]} first."
        )
    if not coordinate.size:
        raise InputError(f"{name}: no value is left. Select at least one.")
    return (
        coordinate.values.astype(object)
        if name == "workload"
        else restored(name, coordinate.values)
    )


def _as_recorded(result: xr.Dataset) -> Grid:
    check_whole(result)
    record = record_of(result)
    outputs = record["outputs"] and tuple(record["outputs"])
    grid = Grid(
        definitions_of(result), {}, {}, record["title"], outputs, tuple(record["sensitivities"])
    )
    grid.workloads = {
        label: {name: restored(name, np.array(v, object))[()] for name, v in workload.items()}
        for label, workload in record["workloads"].items()
    }
    by_workload = {name for workload in grid.workloads.values() for name in workload}
    swept = [str(name) for name in result.dims if name in (*PARAMETERS, *config_keys(result))]
    for name in dict.fromkeys([*record["parameters"], *swept]):
        # A coordinate that follows the workloads, or the GPUs, is checked afterwards.
        own = name in result.coords and result[name].dims in ((), (name,))
        if own and (name in swept or name not in by_workload):
            grid.values[name] = _axis(result, name)
        else:
            stored = np.array(record["parameters"][name], object)
            stored = stored.reshape(()) if stored.size == 1 else stored
            grid.values[name] = stored if name == "workload" else restored(name, stored)
    if unknown := set(np.ravel(grid.values.get("workload", []))) - grid.workloads.keys():
        if grid.values.pop("workload").ndim:
            raise InputError(
                f"workload: the result lacks the definition of {listing(unknown)}. "
                "Select one first."
            )
        grid.values |= {name: _axis(result, name) for name in by_workload if name in result.coords}
        grid.workloads = {}
    for name in record.get("listed", ()):
        if name in result.coords:
            values = restored(name, result[name].values)
            if DEPLOYMENT in result.dims:
                grid.listed[name] = np.broadcast_to(values, result.sizes[DEPLOYMENT])
            else:
                grid.values[name] = values
    grid.forget_prefill_pool()
    return grid.variant({name: grid.values[name] for name in swept if name in grid.values})


def _reconciled(grid: Grid, result: xr.Dataset) -> Grid:
    """Take over every coordinate that the grid would not give back. Names go first, since the
    figures follow from them."""
    for figures in (False, True):
        expected, changes = skeleton(grid), {}
        for name, parameter in PARAMETERS.items():
            if name not in result.coords or name in result.dims or parameter.is_text == figures:
                continue
            if (
                name in DISAGGREGATED_ONLY
                and not grid.is_disaggregated
                and "serving" not in changes
            ):
                continue
            found = result[name].variable
            wanted = (
                expected[name].variable if name in expected.coords else xr.Variable((), blank(name))
            )
            if name == "price" and found.dims == ("gpu",) and not _agree(name, found, wanted):
                grid = _repriced(grid, result["price"].to_series().dropna().to_dict())
            # Users give designs their prices in xarray.
            if not (_agree(name, found, wanted) or (name == "price" and found.ndim)):
                changes[name] = _axis(result, name)
        grid = grid.variant(changes)
    return grid


def _repriced(grid: Grid, prices: dict[str, float]) -> Grid:
    """Parts that were joined along `gpu` may each have had a price of their own."""
    for name, price in prices.items():
        own = dict.fromkeys(("price", "rented_price", "owned_price"), price)
        grid.definitions.gpus[name] = grid.definitions.gpus[name].model_copy(update=own)
    return replace(grid, values={n: v for n, v in grid.values.items() if n != "price"})


def _check_joined(grid: Grid, result: xr.Dataset) -> None:
    """Joining keeps the first part's definitions, and gives every part a coordinate that only one
    had. So where a result has points that its own grid had not, some are computed again."""
    record = record_of(result)

    def is_recorded(name: str) -> bool:
        stored = record["parameters"].get(name)
        if stored is None or stored == "coordinate" or name == "workload":
            return stored is not None
        known = restored(name, np.array(stored, object))
        return bool(pd.Index(grid.values[name].ravel()).isin(known.ravel()).all())

    names = tuple(name for name in ("ttft", "tpot", "throughput") if name in result)
    is_ours = result.attrs.get("sweep_version") == __version__
    comparable = names and is_ours and not record.get("listed")
    if not comparable or all(map(is_recorded, grid.values)):
        return
    diagonal = np.arange(min(max(grid.sizes.values(), default=1), MAX_CHECKED))
    at = {name: diagonal % size for name, size in grid.sizes.items()}
    places = np.ravel_multi_index(tuple(at.values()), grid.columns.shape) if at else diagonal
    again = predict_rows(grid.columns.listing(places), names)
    stored = result[list(names)].isel({n: xr.Variable("point", i) for n, i in at.items()})
    for name in names:
        if (np.abs(again[name] / stored[name].values - 1) > TOLERANCE).any():
            raise InputError(
                f"{name}: the result's coordinates do not give back its values, since joining "
                "keeps only the first part's definitions and settings. Use that part's own file, "
                "or sweep both together."
            )


def _agree(name: str, found: xr.Variable, wanted: xr.Variable) -> bool:
    sizes = {**found.sizes, **wanted.sizes}
    one, other = (restored(name, np.asarray(v.set_dims(sizes).values)) for v in (found, wanted))
    if PARAMETERS[name].is_text:
        return bool((one == other).all())
    return np.allclose(one, other, rtol=1e-9, atol=0, equal_nan=True)
