"""Every parameter at every point, as arrays that broadcast against each other.

A grid and a table both become columns, so they share the defaults and the checks. What is not set
is NaN, or "" for text.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sweep.engines.profile import Profile
from sweep.grids.definitions import NAMED, Definitions
from sweep.inputs.errors import Faults, InputError, listing, place, warn
from sweep.inputs.parameters import (
    DISAGGREGATED_ONLY,
    FLEET,
    LENGTHS,
    OFFLOADS,
    PARAMETERS,
    REQUIRED,
)
from sweep.inputs.traffic.slos import SLO_KEYS
from sweep.inputs.traffic.traces import Trace
from sweep.inputs.units import show


def blank(name: str) -> Any:
    """What stands for a parameter that is not set."""
    return "" if PARAMETERS[name].is_text else np.nan


def is_set(column: np.ndarray) -> np.ndarray:
    """Where a column has a value."""
    return np.asarray(column != "") if column.dtype == object else ~np.isnan(column)


def or_else(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    """`own` where it is set."""
    return np.where(is_set(own), own, other)


def as_column(name: str, values: object) -> np.ndarray:
    """Values as an array of the parameter's type."""
    is_text = name in PARAMETERS and PARAMETERS[name].is_text
    return np.asarray(values, dtype=object if is_text else float)


def coordinate(name: str, values: np.ndarray) -> np.ndarray:
    """A parameter's values as int64, float64, bool or text."""
    if name not in PARAMETERS:  # a key of `architecture`
        return values
    parameter, present = PARAMETERS[name], is_set(values)
    if parameter.is_text:
        return values.astype(str)
    if parameter.word and not present.any():
        return np.full(values.shape, parameter.word)
    if parameter.kind == "switch" and present.all():
        return values.astype(bool)
    whole = parameter.unit in ("count", "tokens") and bool((values == np.rint(values)).all())
    return values.astype(np.int64) if whole else values


def _filled(column: np.ndarray, fallback: Any) -> np.ndarray:
    present = is_set(column)
    return column if present.all() else np.where(present, column, fallback).astype(column.dtype)


@dataclass(frozen=True)
class Columns:
    """Complete and checked parameters. Each array has one axis for each of `shape`."""

    values: dict[str, np.ndarray]
    shape: tuple[int, ...]
    definitions: Definitions
    measured: bool = False  # These runs took place, whatever an engine's rules say.

    def __getitem__(self, name: str) -> np.ndarray:
        return self.values[name]

    def replace(self, **values: object) -> "Columns":
        """The same points with other values, which are not checked."""
        columns = {
            name: np.array(as_column(name, v), ndmin=len(self.shape)) for name, v in values.items()
        }
        return replace(self, values=self.values | columns)

    def with_engines(self, profiles: dict[str, Profile]) -> "Columns":
        """The same points, with some engines' names standing for other profiles."""
        return replace(self, definitions=self.definitions.with_engines(profiles))

    def repeated(self, count: int = 1) -> "Columns":
        """A list that has the first point so many times."""
        return self.listing(np.zeros(count, int))

    def listing(self, places: np.ndarray) -> "Columns":
        """Some points as a list, by their places in the flattened shape."""
        at = np.unravel_index(places, self.shape or (1,))

        def taken(values: np.ndarray) -> np.ndarray:
            if values.size == 1:
                return values.reshape(1)
            return values[tuple(i if n > 1 else 0 for i, n in zip(at, values.shape, strict=True))]

        values = {name: taken(values) for name, values in self.values.items()}
        return replace(self, values=values, shape=(len(places),))

    def scalar(self) -> "Columns":
        """A list of one point, without its axis."""
        return replace(self, values={k: v.reshape(()) for k, v in self.values.items()}, shape=())

    def row(self, place: int = 0) -> dict[str, Any]:
        """The values of one point of a list."""
        return {name: v.item(place if v.size > 1 else 0) for name, v in self.values.items()}

    def names(self, parameter: str) -> set[str]:
        """The different values of a text parameter."""
        return set(self[parameter].flat) - {""}

    def uses(self, parameter: str) -> bool:
        """Whether any point sets the parameter."""
        return bool(is_set(self[parameter]).any())

    @property
    def setup_models(self) -> np.ndarray:
        """`model`, with one shape for all of a model that a profile treats alike: all but those
        that it was calibrated on."""
        defined, models = self.definitions, self["model"]
        if not defined.shapes:
            return models
        own = {setup.model for profile in defined.engines.values() for setup in profile.setups}
        firsts: dict[str, str] = {}

        def stand_in(name: str) -> str:
            is_alike = name in defined.shapes and not (own and defined.models[name].label in own)
            return firsts.setdefault(defined.shapes[name], name) if is_alike else name

        return compact(np.array(list(map(stand_in, models.flat)), object).reshape(models.shape))

    @property
    def varying(self) -> bool:
        """Whether the lengths vary at any point."""
        return bool(self["input_cv"].any() or self["output_cv"].any())

    @property
    def at_given_load(self) -> np.ndarray:
        """Where the figures are those of the user's load, and not of a replica at full load."""
        rated = compact(is_set(self["request_rate"])) & compact(is_set(self["replicas"]))
        return compact(is_set(self["users"])) | rated

    @property
    def models_cache(self) -> np.ndarray:
        """Where the hits follow from the prefix cache's size, and are not given."""
        return compact(self["prefix_reuse"] > 0) & compact(~is_set(self["prefix_hit_rate"]))

    @property
    def reuses_prefixes(self) -> np.ndarray:
        """Where requests have some of their prompts in common with earlier ones."""
        return compact(self["prefix_hit_rate"] > 0) | self.models_cache

    @property
    def follows_cache(self) -> np.ndarray:
        """Where `routing` is cache-aware, as given or by default."""
        routing = self["routing"]
        return compact(routing == "cache-aware") | (compact(routing == "") & self.reuses_prefixes)

    @property
    def traits(self) -> set[str]:
        """The keys of `variables.NEEDS` that hold."""
        traits = {
            "search": not is_set(self["batch_size"]).all(),
            "fleet": any(map(self.uses, FLEET)),
            "load": self.uses("request_rate") or self.uses("users"),
            "sized": not self.uses("replicas"),
            "disaggregated": "disaggregated" in self.names("serving"),
        }
        return {name for name, holds in traits.items() if holds}

    def record(self) -> dict[str, Any]:
        """The definitions that these points use."""
        return self.definitions.record({name: self.names(name) for name in NAMED})


def complete(
    given: dict[str, np.ndarray], shape: tuple[int, ...], definitions: Definitions
) -> Columns:
    """Apply presets and defaults, and refuse combinations that make no sense."""
    values = _with_blanks(given, len(shape))
    _apply_traces(values, definitions)
    without_reuse = compact(~(values["prefix_reuse"] > 0))
    values["prefix_hit_rate"] = _filled(
        values["prefix_hit_rate"], np.where(without_reuse, 0, np.nan)
    )
    refuse_missing(name for name in REQUIRED if not is_set(values[name]).all())
    _apply_presets(values, definitions)
    definitions.name("engine", str(PARAMETERS["engine"].default))
    values["arrivals"] = arrivals_of(values, len(shape))
    for name, parameter in PARAMETERS.items():
        values[name] = _filled(values[name], parameter.default)

    columns, faults = Columns(values, shape, definitions), Faults()
    for check in (
        *(_check_load, _check_traffic, _check_pools),
        *(_check_precision, _check_power, _check_offload),
    ):
        with faults.noting():
            check(columns)
    faults.raise_any()
    return columns


def refuse_missing(names: Iterable[str]) -> None:
    """Name all the required parameters that are missing."""
    examples = {"model": "llama-3.1-70b", "gpu": "h200-sxm"}
    lines = [
        f"{name} is missing. Give it, as in {PARAMETERS[name].flag} {examples.get(name, 1024)}."
        for name in names
    ]
    if lines:
        raise InputError("\n".join(lines))


def _with_blanks(given: dict[str, np.ndarray], axes: int) -> dict[str, np.ndarray]:
    return {n: given.get(n, as_column(n, blank(n)).reshape((1,) * axes)) for n in PARAMETERS}


def arrivals_of(given: dict[str, np.ndarray], axes: int) -> np.ndarray:
    """Those that are set. Else a preset or a rate means random ones, but for static batches."""
    values = _with_blanks(given, axes)
    rated = compact(is_set(values["request_rate"])) & compact(values["serving"] != "static")
    random = compact(rated | is_set(values["slo"]))
    return _filled(values["arrivals"], np.where(random, "poisson", "closed"))


def _apply_traces(values: dict[str, np.ndarray], definitions: Definitions) -> None:
    traces = values["trace"]
    if not is_set(traces).any():
        return
    for name in LENGTHS:
        if _both(is_set(traces), is_set(values[name])):
            raise InputError(f"{name}: the trace gives the lengths. Leave out one of the two.")
        own = [getattr(definitions.traces[t], name) if t else np.nan for t in traces.flat]
        values[name] = _filled(values[name], np.reshape(own, traces.shape))

    names, has_users = np.broadcast_arrays(traces, compact(is_set(values["users"])))
    pairs = zip(names.flat, has_users.flat, strict=True)
    figures = np.array([_caching_of(definitions.traces.get(name), users) for name, users in pairs])
    counted, reuse, think_time = (compact(own.reshape(names.shape)) for own in figures.T)
    has_rate, has_reuse = (compact(is_set(values[n])) for n in ("prefix_hit_rate", "prefix_reuse"))
    defaults = {
        "prefix_hit_rate": np.where(has_reuse, np.nan, counted),
        "prefix_reuse": np.where(has_rate, np.nan, reuse),
        "think_time": think_time,
    }
    values |= {name: _filled(values[name], v) for name, v in defaults.items() if is_set(v).any()}


def _caching_of(trace: Trace | None, has_users: bool) -> tuple[float, float, float]:
    """Its `prefix_hit_rate`, `prefix_reuse` and `think_time`. Hits that it counted are kept."""
    if trace is None:
        return 0, np.nan, np.nan
    reuse = trace.reuse(has_users)
    think_time = trace.think_time if trace.by_sessions(has_users) else np.nan
    if trace.prefix_hit_rate or not (reuse and reuse.prefix_reuse):
        return trace.prefix_hit_rate, np.nan, think_time
    return np.nan, reuse.prefix_reuse, think_time


def compact(condition: np.ndarray) -> np.ndarray:
    """An array without the axes that it does not depend on, so that masks stay small."""
    condition = np.asarray(condition)
    for axis in range(condition.ndim):
        first = condition.take([0], axis)
        if (condition == first).all():
            condition = first
    return condition


def _both(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether any point meets both conditions."""
    apart = tuple(axis for axis in range(a.ndim) if 1 in (a.shape[axis], b.shape[axis]))
    return bool((a.any(apart, keepdims=True) & b.any(apart, keepdims=True)).any())


def _apply_presets(values: dict[str, np.ndarray], definitions: Definitions) -> None:
    slo = values["slo"]
    if not is_set(slo).any():
        return
    for key in SLO_KEYS:
        preset = [definitions.slos[name][key] if name else blank(key) for name in slo.flat]
        implied, own = as_column(key, preset).reshape(slo.shape), values[key]
        if (is_set(implied) & is_set(own) & (implied != own)).any():
            shown = listing(
                {show(v, PARAMETERS[key].unit) for v in implied[is_set(implied)].tolist()}
            )
            raise InputError(
                f"{key}: the slo preset sets it to {shown}. Leave {key} out, or give the SLOs "
                "without slo."
            )
        values[key] = _filled(implied, own)


def _check_load(columns: Columns) -> None:
    users, rate = is_set(columns["users"]), is_set(columns["request_rate"])
    closed = columns["arrivals"] == "closed"
    if _both(users, rate):
        raise InputError("users and request_rate each give the load. Leave out one of the two.")
    if _both(users, ~closed):
        raise InputError(
            "users: they are a closed loop, which has no Poisson arrivals or slo. Give the SLOs as "
            "ttft_limit and tpot_limit, or the load as request_rate."
        )
    if _both(rate, compact(closed) & compact(is_set(columns["replicas"]))):
        raise InputError(
            "request_rate: on given replicas it needs Poisson arrivals and continuous or "
            "disaggregated serving. For a closed loop, give users."
        )


def _check_power(columns: Columns) -> None:
    """A table's rows may each describe another GPU, so only an axis of its own is suspect."""
    others = [v.shape for n, v in columns.values.items() if n != "power"]
    alone = np.array(columns["power"].shape) > np.max(others, axis=0, initial=1)
    if alone.any():
        warn(
            "power does not throttle a GPU: it changes the energy and not the speed. For a power "
            "cap, lower compute_scale and bandwidth_scale with it."
        )


def _check_offload(columns: Columns) -> None:
    offloads = [name for name in OFFLOADS if (columns[name] > 0).any()]
    if offloads and not columns.models_cache.any():
        warn(
            f"{offloads[0]} changes no prediction here: it needs prefix_reuse, or a trace with "
            "sessions or block ids, and no prefix_hit_rate. A trace that counts its cached tokens "
            "gives that rate, unless you give prefix_reuse."
        )
    gpus = or_else(columns["prefill_gpu"], columns["gpu"])
    for name in sorted(set(gpus.flat)) if "host_cache" in offloads else ():
        most = float(np.nanmax(np.where(gpus == name, columns["host_cache"], 0)))
        if remark := columns.definitions.gpus[name].host_remark(name, most):
            warn(remark)


def _check_traffic(columns: Columns) -> None:
    static, closed = columns["serving"] == "static", columns["arrivals"] == "closed"
    tails, batch = is_set(columns["percentile"]), columns["batch_size"]
    if "trace" in columns.names("arrivals"):
        raise InputError(
            'arrivals: a trace\'s own times are for simulate and plan. A sweep takes "poisson".'
        )
    if _both(static, ~closed) or _both(static, tails):
        raise InputError(
            'serving: a "static" batch starts all at once, so it has no Poisson arrivals, '
            'percentile or slo. Leave those out, or use serving = "continuous".'
        )
    if _both(closed, tails):
        raise InputError(
            'percentile: a closed loop is modelled by its means. Set arrivals = "poisson", or '
            "leave percentile out."
        )
    if _both(closed, fractional := is_set(batch) & (batch != np.rint(batch))):
        raise InputError(
            f"batch_size: {batch[fractional][0]:g} is not a whole number. Round it; only with "
            'arrivals = "poisson" is the batch a mean.'
        )
    if (
        (columns["max_load"] != PARAMETERS["max_load"].default).any()
        and closed.all()
        and not columns.uses("decode_workers")
    ):
        warn('max_load has no effect here: it applies with arrivals = "poisson".')


def _check_pools(columns: Columns) -> None:
    of_pools = [name for name in DISAGGREGATED_ONLY if columns.uses(name)]
    if of_pools and "disaggregated" not in columns.traits:
        raise InputError(
            f'{of_pools[0]}: it applies to serving = "disaggregated" alone. '
            "Set that, or leave it out."
        )
    prefill, decode = is_set(columns["prefill_workers"]), is_set(columns["decode_workers"])
    if _both(prefill, ~decode) or _both(~prefill, decode):
        raise InputError(
            "prefill_workers and decode_workers go together. Give both, or neither to match the "
            "pools' rates."
        )


def _check_precision(columns: Columns) -> None:
    models, dtypes = np.broadcast_arrays(columns["model"], columns["weight_dtype"])
    computed = {}
    for model, dtype in set(zip(models.flat, dtypes.flat, strict=True)):
        with place(f"model: {model}"):
            computed[model, dtype] = columns.definitions.models[model].precision(dtype).main.dtype
    flops = columns["peak_flops"]
    # A figure that varies along with the precision, as in a table's rows, belongs to that one.
    shared = any(size > flops.shape[axis] for axis, size in enumerate(models.shape))
    if shared and columns.uses("peak_flops") and len(set(computed.values())) > 1:
        raise InputError(
            f"peak_flops: it is ambiguous with several weight dtypes "
            f"({listing(sorted(set(computed.values())))}). "
            "Give one weight_dtype, or use compute_scale."
        )
