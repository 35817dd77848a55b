"""A step-by-step scheduler: the slow and obvious judge of the analytical model.

It has a token budget, serves running requests first, and takes each step's time from the product.
"""

from collections import deque
from itertools import product

import jax
import numpy as np

from sweep.execution import points
from sweep.formulas.serving.replica import prepare
from sweep.formulas.step.roofline import Load, step_time
from sweep.results.reader import load_grid

MAX_RUNNING = 1024


@jax.jit
def _times(service, decoding, prompt):
    costs, request = service.replica.costs, service.request
    mixed = step_time(costs, request, Load(decoding[:, None], prompt[None, :], 1.0)).total
    return step_time(costs, request, Load(decoding, None, 1.0)).total, mixed


def step_times(**parameters):
    """A function from a step's decoding sequences and prompt tokens to its seconds."""
    columns = load_grid(None, parameters | {"batch_size": 1}).columns
    service = jax.jit(prepare, static_argnums=1)(points.point(columns), points.features(columns))
    decoding, prompt = np.arange(MAX_RUNNING + 1.0), np.arange(8192 + 1.0)
    decode, mixed = map(np.asarray, _times(service, decoding, np.maximum(prompt, 1)))
    return lambda sequences, tokens: (
        mixed.item(sequences, tokens) if tokens else decode.item(sequences)
    )


def simulate(step, prompt, output, budget, requests, *, rate=None, users=None, seed=0):
    """Serve Poisson arrivals at `rate`, or `users` who each ask again when answered.

    In a closed loop outputs vary by 20%, as in benchmarks; equal ones would stay in lockstep.
    """
    random = np.random.default_rng(seed)
    future = deque(np.cumsum(random.exponential(1 / rate, requests)) if rate else [0.0] * users)
    waiting, ends, done = deque(), {}, []
    now, number, running = 0.0, 0, 0
    while len(done) < requests:
        if not waiting and not running:
            now = max(now, future[0])
        while future and future[0] <= now:
            waiting.append([future.popleft(), prompt])
        room, tokens, started = budget - running, 0, []
        while waiting and tokens < room and running + len(started) < MAX_RUNNING:
            taken = min(waiting[0][1], room - tokens)
            waiting[0][1] -= taken
            tokens += taken
            if not waiting[0][1]:
                started.append(waiting.popleft()[0])
        now += step(running, tokens)
        number += 1
        for arrival in started:
            length = output if rate else round(output * random.uniform(0.8, 1.2))
            ends.setdefault(number + length - 1, []).append((arrival, now, length))
        running += len(started)
        for arrival, first, length in ends.pop(number, ()):
            running -= 1
            done.append(
                (arrival, first - arrival, (now - first) / (length - 1), now - arrival, now)
            )
            if users:
                future.append(now)

    _, ttft, tpot, latency, end = np.array(done[requests // 5 : requests - requests // 20]).T
    achieved = (len(end) - 1) / (end[-1] - end[0])
    return {
        "throughput": achieved * output,
        "in_flight": achieved * latency.mean(),
        "ttft": ttft.mean(),
        "tpot": tpot.mean(),
        "ttft_p99": np.percentile(ttft, 99),
        "tpot_p50": np.median(tpot),
        "tpot_p99": np.percentile(tpot, 99),
    }


def poisson_cases(system, requests, users):
    """Simulated runs over lengths, budgets and loads, as rows for `sweep.evaluate`."""
    for prompt, output in product((128, 512, 2048, 8192), (64, 256, 1024)):
        step = step_times(**system, input_tokens=prompt, output_tokens=output)
        for budget in (512, 2048, 8192):
            shape = (step, prompt, output, budget)
            saturation = (
                simulate(*shape, 8 * users, users=min(users, budget // 2))["throughput"] / output
            )
            for load in (0.2, 0.5, 0.7, 0.85):
                seen = simulate(*shape, requests, rate=load * saturation)
                row = {
                    "input_tokens": prompt,
                    "output_tokens": output,
                    "max_batched_tokens": budget,
                }
                yield (
                    system
                    | row
                    | {"batch_size": seen["in_flight"], "load": load}
                    | {f"simulated_{name}": value for name, value in seen.items()}
                )
