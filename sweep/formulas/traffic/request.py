"""What one request asks of the model, from its lengths."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import TINY, clipped, given, larger, smaller
from sweep.formulas.quantities import Per, Terms
from sweep.formulas.records import Attention, Model, Point
from sweep.formulas.traffic.lengths import Bins, lengths, mean, variance


class Reach(NamedTuple):
    """The entries that one token of a request meets in one kind of attention, on average."""

    prompt: Array
    decode: Array
    indexed_prompt: Array | None
    indexed_decode: Array | None
    span: Array  # in tokens
    per_token: Array  # entries

    def amounts(self, request: "Request", decoding: Array | None, chunk: Array | None) -> Terms:
        """Those of a step with `decoding` sequences and a `chunk` of prompts."""
        has = {}
        if decoding is not None:
            has[Per.DECODE_KEY] = decoding * self.decode
            has[Per.LONE_KEY] = smaller(decoding, 1.0) * self.decode
            if self.indexed_decode is not None:
                has[Per.INDEXED_KEY] = decoding * self.indexed_decode
        if chunk is not None:
            pieces = larger(1.0, chunk * request.per_prompt)
            earlier = request.cached + (request.prompt - smaller(request.prompt, chunk)) * 0.5
            has[Per.PROMPT_KEY] = (chunk + pieces * smaller(earlier, self.span)) * self.per_token
            has[Per.PROMPT_PAIR] = chunk * self.prompt
            if self.indexed_prompt is not None:
                has[Per.INDEXED_PAIR] = chunk * self.indexed_prompt
        return has


class Request(NamedTuple):
    """Token and step counts. Where lengths vary they are means, each over what it is paid for."""

    input_tokens: Array
    output_tokens: Array
    prompt: Array  # tokens to prefill, after prefix-cache hits
    per_prompt: Array  # its reciprocal
    cached: Array
    shared: Array  # those of them that are stored once for all requests
    later_tokens: Array  # output tokens after the first
    decode_steps: Array
    steps_per_token: Array
    step_variance: Array | None  # of the steps that n tokens take, over their mean
    verified: Array | float  # tokens per sequence in a decode step
    running_length: Array  # of a sequence that is decoding, so far
    final_length: Array  # that it will reach
    running_deviation: Array  # of those two, over the sequences
    final_deviation: Array
    own_growth: Array  # the mean output, over that of the sequences in flight
    output_cv: Array
    longest: Array
    reaches: tuple[Reach, ...]
    variety: "Variety | None"
    squared_prompt: Array | None = None  # its mean, where only some requests hit the cache

    @property
    def in_step(self) -> Array:
        """How far requests that start together also end together: 1 if outputs are equal."""
        return jnp.exp(-2 * (jnp.pi * self.output_cv) ** 2) if self.variety else jnp.ones(())


class Variety(NamedTuple):
    """How the requests differ, by bin."""

    prompts: Bins  # tokens to prefill
    decode_steps: Array
    doubled: tuple[Reach, ...]  # the reaches if every prompt were twice as long


def request(point: Point, vary: bool) -> Request:
    """Count the work of a point's requests."""
    model, settings, spread = point.model, point.settings, lengths(point, vary)
    shared = smaller(settings.shared_prefix_tokens, settings.input_tokens - 1)

    def to_prefill(length: Array) -> Array:
        return tokens_to_prefill(length, given(settings.prefix_hit_rate, 0.0), shared)

    prompts, outputs = Bins(*map(to_prefill, spread.inputs)), spread.outputs.middle
    prompt, cached = mean(prompts.middle), larger(spread.inputs.middle - prompts.middle, 0.0)
    later, decoded = settings.output_tokens - 1, larger(1.0, outputs - 1)
    # A long output is in more steps than a short one.
    running = mean(decoded * decoded) / mean(decoded) if vary else decoded
    steps_per_token, step_variance = jnp.ones(()), None
    if model.drafter:  # However many drafts are accepted, decoding takes a step.
        emitted = accepted_tokens(model.drafter.tokens, settings.acceptance_rate)
        steps_per_token = 1 / smaller(larger(1.0, later), emitted)
        step_variance = (
            _emitted_variance(model.drafter.tokens, settings.acceptance_rate) / emitted**2
        )

    def reaches(stretch: float) -> tuple[Reach, ...]:
        def per_token(keys: Array) -> Array:
            return mean(prompts.middle * keys) / prompt if vary else keys

        phases = (cached * stretch, prompts.middle * stretch), (spread.decoded_input, running)
        return tuple(reach(attention, *phases, per_token) for attention in model.attention)

    final_length = spread.decoded_input + jnp.where(later > 0, running, 0.0) + 1
    # A sequence in flight is equally likely to be anywhere in its output.
    squared = mean(decoded * decoded * decoded) / mean(decoded) if vary else decoded * decoded
    of_prompts = variance(spread.inputs.middle)
    return Request(
        input_tokens=settings.input_tokens,
        output_tokens=settings.output_tokens,
        prompt=prompt,
        per_prompt=1 / prompt,
        cached=mean(cached),
        shared=shared,
        later_tokens=later,
        decode_steps=later * steps_per_token,
        steps_per_token=steps_per_token,
        step_variance=step_variance,
        verified=verified_tokens(model),
        running_length=(spread.decoded_input + final_length) / 2,
        final_length=final_length,
        running_deviation=jnp.sqrt(of_prompts + squared / 3 - running * running / 4),
        final_deviation=jnp.sqrt(of_prompts + larger(squared - running * running, TINY)),
        own_growth=mean(decoded) / running if vary else jnp.ones(()),
        output_cv=jnp.sqrt(variance(outputs) + TINY) / settings.output_tokens,
        longest=spread.longest,
        reaches=reaches(1),
        variety=Variety(prompts, decoded * steps_per_token, reaches(2)) if vary else None,
    )


def tokens_to_prefill(prompt: Array, hit_rate: Array, shared_prefix: Array) -> Array:
    """Those that the prefix cache lacks. The last is always computed, to give the first output."""
    return larger(1.0, prompt - larger(prompt * hit_rate, shared_prefix))


def reach(
    attention: Attention,
    prompt: tuple[Array, Array],
    decode: tuple[Array, Array],
    per_token: Callable[[Array], Array] = lambda keys: keys,
) -> Reach:
    """Each phase is given as the tokens before it, and its own."""

    def indexed(start: Array, count: Array) -> Array:
        assert attention.indexer
        keys = (start + (count + 1) / 2) / attention.indexer.compression
        return smaller(keys, attention.indexer.span)

    return Reach(
        prompt=per_token(mean_keys(attention, *prompt)),
        decode=mean_keys(attention, *decode),
        indexed_prompt=per_token(indexed(*prompt)) if attention.indexer else None,
        indexed_decode=indexed(*decode) if attention.indexer else None,
        span=attention.span * attention.compression,
        per_token=1 / attention.compression,
    )


def verified_tokens(model: Model) -> Array | float:
    """The tokens of one sequence in a decode step."""
    return 1 + model.drafter.tokens if model.drafter else 1.0


def accepted_tokens(drafts: Array, acceptance: Array) -> Array:
    """Tokens that a step emits: 1 + a + ... + a^drafts, since a miss discards the later drafts."""
    missed = larger(1 - acceptance, 1e-6)
    series = (1 - acceptance ** (drafts + 1)) / missed
    return jnp.where((acceptance < 1) & (drafts > 0), series, 1 + drafts)


def _emitted_variance(drafts: Array, acceptance: Array) -> Array:
    """The variance of those tokens: (a - (2 d + 1) (1 - a) a^(d + 1) - a^(2 d + 2)) / (1 - a)^2.

    For 3 drafts at 0.7 it is 1.53. Beyond 0.99, float32 would lose it in rounding.
    """
    rate = smaller(acceptance, 0.99)
    all_accepted = rate ** (drafts + 1)
    spread = rate - (2 * drafts + 1) * (1 - rate) * all_accepted - all_accepted**2
    return larger(spread, 0.0) * (drafts > 0) * (1 - acceptance) / (1 - rate) ** 3


def mean_keys(attention: Attention, start: Array, count: Array) -> Array:
    """Entries attended to, averaged over the `count` tokens that follow the first `start`."""
    span = attention.span * attention.compression
    growing = clipped(span - start, 0, count)
    sliding = growing * (start + (growing + 1) / 2) + (count - growing) * span

    offset = start - jnp.floor(start / span) * span
    chunks = jnp.floor((offset + count) / span)
    rest = offset + count - chunks * span
    chunked = chunks * span * (span + 1) / 2 + (rest - offset) * (rest + offset + 1) / 2
    return jnp.where(attention.chunked > 0, chunked, sliding) / (count * attention.compression)
