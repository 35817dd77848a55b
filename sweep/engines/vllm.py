"""vLLM."""

import shlex
from functools import partial
from typing import Any

from sweep.engines.commands import HEAD, RANK, Flag, command, round_robin_router, values_of, when
from sweep.engines.server import PORTS, Server
from sweep.engines.spec import EngineSpec


def _all_to_all(server: Server) -> str | None:
    kernels = "deepep_high_throughput" if server.role == "prefill" else "deepep_low_latency"
    return when(server.layout.all_to_all, kernels)


def _balancing(server: Server) -> dict[str, int] | None:
    redundant = server.layout.redundant_experts
    return when(redundant, {"num_redundant_experts": redundant})


def _speculation(server: Server) -> dict[str, Any] | None:
    drafter = {"model": "DRAFT_MODEL"} if server.needs_draft_model else {"method": "mtp"}
    return when(server.draft_tokens, drafter | {"num_speculative_tokens": server.draft_tokens})


def _transfer(server: Server) -> dict[str, Any] | None:
    role = {"prefill": "kv_producer", "decode": "kv_consumer"}.get(server.role)
    return when(role, {"kv_connector": "NixlConnector", "kv_role": role})


# fmt: off
FLAGS = (
    Flag("--port", lambda s: PORTS[s.role]),
    Flag("--tensor-parallel-size", lambda s: s.layout.tp // s.layout.ranks, "tp"),
    Flag("--data-parallel-size", lambda s: when(s.layout.attention_dp, s.layout.ranks),
         "attention_dp"),
    Flag("--pipeline-parallel-size", lambda s: when(s.layout.pp > 1, s.layout.pp), "pp"),
    Flag("--decode-context-parallel-size",
         lambda s: when(s.layout.context_split > 1, s.layout.context_split), "context_parallel"),
    Flag("--all2all-backend", _all_to_all),
    Flag("--eplb-config", _balancing),
    Flag("--dtype", lambda s: s.checkpoint.dtype),
    Flag("--quantization", lambda s: when(s.checkpoint.quantize, "fp8_per_tensor"), "weight_dtype"),
    Flag("--kv-cache-dtype", lambda s: s.checkpoint.kv_dtype, "kv_dtype"),
    Flag("--max-model-len", lambda s: s.capacity.context),
    Flag("--max-num-seqs", lambda s: s.capacity.sequences, "max_batch_size"),
    Flag("--max-num-batched-tokens", lambda s: max(s.capacity.batched_tokens, s.capacity.sequences),
         "max_batched_tokens"),
    Flag("--gpu-memory-utilization", lambda s: s.capacity.used_share, "memory_utilization"),
    Flag("--speculative-config", _speculation, "draft_tokens"),
    Flag("--kv-transfer-config", _transfer, "serving"),
    Flag("--nnodes", lambda s: when(s.multi_host, s.layout.hosts)),
    Flag("--node-rank", lambda s: when(s.multi_host, RANK)),
    Flag("--master-addr", lambda s: when(s.multi_host, HEAD)),
    Flag("--data-parallel-address", lambda s: when(s.multi_host and s.layout.attention_dp, HEAD)),
    Flag("--enable-expert-parallel", lambda s: s.layout.expert_parallel, "expert_parallel"),
    Flag("--enable-eplb", lambda s: s.layout.redundant_experts > 0, "expert_balancing"),
    Flag("--enable-dbo", lambda s: s.layout.batch_overlap, "batch_overlap"),
    Flag("--enable-chunked-prefill", lambda s: True),
    Flag("--enable-prefix-caching", lambda s: s.prefix_caching, "prefix_hit_rate"),
    Flag("--no-enable-prefix-caching", lambda s: not s.prefix_caching),
)
# fmt: on


def _server_command(server: Server) -> str:
    line = command(f"vllm serve {shlex.quote(server.checkpoint.name)}", values_of(FLAGS, server))
    if server.role != "serve":
        line = f'VLLM_NIXL_SIDE_CHANNEL_HOST="${{THIS_HOST:-$(hostname)}}" {line}'
    if server.multi_host:
        line += ' $([ "$NODE_RANK" = 0 ] || echo --headless)'
    return line


VLLM = EngineSpec(
    name="vllm",
    title="vLLM",
    marker="vllm",
    version="0.35.0",
    flags=FLAGS,
    server_command=_server_command,
    router_command=partial(round_robin_router, "vllm-router", "--vllm-pd-disaggregation"),
    checked="Flags were checked against the source of vLLM 0.35.0 and vllm-router 0.1.17.",
    splits_dense=False,
)
