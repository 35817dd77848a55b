"""How SGLang is started."""

import math

from sweep.engines.process import (
    HEAD_HOST,
    NODE_RANK,
    PORT,
    SIDE_PORT,
    Flag,
    Process,
    as_words,
    values_of,
    when,
)
from sweep.engines.server import DISK_FOLDER, DRAFT_MODEL, Server, Template
from sweep.inputs.gpus import GpuSpec

VERSION = "1.0.1"
DEFAULT_DEEPEP_TOKENS = 128
_KV_DTYPES = {"fp8": "fp8_e4m3", "float16": "auto"}


def _all_to_all(server: Server) -> str | None:
    return when(server.layout.all_to_all, "mori" if server.on_amd else "deepep")


def _speculation(server: Server) -> str | None:
    return when(server.draft_tokens, "DSPARK" if server.checkpoint.has_dspark else "EAGLE")


def _running(server: Server) -> int | None:
    """Left alone it runs what the cache holds, but only 48 with drafts, and too many for DeepEP."""
    capacity = server.capacity
    if capacity.sequences_chosen:
        return capacity.max_sequences * server.layout.ranks
    must_say = server.draft_tokens or server.layout.all_to_all
    return when(must_say, capacity.held_sequences * server.layout.ranks)


def _deepep_tokens(server: Server) -> str | None:
    """The buffer of a decode step, in whole multiples of its default."""
    if _all_to_all(server) != "deepep" or server.role == "prefill":
        return None
    tokens = (_running(server) or 0) / server.layout.ranks * (server.draft_tokens + 1)
    return str(math.ceil(tokens / DEFAULT_DEEPEP_TOKENS) * DEFAULT_DEEPEP_TOKENS)


def _host_gigabytes(server: Server) -> int | None:
    """Whole decimal ones, for each GPU."""
    return math.ceil(server.caching.host_bytes / 1e9) or None


def _transfers_in_rack(server: Server) -> bool:
    return server.gpu.is_in_rack and server.is_disaggregated


# fmt: off
FLAGS = (
    Flag("--model-path", lambda s: s.checkpoint.name),
    Flag("--host", lambda s: "0.0.0.0"),
    Flag("--port", lambda s: PORT),
    Flag("--tp-size", lambda s: s.layout.tp, "tp"),
    Flag("--pp-size", lambda s: when(s.layout.pp > 1, s.layout.pp), "pp"),
    Flag("--attn-dp-size", lambda s: when(s.layout.attention_dp, s.layout.tp), "attention_dp"),
    Flag("--ep-size", lambda s: when(s.layout.expert_parallel, s.layout.tp), "expert_parallel"),
    Flag("--dcp-size", lambda s: when(s.layout.context_split > 1, s.layout.context_split),
         "context_parallel"),
    Flag("--moe-a2a-backend", _all_to_all),
    Flag("--moe-dense-tp-size", lambda s: when(s.layout.all_to_all, 1)),
    Flag("--ep-num-redundant-experts", lambda s: s.layout.redundant_experts or None),
    Flag("--dtype", lambda s: s.checkpoint.dtype),
    Flag("--quantization", lambda s: when(s.checkpoint.quantize, "fp8"), "weight_dtype"),
    Flag("--kv-cache-dtype", lambda s: _KV_DTYPES.get(s.checkpoint.kv_dtype, s.checkpoint.kv_dtype),
         "kv_dtype"),
    Flag("--context-length", lambda s: s.capacity.context, "max_context"),
    # It divides both of these among its attention ranks.
    Flag("--max-running-requests", _running, "max_batch_size"),
    Flag("--chunked-prefill-size", lambda s: s.capacity.batched_tokens * s.layout.ranks,
         "max_batched_tokens"),
    Flag("--mem-fraction-static", lambda s: s.capacity.memory_share, "memory_utilization"),
    Flag("--speculative-algorithm", _speculation),
    Flag("--speculative-draft-model-path", lambda s: when(s.needs_draft_model, DRAFT_MODEL)),
    Flag("--speculative-num-steps", lambda s: when(_speculation(s) == "EAGLE", s.draft_tokens),
         "draft_tokens"),
    Flag("--speculative-dspark-block-size",
         lambda s: when(_speculation(s) == "DSPARK", s.draft_tokens)),
    Flag("--speculative-eagle-topk", lambda s: when(s.draft_tokens, 1)),
    Flag("--speculative-num-draft-tokens", lambda s: when(s.draft_tokens, s.draft_tokens + 1)),
    Flag("--disaggregation-mode", lambda s: when(s.is_disaggregated, s.role), "serving"),
    Flag("--disaggregation-bootstrap-port", lambda s: when(s.role == "prefill", SIDE_PORT)),
    Flag("--hicache-size", _host_gigabytes, "host_cache"),
    Flag("--hicache-storage-backend", lambda s: when(s.caching.disk_bytes, "file"), "disk_cache"),
    Flag("--nnodes", lambda s: when(s.multi_host, s.hosts)),
    Flag("--node-rank", lambda s: when(s.multi_host, NODE_RANK)),
    Flag("--dist-init-addr", lambda s: when(s.multi_host, Template(f"{HEAD_HOST}:5000"))),
    Flag("--enable-dp-lm-head", lambda s: s.layout.all_to_all),
    Flag("--enable-eplb", lambda s: s.layout.expert_balancing, "expert_balancing"),
    Flag("--enable-two-batch-overlap", lambda s: s.layout.batch_overlap, "batch_overlap"),
    Flag("--enable-mixed-chunk", lambda s: not s.is_disaggregated and not s.draft_tokens),
    Flag("--disable-overlap-schedule", lambda s: s.layout.pp > 1),
    Flag("--enable-hierarchical-cache", lambda s: s.caching.host_bytes > 0),
    Flag("--enable-metrics", lambda s: True),
    Flag("--trust-remote-code", lambda s: s.checkpoint.runs_own_code),
)
ENVIRONMENT = (
    Flag("SGLANG_USE_AITER", lambda s: when(s.on_amd, "1")),
    Flag("SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK", _deepep_tokens),
    Flag("SGLANG_MORI_NUM_MAX_DISPATCH_TOKENS_PER_RANK",
         lambda s: when(_all_to_all(s) == "mori", str(s.capacity.batched_tokens))),
    Flag("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR",
         lambda s: when(s.caching.disk_bytes, DISK_FOLDER)),
    Flag("SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE",
         lambda s: when(s.caching.disk_bytes, f"{s.caching.disk_bytes:.0f}")),
    Flag("NCCL_MNNVL_ENABLE", lambda s: when(s.gpu.is_in_rack, "1")),
    Flag("MC_FORCE_MNNVL", lambda s: when(_transfers_in_rack(s), "1")),
    Flag("SGLANG_MOONCAKE_CUSTOM_MEM_POOL", lambda s: when(_transfers_in_rack(s), "NVLINK")),
)
# fmt: on


def process(server: Server) -> Process:
    """The same on every host of a replica."""
    words = ("python3", "-m", "sglang.launch_server", *as_words(values_of(FLAGS, server)))
    return Process(words, values_of(ENVIRONMENT, server))


def image(gpu: GpuSpec) -> str:
    """It has one for each of two generations of AMD's GPUs."""
    rocm = {"cdna3": "-rocm720-mi30x", "cdna4": "-rocm720-mi35x"}
    suffix = "" if gpu.maker == "nvidia" else rocm.get(gpu.generation)
    return "" if suffix is None else f"lmsysorg/sglang:v{VERSION}{suffix}"
