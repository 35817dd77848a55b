"""vLLM."""

from sweep.engines.routers import vllm_router
from sweep.engines.spec import EngineSpec
from sweep.engines.vllm import launch, reading, rules

VLLM = EngineSpec(
    name="vllm",
    title="vLLM",
    marker="vllm",
    version=launch.VERSION,
    flags=launch.FLAGS,
    process=launch.process,
    router=vllm_router,
    image=launch.image,
    checked=f"Flags were checked with the argument parser of vLLM {launch.VERSION}.",
    reader=reading.READER,
    rules=rules.RULES,
    splits_dense=False,
    keeps_fixed_share=rules.keeps_fixed_share,
    fixed_share=0.92,
    highest_share=0.95,
)
