"""The datasheet roofline, with no overheads. Its servers start as vLLM's."""

from sweep.engines.spec import EngineSpec
from sweep.engines.vllm import VLLM

IDEAL = EngineSpec(
    name="ideal",
    title="ideal",
    marker="ideal",
    version=VLLM.version,
    flags=VLLM.flags,
    process=VLLM.process,
    router=VLLM.router,
    image=VLLM.image,
    checked=VLLM.checked,
    reader=VLLM.reader,
    is_real=False,
    offloads_copies=False,
)
