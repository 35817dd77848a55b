"""A trace's arrival times, from numbers or dates. What they mean is settled over the whole file."""

import re

import numpy as np
import pandas as pd

from sweep.inputs.errors import InputError, fold, quote
from sweep.inputs.traffic.trace_layout import Column
from sweep.inputs.units import read_quantity

SINCE_1970 = 1e9, 4e9
"""The seconds of the years 2001 to 2096. In ms, µs or ns they cannot be mistaken for another."""
SPREADSHEET_DAYS = 43831, 49310
"""The years 2020 to 2034, as a spreadsheet counts dates."""
MAX_SPAN = 5 * 365 * 86400
MAX_BARE_SECONDS = 1e8

_YEAR_FIRST = re.compile(r"\d{4}[-/.]\d\d?[-/.]")
_CLOCK = r"(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*([AaPp])?\.?[Mm]?\.?"
_YEAR_LAST = re.compile(rf"(\d\d?)[-/.](\d\d?)[-/.](\d{{4}}|\d\d)(?:,?\s+{_CLOCK})?$")
_ORIGIN = pd.Timestamp(2020, 1, 1, tz="UTC")


class Times:
    """Collects a column piece by piece. A date such as 03/04/2026 has two readings."""

    def __init__(self) -> None:
        self._readings: list[list[np.ndarray]] = []
        self._lines: list[np.ndarray] = []
        self._first = ""

    def add(self, cells: pd.Series, mark: str) -> None:
        """Read a piece's cells as the file's first is written."""
        if not len(cells):
            return
        self._first = self._first or str(cells.iloc[0]).strip()
        if _YEAR_FIRST.match(self._first):
            readings = [_iso_dates(cells)]
        elif _YEAR_LAST.match(self._first):
            readings = _local_dates(cells, day_first_only=bool(re.match(r"\d+\.", self._first)))
        else:
            readings = [_numbers(cells, mark)]
        if (bad := ~np.isfinite(readings).any(axis=0)).any():
            line = cells.index[bad.argmax()]
            raise InputError(
                f"line {line}: arrival: {quote(cells[line])} is not a time. Give seconds, or a "
                "date such as 2026-03-01 12:00:00.5."
            )
        self._readings.append(readings)
        self._lines.append(cells.index.to_numpy(np.int32))

    @property
    def are_numbers(self) -> bool:
        """As against dates."""
        return not (_YEAR_FIRST.match(self._first) or _YEAR_LAST.match(self._first))

    def seconds(self, column: Column, titles: list[str]) -> np.ndarray:
        """All the times. `titles` are those of the file, by which some layouts are known."""
        readings = [np.concatenate(each) for each in zip(*self._readings, strict=True)]
        self._readings.clear()
        possible = [times for times in readings if np.isfinite(times).all()]
        if not possible or not np.allclose(*(t - t[0] for t in (possible[0], possible[-1]))):
            raise InputError(
                f"{column.title}: in dates such as {quote(self._first)} either the day or the "
                "month may come first. Save them with the year first, as in 2026-03-01 12:00:00."
            )
        times = possible[0]
        if self.are_numbers:
            times *= read_quantity(f"1 {column.unit or _unit(times, column, titles)}", "s")[0]
        if np.ptp(times) > MAX_SPAN:
            line = np.concatenate(self._lines)[np.abs(times - np.median(times)).argmax()]
            raise InputError(
                f"line {line}: arrival: this time is years from the others. Mend or remove it."
            )
        return times


def _unit(times: np.ndarray, column: Column, titles: list[str]) -> str:
    """That of numbers whose title gives none."""
    typical, folded = np.median(times), set(map(fold, titles))
    # Mooncake's layout counts whole milliseconds. Bailian's, which adds chats to it, seconds.
    mooncake = fold(column.title) == "timestamp" and "inputlength" in folded
    mooncake &= "chatid" not in folded
    for unit, per_second in {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}.items():
        if SINCE_1970[0] < typical / per_second < SINCE_1970[1] and not (mooncake and unit == "s"):
            return unit
    if mooncake and typical < SINCE_1970[0] and (times == np.rint(times)).all():
        return "ms"
    if mooncake or typical > MAX_BARE_SECONDS:
        raise InputError(
            f"{column.title}: are these seconds, or a smaller unit? Say so with --trace-columns "
            f'time_unit=s (or ms, us, ns), or in the title, as in "{column.title} [s]".'
        )
    return "s"


def _numbers(cells: pd.Series, mark: str) -> np.ndarray:
    if mark == ",":
        cells = cells.str.replace(".", "").str.replace(",", ".")
    return pd.to_numeric(cells, errors="coerce").to_numpy(float, copy=True)


def _iso_dates(cells: pd.Series) -> np.ndarray:
    dates = pd.to_datetime(cells, format="ISO8601", errors="coerce", utc=True)
    if (other := dates.isna()).any():  # Such as "12:00:00,5 UTC".
        plain = (
            cells.astype(str).str.replace(r"\s*(UTC|GMT)$", "", regex=True).str.replace(",", ".")
        )
        dates = pd.to_datetime(
            cells.mask(other, plain), format="ISO8601", errors="coerce", utc=True
        )
    return (dates - _ORIGIN).dt.total_seconds().to_numpy(copy=True)


def _local_dates(cells: pd.Series, day_first_only: bool) -> list[np.ndarray]:
    """With the day first, and with the month first. Dates with points have the day first."""
    parts = cells.astype(str).str.strip().str.extract(f"^{_YEAR_LAST.pattern}")
    parts.columns = pd.Index(["one", "other", "year", "hour", "minute", "second", "half"])
    half = parts.pop("half").str.lower()
    numbers = parts.replace(",", ".", regex=True).astype(float)
    one, other, year = numbers["one"], numbers["other"], numbers["year"]
    year = year.mask(year < 100, year + 2000)
    hour, minute, second = (numbers[name].fillna(0) for name in ("hour", "minute", "second"))
    hour = hour.mask(half.notna(), hour % 12 + 12 * (half == "p"))

    def reading(day: pd.Series, month: pd.Series) -> np.ndarray:
        fields = pd.DataFrame({"year": year, "month": month, "day": day})
        days = pd.to_datetime(fields, errors="coerce", utc=True) - _ORIGIN
        return (days.dt.total_seconds() + 3600 * hour + 60 * minute + second).to_numpy()

    return [reading(one, other)] if day_first_only else [reading(one, other), reading(other, one)]
