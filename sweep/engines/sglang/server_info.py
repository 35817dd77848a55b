"""What SGLang's benchmark records of the server that it measured."""

from typing import Any, NamedTuple

from sweep.engines.process import when
from sweep.engines.reader import quantization_dtype
from sweep.inputs.documents import figure, section


class ServerInfo(NamedTuple):
    """The same, in our terms."""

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
    kv_dtype = quantization_dtype(arguments.get("kv_cache_dtype"))
    settings = {
        "model": arguments.get("model_path"),
        "tp": arguments.get("tp_size"),
        "pp": arguments.get("pp_size"),
        "expert_parallel": when((figure(arguments, "ep_size") or 1) > 1, True),
        "attention_dp": when(arguments.get("enable_dp_attention") or ranks > 1, True),
        "expert_balancing": arguments.get("enable_eplb") or None,
        "batch_overlap": arguments.get("enable_two_batch_overlap") or None,
        "kv_dtype": when(kv_dtype == "fp8", kv_dtype),
        "weight_dtype": quantization_dtype(arguments.get("quantization")),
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
    if str(arguments.get("speculative_algorithm")).upper() == "NGRAM":
        doubts.append("it drafted by n-grams, which are not modelled")
    speculates = bool(arguments.get("speculative_algorithm"))
    drafts = figure(arguments, "speculative_num_steps")
    drafts = drafts or (figure(arguments, "speculative_num_draft_tokens") or 1) - 1
    return ServerInfo(settings, replicas, speculates, when(speculates, drafts), doubts)
