"""One run of a benchmark tool."""

from typing import Any, NamedTuple


class Run(NamedTuple):
    """What the tools report, of the whole fleet. Times are in seconds; None is not measured."""

    settings: dict[str, Any]
    completed: float
    failed: float
    input_tokens: float
    output_tokens: float
    users: float | None
    offered_rate: float | None
    achieved_rate: float | None
    mean_ttft: float | None
    median_ttft: float | None
    tpot: float | None
    latency: float | None
    throughput: float | None
    median_tpot: float | None = None
    pattern: str = "poisson"  # of the arrivals, at a finite rate
    doubts: tuple[str, ...] = ()
