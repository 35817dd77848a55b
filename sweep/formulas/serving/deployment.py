"""A point, with all that its searches would otherwise work out again and again."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from sweep.formulas.arithmetic import (
    ENDLESS,
    NO_LIMIT,
    UNSET,
    clipped,
    is_set,
    larger,
    pick,
    smaller,
)
from sweep.formulas.fusion import for_each, together
from sweep.formulas.records import CLOSED, DISAGGREGATED, POISSON, Features, Point
from sweep.formulas.roots import root
from sweep.formulas.serving import hits
from sweep.formulas.serving.poisson_disaggregated import matched_odds
from sweep.formulas.serving.replica import Deployment, Edge, Extreme, Places, prepare
from sweep.formulas.serving.serve import serve, timing, with_hits
from sweep.formulas.serving.spending import prompt_share

LESS = 0.8
"""The share of the largest batch at which the rate's slope is taken."""
PROMPT_WEIGHT = 0.4
"""Prompts come in bursts, and so count as fixed time by this share (chosen against `simulate`)."""
SCANNED = np.linspace(0, 1, 14, dtype=np.float32)
"""Where the rate is taken: in logarithms, from a tenth of the largest batch to the cliff."""
BARRIER = 10.0
"""What `_peak` asks of prompts of one length (chosen against `simulate`)."""
BARRIER_HALVINGS = 14


def deploy(point: Point, features: Features) -> Deployment:
    """Ready for `serve.timing`."""
    deployment = prepare(point, features)
    if deployment.contexts:
        return _with_cache(deployment, features)
    if POISSON not in features.arrivals:
        return deployment
    if deployment.prefill:
        deployment = deployment._replace(matched_odds=matched_odds(deployment, features))
    return deployment._replace(places=together(_places(deployment, features)))


def _places(deployment: Deployment, features: Features) -> Places:
    """From closed loops of the decode replica alone: with the largest batch, with a little less,
    and with as many users as the engine admits."""
    replica, unset = deployment.replica, jnp.asarray(UNSET)
    alone = deployment._replace(
        settings=deployment.settings._replace(prefill_workers=unset, decode_workers=unset),
        transfer_bandwidth=jnp.asarray(NO_LIMIT**2),
    )
    largest, number = replica.largest_batch, smaller(replica.memory.cap, replica.batch_cap)
    batches = jnp.stack([largest * LESS, largest, replica.batch_cap])

    def at(batch: Array) -> tuple[Array, Array]:
        times = serve(alone, features._replace(thinking=False), CLOSED, batch)
        return times.request_rate, prompt_share(alone, times)

    (less, saturation, full), (_, for_prompts, _) = for_each(at, batches)
    # The rate grows with the batch as far as a step's time is fixed.
    fixed_share = clipped(jnp.log(less / saturation) / jnp.log(LESS), 0.01, 1.0)
    rate = saturation * (number / replica.running(largest)) ** fixed_share
    return Places(
        number, rate, smaller(full, rate), saturation, fixed_share + PROMPT_WEIGHT * for_prompts
    )


def _with_cache(deployment: Deployment, features: Features) -> Deployment:
    """What depends on the hits is worked out for warm requests and for cold ones."""
    random = POISSON in features.arrivals

    def extreme(warm_share: float) -> Extreme:
        alike = with_hits(deployment, jnp.asarray(warm_share), 0.0)
        return Extreme(hits.prefill_seconds(alike), _places(alike, features) if random else None)

    warm, cold = together((extreme(1.0), extreme(0.0)))
    deployment = deployment._replace(extremes=(warm, cold))
    if CLOSED in features.arrivals:
        deployment = deployment._replace(cliff=together(_cliff(deployment, features)))
    if not random:
        return deployment
    if deployment.prefill:
        busy = hits.hits(deployment, deployment.replica.largest_batch / 2 + 1, POISSON)
        odds = matched_odds(with_hits(deployment, busy.warm_share, busy.loading), features)
        deployment = deployment._replace(matched_odds=odds)
    return deployment._replace(places=warm.places, peak=together(_peak(deployment)))


def _cliff(deployment: Deployment, features: Features) -> Edge:
    """With more users than this, a queue can keep itself up: it is too long for the cache to hold
    its contexts, so all miss, and the queue never drains. A matched prefill pool grows instead."""
    assert deployment.contexts
    settings, batch = deployment.settings, hits.cliff(deployment)
    endless = Edge(jnp.asarray(ENDLESS), jnp.asarray(ENDLESS))
    users = timing(deployment._replace(cliff=endless), features, CLOSED, batch).users
    matched = (settings.serving == DISAGGREGATED) & ~is_set(settings.prefill_workers)
    has_cliff = deployment.contexts.modelled & ~deployment.contexts.in_order & ~matched
    return pick(has_cliff, Edge(batch, jnp.asarray(users)), endless)


def _peak(deployment: Deployment) -> Edge:
    """The batch with the highest rate, and the highest rate of Poisson arrivals that is safe.

    Requests in flight take room from the cached ones, so beyond some batch the rate falls. A burst
    that gets past the batches which are served faster than requests arrive is never worked off. As
    in a birth-death process, its chance falls with the sum of ln(served / arriving) over those.
    """
    assert deployment.contexts
    least, largest = deployment.replica.largest_batch / 10, deployment.replica.largest_batch
    others = least * (larger(hits.cliff(deployment), largest) / least) ** SCANNED
    rates = for_each(lambda more: hits.hits(deployment, 1 + more, POISSON).rate, others)
    highest, collapsed = jnp.max(rates), rates[-1]

    def shortfall(log_rate: Array) -> Array:
        leads = larger(jnp.log(rates) - log_rate, 0.0)
        return BARRIER * (1 + deployment.settings.input_cv**2) - jnp.sum(
            jnp.diff(others) * (leads[1:] + leads[:-1]) / 2
        )

    safe = jnp.exp(root(shortfall, jnp.log(collapsed), jnp.log(highest), BARRIER_HALVINGS))
    batch = 1 + jnp.min(jnp.where(rates == highest, others, ENDLESS))
    modelled = deployment.contexts.modelled
    return Edge(
        batch=jnp.where(modelled, batch, ENDLESS),
        load=jnp.where(modelled & (collapsed < 0.99 * highest), safe, ENDLESS),
    )
