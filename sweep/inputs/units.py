"""Numbers and quantities as people write them, to base units and back."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal

from sweep.inputs.errors import InputError, quote

_DECIMAL = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "P": 10**15}
_BYTES = {f"{prefix}B": size for prefix, size in _DECIMAL.items()} | {
    f"{prefix}iB": 1024**power for power, prefix in enumerate("KMGTP", start=1)
}
_MILLI = Decimal("0.001")

UNITS: dict[str, dict[str, int | Decimal]] = {
    "s": {
        **dict.fromkeys(("s", "sec", "second", "seconds"), 1),
        **dict.fromkeys(("ms", "msec", "milliseconds"), _MILLI),
        **dict.fromkeys(("us", "µs"), _MILLI**2),
        "ns": _MILLI**3,
        "min": 60,
        "h": 3600,
    },
    "bytes": {**_BYTES, "bytes": 1},
    "bytes/s": {f"{unit}/s": size for unit, size in _BYTES.items()}
    | {f"{prefix}bit/s": Decimal(size) / 8 for prefix, size in _DECIMAL.items()}
    | {"bytes/s": 1},
    "FLOP/s": {
        f"{prefix}{name}": size
        for name in ("FLOPS", "FLOP/s", "OPS")
        for prefix, size in _DECIMAL.items()
    },
    "J": {"J": 1, "mJ": _MILLI, "J/token": 1},
    "W": {"W": 1, "kW": 1000},
    "USD/h": {"USD/h": 1, "USD": 1, "/h": 1, "/hr": 1, "USD/hr": 1, "USD/hour": 1},
    "requests/s": {"/s": 1, "requests/s": 1, "req/s": 1, "rps": 1, "qps": 1}
    | {"/min": Decimal(1) / 60, "requests/min": Decimal(1) / 60},
    "tokens/s": {"tokens/s": 1, "tok/s": 1},
    "tokens": {"tokens": 1, "k": 1024, "k tokens": 1024, "M": 1024**2},
    "count": {"k": 1024},
    "share": {"%": Decimal("0.01")},
    "percent": {"%": 1},
    "1": {"x": 1},
}

LIKELY = {
    "s": ("ms",),
    "bytes": ("GB", "MB"),
    "bytes/s": ("TB/s", "GB/s"),
    "FLOP/s": ("PFLOPS", "TFLOPS"),
}
"""The units that a bare number was probably meant in."""

_NUMBER = re.compile(
    r"([+-]?(?:\d[\d_.,' ]*|[.,]\d+))(?<! )((?:[eE][+-]?\d{1,3})?)\s*(.*)", re.DOTALL
)
AS_TYPED = "as typed"
"""In place of a decimal mark: each number is read as it would be on its own."""

_GROUP_OR_DECIMALS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")


def _parts(text: str) -> tuple[str, str, str] | None:
    """The digits, the exponent and the unit."""
    cleaned = re.sub(r"\s+", " ", text.replace("\u2212", "-").replace("\u2019", "'")).strip()
    match = _NUMBER.fullmatch(cleaned.removeprefix("$")) if len(cleaned) < 100 else None
    return (match[1].replace("_", ""), match[2], match[3]) if match else None


def read_quantity(text: str, unit: str, whole: bool = False) -> tuple[float, bool]:
    """The value of `text` in base units, and whether it named a unit."""
    parts = _parts(text)
    if parts is None or (text.strip().startswith("$") and unit != "USD/h"):
        raise InputError(f"{quote(text)} is not a number.")
    digits, exponent, suffix = parts
    bare = not (suffix or exponent)
    mark = _typed_mark(digits, bare and (whole or (unit == "count" and "," in digits)))
    number = Decimal(_plain_digits(digits, text, mark) + exponent)
    return float(number * _factor(suffix, unit, text) if suffix else number), bool(suffix)


def _typed_mark(digits: str, counted: bool) -> str:
    """1,024 of something is a group of digits, and 1.024 of a measure a fraction. The other two
    cases are in doubt."""
    return "." if ("," in digits) == counted else ""


def _plain_digits(digits: str, text: str, mark: str) -> str:
    """Digits without groups, and with a decimal point. `mark` is the decimal one, if known."""
    if match := _GROUP_OR_DECIMALS.fullmatch(digits):
        grouped, decimal = digits.replace(match[1], ""), digits.replace(",", ".")
        if not mark:
            raise InputError(
                f"{quote(text)} is ambiguous: it could be {grouped} or {float(decimal):g}. "
                f"Write {grouped}, or {decimal}0 for the fraction."
            )
        return decimal if match[1] == mark else grouped
    if re.fullmatch(r"[+-]?\d*[.,]?\d*", digits):
        return digits.replace(",", ".")
    grouping = re.fullmatch(r"([+-]?\d{1,3}([.,' ])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?", digits)
    if grouping is None:
        raise InputError(f"{quote(text)} is not one number. Write several as a list: [1, 2].")
    return grouping[1].replace(grouping[2], "") + (f".{grouping[3]}" if grouping[3] else "")


def decimal_mark(cells: Iterable[str], delimiter: str) -> str:
    """The one that a table's numbers show, or else its delimiter; none if that leaves a doubt."""
    marks = set()
    for digits, *_ in filter(None, map(_parts, set(cells))):
        last = re.search(r"([.,])\d*$", digits)
        if last and digits.count(last[1]) == 1 and not _GROUP_OR_DECIMALS.fullmatch(digits):
            marks.add(last[1])
    if not marks and delimiter == ",":
        return AS_TYPED
    return marks.pop() if len(marks) == 1 else ""


def plain_number(cell: str, mark: str, unit: str, whole: bool) -> float | str:
    """A table's cell as a number, or as text with its own unit or else its column's `unit`.

    What is no number is left for the parameter's own reader.
    """
    if (parts := _parts(cell)) is None:
        return cell
    digits, exponent, suffix = parts
    suffix = suffix or (unit if unit not in ("1", "tokens") else "")
    counted = whole and not exponent and suffix in ("", "tokens")
    if mark == AS_TYPED:
        mark = _typed_mark(digits, counted)
    elif (
        counted
        and (group := _GROUP_OR_DECIMALS.fullmatch(digits))
        and not mark
        and not digits.endswith("000")
    ):
        mark = "." if group[1] == "," else ","  # As a fraction it would be refused.
    number = _plain_digits(digits, cell, mark)
    if suffix:  # Four decimals cannot be mistaken for a group.
        if _GROUP_OR_DECIMALS.fullmatch(number):  # or its three decimals would read as thousands
            number += "0"
        return f"{number}{exponent} {suffix}"
    plain = number + exponent
    return int(plain) if plain.isdecimal() and len(plain) < 18 else float(plain)


def split_numbers(text: str) -> list[str]:
    """The numbers between commas. A comma that may be part of one is refused."""
    if group := re.search(r"[\d.]+,0\d+", text):
        joined = group[0].replace(",", "." if group[0].startswith("0,") else "")
        raise InputError(
            f"{quote(group[0])} is ambiguous, since a comma separates the values of a list. "
            f"Write {joined} for one value, or drop the leading zero for two."
        )
    items = [item.strip(" \"'") for item in text.split(",") if item.strip()]
    last = _parts(items[-1]) if len(items) > 1 else None
    if last and last[2].lower() not in ("", "k") and items[-2].isdecimal() and items[-2] != "0":
        raise InputError(
            f"{quote(text)} is ambiguous. Give each value of a list its unit, and write decimals "
            "with a point."
        )
    return items


def _factor(suffix: str, unit: str, text: str) -> int | Decimal:
    spelled = suffix.replace(" ", "").replace("\u03bc", "µ")
    if unit == "bytes/s":
        spelled = re.sub(
            r"(?<=[bB])ps$", "/s", re.sub(r"(?i)^([kmgt])bps$", _bits_or_bytes, spelled)
        )
        spelled = re.sub(r"^([KMGTP])b/s$", r"\1bit/s", spelled)
    for name, factor in UNITS[unit].items():
        if name.replace(" ", "").casefold() == spelled.casefold():
            return factor
    usual = {"s": "s or ms", "bytes": "GB or GiB", "bytes/s": "GB/s, TB/s or Gbit/s"}
    usual |= {"FLOP/s": "TFLOPS or PFLOPS", "count": "a plain number", "1": "a plain number"}
    cure = usual.get(unit, f"{next(iter(UNITS[unit]))} or a plain number")
    raise InputError(f"{quote(text)} has the wrong unit, {quote(suffix)}. Use {cure}.")


def _bits_or_bytes(match: re.Match[str]) -> str:
    return match[1] + ("B/s" if "B" in match[0] else "bit/s")


DISPLAY = {
    "s": (("ms", 1e-3), ("s", 1.0)),
    "bytes": (("MB", 1e6), ("GB", 1e9), ("TB", 1e12)),
    "bytes/s": (("GB/s", 1e9), ("TB/s", 1e12)),
    "FLOP/s": (("TFLOPS", 1e12),),
}


def display_unit(unit: str, typical: float) -> tuple[str, float]:
    """The unit in which a value of about `typical` reads best, and its size in base units."""
    if unit not in DISPLAY:
        return ("" if unit in ("1", "count", "share", "percent") else unit), 1.0
    fitting = [option for option in DISPLAY[unit] if abs(typical) >= option[1] * 0.9995]
    return fitting[-1] if fitting else DISPLAY[unit][0]


def show_number(value: float) -> str:
    """Three significant digits, or all the whole ones."""
    if math.isnan(value):
        return "-"
    if math.isinf(value):
        return "none"
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


def show(value: object, unit: str = "1") -> str:
    """A value as a person would write it, such as `3.35 TB/s`."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value).lower() if isinstance(value, bool) else str(value)
    name, size = display_unit(unit, value)
    plain = name in ("", "tokens") or not math.isfinite(value)
    return show_number(value / size) + ("" if plain else f" {name}")
