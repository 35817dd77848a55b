"""The time of a step that no roofline covers: communication and an engine's fixed costs.

Like the operations, each is a sum of terms `{quantity: seconds per unit}`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import larger, smaller
from sweep.formulas.operations import Terms, mixer_layers
from sweep.formulas.pool import Pool
from sweep.formulas.records import ACTIVATION, Model

NETWORK_LATENCY = 3.0
"""A hop over the network takes this many times as long as one inside the domain (assumed)."""


class Ramp(NamedTuple):
    """A time that grows with a step's tokens until it reaches `most`."""

    per_token: Array
    most: Array

    def seconds(self, tokens: Array) -> Array:
        """The time in a step of `tokens`."""
        return smaller(self.per_token * tokens, self.most)


def _byte_times(pool: Pool, group: Array) -> tuple[Array, Array]:
    """Seconds per byte sent within a group of GPUs in one domain, and over the network."""
    gpu, engine = pool.gpu, pool.engine
    # A mesh has one link to each peer, so a small group leaves the others idle.
    peers = larger(group - 1, 1) / larger(gpu.scale_up_domain - 1, 1)
    used = jnp.where(gpu.mesh > 0, peers, 1.0)
    efficiency = jnp.where(gpu.pcie > 0, engine.pcie_efficiency, engine.link_efficiency)
    link = 1 / gpu.link_bandwidth / (pool.settings.link_scale * used * efficiency)
    return link, 1 / gpu.network_bandwidth / engine.link_efficiency


def _all_reduces(model: Model, pool: Pool) -> Array:
    """One follows each block, unless its sequences stay on one GPU or its tokens are exchanged."""
    mixers = (1 - pool.settings.attention_dp) * mixer_layers(model)
    return mixers + model.feed_forward_layers - pool.settings.expert_parallel * model.experts.layers


def communication(model: Model, pool: Pool) -> dict[str, Terms]:
    """Collectives and pipeline hops, none of which overlaps with computation."""
    settings, experts = pool.settings, model.experts
    tp, token = settings.tp, model.hidden * ACTIVATION
    near = smaller(tp, pool.gpu.scale_up_domain)
    domains = tp / near
    link, network = _byte_times(pool, near)
    hops = jnp.log2(near) + NETWORK_LATENCY * jnp.log2(domains)
    latency = pool.engine.collective_latency * jnp.sqrt(hops)

    # A ring inside each domain, then one across domains on each GPU's share of the message.
    all_reduce = 2 * (near - 1) / near * link + 2 * (domains - 1) / tp * network
    exchanges = settings.expert_parallel * experts.layers
    all_reduces = _all_reduces(model, pool)

    # Each GPU sends its share of the tokens to those that hold their experts, and gets them back.
    reached = 1 - (1 - 1 / larger(tp, 2)) ** experts.top_k
    all_to_all = 2 * reached * larger((near - 1) * link, (tp - near) * network) / tp

    crossings = smaller(settings.pp, jnp.ceil(tp * settings.pp / pool.gpu.scale_up_domain)) - 1
    inside = settings.pp - 1 - crossings
    pair_link, _ = _byte_times(pool, jnp.asarray(2.0))
    return {
        "all_reduce": {
            "steps": all_reduces * latency,
            "all_tokens": all_reduces * token * all_reduce,
        },
        "all_to_all": {"steps": exchanges * latency, "all_tokens": exchanges * token * all_to_all},
        "pipeline_send": {
            "steps": (inside + NETWORK_LATENCY * crossings) * pool.engine.collective_latency,
            "all_tokens": token / tp * (inside * pair_link + crossings * network),
        },
    }


def start_up(model: Model, pool: Pool) -> Ramp:
    """A small message goes to every peer at once, until that costs more than setting up a ring."""
    near = smaller(pool.settings.tp, pool.gpu.scale_up_domain)
    link, _ = _byte_times(pool, near)
    collectives = _all_reduces(model, pool) + pool.settings.expert_parallel * model.experts.layers
    return Ramp(
        per_token=collectives * model.hidden * ACTIVATION * (near - 1) * link,
        most=collectives * pool.engine.ring_latency * jnp.log2(near),
    )


def _latent_layers(model: Model) -> Array:
    return jnp.where(model.full.whole_weights > 0, model.full.layers, 0.0)


def kernels(model: Model) -> Array:
    """The kernels of one step, by the count of a typical implementation of each block."""
    sparse = jnp.where(model.index_ops > 0, model.full.layers, 0.0)
    return (
        6 * mixer_layers(model)  # norm, projection, rotary, cache write, attention, projection
        + 6 * _latent_layers(model)  # two norms, a second projection, two absorbed products, a join
        + 5 * sparse  # the indexer's projections, scores and top k
        + model.feed_forward_layers  # norm
        + 3 * model.mlp_layers  # up, activation, down
        + 3 * model.experts.layers
    )


def fixed_costs(model: Model, pool: Pool) -> Terms:
    """Scheduling, kernel launches and sampling, which faster hardware does not shorten."""
    engine = pool.engine
    narrow_blocks = (
        model.mixer_in.narrow * (mixer_layers(model) + _latent_layers(model) / 2)
        + model.mlp.narrow * model.mlp_layers
        + model.routed.narrow * model.experts.layers
    )
    narrowings = jnp.where(pool.gpu.weight_flops > pool.gpu.half_flops, 2 * narrow_blocks, 0.0)
    launches = kernels(model) * engine.kernel_overhead + narrowings * engine.quantize_overhead
    routing = model.experts.layers * engine.expert_layer_overhead
    return {
        "steps": engine.step_overhead + launches + routing,
        "prompt_steps": kernels(model) * engine.prefill_kernel_overhead,
        "sequences": engine.sequence_overhead,
    }
