"""The queue that a request meets under Poisson arrivals: for prefill."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import ENDLESS, INSTANT, TINY, clipped, larger, smaller, soft_cap
from sweep.formulas.serving.latency import Latency
from sweep.formulas.serving.timing import Step
from sweep.formulas.traffic.lengths import Bins, mean
from sweep.formulas.traffic.request import Request

EVEN = 0.125
"""The squared deviation of a gamma distribution whose 99th percentile is that of an even spread."""


class PromptServer(NamedTuple):
    """Steps as a server of prompts: one with k tokens of them takes `fixed + k * per_token`."""

    fixed: Array
    per_token: Array  # of a prompt of the length that most tokens belong to
    room: Array  # the most tokens
    growth: Array | float  # of `per_token` for each token that a prompt is longer than that
    usual: Array  # that length
    sure_room: float = 0.75  # the share of `room` that every step has, as the decode batch varies

    @property
    def full_step(self) -> Array:
        """The seconds of a step with no room left."""
        return self.fixed + self.room * self.per_token

    def work(self, prompt: Array) -> Array:
        """The seconds that a prompt's tokens add to its steps."""
        return prompt * (self.per_token + self.growth * (prompt - self.usual))

    def pieces(self, prompt: Array) -> Array:
        """The steps of a prompt that has the server to itself: the ceiling, smoothed."""
        share = prompt / self.room
        overflows = clipped((share - self.sure_room) / (1.25 - self.sure_room), 0.0, 1.0)
        return larger(share, 1.0) + 0.5 * overflows

    def alone(self, prompt: Array) -> Array:
        """The seconds of a prompt that has the server to itself."""
        return self.work(prompt) + self.fixed * self.pieces(prompt)

    def held(self, prompt: Array) -> Array:
        """The seconds for which a prompt holds a server whose steps are full."""
        return self.work(prompt) + self.fixed * prompt / self.room


def prompt_server(
    request: Request, room: Array, host_time: Array, timed: Callable[[Request, Array], Step]
) -> tuple[PromptServer, Step]:
    """The line through the mean step with one prompt and a full step, and a typical step."""
    chunk = smaller(request.prompt, room / 2)
    typical, full = timed(request, chunk), timed(request, room).time
    seconds, growth, usual = typical.time.total, 0.0, request.prompt
    if variety := request.variety:
        # The steps of the shorter prompts wait for the CPU, even where that of the mean does not.
        gpu_per_token = larger((full.on_gpu - typical.time.on_gpu) / (room - chunk), TINY)
        further = smaller(variety.prompts.middle, room / 2) - chunk
        waits = larger(host_time - typical.time.on_gpu - further * gpu_per_token, 0.0)
        seconds = smaller(typical.time.on_gpu + mean(waits) * (host_time > 0), full.total)
    per_token = larger((full.total - seconds) / (room - chunk), TINY)
    if variety:
        usual = mean(variety.prompts.middle**2) * request.per_prompt
        longer = timed(request._replace(reaches=variety.doubled), room).time.total
        growth = clipped((longer - full.total) / room, 0.0, 0.99 * per_token) / usual  # type: ignore[assignment]
    fixed = larger(seconds - chunk * per_token, 0.01 * seconds)
    return PromptServer(fixed, (full.total - fixed) / room, room, growth, usual), typical


def prompt_bins(request: Request) -> Bins:
    """The tokens that requests prefill."""
    return request.variety.prompts if request.variety else Bins(*[request.prompt] * 3)


class Arrivals(NamedTuple):
    """Those at one server of prompts."""

    rate: Array
    gaps: Array  # the squared deviation of the times between them: 1 under Poisson's law


class Regularity(NamedTuple):
    """Factors on what Poisson arrivals would meet, for more regular ones."""

    queue: Array
    chance: Array  # of finding the server busy


def regularity(gaps: Array, squared_cv: Array, load: Array, busy: Array) -> Regularity:
    """By the formulas of Krämer and Langenbach-Belz, for prompts with this `squared_cv`."""
    variety, even = gaps + squared_cv, 1 - gaps
    rarer = jnp.exp(-smaller(2 * (1 - load) * even**2 / (3 * load * variety + TINY), 20.0))
    spared = (1 + gaps + busy * squared_cv) * even * (1 - busy)
    spared /= 1 + busy * (squared_cv - 1) + busy**2 * (4 * gaps + squared_cv) + TINY
    return Regularity(variety / (1 + squared_cv) * rarer, larger(1 - spared, gaps**2))


def first_token(
    server: PromptServer, request: Request, at: Arrivals, idle: Array, cycle: Array, busy: Array
) -> Latency:
    """The wait for the server, and then a request's own steps.

    The server is `idle` for a share of the time, were all its steps full. As it is, it is `busy`
    for another, and a request loses part of a `cycle` because prompts join only between steps.
    """
    prompts = prompt_bins(request)
    held, load = server.held(prompts.middle), 1 - idle
    queued = at.rate * mean(held**2) / (2 * idle)  # Pollaczek and Khinchine
    square = 2 * queued**2 + at.rate * mean(held**3) / (3 * idle)  # Takács
    variance = larger(square * busy / larger(queued, INSTANT) ** 2 - 1, 1 / 3)
    fewer = regularity(at.gaps, larger(mean(held**2) / mean(held) ** 2 - 1, 0.0), load, busy)
    queued, chance = queued * fewer.queue, busy * fewer.chance
    ahead = queued + fewer.chance * cycle * (1 + load) / 2
    # Those who arrive meanwhile join a request's last step, as far as it has room.
    spare = server.per_token * (server.room * server.pieces(request.prompt) - request.prompt)
    behind = soft_cap(fewer.chance * load / (1 + load) * ahead, spare)
    delay = larger((ahead + behind) / larger(chance, TINY), INSTANT)
    share = queued / larger(ahead, TINY)
    squared_cv = share * share * variance + (1 - share) * EVEN
    return Latency(
        Bins(*map(server.alone, prompts)), chance, delay, squared_cv, jnp.asarray(ENDLESS)
    )


def shifted(latency: Latency, seconds: Array) -> Latency:
    """With more time for every request."""
    return latency._replace(base=Bins(*(end + seconds for end in latency.base)))
