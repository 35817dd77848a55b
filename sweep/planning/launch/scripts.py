"""The scripts of one deployment: its servers, their router and a benchmark."""

import math
import shlex
from pathlib import Path
from typing import Any

from sweep.inputs.columns import Columns
from sweep.inputs.errors import InputError, listing
from sweep.inputs.files import check_writable, replacing
from sweep.inputs.parameters import LENGTHS, PARAMETERS, SPLIT_ONLY
from sweep.planning.launch.engines import DIALECTS, PORTS, command
from sweep.planning.launch.servers import Server, servers

NOT_RUN = "This has not been run on a GPU."
_RECORDED = (
    *("model", "gpu", "engine", "weight_dtype", "kv_dtype", "tp", "pp", "expert_parallel"),
    *("attention_dp", "context_parallel", "expert_balancing", "batch_overlap", "serving"),
    *("max_batched_tokens", "memory_utilization", "draft_tokens", *SPLIT_ONLY),
)


def _server_script(server: Server) -> str:
    notes = list(server.notes)
    if server.role != "serve":
        notes.insert(0, f"A {server.role} replica.")
    if server.hosts > 1 and server.engine == "trtllm":
        notes.append(
            f"It spans {server.hosts} hosts: set HOSTS to them, as first:GPUS,second:GPUS."
        )
    elif server.hosts > 1:
        notes.append(
            f"Run this on each of its {server.hosts} hosts, with NODE_RANK from 0 and HEAD_HOST "
            "the first one."
        )
    return "\n".join([*(f"# {note}" for note in notes), DIALECTS[server.engine].server(server)])


def _router_script(pools: list[Server]) -> str:
    names = " and ".join(f"{server.role.upper()}_HOSTS" for server in pools)
    note = f"# The router. Set {names} to each replica's first host, separated by spaces."
    return f"{note}\n{DIALECTS[pools[0].engine].router(len(pools) > 1)}"


def as_command(pools: list[Server]) -> str:
    """Comments on what flags cannot say, each server's command, and the router's if needed."""
    parts = [*map(_server_script, pools), *[_router_script(pools)] * (len(pools) > 1)]
    return f"# {DIALECTS[pools[0].engine].checked} {NOT_RUN}\n" + "\n\n".join(parts)


def _benchmark(point: dict[str, Any], pools: list[Server], variables: dict[str, float]) -> str:
    """It loads one replica, or both pools, and records the set-up for `validate`."""
    split = len(pools) > 1
    decoders = point["decode_workers"] if split and point["decode_workers"] > 0 else 1
    users = math.ceil(variables["concurrency"] * decoders)
    random = point["arrivals"] != "closed"
    recorded = []
    for name in _RECORDED:
        value = point[name]
        if value == value and value != "" and (split or name not in SPLIT_ONLY):
            text = value if PARAMETERS[name].is_text else f"{value:.12g}"
            recorded.append(shlex.quote(f"sweep_{name}={text}"))
    prompt, output = (round(point[name]) for name in LENGTHS[:2])
    # One prefix that all prompts share stands in for the cache's hits.
    cached = max(point["prefix_hit_rate"] * prompt, point["shared_prefix_tokens"])
    if prefix := min(round(cached), prompt - 1):
        recorded.append(f"sweep_shared_prefix_tokens={prefix}")
    flags = {
        "backend": "openai",
        "model": pools[0].model,
        "port": PORTS["serve"],
        "dataset-name": "random",
        "random-prefix-len": prefix > 0 and prefix,
        "random-input-len": prompt - prefix,
        "random-output-len": output,
        "random-range-ratio": 0.2,
        "request-rate": random and f"{variables['request_throughput'] * decoders:.4g}",
        "max-concurrency": not random and users,
        "num-prompts": max(10 * users, 200),
        "percentile-metrics": "ttft,tpot,e2el",
        "result-filename": "benchmark.json",
        "ignore-eos": True,
        "save-result": True,
    }
    where = "the router's host" if split else "one replica's first host"
    line = f"{command('vllm bench serve', flags)} --metadata {' '.join(recorded)}"
    return f"# Run this on {where}, and then: sweep validate benchmark.json\n{line}"


def scripts(columns: Columns, variables: dict[str, float]) -> dict[str, str]:
    """The files of a list of one point, by name."""
    (pools,) = servers(columns)
    counts = {"prefill": "prefill_replicas"}
    files = {}
    for server in pools:
        count = variables.get(counts.get(server.role, "replicas"), math.nan)
        count = count if count > 0 else columns.row().get(f"{server.role}_workers", 1)
        start = f"# Start {count:.0f} of these, each on hosts or GPUs of its own.\n" * (count > 1)
        if server.role == "prefill" and (gpu := columns.row()["prefill_gpu"]):
            start += f"# This pool runs on {gpu!a}.\n"
        files[f"{server.role}.sh"] = start + _server_script(server)
    if len(pools) > 1 or variables.get("replicas", 1) > 1:
        files["router.sh"] = _router_script(pools)
    files["benchmark.sh"] = _benchmark(columns.row(), pools, variables)
    checked = DIALECTS[pools[0].engine].checked
    head = f"#!/usr/bin/env bash\n# {checked}\n# {NOT_RUN}\nset -euo pipefail\n"
    return {name: f"{head}\n{text}\n" for name, text in files.items()}


def refuse_existing(folder: Path, files: dict[str, str]) -> None:
    """A script that is there and differs may have been edited, or be another deployment's."""
    check_writable(folder / "serve.sh")
    paths = [folder / f"{name}.sh" for name in (*PORTS, "router", "benchmark")]
    differing = [
        p.name
        for p in paths
        if p.exists() and not (p.is_file() and p.read_bytes() == files.get(p.name, "").encode())
    ]
    if differing:
        raise InputError(
            f"launch: {folder} already has another {listing(differing)}. "
            "Remove those, or name another folder."
        )


def write_scripts(folder: Path, files: dict[str, str]) -> None:
    """Write them all, or none."""
    refuse_existing(folder, files)
    for name, text in files.items():
        with replacing(folder / name) as scratch:
            scratch.write_bytes(text.encode())
            scratch.chmod(scratch.stat().st_mode | 0o100)
