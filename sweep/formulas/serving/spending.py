"""The GPUs, money and power that one decode replica takes, with its share of a prefill pool."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import clipped, larger, pick, smaller
from sweep.formulas.records import CONTINUOUS, DISAGGREGATED
from sweep.formulas.serving.replica import Deployment, Replica
from sweep.formulas.serving.timing import Step, Timing


class Spending(NamedTuple):
    """Prices are in USD per hour, and power in watts."""

    gpus: Array
    price: Array
    input_price: Array  # the part of it that goes to prompts
    output_price: Array
    power_drawn: Array  # by the GPUs, at this load
    power_provisioned: Array  # the rating of the GPUs and their hosts


def spending(deployment: Deployment, times: Timing) -> Spending:
    """In the way that the point is served."""
    aggregated = _aggregated(deployment, times)
    if deployment.prefill is None:
        return aggregated
    disaggregated = _disaggregated(deployment.replica, deployment.prefill, times)
    return pick(deployment.settings.serving == DISAGGREGATED, disaggregated, aggregated)


def _aggregated(deployment: Deployment, times: Timing) -> Spending:
    """Prompts pay for their steps; of a mixed step, for the time that they add to it."""
    replica = deployment.replica
    gpus, gpu = replica.gpus, replica.pool.gpu
    prefilling = clipped(times.prefilling, 0.0, 1.0)
    added = larger(1 - times.decode.time.total / times.prefill.time.total, 0.0)
    for_prompts = prefilling * jnp.where(deployment.settings.serving == CONTINUOUS, added, 1.0)
    watts = _blend(prefilling, _watts(replica, times.prefill), _watts(replica, times.decode))
    return Spending(
        gpus=gpus,
        price=gpus * gpu.price,
        input_price=gpus * gpu.price * for_prompts,
        output_price=gpus * gpu.price * (1 - for_prompts),
        power_drawn=gpus * watts,
        power_provisioned=gpus * (gpu.power + gpu.host_power),
    )


def _disaggregated(decode: Replica, prefill: Replica, times: Timing) -> Spending:
    """Prompts pay for the prefill pool, which idles between them, and outputs for the other."""
    decode_gpu, prefill_gpu = decode.pool.gpu, prefill.pool.gpu
    prefill_gpus = times.prefill_replicas * prefill.gpus
    input_price, output_price = prefill_gpus * prefill_gpu.price, decode.gpus * decode_gpu.price
    idle_watts = prefill.pool.engine.idle_power * prefill_gpu.power
    prefilling = clipped(times.prefilling, 0.0, 1.0)
    prefill_watts = _blend(prefilling, _watts(prefill, times.prefill), idle_watts)
    return Spending(
        gpus=decode.gpus + prefill_gpus,
        price=input_price + output_price,
        input_price=input_price,
        output_price=output_price,
        power_drawn=decode.gpus * _watts(decode, times.decode) + prefill_gpus * prefill_watts,
        power_provisioned=decode.gpus * (decode_gpu.power + decode_gpu.host_power)
        + prefill_gpus * (prefill_gpu.power + prefill_gpu.host_power),
    )


def _watts(replica: Replica, step: Step) -> Array:
    """One GPU's draw: its idle share, and a share for its compute and its bandwidth in use."""
    engine, time = replica.pool.engine, step.time
    computing = engine.compute_power * engine.compute_efficiency * time.computing
    streaming = engine.memory_power * engine.memory_efficiency * time.streaming
    share = smaller(engine.idle_power + (computing + streaming) / time.total, 1.0)
    return share * replica.pool.gpu.power


def _blend(share: Array, one: Array, other: Array) -> Array:
    """`one` for a share of the time, and `other` for the rest."""
    return other + share * (one - other)
