"""The kinds of layer, and builders that read them from a config.

`matrices` maps a module's name within its layer to its number of weights. The names are those that
quantisation configs use to leave modules out.
"""

from dataclasses import dataclass
from typing import Literal

from sweep.inputs.errors import InputError
from sweep.inputs.models.config import Config

UNLIMITED = 2**26
"""Tokens: more than any request may have."""


@dataclass(frozen=True)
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
    kind: Literal["full", "sliding", "chunked"] = "full"
    span: int = UNLIMITED
    latent: bool = False
    index_ops: int = 0
    index_cache: int = 0
    reuses_cache: bool = False


@dataclass(frozen=True)
class StateLayer:
    """Linear attention or Mamba."""

    matrices: dict[str, int]
    heads: int
    elements: int
    convolution: int  # elements of its state
    width: int  # bytes per element of the main state
    input: int
    output: int


@dataclass(frozen=True)
class Mlp:
    """A feed-forward block that every token passes."""

    matrices: dict[str, int]
    width: int


@dataclass(frozen=True)
class RoutedExperts:
    """Experts of which each token uses `top_k`."""

    matrices: dict[str, int]
    count: int
    top_k: int
    width: int


@dataclass(frozen=True)
class Layer:
    """One block of the model."""

    mixer: AttentionLayer | StateLayer | None = None
    mlps: tuple[Mlp, ...] = ()
    experts: RoutedExperts | None = None


def attention(
    hidden: int, heads: int, kv_heads: int, head_dim: int,
    *, output_gate: bool = False, keys_are_values: bool = False, rotary: bool = True,
) -> AttentionLayer:  # fmt: skip
    """Multi-head, grouped or multi-query attention."""
    if heads % kv_heads:
        raise InputError(
            f"num_key_value_heads: {kv_heads} does not divide the {heads} attention heads."
        )
    query, key = heads * head_dim, kv_heads * head_dim
    projections = {
        "q": query * (1 + output_gate),
        "k": key,
        "v": key * (not keys_are_values),
        "o": query,
    }
    return AttentionLayer(
        matrices={f"self_attn.{name}_proj": hidden * size for name, size in projections.items()},
        heads=heads,
        kv_heads=kv_heads,
        cache=2 * key,
        query=query,
        output=query,
        rotated=(query + key) * rotary,
        prefill_ops=4 * query,
        decode_ops=4 * query,
        kv_weights=hidden * (projections["k"] + projections["v"]),
    )


def latent_attention(config: Config, sparse: bool) -> AttentionLayer:
    """DeepSeek's attention, whose cache is one compressed vector that all heads share.

    Decode absorbs the up-projections and attends in the latent space. Prefill expands the keys and
    values, unless it is sparse.
    """
    hidden, heads = config.hidden, config.heads
    rank, rope = config.size("kv_lora_rank"), config.size("qk_rope_head_dim")
    key, value = config.size("qk_nope_head_dim"), config.size("v_head_dim")
    query_rank, query = config.count_or_null("q_lora_rank"), heads * (key + rope)
    whole = {"q_a_proj": hidden * query_rank, "kv_a_proj_with_mqa": hidden * (rank + rope)}
    split = {
        "q_b_proj" if query_rank else "q_proj": (query_rank or hidden) * query,
        "kv_b_proj": rank * heads * (key + value),
        "o_proj": heads * value * hidden,
    }
    index_heads = config.size("index_n_heads") if sparse else 0
    index_dim = config.size("index_head_dim") if sparse else 0
    whole |= {
        "indexer.wq_b": (query_rank or hidden) * index_heads * index_dim,
        "indexer.wk": hidden * index_dim,
        "indexer.weights_proj": hidden * index_heads,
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
        span=config.size("index_topk") if sparse else UNLIMITED,
        latent=True,
        index_ops=2 * index_heads * index_dim,
        index_cache=index_dim,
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
    """A Mamba-2 block."""
    heads, state = config.size("mamba_num_heads"), config.size("ssm_state_size", "mamba_state_dim")
    inner = heads * config.size("mamba_head_dim")
    convolved = inner + 2 * config.size("n_groups", "mamba_num_groups", "mamba_n_groups") * state
    kernel = config.size("conv_kernel", "mamba_d_conv", default=4)
    inputs = inner + convolved + heads
    return _state(config, "self_attn", heads, inner * state, convolved * kernel, inputs, inner)


def _state(
    config: Config,
    module: str,
    heads: int,
    elements: int,
    convolution: int,
    inputs: int,
    outputs: int,
) -> StateLayer:
    matrices = {
        f"{module}.in_proj": config.hidden * inputs,
        f"{module}.out_proj": outputs * config.hidden,
    }
    wide = config.get("mamba_ssm_cache_dtype", "mamba_ssm_dtype") == "float32"
    return StateLayer(matrices, heads, elements, convolution, 4 if wide else 2, inputs, outputs)


def mlp(hidden: int, width: int, gated: bool = True, module: str = "mlp") -> Mlp:
    """Two matrices, or three if gated."""
    names = ("gate_proj", "up_proj", "down_proj")[not gated :]
    return Mlp({f"{module}.{name}": hidden * width for name in names}, width)


def shared_experts(hidden: int, width: int, gated: bool = True) -> tuple[Mlp, ...]:
    """The experts that every token passes, which may be none."""
    return (mlp(hidden, width, gated, "mlp.shared_experts"),) if width else ()


def routed_experts(
    config: Config, gated: bool = True, hidden: int = 0, width_key: str = ""
) -> RoutedExperts:
    """Experts on the residual stream, or on a narrower one of `hidden`."""
    count = config.size("num_local_experts", "num_experts", "n_routed_experts")
    top_k = config.size("num_experts_per_tok", "experts_per_token", "top_k_experts")
    if top_k > count:
        raise InputError(f"num_experts_per_tok: {top_k} is more than the {count} experts.")
    width = config.size("moe_intermediate_size", width_key or "expert_intermediate_size")
    one = mlp(hidden or config.hidden, width, gated, "mlp.experts.0")
    return RoutedExperts(
        {name: size * count for name, size in one.matrices.items()}, count, top_k, width
    )
