"""The record that each engine's module fills in."""

from collections.abc import Callable
from dataclasses import dataclass

from sweep.engines.commands import RUN_ON_EACH_HOST, Flag
from sweep.engines.server import Server


@dataclass(frozen=True)
class EngineSpec:
    """All that is known of an engine, but for what is fitted: that is its profile."""

    name: str  # ours, and that of its file in `profiles`
    title: str  # its maker's, which users may give too
    marker: str  # what its name in a benchmark file contains
    version: str  # that its rules and flags were read from

    flags: tuple[Flag, ...]
    server_command: Callable[[Server], str]
    router_command: Callable[[bool], str]  # by whether the serving is disaggregated
    checked: str  # what the commands were checked against
    multi_host_note: str = RUN_ON_EACH_HOST

    is_real: bool = True
    only_vendor: str = ""
    lacks: tuple[str, ...] = ()  # our switches that it has no flag for
    splits_dense: bool = True  # attention_dp divides a dense model, and does not just copy it
    quantizes_on_load: bool = True

    def runs_on(self, vendor: str) -> bool:
        """A GPU of no known vendor is given the benefit of the doubt."""
        return not (self.only_vendor and vendor) or vendor == self.only_vendor
