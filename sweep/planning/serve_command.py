"""The `vllm serve` command that matches a point."""

import json
import math
import shlex
from typing import Any

from sweep.inputs.columns import Columns


def serve_command(columns: Columns, variables: dict[str, float]) -> str:
    """Comments on what the flags cannot say, then the command. Empty if the point cannot run."""
    if math.isnan(variables["tpot"]):
        return ""
    point: dict[str, Any] = {name: values.item() for name, values in columns.values.items()}
    model, gpu = columns.definitions.models[point["model"]], columns.definitions.gpus[point["gpu"]]
    engine = columns.definitions.engines[point["engine"]]
    limits = {
        name: point[name] if point.get(name, math.nan) > 0 else v
        for name, v in engine.on(gpu).items()
    }
    ranks = point["tp"] if point["attention_dp"] else 1
    # With random arrivals the batch is a mean, and the server needs room above it.
    sequences = math.ceil(variables["concurrency"] / ranks / point["pp"])
    if point["arrivals"] == "poisson":
        sequences = max(sequences, min(limits["max_batch_size"], limits["max_batched_tokens"]))

    flags: dict[str, object] = {
        "data-parallel-size" if ranks > 1 else "tensor-parallel-size": int(point["tp"]),
        "pipeline-parallel-size": point["pp"] > 1 and int(point["pp"]),
        "enable-expert-parallel": bool(point["expert_parallel"]),
        "dtype": {"bf16": "bfloat16", "fp16": "float16"}.get(point["weight_dtype"], False),
        "kv-cache-dtype": point["kv_dtype"] == "fp8" and "fp8",
        "max-model-len": int(point["input_tokens"] + point["output_tokens"]),
        "max-num-seqs": int(sequences),
        "max-num-batched-tokens": int(max(limits["max_batched_tokens"], sequences)),
        "gpu-memory-utilization": min(limits["memory_utilization"], 0.95),
        "enable-prefix-caching": point["prefix_hit_rate"] > 0,
    }
    notes = []
    stored = model.precision(point["weight_dtype"])
    if stored.converted and stored.main.dtype == "fp8" and not model.quantization:
        flags["quantization"] = "fp8"
    elif stored.converted:
        notes.append(
            f"Name a checkpoint of this model in {point['weight_dtype']}; this one is not."
        )
    if point["draft_tokens"]:
        drafts = {"model": "DRAFT_MODEL", "num_speculative_tokens": int(point["draft_tokens"])}
        flags["speculative-config"] = json.dumps(drafts)
        notes.append("Put your draft model in place of DRAFT_MODEL.")
    if not model.hub_id:
        notes.append("Put the checkpoint's folder or Hub id in place of MODEL.")
    if point["serving"] == "disaggregated":
        notes.append("This is a decode replica. Add the prefill pool with --kv-transfer-config.")
    if engine.engine != "vllm":
        notes.append("The prediction is for another engine than vLLM.")

    words = [f"vllm serve {shlex.quote(model.hub_id or 'MODEL')}"]
    for flag, value in flags.items():
        if value is not False:
            words.append(f"--{flag}" + ("" if value is True else f" {shlex.quote(str(value))}"))
    return "\n".join([*(f"# {note}" for note in notes), " ".join(words)])
