"""The roofline: from what one step carries to how long it takes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import add_up, larger, smaller
from sweep.formulas.quantities import Per, Terms, merged, times, total
from sweep.formulas.records import Model
from sweep.formulas.step.operations import Operation, operations
from sweep.formulas.step.overheads import Ramp, communication, fixed_costs, host_time, start_up
from sweep.formulas.step.pool import Pool
from sweep.formulas.step.routing import Routing, empty_rows, expert_load, routing
from sweep.formulas.traffic.request import Request


class Load(NamedTuple):
    """What a step carries on each attention rank. A part that it never has is None.

    Without `attention_dp` a replica is one rank. With it, the ranks are taken to be balanced.
    """

    decoding: Array | None  # sequences
    prompt_tokens: Array | None
    ranks: Array  # that have work


class Roofline(NamedTuple):
    """An operation's seconds at the compute rate, and at the memory bandwidth."""

    compute: Terms
    memory: Terms
    useful: Terms  # the part of `compute` that is no padding


class Costs(NamedTuple):
    """Seconds per unit of each quantity of a step."""

    rooflines: list[list[Roofline]]  # grouped as the operations are
    linear: Terms  # fixed costs, and operations without arithmetic
    communication: Terms
    start_up: Ramp
    host_time: Array  # of a step with a prompt
    overlap_loss: Array
    batch_overlap: Array | None
    routing: Routing | None
    draft_tokens: Array | None  # of a sequence, in one pass of the draft head
    dense_ranks: Array | None  # that share the dense layers, where that may be fewer than all


class StepTime(NamedTuple):
    """A step's seconds, and those of them that are spent in certain ways."""

    total: Array
    on_gpu: Array  # the rest is spent waiting for the CPU
    compute_bound: Array  # in operations that are, by their useful arithmetic
    computing: Array
    streaming: Array  # from memory


def overlapped(one: Array, other: Array, overlap_loss: Array) -> Array:
    """The time of two things done at once, such as an operation's arithmetic and its traffic."""
    longer, shorter = larger(one, other), smaller(one, other)
    return longer + overlap_loss * shorter


def roofline(operation: Operation) -> Roofline:
    """Price an operation's work."""
    useful = times(operation.ops, operation.op_time)
    compute = merged(useful, operation.padding_time or {})
    return Roofline(compute, times(operation.bytes, operation.byte_time), useful)


def costs(model: Model, pool: Pool, overlap: bool) -> Costs:
    """Price everything that a step may have."""
    groups = [[roofline(each) for each in group.values()] for group in operations(model, pool)]
    return Costs(
        rooflines=[[line for line in group if line.compute] for group in groups],
        linear=merged(
            fixed_costs(model, pool), *(line.memory for line in groups[0] if not line.compute)
        ),
        communication=merged(*communication(model, pool).values()),
        start_up=start_up(model, pool),
        host_time=host_time(model, pool),
        overlap_loss=pool.engine.overlap_loss,
        batch_overlap=pool.layout.batch_overlap if overlap else None,
        routing=routing(model.experts, pool) if model.experts else None,
        draft_tokens=model.drafter.tokens_per_pass if model.drafter else None,
        dense_ranks=pool.layout.dense_split / pool.layout.head_split if model.experts else None,
    )


def amounts(costs: Costs, request: Request, load: Load) -> list[Terms]:
    """How much a step has of each quantity, for each group of operations."""
    one, parts = jnp.ones(()), []
    if (decoding := load.decoding) is not None:
        tokens = decoding * request.verified
        parts.append(
            {
                Per.DECODE_STEP: smaller(decoding, 1.0),
                Per.DECODING: decoding,
                Per.SEQUENCE: decoding,
                Per.TOKEN: tokens,
                Per.SAMPLE: tokens,
            }
        )
    if (chunk := load.prompt_tokens) is not None:
        prompts = chunk * request.per_prompt
        parts.append(
            {
                Per.PROMPT_STEP: one,
                Per.PROMPT_TOKEN: chunk,
                Per.SEQUENCE: larger(1.0, prompts),
                Per.TOKEN: chunk,
                Per.SAMPLE: prompts,
            }
        )
    step = merged(*parts)
    passes = one if costs.batch_overlap is None else 1 + costs.batch_overlap
    step |= {Per.STEP: one, Per.PASS: passes, Per.ALL_TOKENS: step[Per.TOKEN] * load.ranks}
    served = load.ranks if costs.dense_ranks is None else smaller(load.ranks, costs.dense_ranks)
    step |= {Per.DENSE_ROW: step[Per.TOKEN] * served, Per.SAMPLE: step[Per.SAMPLE] * served}
    if costs.routing:
        step |= _expert_amounts(costs.routing, step)
        if costs.draft_tokens is not None and decoding is not None:
            drafted = larger(decoding * load.ranks * costs.draft_tokens, 1.0)
            read, _ = expert_load(costs.routing, drafted)
            step[Per.DRAFT_EXPERT] = step[Per.DECODE_STEP] * read
    return [step, *(step | reach.amounts(request, decoding, chunk) for reach in request.reaches)]


def _expert_amounts(routing: Routing, step: Terms) -> Terms:
    """Each pass reads the experts that its own tokens chose."""
    passes = step[Per.PASS]
    read, rows = (passes * each for each in expert_load(routing, step[Per.ALL_TOKENS] / passes))
    return {Per.EXPERT: read, Per.EXPERT_ROW: rows, Per.EMPTY_ROW: empty_rows(routing, read, rows)}


@jax.jit  # It is traced once for all its uses.
def step_time(costs: Costs, request: Request, load: Load) -> StepTime:
    """The sum of every operation's roofline, the fixed costs and the communication."""
    groups = amounts(costs, request, load)
    computes, memories, seconds, bound = [], [], [], []
    for lines, has in zip(costs.rooflines, groups, strict=True):
        for line in lines:
            if line.compute.keys() & has.keys():
                compute, memory, useful = (total(terms, has) for terms in line)
                computes.append(compute)
                memories.append(memory)
                seconds.append(overlapped(compute, memory, costs.overlap_loss))
                bound.append(jnp.where(useful > memory, seconds[-1], 0.0))
    working = add_up([total(costs.linear, groups[0]), *seconds])
    sending = total(costs.communication, groups[0])
    sending += costs.start_up.seconds(groups[0][Per.ALL_TOKENS])
    whole = working + sending
    if costs.batch_overlap is not None:
        hidden = overlapped(working, sending, costs.overlap_loss)
        whole = jnp.where(costs.batch_overlap > 0, hidden, whole)
    issued = whole if load.prompt_tokens is None else larger(whole, costs.host_time)
    return StepTime(issued, whole, add_up(bound), add_up(computes), add_up(memories))
