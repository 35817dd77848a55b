"""From one replica to a fleet of whole ones."""

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import ENDLESS, TINY, given, is_set, larger, pick, smaller
from sweep.formulas.serving.replica import Deployment

ROUNDING = 1 - 1e-6
"""Keeps float32 noise in a rate that fits exactly from adding a replica."""


def fleet(deployment: Deployment, rate: Array, ratio: Array) -> tuple[dict[str, Array], Array]:
    """The fleet's variables, and whether it exceeds the budget.

    One replica carries `rate` requests per second with `ratio` prefill replicas. With worker
    counts, the fleet is made of whole copies of those two pools.
    """
    settings, decode = deployment.settings, deployment.replica
    prefill, split = deployment.prefill or decode, ratio > 0
    budget, per_prefill = given(settings.gpu_budget, ENDLESS), 1 / larger(ratio, TINY)

    def fed(replicas: Array, prefills: Array) -> Array:
        return jnp.where(split, smaller(replicas, prefills * per_prefill), replicas)

    def carrying(load: Array) -> tuple[Array, Array]:
        """The fewest replicas for the load of so many decode replicas."""
        return larger(jnp.ceil(load * ROUNDING), 1.0), larger(
            jnp.ceil(load * ratio * ROUNDING), 1.0 * split
        )

    # A budget's best split rounds one pool's balanced size down or up; the other has the rest.
    balanced = budget / (decode.gpus + ratio * prefill.gpus)
    most = jnp.floor(balanced) * ~split
    for rounded in (jnp.floor, jnp.ceil) if deployment.prefill else ():
        replicas, prefills = rounded(balanced), rounded(balanced * ratio)
        by_decode = fed(replicas, jnp.floor((budget - replicas * decode.gpus) / prefill.gpus))
        by_prefill = fed(jnp.floor((budget - prefills * prefill.gpus) / decode.gpus), prefills)
        most = jnp.where(split, larger(most, larger(by_decode, by_prefill)), most)
    needed = settings.request_rate / rate
    counts = carrying(jnp.where(is_set(settings.request_rate), needed, most))
    if deployment.prefill:
        unit = given(settings.decode_workers, 1.0), given(settings.prefill_workers, 1.0)
        fitting = jnp.floor(budget / (unit[0] * decode.gpus + unit[1] * prefill.gpus))
        copies = jnp.where(
            is_set(settings.request_rate), jnp.ceil(needed / unit[0] * ROUNDING), fitting
        )
        copied = larger(copies, 1.0) * unit[0], larger(copies, 1.0) * unit[1]
        counts = pick(split & is_set(settings.decode_workers), copied, counts)

    replicas, prefills = counts
    gpus = replicas * decode.gpus + prefills * prefill.gpus
    prefill_price = jnp.where(split, prefills * prefill.gpus * prefill.pool.gpu.price, 0.0)
    variables = {
        "replicas": replicas,
        "prefill_replicas": prefills,
        "fleet_gpus": gpus,
        "fleet_cost_per_hour": replicas * decode.gpus * decode.pool.gpu.price + prefill_price,
        "fleet_request_throughput": rate * fed(replicas, prefills),
    }
    asked = is_set(settings.request_rate) | is_set(settings.gpu_budget)
    over = is_set(settings.gpu_budget) & (gpus > budget)
    return {k: jnp.where(asked, v, jnp.nan) for k, v in variables.items()}, over
