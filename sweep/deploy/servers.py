"""From points to the servers that would give their predictions."""

import math
from typing import Any

import jax
import numpy as np

from sweep.deploy.capacity import AT_REST, longest_context, longest_request
from sweep.engines.server import Capacity, Checkpoint, Parallelism, Server
from sweep.execution import interpreter, points
from sweep.execution.gather import predict_rows
from sweep.formulas.server_sizes import ServerSizes, server_sizes
from sweep.grids.columns import Columns
from sweep.grids.definitions import Definitions
from sweep.inputs.gpus import GpuSpec

CONTEXT_HEADROOM = 4
"""Real requests vary, so a server takes ones this many times the longest, if the cache can."""
MAX_MEMORY_SHARE = 0.99
RACK_HOST_GPUS, HOST_GPUS = 4, 8
_WITHOUT_BF16 = ("volta", "turing")

Row = dict[str, Any]


def servers(columns: Columns) -> list[list[Server]]:
    """For each point of a list, its one server, or its prefill server and its decode server."""
    longest, fitting = longest_request(columns), np.nan_to_num(longest_context(columns))
    contexts = np.ceil(np.maximum(np.minimum(CONTEXT_HEADROOM * longest, fitting), longest))
    disaggregated = np.broadcast_to(columns["serving"] == "disaggregated", columns.shape)
    # With random arrivals the batch is a mean, and the server needs all the room above it.
    is_exact = (columns["arrivals"] == "closed") & np.isnan(columns["decode_workers"])
    is_exact = is_exact & np.isnan(columns["users"])
    batches = np.where(is_exact, predict_rows(columns, ("concurrency",))["concurrency"], np.nan)
    decode = _pool(columns, np.where(disaggregated, "decode", "serve"), contexts, batches)
    if not disaggregated.any():
        return [[server] for server in decode]
    alone = columns.replace(
        **points.prefill_columns(columns), serving="continuous", output_tokens=1
    )
    prefill = _pool(alone, np.full(columns.shape, "prefill"), contexts, np.nan)
    return [[p, d] if d.role == "decode" else [d] for p, d in zip(prefill, decode, strict=True)]


def _pool(pool: Columns, roles: np.ndarray, contexts: np.ndarray, batches: Any) -> list[Server]:
    """A server for each point. One whose batch is NaN takes as many requests as it can hold."""
    at_rest = pool.replace(**AT_REST)
    features = points.features(at_rest, few=True).without_load()
    sizes = interpreter.call(server_sizes, points.point(at_rest, few=True), features=features)
    sizes = jax.tree.map(lambda size: np.broadcast_to(size, pool.shape), sizes)
    sizes = sizes._replace(max_batch=np.where(np.isnan(batches), sizes.max_batch, batches))

    def server(place: int) -> Server:
        point, defined = pool.row(place), pool.definitions
        own = jax.tree.map(lambda size: float(size[place]), sizes)
        checkpoint, notes = _checkpoint(point, defined)
        layout = _parallelism(point, defined, own)
        return Server(
            role=str(roles[place]),
            engine=defined.engines[point["engine"]].engine,
            checkpoint=checkpoint,
            layout=layout,
            capacity=_capacity(own, int(contexts[place]), layout.ranks),
            prefix_caching=point["prefix_hit_rate"] > 0 or point["shared_prefix_tokens"] > 0,
            draft_tokens=int(point["draft_tokens"]),
            notes=tuple(notes),
        )

    return [server(place) for place in range(pool.shape[0])]


def _checkpoint(point: Row, defined: Definitions) -> tuple[Checkpoint, list[str]]:
    """The checkpoint in the point's precision, and what the user must do where there is none."""
    model, engine = defined.models[point["model"]], defined.engines[point["engine"]].spec
    precision = model.precision(point["weight_dtype"])
    hub_id, has_draft_head = precision.hub_id or model.hub_id, model.architecture.draft_layers > 0
    is_converted = precision is not model.precision("auto") and not precision.hub_id
    can_convert = precision.main.dtype == "fp8" and not model.quantization
    quantize = is_converted and can_convert and engine.quantizes_on_load

    notes = []
    if not hub_id:
        notes.append("Put the checkpoint's folder or Hub id in place of MODEL.")
    elif is_converted and not quantize:
        notes.append(
            f"Name a checkpoint of this model in {point['weight_dtype']}; this one is not."
        )
    if point["draft_tokens"] and not has_draft_head:
        notes.append("Put your draft model in place of DRAFT_MODEL.")
    if not engine.is_real:
        notes.append("The prediction is for an ideal engine, which vLLM will not match.")

    lacks_bf16 = defined.gpus[point["gpu"]].generation in _WITHOUT_BF16
    half = "float16" if lacks_bf16 or point["weight_dtype"] == "fp16" else "bfloat16"
    kv_dtype = precision.kv_dtype if point["kv_dtype"] == "auto" else point["kv_dtype"]
    checkpoint = Checkpoint(
        name=hub_id or "MODEL",
        quantize=quantize,
        dtype=half,
        kv_dtype=half if kv_dtype in ("bf16", "fp16") else kv_dtype,
        has_draft_head=has_draft_head,
    )
    return checkpoint, notes


def _parallelism(point: Row, defined: Definitions, sizes: ServerSizes) -> Parallelism:
    shape = defined.models[point["model"]].architecture
    tp, pp = int(point["tp"]), int(point["pp"])
    attention_dp = bool(point["attention_dp"]) and tp > 1
    kv_heads = min((kind[0].kv_heads for kind in shape.attention), default=tp)
    splits_context = point["context_parallel"] and not attention_dp
    return Parallelism(
        tp=tp,
        pp=pp,
        hosts=math.ceil(tp * pp / _gpus_per_host(point, defined.gpus[point["gpu"]])),
        attention_dp=attention_dp,
        context_split=max(tp // kv_heads, 1) if splits_context else 1,
        experts=shape.experts[0].count if shape.experts else 0,
        expert_parallel=bool(point["expert_parallel"]),
        expert_balancing=bool(point["expert_balancing"] and point["expert_parallel"]),
        expert_slots=round(float(sizes.expert_slots)),
        batch_overlap=bool(point["batch_overlap"]),
    )


def _gpus_per_host(point: Row, gpu: GpuSpec) -> int:
    """NVIDIA's racks are made of smaller trays."""
    own = point["scale_up_domain"]
    is_rack = (gpu.scale_up_domain if math.isnan(own) else own) > HOST_GPUS
    return RACK_HOST_GPUS if is_rack and gpu.maker == "nvidia" else HOST_GPUS


def _capacity(sizes: ServerSizes, context: int, ranks: int) -> Capacity:
    used, static, free = (round(min(float(share), MAX_MEMORY_SHARE), 3) for share in sizes.shares)
    return Capacity(
        context=context,
        sequences=math.ceil(sizes.max_batch / ranks),
        batched_tokens=int(sizes.max_batched_tokens),
        used_share=used,
        static_share=static,
        free_share=free,
    )
