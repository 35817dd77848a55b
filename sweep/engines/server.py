"""Everything that a prediction assumed of one server, whichever engine's flags then say it."""

from dataclasses import dataclass

PORTS = {"serve": 8000, "prefill": 8100, "decode": 8200}
"""By role."""


@dataclass(frozen=True)
class Checkpoint:
    """The weights to load, and the precisions to run them at."""

    name: str  # a folder or a Hub id
    quantize: bool  # a 16-bit checkpoint to FP8, while it loads
    dtype: str
    kv_dtype: str
    has_draft_head: bool


@dataclass(frozen=True)
class Parallelism:
    """How a replica is laid over its GPUs."""

    tp: int
    pp: int
    hosts: int
    attention_dp: bool
    context_split: int  # the GPUs that share one KV head's cache
    experts: int  # of the model
    expert_parallel: bool
    expert_balancing: bool
    expert_slots: int  # over all GPUs
    batch_overlap: bool

    @property
    def ranks(self) -> int:
        """The attention ranks."""
        return self.tp if self.attention_dp else 1

    @property
    def redundant_experts(self) -> int:
        """The slots beyond one for each expert."""
        return self.expert_slots - self.experts

    @property
    def all_to_all(self) -> bool:
        """Whether tokens travel from their rank to their experts and back."""
        return self.attention_dp and self.expert_parallel


@dataclass(frozen=True)
class Capacity:
    """What the scheduler and the KV cache are sized for."""

    context: int
    sequences: int  # per attention rank
    batched_tokens: int  # per attention rank
    used_share: float  # of the memory, by everything
    static_share: float  # of the memory, by the weights and the cache
    free_share: float  # of what is free after loading, by the cache


@dataclass(frozen=True)
class Server:
    """One replica of a pool."""

    role: str  # a key of PORTS
    engine: str
    checkpoint: Checkpoint
    layout: Parallelism
    capacity: Capacity
    prefix_caching: bool
    draft_tokens: int
    notes: tuple[str, ...]  # what flags cannot say

    @property
    def multi_host(self) -> bool:
        """Whether the replica spans several hosts."""
        return self.layout.hosts > 1

    @property
    def needs_draft_model(self) -> bool:
        """Whether it speculates with a model that the user must name."""
        return self.draft_tokens > 0 and not self.checkpoint.has_draft_head
