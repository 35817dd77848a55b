"""The steps of aggregated serving under Poisson arrivals, at a `level` of load."""

from typing import NamedTuple

import jax
from jax import Array

from sweep.formulas.arithmetic import INSTANT, larger, soft_cap
from sweep.formulas.serving.closed import request_tokens
from sweep.formulas.serving.crowding import step_beside
from sweep.formulas.serving.queues import PromptServer, prompt_bins, prompt_server
from sweep.formulas.serving.replica import Deployment
from sweep.formulas.serving.timing import Step
from sweep.formulas.traffic.lengths import mean
from sweep.formulas.traffic.request import Request


class StepMix(NamedTuple):
    """The steps of a rank: some only decode, and the mixed ones also carry prompt tokens."""

    others: Array  # the mean number of requests that decode
    rate: Array  # requests per second
    decode: Step
    mixed: Step
    server: PromptServer
    mixed_share: Array  # of the steps
    unused_room: Array  # of the room for prompts, the share that stays empty
    wasted_room: Array  # the part of that share which lies in mixed steps
    stall: Array  # the seconds that a prompt adds to the steps, by bin
    mean_step: Array

    @property
    def decode_step(self) -> Array:
        """The seconds of a step without prompt tokens."""
        return self.decode.time.total

    @property
    def extra_cost(self) -> Array:
        """The seconds by which a mixed step's fixed cost exceeds a decode step."""
        return larger(self.server.fixed - self.decode_step, 0.0)

    @property
    def decode_only_time(self) -> Array:
        """The share of the time that is spent in such steps."""
        return (1 - self.mixed_share) * self.decode_step / self.mean_step


def step_mix(deployment: Deployment, level: Array) -> StepMix:
    """Solve starts x tokens of a request = use x max_batched_tokens for the starts in a step.

    With half of 8,192 tokens in use and requests of 1,024 tokens, four start in each step. Then
    mean step = decode step + starts x stall, and rate = starts / mean step.
    """
    request, max_tokens = deployment.request, deployment.replica.max_batched_tokens
    starts = max_tokens / request_tokens(request) * jax.nn.sigmoid(level)
    others = starts * request.decode_steps  # Little's law, in steps
    decode = step_beside(deployment, others)

    def mixed_step(asked: Request, chunk: Array) -> Step:
        return step_beside(deployment._replace(request=asked), others, chunk)

    room = max_tokens - others * request.verified
    server, mixed = prompt_server(request, room, deployment.replica.costs.host_time, mixed_step)
    prompts = prompt_bins(request).middle
    pieces = server.pieces(prompts)

    # A prompt leaves part of its last step empty. Prompts that meet share that step, so the mixed
    # steps fill up as the load grows.
    unused_room = jax.nn.sigmoid(-level) * max_tokens / room
    wasted_room = soft_cap(starts * mean(pieces - prompts / room), unused_room)
    mixed_share = 1 - unused_room + wasted_room

    # A prompt adds its tokens' work, and its part of the higher fixed cost of the mixed steps.
    mixed_steps = mixed_share / starts * pieces / mean(pieces)
    stall = larger(server.work(prompts) + (server.fixed - decode.time.total) * mixed_steps, INSTANT)
    mean_step = decode.time.total + starts * mean(stall)
    return StepMix(
        others=others,
        rate=starts / mean_step,
        decode=decode,
        mixed=mixed,
        server=server,
        mixed_share=mixed_share,
        unused_room=unused_room,
        wasted_room=wasted_room,
        stall=stall,
        mean_step=mean_step,
    )
