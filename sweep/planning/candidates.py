"""The deployments worth trying: layouts that fit real hosts and racks, and their switches."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

import pandas as pd

from sweep.engines.registry import REAL_ENGINES
from sweep.grids.grid import Grid
from sweep.inputs.gpus import GpuSpec

LAYOUT = ("tp", "pp", "expert_parallel", "attention_dp")
SWITCHES = ("context_parallel", "expert_balancing", "batch_overlap")
PREFILL = tuple(f"prefill_{name}" for name in (*LAYOUT, "max_batched_tokens"))
WORKERS = ("prefill_workers", "decode_workers")
SEARCHED = (
    "gpu",
    "engine",
    "serving",
    *LAYOUT,
    *SWITCHES,
    "max_batched_tokens",
    "draft_tokens",
    *PREFILL,
    *WORKERS,
)

HOST = 8
WIDE = (16, 24, 32, 48, 64, 72, 96, 144)
"""Widths beyond a host, for experts alone: whole hosts, or whole trays of a rack."""
BUDGETS = {
    "continuous": (512, 1024, 2048, 4096, 8192, 16384),
    "prefill": (2048, 8192, 16384),
    "decode": (4096,),
}
"""Tokens per step and rank."""
DRAFTS = (0, 1, 2, 3)


class Options:
    """What the user fixed or listed, and for every other choice what is worth trying."""

    def __init__(self, grid: Grid) -> None:
        self.definitions = grid.definitions
        self.given = {n: grid.values[n].ravel().tolist() for n in SEARCHED if n in grid.values}

    def of(self, name: str, default: Iterable[Any]) -> list[Any]:
        """The user's values, or else the default ones."""
        return self.given.get(name) or list(default)

    def machines(self, price_lists: set[str], priced: bool) -> list[tuple[str, str]]:
        """GPUs and engines. Those not named must be priced and calibrated."""
        defined, pairs = self.definitions, []
        engines = [defined.name("engine", name) for name in self.of("engine", REAL_ENGINES)]
        for name, engine in product(self.of("gpu", defined.gpus), engines):
            gpu, profile = defined.gpus[name], defined.engines[engine]
            known = profile.is_calibrated(gpu) or not profile.generations
            known &= priced or any(gpu.price_on(prices) >= 0 for prices in price_lists)
            if known or "gpu" in self.given:
                pairs.append((name, engine))
        return pairs

    def layouts(self, gpu: GpuSpec, prefix: str = "") -> list[tuple[Any, ...]]:
        """Values of LAYOUT. Those that the user did not ask for keep to what people deploy."""
        domain = gpu.scale_up_domain
        widest = HOST if gpu.topology == "pcie" else domain if domain > HOST else WIDE[-1]
        defaults = ([1, 2, 4, HOST, *(n for n in WIDE if n <= widest)], (1, 2, 4), (0, 1), (0, 1))
        names = [prefix + name for name in LAYOUT]
        own_tp, own_pp, own_experts, own_ranks = (name in self.given for name in names)
        return [
            (tp, pp, experts, ranks)
            for tp, pp, experts, ranks in product(*map(self.of, names, defaults))
            if (own_tp or tp <= 2 * HOST or (experts and ranks))
            and (own_pp or pp == 1 or (tp <= HOST and not ranks))
            and (tp > 1 or ((own_experts or not experts) and (own_ranks or not ranks)))
        ]

    def pools(self, machines: Sequence[tuple[str, str]], prefix: str = "") -> pd.DataFrame:
        """Every layout on every machine."""
        rows = [
            (gpu, engine, *layout)
            for gpu, engine in machines
            for layout in self.layouts(self.definitions.gpus[gpu], prefix)
        ]
        return pd.DataFrame(rows, columns=["gpu", "engine", *LAYOUT])

    def with_budgets(self, rows: pd.DataFrame, role: str) -> pd.DataFrame:
        """Each row with each token budget."""
        name = "prefill_max_batched_tokens" if role == "prefill" else "max_batched_tokens"
        rows = crossed(rows, "max_batched_tokens", self.of(name, BUDGETS[role]))
        if name not in self.given:
            shares = {
                n: profile.limits[-1].shares_budget
                for n, profile in self.definitions.engines.items()
            }
            shared = (rows["engine"].map(shares) > 0) & (rows["attention_dp"] > 0)
            rows["max_batched_tokens"] *= rows["tp"].where(shared, 1)
        return rows

    def with_switches(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Each row with the switches and drafts that can help it. Rows say what their model has."""
        engine = rows["engine"].map({n: p.engine for n, p in self.definitions.engines.items()})
        rows = rows.assign(switchable=engine != "trtllm")
        useful = {
            "context_parallel": "switchable and attention_dp == 0 and tp > kv_heads",
            "expert_balancing": f"expert_parallel > 0 and attention_dp > 0 and tp >= {HOST}",
            "batch_overlap": f"switchable and expert_parallel * attention_dp > 0 and tp >= {HOST}",
            "draft_tokens": "draft_head",
        }
        for name, condition in useful.items():
            rows = crossed(rows, name, self.of(name, DRAFTS if name == "draft_tokens" else (0, 1)))
            if name not in self.given:
                rows = rows.query(f"{name} == 0 or ({condition})")
        return rows


def crossed(rows: pd.DataFrame, name: str, values: Sequence[Any]) -> pd.DataFrame:
    """Each row with each value."""
    return rows.drop(columns=name, errors="ignore").merge(pd.DataFrame({name: values}), how="cross")
