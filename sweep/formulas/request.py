"""What one request asks of the model, from its lengths."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import larger, smaller
from sweep.formulas.records import Attention, Model, Settings


class Request(NamedTuple):
    """Token and step counts. The dicts are by kind of attention: `full`, `local` and `every`."""

    prompt: Array  # tokens to prefill, after prefix-cache hits
    per_prompt: Array  # its reciprocal
    cached: Array
    later_tokens: Array  # output tokens after the first
    decode_steps: Array
    steps_per_token: Array
    verified: Array  # tokens per sequence in a decode step
    prompt_keys: dict[str, Array]  # keys that a prompt token attends to, on average
    decode_keys: dict[str, Array]


def request(model: Model, settings: Settings) -> Request:
    """Count one request's work."""
    length, drafts = settings.input_tokens, settings.draft_tokens
    prompt = larger(1.0, length * (1 - settings.prefix_hit_rate))
    cached = length - prompt
    later = settings.output_tokens - 1
    decoded = larger(1.0, later)
    # However many drafts are accepted, decoding takes a step.
    steps_per_token = 1 / smaller(decoded, accepted_tokens(drafts, settings.acceptance_rate))

    def keys(start: Array, count: Array) -> dict[str, Array]:
        return {
            "full": mean_keys(model.full, start, count),
            "local": mean_keys(model.local, start, count),
            "every": start + (count + 1) / 2,
        }

    return Request(
        prompt=prompt,
        per_prompt=1 / prompt,
        cached=cached,
        later_tokens=later,
        decode_steps=later * steps_per_token,
        steps_per_token=steps_per_token,
        verified=1 + drafts,
        prompt_keys=keys(cached, prompt),
        decode_keys=keys(length, decoded),
    )


def accepted_tokens(drafts: Array, acceptance: Array) -> Array:
    """Tokens that a step emits: 1 + a + ... + a^drafts, since a miss discards the later drafts."""
    missed = larger(1 - acceptance, 1e-6)
    series = (1 - acceptance ** (drafts + 1)) / missed
    return jnp.where((acceptance < 1) & (drafts > 0), series, 1 + drafts)


def mean_keys(attention: Attention, start: Array, count: Array) -> Array:
    """Keys attended to, averaged over the `count` tokens that follow the first `start`."""
    span = attention.span
    growing = smaller(larger(span - start, 0), count)
    sliding = (growing * (start + (growing + 1) / 2) + (count - growing) * span) / count

    offset = start - jnp.floor(start / span) * span
    chunks = jnp.floor((offset + count) / span)
    rest = offset + count - chunks * span
    pairs = chunks * span * (span + 1) / 2 + (rest - offset) * (rest + offset + 1) / 2
    return jnp.where(attention.chunked > 0, pairs / count, sliding)
