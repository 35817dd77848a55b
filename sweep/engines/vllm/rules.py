"""What vLLM refuses or ignores. Sources are paths in its package."""

import numpy as np

from sweep.engines.rules import (
    DEEPSEEK_V4,
    GEMMA_4,
    NEWER_GPU,
    OTHER_WEIGHTS,
    Rule,
    Setup,
    disk_needs_host,
    ignores,
    no_mtp_for_minimax_m2,
    sparse_mla_needs_hopper,
    takes_turns,
)

_NIXL = "distributed/kv_transfer/kv_connector/v1/nixl"
LOW_LATENCY_TOKENS = 511
_WITHOUT_BALANCING = ("gpt_oss", "minimax_m2", *GEMMA_4)
_NEED_TRITON = ("gpt_oss", *GEMMA_4)
"""On older GPUs, only that back end has attention sinks, or heads of two sizes."""


def keeps_fixed_share(s: Setup) -> np.ndarray:
    """Where its default is a fixed share of the memory, and not all but a margin."""
    return (s.vendor == "amd") | (s.decodes & ~s.in_rack)


def _splits_do_not_divide(s: Setup) -> np.ndarray:
    own, other = s.head_split, s.peer.head_split
    return s.decodes & (np.maximum(own, other) % np.minimum(own, other) > 0)


def _runs_flashinfer(s: Setup) -> np.ndarray:
    plain = ~s.latent & ~s.model_is(*_NEED_TRITON) & np.isin(s.head_size, (64, 128, 256, 512))
    return plain & (s.vendor == "nvidia") & ~s.gpu_is_before("ampere")


def _lack_a_common_back_end(s: Setup) -> np.ndarray:
    """Each generation has its own default, so `launch` gives both pools FlashInfer."""
    differ = (s.generation != s.peer.generation) & (s.generation != "") & (s.peer.generation != "")
    return s.decodes & differ & ~(_runs_flashinfer(s) & _runs_flashinfer(s.peer))


def _lacks_fp8_cache(s: Setup) -> np.ndarray:
    """Triton's kernels convert FP8 only from Ada on, and FlashInfer's from Ampere."""
    return s.fp8_cache & s.gpu_is_before("ada") & ~_runs_flashinfer(s)


def _is_plain_tp(s: Setup) -> np.ndarray:
    return (s.tp > 1) & ~s.attention_dp & ~s.expert_parallel


def _refuses_overlap(s: Setup) -> np.ndarray:
    return (s.pp > 1) | s.hybrid | (s.multimodal & ~_is_plain_tp(s))


def _overflows_deepep(s: Setup) -> np.ndarray:
    """DeepEP's other kernels take any number of tokens, but decode without CUDA graphs."""
    uses_deepep = s.batch_overlap & s.all_to_all & (s.vendor == "nvidia") & ~s.prefills
    tokens = s.max_batched_tokens
    return uses_deepep & (np.isnan(tokens) | (tokens > LOW_LATENCY_TOKENS))


_DISAGGREGATED = (
    Rule(
        "cannot send a cache to a pipelined decode pool",
        "Set pp to 1, and pipeline only the prefill pool with prefill_pp.",
        f"{_NIXL}/connector.py:146",
        lambda s: s.decodes & (s.pp > 1),
    ),
    Rule(
        "cannot send the cache of a hybrid model or of DeepSeek-V4 from a pipelined prefill pool",
        "Set prefill_pp to 1.",
        f"{_NIXL}/base_worker.py:1069",
        lambda s: s.prefills & (s.pp > 1) & (s.hybrid | s.model_is(*DEEPSEEK_V4)),
    ),
    Rule(
        "cannot join a pipelined prefill pool with context parallelism",
        "Set prefill_pp to 1, or turn context_parallel off.",
        f"{_NIXL}/base_worker.py:2958",
        lambda s: s.prefills & (s.pp > 1) & (s.splits_context | s.peer.splits_context),
    ),
    Rule(
        "needs one pool's split of the heads to divide the other's",
        "Make tp a multiple of prefill_tp, or the reverse.",
        "distributed/kv_transfer/kv_connector/utils.py:634",
        _splits_do_not_divide,
    ),
    Rule(
        "cannot send copied KV heads to a decode pool that splits them less",
        "Lower prefill_tp to the number of KV heads.",
        f"{_NIXL}/base_worker.py:3021",
        lambda s: (
            s.prefills & ~s.latent & (s.head_split > np.maximum(s.peer.head_split, s.kv_heads))
        ),
    ),
    Rule(
        "needs one attention back end in both pools, and has none for this pair of GPUs",
        "Choose a prefill_gpu of the same generation as gpu.",
        f"{_NIXL}/metadata.py:195",
        _lack_a_common_back_end,
    ),
)

_SWITCHES = (
    ignores(
        "batch_overlap",
        "overlaps two batches only under plain tp, or with both attention_dp and expert_parallel",
        "config/parallel.py:1408",
        lambda s: s.batch_overlap & ~s.all_to_all & ~_is_plain_tp(s) & ~_refuses_overlap(s),
    ),
    Rule(
        "cannot overlap two batches in a pipeline, a hybrid model, or a multimodal one's experts",
        "Turn batch_overlap off.",
        "config/vllm.py:3646",
        lambda s: s.batch_overlap & _refuses_overlap(s),
    ),
    Rule(
        f"overlaps decode steps with DeepEP, whose buffer holds {LOW_LATENCY_TOKENS} tokens a step",
        f"Turn batch_overlap off, or lower max_batched_tokens to {LOW_LATENCY_TOKENS}.",
        "config/vllm.py:2310; model_executor/layers/fused_moe/all2all_utils.py:268",
        _overflows_deepep,
    ),
    ignores(
        "expert_balancing",
        "does not balance the experts of gpt-oss, MiniMax-M2 or Gemma 4",
        "model_executor/layers/fused_moe/layer.py:124",
        lambda s: s.expert_balancing & s.model_is(*_WITHOUT_BALANCING),
    ),
    no_mtp_for_minimax_m2("config/speculative.py"),
)

_PRECISIONS = (
    Rule(
        "runs no FP8, FP4 or AWQ weights on Volta",
        OTHER_WEIGHTS,
        "model_executor/layers/quantization/{fp8,auto_awq}.py",
        lambda s: (
            s.gpu_is("volta") & (s.weights_are("fp8", "nvfp4", "mxfp4") | (s.quantizer == "awq"))
        ),
    ),
    Rule(
        "runs neither MXFP4 weights nor gpt-oss before Ampere",
        NEWER_GPU,
        "model_executor/layers/quantization/mxfp4.py",
        lambda s: (s.weights_are("mxfp4") | s.model_is("gpt_oss")) & s.gpu_is_before("ampere"),
    ),
    Rule(
        "keeps no FP8 cache before Ampere, nor on it for MLA, gpt-oss, Gemma 4 or odd head sizes",
        "Choose a 16-bit kv_dtype, or a newer GPU.",
        "v1/attention/backends/triton_attn.py:517",
        _lacks_fp8_cache,
    ),
    Rule(
        "keeps the cache of DeepSeek-V4 only in FP8",
        "Set kv_dtype to fp8.",
        "models/deepseek_v4/attention.py:117",
        lambda s: s.model_is(*DEEPSEEK_V4) & ~s.fp8_cache & (s.vendor == "nvidia"),
    ),
    Rule(
        "refuses Gemma 2 and 3 in float16, where they overflow",
        "Use bf16, on a GPU from Ampere on.",
        "config/model.py",
        lambda s: s.float16 & s.model_is("gemma2", "gemma3"),
    ),
    sparse_mla_needs_hopper("v1/attention/backends/mla/flashmla_sparse.py"),
)

_CACHES = (
    disk_needs_host("v1/kv_offload/tiering/spec.py"),
    takes_turns(
        "has a router that picks attention ranks only if both pools have as many",
        "vllm-router's router_args.py",
        lambda s: s.attention_dp & s.prefills & ~(s.peer.attention_dp & (s.peer.tp == s.tp)),
    ),
)

RULES = _DISAGGREGATED + _SWITCHES + _PRECISIONS + _CACHES
