"""SGLang."""

from functools import partial
from typing import Any, NamedTuple

from sweep.engines.commands import (
    HEAD,
    RANK,
    Flag,
    Shell,
    command,
    round_robin_router,
    values_of,
    when,
)
from sweep.engines.server import PORTS, Server
from sweep.engines.spec import EngineSpec
from sweep.inputs.documents import figure, section

_KV_DTYPES = {"fp8": "fp8_e4m3", "float16": "auto"}
_QUANTIZATIONS = {
    "w4a": "int4",
    "mxfp4": "mxfp4",
    "fp4": "nvfp4",
    "fp8": "fp8",
    "int8": "int8",
    "awq": "int4",
    "gptq": "int4",
}
"""Our dtype, by the first part that SGLang's name of a quantisation contains."""

# fmt: off
FLAGS = (
    Flag("--model-path", lambda s: s.checkpoint.name),
    Flag("--host", lambda s: "0.0.0.0"),
    Flag("--port", lambda s: PORTS[s.role]),
    Flag("--tp-size", lambda s: s.layout.tp, "tp"),
    Flag("--pp-size", lambda s: when(s.layout.pp > 1, s.layout.pp), "pp"),
    Flag("--attn-dp-size", lambda s: when(s.layout.attention_dp, s.layout.tp), "attention_dp"),
    Flag("--ep-size", lambda s: when(s.layout.expert_parallel, s.layout.tp), "expert_parallel"),
    Flag("--dcp-size", lambda s: when(s.layout.context_split > 1, s.layout.context_split),
         "context_parallel"),
    Flag("--moe-a2a-backend", lambda s: when(s.layout.all_to_all, "deepep")),
    Flag("--moe-dense-tp-size", lambda s: when(s.layout.all_to_all, 1)),
    Flag("--ep-num-redundant-experts", lambda s: s.layout.redundant_experts or None),
    Flag("--dtype", lambda s: s.checkpoint.dtype),
    Flag("--quantization", lambda s: when(s.checkpoint.quantize, "fp8"), "weight_dtype"),
    Flag("--kv-cache-dtype", lambda s: _KV_DTYPES.get(s.checkpoint.kv_dtype, s.checkpoint.kv_dtype),
         "kv_dtype"),
    Flag("--context-length", lambda s: s.capacity.context),
    # It divides both of these among its attention ranks.
    Flag("--max-running-requests", lambda s: s.capacity.sequences * s.layout.ranks,
         "max_batch_size"),
    Flag("--chunked-prefill-size", lambda s: s.capacity.batched_tokens * s.layout.ranks,
         "max_batched_tokens"),
    Flag("--mem-fraction-static", lambda s: s.capacity.static_share, "memory_utilization"),
    Flag("--speculative-algorithm", lambda s: when(s.draft_tokens, "EAGLE")),
    Flag("--speculative-draft-model-path", lambda s: when(s.needs_draft_model, "DRAFT_MODEL")),
    Flag("--speculative-num-steps", lambda s: s.draft_tokens or None, "draft_tokens"),
    Flag("--speculative-eagle-topk", lambda s: when(s.draft_tokens, 1)),
    Flag("--speculative-num-draft-tokens", lambda s: when(s.draft_tokens, s.draft_tokens + 1)),
    Flag("--disaggregation-mode", lambda s: when(s.role != "serve", s.role), "serving"),
    Flag("--nnodes", lambda s: when(s.multi_host, s.layout.hosts)),
    Flag("--node-rank", lambda s: when(s.multi_host, RANK)),
    Flag("--dist-init-addr", lambda s: when(s.multi_host, Shell(f"{HEAD}:5000"))),
    Flag("--enable-dp-lm-head", lambda s: s.layout.all_to_all),
    Flag("--enable-eplb", lambda s: s.layout.expert_balancing, "expert_balancing"),
    Flag("--enable-two-batch-overlap", lambda s: s.layout.batch_overlap, "batch_overlap"),
    Flag("--enable-mixed-chunk", lambda s: s.role == "serve" and not s.draft_tokens),
    Flag("--disable-radix-cache", lambda s: not s.prefix_caching, "prefix_hit_rate"),
)
# fmt: on


def _server_command(server: Server) -> str:
    return command("python3 -m sglang.launch_server", values_of(FLAGS, server))


SGLANG = EngineSpec(
    name="sglang",
    title="SGLang",
    marker="sglang",
    version="1.0.1",
    flags=FLAGS,
    server_command=_server_command,
    router_command=partial(
        round_robin_router, "python3 -m sglang_router.launch_router", "--pd-disaggregation"
    ),
    checked="Flags were checked against the source of SGLang 1.0.1 and sglang-router 0.3.2.",
)


class ServerInfo(NamedTuple):
    """What SGLang's benchmark records of the server that it measured."""

    settings: dict[str, Any]  # our parameters; None where it says nothing
    replicas: float
    speculates: bool
    draft_tokens: float | None
    doubts: list[str]


def read_server_info(info: dict[str, Any]) -> ServerInfo:
    """From the `server_info` of a benchmark file, which may be empty."""
    arguments = section(info, "server_args") or info
    replicas, ranks = figure(arguments, "dp_size") or 1, figure(arguments, "attn_dp_size") or 1
    if arguments.get("enable_dp_attention"):
        replicas, ranks = 1, max(ranks, replicas)
    is_chunked = arguments.get("chunked_prefill_size") != -1
    chunk = figure(arguments, "chunked_prefill_size") if is_chunked else None  # of one rank
    kv_dtype = _dtype(arguments.get("kv_cache_dtype"))
    settings = {
        "model": arguments.get("model_path"),
        "tp": arguments.get("tp_size"),
        "pp": arguments.get("pp_size"),
        "expert_parallel": when((figure(arguments, "ep_size") or 1) > 1, True),
        "attention_dp": when(arguments.get("enable_dp_attention") or ranks > 1, True),
        "expert_balancing": arguments.get("enable_eplb") or None,
        "batch_overlap": arguments.get("enable_two_batch_overlap") or None,
        "kv_dtype": when(kv_dtype == "fp8", kv_dtype),
        "weight_dtype": _dtype(arguments.get("quantization")),
        "max_batched_tokens": chunk * ranks if chunk else None,
        "max_batch_size": figure(arguments, "max_running_requests"),
        "memory_utilization": figure(arguments, "mem_fraction_static"),
    }
    doubts = []
    if kv_dtype not in (None, "fp8"):
        doubts.append("its cache was 4-bit, which only a model's config can say")
    if arguments.get("disaggregation_mode") in ("prefill", "decode"):
        doubts.append(
            "its server was disaggregated. Set --serving disaggregated and the prefill flags"
        )
    if 1 < ranks < (figure(arguments, "tp_size") or 1):
        doubts.append(
            "its attention ranks span several GPUs each, and are scored as one for each GPU"
        )
    speculates = bool(arguments.get("speculative_algorithm"))
    drafts = figure(arguments, "speculative_num_steps")
    drafts = drafts or (figure(arguments, "speculative_num_draft_tokens") or 1) - 1
    return ServerInfo(settings, replicas, speculates, when(speculates, drafts), doubts)


def _dtype(method: object) -> str | None:
    return next((dtype for part, dtype in _QUANTIZATIONS.items() if part in str(method)), None)
