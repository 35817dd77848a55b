"""The kinds of layer, and builders that read them from a config.

`matrices` maps a module's name within its layer to its number of weights. The names are those that
quantisation configs use to leave modules out.

Blocks are equal only to themselves. A reader builds each once and puts it in many layers, which are
then counted as one kind. That keeps a sweep over thousands of shapes quick.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from sweep.inputs.errors import InputError
from sweep.inputs.models.config import EXPERTS, TOP_K, Config

FLOAT32 = 4
"""Its bytes."""
UNLIMITED = 2**26
"""Tokens: more than any request may have."""


@dataclass(frozen=True)
class IndexerLayer:
    """What scores the earlier entries for sparse attention."""

    ops: int  # per pair of query and key
    cache: int  # elements per key
    compression: int = 1  # tokens per key
    eight_bit: bool = True  # its keys are, with a 32-bit scale, whatever the cache is
    reuses_cache: bool = False
    span: int = UNLIMITED  # the most keys that it scores


@dataclass(frozen=True, eq=False)
class AttentionLayer:
    """Attention over a cache. Sizes are elements per token, over all heads."""

    matrices: dict[str, int]
    heads: int
    kv_heads: int
    cache: int
    query: int
    output: int
    rotated: int
    prefill_ops: int  # per pair of query and key
    decode_ops: int
    kv_weights: int = 0
    whole_weights: int = 0
    absorbed_weights: int = 0
    kind: Literal["full", "sparse", "compressed", "sliding", "chunked"] = "full"
    span: int = UNLIMITED  # entries
    compression: int = 1  # tokens per entry
    latent: bool = False
    wide_norm: bool = False  # queries and keys are normalised over all heads at once
    quantized_extra: int = 0  # bytes that an entry of a quantised cache has beyond its elements
    indexer: IndexerLayer | None = None
    reuses_cache: bool = False

    @property
    def is_windowed(self) -> bool:
        """Whether its cache keeps only the last `span` entries."""
        return self.kind in ("sliding", "chunked")


@dataclass(frozen=True, eq=False)
class StateLayer:
    """Linear attention or Mamba."""

    matrices: dict[str, int]
    heads: int
    elements: int
    convolution: int  # elements of its state
    width: int  # bytes per element of the main state; 0 leaves it to the engine
    input: int
    output: int


@dataclass(frozen=True, eq=False)
class Mlp:
    """A feed-forward block that every token passes."""

    matrices: dict[str, int]
    width: int


@dataclass(frozen=True, eq=False)
class RoutedExperts:
    """Experts of which each token uses `top_k`."""

    matrices: dict[str, int]
    count: int
    top_k: int
    width: int
    hidden: int


class Layer(NamedTuple):
    """One block of the model."""

    mixer: AttentionLayer | StateLayer | None = None
    mlps: tuple[Mlp, ...] = ()
    experts: RoutedExperts | None = None
    beside: AttentionLayer | None = None  # a second cache that the mixer's queries attend to

    @property
    def blocks(self) -> list[AttentionLayer | StateLayer | Mlp | RoutedExperts]:
        """Those that it has."""
        return [block for block in (self.mixer, self.beside, *self.mlps, self.experts) if block]


def with_matrices(
    layer: AttentionLayer, matrices: dict[str, int], whole: bool = True
) -> AttentionLayer:
    """Attention with more projections: `whole` on every GPU, or else split by head."""
    return replace(
        layer,
        matrices=layer.matrices | {f"self_attn.{name}": size for name, size in matrices.items()},
        whole_weights=layer.whole_weights + whole * sum(matrices.values()),
    )


def attention(
    hidden: int, heads: int, kv_heads: int, head_dim: int,
    *, output_gate: bool = False, keys_are_values: bool = False, rotary: bool = True,
    value_dim: int = 0,
) -> AttentionLayer:  # fmt: skip
    """Multi-head, grouped or multi-query attention."""
    if heads % kv_heads:
        raise InputError(
            f"num_key_value_heads: {kv_heads} does not divide the {heads} attention heads."
        )
    query, key = heads * head_dim, kv_heads * head_dim
    output, value = heads * (value_dim or head_dim), kv_heads * (value_dim or head_dim)
    projections = {
        "q": query * (1 + output_gate),
        "k": key,
        "v": value * (not keys_are_values),
        "o": output,
    }
    return AttentionLayer(
        matrices={f"self_attn.{name}_proj": hidden * size for name, size in projections.items()},
        heads=heads,
        kv_heads=kv_heads,
        cache=key + value,
        query=query,
        output=output,
        rotated=(query + key) * rotary,
        prefill_ops=2 * (query + output),
        decode_ops=2 * (query + output),
        kv_weights=hidden * (projections["k"] + projections["v"]),
    )


def latent_attention(config: Config, sparse: bool = False) -> AttentionLayer:
    """DeepSeek's attention, whose cache is one compressed vector that all heads share.

    Decode absorbs the up-projections and attends in the latent space. Prefill expands the keys and
    values, unless it is sparse.
    """
    hidden, heads = config.hidden, config.heads
    rank, rope = config.size("kv_lora_rank"), config.count("qk_rope_head_dim", default=None)
    key, value = config.size("qk_nope_head_dim"), config.size("v_head_dim")
    query_rank, query = config.count_or_null("q_lora_rank"), heads * (key + rope)
    whole = {"q_a_proj": hidden * query_rank, "kv_a_proj_with_mqa": hidden * (rank + rope)}
    split = {
        "q_b_proj" if query_rank else "q_proj": (query_rank or hidden) * query,
        "kv_b_proj": rank * heads * (key + value),
        "o_proj": heads * value * hidden,
        "g_proj": heads * value * hidden * config.flag("mla_use_output_gate"),
    }
    absorbed = 2 * heads * (2 * rank + rope)
    return AttentionLayer(
        matrices={f"self_attn.{name}": size for name, size in (whole | split).items()},
        heads=heads,
        kv_heads=1,
        cache=rank + rope,
        query=query,
        output=heads * value,
        rotated=(heads + 1) * rope,
        prefill_ops=absorbed if sparse else 2 * (query + heads * value),
        decode_ops=absorbed,
        whole_weights=sum(whole.values()),
        absorbed_weights=split["kv_b_proj"],
        span=config.size("index_topk") if sparse else UNLIMITED,
        latent=True,
        kind="sparse" if sparse else "full",
        # Sparse kernels keep the rotary part in 16 bits, and a 32-bit scale for each 128 elements.
        quantized_extra=sparse * (rope + rank // 32),
    )


def with_indexer(layer: AttentionLayer, config: Config, pooled: int = 1) -> AttentionLayer:
    """Sparse MLA that makes its own choice, among keys for each `pooled` tokens."""
    hidden, heads, width = (
        config.hidden,
        config.size("index_n_heads"),
        config.size("index_head_dim"),
    )
    matrices = {
        "indexer.wq_b": (config.count("q_lora_rank") or hidden) * heads * width,
        "indexer.wk": hidden * width * (1 + (pooled > 1)),
        "indexer.weights_proj": hidden * heads,
    }
    indexer = IndexerLayer(2 * heads * width, width, pooled)
    return replace(with_matrices(layer, matrices), indexer=indexer)


def delta_attention(config: Config) -> StateLayer:
    """Kimi's linear attention, whose state is always 32-bit."""
    table, hidden = Config(config.table("linear_attn_config")), config.hidden
    heads = table.count("num_heads") or config.size("linear_num_heads")
    width = table.count("head_dim") or config.size("linear_head_dim")
    kernel = table.count("short_conv_kernel_size") or config.size(
        "linear_conv_kernel_dim", default=4
    )
    return delta_state(
        hidden, heads, width, kernel, "g" if table.flag("use_full_rank_gate") else ""
    )


def delta_state(hidden: int, heads: int, width: int, kernel: int, full_rank: str) -> StateLayer:
    """The same from its sizes. Of its gates f and g, those not in `full_rank` have rank `width`."""
    inner = heads * width
    sizes = {f"{name}_proj": hidden * inner for name in "qkvo"} | {"b_proj": hidden * heads}
    for gate in "fg":
        sizes[f"{gate}_b_proj"] = hidden * inner if gate in full_rank else (hidden + inner) * width
    matrices = {f"self_attn.{name}": size for name, size in sizes.items()}
    return StateLayer(
        matrices,
        heads,
        elements=inner * width,
        convolution=3 * inner * kernel,
        width=FLOAT32,
        input=5 * inner,
        output=inner,
    )


def gated_delta_net(config: Config) -> StateLayer:
    """The linear attention of Qwen3-Next."""
    heads, key_heads = config.size("linear_num_value_heads"), config.size("linear_num_key_heads")
    key_dim = config.size("linear_key_head_dim")
    values = heads * config.size("linear_value_head_dim")
    convolved = 2 * key_heads * key_dim + values
    kernel = config.size("linear_conv_kernel_dim", default=4)
    inputs = convolved + values + 2 * heads
    return _state(
        config, "linear_attn", key_heads, values * key_dim, convolved * kernel, inputs, values
    )


def mamba(config: Config) -> StateLayer:
    """A Mamba-2 block. The engines keep its state in 32 bits unless the config says otherwise."""
    heads, state = config.size("mamba_num_heads"), config.size("ssm_state_size", "mamba_state_dim")
    inner = heads * config.size("mamba_head_dim")
    convolved = inner + 2 * config.size("n_groups", "mamba_num_groups", "mamba_n_groups") * state
    kernel = config.size("conv_kernel", "mamba_d_conv", default=4)
    inputs = inner + convolved + heads
    return _state(
        config, "self_attn", heads, inner * state, convolved * kernel, inputs, inner, FLOAT32
    )


def _state(
    config: Config,
    module: str,
    heads: int,
    elements: int,
    convolution: int,
    inputs: int,
    outputs: int,
    usual_width: int = 0,
) -> StateLayer:
    matrices = {
        f"{module}.in_proj": config.hidden * inputs,
        f"{module}.out_proj": outputs * config.hidden,
    }
    dtype = str(config.get("mamba_ssm_cache_dtype", "mamba_ssm_dtype"))
    width = {"float32": FLOAT32, "bfloat16": 2, "float16": 2}.get(dtype, usual_width)
    return StateLayer(matrices, heads, elements, convolution, width, inputs, outputs)


def mlp(hidden: int, width: int, gated: bool = True, module: str = "mlp") -> Mlp:
    """Two matrices, or three if gated."""
    names = ("gate_proj", "up_proj", "down_proj") if gated else ("up_proj", "down_proj")
    return Mlp({f"{module}.{name}": hidden * width for name in names}, width)


def shared_experts(hidden: int, width: int, gated: bool = True) -> tuple[Mlp, ...]:
    """The experts that every token passes, which may be none."""
    return (mlp(hidden, width, gated, "mlp.shared_experts"),) if width else ()


def routed_experts(
    config: Config,
    gated: bool = True,
    hidden: int = 0,
    width_key: str = "",
    module: str = "mlp.experts",
) -> RoutedExperts:
    """Experts on the residual stream, or on a narrower one of `hidden`."""
    count, top_k = config.size(*EXPERTS), config.size(*TOP_K)
    if top_k > count:
        raise InputError(f"num_experts_per_tok: {top_k} is more than the {count} experts.")
    width = config.size("moe_intermediate_size", width_key or "expert_intermediate_size")
    one = mlp(hidden or config.hidden, width, gated, f"{module}.0")
    return RoutedExperts(
        {name: size * count for name, size in one.matrices.items()},
        count,
        top_k,
        width,
        hidden or config.hidden,
    )
