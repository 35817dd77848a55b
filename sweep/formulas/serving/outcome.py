"""What a load comes to: latency, cost, power, memory and status."""

from collections.abc import Callable
from functools import reduce
from operator import or_

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import clipped, is_set, larger, pick, smaller
from sweep.formulas.codes import Bound, Status
from sweep.formulas.records import CONTINUOUS, DISAGGREGATED, Features
from sweep.formulas.serving.fleet import fleet
from sweep.formulas.serving.replica import Deployment, Replica
from sweep.formulas.serving.solver import Solution
from sweep.formulas.serving.timing import Step, Timing

Variables = dict[str, Array]


def _power(replica: Replica, step: Step | None) -> Array:
    """One GPU's watts during a step, from how much of its compute and bandwidth is in use."""
    engine = replica.pool.engine
    share = engine.idle_power
    if step is not None:
        busy = engine.compute_power * engine.compute_efficiency * step.time.computing
        busy += engine.memory_power * engine.memory_efficiency * step.time.streaming
        share = smaller(share + busy / step.time.total, 1.0)
    return share * replica.pool.gpu.power


def performance(deployment: Deployment, times: Timing) -> Variables:
    """The variables that change smoothly with the load."""
    settings, request, replica = deployment.settings, deployment.request, deployment.replica
    gpu, prefilling = replica.pool.gpu, clipped(times.prefilling, 0.0, 1.0)
    decoding_watts = _power(replica, times.decode)
    # In a mixed step, the prompts pay for what they add to it.
    added = larger(1 - times.decode.time.total / times.prefill.time.total, 0.0)
    for_prompts = prefilling * jnp.where(settings.serving == CONTINUOUS, added, 1.0)
    totals = (
        replica.gpus,
        replica.gpus * gpu.price * for_prompts,
        replica.gpus * gpu.price * (1 - for_prompts),
        replica.gpus * gpu.price,
        replica.gpus
        * (decoding_watts + prefilling * (_power(replica, times.prefill) - decoding_watts)),
        replica.gpus * (gpu.power + gpu.host_power),
    )
    if prefill := deployment.prefill:
        count, other = times.prefill_replicas * prefill.gpus, prefill.pool.gpu
        watts = prefilling * _power(prefill, times.prefill) + (1 - prefilling) * _power(
            prefill, None
        )
        both = (
            replica.gpus + count,
            count * other.price,
            totals[3],
            totals[3] + count * other.price,
            replica.gpus * decoding_watts + count * watts,
            totals[5] + count * (other.power + other.host_power),
        )
        totals = pick(settings.serving == DISAGGREGATED, both, totals)
    gpus, input_price, output_price, price, watts, provisioned = totals

    throughput = times.request_rate * request.output_tokens
    per_token, per_million = 1 / throughput, 1e6 / 3600
    return {
        "ttft": times.ttft,
        "tpot": times.tpot,
        "latency": times.ttft + request.later_tokens * times.tpot - times.overcount,
        "throughput": throughput,
        "throughput_per_gpu": throughput / gpus,
        "request_throughput": times.request_rate,
        "concurrency": times.in_flight,
        "gpu_count": gpus,
        "cost_per_million_tokens": price * per_million * per_token,
        "input_cost_per_million_tokens": input_price
        * per_million
        / (times.request_rate * request.input_tokens),
        "output_cost_per_million_tokens": output_price * per_million * per_token,
        "energy_per_token": watts * per_token,
        "power_draw": watts / gpus,
        "throughput_per_megawatt": throughput * 1e6 / provisioned,
        "prefill_compute_share": times.prefill.time.compute_bound / times.prefill.time.total,
        "decode_compute_share": times.decode.time.compute_bound / times.decode.time.total,
        "prefill_replicas_per_decode": jnp.asarray(times.prefill_replicas),
        "weight_memory": replica.memory.weights,
        "kv_capacity": replica.memory.capacity,
        "kv_memory": times.in_flight / replica.ranks * replica.memory.sequence
        + replica.memory.shared,
    }


def outcome(
    deployment: Deployment, features: Features, solution: Solution, times: Timing
) -> Variables:
    """Every variable. A point that cannot run keeps only its memory figures."""
    settings, replica = deployment.settings, deployment.replica
    fixed, batch = is_set(settings.batch_size), settings.batch_size
    if features.search:
        # The level that stands for one request finds it only to within the bisection's last step.
        lone = ~solution.keeps_limits & (jnp.abs(times.in_flight - 1) < 1e-3)
        batch = jnp.where(fixed, batch, jnp.where(lone, 1.0, times.in_flight))
    # Where users wait for room, they hold none.
    waits = (settings.serving == DISAGGREGATED) & is_set(settings.decode_workers)
    waits |= features.queue & (settings.serving == CONTINUOUS)
    holding = jnp.where(
        waits, smaller(batch, smaller(replica.memory.cap, replica.batch_cap)), batch
    )

    faults = _faults(deployment, holding)
    runs = ~reduce(or_, faults.values())
    faults[Status.TTFT_LIMIT_MISSED] = ~solution.keeps_limits & ~(times.ttft <= settings.ttft_limit)
    faults[Status.TPOT_LIMIT_MISSED] = ~solution.keeps_limits & ~(times.tpot <= settings.tpot_limit)
    timed = performance(deployment, times)
    if features.fleet:
        ratio = jnp.asarray(times.prefill_replicas)
        variables, faults[Status.OVER_BUDGET] = fleet(deployment, times.request_rate, ratio)
        timed |= variables

    status = jnp.asarray(0)
    for code, fault in reversed(faults.items()):
        status = jnp.where(fault, int(code), status)
    # The fullest attention rank holds whole sequences.
    held = jnp.where(replica.ranks > 1, jnp.ceil(holding / replica.ranks), holding)
    memory = replica.memory
    return {name: jnp.where(runs, value, jnp.nan) for name, value in timed.items()} | {
        "concurrency": jnp.where(runs | fixed, batch, jnp.nan),
        "gpu_count": jnp.where(runs, timed["gpu_count"], replica.gpus)
        if deployment.prefill
        else replica.gpus,
        "weight_memory": memory.weights,
        "kv_capacity": memory.capacity,
        "kv_memory": jnp.where(runs | fixed, held, 1.0) * memory.sequence + memory.shared,
        "status": status.astype(jnp.int8),
        "limited_by": jnp.where(runs, solution.limited_by, int(Bound.NONE)).astype(jnp.int8),
    }


def _faults(deployment: Deployment, batch: Array) -> dict[Status, Array]:
    """The reasons why a point cannot run. The first that holds is its status."""

    def in_either(fault: Callable[[Replica], Array]) -> Array:
        if deployment.prefill is None:
            return fault(deployment.replica)
        split = deployment.settings.serving == DISAGGREGATED
        return fault(deployment.replica) | (split & fault(deployment.prefill))

    overfull = batch > deployment.replica.memory.cap
    return {
        Status.UNSUPPORTED: in_either(lambda replica: replica.pool.engine.supported == 0),
        Status.INVALID_PARALLELISM: in_either(lambda replica: ~replica.valid),
        Status.CONTEXT_TOO_LONG: ~deployment.context_fits,
        Status.WEIGHTS_DO_NOT_FIT: in_either(lambda replica: replica.memory.capacity < 0),
        Status.KV_CACHE_DOES_NOT_FIT: in_either(lambda r: ~r.memory.holds_longest) | overfull,
        Status.BATCH_TOO_LARGE: batch > deployment.replica.token_cap,
    }
