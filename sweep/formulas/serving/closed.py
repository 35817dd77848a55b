"""Aggregated serving with a fixed number of users: static batches, and continuous batching."""

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import TINY, larger, over, smaller
from sweep.formulas.fusion import together
from sweep.formulas.records import Features
from sweep.formulas.serving.replica import Deployment
from sweep.formulas.serving.thinking import randomness
from sweep.formulas.serving.timing import Timing, deal, step, use
from sweep.formulas.step.roofline import Load
from sweep.formulas.traffic.lengths import mean, mean_of_longest
from sweep.formulas.traffic.request import Request

BUNCHING = 0.5
"""The queue for prefill in a closed loop, as a share of that under Poisson arrivals. Requests
return in the order in which the queue let them go, so they collide less often."""


def static(deployment: Deployment, users: Array, features: Features) -> Timing:
    """Prefill the whole batch, then decode it until its longest output ends."""
    replica, request, settings = deployment.replica, deployment.request, deployment.settings
    batch = smaller(users, smaller(replica.memory.cap, replica.batch_cap))
    size, ranks = deal(replica, batch)
    prefill = step(replica, deployment, Load(None, size * request.prompt, ranks))
    decode = step(replica, deployment, Load(size, None, ranks))
    pipeline_fill = 1 + (smaller(batch, settings.pp) - 1) * replica.per_stage
    ttft = prefill.time.total * pipeline_fill
    tpot = decode.time.total * request.steps_per_token
    tokens = request.later_tokens
    if request.variety:
        steps = request.variety.decode_steps
        tokens *= mean_of_longest(steps, batch) / mean(steps)
    per_life = 1 / (ttft + tokens * tpot)
    prefill = prefill._replace(load=prefill.load._replace(decoding=jnp.zeros(())))
    rate, prefilling = batch * per_life, ttft * per_life
    ttft += (users - batch) / rate  # Little's law, for those who queue
    uses = use(ttft, settings.ttft_limit), use(tpot, settings.tpot_limit)
    return Timing(ttft, tpot, rate, users, prefill, decode, prefilling, *uses)


def request_tokens(request: Request) -> Array:
    """The tokens that one request puts into steps, from its prompt to its last output."""
    return request.prompt + request.decode_steps * request.verified


def most_decoding(deployment: Deployment) -> Array:
    """The requests that hold room in the cache when every step has `max_batched_tokens`."""
    replica, request = deployment.replica, deployment.request
    starts = replica.max_batched_tokens / request_tokens(request)
    return (starts * (request.decode_steps + 1) + 1) * replica.ranks * deployment.settings.pp


def unevenness(request: Request) -> Array | float:
    """The mean square of the prompts over their squared mean, by which a queue grows."""
    if request.squared_prompt is not None:
        return request.squared_prompt * request.per_prompt**2
    if not request.variety:
        return 1.0
    return mean((request.variety.prompts.middle * request.per_prompt) ** 2)


def closed_loop_wait(overload: Array, contention: Array) -> Array:
    """The positive root of w (w - overload) = contention.

    Saturated, w tends to `overload`; lightly loaded, to contention / |overload|.
    With overload = -9 and contention = 10, w = 1.
    """
    return (overload + jnp.sqrt(overload * overload + 4 * contention + TINY)) * 0.5


def _in_the_cache(deployment: Deployment, users: Array) -> tuple[Array, Array, Array]:
    """The users who run, how often each is preempted, and all the tokens that it then prefills."""
    replica = deployment.replica
    preemptions = replica.preemptions(smaller(users, most_decoding(deployment)))
    prefilled = deployment.request.prompt + preemptions * replica.memory.filling.repeated
    return together((replica.running(users), preemptions, prefilled))


def _random_wait(deployment: Deployment, others: Array, prefill: Array, life: Array) -> Array:
    """The wait for prefill of users who pause, and so arrive at random in time and not in steps.

    Pollaczek and Khinchine's wait, at a rate of others / (life + wait), is a quadratic's root.
    """
    contention = others * unevenness(deployment.request) * prefill**2 / 2
    wait = closed_loop_wait(others * prefill - life, contention)
    return wait * randomness(deployment.settings.think_time, prefill)


def continuous(deployment: Deployment, users: Array, features: Features) -> Timing:
    """Count the steps of a request's life, and how many of them carry a prompt chunk.

    The counts do not depend on the hardware, so faster hardware never gives a slower answer.
    """
    replica, request, settings = deployment.replica, deployment.request, deployment.settings
    batch, preemptions, prefilled = _in_the_cache(deployment, users)
    each, ranks = deal(replica, batch)
    tokens = prefilled + request.decode_steps * request.verified
    admission = replica.admission_steps(each - 1, ranks)
    decoding_share = request.decode_steps / (request.decode_steps + 1)
    decode_tokens = (each - 1) * request.verified * decoding_share
    room = larger(
        replica.max_batched_tokens - decode_tokens,
        replica.max_batched_tokens * (prefilled / tokens),
    )
    prompt_steps = over(request.prompt, room)
    unhindered = admission + larger(prompt_steps, 1.0) + request.decode_steps

    # A request takes at least the steps that all users' tokens need, at max_batched_tokens each.
    # At a light load its wait is that of an M/G/1 queue. One quadratic has both as its limits.
    overload = each * tokens * (1 / replica.max_batched_tokens) - unhindered
    contention = BUNCHING / 2 * unevenness(request) * (each - 1) * prompt_steps * prompt_steps
    waiting = closed_loop_wait(overload, contention)
    per_step = over(1.0, unhindered + waiting)

    others = (each - 1) * per_step  # requests that start in a step
    prompts = larger(each * per_step, 1 + others * 0.5)  # in a step that has any
    to_prefill = others * prefilled  # tokens in the mean step
    chunk = smaller(larger(prompts * over(prefilled, 1 + preemptions), to_prefill), room)
    decoding = others * request.decode_steps
    prefill = step(replica, deployment, Load(decoding, chunk, ranks))
    decode = step(replica, deployment, Load(decoding + 1, None, ranks))
    stalled = smaller(over(to_prefill, chunk), 1.0)
    mean_step = decode.time.total + stalled * larger(prefill.time.total - decode.time.total, 0.0)

    # A life holds every user's prefill. This binds when outputs are only a few tokens: then more of
    # its other steps are stalled, and what even those cannot carry delays the first token.
    own = replica.request_overhead + (larger(prompt_steps, 1.0) + waiting) * prefill.time.total
    prefills = each * prefill.time.total * larger(1 / prompts, prompt_steps)
    filled_step = over(prefills - own, larger(admission + request.decode_steps, 1.0))
    mean_step = larger(mean_step, smaller(filled_step, prefill.time.total))

    tpot = mean_step * request.steps_per_token
    ttft = larger(prefills - request.later_tokens * tpot, own + admission * mean_step)
    if features.thinking:
        queued = waiting * prefill.time.total
        life = ttft - queued + request.later_tokens * tpot
        ttft += larger(_random_wait(deployment, each - 1, prefills / each, life) - queued, 0.0)
    per_life = 1 / (ttft + request.later_tokens * tpot)
    rate = batch * per_life
    ttft += (users - batch) / rate  # Little's law, for those who queue
    uses = use(ttft, settings.ttft_limit), use(tpot, settings.tpot_limit)
    return Timing(ttft, tpot, rate, users, prefill, decode, prefills * per_life, *uses)
