"""Large MoE models: a few dense layers, then shared and routed experts."""

from dataclasses import replace

from sweep.inputs.models.architecture import Architecture
from sweep.inputs.models.config import Config
from sweep.inputs.models.families.common import (
    assemble,
    built_once,
    feed_forwards,
    grouped,
    indexed_layers,
    layer_kinds,
    local_layers,
    per_layer,
    windows,
    with_defaults,
    with_mixers,
)
from sweep.inputs.models.layers import (
    AttentionLayer,
    IndexerLayer,
    Layer,
    attention,
    latent_attention,
    mlp,
    routed_experts,
    shared_experts,
    with_indexer,
    with_matrices,
)

SPARSE = ("indexed_attention", "deepseek_sparse_attention", "full_attention")
"""What configs call a layer of sparse MLA."""


def mixture(config: Config, shared_width: int | None = None) -> Layer:
    """A layer's experts. The routed ones may work on a narrower stream."""
    narrower = config.count("routed_expert_hidden_size")
    experts = routed_experts(config, hidden=narrower, width_key="intermediate_size")
    if shared_width is None:
        name = "num_shared_experts" if config.get("num_shared_experts") else "n_shared_experts"
        shared_width = config.count_or_null(name) * experts.width
    narrowing = (mlp(config.hidden, narrower, False, "mlp.latent"),) if narrower else ()
    return Layer(None, shared_experts(config.hidden, shared_width) + narrowing, experts)


def deepseek(config: Config, latent: bool = True, sparse: bool = False) -> Architecture:
    """DeepSeek up to V3.2, Kimi K2, Mistral 4 and GLM."""
    mixers = [latent_attention(config, sparse) if latent else grouped(config)] * config.depth
    # This refuses any other kind of layer.
    layer_kinds(config, "layer_types", SPARSE if sparse else ("full_attention",))
    if sparse:
        indexed = with_indexer(mixers[0], config)
        mixers = [indexed if own else mixers[0] for own in indexed_layers(config)]
    config.allow("intermediate_size")
    return assemble(config, with_mixers(mixers, feed_forwards(config, mixture(config))))


def minimax_m3(config: Config) -> Architecture:
    """Grouped attention, in most layers to the best few blocks of keys."""
    full, table = grouped(config, 128), Config(config.table("sparse_attention_config"))
    listed = table.items("sparse_attention_freq") or []
    if not table.flag("use_sparse_attention", True):
        listed = []
    sparse = local_layers(
        config, lambda i: i < len(listed) and bool(listed[i]), "indexed_attention"
    )

    def size(older: str, newer: str) -> int:
        return table.count(older) or config.size(newer)

    indexed = full
    if any(sparse):
        heads = size("sparse_num_index_heads", "index_n_heads")
        width = size("sparse_index_dim", "index_head_dim")
        span = size("sparse_topk_blocks", "index_topk_blocks")
        span *= size("sparse_block_size", "index_block_size")
        projections = {"index_q_proj": heads * width, "index_k_proj": width}
        indexed = replace(
            with_matrices(full, {name: config.hidden * n for name, n in projections.items()}),
            kind="sparse",
            span=span,
            indexer=IndexerLayer(2 * heads * width, width, eight_bit=False),
        )
    routed = mixture(config, config.size("shared_intermediate_size"))
    layers = feed_forwards(config, routed, 0, "dense_intermediate_size")
    return assemble(config, with_mixers([indexed if s else full for s in sparse], layers))


def mimo_v2(config: Config) -> Architecture:
    """Five short windows to each full layer, with values narrower than keys."""
    kv_heads, head_dim = config.size("num_key_value_heads"), config.size("head_dim")
    value = config.size("v_head_dim")
    full = attention(config.hidden, config.heads, kv_heads, head_dim, value_dim=value)
    sliding = attention(
        config.hidden,
        config.size("swa_num_attention_heads", default=config.heads),
        config.size("swa_num_key_value_heads", default=2 * kv_heads),
        config.size("swa_head_dim", default=head_dim),
        value_dim=config.size("swa_v_head_dim", default=value),
    )
    window = config.size("sliding_window_size", "sliding_window")
    pattern = per_layer(config, "hybrid_layer_pattern")
    local = local_layers(config, lambda i: bool(pattern[i] if pattern else i and (i + 1) % 6))
    sliding = replace(sliding, kind="sliding", span=window)
    mixers = [sliding if is_local else full for is_local in local]
    width = config.count("n_shared_experts") * config.size("moe_intermediate_size")
    return assemble(
        config, with_mixers(mixers, feed_forwards(config, mixture(config, width), first=1))
    )


def step3(config: Config) -> Architecture:
    """Step-3.5 and 3.7: windowed layers may have more heads, and each head has a gate."""
    other = Config(config.table("attention_other_setting"))
    heads = other.count("num_attention_heads") or config.count("num_sliding_attention_heads")

    def mixer_of(kind: tuple[bool, int | None]) -> AttentionLayer:
        is_local, index = kind
        sizes = config.of_layer(index, {"num_attention_heads": heads} if is_local and heads else {})
        kv_heads = sizes.size("num_key_value_heads", "num_attention_groups")
        mixer = attention(config.hidden, sizes.heads, kv_heads, sizes.size("head_dim", default=128))
        mixer = with_matrices(mixer, {"g_proj": config.hidden * sizes.heads}, whole=False)
        if is_local:
            mixer = replace(mixer, kind="sliding", span=config.size("sliding_window"))
        return mixer

    local = local_layers(config, lambda _: False)
    mixers = built_once(mixer_of, zip(local, config.set_apart(), strict=True))
    routed = mixture(config, config.size("share_expert_dim", "share_expert_dims"))
    return assemble(config, with_mixers(mixers, feed_forwards(config, routed, first=3)))


def cohere2_moe(config: Config) -> Architecture:
    """North: after its dense layers, three layers slide and then one is full."""
    with_defaults(config, sliding_window=4096)
    first, period = (
        config.count("first_k_dense_replace"),
        config.size("sliding_window_pattern", default=4),
    )
    mixers = windows(
        config, grouped(config, 128), lambda i: i >= first and (i - first + 1) % period > 0
    )
    shared = config.count("num_shared_experts") * config.size("intermediate_size")
    dense = "prefix_dense_intermediate_size"
    blocks = feed_forwards(
        config, mixture(config, shared), 0, dense if config.get(dense) else "intermediate_size"
    )
    return assemble(config, with_mixers(mixers, blocks), tied=True)
