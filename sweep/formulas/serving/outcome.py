"""What a load comes to: latency, cost, power, memory and status."""

from collections.abc import Callable
from functools import reduce
from operator import or_

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import ENDLESS, given, is_set, smaller
from sweep.formulas.codes import Bound, Status
from sweep.formulas.records import DISAGGREGATED, Features
from sweep.formulas.serving.demand import at_given_load
from sweep.formulas.serving.fleet import fleet
from sweep.formulas.serving.operating import Operating
from sweep.formulas.serving.replica import Deployment, Replica
from sweep.formulas.serving.spending import spending
from sweep.formulas.serving.timing import Timing

Variables = dict[str, Array]

MILLION, SECONDS_PER_HOUR = 1e6, 3600
UTILIZATION_ERROR = 1e-3
"""The search for a replica's full load stops within this share of it."""
SLO_STATUS = {
    Bound.TTFT_LIMIT: Status.TTFT_LIMIT_MISSED,
    Bound.TPOT_LIMIT: Status.TPOT_LIMIT_MISSED,
}


def performance(deployment: Deployment, times: Timing) -> Variables:
    """The variables that change smoothly with the load."""
    request, replica, memory = deployment.request, deployment.replica, deployment.replica.memory
    spent = spending(deployment, times)
    throughput = times.request_rate * request.output_tokens
    input_throughput = times.request_rate * request.input_tokens
    # The hours that a million tokens take turn USD per hour into USD per million tokens.
    output_hours = MILLION / SECONDS_PER_HOUR / throughput
    input_hours = MILLION / SECONDS_PER_HOUR / input_throughput
    return {
        "ttft": times.ttft,
        "tpot": times.tpot,
        "latency": times.ttft + request.later_tokens * times.tpot - times.overcount,
        "throughput": throughput,
        "throughput_per_gpu": throughput / spent.gpus,
        "tokens_per_user": 1 / times.tpot,
        "total_throughput_per_gpu": (throughput + input_throughput) / spent.gpus,
        "request_throughput": times.request_rate,
        "concurrency": times.in_flight,
        "cache_hit_rate": jnp.asarray(times.hit_rate),
        "gpu_count": spent.gpus,
        "cost_per_million_tokens": spent.price * output_hours,
        "input_cost_per_million_tokens": spent.input_price * input_hours,
        "output_cost_per_million_tokens": spent.output_price * output_hours,
        "energy_per_token": spent.power_drawn / throughput,
        "power_draw": spent.power_drawn / spent.gpus,
        "throughput_per_megawatt": throughput * MILLION / spent.power_provisioned,
        "prefill_compute_share": times.prefill.time.compute_bound / times.prefill.time.total,
        "decode_compute_share": times.decode.time.compute_bound / times.decode.time.total,
        "prefill_replicas_per_decode": jnp.asarray(times.prefill_replicas),
        "weight_memory": memory.weights,
        "kv_capacity": memory.capacity,
        "kv_memory": times.in_flight / replica.ranks * memory.sequence + memory.shared,
    }


def outcome(deployment: Deployment, features: Features, operating: Operating) -> Variables:
    """Every variable. A point that cannot run keeps only its memory figures, and one whose queue
    grows without end also those of its fleet."""
    settings, replica, memory = deployment.settings, deployment.replica, deployment.replica.memory
    times, meets_slos = operating.times, operating.solution.meets_slos
    batch, holding = _batches(deployment, features, operating)

    faults = _faults(deployment, holding)
    starts = ~reduce(or_, faults.values())
    runs = starts & operating.keeps_up
    faults[Status.TTFT_LIMIT_MISSED] = runs & ~meets_slos & ~(times.ttft <= settings.ttft_limit)
    faults[Status.TPOT_LIMIT_MISSED] = runs & ~meets_slos & ~(times.tpot <= settings.tpot_limit)
    timed = performance(deployment, times)
    variables = {name: jnp.where(runs, value, jnp.nan) for name, value in timed.items()}
    if features.fleet:
        of_fleet = fleet(deployment, operating.full)
        variables |= {name: jnp.where(starts, value, jnp.nan) for name, value in of_fleet.items()}
        beyond = is_set(settings.replicas) & (of_fleet["utilization"] > 1 + UTILIZATION_ERROR)
        faults[Status.OVERLOADED] = ~operating.keeps_up | (is_set(settings.request_rate) & beyond)
        # Users are whole, so the fullest replica can miss an SLO that the fleet's mean meets.
        for bound, missed in SLO_STATUS.items():
            crowded = runs & is_set(settings.users) & beyond & (operating.limited_by == bound)
            faults[missed] |= crowded
        faults[Status.OVER_BUDGET] = of_fleet["fleet_gpus"] > given(settings.gpu_budget, ENDLESS)

    status = jnp.asarray(0)
    for code, fault in reversed(faults.items()):
        status = jnp.where(fault, int(code), status)
    # The fullest attention rank holds whole sequences.
    held = jnp.where(replica.ranks > 1, jnp.ceil(holding / replica.ranks), holding)
    fixed = is_set(settings.batch_size) & ~at_given_load(settings)
    return variables | {
        "concurrency": jnp.where(runs | fixed, batch, jnp.nan),
        "gpu_count": jnp.where(runs, timed["gpu_count"], replica.gpus)
        if deployment.prefill
        else replica.gpus,
        "weight_memory": memory.weights,
        "kv_capacity": memory.capacity,
        "kv_memory": jnp.where(starts | fixed, held, 1.0) * memory.sequence + memory.shared,
        "status": status.astype(jnp.int8),
        "limited_by": jnp.where(starts, operating.limited_by, int(Bound.NONE)).astype(jnp.int8),
    }


def _batches(deployment: Deployment, features: Features, at: Operating) -> tuple[Array, Array]:
    """A replica's requests in flight, and those of them that need room in its cache."""
    settings, replica, in_flight = deployment.settings, deployment.replica, at.times.in_flight
    batch = settings.batch_size
    if features.search:
        # The level that stands for one request finds it only to within the bisection's last step.
        lone = ~at.solution.meets_slos & (jnp.abs(in_flight - 1) < 1e-3)
        batch = given(batch, jnp.where(lone, 1.0, in_flight))
    queues = (settings.serving == DISAGGREGATED) & is_set(settings.decode_workers)
    if features.loaded:
        batch = jnp.where(at_given_load(settings), in_flight, batch)
        queues |= at_given_load(settings)
    places = smaller(replica.memory.cap, replica.batch_cap)
    return batch, smaller(batch, jnp.where(queues, places, given(settings.max_batch_size, ENDLESS)))


def _faults(deployment: Deployment, batch: Array) -> dict[Status, Array]:
    """The reasons why a point cannot run. The first that holds is its status."""

    def in_either(fault: Callable[[Replica], Array]) -> Array:
        if deployment.prefill is None:
            return fault(deployment.replica)
        disaggregated = deployment.settings.serving == DISAGGREGATED
        return fault(deployment.replica) | (disaggregated & fault(deployment.prefill))

    overfull = batch > deployment.replica.memory.cap
    return {
        Status.UNSUPPORTED: deployment.supported == 0,
        Status.INVALID_PARALLELISM: in_either(lambda replica: ~replica.valid),
        Status.CONTEXT_TOO_LONG: ~deployment.context_fits,
        Status.WEIGHTS_DO_NOT_FIT: in_either(lambda replica: replica.memory.capacity < 0),
        Status.KV_CACHE_DOES_NOT_FIT: in_either(lambda r: ~r.memory.holds_longest) | overfull,
        Status.BATCH_TOO_LARGE: batch > deployment.replica.token_cap,
    }
