"""What each benchmark tool's result file says of a run."""

import math
from typing import Any

from sweep.calibration.measured.clients import aiperf, guidellm, inference_perf, llmperf
from sweep.calibration.measured.run import Run
from sweep.engines.registry import engine_in
from sweep.engines.sglang.server_info import read_server_info
from sweep.execution.acceptance import acceptance_rate
from sweep.inputs.documents import figure, section
from sweep.inputs.errors import InputError, as_table, find
from sweep.inputs.parameters import PARAMETERS
from sweep.inputs.values import read_value

TOOLS = "vllm bench serve, SGLang, AIPerf, GuideLLM, inference-perf, LLMPerf or InferenceX"

_DRAFTS_UNKNOWN = "it used speculative decoding. Set that with --draft-tokens"


def runs_in(document: dict[str, Any], given: dict[str, Any]) -> list[Run]:
    """The runs of one JSON object. `given` are the parameters that the user supplied."""
    if "total_input_tokens" in document:
        return [_vllm_or_sglang(document)]
    if "input_sequence_length" in document:
        return [aiperf(document)]
    if "tput_per_gpu" in document:
        return [_inferencex(document, given)]
    if "load_summary" in document:
        return [inference_perf(document)]
    if "results_ttft_s_mean" in document:
        return [llmperf(document)]
    if isinstance(document.get("benchmarks"), list):
        return [guidellm(as_table(run, "GuideLLM's result")) for run in document["benchmarks"]]
    raise InputError(f"not a result of {TOOLS}. Give such a file, or a CSV table.")


def _seconds(run: dict[str, Any], *keys: str) -> float | None:
    """A key that ends in `_ms` is in milliseconds, and the same key without that in seconds."""
    return figure(run, *(f"{key}_ms" for key in keys), scale=1e-3) or figure(run, *keys)


def _latencies(run: dict[str, Any]) -> dict[str, Any]:
    names = {name: _seconds(run, name) for name in ("mean_ttft", "median_ttft", "median_tpot")}
    return names | {
        "tpot": _seconds(run, "mean_tpot"),
        "latency": _seconds(run, "mean_e2el", "mean_e2e_latency"),
    }


def _drafts(drafts: float | None, emitted: float | None) -> dict[str, float]:
    """The acceptance rate is that at which a step emits as many tokens as were measured."""
    if not drafts:
        return {}
    found = {"draft_tokens": float(round(drafts))}
    if emitted:
        found["acceptance_rate"] = acceptance_rate(found["draft_tokens"], emitted)
    return found


def _vllm_or_sglang(run: dict[str, Any]) -> Run:
    completed = figure(run, "completed") or 0
    if "trace" in (run.get("request_rate"), run.get("sweep_arrivals")):
        raise InputError(
            "request_rate: the run replayed a trace. Measure at a steady rate instead."
        )
    server = read_server_info(section(run, "server_info"))
    settings = server.settings | _drafts(server.draft_tokens, figure(run, "accept_length"))
    settings |= {
        "model": run.get("model_id") or settings["model"],
        "engine": engine_in(run.get("backend")),
    }
    if server.replicas > 1:
        settings["replicas"] = server.replicas
    if steps := figure(run, "spec_decode_num_drafts"):
        drafts = (figure(run, "spec_decode_draft_tokens") or 0) / steps
        settings |= _drafts(drafts, figure(run, "spec_decode_acceptance_length"))
    # The benchmark script of a launch folder records its deployment.
    own = {key.removeprefix("sweep_"): v for key, v in run.items() if key.startswith("sweep_")}
    pattern = "gamma" if (figure(run, "burstiness") or 1) != 1 else "poisson"
    if str(run.get("burstiness")).lower().startswith("inf"):
        pattern = "constant"
    errors = sum(map(bool, run["errors"])) if isinstance(run.get("errors"), list) else 0
    duration = figure(run, "duration")
    doubts = server.doubts
    speculates = server.speculates or any("spec_decode" in key for key in run)
    if speculates and "draft_tokens" not in settings | own:
        doubts.append(_DRAFTS_UNKNOWN)
    return Run(
        settings | own,
        completed,
        failed=max(
            figure(run, "failed") or 0, (figure(run, "num_prompts") or 0) - completed, errors
        ),
        input_tokens=(figure(run, "total_input_tokens") or 0) / (completed or 1),
        output_tokens=(figure(run, "total_output_tokens") or 0) / (completed or 1),
        users=figure(run, "max_concurrency"),
        offered_rate=figure(run, "request_rate", "ramp_up_end_rps"),
        achieved_rate=figure(run, "request_throughput") or (duration and completed / duration),
        throughput=figure(run, "output_throughput"),
        pattern="ramp-up" if run.get("ramp_up_strategy") else pattern,
        doubts=tuple(doubts),
        **_latencies(run),
    )


def _inferencex(run: dict[str, Any], given: dict[str, Any]) -> Run:
    """Its summary of a run, whose throughput counts prompt and output tokens together."""
    if run.get("disagg") or run.get("is_multinode"):
        raise InputError(
            "this summary is of disaggregated serving. Give it as a CSV table, with worker counts."
        )
    times, gpus, users = _latencies(run), figure(run, "tp") or 1, figure(run, "conc") or 1
    total, doubts = (figure(run, "tput_per_gpu") or 0) * gpus, []

    def length(name: str, key: str) -> float:
        """Lengths are drawn from 80% to 100% of the nominal one."""
        own = given.get(find(name, given) or "")
        return read_value(PARAMETERS[name], own) if own else 0.9 * (figure(run, key) or 0)

    prompt, output = length("input_tokens", "isl"), length("output_tokens", "osl")
    if not (prompt and output) and times["latency"] and times["tpot"]:
        output = output or 1 + (times["latency"] - (times["mean_ttft"] or 0)) / times["tpot"]
        prompt = prompt or max(total * times["latency"] / users - output, 1)
        doubts.append(
            f"it does not record the lengths, which its rates put at roughly {prompt:,.0f} in and "
            f"{output:,.0f} out. Set their means with --input-tokens and --output-tokens"
        )
    if str(run.get("spec_decoding", "none")).lower() != "none":
        doubts.append(_DRAFTS_UNKNOWN)
    gpu = str(run.get("hw", "")).split("-")[0].lower()
    small = "mxfp4" if gpu.startswith("mi") or "gpt-oss" in str(run.get("model")) else "nvfp4"
    settings = {
        "model": run.get("model"),
        "gpu": {"h100": "h100-sxm", "h200": "h200-sxm"}.get(gpu, gpu) or None,
        "engine": engine_in(run.get("framework")),
        "tp": gpus,
        "expert_parallel": (figure(run, "ep") or 1) > 1 or None,
        "attention_dp": str(run.get("dp_attention")).lower() == "true" or None,
        "weight_dtype": {"fp4": small}.get(run.get("precision", ""), run.get("precision")),
    }
    produced = (figure(run, "output_tput_per_gpu") or 0) * gpus or total * output / (
        prompt + output or 1
    )
    return Run(
        settings,
        completed=math.inf,
        failed=0,
        input_tokens=prompt,
        output_tokens=output,
        users=users,
        offered_rate=None,
        achieved_rate=None,
        throughput=produced,
        doubts=tuple(doubts),
        **times,
    )
