"""Check what was given for one parameter: a value, a list or a range.

The result is an array with no axis or one. Numbers and switches are float64, with NaN for a word
such as "max"; names are objects.
"""

import math
import numbers
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from sweep.inputs.errors import InputError, choose, fold, known_keys, place, quote
from sweep.inputs.parameters import Parameter
from sweep.inputs.units import LIKELY, UNITS, read_quantity

MAX_VALUES = 10_000_000
MAX_NAMES = 1_000
RANGE_KEYS = ("start", "stop", "step", "num", "scale")

_SWITCH = {"true": 1.0, "yes": 1.0, "on": 1.0, "1": 1.0, "1.0": 1.0}
_SWITCH |= {"false": 0.0, "no": 0.0, "off": 0.0, "0": 0.0, "0.0": 0.0}


def read_values(parameter: Parameter, given: Any, fractional: bool = False) -> np.ndarray:
    """A value or an axis. A range of batches is rounded unless they may be `fractional`."""
    if isinstance(given, Mapping):
        return _read_range(parameter, dict(given), fractional)
    if hasattr(given, "__array__") and not isinstance(given, np.generic):
        given = np.asarray(given)[()]
    if not isinstance(given, list | tuple | range | np.ndarray):
        return np.array(read_value(parameter, given), dtype=object if parameter.is_text else float)

    _check_length(parameter, given)
    if isinstance(given, range):
        given = np.arange(given.start, given.stop, given.step)
    plain = isinstance(given, np.ndarray) and given.dtype.kind in "iuf" and given.ndim == 1
    if parameter.kind in ("count", "number") and (plain or set(map(type, given)) == {float}):
        values = np.asarray(given, dtype=float)
        for value in (values.min(), values.max(), *values[values != np.rint(values)][:1]):
            read_value(parameter, value)
    else:
        read = [read_value(parameter, item) for item in given]
        values = np.array(read, dtype=object if parameter.is_text else float)
        if not parameter.is_text and np.isnan(values).any() and len(values) > 1:
            raise InputError(
                f'a list cannot mix "{parameter.word}" with other values. Run them separately.'
            )
    check_distinct(values)
    return values


def check_distinct(values: np.ndarray) -> None:
    """Refuse an axis with a repeat, since `.sel` could not tell the two apart."""
    ordered = np.sort(values)
    repeats = ordered[1:][ordered[1:] == ordered[:-1]]
    if len(repeats):
        value = repeats[0] if isinstance(repeats[0], str) else float(f"{repeats[0]:.15g}")
        raise InputError(f"{quote(value).removesuffix('.0')} is repeated. Give each value once.")


def read_value(parameter: Parameter, given: object) -> Any:
    """One value: text for a name or an option, else a float."""
    if isinstance(given, np.generic):
        given = given.item()
    if isinstance(given, list | tuple | dict | np.ndarray):
        raise InputError(f"expected one value here, not {quote(given)}.")
    if parameter.kind == "name":
        if not isinstance(given, str | os.PathLike) or not str(given).strip():
            raise InputError(f"expected a name, not {quote(given)}. Put it in quotes.")
        return str(given).strip()
    if parameter.kind == "option":
        spellings = {"bfloat16": "bf16", "float16": "fp16", "float8": "fp8", "fp8e4m3": "fp8"}
        return choose(spellings.get(fold(str(given)), given), parameter.options, "option")
    if parameter.kind == "switch":
        if fold(str(given)) not in _SWITCH or str(given).startswith("-"):
            raise InputError(f"{quote(given)} is neither true nor false. Write one of the two.")
        return _SWITCH[fold(str(given))]
    return _read_number(parameter, given)


def _read_number(parameter: Parameter, given: object) -> float:
    has_unit = False
    if isinstance(given, str):
        word = given.strip().casefold()
        is_unlimited = word == "inf" and parameter.default == math.inf
        if is_unlimited or (parameter.word and word == parameter.word):
            return float(parameter.default)  # type: ignore[arg-type]
        text = word.removeprefix("p") if parameter.unit == "percent" else given
        if parameter.word and text.strip()[:1].isalpha():
            raise InputError(f'{quote(given)} is not a number. Give one, or "{parameter.word}".')
        value, has_unit = read_quantity(text, parameter.unit, parameter.kind == "count")
    elif isinstance(given, numbers.Real) and not isinstance(given, bool):
        value = float(max(min(given, 1e300), -1e300) if isinstance(given, int) else given)
    else:
        raise InputError(f"expected a number, not {quote(given)}.")

    if math.isnan(value):
        raise InputError("NaN is not a number. Give a value, or leave it out.")
    least, most = parameter.plausible
    if not has_unit and 0 < value < math.inf and not least <= value <= most:
        raise InputError(_implausible(parameter, value))
    if not parameter.low <= value <= parameter.high:
        bound = f"at least {parameter.low:,.10g}"
        bound = bound if value < parameter.low else f"at most {parameter.high:,.10g}"
        percent = ""
        if parameter.unit == "share" and 1 < value <= 100:
            percent = f' Did you mean "{value:g}%"?'
        elif parameter.unit == "percent" and 0.5 <= value < 1:
            percent = f" Did you mean {value * 100:g}?"
        raise InputError(f"{quote(given)} is out of range: it must be {bound}.{percent}")
    if parameter.kind == "count" and value != round(value):
        raise InputError(f"{quote(given)} is not a whole number. Round it.")
    return value


def _implausible(parameter: Parameter, value: float) -> str:
    units = LIKELY.get(parameter.unit, ("kW",))
    likely = units[0] if value < (1000 if parameter.unit == "bytes" else 30) else units[-1]
    base = next(name for name, size in UNITS[parameter.unit].items() if size == 1)
    return (
        f"{value:g} without a unit is in {parameter.unit}, which is implausible. Did you mean "
        f'"{value:g} {likely}"? If not, write "{value:g} {base}".'
    )


def _check_length(parameter: Parameter, given: Any) -> None:
    length = len(given[: MAX_VALUES * 1000])  # That of a huge `range` would overflow.
    if length == 0:
        raise InputError("the list is empty. Give at least one value, or leave it out.")
    _check_count(length, MAX_NAMES if parameter.is_text else MAX_VALUES)


def _check_count(count: float, max_count: int = MAX_VALUES) -> None:
    if count > max_count:
        raise InputError(
            f"{count:,.0f} values are more than the {max_count:,} that one axis may have. "
            "Use a coarser step, or split the sweep."
        )


def _read_range(parameter: Parameter, given: dict[str, object], fractional: bool) -> np.ndarray:
    form = "Write { start = 1, stop = 64, step = 1 }, or num and scale in place of step."
    if parameter.kind not in ("count", "number"):
        raise InputError("it takes a value or a list, and no range.")
    spec = known_keys(given, RANGE_KEYS, form)
    whole = parameter.kind == "count" or (parameter.unit == "count" and not fractional)
    if (whole or parameter.unit == "count") and "num" not in spec:
        spec.setdefault("step", 1)
    if not {"start", "stop"} <= set(spec) or ("step" in spec) == ("num" in spec):
        raise InputError(f"a range needs start, stop, and either step or num. {form}")
    start, stop = (_part(parameter, spec, key) for key in ("start", "stop"))
    with place("scale"):
        log = choose(spec.get("scale", "linear"), ("linear", "log"), "scale") == "log"
    if log and ("step" in spec or min(start, stop) <= 0):
        raise InputError('scale = "log" needs num, and a start and stop above zero.')

    if "num" in spec:
        count = _part(Parameter("num", "", "count", "count", low=1, high=1e300), spec, "num")
        _check_count(count)
        values = (np.geomspace if log else np.linspace)(start, stop, int(count))
    else:
        kind = Parameter(
            "step",
            "",
            "number",
            parameter.unit,
            low=1e-300,
            high=parameter.high if parameter.unit == "share" else math.inf,
            plausible=parameter.plausible,
        )
        step = _part(kind, spec, "step")
        if stop < start:
            raise InputError(f"the range is empty: stop, {stop:g}, is below start. Swap them.")
        count = np.floor((stop - start) / step + 1e-9) + 1
        _check_count(count)
        values = start + step * np.arange(count)
    if whole:
        values = np.maximum(np.rint(values), math.ceil(parameter.low))
        return values[np.r_[True, values[1:] != values[:-1]]]
    if len(values) <= 100_000:  # So that `.sel(x=0.3)` finds what 0.1 + 2 * 0.1 came to.
        values = np.array([float(f"{value:.12g}") for value in values])
    check_distinct(values)
    return values


def _part(parameter: Parameter, spec: dict[str, object], key: str) -> float:
    with place(key):
        value = float(read_value(parameter, spec[key]))
        if not math.isfinite(value):
            raise InputError(f"a range needs a number here, not {quote(spec[key])}.")
        return value
