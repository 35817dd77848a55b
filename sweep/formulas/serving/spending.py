"""The GPUs, money and power that one decode replica takes, with its share of a prefill pool."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import blend, clipped, larger, pick, smaller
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


def prompt_share(deployment: Deployment, times: Timing) -> Array:
    """The share of a decode replica's time that goes to prompts: of a mixed step, what they add."""
    serving = deployment.settings.serving
    added = larger(1 - times.decode.time.total / times.prefill.time.total, 0.0)
    share = clipped(times.prefilling, 0.0, 1.0) * jnp.where(serving == CONTINUOUS, added, 1.0)
    return jnp.where(serving == DISAGGREGATED, 0.0, share)


def _aggregated(deployment: Deployment, times: Timing) -> Spending:
    """Prompts pay for their share of the time."""
    replica, for_prompts = deployment.replica, prompt_share(deployment, times)
    gpus, gpu = replica.gpus, replica.pool.gpu
    prefilling = clipped(times.prefilling, 0.0, 1.0)
    between = blend(times.busy, _watts(replica, times.decode), _idle_watts(replica))
    watts = blend(prefilling, _watts(replica, times.prefill), between)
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
    decode_watts = blend(times.busy, _watts(decode, times.decode), _idle_watts(decode))
    prefilling = clipped(times.prefilling, 0.0, 1.0)
    prefill_watts = blend(prefilling, _watts(prefill, times.prefill), _idle_watts(prefill))
    return Spending(
        gpus=decode.gpus + prefill_gpus,
        price=input_price + output_price,
        input_price=input_price,
        output_price=output_price,
        power_drawn=decode.gpus * decode_watts + prefill_gpus * prefill_watts,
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


def _idle_watts(replica: Replica) -> Array:
    return replica.pool.engine.idle_power * replica.pool.gpu.power
