"""How a step's tokens spread over the experts of the fullest GPU."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import TINY, larger, smaller
from sweep.formulas.records import Experts
from sweep.formulas.step.pool import Pool

REDUNDANCY = 1.125
"""Balancing keeps this many copies of the mean expert: DeepSeek deploys 288 for its 256."""

BALANCED = 0.15
"""The share of the imbalance's logarithm that balancing leaves (assumed)."""

USUAL = 1 / 32
"""The share of the experts that a token uses in DeepSeek-V3 and gpt-oss."""

SMALLEST_TILE = 8.0
"""The rows that grouped GEMMs pad an expert to when it has hardly any, as Marlin's do."""


class Routing(NamedTuple):
    """One layer's experts on one GPU."""

    experts: Array
    rows: Array  # per token
    log_missed: Array  # log of the chance that a token passes a given expert by
    skew: Array
    spread: Array  # standard deviations by which the fullest GPU exceeds the mean
    most_rows: Array  # per token
    padding: Array  # rows for each expert, with the largest tiles


def experts_per_gpu(experts: Experts, pool: Pool) -> Array:
    """Whole experts, or slices of all of them."""
    layout = pool.layout
    copies = jnp.where(layout.expert_balancing * (layout.expert_groups - 1) > 0, REDUNDANCY, 1.0)
    return jnp.ceil(larger(experts.number, 1) * copies / layout.expert_groups)


def routing(experts: Experts, pool: Pool) -> Routing:
    """Popular experts load some GPUs more, and so does holding one expert more than others."""
    engine, groups, top_k = pool.engine, pool.layout.expert_groups, experts.top_k
    count, held = larger(experts.number, 1), experts_per_gpu(experts, pool)
    imbalance = engine.expert_imbalance ** jnp.log2(smaller(groups, engine.imbalance_reach))
    balanced = pool.layout.expert_balancing > 0
    share = jnp.where(balanced, imbalance**BALANCED / groups, imbalance * held / count)
    return Routing(
        experts=held,
        rows=top_k * share,
        log_missed=jnp.log(larger(1 - top_k / jnp.where(balanced, held * groups, count), TINY)),
        skew=engine.routing_skew * USUAL * (larger(top_k, 1) / count / USUAL) ** engine.skew_power,
        # The mean of the largest of n normal draws is close to 0.7 ln n for the n in use.
        spread=engine.expert_spread * jnp.sqrt(jnp.log(groups) * (1 - 1 / groups)),
        most_rows=smaller(top_k, held),
        padding=engine.expert_padding,
    )


def expert_load(routing: Routing, tokens: Array) -> tuple[Array, Array]:
    """The experts that the fullest GPU reads in one layer, and the rows that it multiplies."""
    independent = 1 + (tokens - 1) / jnp.sqrt(1 + routing.skew * tokens)
    idle = jnp.exp(larger(independent * routing.log_missed, -30.0))
    read, rows = routing.experts * (1 - idle), routing.rows * tokens
    read += routing.spread * jnp.sqrt(larger(read * idle, TINY))
    rows += routing.spread * jnp.sqrt(larger(rows, TINY))
    return smaller(read, routing.experts), smaller(rows, routing.most_rows * tokens)


def empty_rows(routing: Routing, read: Array, rows: Array) -> Array:
    """The padding of `rows` that are spread over `read` experts. Kernels choose a tile that holds
    the mean expert's rows, and so waste about half as many again, up to their largest tile."""
    return smaller(SMALLEST_TILE * read + rows / 2, routing.padding * read)
