"""Everything that a prediction assumed of each server, whichever engine's flags then say it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from sweep.execution.run import predict_rows
from sweep.formulas.routing import REDUNDANCY
from sweep.inputs.columns import Columns, is_set
from sweep.inputs.parameters import PARAMETERS
from sweep.planning.capacity import AT_REST, longest_context, longest_request

CONTEXT_HEADROOM = 4
"""Real requests vary, so a server takes ones this many times the longest, if the cache can."""
RACK_HOST_GPUS, HOST_GPUS = 4, 8
_WITHOUT_BF16 = ("volta", "turing")


@dataclass(frozen=True)
class Server:
    """One replica of a pool."""

    role: str  # serve, prefill or decode
    engine: str
    model: str
    notes: tuple[str, ...]
    quantize: bool  # a 16-bit checkpoint to FP8, while it loads
    dtype: str
    kv_dtype: str
    tp: int
    pp: int
    hosts: int
    expert_parallel: bool
    attention_dp: bool
    has_experts: bool
    context_split: int
    balancing: bool
    slots: int  # for experts, over all GPUs
    redundant_experts: int
    batch_overlap: bool
    context: int
    sequences: int  # per rank
    budget: int  # per rank
    prefix_caching: bool
    drafts: int
    own_draft_head: bool
    used_share: float  # of the memory, by everything
    static_share: float  # by the weights and the cache
    free_share: float  # by the cache, of what is free after loading

    @property
    def ranks(self) -> int:
        """The attention ranks."""
        return self.tp if self.attention_dp else 1


def _prefill_side(columns: Columns) -> Columns:
    """The points' prefill replicas, as pools of their own."""
    own = {
        name: np.where(
            is_set(columns[f"prefill_{name}"]), columns[f"prefill_{name}"], columns[name]
        )
        for name in PARAMETERS
        if f"prefill_{name}" in PARAMETERS
    }
    return columns.replace(**own, serving="continuous", output_tokens=1)


def servers(columns: Columns) -> list[list[Server]]:
    """For each point of a list, its one server, or its prefill server and its decode server."""
    found = predict_rows(columns, ("concurrency",))["concurrency"]
    decode = _pool(columns, columns, found)
    if "split" not in columns.traits:
        return [[server] for server in decode]
    prefill = _pool(columns, _prefill_side(columns), None)
    return [[p, d] if d.role == "decode" else [d] for p, d in zip(prefill, decode, strict=True)]


def _pool(columns: Columns, pool: Columns, in_flight: np.ndarray | None) -> list[Server]:
    full = pool.replace(**AT_REST | {"batch_size": np.nan})
    sizes = predict_rows(full, ("concurrency", "weight_memory", "kv_capacity"))
    contexts, built = longest_context(columns), []
    for place in range(columns.shape[0]):
        point, figures = pool.row(place), {name: float(v[place]) for name, v in sizes.items()}
        if in_flight is None:
            role = "prefill"
        else:
            role = "decode" if point["serving"] == "disaggregated" else "serve"
            # With random arrivals the batch is a mean, and the server needs all the room above it.
            if point["arrivals"] == "closed" and not point["decode_workers"] > 0:
                figures["concurrency"] = float(in_flight[place])
        longest = longest_request(columns.row(place), columns.definitions)
        context = max(min(CONTEXT_HEADROOM * longest, np.nan_to_num(contexts[place])), longest)
        built.append(_server(columns, point, figures, role, math.ceil(context)))
    return built


def _server(
    columns: Columns, point: dict[str, Any], figures: dict[str, float], role: str, context: int
) -> Server:
    defined = columns.definitions
    model, gpu, profile = (
        defined.models[point["model"]],
        defined.gpus[point["gpu"]],
        defined.engines[point["engine"]],
    )
    shape, precision, limits = (
        model.architecture,
        model.precision(point["weight_dtype"]),
        profile.on(gpu),
    )
    tp, pp, ranks = int(point["tp"]), int(point["pp"]), point["tp"] if point["attention_dp"] else 1

    def setting(name: str, default: float) -> float:
        return default if math.isnan(point[name]) else point[name]

    notes, hub_id = [], precision.hub_id or model.hub_id
    converted = precision is not model.precision("auto") and not precision.hub_id
    quantize = (
        converted
        and precision.main.dtype == "fp8"
        and not model.quantization
        and profile.engine != "trtllm"
    )
    if not hub_id:
        notes.append("Put the checkpoint's folder or Hub id in place of MODEL.")
    elif converted and not quantize:
        notes.append(
            f"Name a checkpoint of this model in {point['weight_dtype']}; this one is not."
        )
    if point["draft_tokens"] and not shape.draft_layers:
        notes.append("Put your draft model in place of DRAFT_MODEL.")
    if profile.engine == "ideal":
        notes.append("The prediction is for an ideal engine, which vLLM will not match.")

    half = (
        "float16"
        if gpu.generation in _WITHOUT_BF16 or point["weight_dtype"] == "fp16"
        else "bfloat16"
    )
    kv_dtype = precision.kv_dtype if point["kv_dtype"] == "auto" else point["kv_dtype"]
    domain = setting("scale_up_domain", gpu.scale_up_domain)
    per_host = RACK_HOST_GPUS if domain > HOST_GPUS and gpu.maker == "nvidia" else HOST_GPUS
    experts = shape.experts[0].count if shape.experts else 0
    balancing = bool(point["expert_balancing"] and point["expert_parallel"])
    spread = tp if point["expert_parallel"] else 1
    slots = math.ceil(experts * (REDUNDANCY if balancing else 1) / spread) * spread
    kv_heads = min((kind[0].kv_heads for kind in shape.attention), default=tp)
    budget = setting("max_batched_tokens", limits["max_batched_tokens"])
    capacity = setting("memory_capacity", gpu.memory_capacity) * point["capacity_scale"]
    used = setting("memory_utilization", limits["memory_utilization"] - limits["margin"] / capacity)
    cache = max(figures["kv_capacity"], 1)
    static = (figures["weight_memory"] + cache + limits["memory_reserve"]) / capacity
    own_share = not math.isnan(point["memory_utilization"])
    return Server(
        role=role,
        engine=profile.engine if profile.engine in ("sglang", "trtllm") else "vllm",
        model=hub_id or "MODEL",
        notes=tuple(notes),
        quantize=quantize,
        dtype=half,
        kv_dtype=half if kv_dtype in ("bf16", "fp16") else kv_dtype,
        tp=tp,
        pp=pp,
        hosts=math.ceil(tp * pp / per_host),
        expert_parallel=bool(point["expert_parallel"]),
        attention_dp=ranks > 1,
        has_experts=bool(experts),
        context_split=max(int(tp // ranks // kv_heads), 1) if point["context_parallel"] else 1,
        balancing=balancing,
        slots=slots,
        redundant_experts=slots - experts,
        batch_overlap=bool(point["batch_overlap"]),
        context=context,
        sequences=math.ceil(np.nan_to_num(figures["concurrency"], nan=1) / ranks),
        budget=math.ceil(budget / (ranks if limits["shares_budget"] else 1)),
        prefix_caching=point["prefix_hit_rate"] > 0 or point["shared_prefix_tokens"] > 0,
        drafts=int(point["draft_tokens"]),
        own_draft_head=bool(shape.draft_layers),
        used_share=round(min(used, 0.99), 3),
        static_share=round(min(used if own_share else static, 0.99), 3),
        free_share=round(
            min(cache / (cache + (1 - used) * capacity), 0.99)
            if own_share
            else limits["free_share"],
            3,
        ),
    )
