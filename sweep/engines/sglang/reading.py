"""How SGLang's flags and metrics are read."""

from sweep.engines import reader
from sweep.engines.reader import Doubt, Given, MetricNames, Reader

RUNNING_WITH_DRAFTS, DEFAULT_DRAFT_STEPS = 48, 3
DISK_SIZE = "SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE"


def _ranks(given: Given) -> int:
    """Before 1.0, a switch made ranks of the copies."""
    is_old = given.is_on("--enable-dp-attention")
    return given.count("--dp-size" if is_old else "attention_dp")


def _method(given: Given) -> str:
    return given.text("--speculative-algorithm").upper()


def _draft_tokens(given: Given) -> float | None:
    if _method(given) in ("", "NGRAM"):
        return None
    steps = given.number("draft_tokens") or given.number("--speculative-dspark-block-size")
    return steps or (given.count("--speculative-num-draft-tokens") - 1) or DEFAULT_DRAFT_STEPS


def _max_batch_size(given: Given) -> float | None:
    return given.number("max_batch_size") or (RUNNING_WITH_DRAFTS if _method(given) else None)


def _expert_parallel(given: Given) -> bool:
    is_implied = given.is_on("--moe-a2a-backend") or given.is_on("--enable-ep-moe")
    return is_implied or given.count("expert_parallel") > 1


def _offloads(given: Given) -> bool:
    return given.is_on("--enable-hierarchical-cache")


def _host_cache(given: Given) -> float | None:
    gigabytes = given.number("host_cache")
    return gigabytes * 1e9 if gigabytes and _offloads(given) else None


def _disk_cache(given: Given) -> str | None:
    return given.environment.get(DISK_SIZE) if _offloads(given) and given["disk_cache"] else None


def _doubts(given: Given) -> list[Doubt]:
    doubts = reader.cache_doubts(given)
    if str(given["max_batched_tokens"]) == "-1":
        doubts.append(reader.UNCHUNKED)
    if _method(given) == "NGRAM":
        doubts.append(reader.other_speculation("NGRAM"))
    if str(given["--speculative-eagle-topk"]) not in ("None", "1"):
        doubts.append(Doubt("a tree of drafts, which is taken as a chain", ("draft_tokens",)))
    if _offloads(given) and not given.is_on("host_cache"):
        doubts.append(Doubt("the size of the offload, unless host_cache gives it"))
    if given.is_on("--disable-overlap-schedule") and str(given["pp"]) in ("None", "1"):
        doubts.append(reader.NO_OVERLAP)
    return doubts


READER = Reader(
    programs=("sglang.launch_server", "sglang serve"),
    model_flag="--model-path",
    file_flags=("--config",),
    aliases={
        "--model": "--model-path",
        "--tensor-parallel-size": "--tp-size",
        "--pipeline-parallel-size": "--pp-size",
        "--data-parallel-size": "--dp-size",
        "--attention-data-parallel-size": "--attn-dp-size",
        "--attention-context-parallel-size": "--attn-cp-size",
        "--decode-context-parallel-size": "--dcp-size",
        "--expert-parallel-size": "--ep-size",
        "--ep": "--ep-size",
        "--enable-hicache": "--enable-hierarchical-cache",
        "--speculative-draft-model": "--speculative-draft-model-path",
        "--nccl-init-addr": "--dist-init-addr",
    },
    readings={
        "ranks": _ranks,
        "copies": lambda g: 1 if g.is_on("--enable-dp-attention") else g.count("--dp-size"),
        "attention_dp": lambda g: _ranks(g) > 1,
        "expert_parallel": _expert_parallel,
        "context_parallel": lambda g: g.count("context_parallel") > 1,
        "weight_dtype": lambda g: reader.quantization_dtype(g.text("weight_dtype")),
        "kv_dtype": reader.kv_dtype,
        "max_batch_size": _max_batch_size,
        "max_batched_tokens": lambda g: reader.positive(g.number("max_batched_tokens")),
        "draft_tokens": _draft_tokens,
        "role": lambda g: g["serving"] if g["serving"] in ("prefill", "decode") else None,
        "host_cache": _host_cache,
        "disk_cache": _disk_cache,
        "prefix_hit_rate": lambda g: 0 if g.is_on("--disable-radix-cache") else None,
    },
    is_follower=lambda g: reader.is_above_zero(g["--node-rank"]),
    unmodelled={
        "--disable-cuda-graph": reader.NO_GRAPHS,
        "--disable-decode-cuda-graph": reader.NO_GRAPHS,
        "--cuda-graph-max-bs": reader.GRAPH_LIMIT,
        "--cuda-graph-max-bs-decode": reader.GRAPH_LIMIT,
        "--enable-torch-compile": Doubt("compiled kernels"),
        "--moe-runner-backend": reader.OTHER_KERNELS,
        "--attention-backend": reader.OTHER_KERNELS,
        "--enable-lora": reader.LORA,
        "--lora-paths": reader.LORA,
        "--cpu-offload-gb": reader.CPU_WEIGHTS,
        "--max-total-tokens": reader.FIXED_CACHE,
        "--swa-full-tokens-ratio": Doubt("the share of the cache for windowed layers"),
        "--max-mamba-cache-size": Doubt("the number of recurrent states"),
        "--mamba-full-memory-ratio": Doubt("the share of the cache for recurrent states"),
        "--json-model-override-args": reader.OTHER_CONFIG,
        "--attn-cp-size": reader.OTHER_PARALLELISM,
        "--stream-interval": reader.STREAM_INTERVAL,
    },
    doubts=_doubts,
    graph_limits=("--cuda-graph-max-bs", "--cuda-graph-max-bs-decode"),
    replaced={
        "tp": ("--dp-size", "--enable-dp-attention"),
        "attention_dp": ("--dp-size", "--enable-dp-attention"),
        "expert_parallel": ("--enable-ep-moe", "--moe-a2a-backend"),
        "prefix_hit_rate": ("--disable-radix-cache",),
    },
    metrics=MetricNames(
        prefix="sglang",
        path="/metrics",
        switch="Start it with --enable-metrics.",
        requests="num_requests_total",
        lengths=("prompt_tokens_histogram", "generation_tokens_histogram"),
        tpot=(
            "request_time_per_output_token_seconds",
            "inter_token_latency_seconds",
            "time_per_output_token_seconds",
        ),
        hits=(("cached_tokens_total", "prompt_tokens_total"),),
        cache="max_total_num_tokens",
        cache_tokens=lambda labels, value, samples: value,
        accept_length="spec_accept_length",
    ),
)
