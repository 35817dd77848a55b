"""The datasheet roofline: a bound that no real engine reaches. Its servers start as vLLM's."""

from dataclasses import replace

from sweep.engines.vllm import VLLM

IDEAL = replace(VLLM, name="ideal", title="ideal", is_real=False, splits_dense=True)
