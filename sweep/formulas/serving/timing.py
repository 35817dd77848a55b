"""How a deployment performs at one load."""

from typing import NamedTuple

from jax import Array

from sweep.formulas.arithmetic import NO_LIMIT, larger, smaller
from sweep.formulas.fusion import together
from sweep.formulas.serving.replica import Deployment, Replica
from sweep.formulas.step.roofline import Load, StepTime, step_time


class Step(NamedTuple):
    """A typical step of one phase."""

    load: Load
    time: StepTime


class Timing(NamedTuple):
    """Rates and counts are those of one decode replica."""

    ttft: Array
    tpot: Array
    request_rate: Array
    in_flight: Array
    prefill: Step
    decode: Step
    prefilling: Array  # the share of its time that a replica which prefills spends in such steps
    # The shares in use of what the SLOs allow. With varying lengths, they are of the requests
    # that may miss the limit, which a search can have without solving for a percentile.
    ttft_use: Array
    tpot_use: Array
    prefill_replicas: Array | float = 0.0
    link_use: Array | float = 0.0  # demand over capacity
    prefill_use: Array | float = 0.0  # likewise, with worker counts
    full_use: Array | float = 0.0  # the rate, over that of a replica whose queue never empties
    waiting_share: Array | float = 0.0  # of the requests, those that wait for a place to run
    busy: Array | float = 1.0  # of the time in which it does not prefill, the share that it decodes
    users: Array | float = 0.0  # those in flight, and in a closed loop those who think
    hit_rate: Array | float = 0.0  # the share of the prompts' tokens that is not computed
    cache_use: Array | float = 0.0  # the load, over what the prefix cache allows
    past_peak: Array | float = 0.0  # beyond one, the prefix cache gives a lower rate, not a higher
    overcount: Array | float = 0.0  # seconds by which the mean TPOT overstates the mean latency


def step(replica: Replica, deployment: Deployment, load: Load) -> Step:
    """Time a step."""
    time = step_time(replica.costs, deployment.request, load)
    if deployment.request.variety:  # Or it would be worked out again for every bin.
        total, on_gpu = together((time.total, time.on_gpu))
        time = time._replace(total=total, on_gpu=on_gpu)
    return Step(load, time)


def use(latency: Array, limit: Array) -> Array:
    """The share of a limit that a latency takes up."""
    return latency / smaller(limit, NO_LIMIT)


def deal(replica: Replica, batch: Array) -> tuple[Array, Array]:
    """The requests of one rank in one micro-batch, and the ranks that have any.

    A pipeline keeps one micro-batch in flight for each stage.
    """
    micro_batch = larger(1.0, batch * replica.per_stage)
    return larger(1.0, micro_batch * replica.per_rank), smaller(micro_batch, replica.ranks)
