"""A script that sends a plan's own traffic to its whole deployment."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sweep.deploy import bash
from sweep.deploy.service import NOT_RUN, Service
from sweep.engines.process import Process, as_words, when
from sweep.engines.server import Template
from sweep.engines.vllm import VLLM
from sweep.execution import interpreter
from sweep.formulas.traffic.request import tokens_to_prefill
from sweep.grids.columns import Columns
from sweep.inputs.parameters import DISAGGREGATED_ONLY, PARAMETERS
from sweep.simulation.simulate import Simulation
from sweep.simulation.workload import drawn_lengths

SCRIPT, REQUESTS = "benchmark.sh", "requests.jsonl"
MIN_REQUESTS, MAX_REQUESTS = 200, 20_000
ROUNDS, MIN_ROUNDS = 10, 2
"""The requests of each user."""
MAX_SECONDS = 1800
"""Of a run at a steady rate."""
SPREAD = 0.2
"""Of equal lengths in a closed loop, whose users would otherwise move in lockstep."""
BLOCKS = 32
"""A listed prompt is made of about this many blocks, each of them shared or its own."""

_HEADING = (f"It needs vLLM {VLLM.version}, whichever engine serves.", NOT_RUN)
_RECORDED = (
    *("model", "gpu", "engine", "weight_dtype", "kv_dtype", "tp", "pp", "expert_parallel"),
    *("attention_dp", "context_parallel", "expert_balancing", "batch_overlap", "serving"),
    *("max_batched_tokens", "max_batch_size", "memory_utilization", "draft_tokens", "replicas"),
    *("input_cv", "output_cv", "prefix_hit_rate", "shared_prefix_tokens", "max_context"),
    *DISAGGREGATED_ONLY,
)

Row = dict[str, Any]


class Listed(NamedTuple):
    """Requests one by one."""

    input_tokens: np.ndarray
    output_tokens: np.ndarray
    arrival: np.ndarray


def files(
    service: Service, columns: Columns, variables: Mapping[str, float], traced: bool
) -> dict[str, str]:
    """For a list of one point. If it is `traced`, requests are sent at the trace's own times."""
    point, server = columns.row(), service.pools[-1].server
    if is_modelled := columns.models_cache.any():
        point["prefix_hit_rate"] = variables["cache_hit_rate"]
    # A router that follows the cache would send one shared prefix to one replica.
    first = service.pools[0]
    caches = first.replicas * first.server.layout.ranks if columns.follows_cache.any() else 1
    flags = {
        "--backend": "openai",
        "--model": server.checkpoint.name,
        "--trust-remote-code": server.checkpoint.runs_own_code,
        "--port": service.port,
        "--percentile-metrics": "ttft,tpot,e2el",
        "--metric-percentiles": when(point["percentile"] > 0, f"{point['percentile']:g}"),
        "--result-filename": "benchmark.json",
        "--ignore-eos": True,
        "--save-result": True,
    }
    load, written = _load(point, variables, service.pools[-1].replicas), {}
    if traced or columns.varying or (is_modelled and caches > 1):
        listed = _traced(columns) if traced else _drawn(columns, load["--num-prompts"])
        block = max(round(point["input_tokens"] / BLOCKS), 16)
        written[REQUESTS] = _lines(point, listed, block, server.capacity.context, caches)
        flags |= {
            "--dataset-name": "timed_trace",
            "--dataset-path": Template(f"${{FOLDER}}/{REQUESTS}"),
            "--timed-trace-chunk-hash-size": block,
            "--no-self-timed": not traced,
        }
        flags |= {"--num-prompts": len(listed.arrival)} if traced else load
    else:
        flags |= _equal(point, server.capacity.context) | load

    recorded = _recorded(service, point) + (["sweep_arrivals=trace"] if traced else [])
    process = Process(("vllm", "bench", "serve", *as_words(flags), "--metadata", *recorded))
    then = "compare it with `sweep simulate`" if traced else "run `sweep validate benchmark.json`"
    lines = [
        f"# Run this where the deployment serves, or add --host. Then {then}.",
        *(
            ["# It sends the predicted hits, and so does not test the cache."]
            if is_modelled
            else []
        ),
        *(['FOLDER=$(dirname "$0")'] if written else []),
        *bash.exec_lines(process, '"$@"'),
    ]
    return {SCRIPT: bash.script(_HEADING, lines), **written}


def _load(point: Row, variables: Mapping[str, float], replicas: int) -> dict[str, Any]:
    """The user's, or else all that the replicas carry. Each user sends several requests. The
    benchmark's users cannot think, so those who do become their rate."""
    users, rate = point["users"], point["request_rate"]
    users = math.ceil(users if users > 0 else variables["concurrency"] * replicas)
    rate = rate if rate > 0 else variables["request_throughput"] * replicas
    count = max(min(ROUNDS * users, MAX_REQUESTS), MIN_ROUNDS * users, MIN_REQUESTS)
    if point["arrivals"] == "closed" and not point["think_time"] > 0:
        return {"--max-concurrency": users, "--num-prompts": count}
    count = min(count, math.ceil(rate * MAX_SECONDS))
    return {"--request-rate": f"{rate:.4g}", "--num-prompts": count}


def _cached(point: Row, prompts: Any) -> np.ndarray:
    """A prefix that many prompts share stands in for the cache's hits."""
    cache = point["prefix_hit_rate"], float(point["shared_prefix_tokens"])
    return np.rint(prompts - interpreter.call(tokens_to_prefill, prompts, *cache)).astype(int)


def _equal(point: Row, context: int) -> dict[str, Any]:
    prompt, output = round(point["input_tokens"]), round(point["output_tokens"])
    prefix, has_room = _cached(point, prompt).item(), (prompt + output) * (1 + SPREAD) < context
    return {
        "--dataset-name": "random",
        "--random-prefix-len": prefix or None,
        "--random-input-len": prompt - prefix,
        "--random-output-len": output,
        "--random-range-ratio": when(point["arrivals"] == "closed" and has_room, SPREAD),
    }


def _traced(columns: Columns) -> Listed:
    simulation = Simulation(columns.scalar(), traced=True, requests=MAX_REQUESTS, busiest=True)
    assert simulation.trace is not None
    rows, arrival = simulation.traced_requests()
    return Listed(
        simulation.trace.input_tokens[rows], simulation.trace.output_tokens[rows], arrival
    )


def _drawn(columns: Columns, count: int) -> Listed:
    return Listed(*drawn_lengths(columns, np.random.default_rng(0), count), np.zeros(count))


def _lines(point: Row, listed: Listed, block: int, context: int, prefixes: int) -> str:
    """Blocks with the same number have the same tokens. No request exceeds the context."""
    outputs = np.clip(listed.output_tokens, 1, context - 1).astype(int)
    prompts = np.clip(listed.input_tokens, 1, context - outputs).astype(int)
    blocks, shared = -(-prompts // block), np.rint(_cached(point, prompts) / block).astype(int)
    starts = np.arange(len(blocks)) % prefixes * blocks.max()  # of each request's shared numbers
    firsts = prefixes * blocks.max() + np.cumsum(blocks) - blocks  # and of its own
    requests = (
        {
            "timestamp": round(float(listed.arrival[n]), 4),
            "input_length": int(prompts[n]),
            "output_length": int(outputs[n]),
            "hash_ids": [
                *range(starts[n], starts[n] + shared[n]),
                *range(firsts[n] + shared[n], firsts[n] + blocks[n]),
            ],
        }
        for n in range(len(prompts))
    )
    return "".join(f"{json.dumps(request)}\n" for request in requests)


def _recorded(service: Service, point: Row) -> list[str]:
    """The set-up, as words that the benchmark stores and `validate` reads back."""
    counts = {f"{pool.server.role}_workers": pool.replicas for pool in service.pools}
    point = point | (counts if service.is_disaggregated else {"replicas": counts["serve_workers"]})
    words = []
    for name in _RECORDED:
        value, is_text = point[name], PARAMETERS[name].is_text
        is_given = bool(value) if is_text else not math.isnan(value)
        if is_given and (service.is_disaggregated or name not in DISAGGREGATED_ONLY):
            words.append(f"sweep_{name}={value if is_text else f'{value:.12g}'}")
    return words
