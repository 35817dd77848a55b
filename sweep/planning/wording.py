"""A plan's deployments in a few words."""

import re
from collections.abc import Iterable

import pandas as pd

from sweep.grids.columns import Columns
from sweep.inputs.parameters import PARAMETERS
from sweep.inputs.units import show_number
from sweep.results.labels import configuration, label
from sweep.results.ranking import GOAL_WORDS

CODES = {
    "expert_parallel": "EP",
    "attention_dp": "DP",
    "context_parallel": "CP",
    "expert_balancing": "EPLB",
    "batch_overlap": "TBO",
}
_ABBREVIATED = CODES | {"draft_tokens": "MTP"}


def _pool(row: pd.Series, prefix: str = "") -> str:
    """Such as `TP8 EP DP MTP2 4k`, whose last word is `max_batched_tokens`."""

    def value(name: str) -> float:
        found = row.get(prefix + name)
        return 0 if pd.isna(found) else float(found)

    tokens = value("max_batched_tokens")
    in_a_step = f"{tokens:.0f}" if tokens % 1024 else f"{tokens / 1024:.0f}k"
    words = [
        f"TP{value('tp'):.0f}",
        *([f"PP{value('pp'):.0f}"] if value("pp") > 1 else []),
        *(code for name, code in CODES.items() if value(name)),
        *([f"MTP{value('draft_tokens'):.0f}"] if value("draft_tokens") else []),
        *([in_a_step] if tokens else []),
    ]
    return " ".join(words)


def layout(row: pd.Series, others: Iterable[str] = ()) -> str:
    """Such as `vllm, TP4 8k` or `vllm, 3P (TP2 16k) + 1D (TP8 EP 4k)`, with any `others`."""
    pools = _pool(row)
    if row["serving"] == "disaggregated":
        prefill = f"{row['prefill_workers']:.0f}P ({_pool(row, 'prefill_')})"
        pools = f"{prefill} + {row['decode_workers']:.0f}D ({pools})"
    if row.get("host_cache", 0) > 0:
        pools += f", offload {label('host_cache', float(row['host_cache']))}"
    usual = {name: PARAMETERS[name].default for name in others if name == "max_load"}
    said = [name for name in others if name in row and str(row[name]) != str(usual.get(name))]
    return ", ".join(filter(None, [row["engine"], pools, configuration(row, said)]))


def legend(rows: pd.DataFrame) -> str:
    """What the layouts of some rows abbreviate."""
    text = " ".join(layout(row) for _, row in rows.iterrows())
    words = set(re.findall("[A-Z]+", text))
    meanings = [f"{code} = {name}" for name, code in _ABBREVIATED.items() if code in words]
    if "P" in words:
        meanings.append("P, D = prefill, decode workers")
    offload = ["offload = host_cache, for each GPU"] if "offload" in text else []
    return f"{'; '.join([*meanings, 'last figure = max_batched_tokens', *offload])}."


def gpus(row: pd.Series) -> float:
    """Those of its fleet, or without one, those of a replica or of both pools."""
    if row.get("fleet_gpus", 0) > 0:
        return row["fleet_gpus"]
    return row["gpu_count"] * (row["decode_workers"] if row["serving"] == "disaggregated" else 1)


def size(row: pd.Series) -> str:
    """Such as `12 h100-sxm`."""
    disaggregated = row["serving"] == "disaggregated"
    if disaggregated and (other := row.get("prefill_gpu") or row["gpu"]) != row["gpu"]:
        decoders = row["replicas"] if row.get("fleet_gpus", 0) > 0 else row["decode_workers"]
        own = decoders * row["tp"] * row["pp"]
        return f"{own:,.0f} {row['gpu']} and {gpus(row) - own:,.0f} {other} for prefill"
    return f"{gpus(row):,.0f} {row['gpu']}"


def amount(row: pd.Series, goal: str) -> str:
    """Such as `28.8 USD per hour`."""
    _, unit = GOAL_WORDS[goal]
    return "an unknown price" if pd.isna(row[goal]) else f"{show_number(row[goal])} {unit}"


def gain(score: float, instead_of: float, goal: str) -> str:
    """Such as `save 20%`."""
    if goal == "fleet_request_throughput":
        return f"carry {instead_of / score - 1:.0%} more"
    return f"save {1 - score / instead_of:.0%}"


def precision(columns: Columns) -> tuple[str, str]:
    """The types of the weights and of the KV cache at a list's first point."""
    point = columns.row()
    stored = columns.definitions.models[point["model"]].precision(point["weight_dtype"])
    return stored.main.dtype, stored.cache_dtype(point["kv_dtype"])
