"""Requests whose lengths follow the histograms of a server's metrics."""

import bisect
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from sweep.inputs.traffic.requests import Requests

REQUESTS = 10_000
OPEN_BUCKET = 2.5
"""The last bucket is taken to end at this many times its start, as vLLM's others do at most."""
_ARGUMENTS = np.linspace(-6, 6, 2**18)


class Histogram(NamedTuple):
    """One length over some requests."""

    mean: float
    at_most: dict[float, float]  # the requests up to each bound; empty if only the mean is known


def requests_like(prompts: Histogram, outputs: Histogram, context: float) -> Requests:
    """The metrics do not say which output went with which prompt, so they are paired at random."""
    prompt = _lengths(prompts, context - 1)
    output = np.random.default_rng(0).permutation(_lengths(outputs, context - 1))
    return Requests(prompt, _fitted(output, context - prompt))


def _lengths(histogram: Histogram, longest: float) -> np.ndarray:
    """Within each bucket a piece of a lognormal distribution, tilted to give the mean."""
    bounds = np.array(sorted(histogram.at_most))
    counts = np.maximum.accumulate([0, *(histogram.at_most[bound] for bound in bounds)])
    if not counts[-1] > 0:
        return np.full(REQUESTS, max(round(min(histogram.mean, longest)), 1))
    lows = np.minimum(np.r_[0, bounds[:-1]] + 1, longest)
    open_end = max(lows[-1] * OPEN_BUCKET, 2 * histogram.mean)
    highs = np.minimum(np.where(bounds < math.inf, bounds, open_end), longest)

    deviates = ndtri((np.arange(REQUESTS) + 0.5) / REQUESTS)
    ends = ndtri(np.clip(counts / counts[-1], 0.25 / REQUESTS, 1 - 0.25 / REQUESTS))
    bucket = np.searchsorted(ends, deviates) - 1
    within = (deviates - ends[bucket]) / np.diff(ends)[bucket]

    def tilted(tilt: float) -> np.ndarray:
        return lows[bucket] * (highs / lows)[bucket] ** (within ** math.exp(-tilt))

    return np.maximum(_with_mean(tilted, histogram.mean), 1)


def _fitted(outputs: np.ndarray, room: np.ndarray) -> np.ndarray:
    """Outputs that would not fit behind their prompts are cut, and the others make up the mean."""
    if (outputs <= room).all():
        return outputs
    return _with_mean(lambda more: np.minimum(outputs * math.exp(more), room), outputs.mean())


def _with_mean(lengths: Callable[[float], np.ndarray], mean: float) -> np.ndarray:
    """The lengths, which grow with their argument, that come nearest to a mean."""
    place = bisect.bisect(_ARGUMENTS, mean, hi=len(_ARGUMENTS) - 1, key=lambda x: lengths(x).mean())
    return np.rint(lengths(_ARGUMENTS[place])).astype(np.int64)
