"""The time of a step that no roofline covers: communication and an engine's fixed costs.

Like the operations, each is a sum of terms `{quantity: seconds per unit}`.
"""

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import larger, smaller
from sweep.formulas.operations import Terms
from sweep.formulas.pool import Pool
from sweep.formulas.records import ACTIVATION, Model

NETWORK_LATENCY = 3.0
"""A hop over the network takes this many times as long as one inside the domain (assumed)."""


def _byte_times(pool: Pool, group: Array) -> tuple[Array, Array]:
    """Seconds per byte sent within a group of GPUs in one domain, and over the network."""
    gpu, engine = pool.gpu, pool.engine
    # A mesh has one link to each peer, so a small group leaves the others idle.
    peers = larger(group - 1, 1) / larger(gpu.scale_up_domain - 1, 1)
    used = jnp.where(gpu.mesh > 0, peers, 1.0)
    efficiency = jnp.where(gpu.pcie > 0, engine.pcie_efficiency, engine.link_efficiency)
    link = 1 / gpu.link_bandwidth / (pool.settings.link_scale * used * efficiency)
    return link, 1 / gpu.network_bandwidth / engine.link_efficiency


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
    mixers = model.full.layers + model.local.layers + model.state.layers
    exchanges = settings.expert_parallel * experts.layers
    all_reduces = (1 - settings.attention_dp) * mixers + model.feed_forward_layers - exchanges

    # Each GPU sends its share of the tokens to the GPUs that hold their experts, and gets them back.
    reached = 1 - (1 - 1 / larger(tp, 2)) ** experts.top_k
    all_to_all = 2 * reached * larger((near - 1) * link, (tp - near) * network) / tp

    crossings = smaller(settings.pp, jnp.ceil(tp * settings.pp / pool.gpu.scale_up_domain)) - 1
    inside = settings.pp - 1 - crossings
    pair_link, _ = _byte_times(pool, jnp.asarray(2.0))
    return {
        "all_reduce": {"steps": all_reduces * latency, "tokens": all_reduces * token * all_reduce},
        "all_to_all": {"steps": exchanges * latency, "tokens": exchanges * token * all_to_all},
        "pipeline_send": {
            "steps": (inside + NETWORK_LATENCY * crossings) * pool.engine.collective_latency,
            "tokens": token / tp * (inside * pair_link + crossings * network),
        },
    }


def fixed_costs(model: Model, pool: Pool) -> Terms:
    """Scheduling, kernel launches and sampling, which faster hardware does not shorten."""
    engine = pool.engine
    launches = model.layers * engine.layer_overhead
    routing = model.experts.layers * engine.expert_layer_overhead
    return {
        "steps": engine.step_overhead + launches + routing,
        "prompt_steps": model.layers * engine.prefill_layer_overhead,
        "own_sequences": engine.sequence_overhead,
    }
