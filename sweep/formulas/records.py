"""One point, as records of numbers.

Every model, GPU and engine fills the same fields, so each is vmapped like any other axis. A block
that no point of a run has is None, and so absent from the compiled code. Units are seconds, bytes
and operations; switches are 0 or 1.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

ACTIVATION = 2.0
"""Bytes of one activation, and of one weight that is not quantised."""


class Weights(NamedTuple):
    """One class of weight matrices, summed over all layers."""

    total: Array
    width: Array  # mean bytes per weight, scales included
    quantized: Array  # share of the weights that compute at the checkpoint's low precision
    eight_bit: Array  # share that compute in FP8 beside those
    blockwise: Array  # share that have a scale for each block
    blocks: Array  # of scales along the side that tp cuts; 0 if any cut will do


class Indexer(NamedTuple):
    """What scores every earlier entry, so that sparse attention can keep the best."""

    layers: Array
    cached_layers: Array
    ops: Array  # per pair of query and key
    key_bytes: Array
    compression: Array  # tokens per key
    span: Array  # the most keys that it scores


class Attention(NamedTuple):
    """One kind of attention. Sizes are for one layer and all its heads."""

    layers: Array
    heads: Array
    kv_heads: Array  # 1 for a latent cache
    cached_layers: Array  # fewer than `layers` where some reuse another layer's cache
    cache: Array  # elements per entry
    entry_bytes: Array
    compression: Array  # tokens per entry
    query: Array  # elements per token
    output: Array  # elements per token
    rotated: Array  # elements per token under rotary embedding
    kv_weights: Array  # those of the input projections that are split by KV head
    whole_weights: Array  # those that every GPU holds in full
    absorbed_weights: Array  # of which decode needs a 16-bit copy
    prefill_ops: Array  # per pair of query and entry
    decode_ops: Array
    span: Array  # the most entries that one query attends to
    kept: Array  # the most entries that the cache keeps
    chunked: Array  # the span restarts at every multiple, instead of sliding
    latent: Array
    wide_norm: Array  # queries and keys are normalised over all heads at once
    indexer: Indexer | None


class State(NamedTuple):
    """Linear-attention or Mamba layers, which keep a fixed state in place of a cache."""

    layers: Array
    heads: Array
    elements: Array  # per sequence and layer
    width: Array  # bytes per element; 0 leaves it to the engine
    convolution_bytes: Array
    input: Array  # elements per token
    output: Array


class Experts(NamedTuple):
    """Routed experts."""

    weights: Weights
    layers: Array
    number: Array
    top_k: Array
    width: Array
    hidden: Array  # of the stream that they work on


class Mlp(NamedTuple):
    """Dense feed-forward layers and shared experts."""

    weights: Weights
    layers: Array
    shared_layers: Array  # those of them that lie beside routed experts
    width: Array  # summed over the layers


class Drafter(NamedTuple):
    """Speculative decoding: the model's own MTP head, or else one as large as a mean layer."""

    tokens: Array  # per step
    stored_layers: Array
    at_once: Array  # one pass through all its layers gives every draft

    @property
    def passes(self) -> Array:
        """Those of a step."""
        return jnp.where(self.at_once > 0, jnp.sign(self.tokens), self.tokens)

    @property
    def tokens_per_pass(self) -> Array:
        """Those of one sequence."""
        return jnp.where(self.at_once > 0, self.tokens, 1.0)

    @property
    def layers_read(self) -> Array:
        """Over all passes of a step."""
        return self.passes * jnp.where(self.at_once > 0, self.stored_layers, 1.0)


class Model(NamedTuple):
    """A transformer at a given precision."""

    layers: Array
    mixer_layers: Array  # of attention, or of what stands in for it
    feed_forward_layers: Array
    hidden: Array
    streams: Array  # parallel residual streams
    vocabulary: Array
    context: Array
    tied: Array
    gated: Array
    attention: tuple[Attention, ...]
    state: State | None
    mixer_in: Weights  # query, key, value and state projections
    mixer_out: Weights
    mlp: Mlp | None
    experts: Experts | None
    logits: Weights
    drafter: Drafter | None
    table_weights: Array  # embeddings, which are looked up and not multiplied
    small_weights: Array  # norms and biases
    vision_weights: Array  # held in memory, and never run
    quantized_cache: Array  # it is 8 bits wide or less


class Gpu(NamedTuple):
    """A GPU as its catalog entry has it."""

    half_flops: Array  # at 16 bits
    eight_bit_speedup: Array
    weight_flops: Array  # at the precision that the quantised weights compute in
    memory_bandwidth: Array
    memory_capacity: Array
    link_bandwidth: Array
    network_bandwidth: Array
    host_bandwidth: Array
    scale_up_domain: Array
    mesh: Array
    pcie: Array
    price: Array
    power: Array
    host_power: Array  # the GPU's share of the rest of its host


class Engine(NamedTuple):
    """An engine on one GPU. `engines.constants` gives the meaning and range of each."""

    compute_efficiency: Array
    memory_efficiency: Array
    narrow_compute: Array
    widened_compute: Array
    dequantize_time: Array
    small_weight_memory: Array
    blockwise_compute: Array
    overlap_loss: Array
    attention_compute: Array
    attention_memory: Array
    attention_tail: Array
    narrow_attention: Array
    latent_compute: Array
    latent_memory: Array
    head_tile: Array
    sparse_head_tile: Array
    sparse_efficiency: Array
    state_efficiency: Array
    elementwise_traffic: Array
    routing_traffic: Array
    link_efficiency: Array
    network_efficiency: Array
    pcie_efficiency: Array
    expert_compute: Array
    expert_memory: Array
    expert_padding: Array
    routing_skew: Array
    skew_power: Array
    expert_spread: Array
    expert_imbalance: Array
    imbalance_reach: Array
    dispatch_traffic: Array
    expert_layer_overhead: Array
    kernel_overhead: Array
    attention_kernels: Array
    latent_kernels: Array
    indexer_kernels: Array
    state_kernels: Array
    stream_kernels: Array
    shared_expert_kernels: Array
    quantize_overhead: Array
    blockwise_overhead: Array
    collective_latency: Array
    network_hops: Array
    norm_collectives: Array
    ring_latency: Array
    exchange_latency: Array
    far_exchange_latency: Array
    pipeline_bubble: Array
    step_overhead: Array
    prefill_kernel_overhead: Array
    host_launch_time: Array
    sequence_overhead: Array
    request_overhead: Array
    prompt_token_overhead: Array
    admission_steps: Array
    gathering_steps: Array
    rank_gathering_steps: Array
    draft_layers: Array
    draft_logits: Array
    draft_overhead: Array
    decode_pool_overhead: Array
    prefill_pack: Array
    prefill_speed: Array
    prefill_queue: Array
    transfer_exposed: Array
    handoff_overhead: Array
    handoff_steps: Array
    idle_power: Array
    compute_power: Array
    memory_power: Array
    max_batch_size: Array
    max_batched_tokens: Array
    memory_utilization: Array
    memory_reserve: Array
    parallel_reserve: Array
    rank_reserve: Array
    activation_copies: Array
    logit_bytes: Array
    vision_reserve: Array
    index_workspace: Array
    expert_tile: Array
    margin: Array
    token_margin: Array
    free_share: Array
    state_width: Array
    state_share: Array
    state_slots: Array
    reserves_output: Array
    shares_budget: Array
    splits_dense: Array
    dispatch_tokens: Array
    padded_weights: Array  # its checkpoint was padded to cut into whole blocks


class Settings(NamedTuple):
    """The numeric parameters, by their public names. `arithmetic.is_set` says which are given."""

    input_tokens: Array
    output_tokens: Array
    input_cv: Array
    output_cv: Array
    tp: Array
    pp: Array
    expert_parallel: Array
    attention_dp: Array
    context_parallel: Array
    expert_balancing: Array
    batch_overlap: Array
    serving: Array  # STATIC, CONTINUOUS or DISAGGREGATED
    batch_size: Array
    max_batch_size: Array
    max_batched_tokens: Array
    max_context: Array
    memory_utilization: Array
    ttft_limit: Array
    tpot_limit: Array
    arrivals: Array  # CLOSED or POISSON
    percentile: Array
    max_load: Array
    request_rate: Array
    users: Array
    think_time: Array
    replicas: Array
    gpu_budget: Array
    prefix_hit_rate: Array
    prefix_reuse: Array
    shared_prefix_tokens: Array
    host_cache: Array
    disk_cache: Array
    host_bandwidth: Array
    disk_bandwidth: Array
    routing: Array  # ROUND_ROBIN or CACHE_AWARE
    acceptance_rate: Array
    prefill_tp: Array
    prefill_pp: Array
    prefill_expert_parallel: Array
    prefill_attention_dp: Array
    prefill_max_batched_tokens: Array
    prefill_batch_overlap: Array  # no parameter: batch_overlap, unless the engine ignores it there
    prefill_workers: Array
    decode_workers: Array
    kv_transfer_bandwidth: Array
    peak_flops: Array
    memory_bandwidth: Array
    memory_capacity: Array
    link_bandwidth: Array
    network_bandwidth: Array
    scale_up_domain: Array
    price: Array
    power: Array
    compute_scale: Array
    bandwidth_scale: Array
    capacity_scale: Array
    link_scale: Array
    overhead_scale: Array
    compute_efficiency: Array
    memory_efficiency: Array


CONTINUOUS, STATIC, DISAGGREGATED = range(3)
CLOSED, POISSON = range(2)
ROUND_ROBIN, CACHE_AWARE = range(2)


class Machine(NamedTuple):
    """A GPU and the engine on it, before the user's settings."""

    gpu: Gpu
    engine: Engine
    amended: Array  # the hardware figures that the user set describe this GPU


class TraceShape(NamedTuple):
    """A trace's lengths over their means, by the bins of `lengths`. Zeros stand for no trace."""

    input_ends: tuple[Array, ...]
    input_means: tuple[Array, ...]
    output_ends: tuple[Array, ...]
    output_means: tuple[Array, ...]
    coupling: Array  # the prompt behind an output token
    longest: Array
    cut: Array  # its prompts are cut to the context


class Reuse(NamedTuple):
    """How prompts are used again. The tuples are over `gaps.RETURNED`."""

    gaps: tuple[Array, ...]  # until the next use: in mean think times, or else in requests
    cut_gaps: tuple[Array, ...]  # the mean gap, if it is cut off at each of those
    in_order: Array  # they are in requests of the whole fleet
    common: Array  # the share of the reuse that is of a start which many prompts have
    depth: Array  # the share of its prompt that a warm request finds, if above prefix_reuse
    keeps_copies: Array  # the engine's slower tiers hold what the faster ones do too


class Point(NamedTuple):
    """Everything that one prediction depends on."""

    model: Model
    settings: Settings
    decode: Machine
    prefill: Machine | None
    trace: TraceShape | None
    reuse: Reuse | None  # where the prefix cache is modelled
    supported: Array  # no rule of its engine refuses it
    labels: dict[str, Array] | None  # which pass through to the outputs

    def with_engines(self, change: Callable[[Engine], Engine]) -> "Point":
        """The point with the engine of each pool changed."""
        decode, prefill = self.decode, self.prefill
        return self._replace(
            decode=decode._replace(engine=change(decode.engine)),
            prefill=prefill and prefill._replace(engine=change(prefill.engine)),
        )


class Features(NamedTuple):
    """What any point of a run uses. The rest is left out of the compiled code."""

    servings: tuple[int, ...]
    arrivals: tuple[int, ...]
    search: bool  # batch_size = "max"
    tails: bool  # a percentile
    fleet: bool
    overlap: bool
    varying: bool  # lengths
    loaded: bool  # users, or a request rate on given replicas
    thinking: bool
    sensitivities: tuple[str, ...]
    uncertain: tuple[str, ...] = ()  # the constants whose slopes are wanted
    unroll: bool = False  # code for each slope: quicker to run, but far slower to compile

    def without_load(self) -> "Features":
        """For what holds at any load, so that points which differ in that share their code."""
        return self._replace(arrivals=(), search=False, tails=False, fleet=False, loaded=False)
