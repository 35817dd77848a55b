"""Pick points of a result by the values of its coordinates."""

import itertools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from sweep.grids.grid import DEPLOYMENT
from sweep.inputs.errors import InputError, as_table, choose, listing, place, quote
from sweep.inputs.parameters import PARAMETERS, Parameter
from sweep.inputs.values import read_value
from sweep.inputs.variables import PARAMETER_COUNTS
from sweep.results.labels import label
from sweep.results.recorded import config_keys

MAX_SHOWN = 12
_ANY_SWITCH = Parameter("value", "", "switch")
_ANY_NUMBER = Parameter("value", "", "number", "count")


def dimensions(result: xr.Dataset) -> list[str]:
    """The swept dimensions, in order."""
    if "status" not in result:
        return [str(name) for name in result.dims if name != "wrt"]
    return [str(name) for name in result["status"].dims]


def is_condition(dimension: str) -> bool:
    """Whether a dimension is a circumstance, and not something that the user chooses."""
    return PARAMETERS[dimension].condition if dimension in PARAMETERS else dimension != DEPLOYMENT


def compared_sizes(result: xr.Dataset, objectives: Iterable[str]) -> list[str]:
    """The dimensions of `architecture`, if an objective measures the model's size.

    Otherwise they are conditions, as `model` is, or the smallest model would always win.
    """
    keys = config_keys(result)
    is_compared = not {*keys, *PARAMETER_COUNTS}.isdisjoint(objectives)
    return [name for name in dimensions(result) if name in keys and is_compared]


def positions(result: xr.Dataset, select: object) -> dict[str, Any]:
    """`select`, which gives coordinates a value or a list, as indices for `isel`."""
    picked: dict[str, Any] = {}
    with place("select"):
        for key, wanted in as_table(select or {}, '{"gpu": "h100-sxm"}').items():
            cure = f"The result's dimensions are {listing(dimensions(result)) or 'none'}."
            name = choose(key, map(str, result.coords), "coordinate", cure)
            coordinate, several = result[name], np.ndim(wanted) > 0  # type: ignore[arg-type]
            if coordinate.ndim > 1:
                raise InputError(f"{name} depends on {listing(coordinate.dims)}. Select by those.")
            with place(name):
                found = [
                    i
                    for value in np.ravel(np.array(wanted, object))
                    for i in _matches(coordinate, value)
                ]
            if not found:
                raise InputError(f"{name}: the list is empty. Give at least one value.")
            for dimension in map(str, coordinate.dims):
                if dimension in picked:
                    found = [i for i in found if i in np.ravel(picked[dimension])]
                    several = several and np.ndim(picked[dimension]) > 0
                if not found:
                    raise InputError(
                        f"{name}: no {dimension} has this and the other values. Drop one."
                    )
                picked[dimension] = (
                    list(dict.fromkeys(found)) if several or len(found) > 1 else found[0]
                )
    return picked


def _matches(coordinate: xr.DataArray, wanted: Any) -> list[int]:
    name, values = str(coordinate.name), coordinate.values.reshape(-1)
    if values.dtype == bool:
        wanted = bool(read_value(_ANY_SWITCH, wanted))
    if values.dtype.kind in "UO":
        return np.flatnonzero(
            values == choose(str(wanted), map(str, np.unique(values)), "value")
        ).tolist()
    exact = isinstance(wanted, int | float | np.number) and (values == wanted).any()
    number = wanted if exact else read_value(PARAMETERS.get(name, _ANY_NUMBER), wanted)
    with np.errstate(invalid="ignore"):
        distance = np.where(values == number, 0, np.abs(values.astype(float) - number))
    nearest = int(np.nanargmin(np.nan_to_num(distance, nan=np.inf)))
    # A value as it is printed, to three digits, stands for the nearest one of a fine axis.
    tolerance = 0 if values.dtype.kind in "ib" or not np.isfinite(number) else 5e-3 * abs(number)
    if not distance[nearest] <= tolerance:
        options = listing(label(name, value) for value in values[:MAX_SHOWN])
        further = f" and {len(values) - MAX_SHOWN:,} more" if len(values) > MAX_SHOWN else ""
        raise InputError(
            f"{quote(wanted)} is not in the result. The nearest is {label(name, values[nearest])}; "
            f"it has {options}{further}."
        )
    return np.flatnonzero(values == values[nearest]).tolist()


def cases(result: xr.Dataset, most: int, keep: Iterable[str] = ()) -> list[dict[str, int]]:
    """Up to `most` combinations of the conditions, as positions.

    If there are more, numeric conditions are held at their middle values.
    """
    conditions = [name for name in dimensions(result) if is_condition(name) and name not in keep]
    options = {name: range(result.sizes[name]) for name in conditions}
    typical = _typical_shape(result)
    for name in sorted(conditions, key=lambda name: -result.sizes[name]):
        if (
            np.prod([float(len(o)) for o in options.values()]) > most
            and result[name].dtype.kind not in "UO"
        ):
            middle = typical.get(name, (result.sizes[name] - 1) // 2)
            options[name] = range(middle, middle + 1)
    combinations = itertools.islice(itertools.product(*options.values()), most)
    return [dict(zip(conditions, combination, strict=True)) for combination in combinations]


def _typical_shape(result: xr.Dataset) -> dict[Hashable, int]:
    """The positions of the shape nearest to the middle that can exist; none without shapes."""
    counts = result.coords.get("total_params")
    if counts is None or not counts.ndim or counts.isnull().all():
        return {}
    possible = np.argwhere(counts.notnull().values)
    distances = np.abs(possible - (np.array(counts.shape) - 1) // 2).sum(axis=1)
    return dict(zip(counts.dims, possible[distances.argmin()].tolist(), strict=True))


def values_at(result: xr.Dataset, picked: Mapping[str, int]) -> dict[str, Any]:
    """The coordinates' values at some positions."""
    return {name: result[name].values[index] for name, index in picked.items()}
