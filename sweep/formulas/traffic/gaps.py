"""How long a cached prompt waits for its next use. Traces are summarised alike, without JAX."""

from statistics import NormalDist
from typing import TypeVar

import numpy as np

Values = TypeVar("Values")

RETURNED = (0, 0.1, 0.25, 0.4, 0.55, 0.7, 0.8, 0.88, 0.93, 0.97, 0.99, 0.999)
"""The shares of all reuse at which the gaps are tabulated. The last stands for all of it."""

THINK_SIGMA = 2.4
"""Without a trace, think times are lognormal with this deviation of their logarithm. In 710 agent
sessions (callanjfox/kv-cache-tester 94f6046) the median is 10 s, and the mean 177 s."""


def lognormal_gaps() -> tuple[list[float], list[float]]:
    """Over the mean think time: its quantiles, and its means if it is cut off at each."""
    normal, shares = NormalDist(), np.array(RETURNED[1:])
    deviates = np.array([normal.inv_cdf(share) for share in shares])
    gaps = np.exp(THINK_SIGMA * (deviates - THINK_SIGMA / 2))
    shorter = np.array([normal.cdf(deviate - THINK_SIGMA) for deviate in deviates])
    return [0.0, *gaps.tolist()], [0.0, *(shorter + (1 - shares) * gaps).tolist()]


def idle_stay(gap: Values, cut_gap: Values, reused: Values) -> Values:
    """The mean stay of a token in a cache that evicts whatever was idle for `gap`.

    The share that is `reused` stays until then or until its next use, which is `cut_gap` on
    average. The rest stays for all of it. With 90% reused after 10 s of a gap of 100 s, it is 19 s.
    """
    return reused * cut_gap + (1 - reused) * gap  # type: ignore[operator]
