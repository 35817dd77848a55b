"""Solve an equation in one unknown, in a fixed number of rounds."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from sweep.formulas.arithmetic import TINY, clipped, larger
from sweep.formulas.fusion import repeat, together

Notes = TypeVar("Notes")

SECANT_ROUNDS = 6
MIN_MOVE = 1e-3
"""Over a shorter move, a secant's slope is mostly rounding."""
MAX_SLOPE = 0.9
"""Keeps a secant step within ten times the plain iteration's."""


def bisect(
    test: Callable[[Array, Notes], tuple[Array, Notes]],
    low: Array,
    width: Array,
    halvings: Array | int,
    notes: Notes,
) -> tuple[Array, Notes]:
    """The highest value in [low, low + width) that passes, to within width / 2^halvings.

    `test` takes a value and the notes so far. It returns whether the value passes, and new notes.
    """

    def halve(done: Array, state: tuple[Array, Notes]) -> tuple[Array, Notes]:
        passed, notes = state
        stride = together(1 / lax.shift_left(2, done).astype(passed.dtype)) * width
        passes, notes = test(passed + stride, notes)
        return jnp.where(passes, passed + stride, passed), notes

    return repeat(halvings, halve, (low, notes))


class _Ends(NamedTuple):
    """The excesses at the two ends of a bracket."""

    below: Array
    above: Array


def crossing(
    excess: Callable[[Array, Notes], tuple[Array, Notes]],
    low: Array,
    width: Array,
    halvings: int,
    notes: Notes,
) -> tuple[Array, Notes]:
    """Where a rising `excess` passes zero: `bisect`, and then the secant of its last bracket.

    That is exact for a smooth function, and within the bracket for any other. Earlier secant steps
    would save no rounds, since queues and percentiles rise in cliffs.
    """

    def test(value: Array, state: tuple[_Ends, Notes]) -> tuple[Array, tuple[_Ends, Notes]]:
        (below, above), (found, notes) = state[0], excess(value, state[1])
        passes = found <= 0
        ends = _Ends(jnp.where(passes, found, below), jnp.where(passes, above, found))
        return passes, (ends, notes)

    unknown = jnp.full_like(low, jnp.nan)
    low, (ends, notes) = bisect(test, low, width, halvings, (_Ends(unknown, unknown), notes))
    share = ends.below / (ends.below - ends.above)
    return low + jnp.where(share > 0, share, 0.0) * width / 2**halvings, notes


def root(rising: Callable[[Array], Array], low: Array, high: Array, halvings: int) -> Array:
    """Where a rising function crosses zero, with its implicit slope; or a bound, with none."""

    def solve(function: Callable[[Array], Array], start: Array) -> Array:
        return bisect(lambda x, _: (function(x) <= 0, None), start, width, halvings, None)[0]

    def divide(linear: Callable[[Array], Array], change: Array) -> Array:
        slope = linear(jnp.ones_like(change))
        return change * jnp.where(slope > TINY, 1 / larger(slope, TINY), 0.0)

    low, width = lax.stop_gradient((jnp.asarray(low, high.dtype), high - low))
    found = lax.custom_root(rising, low, solve, divide)
    inside = (found > low) & (found < low + width * (1 - 2.0 ** (1 - halvings)))
    return jnp.where(inside, found, lax.stop_gradient(found))


class _Secant(NamedTuple):
    guess: Array
    last_guess: Array
    last_found: Array
    slope: Array


def fixed_point(function: Callable[[Array], Array], start: Array) -> Array:
    """The positive x with function(x) = x, by secant steps in logarithms."""

    def improve(_: Array, state: _Secant) -> _Secant:
        found = jnp.log(function(jnp.exp(state.guess)))
        move = state.guess - state.last_guess
        moved = jnp.abs(move) > MIN_MOVE
        secant = (found - state.last_found) / jnp.where(moved, move, 1.0)
        slope = lax.stop_gradient(jnp.where(moved, clipped(secant, 0.0, MAX_SLOPE), state.slope))
        return _Secant(state.guess + (found - state.guess) / (1 - slope), state.guess, found, slope)

    first = jnp.log(start)
    solved = repeat(SECANT_ROUNDS, improve, _Secant(first, first, first, jnp.zeros_like(first)))
    return jnp.exp(solved.guess)
