"""The checkpoint that a prediction is of."""

import re
from typing import Any

from sweep.engines.rules import NVIDIA, WITHOUT_BF16
from sweep.engines.server import MODEL, Checkpoint
from sweep.grids.definitions import Definitions
from sweep.inputs.gpus import GpuSpec

_WITH_OWN_CODE = (
    "kimi_k2",
    "kimi_linear",
    "minimax_m2",
    "nemotron_h",
    "nemotron-nas",
    "deepseek_v2",
)


def checkpoint(point: dict[str, Any], defined: Definitions) -> tuple[Checkpoint, list[str]]:
    """That of a point, and what its user must know or do about it."""
    model, engine = defined.models[point["model"]], defined.engines[point["engine"]].spec
    precision, gpu = model.precision(point["weight_dtype"]), defined.gpus[point["gpu"]]
    published, dtype = precision.hub_id, precision.main.dtype
    can_quantize = dtype == "fp8" and not model.quantization and engine.quantizes_on_load

    name, quantize, notes = model.hub_id, False, []
    if precision.converted:
        if _is_the_same_model(published, model.hub_id) and _loads_on(published, gpu):
            name = published
        else:
            name, quantize = (model.hub_id, True) if can_quantize else ("", False)
    if not name:
        notes.append(f"Set MODEL to a checkpoint of {point['model']!a} in {dtype}.")
        if published and not _is_the_same_model(published, model.hub_id):
            notes.append(f"The prediction is for one laid out as {published!a}, a related model.")
    if runs_own_code := model.family in _WITH_OWN_CODE:
        notes.append("It runs Python code that comes with the checkpoint. Read that first.")

    half = (
        "float16"
        if gpu.generation in WITHOUT_BF16 or point["weight_dtype"] == "fp16"
        else "bfloat16"
    )
    kv_dtype = precision.cache_dtype(point["kv_dtype"])
    found = Checkpoint(
        name=name or MODEL,
        family=model.family,
        quantize=quantize,
        block_fp8=precision.main.block > 0,
        dtype=half,
        kv_dtype=half if kv_dtype in ("bf16", "fp16") else kv_dtype,
        is_hybrid=bool(model.architecture.states),
        has_draft_head=model.architecture.draft_layers > 0,
        has_dspark=model.architecture.drafts_at_once,
        runs_own_code=runs_own_code,
    )
    return found, notes


def _is_the_same_model(published: str, hub_id: str) -> bool:
    """By their names, less the owner and the precision. R1-0528 is not R1."""

    def bare(name: str) -> str:
        return re.sub(r"-(nv|mx)?fp[48].*", "", name.rpartition("/")[2].lower())

    return bool(published) and bare(published) == bare(hub_id)


def _loads_on(published: str, gpu: GpuSpec) -> bool:
    """NVIDIA's FP8 checkpoints are in its ModelOpt format, which needs its GPUs from Ada on."""
    is_modelopt_fp8 = published.startswith("nvidia/") and published.endswith("-FP8")
    return not is_modelopt_fp8 or gpu.generation in NVIDIA[NVIDIA.index("ada") :]
