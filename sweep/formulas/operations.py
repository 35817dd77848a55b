"""The OPs and Bytes of each operation of a step, on one GPU and over all layers.

Each count is a sum of terms, `amount * quantity`, written as `{quantity: amount}`. The amounts
depend on the model and the layout alone; `step.quantities` says how much of each a step has.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import larger
from sweep.formulas.pool import Pool
from sweep.formulas.records import ACTIVATION, Attention, Model, Weights

Terms = dict[str, Array]


class Operation(NamedTuple):
    """Work, and the seconds that one unit of it takes."""

    ops: Terms
    bytes: Terms
    op_time: Array
    byte_time: Array


def operations(model: Model, pool: Pool) -> dict[str, Operation]:
    """Every operation that runs on the GPU itself."""
    return {
        **_projections(model, pool),
        **_attention("attention", "full", model.full, model, pool),
        **_attention("local_attention", "local", model.local, model, pool),
        "indexer": _indexer(model, pool),
        "state_update": _state_update(model, pool),
        **_feed_forward(model, pool),
        **_elementwise(model, pool),
        "logits": _logits(model, pool),
        "drafting": _drafting(model, pool),
    }


def matmul(
    pool: Pool,
    kind: Weights,
    weights: Array,
    activations: Array,
    rows: str = "all_tokens",
    reads: str = "steps",
) -> Operation:
    """Multiply `rows` by matrices that are read once for all of them.

    `activations` counts the elements that go in and come out for one row.
    """
    gpu, engine = pool.gpu, pool.engine
    speedup = gpu.weight_flops / gpu.half_flops
    narrow = pool.op_time(gpu.weight_flops, engine.narrow_compute ** jnp.log2(larger(speedup, 1)))
    # Small weights on a GPU without units for them are widened inside the product.
    small = (ACTIVATION - kind.width) / (ACTIVATION - 0.5)
    widened = jnp.where((speedup > 1) & (kind.narrow > 0), 0.0, larger(small, 0))
    half = pool.op_time(gpu.half_flops, engine.widened_compute**widened)
    share = jnp.where(speedup == 1, 0.0, kind.narrow)
    return Operation(
        ops={rows: 2 * weights},
        bytes={reads: weights * kind.width, rows: activations * ACTIVATION},
        op_time=share * narrow + (1 - share) * half,
        byte_time=pool.byte_time(engine.small_weight_memory ** (larger(1 - kind.width, 0) * 2)),
    )


def input_projection_weights(model: Model, pool: Pool) -> Array:
    """Query weights are split by head and KV weights by KV head; latent ones are not split."""
    weights = model.mixer_in.total / pool.head_split
    for attention in (model.full, model.local):
        kv_copies = attention.kv_weights * (1 / pool.kv_split(attention) - 1 / pool.head_split)
        whole_copies = attention.whole_weights * (1 - 1 / pool.head_split)
        weights += attention.cached_layers * kv_copies + attention.layers * whole_copies
    return weights


def router_weights(model: Model) -> Array:
    """Every GPU holds the routers whole."""
    return model.experts.layers * model.hidden * model.experts.number


def mixer_layers(model: Model) -> Array:
    """Layers of attention, or of what stands in for it."""
    return model.full.layers + model.local.layers + model.state.layers


def _unquantised(count: Array) -> Weights:
    return Weights(count, jnp.asarray(ACTIVATION), jnp.asarray(0.0))


def _projections(model: Model, pool: Pool) -> dict[str, Operation]:
    hidden, split, state = mixer_layers(model) * model.hidden, pool.head_split, model.state
    projected, mixed = state.layers * state.input / split, state.layers * state.output / split
    for attention in (model.full, model.local):
        projected += attention.layers * attention.query / split
        projected += attention.cached_layers * attention.cache / pool.kv_split(attention)
        mixed += attention.layers * attention.output / split
    inward, outward = input_projection_weights(model, pool), model.mixer_out.total / split
    return {
        "qkv_projection": matmul(pool, model.mixer_in, inward, hidden + projected, "tokens"),
        "output_projection": matmul(pool, model.mixer_out, outward, mixed + hidden, "tokens"),
    }


def _attention_kernel(pool: Pool, ops: Terms, traffic: Terms) -> Operation:
    op_time = pool.op_time(pool.gpu.half_flops, pool.engine.attention_compute)
    return Operation(ops, traffic, op_time, pool.byte_time(pool.engine.attention_memory))


def _attention(
    name: str, kind: str, attention: Attention, model: Model, pool: Pool
) -> dict[str, Operation]:
    """Read the cache and the queries, write the outputs; the scores never leave the chip."""
    layers = attention.layers / pool.head_split
    key = attention.layers * attention.cache / pool.kv_split(attention) * model.kv_width
    token = layers * (attention.query + attention.output) * ACTIVATION
    verified = 1 + pool.settings.draft_tokens
    return {
        f"prefill_{name}": _attention_kernel(
            pool,
            {f"{kind}_prompt_pairs": layers * attention.prefill_ops},
            {f"{kind}_prompt_keys": key, "prompt_tokens": token},
        ),
        f"decode_{name}": _attention_kernel(
            pool,
            {f"{kind}_keys": layers * attention.decode_ops * verified},
            {f"{kind}_keys": key, "decoding": token * verified},
        ),
    }


def _indexer(model: Model, pool: Pool) -> Operation:
    """Sparse attention scores every earlier token, on every GPU, to choose its top k."""
    pair = model.full.layers * model.index_ops
    key = model.full.layers * model.index_cache * model.kv_width
    verified = 1 + pool.settings.draft_tokens
    return _attention_kernel(
        pool, {"every_keys": pair * verified, "every_prompt_pairs": pair}, {"every_keys": key}
    )


def _state_update(model: Model, pool: Pool) -> Operation:
    """Decay, update and query the state for each token; read and write it once per sequence."""
    state = model.state
    layers = state.layers / pool.head_split
    return _attention_kernel(
        pool,
        {"tokens": layers * 6 * state.elements},
        {
            "sequences": layers * 2 * state.bytes,
            "tokens": layers * (state.input + state.output) * ACTIVATION,
        },
    )


def _mlp(
    pool: Pool, model: Model, kind: Weights, weights: Array, hidden: Array, inner: Array, **per: str
) -> tuple[Operation, Operation]:
    """The products up to the inner width (two of them if gated) and back down."""
    ups = 1 + model.gated
    matrix = weights / (ups + 1)
    return (
        matmul(pool, kind, ups * matrix, hidden + ups * inner, **per),
        matmul(pool, kind, matrix, inner + hidden, **per),
    )


def _feed_forward(model: Model, pool: Pool) -> dict[str, Operation]:
    tp, engine, experts = pool.settings.tp, pool.engine, model.experts
    hidden = model.mlp_layers * model.hidden
    up, down = _mlp(pool, model, model.mlp, model.mlp.total / tp, hidden, model.mlp_width / tp)
    routers = router_weights(model)
    routing = experts.layers * (model.hidden + experts.number)

    # One expert's weights on this GPU: all of them with expert parallelism, else a slice.
    slices = tp / pool.expert_groups
    one_expert = model.routed.total / larger(experts.number, 1) / slices
    hidden, inner = experts.layers * model.hidden, experts.layers * experts.width / slices
    routed = _mlp(
        pool, model, model.routed, one_expert, hidden, inner, rows="expert_rows", reads="experts"
    )
    # Each expert's rows are padded to whole tiles, and a thin slice gives each tile little to do.
    thinness = 1 + engine.expert_half_width * slices / larger(experts.width, 1)
    experts_up, experts_down = (
        Operation(
            ops=product.ops | {"experts": product.ops["expert_rows"] * engine.expert_padding},
            bytes=product.bytes,
            op_time=product.op_time * thinness / engine.expert_compute,
            byte_time=pool.byte_time(engine.expert_memory),
        )
        for product in routed
    )
    return {
        "mlp_up": up,
        "mlp_down": down,
        "router": matmul(pool, _unquantised(routers), routers, routing, "tokens"),
        "experts_up": experts_up,
        "experts_down": experts_down,
    }


def _elementwise(model: Model, pool: Pool) -> dict[str, Operation]:
    """Operations with next to no arithmetic: their cost is reading inputs and writing outputs."""
    stream = (mixer_layers(model) + model.feed_forward_layers) * model.hidden
    rotated = sum(attention.layers * attention.rotated for attention in (model.full, model.local))
    passes = (2 + model.gated) / pool.settings.tp
    routed = model.experts.layers * model.experts.width * pool.expert_groups
    elements = {
        "norm": {"tokens": 2 * stream},
        "rotary": {"tokens": 2 * rotated / pool.head_split},
        "activation": {"all_tokens": passes * model.mlp_width, "expert_rows": passes * routed},
        "residual": {"tokens": 3 * stream},
    }
    byte_time = pool.byte_time() * pool.engine.elementwise_traffic
    return {
        name: Operation({}, {k: v * ACTIVATION for k, v in terms.items()}, byte_time, byte_time)
        for name, terms in elements.items()
    }


def _logits(model: Model, pool: Pool) -> Operation:
    tp = pool.settings.tp
    activations = model.hidden + model.vocabulary / tp
    return matmul(pool, model.logits, model.logits.total / tp, activations, "all_sampled")


def _drafting(model: Model, pool: Pool) -> Operation:
    """Each draft token is one pass through a head with the active weights of one mean layer."""
    routed = model.routed.total * model.experts.top_k / larger(model.experts.number, 1)
    active = model.mixer_in.total + model.mixer_out.total + model.mlp.total + routed
    weights = pool.settings.draft_tokens * active / model.layers / pool.settings.tp
    return matmul(pool, model.mixer_in, weights, jnp.asarray(0.0), "decoding", "decode_steps")
