"""The changes that a server's own GPUs allow, and the load that each would carry."""

from collections import ChainMap
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from sweep.deploy.capacity import SAFE_SHARE
from sweep.deploy.servers import sizes_of
from sweep.evidence.coverage import never_measured
from sweep.execution.lists import predicted
from sweep.formulas.codes import Status
from sweep.formulas.server_sizes import ServerSizes
from sweep.grids.columns import Columns
from sweep.grids.support import as_started
from sweep.planning.candidates import DRAFT_TOKENS, MAX_BATCHED_TOKENS, can_help, max_offload
from sweep.planning.changes import Change, smaller_cache, smaller_weights
from sweep.planning.searched import SWITCHES
from sweep.planning.tuning.situation import Situation

BATCH_SIZES = (32, 64, 128, 256, 512, 1024, 2048)
"""For each attention rank."""
WORTHWHILE = 1.03
"""What each change must multiply the load by."""
FURTHER = 1.003
"""And each further step away from the present value."""
SHIFTS_OF_WORKERS = 4
NOTICEABLE = 2**26
"""Bytes of memory. Less than this may be rounding."""


class Choice(NamedTuple):
    """Values in place of the server's own."""

    values: Change
    capacity: float  # requests per second within the SLOs
    changes: int
    changes_precision: bool = False


def choices(situation: Situation) -> list[Choice]:
    """The server as it is; the best combination and the best of each kind of change, best first;
    and then the changes of precision."""
    point, knobs = situation.point, _knobs(situation)
    settings = np.array(list(product(*(range(len(knob) + 1) for knob in knobs))), int)
    rows = _rows(point, knobs, settings)
    is_sensible = _is_sensible(point, rows)
    settings, rows = settings[is_sensible], rows[is_sensible]
    capacity, counts = _capacities(point, rows), (settings > 0).sum(axis=1)
    # Each change must earn its keep, and so must each further step away from the present value.
    merit = capacity / WORTHWHILE**counts / FURTHER ** (settings.sum(axis=1) - counts)

    singles = ((counts == 1) & (settings[:, number] > 0) for number in range(len(knobs)))
    best = {int(np.argmax(merit * among)) for among in (*singles, counts >= 0)}
    found = [Choice({}, capacity[0], 0)]
    for row in sorted((row for row in best if merit[row] > merit[0]), key=lambda r: -capacity[r]):
        picked = [knobs[knob][option - 1] for knob, option in enumerate(settings[row]) if option]
        values = dict(ChainMap(*picked))
        found.append(Choice(values, capacity[row], counts[row]))
    return found + _of_precision(situation, capacity[0])


def applied(point: Columns, changes: list[Change]) -> Columns:
    """A point for each change."""
    names, own = {name for change in changes for name in change}, point.row()
    values = {name: [change.get(name, own[name]) for change in changes] for name in names}
    return point.repeated(len(changes)).replace(**values)


def _knobs(situation: Situation) -> list[list[Change]]:
    """For each kind of change, its options, the nearest first."""
    point, row = situation.point, situation.point.row()
    defined, sizes = point.definitions, sizes_of(point)
    shape, engine = defined.models[row["model"]].architecture, defined.engines[row["engine"]]
    ranks, is_disaggregated = (
        row["tp"] if row["attention_dp"] else 1,
        row["serving"] == "disaggregated",
    )
    sharing = ranks if engine.general_limits.shares_budget else 1

    def others(name: str, values: list[float], now: float) -> list[Change]:
        nearest = sorted(set(values) - {now}, key=lambda v: abs(np.log1p(v) - np.log1p(now)))
        return [{name: value} for value in nearest]

    tokens = [
        n * sharing for n in MAX_BATCHED_TOKENS["prefill" if is_disaggregated else "aggregated"]
    ]
    if engine.general_limits.shares_budget and shape.experts:  # It may get attention ranks.
        tokens += [2 * max(tokens), 4 * max(tokens)]
    cap, now = "max_batched_tokens", float(sizes.max_batched_tokens[0]) * sharing
    if is_disaggregated:
        cap, now = (
            "prefill_max_batched_tokens",
            np.nan_to_num(row["prefill_max_batched_tokens"], nan=now),
        )
    speculates = shape.draft_layers or row["draft_tokens"]
    switches = ("expert_parallel", "attention_dp", *SWITCHES) if shape.experts else SWITCHES[:1]
    knobs = [
        others("max_batch_size", [n * ranks for n in BATCH_SIZES], float(sizes.batch_cap[0])),
        others(cap, list(tokens), now),
        others("draft_tokens", list(DRAFT_TOKENS), row["draft_tokens"]) if speculates else [],
        _memory_shares(point),
        _workers(point) if is_disaggregated else _layouts(point),
        *([{name: 1 - row[name]}] for name in switches),
        [] if is_disaggregated else _offload(point),
    ]
    if situation.possible_hit_rate is not None:
        knobs.append([{"prefix_hit_rate": situation.possible_hit_rate}])
    fixed = situation.deployment.fixed
    return list(filter(None, ([c for c in knob if not fixed & c.keys()] for knob in knobs)))


def _memory_shares(point: Columns) -> list[Change]:
    """A default may differ between an engine's releases, so a figure is safer advice."""
    share = point["memory_utilization"].item()
    if highest := point.definitions.engines[point.row()["engine"]].spec.highest_share:
        return [] if share >= highest else [{"memory_utilization": highest}]
    return [{"memory_utilization": np.nan}] if share > 0 else []


def _layouts(point: Columns) -> list[Change]:
    """Replicas of other sizes, each within a host."""
    row = point.row()
    gpus = row["tp"] * row["pp"] * row["replicas"]
    host = point.definitions.gpus[row["gpu"]].per_host
    widths = [tp for tp in (1, 2, 4, 8) if tp <= host and gpus % tp == 0]
    widths = [tp for tp in widths if (tp, 1) != (row["tp"], row["pp"])]
    widths.sort(key=lambda tp: abs(np.log(tp / row["tp"])))
    return [{"tp": tp, "pp": 1, "replicas": gpus / tp} for tp in widths]


def _workers(point: Columns) -> list[Change]:
    """Other splits of the GPUs between the pools."""
    row = point.row()
    decode, prefill = row["tp"] * row["pp"], row["prefill_tp"] * row["prefill_pp"]
    gpus = row["decode_workers"] * decode + row["prefill_workers"] * prefill
    if row["prefill_gpu"] not in ("", row["gpu"]):
        return []
    counts = [n for n in range(1, int(gpus // prefill) + 1) if n != row["prefill_workers"]]
    counts = [n for n in counts if n * prefill < gpus and (gpus - n * prefill) % decode == 0]
    counts.sort(key=lambda n: abs(n - row["prefill_workers"]))
    return [
        {"prefill_workers": n, "decode_workers": (gpus - n * prefill) / decode}
        for n in counts[:SHIFTS_OF_WORKERS]
    ]


def _offload(point: Columns) -> list[Change]:
    row = point.row()
    most = max_offload(point.definitions.gpus[row["gpu"]])
    can_gain = point.models_cache.any() and most > np.nan_to_num(row["host_cache"])
    return [{"host_cache": most}] if can_gain else []


def _rows(point: Columns, knobs: list[list[Change]], settings: np.ndarray) -> pd.DataFrame:
    """The parameters of each combination of options. Option 0 changes nothing."""
    own = point.row()
    rows = {name: own[name] for name in ("tp", "expert_parallel", "attention_dp", *SWITCHES)}
    for knob, options in zip(knobs, settings.T, strict=True):
        rows |= {n: np.array([own[n], *(change[n] for change in knob)])[options] for n in knob[0]}
    return pd.DataFrame(rows, index=range(len(settings)))


def _is_sensible(point: Columns, rows: pd.DataFrame) -> np.ndarray:
    """Only the switches that a plan would try are turned on."""
    own = point.row()
    kv_heads = point.definitions.models[own["model"]].architecture.kv_heads
    helps = can_help(rows.assign(kv_heads=kv_heads, draft_head=True))
    is_sensible = (rows["attention_dp"] <= rows["expert_parallel"]) | (
        own["attention_dp"] > own["expert_parallel"]
    )
    for name in SWITCHES:
        is_sensible &= (rows[name] <= own[name]) | helps[name]
    return is_sensible.to_numpy()


def _capacities(point: Columns, rows: pd.DataFrame) -> np.ndarray:
    """Each row's requests per second within the SLOs; 0 if it is not safe to advise."""
    columns = point.repeated(len(rows)).replace(**dict(rows.items()))
    found = predicted(columns.replace(request_rate=np.nan, users=np.nan))
    works = (found["status"] == Status.OK) & _is_safe(point, columns)
    return np.where(works, found["fleet_request_throughput"], 0).astype(float)


def _is_safe(point: Columns, columns: Columns) -> np.ndarray:
    """Whether a change breaks no rule, has nothing that was never measured, and leaves room for the
    longest request, as far as the server itself does."""

    def objections(points: Columns) -> dict[str, np.ndarray]:
        refusals = as_started(replace(points, measured=False)).refusals
        return {finding.rule.reason: finding.where for finding in refusals} | never_measured(points)

    now, sizes = sizes_of(point), sizes_of(columns)
    needed = min(point["max_context"].item() / SAFE_SHARE, now.cache_tokens[0])
    is_safe, known = sizes.cache_tokens >= needed * (1 - 1e-6), objections(point)
    for objection, where in objections(columns).items():
        is_safe = is_safe & ~(where & (objection not in known))
    limits = point.definitions.engines[point.row()["engine"]].general_limits
    if limits.token_margin and point.uses("memory_utilization"):
        allowed = max(_bytes_over_default(point, now)[0], 0)
        is_safe = is_safe & (_bytes_over_default(columns, sizes) <= allowed)
    return np.asarray(is_safe)


def _bytes_over_default(columns: Columns, sizes: ServerSizes) -> np.ndarray:
    """An engine that does not measure its activations holds back more for larger steps. With the
    user's `memory_utilization` it cannot, and so a change must not eat further into that room."""
    by_default = sizes_of(columns.replace(memory_utilization=np.nan)).cache_bytes
    return np.floor(np.asarray(sizes.cache_bytes - by_default) / NOTICEABLE) * NOTICEABLE


def _of_precision(situation: Situation, now: float) -> list[Choice]:
    point, fixed = situation.point, situation.deployment.fixed
    changes = [c for c in smaller_weights(point) + smaller_cache(point) if not fixed & c.keys()]
    if not changes:
        return []
    own = {name: point.row()[name] for name in ("weight_dtype", "kv_dtype")}
    capacities = _capacities(point, pd.DataFrame([own | change for change in changes]))
    found = [Choice(c, rate, 1, True) for c, rate in zip(changes, capacities, strict=True)]
    return sorted((c for c in found if c.capacity > WORTHWHILE * now), key=lambda c: -c.capacity)
