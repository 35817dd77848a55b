"""How the other requests in a decode step, whose number is random, slow one request down."""

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import TINY, clipped, larger
from sweep.formulas.serving.replica import Deployment
from sweep.formulas.serving.timing import Step, ranks_with_work, step
from sweep.formulas.step.roofline import Load
from sweep.formulas.traffic.lengths import mean
from sweep.formulas.traffic.request import Request

UNLUCKY = 2.0
"""Standard deviations above the mean batch at which the slope of the step time is taken."""
MAX_CROWDING = 0.95
"""Of a step. The rest is what a lone request would still take."""


def step_beside(deployment: Deployment, others: Array, chunk: Array | None = None) -> Step:
    """The step in which a request decodes, or prefills `chunk`, while `others` decode."""
    decoding = others + 1 if chunk is None else others
    load = Load(decoding, chunk, ranks_with_work(deployment.replica, others))
    return step(deployment.replica, deployment, load)


def crowding(deployment: Deployment, others: Array, decode: Step) -> Array:
    """The seconds of a decode step that are due to the others in it: slope x others.

    Their number is Poisson, so its standard deviation is the square root of its mean.
    """
    more, seconds = 1 + UNLUCKY * jnp.sqrt(others + TINY), decode.time.total
    slope = (step_beside(deployment, others + more).time.total - seconds) / more
    return clipped(slope * others, 0.0, MAX_CROWDING * seconds)


def decode_steps_by_bin(request: Request) -> Array:
    """The decode steps of the requests, and at least one."""
    return request.variety.decode_steps if request.variety else larger(request.decode_steps, 1.0)


def crowd_variance(request: Request, decode: Step, crowding: Array, others: Array) -> Array:
    """The variance of a request's mean step that comes from the size of the batch.

    One step has slope^2 x others. A request that outlasts those it meets averages some of that
    away. A full batch is slow and so stays full for longer, which adds to it.
    """
    steps, seconds = decode_steps_by_bin(request), decode.time.total
    of_one_step = crowding**2 / larger(others, TINY)
    lasting = mean(steps * steps) / mean(steps)  # the steps of a request that is met at random
    not_averaged = lasting / (lasting + steps / 2)
    return of_one_step * not_averaged * seconds / (seconds - crowding)
