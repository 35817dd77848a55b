"""One small reader for each family of models, chosen by the config's `model_type`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sweep.inputs.errors import InputError, quote
from sweep.inputs.models.architecture import Architecture
from sweep.inputs.models.config import BY_HAND, Config
from sweep.inputs.models.families.classic import falcon, gpt2, opt
from sweep.inputs.models.families.compressed import deepseek_v4, deepseek_v41
from sweep.inputs.models.families.hybrids import (
    bailing_hybrid,
    glm5_next,
    kimi_linear,
    lfm2_moe,
    nemotron_h,
    qwen,
    qwen4,
)
from sweep.inputs.models.families.llamas import (
    gemma,
    gemma4,
    gpt_oss,
    llama,
    llama4,
    mistral,
    muse_glimmer,
    nemotron_nas,
    periodic,
    smollm3,
)
from sweep.inputs.models.families.mixtures import cohere2_moe, deepseek, mimo_v2, minimax_m3, step3

_GEMMA3_DEFAULTS: dict[str, Any] = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}
_GEMMA3_DEFAULTS |= {"sliding_window": 4096, "max_position_embeddings": 131072}

FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    **dict.fromkeys(("llama", "phi3", "granite", "olmo2"), llama),
    "mixtral": partial(llama, multi_head=False),
    **dict.fromkeys(("minimax_m2", "ministral3"), partial(llama, multi_head=False, head_dim=128)),
    "seed_oss": partial(llama, head_dim=128),
    "olmo3": periodic,
    "cohere2": partial(periodic, tied=True),
    "smollm3": smollm3,
    **dict.fromkeys(("mistral", "ministral"), mistral),
    **dict.fromkeys(("qwen2", "qwen2_vl", "qwen2_5_vl", "mimo"), qwen),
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
    "gemma4_unified": partial(gemma4, per_layer_inputs=0, window=1024),
    "llama4": llama4,
    **dict.fromkeys(
        ("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite", "mistral4"), deepseek
    ),
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), partial(deepseek, sparse=True)),
    "glm4_moe": partial(deepseek, latent=False),
    **dict.fromkeys(("deepseek_v4", "deepseek_ref"), deepseek_v4),
    "deepseek_v41": deepseek_v41,
    **dict.fromkeys(("minimax_m3", "minimax_m3_vl"), minimax_m3),
    **dict.fromkeys(("mimo_v2", "mimo_v2_flash"), mimo_v2),
    **dict.fromkeys(("step3p5", "step3p7"), step3),
    "kimi_linear": kimi_linear,
    "glm5_next": glm5_next,
    "qwen4_exp": qwen4,
    "bailing_hybrid": bailing_hybrid,
    "lfm2_moe": lfm2_moe,
    "cohere2_moe": cohere2_moe,
    "muse_glimmer": muse_glimmer,
    "nemotron-nas": nemotron_nas,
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
    if family not in FAMILIES:
        cause = f"the family {quote(family)} is not known" if family else "it is missing"
        raise InputError(f"model_type: {cause}. {BY_HAND}")
    config.keys["model_type"] = family
    architecture = FAMILIES[family](config)
    if config.keys.get("per_layer_config") and "per_layer_config" not in config.asked:
        raise InputError(f"per_layer_config: the {family} family is not known with it. {BY_HAND}")
    return architecture
