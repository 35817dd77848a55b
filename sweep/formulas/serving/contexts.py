"""What the prefix caches can hold, and what a context asks of them, whatever the load.

A context is what one request leaves in a cache: its prompt and its output. With windowed or
recurrent layers, that is their last window and one copy of their state.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import TINY, given, is_set, larger, smaller
from sweep.formulas.records import Point
from sweep.formulas.step.memory import cache_bytes, fixed_state_bytes
from sweep.formulas.step.pool import Pool
from sweep.formulas.traffic.gaps import RETURNED
from sweep.formulas.traffic.mixture import Mixture
from sweep.formulas.traffic.request import request


class Tiers(NamedTuple):
    """One figure for each place where a context can be kept."""

    gpu: Array
    host: Array
    disk: Array


class Gap(NamedTuple):
    """A time for which a cache may keep an idle context, in mean think times."""

    whole: Array
    cut: Array  # the mean of the times until a context's next use, if they are cut off at it
    returned: Array  # the share of those that it takes in


class Contexts(NamedTuple):
    """Those of a point's requests."""

    modelled: Array  # there is reuse, and no prefix_hit_rate is given
    requests: Mixture
    returning: Array  # the share of the requests that an unlimited cache finds warm
    gaps: Gap  # a table
    in_order: Array  # gaps count the fleet's requests, and not think times
    own_tokens: Array  # of a prompt, beyond the start that all share
    reused_share: Array  # of a context, what is ever used again
    found_share: Array  # of a context, what a warm request finds


class Store(NamedTuple):
    """The prefix cache of one attention rank."""

    tokens: Array  # of a context
    held: Tiers  # the contexts in each tier and the faster ones together
    load_seconds: Tiers  # of a whole context, from each tier


def contexts(point: Point, vary: bool) -> Contexts:
    """hit rate = always + warm share x (depth - always).

    Every request finds the start that all share (`always`), and a warm one `depth` of its prompt.
    """
    settings, reuse = point.settings, point.reuse
    assert reuse is not None
    prompt, output = settings.input_tokens, settings.output_tokens
    modelled = (settings.prefix_reuse > 0) & ~is_set(settings.prefix_hit_rate)
    shared = smaller(settings.shared_prefix_tokens / prompt, 1.0)
    always = larger(reuse.common * settings.prefix_reuse, shared)
    reused = larger(settings.prefix_reuse - always, 0.0)
    depth = larger(reuse.depth - always, reused)

    def at(hit_rate: Array) -> Point:
        taken = jnp.where(modelled, hit_rate, given(settings.prefix_hit_rate, 0.0))
        return point._replace(settings=settings._replace(prefix_hit_rate=taken))

    warm, cold = request(at(always + depth), vary), request(at(always), vary)
    served = cold.prompt + cold.cached  # The prompts of sessions may be cut to the context.
    own_tokens = served * (1 - always)
    per_context = served / (own_tokens + output)
    return Contexts(
        modelled=modelled,
        requests=Mixture(warm, cold, settings.input_cv),
        returning=reused / larger(depth, TINY),
        gaps=Gap(jnp.stack(reuse.gaps), jnp.stack(reuse.cut_gaps), jnp.array([*RETURNED[:-1], 1])),
        in_order=reuse.in_order > 0,
        own_tokens=own_tokens,
        reused_share=reused * per_context,
        found_share=depth * per_context,
    )


def store(point: Point, pool: Pool, of: Contexts, tokens: Array, on_gpu: Array) -> Store:
    """That for contexts of so many `tokens`, which may fill `on_gpu` bytes of each GPU."""
    settings, model = point.settings, point.model
    size = larger(cache_bytes(model, pool, tokens) + fixed_state_bytes(model, pool), 1.0)
    from_host = size / pool.gpu.host_bandwidth
    return Store(
        tokens=tokens,
        held=Tiers(*(room / size for room in tier_bytes(point, on_gpu))),
        load_seconds=Tiers(jnp.zeros(()), from_host, from_host + size / settings.disk_bandwidth),
    )


def tier_bytes(point: Point, on_gpu: Array) -> Tiers:
    """The room in each tier and the faster ones together. Where an engine keeps copies of the
    faster tiers in a slower one, that adds only what it has beyond them."""
    assert point.reuse is not None
    settings, copies = point.settings, point.reuse.keeps_copies > 0

    def with_tier(faster: Array, own: Array) -> Array:
        return jnp.where(copies, larger(own, faster), faster + own)

    with_host = with_tier(on_gpu, settings.host_cache)
    return Tiers(on_gpu, with_host, with_tier(with_host, settings.disk_cache))
