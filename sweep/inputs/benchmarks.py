"""The result files of `vllm bench serve`, SGLang and AIPerf, as rows of measurements."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from sweep.inputs.errors import InputError, as_table, place, quote, warn
from sweep.inputs.files import parse_json
from sweep.inputs.units import read_quantity

SMALLEST_CAP = 256
"""No engine's default `max_batch_size` is below this, so a smaller burst runs all at once."""


class _Run(NamedTuple):
    """What all three tools report. Times are in seconds; None is not measured."""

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


def read_benchmarks(text: str, path: Path) -> list[dict[str, Any]]:
    """One row for each run in a file of one JSON document, or of one on each line."""
    with place(path):
        try:
            document = parse_json(text)
            runs = document if isinstance(document, list) else [document]
        except InputError:
            lines = [line for line in text.split("\n") if line.strip()]
            if not all(line.lstrip().startswith("{") for line in lines):
                raise
            runs = []
            for number, line in enumerate(lines, start=1):
                with place(f"run {number}"):
                    runs.append(parse_json(line))
    rows = []
    for number, run in enumerate(runs, start=1):
        where = f"{path}: run {number}" if len(runs) > 1 else str(path)
        with place(where):
            run = as_table(run, "the result of vllm bench serve, SGLang or AIPerf")
            if "total_input_tokens" in run:
                rows.append(_row(_vllm_or_sglang(run), where))
            elif "input_sequence_length" in run:
                rows.append(_row(_aiperf(run), where))
            else:
                raise InputError(
                    "not a result of vllm bench serve, SGLang or AIPerf: it has neither "
                    "total_input_tokens nor input_sequence_length. "
                    "Give such a file, or a CSV table."
                )
    return rows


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


def _vllm_or_sglang(run: dict[str, Any]) -> _Run:
    server = _nested(run, "server_info")
    server = _nested(server, "server_args") or server
    backend = str(run.get("backend", "")).strip().lower()
    engines = {"sglang": "sglang", "vllm": "vllm", "trt": "trtllm"}
    completed = _number(run, "completed") or 0
    if run.get("request_rate") == "trace":
        raise InputError(
            "request_rate: the run replayed a trace. Measure at a steady rate instead."
        )
    settings = {
        "model": run.get("model_id") or server.get("model_path"),
        "engine": next((name for key, name in engines.items() if backend.startswith(key)), None),
        "tp": server.get("tp_size"),
        "pp": server.get("pp_size"),
        "expert_parallel": True if (_number(server, "ep_size") or 1) > 1 else None,
        "attention_dp": server.get("enable_dp_attention") or None,
        "kv_dtype": "fp8" if str(server.get("kv_cache_dtype")).startswith("fp8") else None,
        "weight_dtype": "fp8" if server.get("quantization") == "fp8" else None,
    }
    errors = sum(map(bool, run["errors"])) if isinstance(run.get("errors"), list) else 0
    return _Run(
        settings,
        completed,
        failed=max(
            _number(run, "failed") or 0, (_number(run, "num_prompts") or 0) - completed, errors
        ),
        input_tokens=(_number(run, "total_input_tokens") or 0) / (completed or 1),
        output_tokens=(_number(run, "total_output_tokens") or 0) / (completed or 1),
        users=_number(run, "max_concurrency"),
        offered_rate=_number(run, "request_rate"),
        achieved_rate=_number(run, "request_throughput"),
        mean_ttft=_number(run, "mean_ttft_ms", scale=1e-3),
        median_ttft=_number(run, "median_ttft_ms", scale=1e-3),
        tpot=_number(run, "mean_tpot_ms", scale=1e-3),
        latency=_number(run, "mean_e2el_ms", "mean_e2e_latency_ms", scale=1e-3),
        throughput=_number(run, "output_throughput"),
    )


def _aiperf(run: dict[str, Any]) -> _Run:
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
    return _Run(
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
    )


def _row(run: _Run, where: str) -> dict[str, Any]:
    if not (run.completed and run.input_tokens and run.output_tokens):
        raise InputError("no request completed, so there is nothing to compare. Repeat the run.")
    if run.failed:
        warn(
            f"{where}: {run.failed:,.0f} requests failed, so its figures may look better "
            "than they are."
        )
    # A closed loop opens with a burst, which inflates the mean TTFT but not the median.
    load: dict[str, Any] = {
        "arrivals": "closed",
        "batch_size": run.users and min(run.users, run.completed),
    }
    ttft = run.median_ttft or run.mean_ttft
    if run.offered_rate:
        load, ttft = (
            {"arrivals": "poisson", "batch_size": _mean_batch(run, where)},
            run.mean_ttft or ttft,
        )
    elif not run.users:  # All were sent at once, so the TTFT is time spent in that queue.
        load["batch_size"], ttft = run.completed if run.completed < SMALLEST_CAP else "max", None
    return {
        "source": where,
        **run.settings,
        **load,
        "input_tokens": max(round(run.input_tokens), 1),
        "output_tokens": max(round(run.output_tokens), 1),
        "measured_ttft": ttft,
        "measured_tpot": run.tpot,
        "measured_throughput": run.throughput,
    }


def _mean_batch(run: _Run, where: str) -> float:
    """Little's law: the rate times the latency."""
    assert run.offered_rate
    ttft, rate = run.mean_ttft or run.median_ttft, run.offered_rate
    latency = run.latency or (ttft and run.tpot and ttft + (run.output_tokens - 1) * run.tpot)
    if not latency:
        raise InputError(
            "a run at a finite rate needs its mean latency, or TTFT and TPOT. Measure those."
        )
    if run.achieved_rate and run.achieved_rate < 0.8 * rate:
        warn(
            f"{where}: it completed {run.achieved_rate:.3g} of the {rate:g} requests/s offered, so "
            "it was short or overloaded. The completed rate is used."
        )
        rate = run.achieved_rate
    return round(min(rate * latency, run.users or math.inf), 3)
