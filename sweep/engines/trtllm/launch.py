"""How TensorRT-LLM is started. It takes most of its settings from a file of options."""

import json
from typing import Any

from sweep.engines.process import HOSTS, OPTIONS, PORT, Flag, Process, as_words, values_of, when
from sweep.engines.routers import Router, sglang_router
from sweep.engines.server import DISK_FOLDER, DRAFT_MODEL, Server, Template
from sweep.engines.trtllm.rules import WITHOUT_BLOCK_REUSE
from sweep.inputs.gpus import GpuSpec

VERSION = "1.3.0rc26"
BUFFERED_PROMPTS = 4
"""A cache is sent through a buffer for this many times the longest predicted prompt."""

_ROUTER_OPTIONS = """\
hostname: 0.0.0.0
port: ${PORT}
backend: pytorch
context_servers:
  num_instances: ${PREFILL_COUNT}
  urls: [${PREFILL}]
generation_servers:
  num_instances: ${DECODE_COUNT}
  urls: [${DECODE}]"""


def _expert_groups(server: Server) -> int | None:
    layout = server.layout
    return when(layout.experts, layout.tp if layout.expert_parallel else 1)


def _kv_dtype(server: Server) -> str:
    checkpoint = server.checkpoint
    return "auto" if checkpoint.kv_dtype == checkpoint.dtype else checkpoint.kv_dtype


def _expert_kernels(server: Server) -> str | None:
    """Its default kernels for block FP8 are Hopper's."""
    blocks = server.layout.experts and server.checkpoint.block_fp8
    return when(blocks and server.gpu.generation == "blackwell", "DEEPGEMM")


def _balancing(server: Server) -> dict[str, Any] | None:
    balancer = {"num_slots": server.layout.expert_slots, "layer_updates_per_iter": 1}
    return when(server.layout.redundant_experts, balancer)


def _speculation(server: Server) -> dict[str, Any] | None:
    drafter = {"decoding_type": "MTP"}
    if server.needs_draft_model:
        drafter = {"decoding_type": "Eagle", "speculative_model_dir": DRAFT_MODEL}
    return when(server.draft_tokens, drafter | {"max_draft_len": server.draft_tokens})


def _transfer(server: Server) -> dict[str, Any] | None:
    """Longer prompts go more slowly, but a buffer for a whole context would crowd the cache."""
    tokens = min(BUFFERED_PROMPTS * server.capacity.longest_prompt, server.capacity.context)
    return when(server.is_disaggregated, {"backend": "DEFAULT", "max_tokens_in_buffer": tokens})


# fmt: off
FLAGS = (
    Flag("--host", lambda s: "0.0.0.0"),
    Flag("--port", lambda s: PORT),
    Flag("--tp_size", lambda s: s.layout.tp, "tp"),
    Flag("--pp_size", lambda s: s.layout.pp, "pp"),
    Flag("--ep_size", _expert_groups, "expert_parallel"),
    Flag("--max_seq_len", lambda s: s.capacity.context, "max_context"),
    Flag("--max_batch_size", lambda s: s.capacity.max_sequences, "max_batch_size"),
    Flag("--max_num_tokens", lambda s: s.capacity.batched_tokens, "max_batched_tokens"),
    Flag("--extra_llm_api_options", lambda s: OPTIONS),
    Flag("--trust_remote_code", lambda s: s.checkpoint.runs_own_code),
)
IN_FILE = (
    Flag("enable_chunked_prefill", lambda s: True),
    Flag("enable_attention_dp", lambda s: s.layout.attention_dp, "attention_dp"),
    Flag("dtype", lambda s: s.checkpoint.dtype),
    Flag("kv_cache_config.dtype", _kv_dtype, "kv_dtype"),
    Flag("kv_cache_config.free_gpu_memory_fraction", lambda s: s.capacity.free_share,
         "memory_utilization"),
    Flag("kv_cache_config.enable_block_reuse",
         lambda s: when(s.checkpoint.family in WITHOUT_BLOCK_REUSE, False)),
    Flag("kv_cache_config.host_cache_size", lambda s: int(s.caching.host_bytes) or None,
         "host_cache"),
    Flag("kv_cache_config.disk_cache_size", lambda s: int(s.caching.disk_bytes) or None,
         "disk_cache"),
    Flag("kv_cache_config.disk_cache_path", lambda s: when(s.caching.disk_bytes, DISK_FOLDER)),
    Flag("cuda_graph_config.enable_padding", lambda s: True),
    Flag("cuda_graph_config.max_batch_size", lambda s: s.capacity.held_sequences),
    Flag("disable_overlap_scheduler", lambda s: s.role == "prefill"),
    Flag("moe_config.backend", _expert_kernels),
    Flag("moe_config.load_balancer", _balancing, "expert_balancing"),
    Flag("speculative_config", _speculation, "draft_tokens"),
    Flag("cache_transceiver_config", _transfer, "serving"),
    Flag("return_perf_metrics", lambda s: True),
)
# fmt: on


def _options(server: Server) -> Template:
    """A name with a dot is a key of a section."""
    options: dict[str, Any] = {}
    for name, value in values_of(IN_FILE, server).items():
        section, _, key = name.rpartition(".")
        (options.setdefault(section, {}) if section else options)[key] = value
    return Template(json.dumps(options, indent=2))


def process(server: Server) -> Process:
    """The first host of a replica starts the others, over SSH."""
    words = ("trtllm-serve", server.checkpoint.name, *as_words(values_of(FLAGS, server)))
    environment = {"NCCL_MNNVL_ENABLE": "1"} if server.gpu.is_in_rack else {}
    if server.multi_host:
        passed = [
            word for name in ("PATH", "LD_LIBRARY_PATH", *environment) for word in ("-x", name)
        ]
        mpi = ("mpirun", "--allow-run-as-root", "-n", str(server.layout.gpus), "-H", HOSTS, *passed)
        words = (*mpi, "trtllm-llmapi-launch", *words)
    return Process(words, environment, _options(server))


def router(server: Server) -> Router:
    """It has one only for disaggregated serving. Else any will do."""
    if not server.is_disaggregated:
        return sglang_router(server)
    words = ("trtllm-serve", "disaggregated", "-c", OPTIONS, "--server_start_timeout", "3600")
    member = (Template('"${HOST}:${PORT}",'),)
    options = Template(_ROUTER_OPTIONS)
    return Router(Process(words, options=options), {"prefill": member, "decode": member})


def image(gpu: GpuSpec) -> str:
    """NVIDIA's own."""
    return f"nvcr.io/nvidia/tensorrt-llm/release:{VERSION}" if gpu.maker == "nvidia" else ""
