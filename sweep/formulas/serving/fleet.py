"""From one replica to a fleet of whole ones."""

from functools import reduce
from operator import or_

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import ENDLESS, TINY, given, is_set, larger, pick, smaller
from sweep.formulas.records import Settings
from sweep.formulas.serving.disaggregation import workers
from sweep.formulas.serving.replica import Deployment
from sweep.formulas.serving.timing import Timing

ROUNDING = 1 - 1e-6
"""Keeps float32 noise in a rate that fits exactly from adding a replica."""


def needed(settings: Settings, full: Timing) -> Array:
    """The decode replicas that the load fills, unrounded, if each is as `full`; else NaN."""
    users = jnp.where(settings.think_time > 0, jnp.floor(full.users), full.users)
    by_users = jnp.where(is_set(settings.users), settings.users / users, jnp.nan)
    by_rate = settings.request_rate / full.request_rate
    return jnp.where(is_set(settings.request_rate), by_rate, by_users)


def counts(deployment: Deployment, full: Timing) -> tuple[Array, Array]:
    """The decode and prefill replicas: as given, or the fewest that carry the load, or else the
    most that the GPU budget buys. With worker counts, they are whole copies of the two pools."""
    settings, decode = deployment.settings, deployment.replica
    prefill, ratio = deployment.prefill or decode, jnp.asarray(full.prefill_replicas)
    disaggregated, budget = ratio > 0, given(settings.gpu_budget, ENDLESS)

    # A budget's best split rounds one pool's balanced size down or up; the other has the rest.
    balanced = budget / (decode.gpus + ratio * prefill.gpus)
    most = jnp.where(disaggregated, 0.0, jnp.floor(balanced))
    for rounded in (jnp.floor, jnp.ceil) if deployment.prefill else ():
        replicas, prefills = rounded(balanced), rounded(balanced * ratio)
        by_decode = _fed(
            ratio, replicas, jnp.floor((budget - replicas * decode.gpus) / prefill.gpus)
        )
        by_prefill = _fed(
            ratio, jnp.floor((budget - prefills * prefill.gpus) / decode.gpus), prefills
        )
        most = jnp.where(disaggregated, larger(most, larger(by_decode, by_prefill)), most)
    has_load = is_set(settings.request_rate) | is_set(settings.users)
    load = jnp.where(has_load, needed(settings, full), most)
    load = given(settings.replicas, load)
    matched = _whole(load), jnp.where(disaggregated, _whole(load * ratio), 0.0)
    if deployment.prefill is None:
        return matched
    pools = workers(settings)
    fitting = jnp.floor(budget / (pools.decode * decode.gpus + pools.prefill * prefill.gpus))
    copies = given(settings.replicas, _whole(jnp.where(has_load, load / pools.decode, fitting)))
    return pick(
        disaggregated & pools.given, (copies * pools.decode, copies * pools.prefill), matched
    )


def fleet(deployment: Deployment, full: Timing) -> dict[str, Array]:
    """The fleet's variables, from a replica at full load. They are NaN where none is asked for."""
    settings, decode = deployment.settings, deployment.replica
    prefill, ratio = deployment.prefill or decode, jnp.asarray(full.prefill_replicas)
    replicas, prefills = counts(deployment, full)
    prefill_price = jnp.where(ratio > 0, prefills * prefill.gpus * prefill.pool.gpu.price, 0.0)
    working = _fed(ratio, replicas, prefills)
    variables = {
        "replicas": replicas,
        "prefill_replicas": prefills,
        "fleet_gpus": replicas * decode.gpus + prefills * prefill.gpus,
        "fleet_cost_per_hour": replicas * decode.gpus * decode.pool.gpu.price + prefill_price,
        "fleet_request_throughput": full.request_rate * working,
        "utilization": needed(settings, full) / working,
    }
    sizes = settings.request_rate, settings.users, settings.replicas, settings.gpu_budget
    asked = reduce(or_, map(is_set, sizes))
    return {name: jnp.where(asked, value, jnp.nan) for name, value in variables.items()}


def _whole(replicas: Array) -> Array:
    return larger(jnp.ceil(replicas * ROUNDING), 1.0)


def _fed(ratio: Array, replicas: Array, prefills: Array) -> Array:
    """The decode replicas that have work, if each needs `ratio` prefill replicas."""
    return jnp.where(ratio > 0, smaller(replicas, prefills / larger(ratio, TINY)), replicas)
