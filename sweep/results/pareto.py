"""Pareto fronts of a result or a grid."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from sweep.execution.stream import connect
from sweep.inputs.errors import InputError, choose, find, listing, place, quote, warn
from sweep.inputs.variables import VARIABLES
from sweep.results.front import Candidates, Front, Question
from sweep.results.prices import COSTS, price_warnings
from sweep.results.selection import compared_sizes, is_condition
from sweep.results.sources import Source, open_source

Names = str | Sequence[str] | None


def pareto(
    source: Any = None,
    minimize: Names = None,
    maximize: Names = None,
    by: Names = None,
    select: Mapping[str, Any] | None = None,
    *,
    scheduler: Any = None,
    **parameters: Any,
) -> pd.DataFrame:
    """Find the `ok` points that no other point beats in every objective, ties included.

    Args:
        source: A dataset, a result file, or a grid as `run` takes it, which is then streamed and
            not stored.
        minimize: Variables or numeric coordinates to minimise. With no objective at all, these are
            the cost and `tpot`.
        maximize: Those to maximise.
        by: Coordinates whose combinations each get a front; by default the conditions. The keys of
            `architecture` are among those unless an objective is a size of the model.
        select: A value or a list for some coordinates, to which the source is first cut down.
        scheduler: A Dask client, or its address, that computes a grid's blocks.
        **parameters: Values that override a grid's.

    Returns:
        A row for each point of a front, with its coordinates and variables.
    """
    with connect(scheduler) as client:
        opened = open_source(source, select, parameters, client)
        if minimize is None and maximize is None:
            minimize = ["cost_per_million_tokens", "tpot"]
        objectives = read_objectives(opened, minimize, maximize)
        if set(objectives) & set(COSTS):
            for message in price_warnings(opened.frame):
                warn(message)
        return front_table(opened, objectives, by, all_ties=True)


def _names(given: Names) -> list[str]:
    if given is not None and not isinstance(given, str | list | tuple):
        raise InputError(f"expected a name or a list of names, not {quote(given)}.")
    return [given] if isinstance(given, str) else list(given or ())


def read_objectives(source: Source, minimize: Names, maximize: Names) -> dict[str, int]:
    """Each objective's proper name, with 1 to minimise it or -1 to maximise it."""
    numeric = [str(name) for name, c in source.frame.coords.items() if c.dtype.kind in "iufb"]
    known, objectives = [*source.variables, *numeric], {}
    for word, sign, names in (("minimize", 1, minimize), ("maximize", -1, maximize)):
        with place(word):
            for given in _names(names):
                if not find(given, known) and find(
                    given, [*VARIABLES, *map(str, source.frame.coords)]
                ):
                    raise InputError(
                        f"this result has no numbers for {given}. "
                        f"Choose from {listing(source.variables, 30)}."
                    )
                name = choose(
                    given,
                    known,
                    "variable or coordinate",
                    f"It has {listing(source.variables, 30)}.",
                )
                if name in source.frame and source.frame[name].dtype.kind not in "iufb":
                    raise InputError(f"{name} is not numeric. Choose another objective.")
                if name in objectives:
                    raise InputError(f"{name} is an objective twice. Give it once.")
                objectives[name] = sign
    if not objectives:
        raise InputError("there is no objective. Give minimize or maximize at least one name.")
    return objectives


def front_table(
    source: Source, objectives: dict[str, int], by: Names = None, all_ties: bool = False
) -> pd.DataFrame:
    """The front's points with their coordinates and variables. A figure needs no `all_ties`."""
    question = Question(
        shape=source.boxes.shape,
        objectives=objectives,
        coordinates={
            name: source.spread(name) for name in objectives if name not in source.variables
        },
        groups=tuple(_groupings(source, by, compared_sizes(source.frame, objectives))),
        all_ties=all_ties,
    )
    front = Front(question)
    needed = list(
        dict.fromkeys([*(name for name in objectives if name in source.variables), "status"])
    )
    # In a scattered order the front soon comes close to the final one, and so rejects the most.
    numbers = np.random.default_rng(0).permutation(len(source.boxes))
    for number, block in source.read(needed, numbers, question.front_of):  # type: ignore[arg-type]
        if isinstance(block, Candidates):
            front.extend(block)
        else:
            front.add(source.boxes[number], block)
    table = points_table(source, front.finish().place)
    table.attrs = {
        "dimensions": list(source.sizes),
        "objectives": [_column(name) for name in objectives],
    }
    return table


def _column(name: str) -> str:
    return name.replace("_sensitivity:", "_sensitivity_")


def _groupings(source: Source, by: Names, pooled: list[str]) -> list[tuple[np.ndarray, int]]:
    names = [name for name in source.sizes if is_condition(name) and name not in pooled]
    if by is not None:
        with place("by"):
            known = [*source.sizes, *(str(name) for name in source.frame.coords if name != "wrt")]
            cure = f"The dimensions are {listing(source.sizes) or 'none'}."
            names = list(
                dict.fromkeys(choose(name, known, "coordinate", cure) for name in _names(by))
            )
    groupings = []
    for name in names:
        values = source.spread(name)
        codes, labels = pd.factorize(values.reshape(-1), use_na_sentinel=False)
        groupings.append((codes.reshape(values.shape), len(labels)))
    return groupings


def points_table(source: Source, index: np.ndarray) -> pd.DataFrame:
    """Some points, by their places in the flattened grid. Only their blocks are read."""
    boxes = source.boxes
    at = [
        index // math.prod(boxes.shape[axis + 1 :]) % size for axis, size in enumerate(boxes.shape)
    ]
    homes = np.zeros(len(index), np.int64)
    for along, step, count in zip(at, boxes.tile, boxes.counts, strict=True):
        homes = homes * count + along // step

    table: dict[str, np.ndarray] = {}
    for name in dict.fromkeys([*source.sizes, *map(str, source.frame.coords)]):
        if set(source.frame[name].dims) <= source.sizes.keys():
            table[name] = _at(source.spread(name), at, len(index))
    table |= {name: np.zeros(0, np.float32) for name in source.variables}
    rows_of = pd.Series(homes).groupby(homes).indices
    for number, block in source.read(source.variables, list(rows_of)) if len(index) else ():
        rows = rows_of[number]
        local = [along[rows] - side.start for along, side in zip(at, boxes[number], strict=True)]
        for name, values in block.items():
            if not len(table[name]):
                table[name] = np.empty(len(index), values.dtype)
            table[name][rows] = _at(values, local, len(rows))
    return pd.DataFrame({_column(name): v for name, v in table.items()})


def _at(values: np.ndarray, at: list[np.ndarray], count: int) -> np.ndarray:
    index = tuple(along if size > 1 else 0 for along, size in zip(at, values.shape, strict=True))
    return np.broadcast_to(values[(*index, ...)], count)
