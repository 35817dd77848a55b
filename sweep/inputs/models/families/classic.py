"""Models from before Llama."""

from sweep.inputs.models.architecture import Architecture
from sweep.inputs.models.config import Config
from sweep.inputs.models.families.common import assemble, with_defaults
from sweep.inputs.models.layers import Layer, attention, mlp


def _classic(
    config: Config, kv_heads: int, width: int, *, tied: bool, positions: int = 0,
    biases: bool = True, embedding: int = 0,
) -> Architecture:  # fmt: skip
    """Two-matrix MLPs, and learned positions if there are no rotary ones."""
    hidden, heads = config.hidden, config.heads
    mixer = attention(hidden, heads, kv_heads, config.width_per_head or 1, rotary=not positions)
    layers = [Layer(mixer, (mlp(hidden, width, gated=False),))] * config.depth
    small = 2 * hidden + biases * (3 * hidden + mixer.cache + width)
    tables = (positions + 2 * embedding * (embedding != hidden)) * hidden
    return assemble(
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
    with_defaults(config, max_position_embeddings=2048)
    grouped = config.size("num_kv_heads", "n_head_kv", default=config.heads)
    older = 1 if config.flag("multi_query", True) else config.heads
    kv_heads = grouped if config.flag("new_decoder_architecture") else older
    width = config.size("ffn_hidden_size", default=4 * config.hidden)
    return _classic(config, kv_heads, width, tied=True, biases=config.flag("bias"))
