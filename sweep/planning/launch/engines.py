"""Each engine's words for a server, and for the router in front of several."""

import json
import shlex
from collections.abc import Callable
from typing import Any, NamedTuple

from sweep.planning.launch.servers import Server

PORTS = {"serve": 8000, "prefill": 8100, "decode": 8200}


class Shell(str):
    """Our own shell code. Anything else is quoted."""


HEAD, RANK = Shell('"${HEAD_HOST:?}"'), Shell('"${NODE_RANK:?}"')


def command(program: str, flags: dict[str, Any]) -> str:
    """One line. A flag that is False is left out, and one that is True has no value."""
    words = [program]
    for flag, value in flags.items():
        if value is not False:
            text = json.dumps(value) if isinstance(value, dict) else str(value)
            quoted = value if isinstance(value, Shell) else shlex.quote(text)
            words.append(f"--{flag}" if value is True else f"--{flag} {quoted}")
    return " ".join(words)


def _if(condition: object, value: Any) -> Any:
    return value if condition else False


def _vllm(s: Server) -> str:
    drafter = {"method": "mtp"} if s.own_draft_head else {"model": "DRAFT_MODEL"}
    exchange = "deepep_high_throughput" if s.role == "prefill" else "deepep_low_latency"
    role = {"prefill": "kv_producer", "decode": "kv_consumer"}.get(s.role)
    flags = {
        "port": PORTS[s.role],
        "tensor-parallel-size": s.tp // s.ranks,
        "data-parallel-size": _if(s.attention_dp, s.ranks),
        "pipeline-parallel-size": _if(s.pp > 1, s.pp),
        "decode-context-parallel-size": _if(s.context_split > 1, s.context_split),
        "all2all-backend": _if(s.attention_dp and s.expert_parallel, exchange),
        "eplb-config": _if(s.redundant_experts, {"num_redundant_experts": s.redundant_experts}),
        "dtype": s.dtype,
        "quantization": _if(s.quantize, "fp8_per_tensor"),
        "kv-cache-dtype": s.kv_dtype,
        "max-model-len": s.context,
        "max-num-seqs": s.sequences,
        "max-num-batched-tokens": max(s.budget, s.sequences),
        "gpu-memory-utilization": s.used_share,
        "speculative-config": _if(s.drafts, drafter | {"num_speculative_tokens": s.drafts}),
        "kv-transfer-config": _if(role, {"kv_connector": "NixlConnector", "kv_role": role}),
        "nnodes": _if(s.hosts > 1, s.hosts),
        "node-rank": _if(s.hosts > 1, RANK),
        "master-addr": _if(s.hosts > 1, HEAD),
        "data-parallel-address": _if(s.hosts > 1 and s.attention_dp, HEAD),
        "enable-expert-parallel": s.expert_parallel,
        "enable-eplb": bool(s.redundant_experts),
        "enable-dbo": s.batch_overlap,
        "enable-chunked-prefill": True,
        "enable-prefix-caching" if s.prefix_caching else "no-enable-prefix-caching": True,
    }
    line = command(f"vllm serve {shlex.quote(s.model)}", flags)
    if role:
        line = f'VLLM_NIXL_SIDE_CHANNEL_HOST="${{THIS_HOST:-$(hostname)}}" {line}'
    return line + ' $([ "$NODE_RANK" = 0 ] || echo --headless)' * (s.hosts > 1)


def _sglang(s: Server) -> str:
    exchanges = s.attention_dp and s.expert_parallel
    flags = {
        "model-path": s.model,
        "host": "0.0.0.0",
        "port": PORTS[s.role],
        "tp-size": s.tp,
        "pp-size": _if(s.pp > 1, s.pp),
        "attn-dp-size": _if(s.attention_dp, s.tp),
        "ep-size": _if(s.expert_parallel, s.tp),
        "dcp-size": _if(s.context_split > 1, s.context_split),
        "moe-a2a-backend": _if(exchanges, "deepep"),
        "moe-dense-tp-size": _if(exchanges, 1),
        "ep-num-redundant-experts": _if(s.redundant_experts, s.redundant_experts),
        "dtype": s.dtype,
        "quantization": _if(s.quantize, "fp8"),
        "kv-cache-dtype": {"fp8": "fp8_e4m3", "float16": "auto"}.get(s.kv_dtype, s.kv_dtype),
        "context-length": s.context,
        # It divides both of these among its attention ranks.
        "max-running-requests": s.sequences * s.ranks,
        "chunked-prefill-size": s.budget * s.ranks,
        "mem-fraction-static": s.static_share,
        "speculative-algorithm": _if(s.drafts, "EAGLE"),
        "speculative-draft-model-path": _if(s.drafts and not s.own_draft_head, "DRAFT_MODEL"),
        "speculative-num-steps": _if(s.drafts, s.drafts),
        "speculative-eagle-topk": _if(s.drafts, 1),
        "speculative-num-draft-tokens": _if(s.drafts, s.drafts + 1),
        "disaggregation-mode": _if(s.role != "serve", s.role),
        "nnodes": _if(s.hosts > 1, s.hosts),
        "node-rank": _if(s.hosts > 1, RANK),
        "dist-init-addr": _if(s.hosts > 1, Shell(f"{HEAD}:5000")),
        "enable-dp-lm-head": exchanges,
        "enable-eplb": s.balancing,
        "enable-two-batch-overlap": s.batch_overlap,
        "enable-mixed-chunk": s.role == "serve" and not s.drafts,
        "disable-radix-cache": not s.prefix_caching,
    }
    return command("python3 -m sglang.launch_server", flags)


def _with_config(config: str, line: str) -> str:
    """On shared storage, since every host of a replica reads it."""
    return f'config=$(mktemp -p "$PWD" .sweep-XXXXXX.yaml)\ncat > "$config" <<{config}\nEND\n{line}'


def _trtllm(s: Server) -> str:
    options: dict[str, Any] = {
        "enable_chunked_prefill": True,
        "enable_attention_dp": s.attention_dp,
        "dtype": s.dtype,
        "kv_cache_config": {
            "dtype": "auto" if s.kv_dtype == s.dtype else s.kv_dtype,
            "free_gpu_memory_fraction": s.free_share,
            "enable_block_reuse": s.prefix_caching,
        },
        "cuda_graph_config": {"enable_padding": True, "max_batch_size": s.sequences},
        "disable_overlap_scheduler": s.role == "prefill",
    }
    if s.redundant_experts:
        options["moe_config"] = {"backend": "WIDEEP", "load_balancer": {"num_slots": s.slots}}
    if s.drafts:
        mtp = {"decoding_type": "MTP", "num_nextn_predict_layers": s.drafts}
        other = {
            "decoding_type": "Eagle",
            "max_draft_len": s.drafts,
            "speculative_model_dir": "DRAFT_MODEL",
        }
        options["speculative_config"] = mtp if s.own_draft_head else other
    if s.role != "serve":
        options["cache_transceiver_config"] = {
            "backend": "DEFAULT",
            "max_tokens_in_buffer": s.context,
        }
    flags = {
        "host": "0.0.0.0",
        "port": PORTS[s.role],
        "tp_size": s.tp,
        "pp_size": s.pp,
        "ep_size": _if(s.has_experts, s.tp if s.expert_parallel else 1),
        "max_seq_len": s.context,
        "max_batch_size": s.sequences,
        "max_num_tokens": max(s.budget, s.sequences),
        "extra_llm_api_options": Shell('"$config"'),
    }
    launcher = f'mpirun -n {s.tp * s.pp} -H "${{HOSTS:?}}" trtllm-llmapi-launch ' * (s.hosts > 1)
    line = command(f"{launcher}trtllm-serve {shlex.quote(s.model)}", flags)
    lacking = "# TensorRT-LLM has no switch for batch_overlap or context_parallel as predicted.\n"
    return lacking * (s.batch_overlap or s.context_split > 1) + _with_config(
        f"'END'\n{json.dumps(options, indent=2)}", line
    )


def _each(flag: str, variable: str, port: int) -> str:
    return f"$(printf -- '{flag}http://%s:{port} ' ${{{variable}:?}})"


def _router(program: str, mode: str) -> Callable[[bool], str]:
    def line(split: bool) -> str:
        port = PORTS["serve"] if split else 8080
        start = f"{program} --host 0.0.0.0 --port {port} --policy round_robin"
        if not split:
            return f"{start} --worker-urls {_each('', 'SERVE_HOSTS', PORTS['serve'])}"
        pools = (
            _each(f"--{role} ", f"{role.upper()}_HOSTS", PORTS[role])
            for role in ("prefill", "decode")
        )
        return f"{start} --{mode} {' '.join(pools)}"

    return line


_sglang_router = _router("python3 -m sglang_router.launch_router", "pd-disaggregation")


def _trtllm_router(split: bool) -> str:
    if not split:
        return "# Any balancer that takes the servers in turn will do.\n" + _sglang_router(False)
    config = f"END\nhostname: 0.0.0.0\nport: {PORTS['serve']}\nbackend: pytorch"
    for key, role in (("context_servers", "prefill"), ("generation_servers", "decode")):
        hosts = f"${{{role.upper()}_HOSTS:?}}"
        config += f"\n{key}:\n  num_instances: $(echo {hosts} | wc -w)"
        config += f"\n  urls: [$(printf '\"%s:{PORTS[role]}\", ' {hosts})]"
    return _with_config(config, 'trtllm-serve disaggregated -c "$config"')


class Dialect(NamedTuple):
    """How to start one engine."""

    server: Callable[[Server], str]
    router: Callable[[bool], str]
    checked: str


DIALECTS = {
    "vllm": Dialect(
        _vllm,
        _router("vllm-router", "vllm-pd-disaggregation"),
        "Flags were checked against the source of vLLM 0.35.0 and vllm-router 0.1.17.",
    ),
    "sglang": Dialect(
        _sglang,
        _sglang_router,
        "Flags were checked against the source of SGLang 1.0.1 and sglang-router 0.3.2.",
    ),
    "trtllm": Dialect(
        _trtllm,
        _trtllm_router,
        "Options follow NVIDIA's templates for TensorRT-LLM 1.3.0 (aiconfigurator 0.12.0), not "
        "its source.",
    ),
}
