"""A deployment at one load: its mode of serving, with the cache's hits and the users' pauses."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import blend, larger, pick, smaller
from sweep.formulas.fusion import together
from sweep.formulas.records import CLOSED, CONTINUOUS, DISAGGREGATED, POISSON, STATIC, Features
from sweep.formulas.serving import closed, closed_disaggregated, poisson, poisson_disaggregated
from sweep.formulas.serving.hits import Hits, hits
from sweep.formulas.serving.replica import Deployment, Places, Replica
from sweep.formulas.serving.thinking import with_thinking
from sweep.formulas.serving.timing import Timing

MAX_USE = 1 - 1e-5
"""Of `max_batched_tokens`, where misses ask for more than all of it."""

_SERVE = {
    (CLOSED, STATIC): closed.static,
    (CLOSED, CONTINUOUS): closed.continuous,
    (CLOSED, DISAGGREGATED): closed_disaggregated.disaggregated,
    (POISSON, CONTINUOUS): poisson.continuous,
    (POISSON, DISAGGREGATED): poisson_disaggregated.disaggregated,
}


def serve(deployment: Deployment, features: Features, arrivals: int, load: Array) -> Timing:
    """The deployment's own requests, in the way that its `serving` names."""
    modes = [mode for mode in features.servings if (arrivals, mode) in _SERVE]
    chosen = _SERVE[arrivals, modes[0]](deployment, load, features)
    for mode in modes[1:]:
        result = _SERVE[arrivals, mode](deployment, load, features)
        chosen = pick(deployment.settings.serving == mode, result, chosen)
    hit_rate = deployment.request.cached / (deployment.request.cached + deployment.request.prompt)
    return chosen._replace(users=chosen.in_flight, hit_rate=hit_rate)


def timing(deployment: Deployment, features: Features, arrivals: int, load: Array) -> Timing:
    """Serve at `load`: the batch in a closed loop, or else the level of `poisson`."""
    cached = at_load(deployment, arrivals, load) if deployment.contexts else None
    deployment, load = cached[:2] if cached else (deployment, load)
    times = serve(deployment, features, arrivals, load)
    if features.thinking and arrivals == CLOSED:
        times = with_thinking(times, deployment.settings.think_time)
    if cached is None:
        return times
    return times._replace(cache_use=_cache_use(cached, times, arrivals), past_peak=_past(cached))


class Cached(NamedTuple):
    """A deployment whose requests have the hits of one load."""

    deployment: Deployment
    load: Array
    batch: Array
    hits: Hits


def at_load(deployment: Deployment, arrivals: int, load: Array) -> Cached:
    """A level is that of warm requests. Misses add tokens to the same starts, and so raise it."""
    assert deployment.contexts
    batch = larger(load, 1.0) if arrivals == CLOSED else _batch_at(deployment, load)
    found = together(hits(deployment, batch, arrivals))
    mixed = with_hits(deployment, found.warm_share, found.loading)
    if arrivals == POISSON:
        more = closed.request_tokens(mixed.request) / closed.request_tokens(deployment.request)
        use = smaller(jax.nn.sigmoid(load) * more, MAX_USE)
        raised = deployment.contexts.modelled & (deployment.settings.serving != DISAGGREGATED)
        load = jnp.where(raised, jnp.log(use / (1 - use)), load)
    return Cached(mixed, load, batch, found)


def _batch_at(deployment: Deployment, level: Array) -> Array:
    """A request, and those that decode at a level of Poisson traffic."""
    replica, request, settings = deployment.replica, deployment.request, deployment.settings
    per_token = larger(request.decode_steps, 1.0) / closed.request_tokens(request)
    per_token = jnp.where(settings.serving == DISAGGREGATED, 1 / request.verified, per_token)
    tokens = replica.max_batched_tokens * jax.nn.sigmoid(level)
    return 1 + tokens * per_token * replica.ranks * settings.pp


def with_hits(deployment: Deployment, warm_share: Array, loading: Array | float) -> Deployment:
    """With so many warm requests, which wait so long for their contexts on average."""
    assert deployment.contexts

    def delayed(replica: Replica) -> Replica:
        return replica._replace(request_overhead=replica.request_overhead + loading)

    return deployment._replace(
        request=deployment.contexts.requests.with_share(warm_share),
        replica=delayed(deployment.replica),
        prefill=deployment.prefill and delayed(deployment.prefill),
        places=deployment.places and _places(deployment, warm_share),
    )


def _places(deployment: Deployment, warm_share: Array) -> Places:
    """A request's seconds are linear in its hits, and so are the reciprocals of the rates."""
    assert deployment.extremes
    warm, cold = (extreme.places for extreme in deployment.extremes)
    return jax.tree.map(lambda a, b: 1 / blend(warm_share, 1 / a, 1 / b), warm, cold)


def _cache_use(cached: Cached, times: Timing, arrivals: int) -> Array:
    """The load over what the cache allows: its links' rate, and `Deployment.cliff` or `peak`."""
    deployment, found = cached.deployment, cached.hits
    max_load = deployment.settings.max_load
    if arrivals == POISSON:
        assert deployment.peak
        return larger(found.link_load, found.rate / deployment.peak.load) / max_load
    assert deployment.cliff
    return jnp.where(
        cached.batch < deployment.cliff.batch, times.users / deployment.cliff.load, 0.0
    )


def _past(cached: Cached) -> Array:
    peak = cached.deployment.peak
    return larger(cached.batch / peak.batch, cached.hits.link_load) if peak else jnp.zeros(())
