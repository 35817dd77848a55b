"""Llama and its relatives: grouped attention, full or windowed."""

import math
from dataclasses import replace

from sweep.inputs.errors import InputError, as_table, place, quote
from sweep.inputs.models.architecture import Architecture
from sweep.inputs.models.config import BY_HAND, Config
from sweep.inputs.models.families.common import (
    all_with,
    assemble,
    built_once,
    dense_mlp,
    grouped,
    local_layers,
    per_layer,
    windows,
    with_defaults,
    with_mixers,
)
from sweep.inputs.models.layers import Layer, attention, mlp, routed_experts, shared_experts


def llama(config: Config, multi_head: bool = True, head_dim: int = 0) -> Architecture:
    """Llama, Mistral, Phi-3 and Mixtral: all layers alike, windowed if there is a window."""
    windowed = config.count("sliding_window") > 0
    mixers = windows(config, grouped(config, head_dim, multi_head), lambda _: windowed)
    if config.count("num_local_experts") or config.get("model_type") in ("mixtral", "minimax_m2"):
        experts = routed_experts(config, width_key="intermediate_size")
        shared = shared_experts(config.hidden, config.count("shared_intermediate_size"))
        return assemble(config, all_with(mixers, Layer(None, shared, experts)))
    return assemble(config, all_with(mixers, dense_mlp(config)))


def mistral(config: Config) -> Architecture:
    """A config without the key has a window; one that sets it to null has none."""
    with_defaults(config, sliding_window=4096)
    return llama(config, multi_head=False)


def gemma(config: Config, period: int, **defaults: object) -> Architecture:
    """Gemma 1 to 3: the last layer of each `period` is full and the others slide."""
    with_defaults(config, **defaults)
    period = config.size("sliding_window_pattern", "_sliding_window_pattern", default=period)
    mixers = windows(config, grouped(config, 256), lambda index: (index + 1) % period > 0)
    layers = all_with(mixers, dense_mlp(config))
    return assemble(config, layers, tied=True, small=2 * config.hidden)


def gemma4(config: Config, per_layer_inputs: int = 256, window: int = 512) -> Architecture:
    """Full layers have heads of their own size, and experts run beside the dense block."""
    hidden, depth, alike = config.hidden, config.depth, config.flag("attention_k_eq_v")
    local = grouped(config, 256)
    kv_heads = config.size("num_global_key_value_heads", default=local.kv_heads)
    full = {"head_dim": config.size("global_head_dim", default=512)}
    full["num_key_value_heads"] = kv_heads if alike else local.kv_heads
    experts = routed_experts(config, module="experts") if config.flag("enable_moe_block") else None
    extra = config.count("hidden_size_per_layer_input", default=per_layer_inputs)

    first_to_share = depth - config.count("num_kv_shared_layers")

    def layer(kind: tuple[bool, bool, int | None]) -> Layer:
        is_local, shares_cache, index = kind
        sizes = config.of_layer(index, {} if is_local else full)
        mixer = grouped(sizes, 256, keys_are_values=alike and not is_local)
        if is_local:
            mixer = replace(
                mixer, kind="sliding", span=config.size("sliding_window", default=window)
            )
        width = config.size("intermediate_size")
        if shares_cache:
            own = {k: v for k, v in mixer.matrices.items() if not k.endswith(("k_proj", "v_proj"))}
            mixer = replace(mixer, matrices=own, reuses_cache=True)
            width *= 1 + config.flag("use_double_wide_mlp")
        inputs = (mlp(hidden, extra, module="per_layer_input"),) if extra else ()
        return Layer(mixer, (mlp(hidden, width), *inputs), experts)

    slides = local_layers(config, lambda i: (i + 1) % 6 > 0 and i + 1 < depth)
    shares = (index >= first_to_share for index in range(depth))
    layers = built_once(layer, zip(slides, shares, config.set_apart(), strict=True))
    tables = depth * extra * config.size("vocab_size_per_layer_input", default=262144)
    return assemble(config, layers, tied=True, tables=tables, small=2 * hidden)


def llama4(config: Config) -> Architecture:
    """Layers with rotary embedding attend in chunks, and each layer of experts has a shared one."""
    with_defaults(config, attention_chunk_size=8192)
    full, chunk = grouped(config, 128), config.count("attention_chunk_size")
    interval = config.size("no_rope_layer_interval", "nope_layer_interval", default=4)
    rotary = config.items("no_rope_layers") or []
    local = local_layers(
        config,
        lambda i: bool(rotary[i]) if i < len(rotary) else (i + 1) % interval > 0,
        "chunked_attention",
    )
    step, sparse = config.size("interleave_moe_layer_step", default=1), config.items("moe_layers")
    chunked = replace(full, kind="chunked", span=chunk) if chunk else full

    def feed_forward(is_sparse: bool) -> Layer:
        if not is_sparse:
            return dense_mlp(config, "intermediate_size_mlp")
        experts = routed_experts(config, width_key="intermediate_size")
        return Layer(None, shared_experts(config.hidden, experts.width), experts)

    routed = ((i + 1) % step == 0 if sparse is None else i in sparse for i in range(config.depth))
    mixers = [chunked if is_local else full for is_local in local]
    return assemble(config, with_mixers(mixers, built_once(feed_forward, routed)))


def gpt_oss(config: Config) -> Architecture:
    """Every other layer has a short window."""
    with_defaults(config, sliding_window=128)
    experts = routed_experts(config, width_key="intermediate_size")
    mixers = windows(config, grouped(config, 64), lambda index: index % 2 == 0)
    return assemble(config, all_with(mixers, Layer(None, (), experts)))


def periodic(config: Config, tied: bool = False) -> Architecture:
    """OLMo 3 and Cohere 2: three layers slide, then one is full."""
    with_defaults(config, sliding_window=4096)
    period = config.size("sliding_window_pattern", "_sliding_window_pattern", default=4)
    mixers = windows(config, grouped(config, multi_head=True), lambda i: (i + 1) % period > 0)
    return assemble(config, all_with(mixers, dense_mlp(config)), tied=tied)


def smollm3(config: Config) -> Architecture:
    """If it has a window, the layers without rotary embedding use it."""
    windowed = config.flag("use_sliding_window") and config.count("sliding_window") > 0
    interval = config.size("no_rope_layer_interval", default=4)
    rotary = per_layer(config, "no_rope_layers") or [
        (i + 1) % interval for i in range(config.depth)
    ]
    mixers = windows(config, grouped(config), lambda index: windowed and not rotary[index])
    return assemble(config, all_with(mixers, dense_mlp(config)), tied=True)


def muse_glimmer(config: Config) -> Architecture:
    """Three layers slide, then one is full. Attention has an output gate."""
    full = grouped(config, 128, output_gate=True)
    mixers = windows(config, full, lambda index: (index + 1) % 4 > 0)
    layers = all_with(mixers, dense_mlp(config))
    return assemble(config, layers, small=2 * config.hidden)


def nemotron_nas(config: Config) -> Architecture:
    """A Llama after architecture search: each layer has its own sizes, and may lack a block."""
    blocks = per_layer(config, "block_configs")
    if not blocks:
        raise InputError(f"block_configs is missing. {BY_HAND}")
    layers = []
    for index, block in enumerate(blocks):
        with place(f"block_configs: layer {index}"):
            layers.append(_searched_layer(config, Config(as_table(block, "attention and ffn"))))
    return assemble(config, layers)


def _searched_layer(config: Config, block: Config) -> Layer:
    hidden, heads = config.hidden, config.heads
    own, ffn = Config(block.table("attention")), Config(block.table("ffn"))
    if own.flag("replace_with_linear") or ffn.flag("replace_with_linear"):
        raise InputError(f"replace_with_linear is not known in this family. {BY_HAND}")
    mixer, mlps = None, []
    if not own.flag("no_op"):
        kv_heads = max(heads // own.size("n_heads_in_group"), 1)
        mixer = attention(
            hidden, heads, kv_heads, config.count("head_dim") or config.width_per_head
        )
        if window := own.count("window_length"):
            mixer = replace(mixer, kind="sliding", span=window)
    if not ffn.flag("no_op"):
        factor = ffn.get("ffn_mult")
        if not isinstance(factor, int | float) or not 0 < factor < 1000:
            raise InputError(f"ffn_mult: expected a number above 0, not {quote(factor)}.")
        mlps.append(mlp(hidden, 256 * math.ceil(int(2 * factor * hidden / 3) / 256)))
    return Layer(mixer, tuple(mlps))
