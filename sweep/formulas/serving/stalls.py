"""How other requests' prompts lengthen a request's decode steps, under Poisson arrivals."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import INSTANT, TINY, larger, smaller, soft_cap
from sweep.formulas.serving.crowding import crowded_step, decode_steps_by_bin, luck_of_drafts
from sweep.formulas.serving.demand import peakedness, share_met
from sweep.formulas.serving.latency import Latency, deviate, late_share
from sweep.formulas.serving.queues import prompt_bins
from sweep.formulas.serving.replica import Deployment
from sweep.formulas.serving.step_mix import StepMix
from sweep.formulas.traffic.lengths import Bins, mean
from sweep.formulas.traffic.request import Request

ONE_MORE = 0.5
"""Evenly spaced arrivals still vary by about this variance: one more may fall into a life."""


class Stalls(NamedTuple):
    """The seconds by which other requests' prompts lengthen one request's mean step."""

    steady: Array  # from those that arrive while it decodes
    backlog: Array  # from those that arrived while it queued, over all its steps
    most: Array  # if every step were full
    feedback: Array  # the factor by which stalls grow, since each gives more the time to arrive
    rate: Array  # of the prompts that it meets
    queued: Array  # the seconds from its admission to its first token
    gaps: Array  # the squared deviation of the times between arrivals

    def over(self, steps: Array) -> Array:
        """The mean stall of a request with so many steps."""
        return self.steady + soft_cap(self.backlog / steps, self.most - self.steady)


def stalls_of(request: Request, mix: StepMix, queued: Array, gaps: Array) -> Stalls:
    """backlog = rate x time in the queue x stall x feedback x the share of decode-only steps.

    Those who arrived while a request queued are prefilled during its first steps, on top of the
    steady stream. The last factor is there because a queue that never empties is as long at the
    request's end as at its start. Such a queue also fills the pauses between regular arrivals.
    """
    share = share_met(mix.others, 1 - (1 - gaps) * (1 - mix.mixed_share))
    steady = (mix.mean_step - mix.decode_step) * share
    most = larger(mix.server.full_step - mix.decode_step, steady + TINY)
    # A prompt that joins another's step adds no fixed cost, and so no time for more to arrive.
    joining = mix.wasted_room / (mix.unused_room + TINY)
    shared_cost = mix.extra_cost * mix.wasted_room * joining
    feedback = mix.mean_step / (mix.decode_step + shared_cost)
    arrived = share * mix.rate * larger(queued - mix.mean_step, 0.0)
    backlog = arrived * mean(mix.stall) * feedback * (1 - mix.mixed_share)
    backlog *= smaller(request.decode_steps, 1.0)
    return Stalls(steady, backlog, most, feedback, share * mix.rate, queued, gaps)


def paces(deployment: Deployment, mix: StepMix, stalls: Stalls) -> Latency:
    """A request's mean step, over the requests: a decode step, plus the stalls that it meets.

    Prompts that stall a request go on to join its batch, so both are taken at the same percentile.
    """
    request, unlucky = deployment.request, deviate(late_share(deployment.settings.percentile))
    steps, swelling = decode_steps_by_bin(request), stalls.feedback**2
    base = crowded_step(deployment, mix.others, peakedness(request, stalls.gaps) * swelling)
    delay = larger(stalls.over(steps), INSTANT)
    most = smaller(
        _full_step(deployment, mix) - base, _longest_stall(request, mix, stalls, unlucky)
    )
    squared_cv = _squared_cv(mix, stalls, steps, delay, unlucky)
    pace = Latency(Bins(base, base, base), jnp.ones(()), delay, squared_cv, larger(most, delay))
    return pace if request.step_variance is None else pace.blurred(luck_of_drafts(request))


def _squared_cv(mix: StepMix, stalls: Stalls, steps: Array, delay: Array, unlucky: Array) -> Array:
    """The prompts that a request meets are a compound Poisson sum, spread over its steps."""
    square, first_prompts = mean(mix.stall**2), stalls.rate * mix.decode_step * steps
    met = (first_prompts + stalls.rate * stalls.queued) * mix.mean_step / mix.decode_step
    evened = (1 - stalls.gaps) * (met - soft_cap(met, ONE_MORE)) * mean(mix.stall) ** 2
    variance = (met * square - evened) * (stalls.feedback / steps) ** 2
    # Beyond a cv of 1.5 deviates, more variance would lower a gamma's percentile, whereas the long
    # stalls that bring it lower none. There, only the prompts that no other has held up count.
    rising = (1.5 * unlucky) ** 2
    of_first = square / mean(mix.stall) ** 2 / larger(first_prompts, TINY)
    return smaller(variance / delay**2, rising) + larger(of_first - rising, 0.0)


def _full_step(deployment: Deployment, mix: StepMix) -> Array:
    """The seconds of a step that is full of a long prompt."""
    server, prompt = mix.server, deployment.request.prompt
    per_token = server.per_token + server.growth * (server.usual - prompt**2 / server.usual)
    return server.fixed + deployment.replica.max_batched_tokens * per_token


def _longest_stall(request: Request, mix: StepMix, stalls: Stalls, unlucky: Array) -> Array:
    """A mixed step's extra cost, which prompts share, plus Bernstein's bound on their tokens."""
    work = larger(mix.server.work(prompt_bins(request).middle), INSTANT)
    steps, busy = decode_steps_by_bin(request), mix.rate * mean(work)
    tokens = busy * (mix.mean_step + stalls.queued / steps)
    scale = mean(work**2) / mean(work) / steps / larger(1 - busy, 1e-3) ** 2
    return mix.extra_cost + tokens + unlucky * jnp.sqrt(tokens * scale) + unlucky**2 / 2 * scale
