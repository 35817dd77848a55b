"""Pick points of a result by the values of its coordinates, and put them into words."""

import itertools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sweep.grids.grid import DEPLOYMENT
from sweep.inputs.errors import InputError, as_table, choose, listing, place, quote
from sweep.inputs.parameters import DISAGGREGATED_ONLY, PARAMETERS, Parameter
from sweep.inputs.units import show
from sweep.inputs.values import read_value
from sweep.inputs.variables import PARAMETER_COUNTS, unit_of
from sweep.results.recorded import config_keys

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
        wanted = bool(read_value(PARAMETERS["expert_parallel"], wanted))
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
        options = listing(label(name, value) for value in values[:13])
        raise InputError(
            f"{quote(wanted)} is not in the result. The nearest is {label(name, values[nearest])}; "
            f"it has {options}{'...' if len(values) > 13 else ''}."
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


def label(name: str, value: Any) -> str:
    """A coordinate's value as a person would write it."""
    if name in PARAMETER_COUNTS and np.isfinite(value):
        return f"{show(float(value) / 1e9)}B"
    return show(value.item() if isinstance(value, np.generic) else value, unit_of(name))


def in_words(point: Mapping[str, Any]) -> str:
    """Such as `gpu = h100-sxm, tpot_limit = 50 ms`."""
    return ", ".join(f"{name} = {label(name, value)}" for name, value in point.items())


def values_at(result: xr.Dataset, picked: Mapping[str, int]) -> dict[str, Any]:
    """The coordinates' values at some positions."""
    return {name: result[name].values[index] for name, index in picked.items()}


_SHORT = {
    "batch_size": "batch",
    "prefill_gpu": "prefill on",
    "kv_dtype": "kv",
}
_NONE = {"pp": 1, "prefill_pp": 1, "draft_tokens": 0}
"""Values at which a feature is off, and not worth a word."""


def configuration(point: Mapping[str, Any], choices: Iterable[str]) -> str:
    """A short label, such as `h100-sxm, tp 4, batch 64`."""
    words = []
    for name in choices:
        value, word = point[name], _SHORT.get(name, name.replace("_", " "))
        if (
            pd.isna(value)
            or value == _NONE.get(name)
            or (name in DISAGGREGATED_ONLY and point.get("serving") != "disaggregated")
        ):
            continue
        if name in PARAMETERS and PARAMETERS[name].kind == "switch":
            if value:
                words.append(word)
        elif isinstance(value, str) and name not in _SHORT:
            words.append(value)
        else:
            words.append(f"{word} {label(name, value)}")
    return ", ".join(words)
