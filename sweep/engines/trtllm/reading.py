"""How TensorRT-LLM's options and metrics are read."""

from sweep.engines import reader
from sweep.engines.reader import Doubt, Given, MetricNames, Reader

BLOCK_TOKENS = 32
_BLOCK_REUSE = "kv_cache_config.enable_block_reuse"
_FREE_SHARE = "--kv_cache_free_gpu_memory_fraction"


def _ranks(given: Given) -> int:
    return given.count("tp") if given.is_on("attention_dp") else 1


def _is_ngram(given: Given) -> bool:
    return str(given.table("draft_tokens").get("decoding_type")).lower() == "ngram"


def _draft_tokens(given: Given) -> float | None:
    if not given.table("draft_tokens") or _is_ngram(given):
        return None
    keys = (f"speculative_config.{key}" for key in ("max_draft_len", "num_nextn_predict_layers"))
    return next(filter(None, map(given.number, keys)), 1)


def _role(given: Given) -> str | None:
    """A prefill server must run without the overlap scheduler."""
    if not given.table("serving"):
        return None
    return "prefill" if given.is_on("disable_overlap_scheduler") else "decode"


def _doubts(given: Given) -> list[Doubt]:
    doubts = reader.cache_doubts(given)
    if not given.is_on("enable_chunked_prefill"):
        doubts.append(reader.UNCHUNKED)
    if _is_ngram(given):
        doubts.append(reader.other_speculation("NGram"))
    if given["--backend"] not in (None, "pytorch"):
        doubts.append(Doubt("a back end other than PyTorch"))
    return doubts


READER = Reader(
    programs=("trtllm-serve serve", "trtllm-serve"),
    model_flag="--model",
    file_flags=("--extra_llm_api_options", "--config"),
    file_overrides=True,
    aliases={
        "tensor_parallel_size": "--tp_size",
        "pipeline_parallel_size": "--pp_size",
        "moe_expert_parallel_size": "--ep_size",
        "--free_gpu_memory_fraction": _FREE_SHARE,
    },
    readings={
        "ranks": _ranks,
        "expert_parallel": lambda g: g.count("expert_parallel") > 1,
        "kv_dtype": reader.kv_dtype,
        "max_batch_size": lambda g: reader.for_all_ranks(g.number("max_batch_size"), _ranks(g)),
        "memory_utilization": lambda g: None,
        "free_share": lambda g: g.number("memory_utilization") or g.number(_FREE_SHARE),
        "draft_tokens": _draft_tokens,
        "role": _role,
        "prefix_hit_rate": lambda g: 0 if g.is_off(_BLOCK_REUSE) else None,
    },
    is_follower=lambda g: False,
    unmodelled={
        "kv_cache_config.max_tokens": reader.FIXED_CACHE,
        "kv_cache_config.tokens_per_block": Doubt(
            f"the size of a block; the metrics' are taken to have {BLOCK_TOKENS} tokens"
        ),
        "cuda_graph_config.batch_sizes": reader.GRAPH_SIZES,
        "lora_config": reader.LORA,
        "stream_interval": reader.STREAM_INTERVAL,
    },
    doubts=_doubts,
    replaced={
        "memory_utilization": (_FREE_SHARE,),
        "draft_tokens": ("speculative_config.num_nextn_predict_layers",),
        "prefix_hit_rate": (_BLOCK_REUSE,),
    },
    metrics=MetricNames(
        prefix="trtllm",
        path="/prometheus/metrics",
        switch="Set return_perf_metrics in its options, and read /prometheus/metrics.",
        requests="request_success_total",
        lengths=("", ""),
        tpot=("time_per_output_token_seconds",),
        hits=(),
        cache="kv_cache_max_blocks",
        cache_tokens=lambda labels, value, samples: value * BLOCK_TOKENS,
    ),
)
