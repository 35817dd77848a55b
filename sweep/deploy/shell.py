"""The scripts of one deployment: its servers, their router and a benchmark."""

import math
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sweep.deploy.servers import servers
from sweep.engines.commands import command, when
from sweep.engines.registry import engine_spec
from sweep.engines.server import PORTS, Server
from sweep.execution import interpreter
from sweep.formulas.traffic.request import tokens_to_prefill
from sweep.grids.columns import Columns
from sweep.inputs.errors import InputError, listing, place
from sweep.inputs.outputs import check_writable, replacing
from sweep.inputs.parameters import DISAGGREGATED_ONLY, PARAMETERS

NOT_RUN = "This has not been run on a GPU."
_RECORDED = (
    *("model", "gpu", "engine", "weight_dtype", "kv_dtype", "tp", "pp", "expert_parallel"),
    *("attention_dp", "context_parallel", "expert_balancing", "batch_overlap", "serving"),
    *("max_batched_tokens", "memory_utilization", "draft_tokens", *DISAGGREGATED_ONLY),
)


def _server_script(server: Server) -> str:
    engine, notes = engine_spec(server.engine), list(server.notes)
    if server.role != "serve":
        notes.insert(0, f"A {server.role} replica.")
    if server.multi_host:
        notes.append(engine.multi_host_note.format(hosts=server.layout.hosts))
    return "\n".join([*(f"# {note}" for note in notes), engine.server_command(server)])


def _router_script(pools: list[Server]) -> str:
    names = " and ".join(f"{server.role.upper()}_HOSTS" for server in pools)
    note = f"# The router. Set {names} to each replica's first host, separated by spaces."
    return f"{note}\n{engine_spec(pools[0].engine).router_command(len(pools) > 1)}"


def as_command(pools: list[Server]) -> str:
    """Comments on what flags cannot say, each server's command, and the router's if needed."""
    parts = [_server_script(server) for server in pools]
    if len(pools) > 1:
        parts.append(_router_script(pools))
    return f"# {engine_spec(pools[0].engine).checked} {NOT_RUN}\n" + "\n\n".join(parts)


def _recorded(point: dict[str, Any], disaggregated: bool) -> list[str]:
    """The set-up, as words that the benchmark stores and `validate` reads back."""
    words = []
    for name in _RECORDED:
        value, is_text = point[name], PARAMETERS[name].is_text
        is_given = bool(value) if is_text else not math.isnan(value)
        if is_given and (disaggregated or name not in DISAGGREGATED_ONLY):
            words.append(shlex.quote(f"sweep_{name}={value if is_text else f'{value:.12g}'}"))
    return words


def _benchmark(point: dict[str, Any], pools: list[Server], variables: dict[str, float]) -> str:
    """It loads one replica, or both pools."""
    disaggregated, closed = len(pools) > 1, point["arrivals"] == "closed"
    decoders = point["decode_workers"] if disaggregated and point["decode_workers"] > 0 else 1
    users = math.ceil(variables["concurrency"] * decoders)
    # One prefix that all prompts share stands in for the cache's hits.
    prompt, recorded = round(point["input_tokens"]), _recorded(point, disaggregated)
    cache = point["prefix_hit_rate"], float(point["shared_prefix_tokens"])
    prefix = prompt - round(float(interpreter.call_once(tokens_to_prefill, prompt, *cache)))
    if prefix:
        recorded.append(f"sweep_shared_prefix_tokens={prefix}")
    flags = {
        "--backend": "openai",
        "--model": pools[0].checkpoint.name,
        "--port": PORTS["serve"],
        "--dataset-name": "random",
        "--random-prefix-len": prefix or None,
        "--random-input-len": prompt - prefix,
        "--random-output-len": round(point["output_tokens"]),
        "--random-range-ratio": 0.2,
        "--request-rate": when(not closed, f"{variables['request_throughput'] * decoders:.4g}"),
        "--max-concurrency": when(closed, users),
        "--num-prompts": max(10 * users, 200),
        "--percentile-metrics": "ttft,tpot,e2el",
        "--result-filename": "benchmark.json",
        "--ignore-eos": True,
        "--save-result": True,
    }
    where = "the router's host" if disaggregated else "one replica's first host"
    line = f"{command('vllm bench serve', flags)} --metadata {' '.join(recorded)}"
    return f"# Run this on {where}, and then: sweep validate benchmark.json\n{line}"


def scripts(columns: Columns, variables: dict[str, float]) -> dict[str, str]:
    """The files of a list of one point, by name."""
    (pools,), point, files = servers(columns), columns.row(), {}
    for server in pools:
        lines, prefills = [], server.role == "prefill"
        count = variables.get("prefill_replicas" if prefills else "replicas", math.nan)
        count = count if count > 0 else point.get(f"{server.role}_workers", 1)
        if count > 1:
            lines.append(f"# Start {count:.0f} of these, each on hosts or GPUs of its own.")
        if prefills and point["prefill_gpu"]:
            lines.append(f"# This pool runs on {point['prefill_gpu']!a}.")
        files[f"{server.role}.sh"] = "\n".join([*lines, _server_script(server)])
    if len(pools) > 1 or variables.get("replicas", 1) > 1:
        files["router.sh"] = _router_script(pools)
    files["benchmark.sh"] = _benchmark(point, pools, variables)
    checked = engine_spec(pools[0].engine).checked
    head = f"#!/usr/bin/env bash\n# {checked}\n# {NOT_RUN}\nset -euo pipefail\n"
    return {name: f"{head}\n{text}\n" for name, text in files.items()}


def refuse_foreign(folder: Path) -> None:
    """Before a search: scripts that no plan wrote are sure to differ from this one's."""
    _refuse(folder, lambda path: NOT_RUN.encode() in path.read_bytes())


def refuse_existing(folder: Path, files: dict[str, str]) -> None:
    """A script that is there and differs may have been edited, or be another deployment's."""
    _refuse(folder, lambda path: path.read_bytes() == files.get(path.name, "").encode())


def _refuse(folder: Path, may_stay: Callable[[Path], bool]) -> None:
    with place("launch"):
        check_writable(folder / "serve.sh")
        paths = [folder / f"{name}.sh" for name in (*PORTS, "router", "benchmark")]
        if others := [p.name for p in paths if p.exists() and not (p.is_file() and may_stay(p))]:
            raise InputError(
                f"{folder} already has another {listing(others)}. Remove those, or name another "
                "folder."
            )


def write_scripts(folder: Path, files: dict[str, str]) -> None:
    """Write them all, or none."""
    refuse_existing(folder, files)
    for name, text in files.items():
        with replacing(folder / name) as scratch:
            scratch.write_bytes(text.encode())
            scratch.chmod(scratch.stat().st_mode | 0o100)
