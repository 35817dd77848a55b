"""All that can be known of a replica before its batch is chosen."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import TINY, given, larger, round_down, smaller
from sweep.formulas.fusion import together
from sweep.formulas.memory import sequence_bytes, usable_bytes, weight_bytes
from sweep.formulas.pool import Pool, decode_pool, is_valid, prefill_pool
from sweep.formulas.records import DISAGGREGATED, STATIC, Features, Model, Point, Settings
from sweep.formulas.request import Request, request
from sweep.formulas.step import Costs, costs, plain


class Replica(NamedTuple):
    """A pool of GPUs with a model on it."""

    costs: Costs
    valid: Array
    gpus: Array
    price: Array  # of all its GPUs, per hour
    power: Array
    ranks: Array
    per_stage: Array
    per_rank: Array
    budget: Array  # tokens per step and rank
    request_overhead: Array
    admission_steps: Array
    weight_bytes: Array
    free_bytes: Array
    sequence_bytes: Array  # at the mean length of those in flight
    prompt_bytes: Array
    holds_one: Array  # a sequence at its full length
    sequences: Array  # that memory holds, unrounded
    memory_cap: Array
    token_cap: Array
    batch_cap: Array


class Service(NamedTuple):
    """A point, ready to be served at any load."""

    settings: Settings
    request: Request
    replica: Replica
    prefill: Replica | None
    transfer_bandwidth: Array
    context_fits: Array


def prepare(point: Point, features: Features) -> Service:
    """Do the work that does not depend on the batch, once."""
    model, settings = point.model, point.settings
    pool = decode_pool(point)
    length = settings.input_tokens + settings.output_tokens
    mean_length = jnp.where(settings.serving == STATIC, length, length - settings.output_tokens / 2)
    network, prefill = pool.gpu.network_bandwidth, None
    if DISAGGREGATED in features.servings:
        other = prefill_pool(point)
        prefill = _replica(model, other, settings.input_tokens, settings.input_tokens)
        network = smaller(network, other.gpu.network_bandwidth)
    replica = _replica(model, pool, mean_length, length)
    transfer = given(settings.kv_transfer_bandwidth, network)
    used = plain if features.plain else lambda costs: costs
    asked, own_costs, prefill_costs = together(
        (request(model, settings), used(replica.costs), prefill and used(prefill.costs))
    )
    return Service(
        settings=settings,
        request=asked,
        replica=replica._replace(costs=own_costs),
        prefill=prefill._replace(costs=prefill_costs) if prefill and prefill_costs else None,
        transfer_bandwidth=transfer,
        context_fits=length <= model.context,
    )


def _replica(model: Model, pool: Pool, mean_length: Array, length: Array) -> Replica:
    settings, engine = pool.settings, pool.engine
    gpus = settings.tp * settings.pp
    weights = weight_bytes(model, pool)
    free = usable_bytes(pool) - weights
    sequence = sequence_bytes(model, pool, mean_length)
    longest = sequence_bytes(model, pool, length)
    reserved = jnp.where(engine.reserves_output > 0, longest, sequence)
    per_rank = larger(free / larger(reserved, TINY), 1.0)
    budget = engine.max_batched_tokens
    by_tokens = jnp.floor(budget / (1 + settings.draft_tokens)) * settings.pp * pool.ranks
    token_cap = jnp.where(settings.serving == STATIC, jnp.inf, by_tokens)
    most = given(settings.max_batch_size, engine.max_batch_size * pool.ranks)
    tokenising = engine.prompt_token_overhead * settings.input_tokens
    return Replica(
        costs=costs(model, pool),
        valid=is_valid(model, pool),
        gpus=gpus,
        price=gpus * pool.gpu.price,
        power=gpus * pool.gpu.power,
        ranks=pool.ranks,
        per_stage=1 / settings.pp,
        per_rank=1 / pool.ranks,
        budget=budget,
        request_overhead=engine.request_overhead + tokenising,
        admission_steps=engine.admission_steps,
        weight_bytes=weights,
        free_bytes=free,
        sequence_bytes=sequence,
        prompt_bytes=sequence_bytes(model, pool, settings.input_tokens),
        holds_one=longest <= free,
        sequences=per_rank * pool.ranks,
        memory_cap=round_down(per_rank) * pool.ranks,
        token_cap=token_cap,
        batch_cap=larger(smaller(most, token_cap), 1.0),
    )
