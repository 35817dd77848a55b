"""The record that each engine's module fills in."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from sweep.engines.process import Flag, Process
from sweep.engines.reader import Reader
from sweep.engines.routers import Router
from sweep.engines.rules import Condition, Rule
from sweep.engines.server import Server
from sweep.inputs.gpus import GpuSpec


@dataclass(frozen=True)
class EngineSpec:
    """All that is known of an engine, but for what is fitted: that is its profile."""

    name: str  # ours, and that of its file in `profiles`
    title: str  # its maker's, which users may give too
    marker: str  # what its name in a benchmark file contains
    version: str  # that its rules and flags were read from

    flags: tuple[Flag, ...]
    process: Callable[[Server], Process]
    router: Callable[[Server], Router]  # for the server that prefills
    image: Callable[[GpuSpec], str]  # its maker's, or "" if there is none for this GPU
    checked: str  # what the commands were checked against
    reader: Reader

    rules: tuple[Rule, ...] = ()
    is_real: bool = True
    only_vendor: str = ""
    splits_dense: bool = True  # attention_dp divides a dense model, and does not just copy it
    quantizes_on_load: bool = True
    offloads_copies: bool = True  # its host cache holds what the GPU does too
    dispatch_tokens: dict[str, int] = field(default_factory=dict)
    """By vendor, the most that a rank may send to the experts in a decode step."""
    keeps_fixed_share: Condition = lambda setup: np.zeros((), bool)
    fixed_share: float = 1.0
    """Its default `memory_utilization` where it `keeps_fixed_share`; elsewhere, the profile's."""
    highest_share: float | None = None
    """The `memory_utilization` that `tune` may advise. Without one, it advises the default."""

    def runs_on(self, vendor: str) -> bool:
        """A GPU of no known vendor is given the benefit of the doubt."""
        return not (self.only_vendor and vendor) or vendor == self.only_vendor
