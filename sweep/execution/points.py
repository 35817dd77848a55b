"""Turn columns of names and settings into the numeric record that the formulas take."""

from collections.abc import Callable
from statistics import NormalDist
from typing import Any, get_type_hints

import jax
import numpy as np

from sweep.formulas.poisson import MEAN
from sweep.formulas.records import Engine, Features, Gpu, Model, Point, Settings
from sweep.inputs.columns import Columns, is_set
from sweep.inputs.parameters import PARAMETERS


def features(columns: Columns, sensitivities: tuple[str, ...] = ()) -> Features:
    """What the compiled function must contain for these points."""

    def codes(name: str) -> tuple[int, ...]:
        return tuple(sorted(map(PARAMETERS[name].options.index, columns.names(name))))

    traits = columns.traits
    return Features(
        servings=codes("serving"),
        arrivals=codes("arrivals"),
        search="search" in traits,
        tails=columns.uses("percentile"),
        fleet="fleet" in traits,
        sensitivities=sensitivities,
    )


def point(columns: Columns) -> Point:
    """A record whose leaves are float32 arrays that broadcast to the columns' shape."""
    defined = columns.definitions
    precision = (columns["model"], columns["weight_dtype"])

    def model(name: str, weight_dtype: str, kv_dtype: str) -> Model:
        weights = defined.models[name].precision(weight_dtype)
        small = (weights.kv_dtype if kv_dtype == "auto" else kv_dtype) == "fp8"
        fields = defined.models[name].shape | weights.weights | {"kv_width": 1 if small else 2}
        return _record(Model, fields)

    def gpu(name: str, model: str, weight_dtype: str) -> Gpu:
        spec, weights = defined.gpus[name], defined.models[model].precision(weight_dtype)
        rates = {"half_flops": spec.rate("bf16"), "weight_flops": spec.rate(weights.main.compute)}
        links = {"mesh": spec.topology == "mesh", "pcie": spec.topology == "pcie"}
        return _record(Gpu, vars(spec) | rates | links)

    def engine(name: str, gpu: str) -> Engine:
        return Engine(**defined.engines[name].on(defined.gpus[gpu]))  # type: ignore[arg-type]

    def side(gpus: np.ndarray) -> tuple[Gpu, Engine]:
        return look_up(gpu, gpus, *precision), look_up(engine, columns["engine"], gpus)

    decode, prefill_gpu = side(columns["gpu"]), prefill_gpus(columns)
    prefill = side(prefill_gpu) if columns.uses("prefill_gpu") else decode
    return Point(
        look_up(model, *precision, columns["kv_dtype"]),
        *decode,
        *prefill,
        same_gpu=(prefill_gpu == columns["gpu"]).astype(np.float32),
        settings=Settings(*(_setting(name, columns[name]) for name in Settings._fields)),
    )


def halvings(point: Point, features: Features) -> int:
    """The bisection steps that "max" needs in a closed loop."""
    settings = point.settings
    limited = np.isfinite(settings.ttft_limit).any() or np.isfinite(settings.tpot_limit).any()
    if not (features.search and limited):
        return 0
    caps = np.asarray(settings.max_batch_size)
    ranks = np.max(settings.tp) if np.any(settings.attention_dp) else 1
    most = max(caps.max(), np.max(point.engine.max_batch_size) * ranks * (caps < 0).any())
    return int(most - 1).bit_length()


def prefill_gpus(columns: Columns) -> np.ndarray:
    """The prefill pool's GPU, which is the decode pool's unless it is set."""
    own = columns["prefill_gpu"]
    return np.where(is_set(own), own, columns["gpu"])


def look_up(read: Callable[..., Any], *names: np.ndarray, dtype: type = np.float32) -> Any:
    """Apply `read` once to each combination of names, and lay its fields out like the names."""
    names = np.broadcast_arrays(*names)
    rows: dict[tuple[str, ...], int] = {}
    index = [rows.setdefault(key, len(rows)) for key in zip(*(n.flat for n in names), strict=True)]
    records = [read(*key) for key in rows]
    table: np.ndarray = np.array([jax.tree.leaves(record) for record in records], dtype=dtype)
    leaves = table.T[:, index].reshape(-1, *names[0].shape)
    structure = jax.tree.structure(records[0])
    return jax.tree.unflatten(structure, [leaves[i, ...] for i in range(len(leaves))])


_FIELD_TYPES = {kind: get_type_hints(kind) for kind in (Model, Gpu)}


def _record(kind: Any, fields: dict[str, Any]) -> Any:
    return kind(
        *(
            inner(**fields[name]) if isinstance(fields[name], dict) else fields[name]
            for name, inner in _FIELD_TYPES[kind].items()
        )
    )


def _setting(name: str, column: np.ndarray) -> Any:
    if PARAMETERS[name].kind == "option":
        return look_up(PARAMETERS[name].options.index, column)
    if name == "percentile":
        deviate = NormalDist().inv_cdf
        deviates = [deviate(p / 100) if p == p else MEAN for p in column.flat]
        return np.array(deviates, np.float32).reshape(column.shape)
    return np.where(np.isnan(column), -1, column).astype(np.float32)
