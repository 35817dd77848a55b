"""What happens as the KV cache fills: requests wait for room, and growing ones are preempted.

The cache holds `sequences` requests at their mean size. Sizes differ, so the number that fit swings
about that. An engine that admits a request for its prompt alone must later preempt the newest to
let the others grow, and prefill it again. The numbers here were chosen against `simulate`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import TINY, clipped, larger, over, smaller
from sweep.formulas.traffic.request import Request

WAVES = 0.06
"""Requests that are preempted together restart together. If their outputs are alike they stay in
step, and the cache in use rises and falls by this share of what they grow by."""
MARGIN = 2.5
"""The swings below `sequences` at which preemption ends."""
REPEATED = 0.75
"""In a cache that is always full, all growth is paid for by a preemption: the tokens that are
prefilled again would equal those generated. This share of them is."""
PROGRESS = 0.15
"""The share of its output that the newest request has generated when it is preempted."""
REACH = 3.2
"""The standard deviations beyond which a normal variable is taken never to go."""


class Sizes(NamedTuple):
    """The bytes that one request holds."""

    admitted: Array
    mean: Array  # over those in flight
    deviation: Array  # likewise
    final: Array


class Filling(NamedTuple):
    """How a replica's cache fills. Counts are of requests, over all its ranks."""

    sequences: Array  # that fit at their mean size, unrounded
    swing: Array  # the standard deviation of the number that fit
    steady: Array  # that fit without preemption, unrounded
    preemptions: Array  # of each request, if the cache is always full
    repeated: Array  # the tokens that each of those prefills again
    size_cv: Array


def filling(request: Request, sizes: Sizes, per_rank: Array, ranks: Array) -> Filling:
    """That of ranks which each hold `per_rank` requests of these sizes."""
    size_cv, growth = over(sizes.deviation, sizes.mean), larger(sizes.final - sizes.admitted, 0.0)
    waves = WAVES * (per_rank - 1) * request.in_step * growth / sizes.mean
    swing = jnp.sqrt((per_rank - 1) * size_cv**2 + waves**2 + TINY)
    # Requests that hardly grow are seldom preempted, and so need no margin.
    margin = smaller(MARGIN * swing, per_rank * growth / (2 * sizes.final))
    return Filling(
        sequences=per_rank * ranks,
        swing=swing * ranks,
        steady=larger(per_rank - margin, 1.0) * ranks,
        preemptions=REPEATED * request.own_growth * growth / (sizes.admitted + PROGRESS * growth),
        repeated=request.input_tokens + PROGRESS * (request.final_length - request.input_tokens),
        size_cv=size_cv,
    )


def shut_out(cache: Filling, requests: Array) -> Array:
    """The mean number of so many requests that find no room: E max(requests - fitting, 0).

    For a normal number fitting, that is 0.4 swings at `sequences`, and falls as a fourth power.
    """
    excess = requests - cache.sequences
    near = larger(1 - jnp.abs(excess) / (REACH * cache.swing), 0.0)
    return larger(excess, 0.0) + 0.4 * cache.swing * near**4


def full_share(cache: Filling, requests: Array) -> Array:
    """The share of the time that so many keep the cache full: none at `steady`, half at
    `sequences`."""
    margin = larger(cache.sequences - cache.steady, 0.5)
    return clipped(over(requests - cache.steady, 2 * margin), 0.0, 1.0)
