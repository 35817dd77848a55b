"""Small helpers that every formula uses."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

Tree = TypeVar("Tree")

TINY = 1e-12
"""Keeps a divisor, or the argument of a root or a logarithm, away from zero."""
INSTANT = 1e-9
"""The shortest time. Unlike TINY, its fourth power is still a float32."""
NO_LIMIT = 1e9
"""The seconds that stand for an infinite latency SLO, whose slopes would be NaN."""
ENDLESS = 1e30
"""A bound that nothing reaches."""
UNSET = -1.0
"""Stands for a setting that is not given. NaN would spoil reverse-mode gradients."""


def _either(prefers: Callable[[Array, Array], Array], a: ArrayLike, b: ArrayLike) -> Array:
    """In plain `lax`, which traces several times as fast as `jnp.where`."""
    shape, dtype = max(jnp.shape(a), jnp.shape(b), key=len), jnp.result_type(a, b, float)
    one, other = (lax.convert_element_type(x, dtype) for x in (a, b))
    one, other = (x if x.shape == shape else lax.broadcast(x, shape) for x in (one, other))
    return lax.select(prefers(one, other), one, other)


def larger(a: ArrayLike, b: ArrayLike) -> Array:
    """The maximum. It is one instruction, unlike `jnp.maximum`, and a tie has the slope of `b`."""
    return _either(lax.gt, a, b)


def smaller(a: ArrayLike, b: ArrayLike) -> Array:
    """The minimum. A tie has the slope of `b`."""
    return _either(lax.lt, a, b)


def clipped(x: ArrayLike, low: ArrayLike, high: ArrayLike) -> Array:
    """`x`, kept between two bounds."""
    return smaller(larger(x, low), high)


def over(a: ArrayLike, b: Array) -> Array:
    """`a / b`. XLA gives a quotient with several uses a loop of its own, but not its negative."""
    return -(-jnp.asarray(a) / b)


def is_set(setting: Array) -> Array:
    """Whether the user gave a setting."""
    return setting > UNSET


def given(setting: Array, default: ArrayLike) -> Array:
    """A user's setting, or its default."""
    return jnp.where(is_set(setting), setting, default)


def round_down(x: Array) -> Array:
    """The floor, with the slope of the unrounded number."""
    return lax.stop_gradient(jnp.floor(x)) + (x - lax.stop_gradient(x))


def pick(condition: Array, yes: Tree, no: Tree) -> Tree:
    """`jnp.where` over two records."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def add_up(values: Sequence[Array]) -> Array:
    """The sum, as a tree: a processor overlaps its additions, but not those of a chain."""
    if len(values) < 2:
        return values[0] if values else jnp.zeros(())
    half = len(values) // 2
    return add_up(values[:half]) + add_up(values[half:])


def cube_root(x: Array) -> Array:
    """That of a positive number, several times as fast as XLA's or as exp(ln(x) / 3).

    A float32's bits are nearly its logarithm, which gives r = x^(-1/3) within 4%. Newton's steps
    then make that exact, and the root is x r^2.
    """
    bits = lax.bitcast_convert_type(lax.stop_gradient(x).astype(jnp.float32), jnp.int32)
    guess = (4 * 126.95 * 2**23 - bits.astype(jnp.float32)) * (1 / 3)
    inverse = lax.bitcast_convert_type(guess.astype(jnp.int32), jnp.float32)
    for _ in range(3):
        inverse *= 4 / 3 - (x * inverse * (1 / 3)) * (inverse * inverse)
    return x * inverse * inverse


def normal_tail(deviate: ArrayLike) -> Array:
    """The chance that a standard normal variable exceeds `deviate`."""
    return lax.erfc(jnp.asarray(deviate) * 2**-0.5) / 2


def blend(share: Array | float, one: Array, other: Array) -> Array:
    """`one` for a share of the time or of the requests, and `other` for the rest."""
    return other + share * (one - other)


def soft_cap(x: Array, cap: Array | float) -> Array:
    """About `x` while that is small, and never above `cap`."""
    return x * cap / (x + cap + TINY)
