"""What each benchmark tool's result file says of a run."""

import math
from typing import Any, NamedTuple

import numpy as np

from sweep.inputs.errors import InputError, as_table, find, place, quote
from sweep.inputs.parameters import PARAMETERS
from sweep.inputs.units import read_quantity
from sweep.inputs.values import read_value

TOOLS = "vllm bench serve, SGLang, AIPerf, GuideLLM or InferenceX"

_DRAFTS_UNKNOWN = "it used speculative decoding. Set that with --draft-tokens"


class Run(NamedTuple):
    """What the tools report. Times are in seconds; None is not measured."""

    settings: dict[str, Any]
    completed: float
    failed: float
    input_tokens: float
    output_tokens: float
    users: float | None
    offered_rate: float | None
    achieved_rate: float | None
    mean_ttft: float | None
    median_ttft: float | None
    tpot: float | None
    latency: float | None
    throughput: float | None
    median_tpot: float | None = None
    pattern: str = "poisson"  # of the arrivals, at a finite rate
    replicas: float = 1  # that shared the load
    doubts: tuple[str, ...] = ()


def _number(table: dict[str, Any], *keys: str, scale: float = 1.0) -> float | None:
    """A positive, finite figure. The tools write 0, null or infinity where there is none."""
    for key in keys:
        try:
            value = float(table.get(key) or 0)
        except (TypeError, ValueError):
            raise InputError(f"{key}: expected a number, not {quote(table[key])}.") from None
        if value < 0:
            raise InputError(f"{key}: {value:g} is negative. Check the file.")
        if 0 < value < math.inf:
            return value * scale
    return None


def _nested(table: dict[str, Any], key: str) -> dict[str, Any]:
    return table[key] if isinstance(table.get(key), dict) else {}


def runs_in(document: dict[str, Any], given: dict[str, Any]) -> list[Run]:
    """The runs of one JSON object. `given` are the parameters that the user supplied."""
    if "total_input_tokens" in document:
        return [_vllm_or_sglang(document)]
    if "input_sequence_length" in document:
        return [_aiperf(document)]
    if "tput_per_gpu" in document:
        return [_inferencex(document, given)]
    if isinstance(document.get("benchmarks"), list):
        return [_guidellm(as_table(run, "GuideLLM's result")) for run in document["benchmarks"]]
    raise InputError(f"not a result of {TOOLS}. Give such a file, or a CSV table.")


def _seconds(run: dict[str, Any], *keys: str) -> float | None:
    """A key that ends in `_ms` is in milliseconds, and the same key without that in seconds."""
    return _number(run, *(f"{key}_ms" for key in keys), scale=1e-3) or _number(run, *keys)


def _latencies(run: dict[str, Any]) -> dict[str, Any]:
    names = {name: _seconds(run, name) for name in ("mean_ttft", "median_ttft", "median_tpot")}
    return names | {
        "tpot": _seconds(run, "mean_tpot"),
        "latency": _seconds(run, "mean_e2el", "mean_e2e_latency"),
    }


def _engine(name: object) -> str | None:
    engines = {"sglang": "sglang", "vllm": "vllm", "trt": "trtllm"}
    return next((engine for key, engine in engines.items() if key in str(name).lower()), None)


def _drafts(drafts: float | None, emitted: float | None) -> dict[str, float]:
    """A step emits 1 + a + ... + a^drafts tokens, which gives the acceptance a."""
    if not drafts:
        return {}
    found = {"draft_tokens": float(round(drafts))}
    if emitted:
        rates = np.linspace(0, 1, 1001)
        lengths = sum(rates**n for n in range(min(round(drafts), 64) + 1))
        found["acceptance_rate"] = round(float(np.interp(emitted, lengths, rates)), 3)
    return found


def _dtype(method: object) -> str | None:
    """Ours, for SGLang's name of a quantisation."""
    parts = {"w4a": "int4", "mxfp4": "mxfp4", "fp4": "nvfp4", "fp8": "fp8", "int8": "int8"}
    parts |= {"awq": "int4", "gptq": "int4"}
    return next((dtype for part, dtype in parts.items() if part in str(method)), None)


def _sglang_server(run: dict[str, Any]) -> tuple[dict[str, Any], float, tuple[str, ...]]:
    """The settings that SGLang records of its server, its whole replicas, and any doubts."""
    server = _nested(run, "server_info")
    server = _nested(server, "server_args") or server
    copies = _number(server, "dp_size") or 1
    ranks = _number(server, "attn_dp_size") or 1
    if server.get("enable_dp_attention"):
        ranks, copies = max(ranks, copies), 1
    chunk = server.get("chunked_prefill_size") != -1 and _number(server, "chunked_prefill_size")
    drafts = server.get("speculative_algorithm") and (
        _number(server, "speculative_num_steps")
        or (_number(server, "speculative_num_draft_tokens") or 1) - 1
    )
    cache = _dtype(server.get("kv_cache_dtype"))
    settings = {
        "model": server.get("model_path"),
        "tp": server.get("tp_size"),
        "pp": server.get("pp_size"),
        "expert_parallel": True if (_number(server, "ep_size") or 1) > 1 else None,
        "attention_dp": bool(server.get("enable_dp_attention")) or ranks > 1 or None,
        "expert_balancing": server.get("enable_eplb") or None,
        "batch_overlap": server.get("enable_two_batch_overlap") or None,
        "kv_dtype": cache if cache == "fp8" else None,
        "weight_dtype": _dtype(server.get("quantization")),
        "max_batched_tokens": chunk * ranks if chunk else None,  # It records one rank's part.
        "max_batch_size": _number(server, "max_running_requests"),
        "memory_utilization": _number(server, "mem_fraction_static"),
    }
    doubts = {
        "its cache was 4-bit, which only a model's config can say": cache not in (None, "fp8"),
        _DRAFTS_UNKNOWN: server.get("speculative_algorithm") and not drafts,
        "its server was one of two pools. Set --serving disaggregated and the prefill flags": (
            server.get("disaggregation_mode") in ("prefill", "decode")
        ),
        "its attention ranks span several GPUs each, and are scored as one for each GPU": (
            1 < ranks < (_number(server, "tp_size") or 1)
        ),
    }
    settings |= _drafts(drafts, _number(run, "accept_length"))
    return settings, copies, tuple(doubt for doubt, holds in doubts.items() if holds)


def _vllm_or_sglang(run: dict[str, Any]) -> Run:
    completed = _number(run, "completed") or 0
    if run.get("request_rate") == "trace":
        raise InputError(
            "request_rate: the run replayed a trace. Measure at a steady rate instead."
        )
    settings, replicas, doubts = _sglang_server(run)
    settings |= {
        "model": run.get("model_id") or settings["model"],
        "engine": _engine(run.get("backend")),
    }
    if steps := _number(run, "spec_decode_num_drafts"):
        drafts = (_number(run, "spec_decode_draft_tokens") or 0) / steps
        settings |= _drafts(drafts, _number(run, "spec_decode_acceptance_length"))
    # The benchmark script of a launch folder records its deployment.
    own = {key.removeprefix("sweep_"): v for key, v in run.items() if key.startswith("sweep_")}
    pattern = "gamma" if (_number(run, "burstiness") or 1) != 1 else "poisson"
    if str(run.get("burstiness")).lower().startswith("inf"):
        pattern = "constant"
    errors = sum(map(bool, run["errors"])) if isinstance(run.get("errors"), list) else 0
    duration = _number(run, "duration")
    unknown = any("spec_decode" in key for key in run) and "draft_tokens" not in settings | own
    return Run(
        settings | own,
        completed,
        failed=max(
            _number(run, "failed") or 0, (_number(run, "num_prompts") or 0) - completed, errors
        ),
        input_tokens=(_number(run, "total_input_tokens") or 0) / (completed or 1),
        output_tokens=(_number(run, "total_output_tokens") or 0) / (completed or 1),
        users=_number(run, "max_concurrency"),
        offered_rate=_number(run, "request_rate", "ramp_up_end_rps"),
        achieved_rate=_number(run, "request_throughput") or (duration and completed / duration),
        throughput=_number(run, "output_throughput"),
        pattern="ramp-up" if run.get("ramp_up_strategy") else pattern,
        replicas=_number(own, "decode_workers") or replicas,
        doubts=doubts + (_DRAFTS_UNKNOWN,) * unknown,
        **_latencies(run),
    )


def _inferencex(run: dict[str, Any], given: dict[str, Any]) -> Run:
    """Its summary of a run, whose throughput counts prompt and output tokens together."""
    if run.get("disagg") or run.get("is_multinode"):
        raise InputError(
            "this summary is of split pools. Give them as a CSV table, with worker counts."
        )
    times, gpus, users = _latencies(run), _number(run, "tp") or 1, _number(run, "conc") or 1
    total, doubts = (_number(run, "tput_per_gpu") or 0) * gpus, []

    def length(name: str, key: str) -> float:
        """Lengths are drawn from 80% to 100% of the nominal one."""
        own = given.get(find(name, given) or "")
        return read_value(PARAMETERS[name], own) if own else 0.9 * (_number(run, key) or 0)

    prompt, output = length("input_tokens", "isl"), length("output_tokens", "osl")
    if not (prompt and output) and times["latency"] and times["tpot"]:
        output = output or 1 + (times["latency"] - (times["mean_ttft"] or 0)) / times["tpot"]
        prompt = prompt or max(total * times["latency"] / users - output, 1)
        doubts.append(
            f"it does not record the lengths, which its rates put at roughly {prompt:,.0f} in and "
            f"{output:,.0f} out. Set their means with --input-tokens and --output-tokens"
        )
    if str(run.get("spec_decoding", "none")).lower() != "none":
        doubts.append("it used speculative decoding. Set that with --draft-tokens")
    gpu = str(run.get("hw", "")).split("-")[0].lower()
    small = "mxfp4" if gpu.startswith("mi") or "gpt-oss" in str(run.get("model")) else "nvfp4"
    settings = {
        "model": run.get("model"),
        "gpu": {"h100": "h100-sxm", "h200": "h200-sxm"}.get(gpu, gpu) or None,
        "engine": _engine(run.get("framework")),
        "tp": gpus,
        "expert_parallel": (_number(run, "ep") or 1) > 1 or None,
        "attention_dp": str(run.get("dp_attention")).lower() == "true" or None,
        "weight_dtype": {"fp4": small}.get(run.get("precision", ""), run.get("precision")),
    }
    produced = (_number(run, "output_tput_per_gpu") or 0) * gpus or total * output / (
        prompt + output or 1
    )
    return Run(
        settings,
        math.inf,
        0,
        prompt,
        output,
        users,
        None,
        None,
        throughput=produced,
        doubts=tuple(doubts),
        **times,
    )


def _guidellm(run: dict[str, Any]) -> Run:
    metrics, config = _nested(run, "metrics"), _nested(run, "config")
    strategy, totals = _nested(config, "strategy"), _nested(metrics, "request_totals")
    kind = str(strategy.get("type_"))

    def figure(metric: str, statistic: str = "mean") -> float | None:
        scale = 1e-3 if metric.endswith("_ms") else 1
        return _number(_nested(_nested(metrics, metric), "successful"), statistic, scale=scale)

    users = {
        "synchronous": 1,
        "concurrent": _number(strategy, "streams"),
        "throughput": _number(strategy, "max_concurrency"),
    }
    return Run(
        {"model": _nested(config, "backend").get("model"), "engine": None, "tp": None},
        completed=_number(totals, "successful") or 0,
        failed=_number(totals, "errored") or 0,
        input_tokens=figure("prompt_token_count") or 0,
        output_tokens=figure("output_token_count") or 0,
        users=users.get(kind),
        offered_rate=_number(strategy, "rate"),
        achieved_rate=figure("requests_per_second"),
        mean_ttft=figure("time_to_first_token_ms"),
        median_ttft=figure("time_to_first_token_ms", "median"),
        tpot=figure("inter_token_latency_ms"),  # Its time per output token includes the first.
        latency=figure("request_latency"),
        throughput=figure("output_tokens_per_second"),
        pattern=kind,
    )


def _aiperf(run: dict[str, Any]) -> Run:
    def mean(metric: str) -> float | None:
        return _number(_nested(run, metric), "avg")

    def seconds(metric: str, statistic: str = "avg") -> float | None:
        with place(metric):
            unit = _nested(run, metric).get("unit", "ms")
            scale = 1e-9 if unit == "ns" else read_quantity(f"1 {unit}", "s")[0]
            return _number(_nested(run, metric), statistic, scale=scale)

    # Releases since 0.13 list phases and models; earlier ones have `loadgen` and `endpoint`.
    config = _nested(run, "input_config")
    phases = [p for p in config.get("phases") or [] if isinstance(p, dict)]
    measured = [
        p
        for p in phases
        if not p.get("exclude_from_results") and "warmup" not in (p.get("kind"), p.get("name"))
    ]
    load = measured[-1] if measured else _nested(config, "loadgen")
    models = _nested(config, "models").get("items") or _nested(config, "endpoint").get(
        "model_names"
    )
    model = models[0] if isinstance(models, list) and models else None
    if not _number(load, "concurrency", "rate", "request_rate"):
        raise InputError(
            "input_config: it states neither a concurrency nor a rate. Measure with one."
        )
    return Run(
        {
            "model": model.get("name") if isinstance(model, dict) else model,
            "engine": None,
            "tp": None,
        },
        completed=mean("request_count") or math.inf,
        failed=mean("error_request_count") or 0,
        input_tokens=mean("input_sequence_length") or 0,
        output_tokens=mean("output_sequence_length") or 0,
        users=_number(load, "concurrency"),
        offered_rate=_number(load, "rate", "request_rate"),
        achieved_rate=mean("request_throughput"),
        mean_ttft=seconds("time_to_first_token"),
        median_ttft=seconds("time_to_first_token", "p50"),
        tpot=seconds("inter_token_latency"),
        latency=seconds("request_latency"),
        throughput=mean("output_token_throughput"),
        pattern=str(
            load.get("arrival_pattern")
            or load.get("request_rate_mode")
            or load.get("type")
            or "poisson"
        ).lower(),
    )
