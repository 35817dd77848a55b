"""How the other requests in a decode step, whose number is random, slow one request down."""

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import TINY, larger, smaller
from sweep.formulas.serving.latency import deviate, late_share
from sweep.formulas.serving.replica import Deployment
from sweep.formulas.serving.timing import Step, step
from sweep.formulas.step.roofline import Load
from sweep.formulas.traffic.lengths import mean
from sweep.formulas.traffic.request import Request


def step_beside(deployment: Deployment, others: Array, chunk: Array | None = None) -> Step:
    """The step in which a request decodes, or prefills `chunk`, while `others` decode."""
    decoding = others + 1 if chunk is None else others
    load = Load(decoding, chunk, deployment.replica.ranks_with_work(others))
    return step(deployment.replica, deployment, load)


def decode_steps_by_bin(request: Request) -> Array:
    """The decode steps of the requests, and at least one."""
    return request.variety.decode_steps if request.variety else larger(request.decode_steps, 1.0)


def luck_of_drafts(request: Request) -> Array:
    """The squared cv of a request's steps, since its drafts are accepted at random. Its first step
    is certain."""
    assert request.step_variance is not None
    steps = larger(decode_steps_by_bin(request), 1.0)
    return request.step_variance * (steps - 1) / steps**2


def crowded_step(deployment: Deployment, others: Array, peakedness: Array) -> Array:
    """The seconds of a decode step with the batch that a request meets at the point's percentile.

    At any moment, the batch has a variance of `peakedness` times its mean. A full batch is slow and
    so stays full for longer, which adds to that. A request that outlasts those it meets averages
    some of it away.
    """
    places, steps = deployment.places, decode_steps_by_bin(deployment.request)
    assert places is not None
    most = places.number * deployment.replica.per_rank * deployment.replica.per_stage
    slowdown = 1 + larger(1 / places.uncrowded - 1, 0.0) * smaller(others / most, 1.0)
    lasting = mean(steps * steps) / mean(steps)  # the steps of a request that is met at random
    not_averaged = mean(lasting / (lasting + steps / 2))
    deviation = jnp.sqrt(others * peakedness * slowdown * not_averaged + TINY)
    met = others + deviate(late_share(deployment.settings.percentile)) * deviation
    return step_beside(deployment, smaller(met, larger(most - 1, others))).time.total
