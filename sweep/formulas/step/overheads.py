"""The time of a step that no roofline covers: communication and an engine's fixed costs.

Like the operations, each is a sum of terms `{Per.QUANTITY: seconds}`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import larger, smaller
from sweep.formulas.quantities import Per, Terms, times
from sweep.formulas.records import ACTIVATION, Experts, Model
from sweep.formulas.step.pool import Pool


class Ramp(NamedTuple):
    """A time that grows with a step's tokens until it reaches `most`."""

    per_token: Array
    most: Array

    def seconds(self, tokens: Array) -> Array:
        """The time in a step of `tokens`."""
        return smaller(self.per_token * tokens, self.most)


class Fabric(NamedTuple):
    """What joins the GPUs of one pipeline stage."""

    near: Array  # GPUs in one scale-up domain
    domains: Array
    link: Array  # seconds per byte inside a domain
    network: Array  # and beyond it
    latency: Array  # of a small collective


def _fabric(pool: Pool, gpus: Array) -> Fabric:
    gpu, engine = pool.gpu, pool.engine
    near = smaller(gpus, gpu.scale_up_domain)
    # A mesh has one link to each peer, so a small group leaves the others idle.
    used = jnp.where(gpu.mesh > 0, larger(near - 1, 1) / larger(gpu.scale_up_domain - 1, 1), 1.0)
    efficiency = jnp.where(gpu.pcie > 0, engine.pcie_efficiency, engine.link_efficiency)
    hops = jnp.log2(near) + engine.network_hops * jnp.log2(gpus / near)
    latency = engine.collective_latency * jnp.sqrt(larger(hops, 1.0))
    return Fabric(
        near=near,
        domains=gpus / near,
        link=1 / gpu.link_bandwidth / (pool.scales.link_scale * used * efficiency),
        network=1 / gpu.network_bandwidth / engine.link_efficiency,
        latency=jnp.where(gpus > 1, latency * pool.scales.overhead_scale, 0.0),
    )


def _collectives(model: Model, pool: Pool) -> tuple[Array, Array | float]:
    """The all-reduces and the all-to-alls of a pass.

    An all-reduce follows each block that GPUs share. Ranks that exchange tokens share none.
    """
    layout = pool.layout
    shared = (1 - layout.attention_dp) * model.mixer_layers
    shared += (1 - layout.exchanges) * model.feed_forward_layers
    return shared, layout.exchanges * model.experts.layers if model.experts else 0.0


def communication(model: Model, pool: Pool) -> dict[str, Terms]:
    """Collectives and pipeline hops."""
    tp, token = pool.layout.tp, model.hidden * ACTIVATION
    fabric, (all_reduces, exchanges) = _fabric(pool, tp), _collectives(model, pool)
    # A ring inside each domain, then one across domains on each GPU's share of the message.
    ring = 2 * (fabric.near - 1) / fabric.near * fabric.link
    ring += 2 * (fabric.domains - 1) / tp * fabric.network / pool.engine.network_efficiency
    # A norm over all heads adds one of a few numbers.
    norms = sum(attention.layers * attention.wide_norm for attention in model.attention)
    norms *= (1 - pool.layout.attention_dp) * pool.engine.norm_collectives
    sent = {
        "all_reduce": {
            Per.PASS: (all_reduces + norms) * fabric.latency,
            Per.ALL_TOKENS: all_reduces * token * ring,
        },
        "pipeline_send": _pipeline_send(token, pool),
        "context_gather": _context_gather(model, pool, fabric),
    }
    if model.experts:
        sent["all_to_all"] = times(_all_to_all(model.experts, pool, fabric), exchanges)
    return sent


def _all_to_all(experts: Experts, pool: Pool, fabric: Fabric) -> Terms:
    """Each GPU sends its tokens to those that hold their experts, and gets them back.

    A token crosses the network once for each domain that it reaches.
    """
    tp, engine = pool.layout.tp, pool.engine

    def reached(places: Array) -> Array:
        return 1 - (1 - 1 / larger(places, 1.001)) ** experts.top_k

    inside = reached(tp) * (fabric.near - 1) * fabric.link
    across = reached(fabric.domains) * (fabric.domains - 1) * fabric.network
    both_ways = 2 * experts.hidden * ACTIVATION * engine.dispatch_traffic
    switched = (fabric.domains == 1) & (pool.gpu.mesh + pool.gpu.pcie == 0)
    setting_up = jnp.where(switched, engine.exchange_latency, engine.far_exchange_latency)
    return {
        Per.PASS: fabric.latency + setting_up * pool.scales.overhead_scale * (tp > 1),
        Per.ALL_TOKENS: both_ways * larger(inside, across) / tp,
    }


def _context_collectives(model: Model, pool: Pool) -> Array:
    """GPUs that hold parts of one cache gather the queries, gather the softmax's sums, and add up
    their partial outputs. Each is a kernel, and one of the two phases of an all-reduce."""
    split = (a.layers * (pool.layout.context_split(a) > 1) for a in model.attention)
    return 3 * sum(split, jnp.zeros(()))


def _context_gather(model: Model, pool: Pool, fabric: Fabric) -> Terms:
    elements = jnp.zeros(())
    for attention in model.attention:
        peers = pool.layout.context_split(attention) - 1
        # A product of queries with keys or values has two operations for each element.
        elements += attention.layers * attention.decode_ops / 2 * peers / pool.layout.head_split
    byte_time = jnp.where(fabric.domains > 1, fabric.network, fabric.link)
    each = fabric.latency / 2 + pool.engine.kernel_overhead * pool.scales.overhead_scale
    return {
        Per.PASS: _context_collectives(model, pool) * each,
        Per.TOKEN: elements * ACTIVATION * byte_time,
    }


def _pipeline_send(token: Array, pool: Pool) -> Terms:
    tp, pp, pair = pool.layout.tp, pool.layout.pp, _fabric(pool, jnp.asarray(2.0))
    crossings = smaller(pp, jnp.ceil(tp * pp / pool.gpu.scale_up_domain)) - 1
    inside = pp - 1 - crossings
    hop = pool.engine.collective_latency * pool.scales.overhead_scale
    return {
        Per.PASS: (inside + jnp.sqrt(pool.engine.network_hops) * crossings) * hop,
        Per.ALL_TOKENS: token / tp * (inside * pair.link + crossings * pair.network),
    }


def start_up(model: Model, pool: Pool) -> Ramp:
    """A small message goes to every peer at once, until that costs more than setting up a ring."""
    fabric = _fabric(pool, pool.layout.tp)
    collectives = sum(_collectives(model, pool)) + _context_collectives(model, pool) / 2
    ring = pool.engine.ring_latency * jnp.log2(fabric.near) * pool.scales.overhead_scale
    return Ramp(
        per_token=collectives * model.hidden * ACTIVATION * (fabric.near - 1) * fabric.link,
        most=collectives * ring,
    )


def _kernels(model: Model, pool: Pool) -> Array:
    """The kernels of one pass, by kind of block."""
    engine = pool.engine
    states = model.state.layers if model.state else 0.0
    count = states * engine.state_kernels + model.feed_forward_layers  # its norm
    count += (model.mixer_layers - states) * engine.attention_kernels
    count += _latent_layers(model) * engine.latent_kernels
    for attention in model.attention:
        count += attention.layers * (attention.compression > 1) * 4  # pool, norm, rotate, store
        if attention.indexer:
            # One that chooses whole blocks is fused with the projections: store, score, top k.
            count += attention.indexer.layers * jnp.where(
                attention.latent > 0, engine.indexer_kernels, 3
            )
    if mlp := model.mlp:  # up, activation and down
        count += 3 * (mlp.layers - mlp.shared_layers)
        count += mlp.shared_layers * engine.shared_expert_kernels
    if model.experts:
        count += 3 * model.experts.layers
    blocks = model.mixer_layers + model.feed_forward_layers
    return count + (model.streams > 1) * blocks * engine.stream_kernels


def _latent_layers(model: Model) -> Array:
    layers = sum(attention.layers * attention.latent for attention in model.attention)
    return smaller(layers, model.mixer_layers)


def _quantizations(model: Model, pool: Pool) -> Array | int:
    """The GEMMs whose input is quantised first: two in each block."""
    gpu = pool.gpu
    blocks = [(model.mixer_in, model.mixer_layers + _latent_layers(model) / 2)]
    blocks += [(block.weights, block.layers) for block in (model.mlp, model.experts) if block]
    quantized, eight_bit = gpu.weight_flops > gpu.half_flops, gpu.eight_bit_speedup > 1
    return 2 * sum(
        layers
        * (kind.quantized * quantized + kind.eight_bit * eight_bit)
        * pool.engine.blockwise_overhead**kind.blockwise
        for kind, layers in blocks
    )


def fixed_costs(model: Model, pool: Pool) -> Terms:
    """Scheduling, kernel launches and sampling, which faster hardware does not shorten."""
    engine, kernels = pool.engine, _kernels(model, pool)
    each_pass = kernels * engine.kernel_overhead
    each_pass += _quantizations(model, pool) * engine.quantize_overhead
    if model.experts:
        each_pass += model.experts.layers * engine.expert_layer_overhead
    costs = {
        Per.STEP: engine.step_overhead,
        Per.PASS: each_pass,
        Per.PROMPT_STEP: kernels * engine.prefill_kernel_overhead,
        Per.SEQUENCE: engine.sequence_overhead,
    }
    if model.drafter:
        costs[Per.DECODE_STEP] = model.drafter.passes * engine.draft_overhead
    return times(costs, pool.scales.overhead_scale)


def host_time(model: Model, pool: Pool) -> Array:
    """A step with a prompt is in no captured graph, so the CPU issues its kernels one by one."""
    return _kernels(model, pool) * pool.engine.host_launch_time * pool.scales.overhead_scale


def front_end(pool: Pool, input_tokens: Array) -> Array:
    """The seconds that a request spends in the API server, mostly to be parsed and tokenised."""
    seconds = pool.engine.request_overhead + pool.engine.prompt_token_overhead * input_tokens
    return seconds * pool.scales.overhead_scale
