"""How vLLM's flags and metrics are read."""

from collections.abc import Iterator
from typing import Any

from sweep.engines import reader
from sweep.engines.reader import Doubt, Given, MetricNames, Reader

_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode"}
_KNOWN_CONNECTORS = ("OffloadingConnector", "MultiConnector")
_WITHOUT_A_MODEL = ("ngram", "suffix")


def _ranks(given: Given) -> int:
    return given.count("attention_dp")


def _method(given: Given) -> str:
    return str(given.table("draft_tokens").get("method") or given["--spec-method"] or "")


def _draft_tokens(given: Given) -> float | None:
    if _method(given).startswith(_WITHOUT_A_MODEL):
        return None
    in_table = given.number(f"{given.name('draft_tokens')}.num_speculative_tokens")
    speculates = given.table("draft_tokens") or _method(given)
    return in_table or given.number("--spec-tokens") or (1 if speculates else None)


def _connectors(config: Any) -> Iterator[dict[str, Any]]:
    """One, with those that it holds."""
    if isinstance(config, dict) and config:
        yield config
        extra = config.get("kv_connector_extra_config")
        for inner in extra.get("connectors") or () if isinstance(extra, dict) else ():
            yield from _connectors(inner)


def _offloading(given: Given) -> dict[str, Any]:
    for connector in _connectors(given.table("serving")):
        extra = connector.get("kv_connector_extra_config")
        if connector.get("kv_connector") == "OffloadingConnector" and isinstance(extra, dict):
            return extra
    return {}


def _host_cache(given: Given) -> float | None:
    size = (given.number("host_cache") or 0) * 2**30
    size = size or given.as_number("serving", _offloading(given).get("cpu_bytes_to_use")) or 0
    return size / (given.count("tp") * given.count("pp")) if size else None


def _max_context(given: Given) -> float | None:
    is_auto = given["max_context"] == "auto"
    return None if is_auto else reader.positive(given.number("max_context"))


def _doubts(given: Given) -> list[Doubt]:
    doubts = reader.cache_doubts(given)
    if given.is_off("--enable-chunked-prefill"):
        doubts.append(reader.UNCHUNKED)
    if given.is_off("--async-scheduling"):
        doubts.append(reader.NO_OVERLAP)
    if given["--data-parallel-rank"] is not None:
        doubts.append(Doubt("a command for each rank", reader.LAYOUT))
    if _method(given).startswith(_WITHOUT_A_MODEL):
        doubts.append(reader.other_speculation(_method(given)))
    for connector in _connectors(given.table("serving")):
        name, role = connector.get("kv_connector"), str(connector.get("kv_role"))
        if name not in _KNOWN_CONNECTORS and role not in _ROLES:
            doubts.append(Doubt(f"the connector {name}", ("host_cache",)))
    if _offloading(given).get("secondary_tiers"):
        doubts.append(Doubt("the size of the cache on disk, unless disk_cache gives it"))
    return doubts


def _cache_tokens(labels: dict[str, str], _: float, engines: int) -> float:
    """Older releases give only the blocks, and sum those over the engines of a server."""
    if labels.get("kv_cache_size_tokens", "None") != "None":
        return float(labels["kv_cache_size_tokens"])
    return float(labels["num_gpu_blocks"]) * float(labels["block_size"]) / engines


READER = Reader(
    programs=(
        "vllm serve",
        "vllm.entrypoints.cli.main serve",
        "vllm.entrypoints.openai.api_server",
    ),
    image="vllm-openai",
    model_flag="--model",
    file_flags=("--config",),
    aliases={
        "-tp": "--tensor-parallel-size",
        "-pp": "--pipeline-parallel-size",
        "-dp": "--data-parallel-size",
        "-dpn": "--data-parallel-rank",
        "-dcp": "--decode-context-parallel-size",
        "-pcp": "--prefill-context-parallel-size",
        "-ep": "--enable-expert-parallel",
        "-q": "--quantization",
        "-n": "--nnodes",
        "-r": "--node-rank",
        "-sc": "--speculative-config",
        "-cc": "--compilation-config",
        "--device-memory-utilization": "--gpu-memory-utilization",
    },
    readings={
        "tp": lambda g: g.count("tp") * _ranks(g),
        "ranks": _ranks,
        "attention_dp": lambda g: _ranks(g) > 1,
        "context_parallel": lambda g: g.count("context_parallel") > 1,
        "weight_dtype": lambda g: reader.quantization_dtype(g.text("weight_dtype")),
        "kv_dtype": reader.kv_dtype,
        "max_context": _max_context,
        "max_batch_size": lambda g: reader.for_all_ranks(g.number("max_batch_size"), _ranks(g)),
        "draft_tokens": _draft_tokens,
        "role": lambda g: _ROLES.get(str(g.table("serving").get("kv_role"))),
        "host_cache": _host_cache,
        "prefix_hit_rate": lambda g: 0 if g.is_off("prefix_hit_rate") else None,
    },
    is_follower=lambda g: g.is_on("--headless") or reader.is_above_zero(g["--data-parallel-rank"]),
    unmodelled={
        "--enforce-eager": reader.NO_GRAPHS,
        "--max-cudagraph-capture-size": reader.GRAPH_LIMIT,
        "--cudagraph-capture-sizes": reader.GRAPH_SIZES,
        "--compilation-config": Doubt("its choices of graphs and fusions"),
        "--moe-backend": reader.OTHER_KERNELS,
        "--attention-backend": reader.OTHER_KERNELS,
        "--enable-lora": reader.LORA,
        "--cpu-offload-gb": reader.CPU_WEIGHTS,
        "--kv-cache-memory-bytes": reader.FIXED_CACHE,
        "--num-gpu-blocks-override": reader.FIXED_CACHE,
        "--hf-overrides": reader.OTHER_CONFIG,
        "--prefill-context-parallel-size": reader.OTHER_PARALLELISM,
        "--long-prefill-token-threshold": Doubt("a limit on each prompt's chunk"),
        "--stream-interval": reader.STREAM_INTERVAL,
        "--data-parallel-size-local": Doubt("how ranks lie on hosts", reader.LAYOUT),
    },
    doubts=_doubts,
    graph_limits=("--max-cudagraph-capture-size",),
    replaced={"tp": ("--data-parallel-size",), "draft_tokens": ("--spec-tokens",)},
    metrics=MetricNames(
        prefix="vllm",
        path="/metrics",
        switch="Start it without --disable-log-stats.",
        requests="request_success_total",
        lengths=("request_prompt_tokens", "request_generation_tokens"),
        tpot=(
            "request_time_per_output_token_seconds",
            "time_per_output_token_seconds",
            "inter_token_latency_seconds",
        ),
        hits=(
            ("prompt_tokens_cached_total", "prompt_tokens_total"),
            ("prefix_cache_hits_total", "prefix_cache_queries_total"),
        ),
        cache="cache_config_info",
        cache_tokens=_cache_tokens,
        labels=("gpu_memory_utilization", "cache_dtype"),
        accepted=("spec_decode_num_accepted_tokens_total", "spec_decode_num_drafts_total"),
    ),
)
