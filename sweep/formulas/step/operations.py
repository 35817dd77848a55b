"""The OPs and Bytes of each operation of a step, on one GPU and over all layers.

Each count is a sum of terms, `amount * quantity`, written as `{Per.QUANTITY: amount}`. The amounts
depend on the model and the layout alone; `roofline.amounts` says how much of each a step has.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import larger
from sweep.formulas.quantities import Per, Terms, merged, times
from sweep.formulas.records import (
    ACTIVATION,
    Attention,
    Drafter,
    Experts,
    Mlp,
    Model,
    State,
    Weights,
)
from sweep.formulas.step.pool import Layout, Pool
from sweep.formulas.traffic.request import verified_tokens


class Operation(NamedTuple):
    """Work, and the seconds that one unit of it takes."""

    ops: Terms
    bytes: Terms
    op_time: Array
    byte_time: Array
    padding_time: Terms | None = None  # of arithmetic with no result: empty tiles, dequantising


Operations = dict[str, Operation]


def operations(model: Model, pool: Pool) -> list[Operations]:
    """What runs on the GPU itself: first what all layers have, then each kind of attention."""
    common = _projections(model, pool)
    if model.state:
        common["state_update"] = _state_update(model.state, pool)
    if model.mlp:
        common |= _dense(model.mlp, model, pool)
    if model.experts:
        common |= _experts(model.experts, model, pool)
    common |= _elementwise(model, pool)
    common["logits"] = _logits(model, pool)
    if model.drafter:
        common["drafting"] = _drafting(model.drafter, model, pool)
    return [common, *(_attention(kind, model, pool) for kind in model.attention)]


def matmul(
    pool: Pool, kind: Weights, weights: Array, activations: Array, rows: Per, reads: Per = Per.PASS
) -> Operation:
    """Multiply `rows` by matrices that are read once for all of them.

    `activations` counts the elements that go in and come out for one row.
    """
    small = larger(1 - kind.width, 0) * 2  # 1 at 4 bits, and 0 from 8 bits up
    native = (kind.quantized > 0) & (pool.gpu.weight_flops > pool.gpu.half_flops)
    each = jnp.where(native, 0.0, small * pool.engine.dequantize_time / pool.scales.compute_scale)
    return Operation(
        ops={rows: 2 * weights},
        bytes={reads: weights * kind.width, rows: activations * ACTIVATION},
        op_time=_gemm_time(pool, kind),
        byte_time=pool.byte_time(pool.engine.small_weight_memory**small),
        padding_time={reads: weights * each},
    )


def _gemm_time(pool: Pool, kind: Weights) -> Array:
    """Seconds per operation, over the precisions that a class of weights computes in."""
    gpu, engine = pool.gpu, pool.engine

    def sped_up(speedup: Array) -> Array:
        kept = engine.narrow_compute ** jnp.log2(larger(speedup, 1))
        return pool.op_time(
            gpu.half_flops, speedup * kept * engine.blockwise_compute**kind.blockwise
        )

    speedup = gpu.weight_flops / gpu.half_flops
    quantized = jnp.where(speedup == 1, 0.0, kind.quantized)
    eight_bit = jnp.where(gpu.eight_bit_speedup == 1, 0.0, kind.eight_bit)
    # Small weights on a GPU without units for them are dequantised inside the GEMM.
    small = larger((ACTIVATION - kind.width) / (ACTIVATION - 0.5), 0)
    dequantized = engine.widened_compute ** jnp.where(quantized + eight_bit > 0, 0.0, small)
    return (
        quantized * sped_up(speedup)
        + eight_bit * sped_up(gpu.eight_bit_speedup)
        + (1 - quantized - eight_bit) * pool.op_time(gpu.half_flops, dequantized)
    )


def input_projection_weights(model: Model, layout: Layout) -> Array:
    """Query weights are split by head and KV weights by KV head; latent ones are not split."""
    weights = model.mixer_in.total / layout.head_split
    for attention in model.attention:
        kv_copies = attention.kv_weights * (1 / layout.kv_split(attention) - 1 / layout.head_split)
        whole_copies = attention.whole_weights * (1 - 1 / layout.head_split)
        weights += attention.cached_layers * kv_copies + attention.layers * whole_copies
    return weights


def router_weights(experts: Experts, model: Model) -> Array:
    """Every GPU holds the routers whole."""
    return experts.layers * model.hidden * experts.number


def state_bytes(state: State, pool: Pool) -> Array:
    """One sequence's state on one GPU."""
    width = jnp.where(state.width > 0, state.width, pool.engine.state_width)
    layers = state.layers / pool.layout.head_split
    return layers * (state.elements * width + state.convolution_bytes)


def _projections(model: Model, pool: Pool) -> Operations:
    layout, split = pool.layout, pool.layout.head_split
    projected = mixed = model.mixer_layers * model.hidden
    if state := model.state:
        projected += state.layers * state.input / split
        mixed += state.layers * state.output / split
    for attention in model.attention:
        projected += attention.layers * attention.query / split
        projected += attention.cached_layers * attention.cache / layout.kv_split(attention)
        mixed += attention.layers * attention.output / split
    inward, outward = input_projection_weights(model, layout), model.mixer_out.total / split
    return {
        "qkv_projection": matmul(pool, model.mixer_in, inward, projected, Per.TOKEN),
        "output_projection": matmul(pool, model.mixer_out, outward, mixed, Per.TOKEN),
    }


def _attention(attention: Attention, model: Model, pool: Pool) -> Operations:
    """Read the cache and the queries, write the outputs; the scores never leave the chip."""
    engine, verified = pool.engine, verified_tokens(model)
    layers = attention.layers / pool.layout.head_split
    key = attention.layers * attention.entry_bytes / pool.layout.cache_split(attention)
    token = layers * (attention.query + attention.output) * ACTIVATION

    gained = model.quantized_cache * engine.narrow_attention
    compute = engine.attention_compute * (1 + gained * (pool.gpu.eight_bit_speedup - 1))
    memory, found = engine.attention_memory, {}

    def kernel(ops: Terms, traffic: Terms, compute: Array, memory: Array) -> Operation:
        op_time = pool.op_time(pool.gpu.half_flops, compute)
        return Operation(ops, traffic, op_time, pool.byte_time(memory))

    if indexer := attention.indexer:  # Its heads are split as the KV heads are.
        pair = indexer.layers * indexer.ops / pool.layout.kv_split(attention)
        found["indexer"] = kernel(
            {Per.INDEXED_KEY: pair * verified, Per.INDEXED_PAIR: pair},
            {Per.INDEXED_KEY: indexer.layers * indexer.key_bytes},
            compute,
            memory,
        )
        gathering = jnp.where(indexer.layers * attention.latent > 0, engine.sparse_efficiency, 1.0)
        compute, memory = compute * gathering, memory * gathering
    latent = attention.latent > 0
    prefill = kernel(
        {Per.PROMPT_PAIR: layers * attention.prefill_ops},
        {Per.PROMPT_KEY: key, Per.PROMPT_TOKEN: token},
        compute,
        memory,
    )
    decode = kernel(
        {Per.DECODE_KEY: layers * attention.decode_ops * verified},
        {
            Per.DECODE_KEY: key,
            Per.LONE_KEY: key * engine.attention_tail,
            Per.DECODING: token * verified,
        },
        compute * jnp.where(latent, engine.latent_compute, 1.0),
        memory * jnp.where(latent, engine.latent_memory, 1.0),
    )
    if drafter := model.drafter:  # Its head is a mean layer, with a cache of its own.
        share = drafter.layers_read / model.layers
        found["drafting"] = decode._replace(
            ops={Per.DECODE_KEY: layers * attention.decode_ops * share * drafter.tokens_per_pass},
            bytes={Per.DECODE_KEY: key * share},
        )
    prefill_tiles, decode_tiles = _head_padding(attention, pool, verified)
    return {
        "prefill_attention": _padded(prefill, prefill_tiles),
        "decode_attention": _padded(decode, decode_tiles),
    } | found


def _head_padding(attention: Attention, pool: Pool, verified: Array | float) -> tuple[Array, Array]:
    """A latent kernel fills its tiles with heads, so it pads the few that a GPU has: by these
    factors in prefill and in decode."""
    layout, engine = pool.layout, pool.engine
    heads = larger(attention.heads, 1) / layout.head_split * layout.context_split(attention)
    absorbed = attention.prefill_ops == attention.decode_ops
    prefill = larger(attention.latent * absorbed * engine.sparse_head_tile / heads, 1.0)
    return prefill, larger(attention.latent * engine.head_tile / (heads * verified), prefill)


def _padded(operation: Operation, factor: Array) -> Operation:
    """An operation whose kernel does `factor` times its arithmetic."""
    return operation._replace(padding_time=times(operation.ops, (factor - 1) * operation.op_time))


def _state_update(state: State, pool: Pool) -> Operation:
    """Decay, update and query the state for each token; read and write it once per sequence."""
    layers, engine = state.layers / pool.layout.head_split, pool.engine
    return Operation(
        ops={Per.TOKEN: layers * 6 * state.elements},
        bytes={
            Per.SEQUENCE: 2 * state_bytes(state, pool),
            Per.TOKEN: layers * (state.input + state.output) * ACTIVATION,
        },
        op_time=pool.op_time(
            pool.gpu.half_flops, engine.attention_compute * engine.state_efficiency
        ),
        byte_time=pool.byte_time(engine.attention_memory),
    )


def _up_and_down(
    pool: Pool, model: Model, kind: Weights, weights: Array, hidden: Array, inner: Array, *per: Per
) -> tuple[Operation, Operation]:
    """The GEMMs up to the inner width (two of them if gated) and back down."""
    ups = 1 + model.gated
    matrix = weights / (ups + 1)
    return (
        matmul(pool, kind, ups * matrix, hidden + ups * inner, *per),
        matmul(pool, kind, matrix, inner + hidden, *per),
    )


def _dense(mlp: Mlp, model: Model, pool: Pool) -> Operations:
    split, hidden = pool.layout.dense_split, mlp.layers * model.hidden
    weights, inner = mlp.weights.total / split, mlp.width / split
    up, down = _up_and_down(pool, model, mlp.weights, weights, hidden, inner, Per.DENSE_ROW)
    return {"mlp_up": up, "mlp_down": down}


def _expert_weights(experts: Experts, layout: Layout) -> Array:
    """One expert's on this GPU: all of them with expert parallelism, else a slice."""
    return experts.weights.total / larger(experts.number, 1) * layout.expert_groups / layout.tp


def _experts(experts: Experts, model: Model, pool: Pool) -> Operations:
    engine, routers = pool.engine, router_weights(experts, model)
    unquantised = Weights(routers, *jnp.array([ACTIVATION, 0, 0, 0, 0]))
    scores = experts.layers * (model.hidden + experts.number)

    slices, one = pool.layout.tp / pool.layout.expert_groups, _expert_weights(experts, pool.layout)
    hidden, inner = experts.layers * experts.hidden, experts.layers * experts.width / slices
    gemms = _up_and_down(
        pool, model, experts.weights, one, hidden, inner, Per.EXPERT_ROW, Per.EXPERT
    )

    def grouped(gemm: Operation) -> Operation:
        """Each expert's rows are padded to whole tiles."""
        op_time = gemm.op_time / engine.expert_compute
        tiles = {Per.EMPTY_ROW: gemm.ops[Per.EXPERT_ROW] * op_time}
        return gemm._replace(
            op_time=op_time,
            byte_time=pool.byte_time(engine.expert_memory),
            padding_time=merged(tiles, gemm.padding_time or {}),
        )

    up, down = map(grouped, gemms)
    router = matmul(pool, unquantised, routers, scores, Per.TOKEN)
    sorting = _sorting(experts, pool)
    return {"router": router, "expert_sorting": sorting, "experts_up": up, "experts_down": down}


def _elementwise(model: Model, pool: Pool) -> Operations:
    """Operations with next to no arithmetic: their cost is reading inputs and writing outputs."""
    layout, passes = pool.layout, 2 + model.gated
    stream = (model.mixer_layers + model.feed_forward_layers) * model.hidden
    rotated = sum(attention.layers * attention.rotated for attention in model.attention)
    inner = {}
    if model.mlp:
        inner[Per.DENSE_ROW] = model.mlp.width / layout.dense_split
    if experts := model.experts:
        inner[Per.EXPERT_ROW] = experts.layers * experts.width * layout.expert_groups / layout.tp
    elements = {
        "norm": {Per.TOKEN: 2 * stream},
        "rotary": {Per.TOKEN: 2 * rotated / layout.head_split},
        "activation": times(inner, passes),
        "residual": {Per.TOKEN: 3 * stream * model.streams},
    }
    byte_time = pool.byte_time() * pool.engine.elementwise_traffic
    return {
        name: Operation({}, times(terms, ACTIVATION), byte_time, byte_time)
        for name, terms in elements.items()
    }


def _sorting(experts: Experts, pool: Pool) -> Operation:
    """Copy each token to its experts, and sum what they return. A GPU does so for all tokens of
    the step, however thin its share of the experts, unless it is sent only its own."""
    row = experts.layers * experts.hidden * ACTIVATION * pool.engine.routing_traffic
    sent = pool.layout.exchanges
    traffic = {Per.ALL_TOKENS: row * experts.top_k * (1 - sent), Per.EXPERT_ROW: row * sent}
    return Operation({}, traffic, pool.byte_time(), pool.byte_time())


def _logits(model: Model, pool: Pool) -> Operation:
    split = pool.layout.dense_split
    activations = model.hidden + model.vocabulary / split
    return matmul(pool, model.logits, model.logits.total / split, activations, Per.SAMPLE)


def _drafting(drafter: Drafter, model: Model, pool: Pool) -> Operation:
    """Each pass of the draft head goes through the weights of a mean layer, then the logits."""
    layout, engine = pool.layout, pool.engine
    share = drafter.layers_read * engine.draft_layers / model.layers
    layers = (model.mixer_in.total + model.mixer_out.total) / layout.head_split
    if model.mlp:
        layers += model.mlp.weights.total / layout.dense_split
    logits = model.logits.total * model.logits.width / model.mixer_in.width / layout.dense_split
    weights = layers * share + logits * drafter.passes * engine.draft_logits
    head = matmul(pool, model.mixer_in, weights, jnp.zeros(()), Per.DECODING, Per.DECODE_STEP)
    if experts := model.experts:
        expert = _expert_weights(experts, layout) * share
        head.ops[Per.DECODING] += 2 * expert * experts.top_k * layout.ranks / layout.expert_groups
        head.bytes[Per.DRAFT_EXPERT] = expert * larger(experts.weights.width, 1)
    return head._replace(ops=times(head.ops, drafter.tokens_per_pass))
