"""Reduce a result to the dimensions that a figure shows, and say how."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from sweep.formulas.codes import Status
from sweep.inputs.errors import InputError, choose, listing, place
from sweep.results.labels import in_words
from sweep.results.ranking import sign
from sweep.results.recorded import check_whole
from sweep.results.selection import cases, dimensions, positions, values_at
from sweep.results.sources import DatasetSource, as_dataset
from sweep.results.summary import has_equal_percentiles

MAX_ALONG = 400
"""A longer axis is thinned to about this many values."""


class View(NamedTuple):
    """A result with its conditions fixed, and the notes that say so."""

    result: xr.Dataset
    notes: list[str]


def selected(source: Any, select: Any) -> View:
    """Apply `select`, and drop the dimensions that have one value."""
    result = as_dataset(source)
    DatasetSource(result)  # It refuses a dataset that has no status or no points.
    check_whole(result)
    picked = positions(result, select)
    single = {name: at for name, at in picked.items() if isinstance(at, int)}
    notes = [f"Selected: {in_words(values_at(result, single))}."] if single else []
    result = result.isel(picked)
    if has_equal_percentiles(result):
        notes.append("Percentiles are for equal lengths.")
    return View(result.isel({d: 0 for d in dimensions(result) if result.sizes[d] == 1}), notes)


def hold_conditions(view: View, shown: Iterable[str] = ()) -> View:
    """Fix the conditions that are not shown: the best of those would be just the rosiest."""
    held = cases(view.result, 1, shown)[0]
    notes = [f"Held at: {in_words(values_at(view.result, held))}."] if held else []
    return View(view.result.isel(held), view.notes + notes)


def variable(result: xr.Dataset, given: str, role: str, coordinates: bool = False) -> str:
    """The proper name of a numeric variable that the result has."""
    names = result.variables if coordinates else result.data_vars
    known = [str(n) for n in names if result[n].dtype.kind in "iuf" and "wrt" not in result[n].dims]
    with place(role):
        return choose(given, known, "variable in this result", f"It has {listing(known, 30)}.")


def dimension(result: xr.Dataset, given: str | None, role: str, taken: Sequence[str] = ()) -> str:
    """The dimension named, or else the longest free one, a numeric one first."""
    free = [name for name in dimensions(result) if name not in taken]
    if not free:
        raise InputError(f"{role}: the result has no swept dimension left to draw. Sweep one more.")
    if given is None:
        return max(free, key=lambda name: (result[name].dtype.kind in "if", result.sizes[name]))
    with place(role):
        return choose(given, free, "swept dimension", f"The result has {listing(free)}.")


def best_points(view: View, shown: Sequence[str], metric: str, extra: Sequence[str] = ()) -> View:
    """The point with the best `metric` at each place along `shown`, block by block.

    An `ok` point beats one that misses an SLO, which beats one that cannot run.
    """
    result, notes = hold_conditions(view, shown)
    for name in shown:
        if result.sizes[name] > MAX_ALONG:
            result = result.isel(
                {name: slice(None, None, math.ceil(result.sizes[name] / MAX_ALONG))}
            )
    names = list(dict.fromkeys([metric, "status", *extra]))
    source = DatasetSource(result[[name.partition(":")[0] for name in names]])
    axes = [list(source.sizes).index(name) for name in shown]
    shape = [source.sizes[name] for name in shown]
    best = {name: np.full(shape, np.nan) for name in names}
    best_tier, best_score = np.full(shape, np.inf), np.full(shape, np.inf)
    for number, block in source.read(names, range(len(source.boxes))):
        box = tuple(source.boxes[number][axis] for axis in axes)
        rows = {
            n: np.moveaxis(v, axes, range(len(axes))).reshape(*best_tier[box].shape, -1)
            for n, v in block.items()
        }
        tiers = _tiers(rows["status"], rows[metric])
        tier, scores = tiers.min(-1), np.nan_to_num(rows[metric].astype(float) * sign(metric))
        scores = np.where(tiers == tier[..., None], scores, np.inf)
        at, score = scores.argmin(-1)[..., None], scores.min(-1)
        better = (tier < best_tier[box]) | ((tier == best_tier[box]) & (score < best_score[box]))
        best_tier[box][better], best_score[box][better] = tier[better], score[better]
        for name in names:
            best[name][box][better] = np.take_along_axis(rows[name], at, -1)[..., 0][better]

    if reduced := [name for name in source.sizes if name not in shown]:
        notes = [*notes, f"Best {metric} over {listing(reduced)}."]
    coordinates = {name: c for name, c in result.coords.items() if set(c.dims) <= set(shown)}
    return View(
        xr.Dataset({name: (shown, values) for name, values in best.items()}, coordinates), notes
    )


def _tiers(status: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Points with a value come before those without, and of each those that are ok."""
    return 2 * np.isnan(values).astype(np.int8) + (status != Status.OK)


def nothing_to_draw(notes: Sequence[str]) -> InputError:
    """The error for a figure with no point in it."""
    return InputError(
        f"no point to draw: none is ok and has the figures needed. {' '.join(notes)} "
        "Pick other values with select.".replace("  ", " ")
    )
