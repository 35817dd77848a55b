"""What a sweep needs of a trace: its lengths by bin, and its rate."""

import math
from typing import NamedTuple

import numpy as np

from sweep.formulas.traffic.quantiles import ENDS
from sweep.inputs.schema import Record

BURST_SECONDS = 10


class Requests(NamedTuple):
    """A trace's requests, in the order of their arrival."""

    input_tokens: np.ndarray
    output_tokens: np.ndarray
    weight: np.ndarray | None = None
    arrival: np.ndarray | None = None  # seconds since the first
    prefix_hit_rate: float = 0.0
    skipped: int = 0


class Shape(Record):
    """As `formulas.records.TraceShape`."""

    input_ends: tuple[float, ...] = (0,) * len(ENDS)
    input_means: tuple[float, ...] = (0,) * (len(ENDS) - 1)
    output_ends: tuple[float, ...] = input_ends
    output_means: tuple[float, ...] = input_means
    coupling: float = 0
    longest: float = 0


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


def summarise(requests: Requests) -> Trace:
    """Bin a trace."""
    lengths, weight = (requests.input_tokens, requests.output_tokens), requests.weight
    (prompt, input_cv, *inputs), (output, output_cv, *outputs) = (_bins(n, weight) for n in lengths)
    behind = np.average(np.multiply(*lengths, dtype=float), weights=weight) / output
    longest = int((lengths[0] + lengths[1]).max()) / (prompt + output)
    shape = dict(
        zip(Shape.model_fields, (*inputs, *outputs, behind / prompt, longest), strict=True)
    )
    pace = {}
    if (times := requests.arrival) is not None and times[-1] > 0:
        total = len(times) if weight is None else weight.sum()
        pace["request_rate"] = total * (1 - 1 / len(times)) / times[-1]
        if 3 <= (windows := int(times[-1] // BURST_SECONDS)) < 10**7:
            counts = np.bincount((times // BURST_SECONDS).astype(int), weight)[:windows]
            pace["burstiness"] = counts.var() / counts.mean()
    means = {
        "input_tokens": prompt,
        "output_tokens": output,
        "input_cv": input_cv,
        "output_cv": output_cv,
    }
    counted = {"requests": len(lengths[0]), "skipped": requests.skipped}
    return Trace.read(
        means | pace | counted | {"prefix_hit_rate": requests.prefix_hit_rate, "shape": shape}
    )


def _bins(lengths: np.ndarray, weight: np.ndarray | None) -> tuple[float, float, list, list]:
    """The mean, the deviation over it, and each bin's ends and mean over it."""
    counts = np.bincount(lengths, weight)
    values = np.flatnonzero(counts)
    shares = counts[values] / counts.sum()
    mean, below = float(shares @ values), np.r_[0, np.cumsum(shares)]
    cv = math.sqrt(shares @ (values / mean - 1) ** 2) if len(values) > 1 else 0.0
    ends = values[np.searchsorted(below[1:], np.array(ENDS) - 1e-9).clip(max=len(values) - 1)]
    means = np.diff(np.interp(ENDS, below, np.r_[0, np.cumsum(shares * values)])) / np.diff(ENDS)
    return mean, cv, (ends / mean).tolist(), (means / mean).tolist()
