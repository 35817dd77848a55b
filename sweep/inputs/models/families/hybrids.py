"""Families in which some layers keep a fixed state in place of a cache."""

from collections.abc import Callable
from dataclasses import replace

from sweep.inputs.errors import InputError, quote
from sweep.inputs.models.architecture import Architecture
from sweep.inputs.models.config import BY_HAND, MAX_LAYERS, Config
from sweep.inputs.models.families.common import (
    all_with,
    assemble,
    built_once,
    dense_mlp,
    feed_forwards,
    grouped,
    indexed_layers,
    layer_kinds,
    local_layers,
    windows,
    with_mixers,
)
from sweep.inputs.models.families.mixtures import SPARSE, mixture
from sweep.inputs.models.layers import (
    AttentionLayer,
    IndexerLayer,
    Layer,
    StateLayer,
    delta_attention,
    delta_state,
    gated_delta_net,
    latent_attention,
    mamba,
    mlp,
    routed_experts,
    shared_experts,
    with_indexer,
    with_matrices,
)


def _with_delta_nets(config: Config, full: AttentionLayer) -> list[AttentionLayer | StateLayer]:
    """Linear attention, with `full` attention in every few layers."""
    interval, state = config.size("full_attention_interval", default=4), gated_delta_net(config)
    linear = local_layers(config, lambda index: (index + 1) % interval > 0, "linear_attention")
    return [state if is_linear else full for is_linear in linear]


def qwen(
    config: Config, head_dim: int = 0, experts: bool = False, linear: bool = False
) -> Architecture:
    """Qwen 2 to 3.5."""
    full = grouped(config, head_dim, output_gate=linear and config.flag("attn_output_gate", True))
    if linear:
        mixers = _with_delta_nets(config, full)
    else:
        windowed = config.flag("use_sliding_window") and config.count("sliding_window") > 0
        first = 0 if experts else config.count("max_window_layers", default=28)
        mixers = list(windows(config, full, lambda index: windowed and index >= first))

    step = config.size("decoder_sparse_step", default=1)
    dense = config.items("mlp_only_layers") or []
    has_shared = experts and (linear or config.get("model_type") == "qwen2_moe")
    width = config.count("shared_expert_intermediate_size", default=None if has_shared else 0)
    shared = shared_experts(config.hidden, width)
    config.allow("intermediate_size")  # for a shape that has dense layers

    def feed_forward(is_sparse: bool) -> Layer:
        return Layer(None, shared, routed_experts(config)) if is_sparse else dense_mlp(config)

    sparse = (experts and i not in dense and (i + 1) % step == 0 for i in range(config.depth))
    return assemble(config, with_mixers(mixers, built_once(feed_forward, sparse)))


def qwen4(config: Config) -> Architecture:
    """Qwen3.8-Flash-Next: Qwen3-Next with sparse attention, parallel streams and n-gram tables."""
    hidden, full = config.hidden, grouped(config, 256, output_gate=True)
    if budget := config.count("indexer_budget"):
        heads, width = config.size("indexer_n_heads"), config.size("indexer_head_dim")
        keys = config.size("indexer_kv_heads", default=1) * width
        pooled = config.size("indexer_compress_ratio")
        full = with_matrices(full, {"indexer.index_qk_proj": hidden * (heads * width + keys)})
        indexer = IndexerLayer(2 * heads * width, keys, pooled, eight_bit=False)
        full = replace(full, kind="sparse", span=budget, indexer=indexer)
    mixers = _with_delta_nets(config, full)

    # Before each of a layer's two blocks, two low-rank matrices mix the streams.
    streams = config.size("hc_count", default=4)
    mixing = mlp(streams * hidden, 2 * config.size("hc_lowrank"), False, "hyper_connection")
    shared = shared_experts(hidden, config.size("shared_expert_intermediate_size"))
    blocks = Layer(None, (*shared, mixing), routed_experts(config))
    ngrams = 0
    if tables := len(config.items("ple_layer_ids") or ()):
        ngrams = tables * config.size("ngram_vocab_size_base") * config.size("ple_embed_dim")
    return assemble(config, all_with(mixers, blocks), streams=streams, ngrams=ngrams)


def lfm2_moe(config: Config) -> Architecture:
    """LFM2.5: most layers have a short gated convolution in place of attention."""
    if config.get("layer_types") is None:
        raise InputError(f"layer_types is missing. {BY_HAND}")
    hidden, full = config.hidden, grouped(config)
    convolution = StateLayer(
        matrices={"conv.in_proj": 3 * hidden * hidden, "conv.out_proj": hidden * hidden},
        heads=config.heads,
        elements=0,
        convolution=hidden * config.size("conv_l_cache", default=3),
        width=2,
        input=3 * hidden,
        output=hidden,
    )
    mixers = [convolution if s else full for s in local_layers(config, lambda _: False, "conv")]
    blocks = feed_forwards(config, mixture(config, 0), config.count("num_dense_layers", default=2))
    return assemble(config, with_mixers(mixers, blocks), tied=True)


def bailing_hybrid(config: Config) -> Architecture:
    """Ling 3.0: delta attention with full-rank gates, and MLA at the end of each group."""
    hidden, heads, width = config.hidden, config.heads, config.size("head_dim", default=128)
    kernel = config.size("short_conv_kernel_size", default=4)
    state = delta_state(hidden, heads, width, kernel, full_rank="fg")
    full = with_matrices(latent_attention(config), {"g_proj": hidden * heads}, whole=False)
    group = config.size("layer_group_size", default=6)
    linear = local_layers(config, lambda index: (index + 1) % group > 0, "linear_attention")
    blocks = feed_forwards(config, mixture(config), first=2)
    return assemble(config, with_mixers([state if s else full for s in linear], blocks))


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
        "*": lambda: Layer(grouped(config, 128, rotary=False)),
        "-": lambda: Layer(None, (mlp(hidden, config.size("intermediate_size"), gated=False),)),
        "E": experts,
    }
    names = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*"}
    names |= {"mlp": "-", "moe": "E"}
    listed = [names.get(str(name), "?") for name in config.items("layers_block_type") or []]
    pattern = str(config.get("hybrid_override_pattern", default="".join(listed)))
    if not 0 < len(pattern) <= MAX_LAYERS or set(pattern) - set(blocks):
        raise InputError(
            f"hybrid_override_pattern: expected one of M, *, - and E for each layer, not "
            f"{quote(pattern)}. {BY_HAND}"
        )
    config.allow("num_hidden_layers")
    return assemble(config, built_once(lambda block: blocks[block](), pattern), gated=False)


def kimi_linear(config: Config) -> Architecture:
    """Kimi Linear and K3: delta attention, with MLA in every few layers."""
    listed = Config(config.table("linear_attn_config")).items("kda_layers")  # counted from 1
    if listed is None and config.get("layer_types") is None:
        raise InputError(f"linear_attn_config: kda_layers is missing. {BY_HAND}")
    numbers = {number for number in listed or () if isinstance(number, int | float)}
    linear = local_layers(config, lambda index: index + 1 in numbers, "linear_attention")
    state, full = delta_attention(config), latent_attention(config)
    if config.get("dsa_config"):
        raise InputError(f"dsa_config: sparse attention is not known in this family. {BY_HAND}")
    mixers = [state if is_linear else full for is_linear in linear]
    return assemble(config, with_mixers(mixers, feed_forwards(config, mixture(config), first=1)))


def glm5_next(config: Config) -> Architecture:
    """GLM-5.3: delta attention, sparse MLA over pooled index keys, and streams."""
    kinds = layer_kinds(config, "layer_types", ("linear_attention", *SPARSE))
    state, latent = delta_attention(config), latent_attention(config, sparse=True)
    indexed = with_indexer(latent, config, config.size("index_kpool", default=16))
    mixers = [
        (indexed if own else latent) if (kinds[i] in SPARSE if kinds else i % 4 == 3) else state
        for i, own in enumerate(indexed_layers(config))
    ]
    layers = with_mixers(mixers, feed_forwards(config, mixture(config), first=3))
    return assemble(config, layers, streams=config.size("hc_mult", default=4))
