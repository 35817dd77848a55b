"""TensorRT-LLM."""

from sweep.engines.spec import EngineSpec
from sweep.engines.trtllm import launch, reading, rules

TRTLLM = EngineSpec(
    name="trtllm",
    title="TensorRT-LLM",
    marker="trt",
    version=launch.VERSION,
    flags=launch.FLAGS + launch.IN_FILE,
    process=launch.process,
    router=launch.router,
    image=launch.image,
    checked=f"Options follow the manual of TensorRT-LLM {launch.VERSION}; no parser has read them.",
    reader=reading.READER,
    rules=rules.RULES,
    only_vendor="nvidia",
    quantizes_on_load=False,
    offloads_copies=False,
)
