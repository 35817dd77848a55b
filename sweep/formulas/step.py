"""The roofline: from what one step carries to how long it takes."""

import re
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import TINY, larger, smaller
from sweep.formulas.operations import Terms, operations
from sweep.formulas.overheads import Ramp, communication, fixed_costs, start_up
from sweep.formulas.pool import Pool
from sweep.formulas.records import Model, Settings
from sweep.formulas.request import Request

_NOT_PLAIN = re.compile("local|every|indexer|state|router|expert|drafting")
"""In the names of operations and of quantities."""


class Load(NamedTuple):
    """What a step carries on each attention rank. A part that it never has is None.

    Without `attention_dp` a replica is one rank. With it, the ranks are taken to be balanced.
    """

    decoding: Array | None  # sequences
    prompt_tokens: Array | None
    ranks: Array  # that have work


class Routing(NamedTuple):
    """How tokens spread over the experts of one GPU."""

    experts: Array
    rows: Array  # per token
    log_missed: Array  # log of the chance that a token passes a given expert by
    skew: Array
    spread: Array  # standard deviations by which the fullest GPU exceeds the mean
    most_rows: Array  # per token


class Costs(NamedTuple):
    """Seconds per unit of each quantity of a step."""

    rooflines: dict[str, tuple[Terms, Terms]]  # at the compute rate; at the memory bandwidth
    linear: Terms
    exposed_odds: Array  # the folded part of a roofline, over the part that is not
    start_up: Ramp
    routing: Routing
    spans: dict[str, Array]


class StepTime(NamedTuple):
    """A step's seconds, and those of them spent in compute-bound operations."""

    total: Array
    compute_bound: Array


def costs(model: Model, pool: Pool) -> Costs:
    """Price each operation. Whatever has no roofline's corner is folded into one sum."""
    rooflines, exposed = {}, pool.engine.overlap_loss
    linear = [fixed_costs(model, pool), *communication(model, pool).values()]
    for name, operation in operations(model, pool).items():
        compute = {key: ops * operation.op_time for key, ops in operation.ops.items()}
        memory = {key: size * operation.byte_time for key, size in operation.bytes.items()}
        if compute:
            # longer + exposed * shorter = (1 - exposed) * longer + exposed * (compute + memory)
            rooflines[name] = (_times(compute, 1 - exposed), _times(memory, 1 - exposed))
            linear += [_times(compute, exposed), _times(memory, exposed)]
        else:
            linear.append(memory)
    folded: Terms = {}
    for terms in linear:
        for key, seconds in terms.items():
            folded[key] = folded[key] + seconds if key in folded else seconds
    spans = {"full": model.full.span, "local": model.local.span}
    return Costs(
        rooflines,
        folded,
        exposed / (1 - exposed),
        start_up(model, pool),
        _routing(model, pool),
        spans,
    )


def is_plain(model: Model, settings: Settings) -> Array:
    """Whether a point has none of what `plain` leaves out."""
    others = model.local.layers + model.state.layers + model.experts.layers + model.index_ops
    return (others == 0) & (settings.draft_tokens == 0)


def plain(costs: Costs) -> Costs:
    """Only what a dense model with full attention has. The rest would be zeros, but take time."""

    def kept(table: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in table.items() if not _NOT_PLAIN.search(name)}

    return costs._replace(rooflines=kept(costs.rooflines), linear=kept(costs.linear))


def _times(terms: Terms, factor: Array) -> Terms:
    return {key: value * factor for key, value in terms.items()}


def _routing(model: Model, pool: Pool) -> Routing:
    groups, top_k = pool.expert_groups, model.experts.top_k
    count = larger(model.experts.number, 1)
    return Routing(
        experts=count / groups,
        rows=top_k / groups * pool.engine.expert_imbalance ** jnp.log2(groups),
        log_missed=jnp.log(larger(1 - top_k / count, TINY)),
        skew=pool.engine.routing_skew * top_k / count,
        # The mean of the largest of n normal draws is close to 0.7 ln n for the n in use.
        spread=jnp.sqrt(jnp.log(groups) * (1 - 1 / groups)),
        most_rows=smaller(top_k, count / groups),
    )


def expert_load(routing: Routing, tokens: Array) -> tuple[Array, Array]:
    """The experts that the fullest GPU reads in one layer, and the rows that it multiplies."""
    independent = 1 + (tokens - 1) / jnp.sqrt(1 + routing.skew * tokens)
    idle = jnp.exp(larger(independent * routing.log_missed, -30.0))
    read, rows = routing.experts * (1 - idle), routing.rows * tokens
    read += routing.spread * jnp.sqrt(larger(read * idle, TINY))
    rows += routing.spread * jnp.sqrt(larger(rows, TINY))
    return smaller(read, routing.experts), smaller(rows, routing.most_rows * tokens)


def quantities(costs: Costs, request: Request, load: Load) -> Terms:
    """How much a step has of each quantity: on one rank, or if named `all_`, on all together."""
    one = jnp.asarray(1.0)
    parts: list[Terms] = []
    if load.decoding is not None:
        tokens = load.decoding * request.verified
        parts.append(
            {
                "decode_steps": smaller(load.decoding, 1.0),
                "decoding": load.decoding,
                "sequences": load.decoding,
                "tokens": tokens,
                "sampled": tokens,
                **{f"{kind}_keys": load.decoding * n for kind, n in request.decode_keys.items()},
            }
        )
    if load.prompt_tokens is not None:
        tokens, prompts = load.prompt_tokens, load.prompt_tokens * request.per_prompt
        pieces = larger(1.0, prompts)
        earlier = request.cached + (request.prompt - smaller(request.prompt, tokens)) * 0.5
        parts.append(
            {
                "prompt_steps": one,
                "prompt_tokens": tokens,
                "sequences": pieces,
                "tokens": tokens,
                "sampled": prompts,
                **{f"{kind}_prompt_pairs": tokens * n for kind, n in request.prompt_keys.items()},
                **{
                    f"{kind}_prompt_keys": tokens + pieces * smaller(earlier, span)
                    for kind, span in costs.spans.items()
                },
            }
        )
    keys = dict.fromkeys(key for part in parts for key in part)
    amounts = {key: reduce(add, [part[key] for part in parts if key in part]) for key in keys}
    amounts |= {f"all_{key}": amounts[key] * load.ranks for key in ("tokens", "sampled")}
    experts, rows = expert_load(costs.routing, amounts["all_tokens"])
    return {**amounts, "steps": one, "experts": experts, "expert_rows": rows}


def total(terms: Terms, amounts: Terms) -> Array | None:
    """Sum the terms whose quantity the step has; None if it has none of them."""
    present = [terms[key] * amounts[key] for key in terms if key in amounts]
    return reduce(add, present) if present else None


def step_time(costs: Costs, request: Request, load: Load) -> StepTime:
    """Each operation takes the longer of its arithmetic and its memory traffic."""
    amounts = quantities(costs, request, load)
    times = [total(costs.linear, amounts), costs.start_up.seconds(amounts["all_tokens"])]
    compute_bound = []
    for compute_terms, memory_terms in costs.rooflines.values():
        compute, memory = total(compute_terms, amounts), total(memory_terms, amounts)
        if compute is not None:
            floor = 0.0 if memory is None else memory
            times.append(larger(compute, floor))
            compute_bound.append(
                jnp.where(compute > floor, compute + costs.exposed_odds * (compute + floor), 0.0)
            )
    return StepTime(_sum_in_pairs(times), _sum_in_pairs(compute_bound))


def _sum_in_pairs(values: list[Any]) -> Array:
    """A processor overlaps the additions of a tree, but not those of a chain."""
    half = len(values) // 2
    return _sum_in_pairs(values[:half]) + _sum_in_pairs(values[half:]) if half else values[0]
