"""Everything that a prediction assumed of one server, whichever engine's flags then say it."""

import math
import string
from collections.abc import Callable
from dataclasses import dataclass

from sweep.inputs.gpus import GpuSpec


class Template(str):
    """Our own text, with variables as `${NAME}`. Any other text stays exactly as it is."""

    def spelled(self, variable: Callable[[str], str]) -> str:
        """With what `variable` gives for each name in its place."""
        template = string.Template(self)
        return template.substitute({name: variable(name) for name in template.get_identifiers()})


MODEL, DRAFT_MODEL = Template("${MODEL}"), Template("${DRAFT_MODEL}")
"""Checkpoints that the user must name."""
DISK_FOLDER = "/var/tmp/kv-cache"


@dataclass(frozen=True)
class Checkpoint:
    """The weights to load, and the precisions to run them at."""

    name: str  # a folder, a Hub id or MODEL
    family: str
    quantize: bool  # a 16-bit checkpoint to FP8, while it loads
    block_fp8: bool
    dtype: str
    kv_dtype: str
    is_hybrid: bool
    has_draft_head: bool
    has_dspark: bool  # that head is DSpark's, and not MTP's
    runs_own_code: bool  # its config or tokenizer needs Python files that come with it


@dataclass(frozen=True)
class Parallelism:
    """How a replica is laid over its GPUs."""

    tp: int
    pp: int
    attention_dp: bool
    context_split: int  # the GPUs that share one KV head's cache
    experts: int  # of the model
    expert_parallel: bool
    expert_balancing: bool
    expert_slots: int  # over all GPUs
    batch_overlap: bool

    @property
    def gpus(self) -> int:
        """All of the replica's."""
        return self.tp * self.pp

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
    """What the scheduler and the KV cache are sized for. Counts are for each attention rank."""

    context: int
    longest_prompt: int  # of the traffic that was predicted
    batched_tokens: int
    max_sequences: int
    sequences_chosen: bool  # by the user, and not by the engine's default
    held_sequences: int  # those of max_sequences that the cache has room for
    memory_share: float | None  # the user's memory_utilization
    free_share: float | None  # the same, as the cache's share of what is free after loading


@dataclass(frozen=True)
class Caching:
    """How prompts are reused. Sizes are bytes for each GPU."""

    reuses_prefixes: bool
    is_followed: bool  # by the router
    by_rank: bool  # which then picks among its attention ranks too
    host_bytes: float
    disk_bytes: float


@dataclass(frozen=True)
class Server:
    """One replica of a pool."""

    role: str  # serve, prefill or decode
    engine: str
    gpu: GpuSpec
    gpu_name: str
    mixes_generations: bool  # the two pools' GPUs are of different ones
    checkpoint: Checkpoint
    layout: Parallelism
    capacity: Capacity
    caching: Caching
    draft_tokens: int
    notes: tuple[str, ...]  # what flags cannot say

    @property
    def hosts(self) -> int:
        """The fewest that share its GPUs equally."""
        fewest, gpus = math.ceil(self.layout.gpus / self.gpu.per_host), self.layout.gpus
        return next(hosts for hosts in range(fewest, gpus + 1) if gpus % hosts == 0)

    @property
    def gpus_per_host(self) -> int:
        """Those that it takes on each of its hosts."""
        return self.layout.gpus // self.hosts

    @property
    def multi_host(self) -> bool:
        """Whether the replica spans several hosts."""
        return self.hosts > 1

    @property
    def is_disaggregated(self) -> bool:
        """Whether it hands caches to another pool, or takes them."""
        return self.role != "serve"

    @property
    def on_amd(self) -> bool:
        """Whether its GPU is AMD's."""
        return self.gpu.maker == "amd"

    @property
    def needs_draft_model(self) -> bool:
        """Whether it speculates with a model that the user must name."""
        return self.draft_tokens > 0 and not self.checkpoint.has_draft_head
