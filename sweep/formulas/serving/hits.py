"""The prefix cache's hits at one load, by Che's approximation.

An LRU cache keeps whatever is used again within some time T. It then holds the contexts of the
requests in flight, and rate x stay(T) idle ones. That footprint is worked out for each T of a
table, and the requests whose T fits are warm. Misses slow the requests down, which changes their
rate, so each T is taken with the rate that its own hits give.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from sweep.formulas.arithmetic import TINY, blend, clipped, given, is_set, larger, over, smaller
from sweep.formulas.fusion import together
from sweep.formulas.records import CACHE_AWARE, DISAGGREGATED, POISSON
from sweep.formulas.serving.closed import closed_loop_wait
from sweep.formulas.serving.contexts import Contexts, Gap, Store, Tiers
from sweep.formulas.serving.demand import decoders_in_unit
from sweep.formulas.serving.disaggregation import workers
from sweep.formulas.serving.replica import Deployment, Replica
from sweep.formulas.serving.thinking import users_behind
from sweep.formulas.serving.timing import deal, step
from sweep.formulas.step.roofline import Load
from sweep.formulas.traffic.gaps import idle_stay

SWING = 2.5
"""A footprint is taken to be evenly spread over this many standard deviations."""
COUNT_VARIANCE = 0.5
"""Of the number of contexts in a cache, over its mean, where they come and go at random."""


class Hits(NamedTuple):
    """What the caches give one decode replica's requests."""

    warm_share: Array
    rate: Array  # requests per second, roughly
    loading: Array  # seconds that the mean request waits for the host and the disk
    link_load: Array  # the share of the time in which they are being read


class _Fleet(NamedTuple):
    """For each decode replica."""

    life: Array  # of a request
    rate: Array  # of the other requests that one meets
    replicas: Array  # in all
    stores: Array  # the caches that serve it


class _Kept(NamedTuple):
    """What a cache has that keeps contexts for some T."""

    footprint: Array  # in contexts
    warm_share: Array


def hits(deployment: Deployment, batch: Array, arrivals: int) -> Hits:
    """Those of a request that meets `batch` - 1 others in flight."""
    of, store = _parts(deployment)
    decoding = together(_decoding(deployment, batch))

    def fleet_at(warm_share: Array, replicas: Array | None = None) -> _Fleet:
        life = _life(deployment, batch, decoding, warm_share, arrivals)
        rate = over(batch - 1, life)
        replicas = _replicas(deployment, batch, life, arrivals) if replicas is None else replicas
        return _Fleet(life, rate, replicas, _stores(deployment, rate, warm_share, replicas))

    typical = together(fleet_at(of.returning / 2))

    def with_own_rate(gap: Gap) -> _Kept:
        copies, warm_share = _spread(deployment, typical, gap)
        own = fleet_at(warm_share, typical.replicas)
        return _Kept(_footprint(deployment, batch, own, copies, gap), warm_share)

    (warm_share,) = _fitting(deployment, with_own_rate, [store.held.disk])
    fleet = together(fleet_at(warm_share))

    # At that rate, the tiers share the hits.
    def with_that_rate(gap: Gap) -> _Kept:
        copies, warm_share = _spread(deployment, fleet, gap)
        return _Kept(_footprint(deployment, batch, fleet, copies, gap), warm_share)

    up_to = Tiers(*_fitting(deployment, with_that_rate, store.held))
    in_host, on_disk = up_to.host - up_to.gpu, up_to.disk - up_to.host
    _, from_host, from_disk = (seconds * of.found_share for seconds in store.load_seconds)
    loading = in_host * from_host + on_disk * from_disk

    # One context is loaded at a time, so the others queue.
    others, squared = (batch - 1) / fleet.stores, in_host * from_host**2 + on_disk * from_disk**2
    wait = closed_loop_wait(others * loading - fleet.life, others * squared / 2)
    link_load = fleet.rate / fleet.stores * loading
    return Hits(up_to.disk, fleet.rate, loading + jnp.where(loading > 0, wait, 0.0), link_load)


def cliff(deployment: Deployment) -> Array:
    """The batch whose own contexts leave no room for any that waits, so that all requests miss."""
    _, store = _parts(deployment)
    held, counts = store.held.disk, workers(deployment.settings)
    stores = _caching(deployment, lambda replica: replica.ranks) * counts.prefill / counts.decode
    return 1 + stores * (held + _swing(deployment, held) / 2 - 1)


def _parts(deployment: Deployment) -> tuple[Contexts, Store]:
    assert deployment.contexts and deployment.store
    return deployment.contexts, deployment.store


def _caching(deployment: Deployment, read: Callable[[Replica], Array]) -> Array:
    """A figure of the replica that prefills, and so keeps the prefixes."""
    if deployment.prefill is None:
        return read(deployment.replica)
    disaggregated = deployment.settings.serving == DISAGGREGATED
    return jnp.where(disaggregated, read(deployment.prefill), read(deployment.replica))


def prefill_seconds(deployment: Deployment) -> Array:
    """Those of a whole busy replica, for the mean prompt."""

    def seconds(replica: Replica) -> Array:
        prompt = deployment.request.prompt
        chunk = smaller(prompt, replica.max_batched_tokens)
        whole = step(replica, deployment, Load(None, chunk, replica.ranks)).time.total
        return whole * prompt / chunk * replica.per_rank * replica.per_stage

    return _caching(deployment, seconds)


def _prefilling(deployment: Deployment, warm_share: Array) -> Array:
    assert deployment.extremes
    warm, cold = deployment.extremes
    return blend(warm_share, warm.prefill_seconds, cold.prefill_seconds)


def _decoding(deployment: Deployment, batch: Array) -> Array:
    """The seconds of a request's decode steps, and of its wait for room to take them."""
    replica = deployment.replica
    running = smaller(batch, smaller(replica.memory.filling.sequences, replica.batch_cap))
    size, ranks = deal(replica, running)
    seconds = step(replica, deployment, Load(size, None, ranks)).time.total
    return larger(deployment.request.decode_steps, 1.0) * seconds * batch / running


def _life(
    deployment: Deployment, batch: Array, decoding: Array, warm_share: Array, arrivals: int
) -> Array:
    """A request's seconds, roughly: its decode steps, and the prefills that hold them up.

    Under Poisson arrivals the batch counts only those who decode, so its own prefill is left out.
    """
    settings, counts = deployment.settings, workers(deployment.settings)
    prefilling = _prefilling(deployment, warm_share)
    own = 0.0 if arrivals == POISSON else prefilling
    aggregated = decoding + own + (batch - 1) * prefilling
    if deployment.prefill is None:
        return aggregated
    all_prefills = counts.given * (batch - 1) * prefilling * counts.decode / counts.prefill
    in_two_pools = decoding if arrivals == POISSON else larger(decoding + own, all_prefills)
    return jnp.where(settings.serving == DISAGGREGATED, in_two_pools, aggregated)


def _replicas(deployment: Deployment, batch: Array, life: Array, arrivals: int) -> Array:
    """Where the fleet's size is not given, it is as many replicas like this as the load fills."""
    settings, unit = deployment.settings, decoders_in_unit(deployment.settings)
    users = users_behind(batch, life, settings.think_time)
    closed = users / (settings.think_time + life)
    carried = (batch - 1) / life + TINY if arrivals == POISSON else closed
    filled = jnp.where(
        is_set(settings.users), settings.users / users, settings.request_rate / carried
    )
    return given(settings.replicas, larger(filled / unit, 1.0)) * unit


def _stores(deployment: Deployment, rate: Array, warm_share: Array, replicas: Array) -> Array:
    """A matched prefill pool grows with the misses, and its caches with it."""
    ranks = _caching(deployment, lambda replica: replica.ranks)
    if deployment.prefill is None:
        return ranks
    settings, counts = deployment.settings, workers(deployment.settings)
    matched = rate * _prefilling(deployment, warm_share) / settings.max_load
    ratio = jnp.where(counts.given, counts.prefill / counts.decode, matched)
    return ranks * jnp.where(settings.serving == DISAGGREGATED, larger(ratio, 1 / replicas), 1.0)


def _spread(deployment: Deployment, fleet: _Fleet, gap: Gap) -> tuple[Array, Array]:
    """With a T of `gap`, the copies of a context in the fleet, and the share of warm requests.

    Round robin over k caches leaves a copy behind at each turn. That lasts until the session comes
    back, with a chance of 1 / k, or does not return within T, with a chance of 1 - p. So there are
    k / (k - (k - 1) p) copies, and a request meets one with a chance of p x copies / k.
    """
    of, _ = _parts(deployment)
    in_turn = deployment.settings.routing != CACHE_AWARE
    caches = jnp.where(in_turn, larger(fleet.replicas * fleet.stores, 1.0), 1.0)
    returning = of.returning * gap.returned
    at_each = over(1.0, caches - (caches - 1) * returning)  # copies in one cache
    return at_each * caches, returning * at_each


def _footprint(
    deployment: Deployment, batch: Array, fleet: _Fleet, copies: Array, gap: Gap
) -> Array:
    """With a T of `gap`, the contexts in the cache that a request comes back to, with its own.

    A log's requests keep their order however long they queue, so its own gaps say it all.
    """
    of, _ = _parts(deployment)
    stay = idle_stay(gap.whole, gap.cut, of.reused_share)
    of_sessions = batch + fleet.rate * deployment.settings.think_time * stay
    in_order = stay * over(1.0, fleet.replicas)
    return 1 + (jnp.where(of.in_order, in_order, of_sessions) * copies - 1) * over(
        1.0, fleet.stores
    )


def _swing(deployment: Deployment, held: Array) -> Array:
    """The range of the footprint of a cache that is just full, since the contexts' sizes differ
    and, where users think, their number."""
    settings = deployment.settings
    variance = settings.input_cv**2 + COUNT_VARIANCE * (settings.think_time > 0)
    return SWING * jnp.sqrt(held * variance + 0.1)


def _fitting(
    deployment: Deployment, kept_at: Callable[[Gap], _Kept], rooms: Sequence[Array]
) -> list[Array]:
    """For each room, the warm share whose footprint fills it: the table's steps, as far as they
    fit."""
    of, _ = _parts(deployment)
    swings = [_swing(deployment, room) for room in rooms]

    def add(state: tuple[_Kept, list[Array]], gap: Gap) -> tuple[tuple[_Kept, list[Array]], None]:
        (last, shares), kept = state, kept_at(gap)
        middle, width = (kept.footprint + last.footprint) * 0.5, kept.footprint - last.footprint
        fits = (
            clipped(0.5 + (room - middle) * lax.rsqrt(width**2 + swing**2), 0.0, 1.0)
            for room, swing in zip(rooms, swings, strict=True)
        )
        gain = kept.warm_share - last.warm_share
        return (kept, [s + gain * f for s, f in zip(shares, fits, strict=True)]), None

    start = kept_at(Gap(*(column[0] for column in of.gaps))), [jnp.zeros(()) for _ in rooms]
    rest = Gap(*(column[1:] for column in of.gaps))
    (_, shares), _ = lax.scan(add, start, rest, unroll=True)
    return together(shares)
