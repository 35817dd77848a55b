"""How vLLM is started."""

from typing import Any

from sweep.engines.process import (
    HEAD_HOST,
    NODE_RANK,
    PORT,
    SIDE_PORT,
    THIS_HOST,
    Flag,
    Process,
    as_words,
    values_of,
    when,
)
from sweep.engines.server import DISK_FOLDER, DRAFT_MODEL, Server
from sweep.inputs.gpus import GpuSpec

VERSION = "0.35.0"


def _all_to_all(server: Server) -> str | None:
    """It chooses well for itself, but overlaps only DeepEP's kernels on NVIDIA's GPUs."""
    kernels = "deepep_high_throughput" if server.role == "prefill" else "deepep_low_latency"
    return when(
        server.layout.all_to_all and server.layout.batch_overlap and not server.on_amd, kernels
    )


def _balancing(server: Server) -> dict[str, int] | None:
    layout = server.layout
    return when(layout.expert_balancing, {"num_redundant_experts": layout.redundant_experts})


def _sequences(server: Server) -> int:
    """It refuses to start with more of them than it has recurrent states for."""
    capacity = server.capacity
    return capacity.held_sequences if server.checkpoint.is_hybrid else capacity.max_sequences


def _speculation(server: Server) -> dict[str, Any] | None:
    method = "dspark" if server.checkpoint.has_dspark else "mtp"
    drafter = {"model": DRAFT_MODEL} if server.needs_draft_model else {"method": method}
    return when(server.draft_tokens, drafter | {"num_speculative_tokens": server.draft_tokens})


def _host_bytes(server: Server) -> int:
    """Summed over the GPUs of one attention rank, which is an engine of its own."""
    return int(server.caching.host_bytes * server.layout.gpus / server.layout.ranks)


def _offloading_gib(server: Server) -> str | None:
    """This flag would replace any other connector."""
    is_alone = not (server.is_disaggregated or server.caching.disk_bytes)
    return when(server.caching.host_bytes and is_alone, f"{_host_bytes(server) / 2**30:.6g}")


def _offloading(server: Server) -> dict[str, Any] | None:
    config: dict[str, Any] = {"cpu_bytes_to_use": _host_bytes(server)}
    if server.caching.disk_bytes:
        disk = {"type": "fs", "root_dir": DISK_FOLDER}
        config |= {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [disk]}
    is_needed = server.caching.host_bytes and not _offloading_gib(server)
    return when(is_needed, _connector("OffloadingConnector", "kv_both", config))


def _connector(name: str, role: str, config: dict[str, Any]) -> dict[str, Any]:
    extra = {"kv_connector_extra_config": config} if config else {}
    return {"kv_connector": name, "kv_role": role} | extra


def _transfer(server: Server) -> dict[str, Any] | None:
    offloading = _offloading(server)
    if not server.is_disaggregated:
        return offloading
    role = "kv_producer" if server.role == "prefill" else "kv_consumer"
    nixl = _connector("NixlConnector", role, {})
    both = _connector("MultiConnector", role, {"connectors": [nixl, offloading]})
    return both if offloading else nixl


# fmt: off
FLAGS = (
    Flag("--port", lambda s: PORT),
    Flag("--tensor-parallel-size", lambda s: s.layout.tp // s.layout.ranks, "tp"),
    Flag("--data-parallel-size", lambda s: when(s.layout.attention_dp, s.layout.ranks),
         "attention_dp"),
    Flag("--pipeline-parallel-size", lambda s: when(s.layout.pp > 1, s.layout.pp), "pp"),
    Flag("--decode-context-parallel-size",
         lambda s: when(s.layout.context_split > 1, s.layout.context_split), "context_parallel"),
    Flag("--all2all-backend", _all_to_all),
    Flag("--attention-backend", lambda s: when(s.mixes_generations, "FLASHINFER")),
    Flag("--eplb-config", _balancing),
    Flag("--dtype", lambda s: s.checkpoint.dtype),
    Flag("--quantization", lambda s: when(s.checkpoint.quantize, "fp8_per_tensor"), "weight_dtype"),
    Flag("--kv-cache-dtype", lambda s: s.checkpoint.kv_dtype, "kv_dtype"),
    Flag("--max-model-len", lambda s: s.capacity.context, "max_context"),
    Flag("--max-num-seqs", _sequences, "max_batch_size"),
    Flag("--max-num-batched-tokens", lambda s: s.capacity.batched_tokens, "max_batched_tokens"),
    Flag("--gpu-memory-utilization", lambda s: s.capacity.memory_share, "memory_utilization"),
    Flag("--speculative-config", _speculation, "draft_tokens"),
    Flag("--kv-transfer-config", _transfer, "serving"),
    Flag("--kv-offloading-size", _offloading_gib, "host_cache"),
    Flag("--nnodes", lambda s: when(s.multi_host, s.hosts)),
    Flag("--node-rank", lambda s: when(s.multi_host, NODE_RANK)),
    Flag("--master-addr", lambda s: when(s.multi_host, HEAD_HOST)),
    Flag("--data-parallel-address",
         lambda s: when(s.multi_host and s.layout.attention_dp, HEAD_HOST)),
    Flag("--enable-expert-parallel", lambda s: s.layout.expert_parallel, "expert_parallel"),
    Flag("--enable-eplb", lambda s: s.layout.expert_balancing, "expert_balancing"),
    Flag("--enable-dbo", lambda s: s.layout.batch_overlap, "batch_overlap"),
    Flag("--enable-prefix-caching", lambda s: s.caching.reuses_prefixes, "prefix_hit_rate"),
    Flag("--trust-remote-code", lambda s: s.checkpoint.runs_own_code),
)
ENVIRONMENT = (
    Flag("VLLM_ROCM_USE_AITER", lambda s: when(s.on_amd, "1")),
    Flag("NCCL_MNNVL_ENABLE", lambda s: when(s.gpu.is_in_rack, "1")),
    Flag("VLLM_DEEPEP_LOW_LATENCY_USE_MNNVL",
         lambda s: when(s.gpu.is_in_rack and _all_to_all(s), "1")),
    Flag("VLLM_NIXL_SIDE_CHANNEL_HOST", lambda s: when(s.is_disaggregated, THIS_HOST)),
    Flag("VLLM_NIXL_SIDE_CHANNEL_PORT", lambda s: when(s.is_disaggregated, SIDE_PORT)),
    Flag("VLLM_SSM_CONV_STATE_LAYOUT",
         lambda s: when(s.is_disaggregated and s.checkpoint.is_hybrid, "DS")),
)
# fmt: on


def process(server: Server) -> Process:
    """It serves metrics without being asked."""
    return Process(
        ("vllm", "serve", server.checkpoint.name, *as_words(values_of(FLAGS, server))),
        values_of(ENVIRONMENT, server),
        follower_words=("--headless",) if server.multi_host else (),
    )


def image(gpu: GpuSpec) -> str:
    """Those for other vendors are not released in step with it."""
    name = {"nvidia": "vllm-openai", "amd": "vllm-openai-rocm"}.get(gpu.maker)
    return f"vllm/{name}:v{VERSION}" if name else ""
