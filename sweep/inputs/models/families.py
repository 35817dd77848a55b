"""One small reader for each family of models, chosen by the config's `model_type`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from sweep.inputs.errors import InputError, choose, place, quote
from sweep.inputs.models.architecture import Architecture
from sweep.inputs.models.config import BY_HAND, MOST_LAYERS, Config
from sweep.inputs.models.layers import (
    UNLIMITED,
    AttentionLayer,
    Layer,
    Mlp,
    attention,
    gated_delta_net,
    latent_attention,
    mamba,
    mlp,
    routed_experts,
    shared_experts,
)

_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention", "linear_attention")


def _model(
    config: Config, layers: list[Layer], *, tied: bool = False, gated: bool = True,
    tables: int = 0, small: int = 0, embedding: int = 0,
) -> Architecture:  # fmt: skip
    """`small` counts a layer's norms and biases beyond two plain norms."""
    hidden, vocabulary = config.hidden, config.size("vocab_size")
    words = vocabulary * (embedding or hidden)
    norms = sum(bool(layer.mixer) + bool(layer.mlps or layer.experts) for layer in layers) + 1
    return Architecture(
        layers=tuple(layers),
        hidden=hidden,
        vocabulary=vocabulary,
        context=_context(config),
        tied=config.flag("tie_word_embeddings", tied),
        gated=gated,
        logit_weights=words,
        table_weights=words + tables,
        small_weights=norms * hidden + small * len(layers),
    )


def _context(config: Config) -> int:
    context = config.size("max_position_embeddings", "n_positions", default=UNLIMITED)
    scaling = Config(config.table("rope_scaling", "rope_parameters"))
    factor = scaling.get("factor")
    if (
        scaling.get("rope_type", "type") == "yarn"
        and isinstance(factor, int | float)
        and factor < 1e6
    ):
        trained = scaling.size("original_max_position_embeddings", default=context)
        context = max(context, int(trained * factor))
    return min(context, UNLIMITED)


def _grouped(
    config: Config, head_dim: int = 0, multi_head: bool = False, **options: bool
) -> AttentionLayer:
    """In `multi_head` families a config without KV heads has as many as it has query heads."""
    hidden, heads = config.hidden, config.heads
    kv_heads = config.size("num_key_value_heads", default=heads if multi_head else None)
    head_dim = config.size("head_dim", "attention_head_dim", default=head_dim or hidden // heads)
    return attention(hidden, heads, kv_heads, head_dim, **options)


def _dense(config: Config, key: str = "intermediate_size") -> tuple[Mlp, ...]:
    return (mlp(config.hidden, config.size(key)),)


def _is_local(config: Config, default: Callable[[int], bool]) -> list[bool]:
    """For each layer, whether it is of the family's other kind than full attention."""
    types = config.items("layer_types")
    if types is None:
        return [default(index) for index in range(config.depth)]
    if len(types) != config.depth:
        raise InputError(
            f"layer_types has {len(types)} entries for {config.depth} layers. Give one for each."
        )
    with place("layer_types"):
        return [choose(name, _LAYER_TYPES, "kind of layer") != "full_attention" for name in types]


def _windows(
    config: Config, full: AttentionLayer, default: Callable[[int], bool]
) -> list[AttentionLayer]:
    return [
        replace(full, kind="sliding", span=config.size("sliding_window")) if local else full
        for local in _is_local(config, default)
    ]


def _with_defaults(config: Config, **defaults: object) -> None:
    config.keys = defaults | config.keys


def llama(config: Config, multi_head: bool = True) -> Architecture:
    """Llama, Mistral, Phi-3 and Mixtral: all layers alike, windowed if there is a window."""
    windowed = config.count("sliding_window") > 0
    mixers = _windows(config, _grouped(config, multi_head=multi_head), lambda _: windowed)
    if config.count("num_local_experts") or config.get("model_type") in ("mixtral", "minimax_m2"):
        experts = routed_experts(config, width_key="intermediate_size")
        shared = shared_experts(config.hidden, config.count("shared_intermediate_size"))
        return _model(config, [Layer(mixer, shared, experts) for mixer in mixers])
    return _model(config, [Layer(mixer, _dense(config)) for mixer in mixers])


def mistral(config: Config) -> Architecture:
    """A config without the key has a window; one that sets it to null has none."""
    _with_defaults(config, sliding_window=4096)
    return llama(config, multi_head=False)


def qwen(
    config: Config, head_dim: int = 0, experts: bool = False, linear: bool = False
) -> Architecture:
    """Qwen 2 to 3.5."""
    full = _grouped(config, head_dim, output_gate=linear and config.flag("attn_output_gate", True))
    if linear:
        interval, state = config.size("full_attention_interval", default=4), gated_delta_net(config)
        local = _is_local(config, lambda index: (index + 1) % interval > 0)
        mixers = [state if is_local else full for is_local in local]
    else:
        windowed = config.flag("use_sliding_window") and config.count("sliding_window") > 0
        first = 0 if experts else config.count("max_window_layers", default=28)
        mixers = list(_windows(config, full, lambda index: windowed and index >= first))

    step, dense = (
        config.size("decoder_sparse_step", default=1),
        config.items("mlp_only_layers") or [],
    )
    has_shared = experts and (linear or config.get("model_type") == "qwen2_moe")
    width = config.count("shared_expert_intermediate_size", default=None if has_shared else 0)
    shared = shared_experts(config.hidden, width)
    layers = [
        Layer(mixer, shared, routed_experts(config))
        if experts and index not in dense and (index + 1) % step == 0
        else Layer(mixer, _dense(config))
        for index, mixer in enumerate(mixers)
    ]
    return _model(config, layers)


def gemma(config: Config, period: int, **defaults: object) -> Architecture:
    """Gemma 1 to 3: the last layer of each `period` is full and the others slide."""
    _with_defaults(config, **defaults)
    period = config.size("sliding_window_pattern", "_sliding_window_pattern", default=period)
    mixers = _windows(config, _grouped(config, 256), lambda index: (index + 1) % period > 0)
    layers = [Layer(mixer, _dense(config)) for mixer in mixers]
    return _model(config, layers, tied=True, small=2 * config.hidden)


def gemma4(config: Config) -> Architecture:
    """Full layers have heads of their own size, and experts run beside the dense block."""
    hidden, depth = config.hidden, config.depth
    window = config.size("sliding_window", default=512)
    local = replace(_grouped(config, 256), kind="sliding", span=window)
    alike = config.flag("attention_k_eq_v")
    kv_heads = (
        config.size("num_global_key_value_heads", default=local.kv_heads)
        if alike
        else local.kv_heads
    )
    head_dim = config.size("global_head_dim", default=512)
    full = attention(hidden, config.heads, kv_heads, head_dim, keys_are_values=alike)
    experts = routed_experts(config) if config.flag("enable_moe_block") else None
    extra = config.count("hidden_size_per_layer_input", default=256)

    layers = []
    for index, is_local in enumerate(
        _is_local(config, lambda i: (i + 1) % 6 > 0 and i + 1 < depth)
    ):
        mixer, width = local if is_local else full, config.size("intermediate_size")
        if index >= depth - config.count("num_kv_shared_layers"):
            own = {k: v for k, v in mixer.matrices.items() if not k.endswith(("k_proj", "v_proj"))}
            mixer = replace(mixer, matrices=own, reuses_cache=True)
            width *= 1 + config.flag("use_double_wide_mlp")
        per_layer = (mlp(hidden, extra, module="per_layer_input"),) if extra else ()
        layers.append(Layer(mixer, (mlp(hidden, width), *per_layer), experts))
    tables = depth * extra * config.size("vocab_size_per_layer_input", default=262144)
    return _model(config, layers, tied=True, tables=tables, small=2 * hidden)


def llama4(config: Config) -> Architecture:
    """Layers with rotary embedding attend in chunks, and each layer of experts has a shared one."""
    _with_defaults(config, attention_chunk_size=8192)
    full, chunk = _grouped(config, 128), config.count("attention_chunk_size")
    interval = config.size("no_rope_layer_interval", "nope_layer_interval", default=4)
    rotary = config.items("no_rope_layers") or []
    local = _is_local(
        config, lambda i: bool(rotary[i]) if i < len(rotary) else (i + 1) % interval > 0
    )
    step, sparse = config.size("interleave_moe_layer_step", default=1), config.items("moe_layers")
    layers = []
    for index, is_local in enumerate(local):
        mixer = replace(full, kind="chunked", span=chunk) if is_local and chunk else full
        if (index + 1) % step == 0 if sparse is None else index in sparse:
            experts = routed_experts(config, width_key="intermediate_size")
            layers.append(Layer(mixer, shared_experts(config.hidden, experts.width), experts))
        else:
            layers.append(Layer(mixer, _dense(config, "intermediate_size_mlp")))
    return _model(config, layers)


def deepseek(config: Config, latent: bool = True, sparse: bool = False) -> Architecture:
    """DeepSeek, Kimi and GLM: a few dense layers, then shared and routed experts."""
    mixer = latent_attention(config, sparse) if latent else _grouped(config)
    kinds = config.items("mlp_layer_types")
    first = config.count("first_k_dense_replace", default=0 if kinds else None)
    step, experts = config.size("moe_layer_freq", default=1), routed_experts(config)
    shared = shared_experts(config.hidden, config.count_or_null("n_shared_experts") * experts.width)
    routed = [index >= first and index % step == 0 for index in range(config.depth)]
    if kinds is not None and len(kinds) == config.depth:
        routed = [kind == "sparse" for kind in kinds]
    layers = [Layer(mixer, shared, experts) if r else Layer(mixer, _dense(config)) for r in routed]
    return _model(config, layers)


def gpt_oss(config: Config) -> Architecture:
    """Every other layer has a short window."""
    _with_defaults(config, sliding_window=128)
    experts = routed_experts(config, width_key="intermediate_size")
    mixers = _windows(config, _grouped(config, 64), lambda index: index % 2 == 0)
    return _model(config, [Layer(mixer, (), experts) for mixer in mixers])


def nemotron_h(config: Config) -> Architecture:
    """Each layer is a single block: Mamba, attention, a two-matrix MLP or experts."""
    hidden = config.hidden

    def experts() -> Layer:
        latent = config.count("moe_latent_size")
        shared = shared_experts(hidden, config.size("moe_shared_expert_intermediate_size"), False)
        narrowing = (mlp(hidden, latent, False, "mlp.latent"),) if latent else ()
        return Layer(None, shared + narrowing, routed_experts(config, gated=False, hidden=latent))

    blocks: dict[str, Callable[[], Layer]] = {
        "M": lambda: Layer(mamba(config)),
        "*": lambda: Layer(_grouped(config, 128, rotary=False)),
        "-": lambda: Layer(None, (mlp(hidden, config.size("intermediate_size"), gated=False),)),
        "E": experts,
    }
    names = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*"}
    names |= {"mlp": "-", "moe": "E"}
    listed = [names.get(str(name), "?") for name in config.items("layers_block_type") or []]
    pattern = str(config.get("hybrid_override_pattern", default="".join(listed)))
    if not 0 < len(pattern) <= MOST_LAYERS or set(pattern) - set(blocks):
        raise InputError(
            f"hybrid_override_pattern: expected one of M, *, - and E for each layer, not "
            f"{quote(pattern)}. {BY_HAND}"
        )
    config.get("num_hidden_layers")
    return _model(config, [blocks[block]() for block in pattern], gated=False)


def _classic(
    config: Config, kv_heads: int, width: int, *, tied: bool, positions: int = 0,
    biases: bool = True, embedding: int = 0,
) -> Architecture:  # fmt: skip
    """Two-matrix MLPs, and learned positions if there are no rotary ones."""
    hidden, heads = config.hidden, config.heads
    mixer = attention(hidden, heads, kv_heads, hidden // heads or 1, rotary=not positions)
    layers = [Layer(mixer, (mlp(hidden, width, gated=False),))] * config.depth
    small = 2 * hidden + biases * (3 * hidden + mixer.cache + width)
    tables = (positions + 2 * embedding * (embedding != hidden)) * hidden
    return _model(
        config, layers, tied=tied, gated=False, tables=tables, small=small, embedding=embedding
    )


def gpt2(config: Config, multi_query: bool = False, rotary: bool = False) -> Architecture:
    """GPT-2, BigCode, GPT-J and GPT-NeoX."""
    kv_heads = 1 if config.flag("multi_query", multi_query) else config.heads
    width = config.size("n_inner", "intermediate_size", default=4 * config.hidden)
    positions = 0 if rotary else config.size("n_positions", "max_position_embeddings")
    return _classic(config, kv_heads, width, tied=not rotary, positions=positions)


def opt(config: Config) -> Architecture:
    """Its embeddings may be narrower than its layers."""
    positions = config.size("max_position_embeddings", default=2048) + 2
    embedding = config.size("word_embed_proj_dim", default=config.hidden)
    width = config.size("ffn_dim")
    return _classic(
        config, config.heads, width, tied=True, positions=positions, embedding=embedding
    )


def falcon(config: Config) -> Architecture:
    """`num_kv_heads` counts only in the newer decoder."""
    _with_defaults(config, max_position_embeddings=2048)
    grouped = config.size("num_kv_heads", "n_head_kv", default=config.heads)
    older = 1 if config.flag("multi_query", True) else config.heads
    kv_heads = grouped if config.flag("new_decoder_architecture") else older
    width = config.size("ffn_hidden_size", default=4 * config.hidden)
    return _classic(config, kv_heads, width, tied=True, biases=config.flag("bias"))


_GEMMA3_DEFAULTS: dict[str, Any] = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}
_GEMMA3_DEFAULTS |= {"sliding_window": 4096, "max_position_embeddings": 131072}

FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    **dict.fromkeys(("llama", "phi3", "granite", "olmo2"), llama),
    **dict.fromkeys(("mixtral", "minimax_m2", "ministral3"), partial(llama, multi_head=False)),
    **dict.fromkeys(("mistral", "ministral"), mistral),
    **dict.fromkeys(("qwen2", "qwen2_vl", "qwen2_5_vl"), qwen),
    **dict.fromkeys(("qwen3", "qwen3_vl"), partial(qwen, head_dim=128)),
    **dict.fromkeys(("qwen2_moe", "qwen3_moe", "qwen3_vl_moe"), partial(qwen, experts=True)),
    **dict.fromkeys(
        ("qwen3_next", "qwen3_5_moe"), partial(qwen, head_dim=256, experts=True, linear=True)
    ),
    "qwen3_5": partial(qwen, head_dim=256, linear=True),
    "gemma": partial(gemma, period=1),
    "gemma2": partial(gemma, period=2, sliding_window=4096),
    "gemma3": partial(gemma, period=6, **_GEMMA3_DEFAULTS),
    "gemma4": gemma4,
    "llama4": llama4,
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite"), deepseek),
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), partial(deepseek, sparse=True)),
    "glm4_moe": partial(deepseek, latent=False),
    "gpt_oss": gpt_oss,
    "nemotron_h": nemotron_h,
    "gpt2": gpt2,
    "gpt_bigcode": partial(gpt2, multi_query=True),
    **dict.fromkeys(("gptj", "gpt_neox"), partial(gpt2, rotary=True)),
    "opt": opt,
    "falcon": falcon,
}


def read_architecture(config: Config) -> Architecture:
    """Read a config with its family's reader."""
    family = str(config.get("model_type", default="")).strip().lower().removesuffix("_text")
    if family == "deepseek_v4":
        raise InputError(
            f"DeepSeek-V4 (deepseek_v4) is not supported: its compressed attention has no formula "
            f"here. {BY_HAND}"
        )
    if family not in FAMILIES:
        cause = f"the family {quote(family)} is not known" if family else "it is missing"
        raise InputError(f"model_type: {cause}. {BY_HAND}")
    config.keys["model_type"] = family
    return FAMILIES[family](config)
