"""The waits under Poisson arrivals for a place among the running requests, and for the link."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import TINY, clipped, is_set, larger, normal_tail, smaller
from sweep.formulas.serving.demand import peakedness
from sweep.formulas.serving.full_cache import full_share
from sweep.formulas.serving.latency import late_share
from sweep.formulas.serving.replica import Deployment

MIN_SLACK = 1e-3
"""A queue that would grow without end is taken to have this share of its capacity to spare."""
ARRIVALS_WEIGHT = 0.6
"""Of the arrivals' variance in the length of a wait. It is 1 for short waits and a half for long
ones; this was chosen against `simulate`."""


class Wait(NamedTuple):
    """Seconds in a queue."""

    chance: Array
    average: Array
    tail: Array  # at the point's percentile, or else the mean again


def _exponential(deployment: Deployment, chance: Array, if_waiting: Array) -> Wait:
    """With some chance, an exponential wait with the mean `if_waiting`."""
    percentile, average = deployment.settings.percentile, chance * if_waiting
    tail = if_waiting * jnp.log(larger(chance / late_share(percentile), 1.0))
    return Wait(chance, average, jnp.where(is_set(percentile), tail, average))


def wait_for_link(deployment: Deployment, load: Array, seconds: Array) -> Wait:
    """That of an M/D/1 queue."""
    if_waiting = seconds * larger(load, 1.0) / (2 * larger(1 - load, MIN_SLACK))
    return _exponential(deployment, smaller(load, 1.0), if_waiting)


def all_taken(places: Array, load: Array) -> Array:
    """Erlang's B, by Stirling's formula: the chance that all places are taken, with no queue."""
    load = clipped(load, TINY, 1.0)
    exactly = jnp.exp(larger(places * (1 - load + jnp.log(load)), -40.0))
    at_most = normal_tail((places * (load - 1) - 2 / 3) / jnp.sqrt(places + 1))
    return exactly / jnp.sqrt(2 * jnp.pi * places + 1) / at_most


def wait_for_place(deployment: Deployment, rate: Array, gaps: Array, can_fill: Array) -> Wait:
    """The wait for a place on one rank, by Erlang's C. `gaps` is the squared deviation of the times
    between its arrivals.

    The places in use have a variance of `spread` times their mean, so they fill as so many
    times fewer would under Poisson's law (Hayward). Once full, they serve `full_rate`.
    """
    replica, places, request = deployment.replica, deployment.places, deployment.request
    assert places is not None
    cache = replica.memory.filling
    by_cache = smaller(2 * full_share(cache, replica.batch_cap), 1.0)  # not by the engine's cap
    sizes = by_cache * cache.size_cv**2
    arrivals = peakedness(request, gaps)
    spread = (arrivals + sizes) * places.uncrowded
    taken = all_taken(places.number * replica.per_rank / spread, rate / places.rate)

    load = rate / places.full_rate
    slack = larger(1 - load, MIN_SLACK)
    chance = can_fill * taken / (slack + (1 - slack) * taken)
    per_rank = places.full_rate * replica.per_rank
    if_waiting = (ARRIVALS_WEIGHT * arrivals + sizes) * larger(load, 1.0) / (per_rank * slack)
    return _exponential(deployment, chance, if_waiting)
