"""What SGLang refuses or ignores. Sources are paths in its package, under `srt`."""

import numpy as np

from sweep.engines.rules import (
    DEEPSEEK_V4,
    GEMMA_4,
    OTHER_WEIGHTS,
    Rule,
    Setup,
    disk_needs_host,
    ignores,
    no_mtp_for_minimax_m2,
    sparse_mla_needs_hopper,
    takes_turns,
)

DEEPEP_WIDTHS = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)
DEEPEP_TOKENS = 1024
"""The most that a rank may send in one decode step (layers/moe/token_dispatcher/deepep.py:650)."""

_OVERLAPPING = (
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "glm_moe_dsa"),
    *("qwen3_moe", "qwen3_vl_moe", "mimo_v2", "mimo_v2_flash"),
)
_WITHOUT_SPARE_EXPERTS = ("mixtral", "llama4", *GEMMA_4)


def _uses_deepep(s: Setup) -> np.ndarray:
    return s.all_to_all & (s.vendor == "nvidia")


_PIPELINES = (
    Rule(
        "needs a decode pool's pp to be 1 or the prefill pool's",
        "Set pp to 1.",
        "disaggregation/common/conn.py:2200",
        lambda s: s.decodes & (s.pp > 1) & (s.pp != s.peer.pp),
    ),
    Rule(
        "cannot send sliding windows from a pipeline to a pool of another tp",
        "Set prefill_pp to 1, or make the pools' tp equal.",
        "disaggregation/common/conn.py:2469",
        lambda s: s.prefills & (s.pp > 1) & s.windowed & (s.head_split != s.peer.head_split),
    ),
    Rule(
        "speculates in a pipeline only in a prefill pool",
        "Set pp to 1, or draft_tokens to 0.",
        "arg_groups/validation_hook.py:375",
        lambda s: s.drafts & (s.pp > 1) & ~s.prefills,
    ),
    Rule(
        "cannot pipeline Qwen3-Next, Gemma 2 and 3, or Llama 4",
        "Set pp and prefill_pp to 1.",
        "model_executor/model_runner.py:609",
        lambda s: (s.pp > 1) & s.model_is("qwen3_next", "gemma2", "gemma3", "llama4"),
    ),
)

_EXPERTS = (
    Rule(
        "has no data-parallel attention for Llama, Mistral, Mixtral, Qwen2, or Gemma 2 and 3",
        "Turn attention_dp off.",
        "models/llama.py:189 (inferred)",
        lambda s: (
            s.attention_dp & s.model_is("llama", "mistral", "mixtral", "qwen2", "gemma2", "gemma3")
        ),
    ),
    Rule(
        "can neither balance nor copy the experts of Mixtral, Llama 4 or Gemma 4",
        "Turn expert_balancing off, and choose a tp that divides the experts.",
        "eplb/expert_distribution.py:144",
        lambda s: (s.expert_balancing | s.uneven_experts) & s.model_is(*_WITHOUT_SPARE_EXPERTS),
    ),
    Rule(
        "exchanges tokens with DeepEP, which has no kernels for this number of GPUs",
        f"Choose a tp of {', '.join(map(str, DEEPEP_WIDTHS))}.",
        "layers/moe/token_dispatcher/deepep.py:292",
        lambda s: _uses_deepep(s) & ~np.isin(s.tp, DEEPEP_WIDTHS),
    ),
    Rule(
        "has no all-to-all for gpt-oss",
        "Turn attention_dp or expert_parallel off.",
        "models/gpt_oss.py:278",
        lambda s: s.all_to_all & s.model_is("gpt_oss"),
    ),
    ignores(
        "batch_overlap",
        "overlaps two batches only with attention_dp",
        "arg_groups/validation_hook.py:1165",
        lambda s: s.batch_overlap & ~s.attention_dp & s.model_is(*_OVERLAPPING),
    ),
    Rule(
        "overlaps two batches only for DeepSeek V2 and V3, their kin, Qwen3-MoE and MiMo-V2",
        "Turn batch_overlap off.",
        "batch_overlap/operations_strategy.py:38",
        lambda s: s.batch_overlap & ~s.model_is(*_OVERLAPPING),
    ),
    ignores(
        "batch_overlap",
        "overlaps the batches of DeepSeek-V4 only while they prefill",
        "batch_overlap/operations_strategy.py:66",
        lambda s: s.batch_overlap & s.model_is(*DEEPSEEK_V4),
    ),
    no_mtp_for_minimax_m2("models/minimax_m2.py:1236"),
)

_PRECISIONS = (
    Rule(
        "does not run on Volta",
        "Choose vllm, or a newer GPU.",
        "model_executor/model_runner_components/load_model_utils.py:143",
        lambda s: s.gpu_is("volta"),
    ),
    Rule(
        "loads no ModelOpt FP8 checkpoint on MI300X or MI325X, or before Ada",
        "Name another maker's FP8 checkpoint, or the 16-bit one with weight_dtype fp8.",
        "configs/model_config.py:2557; layers/quantization/modelopt_quant.py",
        lambda s: (
            (s.quantizer == "modelopt")
            & s.weights_are("fp8")
            & (s.gpu_is("cdna3") | s.gpu_is_before("ada"))
        ),
    ),
    Rule(
        "runs no FP4 weights before Ampere",
        OTHER_WEIGHTS,
        "layers/quantization/mxfp4.py",
        lambda s: s.weights_are("nvfp4", "mxfp4") & s.gpu_is_before("ampere"),
    ),
    sparse_mla_needs_hopper("layers/attention/dsa_backend.py"),
)

_CACHES = (
    disk_needs_host("mem_cache/hicache_storage.py"),
    Rule(
        "offloads a cache that is split by context only for MLA, and without EAGLE or MTP",
        "Set context_parallel to false, or host_cache to 0.",
        "arg_groups/hicache_hook.py",
        lambda s: s.host_cache & s.keeps_prefixes & s.splits_context & (s.drafts | ~s.latent),
    ),
    takes_turns(
        "no longer reads the field in which sglang-router names an attention rank",
        "managers/io_struct.py",
        lambda s: s.attention_dp,
    ),
)

RULES = _PIPELINES + _EXPERTS + _PRECISIONS + _CACHES
