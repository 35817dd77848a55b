"""What the readers of all families share."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from sweep.inputs.errors import InputError, choose, place
from sweep.inputs.models.architecture import Architecture
from sweep.inputs.models.config import BY_HAND, Config
from sweep.inputs.models.layers import (
    UNLIMITED,
    AttentionLayer,
    Layer,
    attention,
    mlp,
)

_WIDE_NORMS = ("minimax_m2", "olmo2", "olmo3")
_GATED_TOWERS = ("pixtral", "gemma4_vision", "deepseek_v41_vision")


Kind = TypeVar("Kind", bound=Hashable)
Built = TypeVar("Built")


def built_once(build: Callable[[Kind], Built], kinds: Iterable[Kind]) -> list[Built]:
    """For each layer, what `build` makes of its kind. Layers of one kind share that."""
    kinds = list(kinds)
    built = {kind: build(kind) for kind in dict.fromkeys(kinds)}
    return list(map(built.__getitem__, kinds))


def with_mixers(mixers: Sequence[Any], layers: Sequence[Layer]) -> list[Layer]:
    """Put each layer's mixer before its feed-forward blocks."""
    pairs = zip(mixers, layers, strict=True)
    return built_once(lambda pair: pair[1]._replace(mixer=pair[0]), pairs)


def all_with(mixers: Sequence[Any], feed_forward: Layer) -> list[Layer]:
    """The same where all layers have the same feed-forward blocks."""
    return built_once(lambda mixer: feed_forward._replace(mixer=mixer), mixers)


def assemble(
    config: Config, layers: list[Layer], *, tied: bool = False, gated: bool = True,
    tables: int = 0, small: int = 0, embedding: int = 0, streams: int = 1, host: int = 0,
    ngrams: int = 0,
) -> Architecture:  # fmt: skip
    """`small` counts a layer's norms and biases beyond two plain norms."""
    hidden, vocabulary = config.hidden, config.size("vocab_size")
    words = vocabulary * (embedding or hidden)
    # Before each block, a small GEMM decides how parallel streams are mixed.
    small += 2 * (2 + streams) * streams * streams * hidden * (streams > 1)
    kinds = Counter(layers).items()
    norms = 1 + sum(n * (bool(k.mixer) + bool(k.mlps or k.experts)) for k, n in kinds)
    return Architecture(
        layers=tuple(layers),
        hidden=hidden,
        vocabulary=vocabulary,
        context=_context(config),
        tied=config.flag("tie_word_embeddings", tied),
        gated=gated,
        logit_weights=words,
        table_weights=words + tables + ngrams,
        ngram_weights=ngrams,
        small_weights=norms * hidden + small * len(layers),
        host_weights=host,
        vision_weights=_vision_weights(Config(config.table("vision_config")), hidden),
        streams=streams,
        draft_layers=config.count(
            "num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules"
        ),
        drafts_at_once=config.count("dspark_block_size") > 0,
    )


def _vision_weights(tower: Config, text_hidden: int) -> int:
    """Its transformer blocks, and a projector of two matrices over four merged patches."""
    depth = tower.count("vt_num_hidden_layers", "num_hidden_layers", "depth")
    hidden = tower.count("vt_hidden_size", "embed_dim", "hidden_size")
    inner = tower.count("vt_intermediate_size", "intermediate_size", default=4 * hidden)
    gated = tower.get("hidden_act") == "silu" or tower.get("model_type") in _GATED_TOWERS
    block = (
        4 * hidden * tower.count("qkv_hidden_size", default=hidden) + (2 + gated) * hidden * inner
    )
    return depth * block + 4 * hidden * (4 * hidden + text_hidden) if depth else 0


def _context(config: Config) -> int:
    context = config.size(
        "max_position_embeddings", "n_positions", "model_max_length", default=UNLIMITED
    )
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


def grouped(
    config: Config, head_dim: int = 0, multi_head: bool = False, **options: bool
) -> AttentionLayer:
    """In `multi_head` families a config without KV heads has as many as it has query heads."""
    hidden, heads = config.hidden, config.heads
    kv_heads = config.size("num_key_value_heads", default=heads if multi_head else None)
    names = "head_dim", "attention_head_dim"
    head_dim = config.size(*names, default=head_dim or config.get(*names) or config.width_per_head)
    layer = attention(hidden, heads, kv_heads, head_dim, **options)
    return replace(layer, wide_norm=True) if config.get("model_type") in _WIDE_NORMS else layer


def dense_mlp(config: Config, key: str = "intermediate_size") -> Layer:
    """A layer with one feed-forward block, and no mixer yet."""
    return Layer(None, (mlp(config.hidden, config.size(key)),))


def per_layer(config: Config, key: str) -> list[Any] | None:
    """A list with an entry for each layer. Those after the last layer are the draft head's."""
    if (entries := config.items(key)) is None:
        return None
    if not 0 <= len(entries) - config.depth <= config.count("num_nextn_predict_layers"):
        raise InputError(
            f"{key} has {len(entries)} entries for {config.depth} layers. Give one for each."
        )
    return entries[: config.depth]


def layer_kinds(config: Config, key: str, known: Sequence[str]) -> list[str] | None:
    """The kind of each layer, if the config lists them. One that the family lacks is refused."""
    if not (names := per_layer(config, key)):
        return None
    cure = f"This family has {' and '.join(known)}. {BY_HAND}"
    with place(key):
        return built_once(lambda name: choose(name, known, "kind of layer", cure), map(str, names))


def local_layers(
    config: Config, default: Callable[[int], bool], other: str = "sliding_attention"
) -> list[bool]:
    """For each layer, whether it is of the family's `other` kind than full attention."""
    kinds = layer_kinds(config, "layer_types", ("full_attention", other))
    return [kind == other for kind in kinds] if kinds else list(map(default, range(config.depth)))


def feed_forwards(
    config: Config, routed: Layer, first: int | None = None, key: str = "intermediate_size"
) -> list[Layer]:
    """Each layer without its mixer: `routed`, or a dense block. The `first` few are dense."""
    if kinds := layer_kinds(config, "mlp_layer_types", ("dense", "sparse")):
        sparse = [kind == "sparse" for kind in kinds]
    elif isinstance(config.get("moe_layer_freq"), list):
        sparse = [bool(flag) for flag in per_layer(config, "moe_layer_freq") or ()]
    elif listed := config.get("moe_layers_enum"):
        numbers = set(re.findall(r"\d+", str(listed)))
        sparse = [str(index) in numbers for index in range(config.depth)]
    else:
        first = config.count("first_k_dense_replace", default=first)
        step = config.size("moe_layer_freq", default=1)
        sparse = [index >= first and index % step == 0 for index in range(config.depth)]
    return built_once(lambda is_sparse: routed if is_sparse else dense_mlp(config, key), sparse)


def indexed_layers(config: Config) -> list[bool]:
    """Which sparse layers have an indexer. The others reuse the choice of an earlier layer."""
    if kinds := layer_kinds(config, "indexer_types", ("full", "shared")):
        return [kind == "full" for kind in kinds]
    if pattern := config.get("index_topk_pattern"):
        if len(pattern) < config.depth:
            raise InputError("index_topk_pattern is too short. Give F or S for each layer.")
        return [kind in ("F", "full") for kind in pattern[: config.depth]]
    step = config.size("index_topk_freq", default=1)
    offset = config.count("index_skip_topk_offset", default=2)
    return [max(index - offset + 1, 0) % step == 0 for index in range(config.depth)]


def windows(
    config: Config, full: AttentionLayer, default: Callable[[int], bool]
) -> list[AttentionLayer]:
    """Each layer's attention, in a family where some layers slide."""

    def mixer(slides: bool) -> AttentionLayer:
        return replace(full, kind="sliding", span=config.size("sliding_window")) if slides else full

    return built_once(mixer, local_layers(config, default))


def with_defaults(config: Config, **defaults: object) -> None:
    """Fill in what a family assumes for keys that its config lacks."""
    config.keys = defaults | config.keys
