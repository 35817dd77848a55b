"""A latency over the requests: its mean, its percentiles and the share that misses an SLO."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from sweep.formulas.arithmetic import (
    INSTANT,
    NO_LIMIT,
    TINY,
    blend,
    clipped,
    cube_root,
    is_set,
    larger,
    smaller,
)
from sweep.formulas.roots import root
from sweep.formulas.serving.timing import use
from sweep.formulas.traffic.lengths import Bins, mean

HALVINGS = 17
REACH = 4.0
"""The standard deviations by which a random factor may carry a latency past its bound."""


class Latency(NamedTuple):
    """A time that every request takes, and with some `chance` a delay up to `most`.

    The delay has a gamma distribution, whose cube root is close to normal (Wilson and Hilferty).
    Where lengths vary, a field may have a value for each bin.
    """

    base: Bins
    chance: Array
    delay: Array  # its mean, for those who have it
    squared_cv: Array
    most: Array
    least: Array | float = 0.0  # the delay of the others

    @property
    def _sigma(self) -> Array:
        return jnp.sqrt(clipped(self.squared_cv, 1e-8, 8.0)) / 3

    def average(self) -> Array:
        """The mean over the requests."""
        return mean(self.base.middle + self.chance * self.delay)

    def blurred(self, squared_cv: Array) -> "Latency":
        """For a delay that all have: this latency times a random factor with a mean of one.

        Part of the base joins the delay, so that the gamma keeps the delay's third moment.
        """
        whole, own = self.base.middle + self.delay, self.squared_cv * self.delay**2 + INSTANT**2
        added = squared_cv * whole**2
        moved = smaller(
            self.delay * (smaller(1 + added / own, 1e6) ** 2 - 1), 0.9 * self.base.middle
        )
        delay = self.delay + moved
        return self._replace(
            base=Bins(*(edge - moved for edge in self.base)),
            delay=delay,
            squared_cv=self.squared_cv * (self.delay / delay) ** 2 + added / delay**2,
            most=self.most + moved + REACH * jnp.sqrt(added + INSTANT**2),
        )

    def beyond(self, seconds: Array) -> Array:
        """The share of requests that take longer. Within a bin, bases are evenly spread."""
        (low, middle, high), blur = self.base, 1e-4 * seconds
        undelayed = clipped((high + self.least - seconds) / (high - low + blur), 0.0, 1.0)
        delay = seconds - middle
        deviations = (cube_root(larger(delay, TINY) / self.delay) - 1) / self._sigma + self._sigma
        delayed = (1 - lax.erf(deviations * 2**-0.5)) * 0.5
        delayed *= clipped((self.most - delay) / blur, 0.0, 1.0)
        return mean(blend(self.chance, larger(delayed, undelayed), undelayed))

    def _alike(self, share: Array) -> Array:
        """For requests of one bin, the time that `share` of them exceed."""
        among = clipped(share / larger(self.chance, TINY), 1e-6, 1 - 1e-6)
        cubed = larger(1 + self._sigma * (deviate(among) - self._sigma), 0.0) ** 3
        delay = smaller(self.delay * cubed, self.most)
        return self.base.middle + larger(jnp.where(self.chance > share, delay, 0.0), self.least)

    def exceeded_by(self, share: Array) -> Array:
        """The time that `share` of the requests exceed."""
        alike = self._alike(share)
        if not jnp.ndim(alike):
            return alike
        low = jnp.log(jnp.min(self.base.low) * 0.99)
        high = jnp.log(1.01 * jnp.max(alike + self.base.high - self.base.middle))
        return jnp.exp(root(lambda x: 1 - self.beyond(jnp.exp(x)) / share, low, high, HALVINGS))


def deviate(share: Array) -> Array:
    """The value that this share of a standard normal distribution exceeds."""
    return 2**0.5 * lax.erf_inv(1 - 2 * share)


def late_share(percentile: Array) -> Array:
    """The share of requests that a percentile leaves out; a half for the mean."""
    return jnp.where(is_set(percentile), 1 - percentile / 100, 0.5)


@jax.jit
def statistic(
    latency: Latency | None, average: Array, percentile: Array | None, limit: Array
) -> tuple[Array, Array]:
    """The mean or the percentile, and the share of its limit in use."""
    if percentile is None or latency is None:
        return average, use(average, limit)
    share = late_share(percentile)
    tail = latency.exceeded_by(share)
    used = use(tail, limit)
    if any(jnp.ndim(field) for field in (latency.base.middle, latency.delay)):
        used = latency.beyond(smaller(limit, NO_LIMIT)) / share
    wanted = is_set(percentile)
    return jnp.where(wanted, tail, average), jnp.where(wanted, used, use(average, limit))
