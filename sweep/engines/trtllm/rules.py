"""What TensorRT-LLM refuses or ignores. Sources are pages of its manual, in late 2026."""

from sweep.engines.rules import (
    DEEPSEEK_V4,
    GEMMA_4,
    MINIMAX_M3,
    NEWER_GPU,
    OTHER_ENGINE,
    OTHER_WEIGHTS,
    Rule,
    ignores,
    no_mtp_for_minimax_m2,
    takes_turns,
)

WITHOUT_BLOCK_REUSE = (*GEMMA_4, *MINIMAX_M3)
_MODELS, _FEATURES = "supported-models.md", "features/feature-combination-matrix.md"

_HARDWARE = (
    Rule(
        "runs only on NVIDIA GPUs from Ampere on",
        "Choose vllm or sglang.",
        "supported-hardware.md",
        lambda s: ((s.vendor != "nvidia") & (s.vendor != "")) | s.gpu_is_before("ampere"),
    ),
    Rule(
        "runs no FP8 weights on Ampere, and no block FP8 on Ada or RTX Blackwell",
        OTHER_WEIGHTS,
        "features/quantization.md",
        lambda s: (
            (s.weights_are("fp8") & s.gpu_is("ampere"))
            | (s.block_fp8 & s.gpu_is("ada", "blackwellrtx"))
        ),
    ),
    Rule(
        "runs no NVFP4 weights before Blackwell",
        OTHER_WEIGHTS,
        "features/quantization.md",
        lambda s: s.weights_are("nvfp4") & s.gpu_is_before("blackwell"),
    ),
    Rule(
        "runs no 4-bit integer weights on Blackwell",
        OTHER_WEIGHTS,
        "features/quantization.md",
        lambda s: s.weights_are("int4") & s.gpu_is("blackwell", "blackwellrtx"),
    ),
)

_FAMILIES = (
    Rule(
        "does not list Falcon, Gemma 2 or DeepSeek-V2 among its models",
        OTHER_ENGINE,
        _MODELS,
        lambda s: s.model_is("falcon", "gemma2", "deepseek_v2"),
    ),
    Rule(
        "has no chunked prefill for MLA before Hopper",
        NEWER_GPU,
        f"{_MODELS}, note 1",
        lambda s: s.latent & s.gpu_is_before("hopper"),
    ),
    Rule(
        "runs DeepSeek-V4 only from Blackwell on",
        NEWER_GPU,
        f"{_MODELS}, note 11",
        lambda s: s.model_is(*DEEPSEEK_V4) & s.gpu_is_before("blackwell"),
    ),
    Rule(
        "runs Kimi-K3 only on data-centre Blackwell",
        "Choose another GPU or engine.",
        f"{_MODELS}, note 15",
        lambda s: (
            s.model_is("kimi_linear") & (s.gpu_is_before("blackwell") | s.gpu_is("blackwellrtx"))
        ),
    ),
    Rule(
        "has no disaggregated serving for Gemma 4",
        "Set serving to continuous.",
        _MODELS,
        lambda s: s.model_is(*GEMMA_4) & s.decodes,
    ),
    Rule(
        "reuses no prefixes for Gemma 4 or MiniMax-M3",
        "Set prefix_hit_rate and shared_prefix_tokens to 0, or choose another engine.",
        f"{_MODELS}, note 12",
        lambda s: s.model_is(*WITHOUT_BLOCK_REUSE) & s.reuses_prefixes,
    ),
    Rule(
        "cannot speculate for Qwen3-Next or MiniMax-M3",
        "Set draft_tokens to 0.",
        f"{_MODELS}, note 12",
        lambda s: s.model_is("qwen3_next", *MINIMAX_M3) & s.drafts,
    ),
    no_mtp_for_minimax_m2(_MODELS),
)

_SWITCHES = (
    Rule(
        "cannot speculate in a pipeline",
        "Set pp and prefill_pp to 1, or draft_tokens to 0.",
        _FEATURES,
        lambda s: s.drafts & (s.pp > 1),
    ),
    ignores("batch_overlap", "has no two-batch overlap", _FEATURES, lambda s: s.batch_overlap),
    ignores(
        "context_parallel",
        "splits the context only over further GPUs (Helix), which is not modelled",
        "features/helix.md",
        lambda s: s.context_parallel,
    ),
)

_CACHES = (
    takes_turns(
        "is started here with no router that follows attention ranks or prefill replicas",
        "features/disagg-serving.md",
        lambda s: s.attention_dp | s.prefills,
    ),
)

RULES = _HARDWARE + _FAMILIES + _SWITCHES + _CACHES
