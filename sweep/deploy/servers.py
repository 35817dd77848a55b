"""From points to the servers that would give their predictions."""

import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from sweep.deploy.capacity import AT_REST, served_context
from sweep.deploy.checkpoints import checkpoint
from sweep.engines.process import when
from sweep.engines.server import DISK_FOLDER, Caching, Capacity, Parallelism, Server
from sweep.execution import interpreter, points
from sweep.formulas.server_sizes import ServerSizes, server_sizes
from sweep.grids.columns import Columns
from sweep.grids.definitions import Definitions
from sweep.grids.support import as_started, prefill_columns
from sweep.inputs.gpus import GpuSpec
from sweep.inputs.parameters import OFFLOADS
from sweep.inputs.units import show

Row = dict[str, Any]


def servers(columns: Columns) -> list[list[Server]]:
    """For each point of a list, its one server, or its prefill server and its decode server."""
    started = as_started(columns)
    common = started.columns.replace(max_context=served_context(columns))
    derived = ("models_cache", "reuses_prefixes", "follows_cache")
    common = common.replace(**{name: getattr(common, name) for name in derived})
    pools = {"decode": common.replace(max_batch_size=_chosen_cap(columns))}
    if "disaggregated" in columns.traits:
        alone = {"serving": "continuous", "output_tokens": 1}
        pools["prefill"] = common.replace(**prefill_columns(common), **alone)
    sizes = {name: sizes_of(pool) for name, pool in pools.items()}

    def of_point(place: int) -> list[Server]:
        asked = columns.row(place)
        # A stored result may be older than a rule.
        broken = [r for r in started.refusals if np.broadcast_to(r.where, columns.shape)[place]]

        def server(role: str) -> Server:
            pool = "prefill" if role == "prefill" else "decode"
            own = jax.tree.map(lambda size: float(size[place]), sizes[pool])
            found = _server(role, pools[pool].row(place), asked, own, columns.definitions)
            return replace(found, notes=(*map(str, broken), *found.notes))

        if asked["serving"] == "disaggregated":
            return [server("prefill"), server("decode")]
        return [server("serve")]

    return [of_point(place) for place in range(columns.shape[0])]


def _chosen_cap(columns: Columns) -> np.ndarray:
    """The user's cap on requests at once. A closed loop of a given batch is one too."""
    is_cap = (columns["arrivals"] == "closed") & np.isnan(columns["decode_workers"])
    batch = np.where(is_cap & np.isnan(columns["users"]), np.ceil(columns["batch_size"]), np.nan)
    return np.fmin(columns["max_batch_size"], batch)


def sizes_of(pool: Columns) -> ServerSizes:
    """For each point of a list, those of the replica that decodes."""
    at_rest = pool.replace(**AT_REST)
    features = points.features(at_rest, few=True).without_load()
    sizes = interpreter.call(server_sizes, points.point(at_rest, few=True), features=features)
    return jax.tree.map(lambda size: np.broadcast_to(size, pool.shape), sizes)


def _server(role: str, pool: Row, asked: Row, sizes: ServerSizes, defined: Definitions) -> Server:
    """`pool` has its own GPU and layout, as its engine runs them; `asked` is the user's point."""
    engine, gpu = defined.engines[pool["engine"]].spec, _amended(defined.gpus[pool["gpu"]], pool)
    layout, (weights, notes) = _parallelism(pool, defined, sizes), checkpoint(pool, defined)
    if pool["draft_tokens"] and not weights.has_draft_head:
        notes.append("Set DRAFT_MODEL to your draft model.")
    if not engine.is_real:
        notes.append("The prediction is for an ideal engine, which vLLM will not match.")
    if asked["serving"] == "static":
        notes.append("The prediction is for static batches, which a server does not wait for.")
    if gpu.maker not in ("nvidia", "amd"):
        notes.append("This GPU needs its vendor's port of the engine, which was not checked.")
    caching = _caching(role, pool, layout)
    if caching.host_bytes:
        size = show(caching.host_bytes * layout.gpus, "bytes")
        notes.append(f"Each replica takes {size} of its hosts' memory; vLLM's lies in /dev/shm.")
    if caching.disk_bytes:
        size = show(caching.disk_bytes * layout.gpus, "bytes")
        notes.append(f"Mount a fast disk at {DISK_FOLDER}, with {size} for each replica.")
    if asked["routing"] == "cache-aware" and caching.by_rank:
        notes.append("The prediction needs a router that picks the attention rank. Check yours.")
    gpus = {asked["gpu"], asked["prefill_gpu"] or asked["gpu"]}
    return Server(
        role=role,
        engine=engine.name,
        gpu=gpu,
        gpu_name=pool["gpu"],
        mixes_generations=role != "serve" and len({defined.gpus[g].generation for g in gpus}) > 1,
        checkpoint=weights,
        layout=layout,
        capacity=_capacity(pool, sizes, layout.ranks, asked["memory_utilization"]),
        caching=caching,
        draft_tokens=int(pool["draft_tokens"]),
        notes=tuple(notes),
    )


def _caching(role: str, pool: Row, layout: Parallelism) -> Caching:
    """A decode pool keeps no prefixes, and so offloads none."""
    host, disk = (pool[n] if pool[n] > 0 and role != "decode" else 0.0 for n in OFFLOADS)
    return Caching(
        reuses_prefixes=pool["reuses_prefixes"] > 0 or pool["shared_prefix_tokens"] > 0,
        is_followed=pool["follows_cache"] > 0,
        by_rank=all((pool["follows_cache"], pool["models_cache"], layout.attention_dp)),
        host_bytes=host,
        disk_bytes=disk,
    )


def _amended(gpu: GpuSpec, point: Row) -> GpuSpec:
    """The user's `scale_up_domain` decides what a host is."""
    domain = point["scale_up_domain"]
    return gpu if math.isnan(domain) else gpu.model_copy(update={"scale_up_domain": domain})


def _parallelism(point: Row, defined: Definitions, sizes: ServerSizes) -> Parallelism:
    shape, tp = defined.models[point["model"]].architecture, int(point["tp"])
    attention_dp, expert_parallel = (
        bool(point[name]) and tp > 1 for name in ("attention_dp", "expert_parallel")
    )
    kv_heads = int(min(shape.kv_heads, tp))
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


def _capacity(point: Row, sizes: ServerSizes, ranks: int, share: float) -> Capacity:
    """`share` is the user's `memory_utilization`, or NaN: an engine's own needs no flag."""
    tokens, chosen = int(sizes.max_batched_tokens), point["max_batch_size"] > 0
    sequences = math.ceil(sizes.batch_cap / ranks)
    sequences = sequences if chosen else min(sequences, tokens)
    return Capacity(
        context=int(point["max_context"]),
        longest_prompt=math.ceil(sizes.longest_prompt),
        batched_tokens=max(tokens, sequences),  # The engines insist on a token for each.
        max_sequences=sequences,
        sequences_chosen=chosen,
        held_sequences=min(sequences, math.ceil(sizes.cache_cap / ranks)),
        memory_share=when(share > 0, share),
        free_share=when(share > 0, round(float(sizes.free_share), 3)),
    )
