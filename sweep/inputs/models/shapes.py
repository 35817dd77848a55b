"""`architecture`: config keys that amend a model. A model with one value of each is a shape."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from sweep.inputs.errors import Faults, InputError, as_table, fold
from sweep.inputs.models.config import DEPTH, SIZE, SWITCH
from sweep.inputs.models.depth import at_depth, copied_layers
from sweep.inputs.models.spec import ModelSpec, config_key, without_synonyms
from sweep.inputs.parameters import PARAMETERS
from sweep.inputs.values import RANGE_KEYS, read_values
from sweep.inputs.variables import PARAMETER_COUNTS, VARIABLES

Sizes = Mapping[str, int]
"""By config key. A switch is a bool, and the key of a nested table is `table.key`."""

_TAKEN = (*PARAMETERS, *VARIABLES, *PARAMETER_COUNTS, "workload", "deployment", "wrt")
_KEY = r"[a-z_][\w.]*"
_NAME = re.compile(rf"(.+) \(((?:{_KEY}=(?:\d+|True|False) ?)+)\)")


def read_sizes(given: object) -> dict[str, np.ndarray | None]:
    """Check an `architecture` table. Each key gets its value or axis, or None to be dropped."""
    sizes: dict[str, np.ndarray | None] = {}
    faults = Faults()
    for key, values in _flattened(as_table(given, "{ num_hidden_layers = [24, 32] }")):
        with faults.noting(key):
            if key in sizes:
                raise InputError("it is given twice. Remove one.")
            if key in _TAKEN or not re.fullmatch(_KEY, key):
                raise InputError("it is no key of a config. Give sizes such as hidden_size here.")
            sizes[key] = None if values is None else _read_size(values)
    faults.raise_any()
    return sizes


def _flattened(table: dict[str, object], within: str = "") -> Iterator[tuple[str, object]]:
    for key, value in table.items():
        name = within + config_key(str(key))
        if isinstance(value, dict) and value and not {*map(fold, map(str, value))} & {*RANGE_KEYS}:
            yield from _flattened(value, f"{name}.")
        else:
            yield name.removeprefix("text_config."), value


def _read_size(given: Any) -> np.ndarray:
    given = np.asarray(given).tolist() if hasattr(given, "__array__") else given
    first = str(given[0] if isinstance(given, list | tuple) and given else given)
    if fold(first) in ("true", "false"):
        return read_values(SWITCH, given).astype(bool)
    if isinstance(given, str | list) and first[:1].isalpha():
        raise InputError(
            "expected whole numbers, or true and false. To change a key of another kind, add a "
            "[models.NAME] table with the model as its base."
        )
    return read_values(SIZE, given).astype(np.int64)


def shape_name(model: str, sizes: Sizes) -> str:
    """Such as `qwen3-32b (num_hidden_layers=48 hidden_size=4096)`, which works as a `model`."""
    settings = " ".join([f"{key}={value}" for key, value in sizes.items()])
    return f"{model} ({settings})" if sizes else model


def split_name(name: str) -> tuple[str, Sizes]:
    """The model that a name amends, and how. Any other name is that of a model as it is."""
    if not (match := _NAME.fullmatch(name)):
        return name, {}
    pairs = (setting.split("=") for setting in match[2].split())
    return match[1], {key: int(v) if v.isdigit() else v == "True" for key, v in pairs}


def amended(model: ModelSpec, sizes: Sizes) -> ModelSpec:
    """A shape of a model. If it cannot exist, its `flaw` says why."""
    depth = next((sizes[key] for key in DEPTH if key in sizes), None)
    keys = dict(_inherited(model, depth, tuple(sizes)))
    for key, value in sizes.items():
        _set(keys, key, value)
    return model.reshaped(keys, () if depth is None else copied_layers(model, depth))


@lru_cache(maxsize=1024)
def _inherited(model: ModelSpec, depth: int | None, own: tuple[str, ...]) -> dict[str, Any]:
    return without_synonyms(model.keys if depth is None else at_depth(model, depth), own)


def _set(table: dict[str, Any], key: str, value: int) -> None:
    """Nested tables are copied, since they are the model's own."""
    name, _, rest = key.partition(".")
    if rest:
        table[name] = dict(table[name]) if isinstance(table.get(name), dict) else {}
        _set(table[name], rest, value)
    else:
        table[name] = value
