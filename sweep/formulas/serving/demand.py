"""The load that the user gave, and the replicas that share it.

The router deals requests out in turn. Each of k replicas then gets every k-th Poisson arrival, and
the squared deviation of the gaps between its requests falls from 1 to 1 / k.
"""

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import TINY, given, is_set, larger
from sweep.formulas.records import CACHE_AWARE, DISAGGREGATED, Settings
from sweep.formulas.serving.replica import Deployment
from sweep.formulas.traffic.request import Request


def at_given_load(settings: Settings) -> Array:
    """Whether the figures are those of the user's load, and not of a replica at full load."""
    return is_set(settings.users) | (is_set(settings.request_rate) & is_set(settings.replicas))


def decoders_in_unit(settings: Settings) -> Array:
    """The decode replicas that one of `replicas` stands for."""
    return jnp.where(settings.serving == DISAGGREGATED, given(settings.decode_workers, 1.0), 1.0)


def offered_rate(settings: Settings) -> Array:
    """The requests per second of each decode replica, if `replicas` and the rate are given."""
    return settings.request_rate / (settings.replicas * decoders_in_unit(settings))


def on_replicas(deployment: Deployment, decoders: Array) -> Deployment:
    """With the fleet that was found for its users, since the prefix cache's hits depend on it."""
    if deployment.contexts is None:
        return deployment
    settings = deployment.settings
    replicas = decoders / decoders_in_unit(settings)
    return deployment._replace(settings=settings._replace(replicas=replicas))


def in_turn(deployment: Deployment, rate: Array) -> Array:
    """The decode replicas that take turns, if each carries `rate`. Where the fleet's size is
    not yet known, it is as few as there can be."""
    settings, unit = deployment.settings, decoders_in_unit(deployment.settings)
    affordable = jnp.floor(settings.gpu_budget / deployment.replica.gpus)
    filling = jnp.where(settings.serving == DISAGGREGATED, unit, affordable)
    sized = jnp.where(is_set(settings.request_rate), settings.request_rate / rate, filling)
    return jnp.where(is_set(settings.replicas), settings.replicas * unit, larger(sized, unit))


def gaps_at_one_of(deployment: Deployment, queues: Array) -> Array:
    """The squared deviation of the gaps at one of so many queues that prefill. A router that
    follows the cache takes no turns, and leaves the arrivals as random as they were."""
    if deployment.contexts is None:
        return 1 / queues
    follows = deployment.contexts.modelled & (deployment.settings.routing == CACHE_AWARE)
    return jnp.where(follows, 1.0, 1 / queues)


def peakedness(request: Request, gaps: Array) -> Array:
    """The variance of the requests in flight over their mean. Outputs that differ undo the
    regularity of the arrivals."""
    return (gaps + request.output_cv**2) / (1 + request.output_cv**2)


def share_met(expected: Array, gaps: Array) -> Array:
    """Of the arrivals that Poisson's law expects during a request's life, the share that come.

    After a regular arrival there is a pause, so a long life meets (1 - gaps) / 2 fewer.
    """
    fewer = (1 - gaps) / 2
    return 1 - fewer / jnp.sqrt(expected**2 + fewer**2 + TINY)
