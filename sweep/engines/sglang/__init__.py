"""SGLang."""

from sweep.engines.routers import sglang_router
from sweep.engines.sglang import launch, reading, rules
from sweep.engines.spec import EngineSpec

SGLANG = EngineSpec(
    name="sglang",
    title="SGLang",
    marker="sglang",
    version=launch.VERSION,
    flags=launch.FLAGS,
    process=launch.process,
    router=sglang_router,
    image=launch.image,
    checked=f"Flags were checked with the argument parser of SGLang {launch.VERSION}.",
    reader=reading.READER,
    rules=rules.RULES,
    dispatch_tokens={"nvidia": rules.DEEPEP_TOKENS},
)
