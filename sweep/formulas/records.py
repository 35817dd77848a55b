"""One point, as fixed-size records of numbers.

Every model, GPU and engine fills the same fields, so each is vmapped like any other axis and a new
one compiles nothing. Units are seconds, bytes and operations; switches are 0 or 1.
"""

from typing import NamedTuple

from jax import Array

ACTIVATION = 2.0
"""Bytes of one activation, and of one weight that is not quantised."""


class Weights(NamedTuple):
    """One class of weight matrices, summed over all layers."""

    total: Array
    width: Array  # mean bytes per weight, scales included
    narrow: Array  # share of the weights that compute at the checkpoint's low precision


class Attention(NamedTuple):
    """One kind of attention layer. Sizes are for one layer and all its heads."""

    layers: Array
    heads: Array
    kv_heads: Array  # 1 for a latent cache, which therefore is never split
    cached_layers: Array  # fewer than `layers` where some reuse another layer's cache
    cache: Array  # elements per token
    query: Array  # elements per token
    output: Array  # elements per token
    rotated: Array  # elements per token under rotary embedding
    kv_weights: Array  # those of the input projections that are split by KV head
    whole_weights: Array  # those that every GPU holds in full
    prefill_ops: Array  # per pair of query and key
    decode_ops: Array
    span: Array  # the most keys that one query attends to
    chunked: Array  # the span restarts at every multiple, instead of sliding


class State(NamedTuple):
    """Linear-attention or Mamba layers, which keep a fixed state in place of a cache."""

    layers: Array
    heads: Array
    elements: Array  # per sequence and layer
    bytes: Array  # per sequence and layer, the convolution's state included
    input: Array  # elements per token
    output: Array


class Experts(NamedTuple):
    """Routed experts."""

    layers: Array
    number: Array
    top_k: Array
    width: Array


class Model(NamedTuple):
    """A transformer at a given precision."""

    layers: Array
    hidden: Array
    vocabulary: Array
    context: Array
    tied: Array
    full: Attention
    local: Attention
    state: State
    index_ops: Array  # sparse attention's indexer, per pair and layer
    index_cache: Array  # elements per token and layer
    mixer_in: Weights  # query, key, value and state projections
    mixer_out: Weights
    mlp: Weights  # dense feed-forward layers and shared experts
    mlp_layers: Array
    mlp_width: Array  # summed over those layers
    gated: Array
    routed: Weights
    experts: Experts
    feed_forward_layers: Array
    logits: Weights
    table_weights: Array  # embeddings, which are looked up and not multiplied
    small_weights: Array  # norms and biases
    kv_width: Array  # bytes per cached element


class Gpu(NamedTuple):
    """A GPU as its catalog entry has it."""

    half_flops: Array  # at 16 bits
    weight_flops: Array  # at the precision that the quantised weights compute in
    memory_bandwidth: Array
    memory_capacity: Array
    link_bandwidth: Array
    network_bandwidth: Array
    scale_up_domain: Array
    mesh: Array
    pcie: Array
    price: Array
    power: Array


class Engine(NamedTuple):
    """An engine on one GPU. `inputs.engines.CONSTANTS` gives the meaning and range of each."""

    compute_efficiency: Array
    memory_efficiency: Array
    narrow_compute: Array
    widened_compute: Array
    small_weight_memory: Array
    overlap_loss: Array
    attention_compute: Array
    attention_memory: Array
    elementwise_traffic: Array
    link_efficiency: Array
    pcie_efficiency: Array
    expert_compute: Array
    expert_memory: Array
    expert_half_width: Array
    expert_padding: Array
    routing_skew: Array
    expert_imbalance: Array
    expert_layer_overhead: Array
    kernel_overhead: Array
    quantize_overhead: Array
    collective_latency: Array
    ring_latency: Array
    step_overhead: Array
    prefill_kernel_overhead: Array
    sequence_overhead: Array
    request_overhead: Array
    prompt_token_overhead: Array
    admission_steps: Array
    max_batch_size: Array
    max_batched_tokens: Array
    memory_utilization: Array
    memory_reserve: Array
    reserves_output: Array


class Settings(NamedTuple):
    """The numeric parameters, by their public names. One that is not set is negative."""

    input_tokens: Array
    output_tokens: Array
    tp: Array
    pp: Array
    expert_parallel: Array
    attention_dp: Array
    serving: Array  # STATIC, CONTINUOUS or DISAGGREGATED
    batch_size: Array
    max_batch_size: Array
    max_batched_tokens: Array
    memory_utilization: Array
    ttft_limit: Array
    tpot_limit: Array
    arrivals: Array  # CLOSED or POISSON
    percentile: Array  # as a standard normal deviate
    max_load: Array
    request_rate: Array
    gpu_budget: Array
    prefix_hit_rate: Array
    draft_tokens: Array
    acceptance_rate: Array
    prefill_tp: Array
    kv_transfer_bandwidth: Array
    peak_flops: Array
    memory_bandwidth: Array
    memory_capacity: Array
    link_bandwidth: Array
    network_bandwidth: Array
    price: Array
    power: Array
    compute_scale: Array
    bandwidth_scale: Array
    capacity_scale: Array
    link_scale: Array
    compute_efficiency: Array
    memory_efficiency: Array


CONTINUOUS, STATIC, DISAGGREGATED = range(3)
CLOSED, POISSON = range(2)


class Point(NamedTuple):
    """Everything that one prediction depends on."""

    model: Model
    gpu: Gpu
    engine: Engine
    prefill_gpu: Gpu
    prefill_engine: Engine
    same_gpu: Array  # the prefill pool uses `gpu`, and so takes the figures set for it
    settings: Settings


class Features(NamedTuple):
    """What any point of a run uses. The rest is left out of the compiled code."""

    servings: tuple[int, ...]
    arrivals: tuple[int, ...]
    search: bool  # batch_size = "max"
    tails: bool  # a percentile
    fleet: bool
    sensitivities: tuple[str, ...]
    unroll: bool = False  # code for each sensitivity: quicker to run, but far slower to compile
    plain: bool = False  # dense models with full attention alone, and no drafts
