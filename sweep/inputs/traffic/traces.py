"""What a sweep needs of a trace: its lengths by bin, its rate, and its reuse of prompts."""

import math

import numpy as np

from sweep.formulas.traffic.quantiles import ENDS
from sweep.inputs.schema import Record
from sweep.inputs.traffic.requests import Requests
from sweep.inputs.traffic.reuse import Reuse, reuse_by_session, reuse_in_order

BURST_SECONDS = 10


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
    (prompt, input_cv, *inputs), (output, output_cv, *outputs) = (_bins(n, weight) for n in lengths)
    behind = np.average(np.multiply(*lengths, dtype=float), weights=weight) / output
    longest = int((lengths[0] + lengths[1]).max()) / (prompt + output)
    figures = (*inputs, *outputs, behind / prompt, longest, requests.only_sessions)
    shape = dict(zip(Shape.model_fields, figures, strict=True))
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
