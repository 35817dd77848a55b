"""From points to the servers that would give their predictions."""

import math
from typing import Any

import jax
import numpy as np

from sweep.deploy.capacity import AT_REST, longest_request, served_context
from sweep.deploy.checkpoints import checkpoint
from sweep.engines.server import Capacity, Parallelism, Server
from sweep.execution import interpreter, points
from sweep.formulas.server_sizes import ServerSizes, server_sizes
from sweep.grids.columns import Columns
from sweep.grids.definitions import Definitions
from sweep.grids.support import as_started, prefill_columns
from sweep.inputs.gpus import GpuSpec

Row = dict[str, Any]


def servers(columns: Columns) -> list[list[Server]]:
    """For each point of a list, its one server, or its prefill server and its decode server."""
    started = as_started(columns).columns.replace(max_context=served_context(columns))
    disaggregated = np.broadcast_to(columns["serving"] == "disaggregated", columns.shape)
    decodes = started.replace(max_batch_size=_chosen_cap(columns))
    decode = _pool(decodes, columns, np.where(disaggregated, "decode", "serve"))
    if not disaggregated.any():
        return [[server] for server in decode]
    prefills = started.replace(
        **prefill_columns(started),
        prefill_gpu=columns["gpu"],
        serving="continuous",
        output_tokens=1,
    )
    prefill = _pool(prefills, columns, np.full(columns.shape, "prefill"))
    return [[p, d] if d.role == "decode" else [d] for p, d in zip(prefill, decode, strict=True)]


def _chosen_cap(columns: Columns) -> np.ndarray:
    """The user's cap on requests at once. A closed loop of a given batch is one too."""
    is_cap = (columns["arrivals"] == "closed") & np.isnan(columns["decode_workers"])
    batch = np.where(is_cap & np.isnan(columns["users"]), np.ceil(columns["batch_size"]), np.nan)
    return np.fmin(columns["max_batch_size"], batch)


def _pool(pool: Columns, asked: Columns, roles: np.ndarray) -> list[Server]:
    """A server for each point that was `asked` for. The pool's `prefill_gpu` is the other one's."""
    at_rest, longest = pool.replace(**AT_REST), np.ceil(longest_request(asked))
    features = points.features(at_rest, few=True).without_load()
    sizes = interpreter.call(server_sizes, points.point(at_rest, few=True), features=features)
    sizes = jax.tree.map(lambda size: np.broadcast_to(size, pool.shape), sizes)

    # An engine's own share of the memory needs no flag.
    pool = pool.replace(memory_utilization=asked["memory_utilization"])

    refusals = as_started(asked).refusals  # A stored result may be older than a rule.

    def server(place: int) -> Server:
        point, defined, role = pool.row(place), pool.definitions, str(roles[place])
        own = jax.tree.map(lambda size: float(size[place]), sizes)
        engine, layout = defined.engines[point["engine"]].spec, _parallelism(point, defined, own)
        gpu, other = (defined.gpus[point[name] or point["gpu"]] for name in ("gpu", "prefill_gpu"))
        weights, notes = checkpoint(point, defined)
        if point["draft_tokens"] and not weights.has_draft_head:
            notes.append("Set DRAFT_MODEL to your draft model.")
        notes += [str(r) for r in refusals if np.broadcast_to(r.where, pool.shape)[place]]
        if not engine.is_real:
            notes.append("The prediction is for an ideal engine, which vLLM will not match.")
        return Server(
            role=role,
            engine=engine.name,
            gpu=_amended(gpu, point),
            gpu_name=point["gpu"],
            beside_other_generation=role != "serve" and gpu.generation != other.generation,
            checkpoint=weights,
            layout=layout,
            capacity=_capacity(point, own, layout.ranks, int(longest[place])),
            reuses_prefixes=point["prefix_hit_rate"] > 0 or point["shared_prefix_tokens"] > 0,
            draft_tokens=int(point["draft_tokens"]),
            notes=tuple(notes),
        )

    return [server(place) for place in range(pool.shape[0])]


def _amended(gpu: GpuSpec, point: Row) -> GpuSpec:
    """The user's `scale_up_domain` decides what a host is."""
    domain = point["scale_up_domain"]
    return gpu if math.isnan(domain) else gpu.model_copy(update={"scale_up_domain": domain})


def _parallelism(point: Row, defined: Definitions, sizes: ServerSizes) -> Parallelism:
    shape, tp = defined.models[point["model"]].architecture, int(point["tp"])
    attention_dp, expert_parallel = (
        bool(point[name]) and tp > 1 for name in ("attention_dp", "expert_parallel")
    )
    kv_heads = min((kind[0].kv_heads for kind in shape.attention), default=tp)
    splits_context = point["context_parallel"] and not attention_dp
    return Parallelism(
        tp=tp,
        pp=int(point["pp"]),
        attention_dp=attention_dp,
        context_split=max(tp // kv_heads, 1) if splits_context else 1,
        experts=shape.experts[0].count if shape.experts else 0,
        expert_parallel=expert_parallel,
        expert_balancing=bool(point["expert_balancing"]) and expert_parallel,
        expert_slots=round(float(sizes.expert_slots)),
        batch_overlap=bool(point["batch_overlap"]),
    )


def _capacity(point: Row, sizes: ServerSizes, ranks: int, longest: int) -> Capacity:
    tokens, chosen = int(sizes.max_batched_tokens), point["max_batch_size"] > 0
    sequences = math.ceil(sizes.batch_cap / ranks)
    sequences = sequences if chosen else min(sequences, tokens)
    share = None if math.isnan(point["memory_utilization"]) else point["memory_utilization"]
    return Capacity(
        context=int(point["max_context"]),
        longest_request=longest,
        batched_tokens=max(tokens, sequences),  # The engines insist on a token for each.
        max_sequences=sequences,
        sequences_chosen=chosen,
        held_sequences=min(sequences, math.ceil(sizes.cache_cap / ranks)),
        memory_share=share,
        free_share=share and round(float(sizes.free_share), 3),
    )
