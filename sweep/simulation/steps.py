"""The formulas' step times as plain functions, which a scheduler can call at every step."""

from bisect import bisect_right
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
from numpy.typing import ArrayLike

from sweep.formulas.tables import KNOTS, RankTables

_KNOTS: list[float] = KNOTS.tolist()
_INNER_KNOTS = _KNOTS[1:-1]
REMEMBERED = 2**14


def curve(at_knots: ArrayLike) -> Callable[[float], float]:
    """Straight lines between the knots. Most curves are one line, and need no search."""
    values = np.asarray(at_knots, float)
    first, slope = float(values[0]), float((values[-1] - values[0]) / _KNOTS[-1])
    if np.allclose(values, first + slope * KNOTS.astype(float), rtol=1e-6, atol=0):
        return lambda x: first + slope * x
    lines = _lines(values)

    def at(x: float) -> float:
        start, slope = lines[bisect_right(_INNER_KNOTS, x)]
        return start + slope * x

    return at


def _lines(at_knots: ArrayLike) -> list[tuple[float, float]]:
    """From each knot on, the line's value at zero and its slope."""
    values = np.asarray(at_knots, float)
    slopes = np.diff(values) / np.diff(KNOTS)
    return list(zip((values[:-1] - slopes * KNOTS[:-1]).tolist(), slopes.tolist(), strict=True))


class Steps:
    """The times and sizes of one attention rank's share of one micro-batch."""

    def __init__(self, tables: RankTables) -> None:
        mixed, per_token = np.asarray(tables.mixed, float), np.asarray(tables.per_token, float)
        self.decoding = cache(curve(tables.decoding))
        self._of_context = list(
            zip(_lines(tables.per_sequence), _lines(tables.per_step), strict=True)
        )
        self.cache = curve(tables.cache)
        self.attention = lru_cache(REMEMBERED)(self._attention)
        self._per_token = curve(per_token)
        trapezoids = np.diff(KNOTS) * (per_token[1:] + per_token[:-1]) / 2
        self._up_to = np.r_[0, np.cumsum(trapezoids)].tolist()
        self._at_knot = per_token.tolist()

        @cache
        def beside(sequences: int) -> Callable[[float], float]:
            above = bisect_right(_INNER_KNOTS, sequences) + 1
            part = (sequences - _KNOTS[above - 1]) / (_KNOTS[above] - _KNOTS[above - 1])
            return curve(mixed[above - 1] * (1 - part) + mixed[above] * part)

        self.mixed = beside
        """For so many sequences that decode, the seconds of a step by its prompt tokens."""
        self.host_time = float(tables.host_time)
        self.schedulers = int(tables.ranks * tables.stages)  # in a replica
        self.stages = int(tables.stages)
        self.capacity = float(tables.capacity / tables.stages)
        self.max_batched_tokens = float(tables.max_batched_tokens)
        self.max_running = max(float(tables.max_running), 1)
        self.reserves_output, self.speed = bool(tables.reserves_output), float(tables.speed)

    def contexts(self, sequences: int, mean_length: float) -> float:
        """The seconds that their contexts add to a step in which so many sequences decode."""
        (each, each_slope), (once, once_slope) = self._of_context[
            bisect_right(_INNER_KNOTS, mean_length)
        ]
        return sequences * (each + each_slope * mean_length) + once + once_slope * mean_length

    def _attention(self, tokens: float) -> float:
        """The seconds that context adds to the first `tokens` of a prompt."""
        knot = bisect_right(_INNER_KNOTS, tokens)
        rest = (self._at_knot[knot] + self._per_token(tokens)) * (tokens - _KNOTS[knot]) / 2
        return self._up_to[knot] + rest
