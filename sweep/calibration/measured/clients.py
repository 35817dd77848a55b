"""The results of load generators that know nothing of the server but its model."""

import math
from typing import Any

from sweep.calibration.measured.run import Run
from sweep.inputs.documents import figure, section
from sweep.inputs.errors import InputError, place
from sweep.inputs.units import read_quantity


def _server(model: object) -> dict[str, Any]:
    return {"model": model, "engine": None, "tp": None}


def _tpot(latency: float | None, ttft: float | None, output_tokens: float) -> float | None:
    """For tools whose own figure counts the first token, or chunks in place of tokens."""
    return (
        (latency - ttft) / (output_tokens - 1) if latency and ttft and output_tokens > 1 else None
    )


def inference_perf(run: dict[str, Any]) -> Run:
    """The lifecycle metrics of one stage."""
    load, successes = section(run, "load_summary"), section(run, "successes")
    times, rates = section(successes, "latency"), section(successes, "throughput")
    first_token = section(times, "time_to_first_token")
    latency, ttft = figure(section(times, "request_latency"), "mean"), figure(first_token, "mean")
    output_tokens = figure(section(successes, "output_len"), "mean") or 0
    users, rate = figure(load, "concurrency"), figure(load, "requested_rate")
    if not (users or rate):
        raise InputError("load_summary: it states no rate. Give the file of a single stage.")
    return Run(
        _server(None),
        completed=figure(successes, "count") or 0,
        failed=figure(section(run, "failures"), "count") or 0,
        input_tokens=figure(section(successes, "prompt_len"), "mean") or 0,
        output_tokens=output_tokens,
        users=users,
        offered_rate=None if users else rate,
        achieved_rate=figure(rates, "requests_per_sec"),
        mean_ttft=ttft,
        median_ttft=figure(first_token, "median"),
        tpot=_tpot(latency, ttft, output_tokens),
        latency=latency,
        throughput=figure(rates, "output_tokens_per_sec"),
        doubts=() if users else ("it does not say how arrivals were spaced; Poisson is assumed",),
    )


def llmperf(run: dict[str, Any]) -> Run:
    """Its summary."""
    latency = figure(run, "results_end_to_end_latency_s_mean")
    ttft = figure(run, "results_ttft_s_mean")
    output_tokens = figure(run, "results_number_output_tokens_mean") or 0
    return Run(
        _server(run.get("model")),
        completed=figure(run, "results_num_completed_requests") or 0,
        failed=figure(run, "results_number_errors") or 0,
        input_tokens=figure(run, "results_number_input_tokens_mean") or 0,
        output_tokens=output_tokens,
        users=figure(run, "num_concurrent_requests"),
        offered_rate=None,
        achieved_rate=None,
        mean_ttft=ttft,
        median_ttft=figure(run, "results_ttft_s_quantiles_p50"),
        tpot=_tpot(latency, ttft, output_tokens),
        latency=latency,
        throughput=figure(run, "results_mean_output_throughput_token_per_s"),
        doubts=("LLMPerf pauses between requests, so its throughput is below a closed loop's",),
    )


def guidellm(run: dict[str, Any]) -> Run:
    """One of its `benchmarks`. Older releases have `args`, `worker` and the totals at the top."""
    metrics, config = section(run, "metrics"), section(run, "config") or section(run, "args")
    strategy = section(config, "strategy")
    totals = section(metrics, "request_totals") or section(run, "request_totals")
    model = section(config, "backend").get("model") or section(run, "worker").get("backend_model")
    kind = str(strategy.get("type_"))

    def measured(metric: str, statistic: str = "mean") -> float | None:
        scale = 1e-3 if metric.endswith("_ms") else 1
        return figure(section(section(metrics, metric), "successful"), statistic, scale=scale)

    users = {
        "synchronous": 1,
        "concurrent": figure(strategy, "streams"),
        "throughput": figure(strategy, "max_concurrency"),
    }
    return Run(
        _server(model),
        completed=figure(totals, "successful") or 0,
        failed=figure(totals, "errored") or 0,
        input_tokens=measured("prompt_token_count") or 0,
        output_tokens=measured("output_token_count") or 0,
        users=users.get(kind),
        offered_rate=figure(strategy, "rate"),
        achieved_rate=measured("requests_per_second"),
        mean_ttft=measured("time_to_first_token_ms"),
        median_ttft=measured("time_to_first_token_ms", "median"),
        tpot=measured("inter_token_latency_ms"),  # Its time per output token includes the first.
        latency=measured("request_latency"),
        throughput=measured("output_tokens_per_second"),
        pattern=kind,
    )


def aiperf(run: dict[str, Any]) -> Run:
    """Its `profile_export_aiperf.json`."""

    def mean(metric: str) -> float | None:
        return figure(section(run, metric), "avg")

    def seconds(metric: str, statistic: str = "avg") -> float | None:
        with place(metric):
            unit = section(run, metric).get("unit", "ms")
            scale = 1e-9 if unit == "ns" else read_quantity(f"1 {unit}", "s")[0]
            return figure(section(run, metric), statistic, scale=scale)

    # Releases since 0.13 list phases and models; earlier ones have `loadgen` and `endpoint`.
    config = section(run, "input_config")
    phases = [p for p in config.get("phases") or [] if isinstance(p, dict)]
    measured = [
        p
        for p in phases
        if not p.get("exclude_from_results") and "warmup" not in (p.get("kind"), p.get("name"))
    ]
    load = measured[-1] if measured else section(config, "loadgen")
    models = section(config, "models").get("items") or section(config, "endpoint").get(
        "model_names"
    )
    model = models[0] if isinstance(models, list) and models else None
    if not figure(load, "concurrency", "rate", "request_rate"):
        raise InputError(
            "input_config: it states neither a concurrency nor a rate. Measure with one."
        )
    return Run(
        _server(model.get("name") if isinstance(model, dict) else model),
        completed=mean("request_count") or math.inf,
        failed=mean("error_request_count") or 0,
        input_tokens=mean("input_sequence_length") or 0,
        output_tokens=mean("output_sequence_length") or 0,
        users=figure(load, "concurrency"),
        offered_rate=figure(load, "rate", "request_rate"),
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
