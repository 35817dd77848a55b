"""What an engine refuses or ignores. Rules work on whole arrays, never point by point."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

NVIDIA = ("volta", "turing", "ampere", "ada", "hopper", "blackwell", "blackwellrtx", "rubin")
"""Its generations, oldest first."""
WITHOUT_BF16 = ("volta", "turing")
DEEPSEEK_V4 = ("deepseek_v4", "deepseek_v41", "deepseek_ref")
SPARSE_MLA = ("deepseek_v32", "glm_moe_dsa", "glm5_next", *DEEPSEEK_V4)
GEMMA_4 = ("gemma4", "gemma4_unified")
MINIMAX_M3 = ("minimax_m3", "minimax_m3_vl")


@dataclass(frozen=True)
class Setup:
    """One pool at many points, as arrays that broadcast against each other."""

    family: np.ndarray
    experts: np.ndarray
    kv_heads: np.ndarray
    head_size: np.ndarray
    latent: np.ndarray  # MLA
    windowed: np.ndarray
    hybrid: np.ndarray  # it has linear-attention or Mamba layers
    multimodal: np.ndarray

    dtype: np.ndarray  # of most quantised weights
    block_fp8: np.ndarray
    quantizer: np.ndarray  # of the user's own checkpoint, such as awq or modelopt
    float16: np.ndarray  # and not bfloat16
    fp8_cache: np.ndarray

    vendor: np.ndarray
    generation: np.ndarray
    in_rack: np.ndarray  # NVLink joins several hosts

    tp: np.ndarray
    pp: np.ndarray
    expert_parallel: np.ndarray
    attention_dp: np.ndarray
    context_parallel: np.ndarray
    expert_balancing: np.ndarray
    batch_overlap: np.ndarray
    drafts: np.ndarray
    reuses_prefixes: np.ndarray
    routes_by_default: np.ndarray  # the prefix cache is modelled, and `routing` is not given
    host_cache: np.ndarray
    disk_cache: np.ndarray
    max_batched_tokens: np.ndarray  # NaN is the engine's default

    exists: np.ndarray  # the point has such a pool
    prefills: np.ndarray  # it is the prefill pool of disaggregated serving
    decodes: np.ndarray  # it is the decode pool
    other: "Setup | None"

    @property
    def peer(self) -> "Setup":
        """The other pool. Where there is none, `prefills` and `decodes` are false."""
        return self.other or self

    @property
    def keeps_prefixes(self) -> np.ndarray:
        """Whether it has the prefix cache, and any offload."""
        return ~self.decodes

    @property
    def head_split(self) -> np.ndarray:
        """The GPUs that share one sequence's heads."""
        return np.where(self.attention_dp, 1, self.tp)

    @property
    def all_to_all(self) -> np.ndarray:
        """Whether tokens travel from their rank to their experts and back."""
        return self.attention_dp & self.expert_parallel

    @property
    def splits_context(self) -> np.ndarray:
        """Whether context parallelism has copies of the cache to save."""
        return self.context_parallel & (self.head_split > self.kv_heads)

    @property
    def uneven_experts(self) -> np.ndarray:
        """Whether some GPUs would hold more experts than others."""
        return self.expert_parallel & (self.experts % self.tp > 0)

    def model_is(self, *families: str) -> np.ndarray:
        """By its `model_type`."""
        return np.isin(self.family, families)

    def weights_are(self, *dtypes: str) -> np.ndarray:
        """By our names of the types."""
        return np.isin(self.dtype, dtypes)

    def gpu_is(self, *generations: str) -> np.ndarray:
        """By its generation."""
        return np.isin(self.generation, generations)

    def gpu_is_before(self, generation: str) -> np.ndarray:
        """Whether it is one of NVIDIA's earlier generations."""
        return self.gpu_is(*NVIDIA[: NVIDIA.index(generation)])


Condition = Callable[[Setup], np.ndarray]


class Rule(NamedTuple):
    """Where it `applies`, a point is unsupported, or else runs without the parameter `ignored`."""

    reason: str  # follows the engine's name
    cure: str
    source: str
    applies: Condition
    ignored: str = ""


def ignores(parameter: str, reason: str, source: str, applies: Condition) -> Rule:
    """A switch that the engine lacks, or takes without effect."""
    return Rule(reason, f"So {parameter} earns nothing.", source, applies, parameter)


def takes_turns(reason: str, source: str, applies: Condition) -> Rule:
    """Where the router that is written for an engine cannot follow its caches."""
    return Rule(
        reason,
        'So routing is round-robin. With a router of your own that can, set it to "cache-aware".',
        source,
        lambda s: s.routes_by_default & s.keeps_prefixes & applies(s),
        "routing",
    )


def disk_needs_host(source: str) -> Rule:
    """Both engines that have this rule read the disk into the host's cache."""
    return Rule(
        "reaches a disk_cache only through its host_cache",
        "Give host_cache too.",
        source,
        lambda s: s.disk_cache & ~s.host_cache,
    )


NEWER_GPU = "Choose a newer GPU."
OTHER_WEIGHTS = "Choose another weight_dtype or another GPU."
OTHER_ENGINE = "Choose another engine."


def sparse_mla_needs_hopper(source: str) -> Rule:
    """The engines share these kernels."""
    return Rule(
        "has no kernels for sparse MLA (DeepSeek-V3.2 and V4, GLM-5) before Hopper",
        NEWER_GPU,
        source,
        lambda s: s.model_is(*SPARSE_MLA) & s.gpu_is_before("hopper"),
    )


def no_mtp_for_minimax_m2(source: str) -> Rule:
    """No engine loads its draft head."""
    return ignores(
        "draft_tokens",
        "has no MTP for MiniMax-M2",
        source,
        lambda s: s.drafts & s.model_is("minimax_m2"),
    )
