"""A grid: the parameters of one sweep, from a file, keywords or a saved result."""

import json
import math
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from sweep.grids.columns import Columns, arrivals_of, as_column, blank, complete, refuse_missing
from sweep.grids.definitions import Definitions
from sweep.grids.shapes import check_shapes, shape_names
from sweep.inputs.errors import (
    Faults,
    InputError,
    as_table,
    choose,
    fold,
    known_keys,
    listing,
    place,
    quote,
)
from sweep.inputs.files import as_path, is_netcdf, read_toml
from sweep.inputs.gpus import FIGURES
from sweep.inputs.models.shapes import read_sizes
from sweep.inputs.models.sources import model_catalog
from sweep.inputs.parameters import (
    DIFFERENTIABLE,
    DISAGGREGATED_ONLY,
    HARDWARE,
    LENGTHS,
    PARAMETERS,
    REQUIRED,
    SCALES,
)
from sweep.inputs.values import MAX_NAMES, check_distinct, read_value, read_values
from sweep.inputs.variables import NEEDS, VARIABLES, applicable

MAX_POINTS = 10**12
MAX_DIMENSIONS = 30
MAX_RECORDED_VALUES = 1_000

DEPLOYMENT = "deployment"
"""The dimension of a saved plan, along which several choices change together."""

DEFINING = ("gpus", "models", "trace_columns")
TABLES = (*DEFINING, "workloads")
OPTIONS = ("title", "outputs", "sensitivities")
KEYS = (*PARAMETERS, "architecture", "workload", *TABLES, *OPTIONS)
KEY_CURE = "`sweep run --help` lists the parameters."


@dataclass
class Grid:
    """Checked settings. Those of `values` that have an axis are the dimensions, in order. It has
    the parameters, `workload`, and the keys of `architecture`."""

    definitions: Definitions = field(default_factory=Definitions)
    values: dict[str, np.ndarray] = field(default_factory=dict)
    workloads: dict[str, dict[str, Any]] = field(default_factory=dict)
    title: str = ""
    outputs: tuple[str, ...] | None = None
    sensitivities: tuple[str, ...] = ()
    listed: dict[str, np.ndarray] = field(default_factory=dict)  # along DEPLOYMENT
    batch_range: Mapping[str, Any] | None = None

    def define(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Take in the tables that define what names mean, and return the other settings."""
        settings = known_keys(dict(settings), KEYS, KEY_CURE)
        self.definitions.define(*(settings.pop(name, None) for name in DEFINING))
        return {key: value for key, value in settings.items() if value is not None}

    def update(self, settings: Mapping[str, Any]) -> None:
        """Lay settings over those so far. They also override what workloads so far have set."""
        settings = self.define(settings)
        for table in (*self.workloads.values(), self.listed):
            for name in settings:
                table.pop(name, None)
        # A trace and lengths take each other's place.
        gives_lengths = {"input_tokens", "output_tokens"} <= settings.keys()
        replaced = LENGTHS if "trace" in settings else ("trace",) if gives_lengths else ()
        for table in (self.values, *self.workloads.values()):
            for name in replaced:
                table.pop(name, None)
        faults = Faults()
        for key, given in settings.items():
            with faults.noting("" if key == "workloads" else key):
                if key in PARAMETERS:
                    self.values[key] = self.read(key, given)
                elif key == "architecture":
                    merged = self.values | read_sizes(given)
                    self.values = {n: v for n, v in merged.items() if v is not None}
                elif key == "workloads":
                    self._set_workloads(given)
                elif key in OPTIONS:
                    setattr(self, key, _read_option(key, given))
        faults.raise_any()
        if "workload" in settings:
            with place("workload"):
                self._select_workloads(settings["workload"])
        if settings.keys() & {"serving", "workload"}:
            self.forget_prefill_pool(settings)
        if "batch_size" in settings:
            given = settings["batch_size"]
            self.batch_range = given if isinstance(given, Mapping) else None
        if self.batch_range:  # Whether it is rounded may depend on settings that come later.
            random = "closed" not in arrivals_of(self.given(), len(self.sizes))
            self.values["batch_size"] = read_values(
                PARAMETERS["batch_size"], self.batch_range, random
            )

    @property
    def is_disaggregated(self) -> bool:
        """Whether any point has a prefill pool."""
        chosen = [self.workloads[name] for name in np.ravel(self.values.get("workload", []))]
        servings = [table.get("serving") for table in (self.values, self.listed, *chosen)]
        return any("disaggregated" in np.ravel(np.array(names, object)) for names in servings)

    def forget_prefill_pool(self, keep: Container[str] = ()) -> None:
        """Drop what was said of a prefill pool, once the grid is narrowed to points without one."""
        if not self.is_disaggregated:
            self.values = {
                n: v for n, v in self.values.items() if n not in DISAGGREGATED_ONLY or n in keep
            }

    def read(self, name: str, given: Any) -> np.ndarray:
        """Check a parameter's value or axis."""
        if isinstance(given, str) and fold(given) == "all":
            models = list(dict.fromkeys([*model_catalog(), *self.definitions.own_models]))
            gpus = list(self.definitions.gpus)
            given = {"model": models, "gpu": gpus, "prefill_gpu": gpus}.get(name, given)
        values = read_values(PARAMETERS[name], given, fractional=True)
        if PARAMETERS[name].kind != "name":
            return values
        names = [self.definitions.name(name, value) for value in values.flat]
        check_distinct(np.array(names, dtype=object))
        return as_column(name, names).reshape(values.shape)

    def variant(self, values: Mapping[str, np.ndarray]) -> "Grid":
        """A copy with other, already checked, values. They also override the workloads'."""
        workloads = {
            label: {name: value for name, value in workload.items() if name not in values}
            for label, workload in self.workloads.items()
        }
        return replace(
            self,
            values=self.values | dict(values),
            workloads=workloads,
            listed={k: v for k, v in self.listed.items() if k not in values},
            batch_range=None,
        )

    def on_gpus(self, gpus: np.ndarray) -> "Grid":
        """A copy on other GPUs. Figures and scales that were set describe `gpu`, so they go."""
        unset = dict.fromkeys((*FIGURES, "peak_flops", *SCALES), np.array(np.nan))
        return self.variant(unset | {"gpu": gpus})

    def _set_workloads(self, tables: object) -> None:
        example = "chat = { input_tokens = 1000, output_tokens = 300 }"
        with place("workloads"):
            tables = as_table(tables, example)
            if not 0 < len(tables) <= MAX_NAMES:
                raise InputError(f"give from 1 to {MAX_NAMES:,} workloads, such as {example}.")
        self.workloads = {}
        for label, table in tables.items():
            with place(f"workloads.{label}"):
                table = known_keys(as_table(table, example), PARAMETERS, KEY_CURE)
                self.workloads[label] = {
                    name: read_one(name, given, self.definitions)
                    for name, given in table.items()
                    if given is not None
                }
        self.values["workload"] = np.array(list(tables), dtype=object)

    def _select_workloads(self, given: Any) -> None:
        if not self.workloads:
            raise InputError("the grid has no [workloads] to pick from. Define them first.")
        wanted = read_values(PARAMETERS["model"], given)
        names = [choose(name, self.workloads, "workload") for name in wanted.flat]
        check_distinct(np.array(names, dtype=object))
        self.values["workload"] = np.array(names, dtype=object).reshape(wanted.shape)

    @property
    def sizes(self) -> dict[str, int]:
        """The dimensions and their lengths."""
        sizes = {name: len(values) for name, values in self.values.items() if values.ndim}
        if self.listed:
            sizes[DEPLOYMENT] = len(next(iter(self.listed.values())))
        return sizes

    @property
    def points(self) -> int:
        """How many points the grid has."""
        return math.prod(self.sizes.values())

    @cached_property
    def columns(self) -> Columns:
        """Every parameter at every point. The grid does not change after this is first read."""
        sizes = self.sizes
        if self.points > MAX_POINTS or len(sizes) > MAX_DIMENSIONS:
            raise InputError(
                f"the grid has {self.points:,} points in {len(sizes)} dimensions, over the limit "
                f"of {MAX_POINTS:,} points and {MAX_DIMENSIONS} dimensions. Use fewer or coarser "
                "axes; below the limit, `out` and `pareto` take grids that do not fit in memory."
            )
        given = self.given() | ({"model": self.shapes} if self.architecture else {})
        return complete(given, tuple(sizes.values()), self.definitions)

    @property
    def architecture(self) -> dict[str, np.ndarray]:
        """The config keys that amend the model."""
        return {name: values for name, values in self.values.items() if is_config_key(name)}

    @cached_property
    def shapes(self) -> np.ndarray:
        """The names of the amended models, along the grid's dimensions."""
        sizes = {key: self._along(key, values) for key, values in self.architecture.items()}
        return shape_names(self.given().get("model", np.array("")), sizes, self.definitions)

    def _along(self, dimension: str, values: np.ndarray) -> np.ndarray:
        return values.reshape([n if name == dimension else 1 for name, n in self.sizes.items()])

    def given(self) -> dict[str, np.ndarray]:
        """The parameters that are set, along the grid's dimensions."""
        sizes, along = self.sizes, self._along
        given = {name: along(name, v) for name, v in self.values.items() if name in PARAMETERS}
        chosen = [self.workloads[name] for name in self.values.get("workload", np.array([])).flat]
        for name in dict.fromkeys(name for workload in chosen for name in workload):
            if name in sizes:
                raise InputError(
                    f"{name}: it is both an axis and part of a workload. Remove one of the two."
                )
            fallback = self.values[name][()] if name in self.values else blank(name)
            values = as_column(name, [workload.get(name, fallback) for workload in chosen])
            given[name] = along("workload", values)
        return given | {name: along(DEPLOYMENT, values) for name, values in self.listed.items()}

    @property
    def variables(self) -> tuple[str, ...]:
        """The variables of the result."""
        return self.select_variables(self.columns)

    def select_variables(self, columns: Columns) -> tuple[str, ...]:
        """Those of `outputs` for some points. Sensitivities that were asked for always come."""
        traits = columns.traits | ({"slopes"} if self.sensitivities else set())
        traits |= {"price slopes"} if "price" in self.sensitivities else set()
        if self.outputs is None:
            return applicable(traits)
        available = applicable(traits, extras=True)
        for name in self.outputs:
            if name not in available and not (name in PARAMETERS and columns.uses(name)):
                needs = " and ".join(
                    NEEDS[need] for need in VARIABLES[name].needs if need not in traits
                )
                raise InputError(f"outputs: {name} needs {needs}. Add that, or leave it out.")
        slopes = [name for name in available if name.endswith("_sensitivity")]
        wanted = {*self.outputs, "status", *(() if set(slopes) & set(self.outputs) else slopes)}
        return tuple(name for name in available if name in wanted)

    def settings_record(self) -> dict[str, Any]:
        """Its values and workloads. A long axis is left to the result's coordinate of that name."""
        parameters = {
            name: _stored(values) if values.size <= MAX_RECORDED_VALUES else "coordinate"
            for name, values in self.values.items()
        }
        workloads = {
            label: {name: _stored(as_column(name, value)) for name, value in workload.items()}
            for label, workload in self.workloads.items()
            if label in self.values["workload"]
        }
        return {"parameters": parameters, "workloads": workloads}

    def to_json(self) -> str:
        """The resolved grid."""
        options = {name: getattr(self, name) for name in OPTIONS}
        record = self.settings_record() | {"listed": list(self.listed), **options}
        return json.dumps(record | self.columns.record(), ensure_ascii=False)


def is_config_key(name: str) -> bool:
    """Whether one of a grid's values or dimensions is a key of `architecture`."""
    return name not in PARAMETERS and name not in ("workload", DEPLOYMENT)


def read_one(name: str, given: object, definitions: Definitions) -> Any:
    """One value of a parameter, with a name in its proper spelling."""
    with place(name):
        value = read_value(PARAMETERS[name], given)
        return definitions.name(name, value) if PARAMETERS[name].kind == "name" else value


def checked_grid(
    source: Any, overrides: Mapping[str, Any], stored_grid: Callable[[Any], Grid]
) -> Grid:
    """A grid from a file or a dict, or through `stored_grid` from a result, under `overrides`."""
    grid, name = merged_grid(source, overrides, stored_grid)
    with place(name):
        grid.variables  # noqa: B018 - completes the columns, and so checks them
    return grid


def merged_grid(
    source: Any,
    overrides: Mapping[str, Any],
    stored_grid: Callable[[Any], Grid],
    required: Iterable[str] = REQUIRED,
) -> tuple[Grid, str]:
    """The same before its values are checked against each other, and the name of its file."""
    grid, name = Grid(), ""
    table: Mapping[str, Any] = {}
    if isinstance(source, Grid):
        grid = source
    elif hasattr(source, "data_vars"):
        grid = stored_grid(source)
    elif isinstance(source, Mapping):
        table = source
    elif source is not None:
        with place("grid"):
            path = as_path(source)
        name = str(path)
        if is_netcdf(path):
            grid = stored_grid(path)
        else:
            grid, table = Grid(Definitions(path.parent)), read_toml(path)
    grid, faults = grid.variant({}), Faults()
    # Definitions come first, so that the file can name a GPU or model that a keyword defines.
    with place(name):
        table = grid.define(table)
    overrides = grid.define(overrides)
    for where, settings in ((name, table), ("", overrides)):
        with faults.noting(where):
            grid.update(settings)
    named = {*grid.values, *grid.listed, *table, *overrides}
    if "trace" in named:
        named |= set(LENGTHS)
    if not named & {"workloads", "workload"}:
        with faults.noting(name):
            refuse_missing(key for key in required if key not in named)
    faults.raise_any()
    if grid.architecture and {"architecture", "model"} & {*table, *overrides}:
        with place("" if "architecture" in overrides else name):
            check_shapes(grid.variant({}).shapes, grid.definitions)
    return grid, name


def _stored(values: np.ndarray) -> Any:
    """JSON has no NaN or infinity: they are stored as null and "inf"."""
    if values.dtype == object:
        return values.tolist()
    stored = values.astype(object)
    stored[np.isnan(values)], stored[np.isinf(values)] = None, "inf"
    return stored.tolist()


def restored(name: str, values: np.ndarray) -> np.ndarray:
    """A column from the values of a record or a coordinate. Where a plan simulated a trace's own
    times, the formulas take random arrivals."""
    if is_config_key(name):
        return np.array(values.tolist(), bool if isinstance(values.item(0), bool) else np.int64)
    if name == "arrivals":
        values = np.where(values == "trace", "poisson", values)
    if PARAMETERS[name].is_text or values.dtype.kind in "iufb":
        return as_column(name, values)
    unset = (None, PARAMETERS[name].word)
    return np.array([np.nan if v in unset else float(v) for v in values.flat]).reshape(values.shape)


def _read_option(name: str, given: Any) -> Any:
    if name == "title":
        if not isinstance(given, str):
            raise InputError(f"expected text, not {quote(given)}. Put it in quotes.")
        return given
    if name == "sensitivities" and fold(str(given)) in ("true", "false"):
        return HARDWARE if fold(str(given)) == "true" else ()
    known, noun = (VARIABLES, "variable") if name == "outputs" else (DIFFERENTIABLE, "sensitivity")
    names = np.array([choose(v, known, noun) for v in read_values(PARAMETERS["model"], given).flat])
    check_distinct(names)
    return tuple(names.tolist())


def one_point(grid: Grid, job: str) -> Grid:
    """A grid of one point, without dimensions."""
    if swept := [name for name, size in grid.sizes.items() if size > 1]:
        first = swept[0]
        if first == DEPLOYMENT:
            raise InputError(
                f"{job} takes one point, and this plan has {grid.sizes[first]} deployments. "
                "`sweep open FILE` describes one; in Python, pick it with .isel(deployment=0)."
            )
        flag = (
            f"architecture {first}="
            if first in grid.architecture
            else f"{first} ".replace("_", "-")
        )
        raise InputError(
            f"{listing(swept)}: {job} takes one point. Give each one value, as in --{flag}VALUE."
        )
    axes = {name: values for name, values in (grid.values | grid.listed).items() if values.ndim}
    return grid.variant({name: values.reshape(()) for name, values in axes.items()})
