"""The deployments worth trying: layouts that fit real hosts and racks, and their switches."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from sweep.engines.registry import REAL_ENGINES
from sweep.grids.grid import Grid
from sweep.inputs.errors import warn
from sweep.inputs.gpus import GPUS_IN_A_HOST as HOST
from sweep.inputs.gpus import GpuSpec
from sweep.planning.searched import LAYOUT, SEARCHED, SWITCHES, Layout

WIDE = (16, 24, 32, 48, 64, 72, 96, 144)
"""Widths beyond a host, for experts alone: whole hosts, or whole trays of a rack."""
MAX_BATCHED_TOKENS = {
    "aggregated": (512, 1024, 2048, 4096, 8192, 16384),
    "prefill": (2048, 8192, 16384),
    "decode": (4096,),
}
"""For each attention rank, by the replica's role."""
DRAFT_TOKENS = (0, 1, 2, 3)
HOST_SHARE = 0.8
"""Of a host's memory, what offload may take. The rest is for the system and the engine."""


class Options:
    """What the user fixed or listed, and for every other choice what is worth trying."""

    def __init__(self, grid: Grid, explore: bool) -> None:
        self.definitions, self._explore = grid.definitions, explore
        self.given = {n: grid.values[n].ravel().tolist() for n in SEARCHED if n in grid.values}

    def of(self, name: str, default: Iterable[Any]) -> list[Any]:
        """The user's values, or else the default ones."""
        return self.given.get(name) or list(default)

    def any_given(self, names: Iterable[str]) -> bool:
        """Whether the user set one of these parameters."""
        return any(name in self.given for name in names)

    def machines(self, price_lists: set[str], own_price: bool) -> list[tuple[str, str]]:
        """Pairs of GPU and engine. A GPU that was not named must be priced, and unless the plan
        explores, calibrated."""
        defined, pairs = self.definitions, []
        engines = [defined.name("engine", name) for name in self.of("engine", list(REAL_ENGINES))]
        for name, engine in product(self.of("gpu", defined.gpus), engines):
            gpu, profile = defined.gpus[name], defined.engines[engine]
            calibrated = profile.is_calibrated(gpu) or not profile.generations
            priced = own_price or any(gpu.price_on(prices) >= 0 for prices in price_lists)
            if "gpu" in self.given or (priced and (calibrated or self._explore)):
                pairs.append((name, engine))
        return self._with_room_to_offload(pairs)

    def _with_room_to_offload(self, pairs: list[tuple[str, str]]) -> list[tuple[str, str]]:
        """Those whose hosts hold the user's least `host_cache`, unless the user named them."""
        gpus, sizes = self.definitions.gpus, self.of("host_cache", [0])
        roomy = [pair for pair in pairs if min(sizes) <= gpus[pair[0]].usual_host_memory]
        pairs = roomy if roomy and "gpu" not in self.given else pairs
        for name in sorted({name for name, _ in pairs}):
            if remark := gpus[name].host_remark(name, max(sizes)):
                warn(remark)
        return pairs

    def offload(self, gpu: str) -> float:
        """`max_offload`, by the GPU's name."""
        return max_offload(self.definitions.gpus[gpu])

    def with_offload(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Each row without offload and, if its prefix cache is modelled, with all there can be."""
        if "host_cache" in self.given:
            return crossed(rows, "host_cache", self.given["host_cache"])
        caching = rows["prefill_gpu"].where(rows["prefill_gpu"] != "", rows["gpu"])
        most = caching.map({gpu: self.offload(gpu) for gpu in caching.unique()})
        without = rows.assign(host_cache=np.where(rows["models_cache"], 0.0, np.nan))
        offloading = rows.assign(host_cache=most)[rows["models_cache"] & (most > 0)]
        return pd.concat([without, offloading], ignore_index=True)

    def pools(self, machines: Sequence[tuple[str, str]], prefix: str = "") -> pd.DataFrame:
        """Every layout on every machine. With the prefix `prefill_`, those of a prefill pool."""
        rows = [
            (gpu, engine, *layout)
            for gpu, engine in machines
            for layout in self._layouts(self.definitions.gpus[gpu], prefix)
        ]
        return pd.DataFrame(rows, columns=["gpu", "engine", *LAYOUT])

    def _layouts(self, gpu: GpuSpec, prefix: str) -> list[Layout]:
        widths = [1, 2, 4, HOST, *(tp for tp in WIDE if tp <= _widest(gpu))]
        defaults = {
            "tp": widths,
            "pp": (1, 2, 4),
            "expert_parallel": (0, 1),
            "attention_dp": (0, 1),
        }
        values = [self.of(prefix + name, defaults[name]) for name in LAYOUT]
        given = {name for name in LAYOUT if prefix + name in self.given}
        layouts = list(map(Layout._make, product(*values)))
        if not self._explore and not given & {"attention_dp", "expert_parallel"}:
            # Alone, attention_dp is predicted well above what vendors reach with it.
            layouts = [each for each in layouts if each.expert_parallel or not each.attention_dp]
        return [layout for layout in layouts if _unusual(layout) <= given]

    def with_max_batched_tokens(self, rows: pd.DataFrame, role: str) -> pd.DataFrame:
        """Each row with each `max_batched_tokens` that suits its role."""
        name = "prefill_max_batched_tokens" if role == "prefill" else "max_batched_tokens"
        rows = crossed(rows, "max_batched_tokens", self.of(name, MAX_BATCHED_TOKENS[role]))
        if name not in self.given:
            # Some engines divide the figure among the attention ranks.
            engines = self.definitions.engines
            divides = {
                n: bool(profile.general_limits.shares_budget) for n, profile in engines.items()
            }
            divided = rows["engine"].map(divides).astype(bool) & (rows["attention_dp"] > 0)
            rows["max_batched_tokens"] *= rows["tp"].where(divided, 1)
        return rows

    def with_features(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Each row with and without the switches, the speculation and the offload that can help."""
        for name in (*SWITCHES, "draft_tokens"):
            values = DRAFT_TOKENS if name == "draft_tokens" else (0, 1)
            rows = crossed(rows, name, self.of(name, values))
            if name not in self.given:
                rows = rows[(rows[name] == 0) | can_help(rows)[name]]
        return self.with_offload(rows)


def max_offload(gpu: GpuSpec) -> float:
    """The most `host_cache` to try, in whole gigabytes; NaN if the GPU's host is not known."""
    return float(np.floor(HOST_SHARE * gpu.host_memory / 1e9) * 1e9)


def _widest(gpu: GpuSpec) -> float:
    """The largest tp to try: a host on PCIe, a rack where there is one, else many hosts."""
    if gpu.topology == "pcie":
        return HOST
    return gpu.scale_up_domain if gpu.scale_up_domain > HOST else WIDE[-1]


def _unusual(layout: Layout) -> set[str]:
    """The parameters whose values nobody deploys in this layout, and only a user may ask for."""
    wide_ep = layout.expert_parallel and layout.attention_dp
    is_unusual = {
        "tp": layout.tp > 2 * HOST and not wide_ep,
        "pp": layout.pp > 1 and (layout.tp > HOST or layout.attention_dp),
        "expert_parallel": layout.tp == 1 and layout.expert_parallel,
        "attention_dp": layout.tp == 1 and layout.attention_dp,
    }
    return {name for name in LAYOUT if is_unusual[name]}


def can_help(rows: pd.DataFrame) -> dict[str, pd.Series]:
    """For each feature, the rows that may gain by it. Rows say what their model has."""
    wide_ep = (rows["expert_parallel"] > 0) & (rows["attention_dp"] > 0) & (rows["tp"] >= HOST)
    cache_is_copied = (rows["attention_dp"] == 0) & (rows["tp"] > rows["kv_heads"])
    return {
        "context_parallel": cache_is_copied,
        "expert_balancing": wide_ep,
        "batch_overlap": wide_ep,
        "draft_tokens": rows["draft_head"],
    }


def crossed(rows: pd.DataFrame, name: str, values: Sequence[Any]) -> pd.DataFrame:
    """Each row with each value."""
    return rows.drop(columns=name, errors="ignore").merge(pd.DataFrame({name: values}), how="cross")
