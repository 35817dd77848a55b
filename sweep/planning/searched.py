"""The parameters that a plan searches, unless the user gives them."""

from typing import NamedTuple


class Layout(NamedTuple):
    """How a replica is spread over its GPUs."""

    tp: int
    pp: int
    expert_parallel: int
    attention_dp: int


LAYOUT = Layout._fields
SWITCHES = ("context_parallel", "expert_balancing", "batch_overlap")
PREFILL = tuple(f"prefill_{name}" for name in (*LAYOUT, "max_batched_tokens"))
WORKERS = ("prefill_workers", "decode_workers")
SEARCHED = (
    *("gpu", "engine", "serving", *LAYOUT, *SWITCHES),
    *("max_batched_tokens", "draft_tokens", *PREFILL, *WORKERS, "host_cache"),
)
