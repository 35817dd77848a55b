"""Turn columns of names and settings into the numeric record that the formulas take."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pandas as pd

from sweep.execution.models import Numbers, alike, model_record
from sweep.formulas.arithmetic import UNSET
from sweep.formulas.records import (
    CACHE_AWARE,
    ROUND_ROBIN,
    Drafter,
    Engine,
    Features,
    Gpu,
    Machine,
    Point,
    Reuse,
    Settings,
    TraceShape,
)
from sweep.formulas.step.pool import prefill_values
from sweep.grids.columns import Columns, compact, or_else
from sweep.grids.support import as_started, by_name, distinct
from sweep.inputs.models.spec import ModelSpec
from sweep.inputs.parameters import IF_UNSET, PARAMETERS
from sweep.inputs.traffic.reuse import assumed_reuse
from sweep.inputs.traffic.traces import NO_SHAPE


def features(columns: Columns, sensitivities: tuple[str, ...] = (), few: bool = False) -> Features:
    """What the traced function must contain for these points; for `few`, also what is cheap."""

    def codes(name: str) -> tuple[int, ...]:
        return tuple(sorted(map(PARAMETERS[name].options.index, columns.names(name))))

    traits = columns.traits
    return Features(
        servings=codes("serving"),
        arrivals=codes("arrivals"),
        search="search" in traits,
        tails=columns.uses("percentile"),
        fleet=few or "fleet" in traits,
        overlap=few or bool(columns["batch_overlap"].any()),
        varying=_needs_bins(columns),
        loaded=bool(columns.at_given_load.any()),
        thinking=bool((columns["think_time"] > 0).any()),
        sensitivities=sensitivities,
    )


def _needs_bins(columns: Columns) -> bool:
    """Hits and misses make prefills differ, on which the queues of Poisson arrivals depend."""
    random = "poisson" in columns.names("arrivals")
    return columns.varying or (random and bool(columns.models_cache.any()))


def point(columns: Columns, few: bool = False) -> Point:
    """A record whose leaves are float32 arrays that broadcast to the columns' shape.

    With `few` points, tracing takes longer than running, so all have a drafter, if of no tokens.
    """
    started = as_started(columns)
    columns, defined = started.columns, columns.definitions
    precision = (columns["model"], columns["weight_dtype"])
    facts = by_name(lambda name, dtype: _of_model(defined.models[name], dtype), *precision)

    def gpu(name: str, price_list: str, compute: str) -> Numbers:
        spec = defined.gpus[name]
        derived: dict[str, Any] = {
            "half_flops": spec.rate("bf16"),
            "eight_bit_speedup": spec.rate("fp8") / spec.rate("bf16"),
            "weight_flops": spec.rate(compute),
            "mesh": spec.topology == "mesh",
            "pcie": spec.topology == "pcie",
            "price": spec.price_on(price_list),
            "host_power": 0 if math.isnan(spec.host_power) else spec.host_power,
        }
        return Gpu(*(derived[n] if n in derived else getattr(spec, n) for n in Gpu._fields))

    def engine(name: str, gpu: str, model: str, caches_prefixes: bool) -> Numbers:
        constants: dict[str, Any] = defined.engines[name].on(defined.setup(gpu, model))
        if not caches_prefixes:
            constants["state_slots"] = 1
        constants["padded_weights"] = columns.measured  # If it ran, it must have been.
        return Engine(**constants)

    def machine(gpus: np.ndarray) -> Machine:
        amended: Any = np.float32(gpus == columns["gpu"]) if columns.uses("prefill_gpu") else 1
        if np.all(amended):
            amended = np.ones((1,) * gpus.ndim, np.float32)
        figures = look_up(gpu, gpus, columns["price_list"], facts["compute"])
        # A service keeps its prefix cache on. A benchmark without hits is taken to have had it off.
        caching = compact(columns.reuses_prefixes | (not columns.measured))
        engines = look_up(engine, columns["engine"], gpus, columns.setup_models, caching)
        return Machine(figures, engines, amended)

    def record(name: str, *dtypes: str) -> Numbers:
        return model_record(defined.models[name], *dtypes)

    def head(name: str) -> Numbers:
        architecture = defined.models[name].architecture
        return [architecture.draft_layers, architecture.drafts_at_once]

    model = look_up(record, *precision, columns["kv_dtype"])
    if facts["impossible"].any():  # Its memory figures must not be those of the model it amends.
        blank = np.where(facts["impossible"], np.nan, 0).astype(np.float32)
        model = jax.tree.map(lambda leaf: leaf + blank, model)
    if few or columns["draft_tokens"].any():
        drafter = Drafter(_setting("draft_tokens", columns), *look_up(head, columns["model"]))
        model = model._replace(drafter=drafter)
    supported: Any = started.supported.astype(np.float32)
    return Point(
        model=model,
        settings=Settings(*(_setting(name, columns) for name in Settings._fields)),
        decode=machine(columns["gpu"]),
        prefill=machine(prefill_gpus(columns)) if "disaggregated" in columns.traits else None,
        trace=_trace(columns),
        reuse=_reuse(columns) if columns.models_cache.any() else None,
        supported=supported,
        labels=None,
    )


def _of_model(model: ModelSpec, weight_dtype: str) -> dict[str, Any]:
    return {"compute": model.precision(weight_dtype).main.compute, "impossible": bool(model.flaw)}


def _trace(columns: Columns) -> TraceShape | None:
    def shape(name: str) -> Numbers:
        fields: dict[str, Any] = dict(columns.definitions.traces[name].shape if name else NO_SHAPE)
        return TraceShape(**fields)

    return look_up(shape, columns["trace"]) if columns.uses("trace") and columns.varying else None


def _reuse(columns: Columns) -> Reuse:
    defined = columns.definitions

    def record(name: str, has_users: bool, engine: str) -> Numbers:
        own = defined.traces[name].reuse(has_users) if name else None
        fields: dict[str, Any] = (own or assumed_reuse()).model_dump(exclude={"prefix_reuse"})
        fields["in_order"] = bool(own) and not defined.traces[name].by_sessions(has_users)
        fields["keeps_copies"] = defined.engines[engine].spec.offloads_copies
        return Reuse(**fields)

    return look_up(record, columns["trace"], compact(columns["users"] > 0), columns["engine"])


def halvings(point: Point, features: Features) -> np.ndarray:
    """The bisection steps that "max" needs in a closed loop."""
    settings = point.settings
    limited = np.isfinite(settings.ttft_limit).any() or np.isfinite(settings.tpot_limit).any()
    if not (features.search and (limited or point.prefill or point.reuse)):
        return np.array(0, np.int32)
    caps = np.asarray(settings.max_batch_size)
    ranks = np.max(settings.tp) if np.any(settings.attention_dp) else 1
    most = max(caps.max(), np.max(point.decode.engine.max_batch_size) * ranks * (caps < 0).any())
    return np.array(int(most - 1).bit_length(), np.int32)


def prefill_gpus(columns: Columns) -> np.ndarray:
    """The prefill pool's GPU."""
    gpus = {name: columns[name] for name in ("gpu", "prefill_gpu")}
    return prefill_values(gpus, or_else)["gpu"]


def listed_prices(columns: Columns, gpus: np.ndarray) -> np.ndarray:
    """Those of some GPUs on each point's `price_list`."""
    specs = columns.definitions.gpus
    return look_up(
        lambda gpu, prices: specs[gpu].price_on(prices), gpus, columns["price_list"], dtype=float
    )


def with_prefill_defaults(rows: pd.DataFrame) -> pd.DataFrame:
    """A table of points, with the blanks in its `prefill_tp` and so on filled in."""
    parameters = {name: rows[name].to_numpy() for name in PARAMETERS if name in rows}
    filled = prefill_values(parameters, or_else)
    return rows.assign(**{f"prefill_{name}": values for name, values in filled.items()})


def look_up(read: Callable[..., Any], *names: np.ndarray, dtype: type = np.float32) -> Any:
    """Apply `read` once to each combination of names, and lay its fields out like the names."""
    combinations, index = distinct(*names)
    records = [read(*each) for each in combinations]
    if len(set(map(jax.tree.structure, records))) > 1:
        records = alike(records)
    table: np.ndarray = np.array(jax.tree.leaves(records), dtype).reshape(len(records), -1)
    leaves = table.T[:, index]
    structure = jax.tree.structure(records[0])
    return jax.tree.unflatten(structure, [leaves[i, ...] for i in range(len(leaves))])


def _setting(name: str, columns: Columns) -> Any:
    column = columns[name]
    if name == "routing":
        return np.where(columns.follows_cache, CACHE_AWARE, ROUND_ROBIN).astype(np.float32)
    if name in PARAMETERS and PARAMETERS[name].kind == "option":
        return look_up(PARAMETERS[name].options.index, column)
    return np.where(np.isnan(column), IF_UNSET.get(name, UNSET), column).astype(np.float32)
