"""TensorRT-LLM, which takes most of its settings from a file of options."""

import json
import shlex
from typing import Any

from sweep.engines.commands import Flag, Shell, command, values_of, when
from sweep.engines.server import PORTS, Server
from sweep.engines.sglang import SGLANG
from sweep.engines.spec import EngineSpec


def _expert_groups(server: Server) -> int | None:
    layout = server.layout
    return when(layout.experts, layout.tp if layout.expert_parallel else 1)


def _kv_dtype(server: Server) -> str:
    checkpoint = server.checkpoint
    return "auto" if checkpoint.kv_dtype == checkpoint.dtype else checkpoint.kv_dtype


def _balancing(server: Server) -> dict[str, Any] | None:
    balancer = {"num_slots": server.layout.expert_slots}
    return when(server.layout.redundant_experts, {"backend": "WIDEEP", "load_balancer": balancer})


def _speculation(server: Server) -> dict[str, Any] | None:
    if server.needs_draft_model:
        return {
            "decoding_type": "Eagle",
            "max_draft_len": server.draft_tokens,
            "speculative_model_dir": "DRAFT_MODEL",
        }
    mtp = {"decoding_type": "MTP", "num_nextn_predict_layers": server.draft_tokens}
    return when(server.draft_tokens, mtp)


def _transfer(server: Server) -> dict[str, Any] | None:
    transceiver = {"backend": "DEFAULT", "max_tokens_in_buffer": server.capacity.context}
    return when(server.role != "serve", transceiver)


# fmt: off
FLAGS = (
    Flag("--host", lambda s: "0.0.0.0"),
    Flag("--port", lambda s: PORTS[s.role]),
    Flag("--tp_size", lambda s: s.layout.tp, "tp"),
    Flag("--pp_size", lambda s: s.layout.pp, "pp"),
    Flag("--ep_size", _expert_groups, "expert_parallel"),
    Flag("--max_seq_len", lambda s: s.capacity.context),
    Flag("--max_batch_size", lambda s: s.capacity.sequences, "max_batch_size"),
    Flag("--max_num_tokens", lambda s: max(s.capacity.batched_tokens, s.capacity.sequences),
         "max_batched_tokens"),
    Flag("--extra_llm_api_options", lambda s: Shell('"$config"')),
)
OPTIONS = (
    Flag("enable_chunked_prefill", lambda s: True),
    Flag("enable_attention_dp", lambda s: s.layout.attention_dp, "attention_dp"),
    Flag("dtype", lambda s: s.checkpoint.dtype),
    Flag("kv_cache_config.dtype", _kv_dtype, "kv_dtype"),
    Flag("kv_cache_config.free_gpu_memory_fraction", lambda s: s.capacity.free_share,
         "memory_utilization"),
    Flag("kv_cache_config.enable_block_reuse", lambda s: s.prefix_caching, "prefix_hit_rate"),
    Flag("cuda_graph_config.enable_padding", lambda s: True),
    Flag("cuda_graph_config.max_batch_size", lambda s: s.capacity.sequences),
    Flag("disable_overlap_scheduler", lambda s: s.role == "prefill"),
    Flag("moe_config", _balancing, "expert_balancing"),
    Flag("speculative_config", _speculation, "draft_tokens"),
    Flag("cache_transceiver_config", _transfer, "serving"),
)
# fmt: on


def _options(server: Server) -> dict[str, Any]:
    """A name with a dot is a key of a section."""
    options: dict[str, Any] = {}
    for name, value in values_of(OPTIONS, server).items():
        section, _, key = name.rpartition(".")
        (options.setdefault(section, {}) if section else options)[key] = value
    return options


def _with_config(config: str, line: str) -> str:
    """On shared storage, since every host of a replica reads it."""
    return f'config=$(mktemp -p "$PWD" .sweep-XXXXXX.yaml)\ncat > "$config" <<{config}\nEND\n{line}'


def _server_command(server: Server) -> str:
    layout, program = server.layout, f"trtllm-serve {shlex.quote(server.checkpoint.name)}"
    if server.multi_host:
        gpus = layout.tp * layout.pp
        program = f'mpirun -n {gpus} -H "${{HOSTS:?}}" trtllm-llmapi-launch {program}'
    config = f"'END'\n{json.dumps(_options(server), indent=2)}"
    script = _with_config(config, command(program, values_of(FLAGS, server)))
    if layout.batch_overlap or layout.context_split > 1:
        lacking = "TensorRT-LLM has no switch for batch_overlap or context_parallel as predicted."
        return f"# {lacking}\n{script}"
    return script


def _router_command(disaggregated: bool) -> str:
    if not disaggregated:
        note = "Any balancer that takes the servers in turn will do."
        return f"# {note}\n{SGLANG.router_command(False)}"
    config = f"END\nhostname: 0.0.0.0\nport: {PORTS['serve']}\nbackend: pytorch"
    for key, role in (("context_servers", "prefill"), ("generation_servers", "decode")):
        hosts = f"${{{role.upper()}_HOSTS:?}}"
        config += f"\n{key}:\n  num_instances: $(echo {hosts} | wc -w)"
        config += f"\n  urls: [$(printf '\"%s:{PORTS[role]}\", ' {hosts})]"
    return _with_config(config, 'trtllm-serve disaggregated -c "$config"')


TRTLLM = EngineSpec(
    name="trtllm",
    title="TensorRT-LLM",
    marker="trt",
    version="1.3.0rc26",
    flags=FLAGS + OPTIONS,
    server_command=_server_command,
    router_command=_router_command,
    checked="Options follow NVIDIA's templates for TensorRT-LLM 1.3.0 (aiconfigurator 0.12.0), "
    "not its source.",
    multi_host_note="It spans {hosts} hosts: set HOSTS to them, as first:GPUS,second:GPUS.",
    only_vendor="nvidia",
    lacks=("context_parallel", "batch_overlap"),
    quantizes_on_load=False,
)
