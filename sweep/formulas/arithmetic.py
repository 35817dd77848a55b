"""Small helpers that every formula uses."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

Tree = TypeVar("Tree")

TINY = 1e-12


def larger(a: ArrayLike, b: ArrayLike) -> Array:
    """The maximum. It is one instruction, unlike `jnp.maximum`, and a tie has the slope of `b`."""
    return jnp.where(jnp.greater(a, b), a, b)


def smaller(a: ArrayLike, b: ArrayLike) -> Array:
    """The minimum. A tie has the slope of `b`."""
    return jnp.where(jnp.less(a, b), a, b)


def given(setting: Array, default: Array) -> Array:
    """A user's setting, which is negative where there is none."""
    return jnp.where(setting >= 0, setting, default)


def round_down(x: Array) -> Array:
    """The floor, with the slope of the unrounded number."""
    return jax.lax.stop_gradient(jnp.floor(x)) + (x - jax.lax.stop_gradient(x))


def pick(condition: Array, yes: Tree, no: Tree) -> Tree:
    """`jnp.where` over two records."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)
