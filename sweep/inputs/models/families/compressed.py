"""DeepSeek-V4 and V4.1: a short window in every layer, and beside it a compressed cache."""

from dataclasses import replace

from sweep.inputs.errors import InputError
from sweep.inputs.models.architecture import Architecture
from sweep.inputs.models.config import BY_HAND, Config
from sweep.inputs.models.families.common import assemble, built_once, layer_kinds
from sweep.inputs.models.families.mixtures import mixture
from sweep.inputs.models.layers import UNLIMITED, AttentionLayer, IndexerLayer, with_matrices

_V4_KINDS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": 4,
    "heavily_compressed_attention": 128,
}


def _window(config: Config) -> AttentionLayer:
    """One KV head, which is both key and value, and an output projection in low-rank groups."""
    hidden, heads, width = config.hidden, config.heads, config.size("head_dim")
    if config.size("num_key_value_heads", default=1) != 1:
        raise InputError(f"num_key_value_heads: this family is known with one alone. {BY_HAND}")
    rank, out_rank = config.size("q_lora_rank"), config.size("o_lora_rank")
    rope = config.size("qk_rope_head_dim", default=64)
    bare = AttentionLayer(
        matrices={},
        heads=heads,
        kv_heads=1,
        cache=width,
        query=heads * width,
        output=heads * width,
        rotated=(2 * heads + 1) * rope,
        prefill_ops=4 * heads * width,
        decode_ops=4 * heads * width,
        kind="sliding",
        span=config.size("sliding_window"),
        latent=True,
        # The rotary part stays 16-bit, and each 64 elements have a scale, in 8 bytes in all.
        quantized_extra=rope + 8,
    )
    split = {
        "q_b_proj": rank * heads * width,
        "o_a_proj": heads * width * out_rank,
        "o_b_proj": config.size("o_groups") * out_rank * hidden,
    }
    whole = {"q_a_proj": hidden * rank, "kv_proj": hidden * width}
    return with_matrices(with_matrices(bare, split, whole=False), whole)


def _compressed(window: AttentionLayer, ratio: int, projections: int) -> AttentionLayer:
    """The same queries attend to an entry for each `ratio` tokens."""
    bare = replace(
        window, matrices={}, whole_weights=0, query=0, output=0, rotated=0,
        kind="compressed", span=UNLIMITED, compression=ratio,
    )  # fmt: skip
    return with_matrices(bare, {"compressor.kv_proj": projections})


def _indexed(
    layer: AttentionLayer,
    config: Config,
    key_weights: int,
    reuses_keys: bool = False,
    scored: int = UNLIMITED,
) -> AttentionLayer:
    heads, width = config.size("index_n_heads"), config.size("index_head_dim")
    matrices = {
        "indexer.wq_b": config.size("q_lora_rank") * heads * width,
        "indexer.weights_proj": config.hidden * heads,
        "indexer.wk": key_weights * width,
    }
    indexer = IndexerLayer(
        2 * heads * width, width, layer.compression, reuses_cache=reuses_keys, span=scored
    )
    return replace(with_matrices(layer, matrices), indexer=indexer)


def _ratios(config: Config, known: tuple[int, ...]) -> list[int]:
    ratios = (config.items("compress_ratios") or [])[: config.depth]
    if len(ratios) < config.depth or any(ratio not in known for ratio in ratios):
        raise InputError(f"compress_ratios: expected one of {known} for each layer. {BY_HAND}")
    return ratios


def deepseek_v4(config: Config) -> Architecture:
    """An indexer chooses among entries of 4 tokens, whose pools overlap; those of 128 are few."""
    window, routed, rates = _window(config), mixture(config), Config(config.table("compress_rates"))
    pooling = 2 * config.hidden * window.cache  # values and gates
    fine, coarse = (rates.size(name, default=n) for name, n in _V4_KINDS.items() if n)
    sparse = replace(
        _compressed(window, fine, 2 * pooling), kind="sparse", span=config.size("index_topk")
    )
    beside = {
        0: None,
        4: _indexed(sparse, config, 4 * config.hidden),
        128: _compressed(window, coarse, pooling),
    }
    kinds = layer_kinds(config, "layer_types", tuple(_V4_KINDS))
    ratios = [_V4_KINDS[kind] for kind in kinds] if kinds else _ratios(config, tuple(beside))
    layers = built_once(lambda ratio: routed._replace(mixer=window, beside=beside[ratio]), ratios)
    return assemble(config, layers, streams=config.size("hc_mult", default=4))


def deepseek_v41(config: Config) -> Architecture:
    """A few layers write the caches and choose entries for those after them.

    Its n-gram tables stay in the host's memory, as vLLM keeps them.
    """
    window, routed, hidden = _window(config), mixture(config), config.hidden
    writers, choosers = (config.items(f"{name}_source_layer_ids") for name in ("kv", "index"))
    if not writers or not choosers:
        raise InputError(f"kv_source_layer_ids or index_source_layer_ids is missing. {BY_HAND}")
    # One indexer proposes candidates, and those after it score only these.
    proposer = config.count("candidate_source_layer_id")
    candidates = config.count("candidate_topk_blocks") * config.count("candidate_block_size")
    layers = []
    for index, ratio in enumerate(_ratios(config, (0, 1, 2))):
        beside, writes = None, index in writers
        if ratio:  # A single token needs no gate.
            beside = _compressed(window, ratio, writes * ratio * hidden * window.cache)
            span = config.size("index_topk")
            beside = replace(beside, kind="sparse", span=span, reuses_cache=not writes)
            if index in choosers:
                scored = candidates if candidates and index > proposer else UNLIMITED
                beside = _indexed(beside, config, writes * window.cache, not writes, scored)
        layers.append(routed._replace(mixer=window, beside=beside))
    streams, tables = config.size("hc_mult", default=4), config.items("engram_num_embeddings") or []
    width = config.count("engram_head_dim")
    looked_up = (config.count("engram_max_ngram_size") - 1) * config.count("engram_n_heads") * width
    gates = len(tables) * looked_up * hidden * (streams + 1)
    rows = sum(Config({"engram_num_embeddings": n}).size("engram_num_embeddings") for n in tables)
    return assemble(config, layers, streams=streams, tables=gates, host=rows * width)
