"""Every variable of one point."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import pick
from sweep.formulas.fleet import fleet
from sweep.formulas.records import CLOSED, DISAGGREGATED, POISSON, Features, Point
from sweep.formulas.replica import Service, prepare
from sweep.formulas.sensitivity import Change, Metrics, scaled, slopes
from sweep.formulas.serving import Timing
from sweep.formulas.solver import NONE, TPOT_LIMIT, TTFT_LIMIT, Solution, solve, timing

SENSITIVE = ("ttft", "tpot", "throughput")


def predict(point: Point, features: Features, halvings: Array) -> dict[str, Array]:
    """The variables by name; a sensitivity is named `ttft_sensitivity:peak_flops`."""
    names = features.sensitivities
    changes: list[Change] = [
        None if name == "batch_size" else partial(scaled, name) for name in names
    ]
    variables, found = predict_with_slopes(point, features, halvings, changes)
    for name, metrics in zip(names, found, strict=True):
        for metric, slope in zip(SENSITIVE, metrics, strict=True):
            variables[f"{metric}_sensitivity:{name}"] = slope
    return variables


def predict_with_slopes(
    point: Point, features: Features, halvings: Array, changes: list[Change]
) -> tuple[dict[str, Array], list[Metrics]]:
    """The variables, and the slopes of SENSITIVE under each change."""
    service = prepare(point, features)
    results = []
    for arrivals in features.arrivals:
        solution = solve(service, features, arrivals, halvings)
        times = timing(service, features, arrivals, solution.load)
        if arrivals == POISSON and features.search:
            times = _on_the_limit(service, solution, times)
        variables = report(service, features, solution, times)
        found = slopes(point, features, arrivals, solution, changes) if changes else []
        unknown = jax.tree.map(lambda _: jnp.nan, found)
        results.append((variables, pick(jnp.isnan(variables["ttft"]), unknown, found)))
    if len(results) == 1:
        return results[0]
    return pick(point.settings.arrivals == POISSON, results[POISSON], results[CLOSED])


def _on_the_limit(service: Service, solution: Solution, times: Timing) -> Timing:
    """A fractional batch sits on its binding limit. The search stops a hair short, and a front
    would take that noise for a trade-off."""

    def met(code: int, value: Array, limit: Array) -> Array:
        binds = solution.keeps_limits & (solution.limited_by == code) & (value > 0.999 * limit)
        return jnp.where(binds, limit * (1 - 1e-6), value)  # float32 may round a limit up

    return times._replace(
        ttft=met(TTFT_LIMIT, times.ttft, service.settings.ttft_limit),
        tpot=met(TPOT_LIMIT, times.tpot, service.settings.tpot_limit),
    )


def report(
    service: Service, features: Features, solution: Solution, times: Timing
) -> dict[str, Array]:
    """Derive costs, memory and status. A point that cannot run keeps only its memory figures."""
    settings, replica = service.settings, service.replica
    fixed = settings.batch_size > 0
    batch = settings.batch_size
    if features.search:
        # The level that stands for one request finds it only to within the bisection's last step.
        lone = ~solution.keeps_limits & (jnp.abs(times.in_flight - 1) < 1e-3)
        batch = jnp.where(fixed, batch, jnp.where(lone, 1.0, times.in_flight))

    faults = _faults(service, batch)
    runs = ~(faults[0] | faults[1] | faults[2] | faults[3] | faults[4])
    faults.append(~solution.keeps_limits & ~(times.ttft <= settings.ttft_limit))
    faults.append(~solution.keeps_limits & ~(times.tpot <= settings.tpot_limit))

    gpus, price, power = replica.gpus, replica.price, replica.power
    if service.prefill is not None:
        ratio, prefill = times.prefill_replicas, service.prefill
        both = (
            gpus + ratio * prefill.gpus,
            price + ratio * prefill.price,
            power + ratio * prefill.power,
        )
        gpus, price, power = pick(runs & (ratio > 0), both, (gpus, price, power))
    throughput = times.request_rate * settings.output_tokens
    per_token = 1 / throughput
    timed = {
        "ttft": times.ttft,
        "tpot": times.tpot,
        "latency": times.ttft + service.request.later_tokens * times.tpot,
        "throughput": throughput,
        "throughput_per_gpu": throughput / gpus,
        "request_throughput": times.request_rate,
        "cost_per_million_tokens": price * (1e6 / 3600) * per_token,
        "energy_per_token": power * per_token,
        "prefill_compute_share": times.prefill_step.compute_bound / times.prefill_step.total,
        "decode_compute_share": times.decode_step.compute_bound / times.decode_step.total,
        "prefill_replicas_per_decode": times.prefill_replicas,
    }
    if features.fleet:
        variables, over_budget = fleet(service, times.request_rate, times.prefill_replicas)
        timed |= variables
        faults.append(over_budget)

    status = jnp.asarray(0)
    for code, fault in reversed(list(enumerate(faults, start=1))):
        status = jnp.where(fault, code, status)
    # The fullest attention rank holds whole sequences.
    held = jnp.where(replica.ranks > 1, jnp.ceil(batch / replica.ranks), batch)
    return {
        **{name: jnp.where(runs, value, jnp.nan) for name, value in timed.items()},
        "concurrency": jnp.where(runs | fixed, batch, jnp.nan),
        "gpu_count": gpus,
        "weight_memory": replica.weight_bytes,
        "kv_memory": jnp.where(runs | fixed, held, 1.0) * replica.sequence_bytes,
        "status": status.astype(jnp.int8),
        "limited_by": jnp.where(runs, solution.limited_by, NONE).astype(jnp.int8),
    }


def _faults(service: Service, batch: Array) -> list[Array]:
    """The reasons why a point cannot run, in the order of `status`."""
    replica, prefill = service.replica, service.prefill
    valid, weights_fit, holds_one = replica.valid, replica.free_bytes >= 0, replica.holds_one
    if prefill is not None:
        unused = service.settings.serving != DISAGGREGATED
        valid &= unused | prefill.valid
        weights_fit &= unused | (prefill.free_bytes >= 0)
        holds_one &= unused | prefill.holds_one
    cache_fits = holds_one & (batch <= replica.memory_cap)
    return [~valid, ~service.context_fits, ~weights_fit, ~cache_fits, batch > replica.token_cap]
