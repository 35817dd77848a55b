"""Figures and sections of the JSON documents that other tools write."""

import math
from typing import Any

from sweep.inputs.errors import InputError, quote


def figure(table: dict[str, Any], *keys: str, scale: float = 1.0) -> float | None:
    """The first positive, finite one. The tools write 0, null or infinity where there is none."""
    for key in keys:
        try:
            value = float(table.get(key) or 0)
        except (TypeError, ValueError):
            raise InputError(f"{key}: expected a number, not {quote(table[key])}.") from None
        if value < 0:
            raise InputError(f"{key}: {value:g} is negative. Check the file.")
        if 0 < value < math.inf:
            return value * scale
    return None


def section(table: dict[str, Any], key: str) -> dict[str, Any]:
    """The table under a key, or else an empty one."""
    return table[key] if isinstance(table.get(key), dict) else {}
