"""`optimize`: the best hardware under the user's own price and constraints."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array
from scipy import optimize as solvers
from scipy.stats import qmc

from sweep.execution import compiler, points
from sweep.formulas.codes import Status
from sweep.formulas.records import Point
from sweep.grids.columns import Columns
from sweep.grids.grid import Grid
from sweep.inputs.errors import InputError, as_table, choose, listing, place, quote, warn
from sweep.inputs.parameters import PARAMETERS
from sweep.inputs.values import read_value
from sweep.inputs.variables import VARIABLES, computed
from sweep.results.labels import label
from sweep.results.reader import GridLike, load_grid
from sweep.results.run import compute
from sweep.results.selection import is_condition
from sweep.studies.predictor import NUMERIC, features_with, with_values

MAX_POINTS = 20_000
SAMPLES, STARTS = 512, 4
UNSERVED = 50.0
"""What a condition that nothing serves adds to the objective's logarithm."""
ACTIVE, TIGHT = 2e-3, 0.03
"""How near a bound, and a constraint, counts as on it. Whole batches stop a design a step short."""

Formula = Callable[..., Any]


def optimize(
    grid: GridLike = None,
    *,
    vary: Mapping[str, tuple[Any, Any]],
    price: Formula | None = None,
    minimize: str | None = None,
    maximize: str | None = None,
    constraints: Sequence[Formula] = (),
    **parameters: Any,
) -> xr.Dataset:
    """Find the best values of continuous parameters, such as a chip's figures, by their gradients.

    The objective is the geometric mean over the grid's conditions of the best over its choices.

    Args:
        grid: As for `run`.
        vary: The parameters to choose, each with its `(low, high)`.
        price: USD per GPU-hour, as a JAX function of the varied parameters, by keyword.
        minimize: The variable to minimise; by default `cost_per_million_tokens`.
        maximize: A variable to maximise instead.
        constraints: Functions like `price`, each of which is kept at or below 0.
        **parameters: Values that override the grid's.

    Returns:
        The grid's result at the best values. `attrs` has the `objective` and the `active` bounds
        and constraints. The coordinate `loss` says by what share each condition is worse than on a
        chip made for it alone.
    """
    bounds = _read_bounds(vary)
    fixed = set(parameters) if price is None else {*parameters, "price"}
    for name in bounds.keys() & fixed:
        raise InputError(f"{name}: it is both varied and given. Remove one of the two.")
    start = {name: high for name, (_, high) in bounds.items()}
    checked = load_grid(grid, parameters).variant({n: np.array(v) for n, v in start.items()})
    if checked.points > MAX_POINTS:
        raise InputError(
            f"optimize takes up to {MAX_POINTS:,} points, not {checked.points:,}. Use fewer."
        )
    if "batch_size" in bounds and "closed" in checked.columns.names("arrivals"):
        raise InputError('vary: batch_size: a closed loop has whole users. Leave it at "max".')
    if not isinstance(constraints, Iterable):
        constraints = [constraints] if constraints else []
    kept = list(constraints)
    design = _Design(checked, bounds, price, kept, *_read_objective(checked, minimize, maximize))

    conditions = design.scores.shape[1]
    best = design.search(np.full(conditions, 1 / conditions))
    shared = design.per_condition(best)
    alone = shared.copy()
    for condition, weights in enumerate(np.eye(conditions) if conditions > 1 else ()):
        alone[condition] = design.per_condition(design.search(weights, best))[condition]

    values = {name: float(value) for name, value in design.values(best).items()}
    if price is not None:
        values["price"] = float(price(**design.values(best)))
    outputs = checked.outputs
    if design.objective not in checked.variables:
        outputs = (*checked.variables, design.objective)
    result = compute(
        replace(checked.variant({n: np.array(v) for n, v in values.items()}), outputs=outputs)
    )
    active = design.active(best)
    if at_bounds := [text for text in active if "bound" in text]:
        warn(
            "The best design lies on a bound, so a wider range may do better: "
            f"{listing(at_bounds)}."
        )
    loss = np.expm1(np.maximum(shared - alone, 0)).reshape(design.condition_shape)
    about = {"units": "1", "long_name": "Loss against a chip made for this condition alone"}
    return result.assign_coords(loss=(design.conditions, loss, about)).assign_attrs(
        objective=math.exp(design.sign * shared.mean()), active=listing(active, 99)
    )


def _read_bounds(vary: object) -> dict[str, tuple[float, float]]:
    example = '{"memory_bandwidth": ("2 TB/s", "20 TB/s")}'
    continuous, bounds = [name for name in NUMERIC if PARAMETERS[name].kind == "number"], {}
    with place("vary"):
        for key, ends in as_table(vary, example).items():
            name = choose(
                key, continuous, "continuous parameter", "Make a whole number an axis of the grid."
            )
            with place(name):
                if not isinstance(ends, list | tuple) or len(ends) != 2:
                    raise InputError(f"expected (low, high), not {quote(ends)}. Write {example}.")
                low, high = (read_value(PARAMETERS[name], end) for end in ends)
                if not low < high < math.inf:
                    raise InputError(
                        f"{quote(ends)} is no range. Give a finite low below a finite high."
                    )
            bounds[name] = low, high
        if not bounds:
            raise InputError(f"there is nothing to vary. Write {example}.")
    return bounds


def _read_objective(grid: Grid, minimize: str | None, maximize: str | None) -> tuple[str, int]:
    if minimize and maximize:
        raise InputError("give one of minimize and maximize, or a constraint for the other.")
    known = [n for n in computed(grid.columns.traits) if not VARIABLES[n].flags]
    with place("maximize" if maximize else "minimize"):
        return choose(
            minimize or maximize or "cost_per_million_tokens", known, "variable"
        ), -1 if maximize else 1


class _Design:
    """The search runs in the unit cube, over the logarithms of the parameters where it can."""

    def __init__(
        self, grid: Grid, bounds: dict[str, tuple[float, float]], price: Formula | None,
        constraints: list[Formula], objective: str, sign: int,
    ) -> None:  # fmt: skip
        self.bounds, self.price, self.objective, self.sign = bounds, price, objective, sign
        self.conditions = [name for name in grid.sizes if is_condition(name)]
        self.condition_shape = [grid.sizes[name] for name in self.conditions]
        first = [list(grid.sizes).index(name) for name in self.conditions]
        places = np.moveaxis(
            np.arange(grid.points).reshape(grid.columns.shape), first, range(len(first))
        )
        columns = grid.columns.listing(places.ravel())
        self._features = features_with(columns, bounds)
        self._points = jax.tree.map(
            lambda leaf: np.broadcast_to(leaf, grid.points), points.point(columns)
        )

        self.samples = qmc.Sobol(len(bounds), seed=0).random(SAMPLES)
        self.samples[:2] = [[0], [1]]
        self._check_price(columns)
        self._constrain(constraints)
        self._scored = compiler.jit(
            jax.jacfwd(lambda at, p: (self._score(at, p),) * 2, has_aux=True)
        )
        self.scores = np.array([self.per_condition(at) for at in self.samples])
        if not (self.scores < UNSERVED).all(axis=1).any():
            raise self._nothing_serves(grid)

    def _check_price(self, columns: Columns) -> None:
        if self.price is not None:
            self._check(self.price, "price", positive=True)
        elif "cost" in self.objective and "price" not in self.bounds:
            if np.isnan(self._points.decode.gpu.price).all() and not columns.uses("price"):
                raise InputError(
                    "price: the GPU has none. Give a price function, or another objective."
                )
            warn("Without a price function every design costs the same, so the most hardware wins.")

    def _constrain(self, constraints: list[Formula]) -> None:
        """Scale each constraint by its typical size, and move the samples into what all allow."""
        sizes = [
            np.median(np.abs(self._check(c, f"constraint {n}"))) or 1
            for n, c in enumerate(constraints, 1)
        ]

        def margins(at: Array) -> Array:
            excesses = [jnp.asarray(c(**self.values(at))).reshape(()) for c in constraints]
            return jnp.array([-excess / size for excess, size in zip(excesses, sizes, strict=True)])

        self.margins, self._margin_slopes = jax.jit(margins), jax.jit(jax.jacfwd(margins))
        moved = [self._nearest_allowed(at) if constraints else at for at in self.samples]
        self.samples = np.array([at for at in moved if self._allowed(at)])
        if not len(self.samples):
            raise InputError(
                "nothing is feasible: no design within the bounds keeps the constraints. "
                "Loosen either."
            )

    def values(self, at: Any) -> dict[str, Any]:
        """The parameters at a place in the cube."""
        return {
            name: low * jnp.exp(x * math.log(high / low)) if low > 0 else low + x * (high - low)
            for (name, (low, high)), x in zip(
                self.bounds.items(), jnp.clip(at, -1e-6, 1 + 1e-6), strict=True
            )
        }

    def _check(self, formula: Formula, name: str, positive: bool = False) -> np.ndarray:
        try:
            found, _ = jax.vmap(
                jax.value_and_grad(
                    lambda at: jnp.asarray(formula(**self.values(at)), float).reshape(())
                )
            )(self.samples)
            answer = jnp.asarray(formula(**self.values(self.samples[0])))
        except Exception as error:  # It is the user's own code.
            cause = f"{type(error).__name__}: {str(error).splitlines()[0] if str(error) else ''}"
            raise InputError(
                f"{name}: the function failed ({cause}). It must take {listing(self.bounds)} as "
                "keywords, use jax.numpy, and return one number."
            ) from None
        if answer.dtype == bool:
            raise InputError(f"{name}: it returns true or false. For a <= b, return a - b.")
        if (bad := ~np.isfinite(found) | (positive & (np.asarray(found) <= 0))).any():
            at = self.values(self.samples[np.argmax(bad)])
            where = listing(f"{n} = {label(n, float(value))}" for n, value in at.items())
            raise InputError(
                f"{name}: the function returns {float(found[np.argmax(bad)]):g} at {where}. "
                f"Make it {'positive and ' if positive else ''}finite over all the bounds."
            )
        return np.asarray(found)

    def _score(self, at: Array, listed: Point) -> Array:
        """For each condition, the logarithm of its best choice's objective, as one to minimise."""
        values = self.values(at)
        if self.price is not None:
            values["price"] = jnp.asarray(self.price(**values), float).reshape(())
        found = jax.vmap(lambda point: with_values(point, self._features, values))(listed)
        usable = (found["status"] == Status.OK) & (found[self.objective] > 0)
        logs = self.sign * jnp.log(jnp.where(usable, found[self.objective], 1.0))
        return (
            jnp.where(usable, logs, UNSERVED)
            .reshape(math.prod(self.condition_shape), -1)
            .min(axis=1)
        )

    def per_condition(self, at: np.ndarray) -> np.ndarray:
        """`_score`, at a place."""
        return np.array(self._scored(at, self._points)[1], float)

    def _allowed(self, at: np.ndarray) -> bool:
        return bool((np.asarray(self.margins(at)) >= 0).all())

    def _descend(self, function: Callable[[np.ndarray], Any], start: np.ndarray) -> np.ndarray:
        kept = {
            "type": "ineq",
            "fun": lambda at: np.asarray(self.margins(at), float) - 1e-5,
            "jac": lambda at: np.asarray(self._margin_slopes(at), float),
        }
        return solvers.minimize(
            function, start, jac=True, method="SLSQP", bounds=[(0, 1)] * len(start),
            constraints=[kept] if len(self.margins(start)) else [],
            options={"maxiter": 40, "ftol": 1e-7},
        ).x.clip(0, 1)  # fmt: skip

    def _nearest_allowed(self, sample: np.ndarray) -> np.ndarray:
        if self._allowed(sample):
            return sample
        return self._descend(lambda at: (np.sum((at - sample) ** 2), 2 * (at - sample)), sample)

    def search(self, weights: np.ndarray, also: np.ndarray | None = None) -> np.ndarray:
        """Follow the slopes from the best samples. Whole batches and what fits in memory make
        steps and cliffs that slopes do not see, so a simplex then feels around the best place."""
        tried = [(math.inf, self.samples[0])]

        def value_and_slope(at: np.ndarray) -> tuple[float, np.ndarray]:
            slopes, scores = self._scored(at, self._points)
            value = float(weights @ np.asarray(scores, float))
            if self._allowed(at):
                tried.append((value, at.clip(0, 1)))
            return value, weights @ np.nan_to_num(np.asarray(slopes, float))

        def best() -> np.ndarray:
            return min(tried, key=lambda pair: pair[0])[1]

        starts = self.samples[np.argsort(self.scores @ weights)[:STARTS]]
        for start in [*starts, *([] if also is None else [also])]:
            self._descend(value_and_slope, start)
        for size in (0.1, 0.04, 0.01):
            here = best()
            simplex = np.vstack([here, here + np.diag(np.where(here > 0.5, -size, size))])
            solvers.minimize(
                lambda at: value_and_slope(self._nearest_allowed(at))[0],
                here,
                method="Nelder-Mead",
                bounds=[(0, 1)] * len(here),
                options={
                    "initial_simplex": simplex,
                    "maxfev": 60 * len(here),
                    "xatol": 1e-5,
                    "fatol": 1e-6,
                },
            )
        return best()

    def active(self, at: np.ndarray) -> list[str]:
        """The bounds and constraints that hold the design back."""
        ends = [
            (n, "lower" if x < 0.5 else "upper")
            for n, x in zip(self.bounds, at, strict=True)
            if min(x, 1 - x) < ACTIVE
        ]
        tight = [
            f"constraint {n}" for n, margin in enumerate(self.margins(at), 1) if margin < TIGHT
        ]
        return [*(f"{name} at its {end} bound" for name, end in ends), *tight]

    def _nothing_serves(self, grid: Grid) -> InputError:
        nearest = self.samples[np.argmin((self.scores >= UNSERVED).sum(axis=1))]
        result = compute(
            grid.variant({n: np.array(float(v)) for n, v in self.values(nearest).items()})
        )
        reasons = [VARIABLES["status"].flags[code] for code in np.unique(result["status"]) if code]
        if not reasons:
            return InputError(
                f"{self.objective}: it is unknown or not above zero here. Give the GPU a price and "
                "a power, or choose another objective."
            )
        return InputError(
            f"nothing is feasible: no design tried serves every condition ({listing(reasons)}). "
            "Widen the bounds, loosen the SLOs or the constraints, or add layouts."
        )
