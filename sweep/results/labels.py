"""Points and their values in words."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from sweep.inputs.parameters import DISAGGREGATED_ONLY, PARAMETERS
from sweep.inputs.units import show
from sweep.inputs.variables import PARAMETER_COUNTS, unit_of

_SHORT = {
    "batch_size": "batch",
    "prefill_gpu": "prefill on",
    "kv_dtype": "kv",
}
_NONE = {"pp": 1, "prefill_pp": 1, "draft_tokens": 0}
"""Values at which a feature is off, and not worth a word."""


def label(name: str, value: Any) -> str:
    """A coordinate's value as a person would write it."""
    if name in PARAMETER_COUNTS and np.isfinite(value):
        return f"{show(float(value) / 1e9)}B"
    return show(value.item() if isinstance(value, np.generic) else value, unit_of(name))


def in_words(point: Mapping[str, Any]) -> str:
    """Such as `gpu = h100-sxm, tpot_limit = 50 ms`."""
    return ", ".join(f"{name} = {label(name, value)}" for name, value in point.items())


def is_percentile(value: Any) -> bool:
    """Whether a point's `percentile` names one. Otherwise it is unset, or the word for the mean."""
    return isinstance(value, float) and value > 0


def statistic(percentile: Any) -> str:
    """Such as `p99` or `mean`."""
    return f"p{percentile:g}" if is_percentile(percentile) else "mean"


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
