"""Lengths that vary from request to request, as a dozen bins that are finest in the tail."""

from statistics import NormalDist
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from sweep.formulas.arithmetic import ENDLESS, given, larger, normal_tail, pick, smaller
from sweep.formulas.records import Point
from sweep.formulas.traffic.quantiles import ENDS, LONGEST

WEIGHTS = np.diff(ENDS).astype(np.float32)
_DEVIATES = np.array([NormalDist().inv_cdf(min(max(q, 0.01), 0.9999)) for q in ENDS], np.float32)


class Bins(NamedTuple):
    """One length over the requests. Where all are equal, each field is that one number."""

    low: Array
    middle: Array  # the bin's mean
    high: Array


class Lengths(NamedTuple):
    """In tokens."""

    inputs: Bins
    outputs: Bins
    decoded_input: Array  # the mean prompt behind an output token
    longest: Array  # request, prompt and output together


def mean(values: Array) -> Array:
    """Over the requests, of something that is known for each bin."""
    return jnp.sum(values * WEIGHTS) if jnp.ndim(values) else values


def variance(values: Array) -> Array:
    """Over the requests, likewise."""
    return mean((values - mean(values)) ** 2) if jnp.ndim(values) else jnp.zeros(())


def mean_of_longest(values: Array, among: Array) -> Array:
    """The mean of the largest of `among` requests."""
    if not jnp.ndim(values):
        return values
    below = jnp.exp(among * np.log(np.maximum(ENDS, 1e-30), dtype=np.float32))
    return jnp.sum(values * jnp.diff(below))


def lognormal_length(cv: Array, deviate: ArrayLike) -> Array:
    """A length over the mean length, at a standard normal `deviate`: exp(s z - s^2 / 2)."""
    sigma = _sigma(cv)
    return jnp.where(cv > 0, jnp.exp(sigma * (deviate - sigma / 2)), 1.0)


def _sigma(cv: Array) -> Array:
    """The standard deviation of the logarithms of lengths with this coefficient of variation."""
    return jnp.sqrt(larger(jnp.log1p(cv * cv), 1e-14))


class _Relative(NamedTuple):
    """One length's bins, over its mean."""

    ends: Array
    means: Array

    def times(self, tokens: Array) -> Bins:
        return Bins(tokens * self.ends[:-1], tokens * self.means, tokens * self.ends[1:])


def _lognormal(cv: Array) -> _Relative:
    beyond = normal_tail(_DEVIATES[1:-1] - _sigma(cv))  # the share of the tokens above each end
    shares = -jnp.diff(jnp.concatenate([jnp.ones(1), beyond, jnp.zeros(1)]))
    return _Relative(lognormal_length(cv, _DEVIATES), jnp.where(cv > 0, shares / WEIGHTS, 1.0))


def lengths(point: Point, vary: bool) -> Lengths:
    """The lengths of a point's requests."""
    settings = point.settings
    prompt, output = settings.input_tokens, settings.output_tokens
    if not vary:
        return Lengths(Bins(*[prompt] * 3), Bins(*[output] * 3), prompt, prompt + output)

    inputs, outputs = _lognormal(settings.input_cv), _lognormal(settings.output_cv)
    rare, coupling = NormalDist().inv_cdf(LONGEST), jnp.ones(())
    longest = prompt * lognormal_length(settings.input_cv, rare)
    longest += output * lognormal_length(settings.output_cv, rare)
    if trace := point.trace:
        traced = (
            _Relative(jnp.stack(trace.input_ends), jnp.stack(trace.input_means)),
            _Relative(jnp.stack(trace.output_ends), jnp.stack(trace.output_means)),
            trace.coupling,
            jnp.round(trace.longest * (prompt + output)),
        )
        assumed = inputs, outputs, coupling, longest
        inputs, outputs, coupling, longest = pick(trace.longest > 0, traced, assumed)

    found = Lengths(inputs.times(prompt), outputs.times(output), prompt * coupling, longest)
    if trace is None:
        return found
    context = jnp.where(trace.cut > 0, given(settings.max_context, point.model.context), ENDLESS)
    return found._replace(
        inputs=Bins(*(smaller(tokens, context - 1) for tokens in found.inputs)),
        decoded_input=smaller(found.decoded_input, context - 1),
        longest=smaller(found.longest, context),
    )


def longest_request(point: Point) -> Array:
    """The tokens, in and out, of the request that stands for the longest."""
    return lengths(point, vary=True).longest
