"""What a sweep needs of a trace: its lengths by bin, its rate, and its reuse of prompts."""

import math
from typing import NamedTuple

import numpy as np

from sweep.formulas.traffic.quantiles import ENDS
from sweep.inputs.schema import Record
from sweep.inputs.traffic.requests import Requests
from sweep.inputs.traffic.reuse import Reuse, reuse_by_session, reuse_in_order

BURST_SECONDS = 10
MIN_WINDOWS, MAX_WINDOWS = 3, 10**7
"""Of that length. A trace with fewer or more has no burstiness."""


class Shape(Record):
    """As `formulas.records.TraceShape`."""

    input_ends: tuple[float, ...] = (0,) * len(ENDS)
    input_means: tuple[float, ...] = (0,) * (len(ENDS) - 1)
    output_ends: tuple[float, ...] = input_ends
    output_means: tuple[float, ...] = input_means
    coupling: float = 0
    longest: float = 0
    cut: float = 0


NO_SHAPE = Shape.model_construct()


class Trace(Record):
    """The summary that a result stores. Its first five fields stand in for parameters."""

    input_tokens: float
    output_tokens: float
    input_cv: float
    output_cv: float
    prefix_hit_rate: float
    shape: Shape
    requests: int
    skipped: int
    request_rate: float = math.nan
    burstiness: float = math.nan  # variance over mean of the arrivals in BURST_SECONDS
    think_time: float = math.nan  # of its sessions
    in_order: Reuse | None = None
    by_session: Reuse | None = None

    def by_sessions(self, has_users: bool) -> bool:
        """Whether it is served session by session. Otherwise its requests keep their order."""
        return self.by_session is not None and (has_users or self.in_order is None)

    def reuse(self, has_users: bool) -> Reuse | None:
        """That which applies."""
        return self.by_session if self.by_sessions(has_users) else self.in_order


def summarise(requests: Requests) -> Trace:
    """Bin a trace."""
    lengths, weight = (requests.input_tokens, requests.output_tokens), requests.weight
    inputs, outputs = (_bins(each, weight) for each in lengths)
    behind = np.average(np.multiply(*lengths, dtype=float), weights=weight) / outputs.mean
    longest = int((requests.input_tokens + requests.output_tokens).max())
    shape = {
        "input_ends": inputs.ends,
        "input_means": inputs.means,
        "output_ends": outputs.ends,
        "output_means": outputs.means,
        "coupling": behind / inputs.mean,
        "longest": longest / (inputs.mean + outputs.mean),
        "cut": requests.only_sessions,
    }
    pace = {}
    if (times := requests.arrival) is not None and times[-1] > 0:
        total = len(times) if weight is None else weight.sum()
        pace["request_rate"] = total * (1 - 1 / len(times)) / times[-1]
        if MIN_WINDOWS <= (windows := int(times[-1] // BURST_SECONDS)) < MAX_WINDOWS:
            counts = np.bincount((times // BURST_SECONDS).astype(int), weight)[:windows]
            pace["burstiness"] = counts.var() / counts.mean()
    means = {
        "input_tokens": inputs.mean,
        "output_tokens": outputs.mean,
        "input_cv": inputs.cv,
        "output_cv": outputs.cv,
    }
    counted = {"requests": len(lengths[0]), "skipped": requests.skipped}
    return Trace.read(means | pace | counted | _caching(requests) | {"shape": shape})


def _caching(requests: Requests) -> dict[str, object]:
    fields: dict[str, object] = {"prefix_hit_rate": requests.prefix_hit_rate}
    if requests.tree and not requests.only_sessions:
        fields["in_order"] = reuse_in_order(requests)
    if requests.session is not None:
        fields["by_session"] = reuse_by_session(requests)
    if requests.pause is not None:
        fields["think_time"] = requests.pause.mean()
    return fields


class _Binned(NamedTuple):
    """A mean length, and over it the deviation and each bin's ends and mean."""

    mean: float
    cv: float
    ends: list[float]
    means: list[float]


def _bins(lengths: np.ndarray, weight: np.ndarray | None) -> _Binned:
    counts = np.bincount(lengths, weight)
    values = np.flatnonzero(counts)
    shares = counts[values] / counts.sum()
    mean, below = float(shares @ values), np.r_[0, np.cumsum(shares)]
    cv = math.sqrt(shares @ (values / mean - 1) ** 2) if len(values) > 1 else 0.0
    ends = values[np.searchsorted(below[1:], np.array(ENDS) - 1e-9).clip(max=len(values) - 1)]
    means = np.diff(np.interp(ENDS, below, np.r_[0, np.cumsum(shares * values)])) / np.diff(ENDS)
    return _Binned(mean, cv, (ends / mean).tolist(), (means / mean).tolist())
