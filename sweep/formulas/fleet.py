"""From one replica to a fleet of whole ones."""

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import TINY, larger, pick, smaller
from sweep.formulas.replica import Service

ROUNDING = 1 - 1e-6
"""Keeps float32 noise in a rate that fits exactly from adding a replica."""


def fleet(service: Service, rate: Array, ratio: Array) -> tuple[dict[str, Array], Array]:
    """The fleet's variables, and whether it exceeds the budget.

    One replica carries `rate` requests per second with `ratio` prefill replicas.
    """
    settings, decode = service.settings, service.replica
    prefill = service.prefill or decode
    budget = jnp.where(settings.gpu_budget > 0, settings.gpu_budget, jnp.inf)

    needed = settings.request_rate / rate * ROUNDING
    fewest = (jnp.ceil(needed), jnp.ceil(needed * ratio))

    def carried(replicas: Array, prefills: Array) -> Array:
        return rate * jnp.where(
            ratio > 0, smaller(replicas, prefills / larger(ratio, TINY)), replicas
        )

    def filled(prefills: Array) -> tuple[Array, Array]:
        prefills = jnp.where(ratio > 0, larger(prefills, 1.0), 0.0)
        room = jnp.floor((budget - prefills * prefill.gpus) / decode.gpus)
        useful = jnp.where(ratio > 0, jnp.ceil(prefills / larger(ratio, TINY)), room)
        replicas = larger(smaller(room, useful), 1.0)
        return replicas, smaller(prefills, jnp.ceil(replicas * ratio))

    # The best split of a budget rounds the balanced number of prefill replicas down or up.
    balance = budget * ratio / (decode.gpus + ratio * prefill.gpus)
    fewer = filled(jnp.floor(balance))
    more = filled(smaller(jnp.ceil(balance), jnp.floor((budget - decode.gpus) / prefill.gpus)))
    most = pick(carried(*more) > carried(*fewer), more, fewer)

    replicas, prefills = pick(settings.request_rate > 0, fewest, most)
    asked = (settings.request_rate > 0) | (settings.gpu_budget > 0)
    gpus = replicas * decode.gpus + prefills * prefill.gpus
    variables = {
        "replicas": replicas,
        "prefill_replicas": prefills,
        "fleet_gpus": gpus,
        "fleet_cost_per_hour": replicas * decode.price
        + jnp.where(ratio > 0, prefills * prefill.price, 0.0),
        "fleet_request_throughput": carried(replicas, prefills),
    }
    return {k: jnp.where(asked, v, jnp.nan) for k, v in variables.items()}, gpus > budget
