"""The engines' rules, applied to columns of parameters."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sweep.engines.rules import WITHOUT_BF16, Rule, Setup
from sweep.engines.spec import EngineSpec
from sweep.formulas.step.pool import prefill_values
from sweep.grids.columns import Columns, compact, is_set, or_else
from sweep.inputs.models.spec import ModelSpec

SHAPE = "This shape"


class Finding(NamedTuple):
    """A rule, and the points to which it applies."""

    subject: str  # of the rule's reason
    rule: Rule
    where: np.ndarray

    def __str__(self) -> str:
        return f"{self.subject} {self.rule.reason}. {self.rule.cure}"


class Started(NamedTuple):
    """Points as their engines would run them."""

    columns: Columns
    ignored: list[Finding]
    refusals: list[Finding]

    @property
    def supported(self) -> np.ndarray:
        """Where no rule refuses them."""
        nowhere = np.zeros((1,) * len(self.columns.shape), bool)
        return ~reduce(np.logical_or, (finding.where for finding in self.refusals), nowhere)


def reasons(columns: Columns) -> list[str]:
    """In words, what the engines refuse or ignore of these points."""
    started = as_started(columns)
    return list(dict.fromkeys(map(str, started.refusals + started.ignored)))


def as_started(columns: Columns) -> Started:
    """Apply the engines' rules. What an engine ignores can break no other rule."""
    columns = asked = columns.replace(prefill_batch_overlap=columns["batch_overlap"])
    decode, *prefill = _pools(columns)
    ignored = _findings(columns, decode, ignoring=True)
    for _, rule, where in ignored:
        columns = _turned_off(columns, rule.ignored, where)
    for pool in prefill:  # Only these two depend on a pool's own layout.
        for finding in _findings(columns, pool, ignoring=True):
            if finding.rule.ignored == "batch_overlap":
                columns = _turned_off(columns, "prefill_batch_overlap", finding.where)
            elif finding.rule.ignored == "routing":
                columns = _turned_off(columns, "routing", finding.where)
                ignored.append(finding)

    pools = [decode, *prefill] if columns is asked else _pools(columns)
    refusals = [found for pool in pools for found in _findings(columns, pool, ignoring=False)]
    share = columns["memory_utilization"]
    for engine, runs in _engines(columns):
        if (fixed := compact(runs & engine.keeps_fixed_share(pools[0]))).any():
            share = np.where(fixed & ~is_set(share), engine.fixed_share, share)
    columns = columns.replace(memory_utilization=share)
    return Started(columns, ignored, _impossible(columns) + ([] if columns.measured else refusals))


def _impossible(columns: Columns) -> list[Finding]:
    """The shapes that cannot exist, with the flaw of the first."""
    models = columns.definitions.models
    flaws = by_name(lambda name: {"flaw": models[name].flaw}, columns["model"])["flaw"]
    where = flaws != ""
    if not where.any():
        return []
    rule = Rule("cannot exist", str(flaws[where][0]), "its config", lambda _: where)
    return [Finding(SHAPE, rule, where)]


def prefill_columns(columns: Columns) -> dict[str, np.ndarray]:
    """The prefill pool's `gpu`, `tp` and so on."""
    return prefill_values(columns.values, or_else)


def _pools(columns: Columns) -> list[Setup]:
    """The pool that decodes, and the prefill pool if any point has one."""
    disaggregated = compact(columns["serving"] == "disaggregated")
    never = np.zeros((1,) * disaggregated.ndim, bool)
    decode = _setup(columns, exists=~never, prefills=never, decodes=disaggregated)
    if not disaggregated.any():
        return [decode]
    own = columns.replace(**prefill_columns(columns))
    prefill = _setup(own, exists=disaggregated, prefills=disaggregated, decodes=never)
    return [replace(decode, other=prefill), replace(prefill, other=decode)]


def _engines(columns: Columns) -> Iterator[tuple[EngineSpec, np.ndarray]]:
    for name in sorted(columns.names("engine")):
        yield columns.definitions.engines[name].spec, columns["engine"] == name


def _findings(columns: Columns, pool: Setup, ignoring: bool) -> list[Finding]:
    return [
        Finding(f"{engine.title} {engine.version}", rule, compact(where))
        for engine, runs in _engines(columns)
        for rule in engine.rules
        if bool(rule.ignored) == ignoring
        and (applies := rule.applies(pool)).any()
        and (where := applies & runs & pool.exists).any()
    ]


def _turned_off(columns: Columns, switch: str, where: np.ndarray) -> Columns:
    off = "round-robin" if switch == "routing" else 0
    return columns.replace(**{switch: np.where(where, off, columns[switch])})


def _setup(columns: Columns, **role: np.ndarray) -> Setup:
    models, gpus = columns.definitions.models, columns.definitions.gpus
    model = by_name(lambda name: _of_model(models[name]), columns["model"])
    weights = by_name(
        lambda name, dtype, cache: _of_weights(models[name], dtype, cache),
        *(columns[name] for name in ("model", "weight_dtype", "kv_dtype")),
    )
    gpu = by_name(
        lambda name: {
            "vendor": gpus[name].maker,
            "generation": gpus[name].generation,
            "in_rack": gpus[name].is_in_rack,
        },
        columns["gpu"],
    )
    tp = columns["tp"]
    expert_parallel = compact((columns["expert_parallel"] > 0) & (tp > 1))
    return Setup(
        other=None,
        **model,
        **weights,
        **gpu,
        float16=np.isin(gpu["generation"], WITHOUT_BF16) | (columns["weight_dtype"] == "fp16"),
        tp=tp,
        pp=columns["pp"],
        expert_parallel=expert_parallel,
        attention_dp=compact((columns["attention_dp"] > 0) & (tp > 1)),
        context_parallel=columns["context_parallel"] > 0,
        expert_balancing=compact(columns["expert_balancing"] > 0) & expert_parallel,
        batch_overlap=columns["batch_overlap"] > 0,
        drafts=compact(columns["draft_tokens"] > 0),
        reuses_prefixes=columns.reuses_prefixes | compact(columns["shared_prefix_tokens"] > 0),
        routes_by_default=columns.models_cache & compact(columns["routing"] == ""),
        host_cache=compact(columns["host_cache"] > 0),
        disk_cache=compact(columns["disk_cache"] > 0),
        max_batched_tokens=columns["max_batched_tokens"],
        **role,
    )


def _of_model(model: ModelSpec) -> dict[str, Any]:
    shape = model.architecture
    attention = [kind[0] for kind in shape.attention]
    return {
        "family": model.family,
        "experts": shape.experts[0].count if shape.experts else 0,
        "kv_heads": shape.kv_heads,
        "head_size": min((layer.query // layer.heads for layer in attention), default=0),
        "latent": any(layer.latent for layer in attention),
        "windowed": any(layer.is_windowed for layer in attention),
        "hybrid": bool(shape.states),
        "multimodal": shape.vision_weights > 0,
    }


def _of_weights(model: ModelSpec, dtype: str, cache: str) -> dict[str, Any]:
    precision = model.precision(dtype)
    return {
        "dtype": precision.main.dtype,
        "block_fp8": precision.main.block > 0,
        "quantizer": "" if precision.converted else model.quantizer,
        "fp8_cache": precision.cache_dtype(cache) == "fp8",
    }


def by_name(read: Callable[..., dict[str, Any]], *names: np.ndarray) -> dict[str, np.ndarray]:
    """Call `read` once for each combination of names, and lay its values out like the names."""
    combinations, index = distinct(*names)
    records = [read(*each) for each in combinations]
    return {key: compact(np.array([r[key] for r in records])[index]) for key in records[0]}


def worded(words: Callable[..., str], *values: np.ndarray) -> np.ndarray:
    """A text for each point, made once for each combination of values. None may be NaN."""
    combinations, index = distinct(*values)
    return np.array([words(*each) for each in combinations], object)[index, ...]


def distinct(*names: np.ndarray) -> tuple[list[tuple[Any, ...]], np.ndarray]:
    """The combinations of names that occur, and at each place the number of its own."""
    names = np.broadcast_arrays(*names)
    codes = np.zeros(names[0].size, np.int64)
    for column in names:
        own, different = pd.factorize(column.ravel())
        codes = codes * len(different) + own
    _, firsts, index = np.unique(codes, return_index=True, return_inverse=True)
    combinations = list(zip(*(column.flat[firsts] for column in names), strict=True))
    return combinations, index.reshape(names[0].shape)
