"""What `vllm bench serve` and SGLang's `bench_serving` print, as the JSON that they would save."""

import re
from typing import Any

BANNER = "Serving Benchmark Result"

_ROUNDED_RATE = "request rate configured (rps)"
_KEYS = {
    "successful requests": "completed",
    "failed requests": "failed",
    "backend": "backend",
    "traffic request rate": "request_rate",
    _ROUNDED_RATE: "request_rate",
    "burstiness factor": "burstiness",
    "maximum request concurrency": "max_concurrency",
    "max request concurrency": "max_concurrency",
    "benchmark duration (s)": "duration",
    "total input tokens": "total_input_tokens",
    "total generated tokens": "total_output_tokens",
    "request throughput (req/s)": "request_throughput",
    "output token throughput (tok/s)": "output_throughput",
    "mean ttft (ms)": "mean_ttft_ms",
    "median ttft (ms)": "median_ttft_ms",
    "mean tpot (ms)": "mean_tpot_ms",
    "median tpot (ms)": "median_tpot_ms",
    "mean e2el (ms)": "mean_e2el_ms",
    "mean e2e latency (ms)": "mean_e2e_latency_ms",
}
_ARGUMENTS = {"model": "model_id", "backend": "backend", "num_prompts": "num_prompts"}


def printed_runs(text: str) -> list[dict[str, Any]]:
    """One for each result in a log. The settings of a run are printed before its result, and
    take the place of those of a run that was broken off."""
    runs: list[dict[str, Any]] = [{}]
    for line in map(str.strip, text.split("\n")):
        label, _, value = line.partition(":")
        if label.lower() in _KEYS and value.split():
            key, word = _KEYS[label.lower()], value.split()[0]
            if label.lower() != _ROUNDED_RATE or key not in runs[-1]:
                runs[-1][key] = None if word in ("None", "not") else word
        elif "Namespace(" in line:
            given = dict(re.findall(r"\b(\w+)='?([^',)]*)", line))
            runs[-1] |= {
                key: given[n]
                for n, key in _ARGUMENTS.items()
                if given.get(n) != "None" and n in given
            }
        elif re.fullmatch("={20,}", line) and "completed" in runs[-1]:
            runs.append({})
    return [run for run in runs if "completed" in run]
