"""The engines, by name. A new one is a module, a profile, and an entry here."""

from dataclasses import replace

from sweep.engines.ideal import IDEAL
from sweep.engines.sglang import SGLANG
from sweep.engines.spec import EngineSpec
from sweep.engines.trtllm import TRTLLM
from sweep.engines.vllm import VLLM

ENGINES = {spec.name: spec for spec in (VLLM, SGLANG, TRTLLM, IDEAL)}
REAL_ENGINES = {name: spec for name, spec in ENGINES.items() if spec.is_real}


def engine_spec(name: str) -> EngineSpec:
    """A user's profile may be of another engine. That has no rules, and starts as vLLM does."""
    return ENGINES.get(name) or replace(IDEAL, name=name, title=name, is_real=True)


def engine_in(text: object) -> str | None:
    """The engine that a benchmark file's name of a back end or framework stands for."""
    return next(
        (name for name, spec in REAL_ENGINES.items() if spec.marker in str(text).lower()), None
    )
