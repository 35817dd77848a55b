"""The shapes that `architecture` gives the models of a grid or a table."""

import difflib
from collections.abc import Mapping

import numpy as np

from sweep.grids.definitions import Definitions
from sweep.inputs.errors import Faults, InputError, listing, warn
from sweep.inputs.models.shapes import Sizes, amended, split_name
from sweep.inputs.models.spec import ModelSpec

MAX_SHAPES = 200_000
MAX_TRIED = 32
"""The shapes of each model in which a key must show an effect."""


def shape_names(
    models: np.ndarray, sizes: Mapping[str, np.ndarray], definitions: Definitions
) -> np.ndarray:
    """The name of each point's model with its sizes, which is defined from here on."""
    spread = np.broadcast_arrays(models, *sizes.values())
    if spread[0].size > MAX_SHAPES:
        raise InputError(
            f"architecture: {spread[0].size:,} shapes are more than the {MAX_SHAPES:,} that one "
            "sweep may have. Use fewer or coarser axes."
        )
    names = [
        model and definitions.shape(model, dict(zip(sizes, values, strict=True)))
        for model, *values in zip(*(column.ravel().tolist() for column in spread), strict=True)
    ]
    return np.array(names, object).reshape(spread[0].shape)


def check_shapes(names: np.ndarray, definitions: Definitions) -> None:
    """Refuse a key that changes no shape, which is most likely a slip."""
    by_model: dict[str, list[Sizes]] = {}
    shapes = [name for name in names.flat if name in definitions.shapes]
    for name in {definitions.shapes[name]: name for name in shapes}.values():
        _check_kinds(definitions.models[definitions.shapes[name]], split_name(name)[1])
    possible = [name for name in shapes if not definitions.models[name].flaw]
    if shapes and not possible:
        warn(f"architecture: no shape can exist. {definitions.models[shapes[0]].flaw}")
    for name in np.random.default_rng(0).permutation(np.array(possible, object)):
        tried = by_model.setdefault(definitions.base_of(name), [])
        if len(tried) < MAX_TRIED:
            tried.append(split_name(name)[1])

    faults = Faults()
    for key in dict.fromkeys(key for tried in by_model.values() for s in tried for key in s):
        specs = {model: definitions.models[model] for model in sorted(by_model)}
        idle = [
            model
            for model, spec in specs.items()
            if not any(_matters(spec, sizes, key) for sizes in by_model[model] if key in sizes)
        ]
        with faults.noting("architecture"):
            if len(idle) == len(specs):
                raise InputError(f"{key} changes nothing in {listing(idle)}. {_cure(key, specs)}")
            if idle:
                warn(f"architecture: {key} changes nothing in {listing(idle)}.")
    faults.raise_any()


def _check_kinds(model: ModelSpec, sizes: Sizes) -> None:
    for key, value in sizes.items():
        name, _, inner = key.partition(".")
        if type(model.keys.get(name)) is int and (inner or isinstance(value, bool)):
            raise InputError(
                f"architecture: {name}: expected a whole number, a list of them, or a range such "
                "as { start = 8, stop = 64, step = 8 }."
            )


def _matters(model: ModelSpec, sizes: Sizes, key: str) -> bool:
    value = sizes[key]
    others = [not value] if isinstance(value, bool) else [2 * value + 1, value // 2]
    own = repr(amended(model, sizes).architecture)
    changed = (amended(model, {**sizes, key: other}) for other in others)
    return any(shape.flaw or repr(shape.architecture) != own for shape in changed)


def _cure(key: str, models: Mapping[str, ModelSpec]) -> str:
    spec = next(iter(models.values()))
    sizes = [name for name, value in spec.keys.items() if type(value) is int and name != key]
    nearest = difflib.get_close_matches(key, sizes, 1, 0.8)
    hint = f'Did you mean "{nearest[0]}"?' if nearest else "Remove it, or start from another model."
    return f"{hint} Its config has {listing(sizes, 30)}."
