"""In aiconfigurator's environment, print its fastest calls' points per CPU-second as JSON."""

import json
import logging
import random
import time
from collections.abc import Callable

from aiconfigurator.sdk import config, models, perf_database
from aiconfigurator.sdk.backends.factory import get_backend
from aiconfigurator.sdk.inference_session import InferenceSession
from aiconfigurator_core.sdk import EngineHandle

MODEL, SYSTEM, BACKEND = "nvidia/Llama-3.1-70B-Instruct-FP8", "h100_sxm", "trtllm"
TPS = (1, 2, 4, 8)
BATCHES = (256, 32)
"""Our range, and a smaller one on which it is several times quicker. The better one counts."""

Call = Callable[[int, int, int], object]


def static(tp: int) -> Call:
    """Prefill plus decode, through the compiled engine."""
    handle = EngineHandle.compile(MODEL, SYSTEM, BACKEND, tp_size=tp)
    return lambda batch, prompt, output: (
        handle.predict_prefill_latency(batch, prompt),
        handle.predict_decode_latency(batch, prompt + output // 2),
    )


def continuous(tp: int) -> Call:
    """Aggregated serving, on a session that is reused."""
    version = perf_database.get_latest_database_version(SYSTEM, BACKEND)
    model = models.get_model(MODEL, config.ModelConfig(tp_size=tp), BACKEND)
    session = InferenceSession(
        model, perf_database.get_database(SYSTEM, BACKEND, version), get_backend(BACKEND)
    )
    return lambda batch, prompt, output: session.run_agg(
        config.RuntimeConfig(batch_size=batch, isl=prompt, osl=output), ctx_tokens=8192
    )


def rate(calls: list[Call], count: int, shapes: random.Random) -> float:
    """The best of several rounds. Every call has fresh shapes, since aiconfigurator caches."""
    best = 0.0
    for most in BATCHES * 4:
        points = [
            (shapes.randint(1, most), shapes.randint(128, 4088), shapes.randint(16, 1996))
            for _ in range(count)
        ]
        start = time.process_time()
        for call in calls:
            for point in points:
                call(*point)
        best = max(best, count * len(calls) / (time.process_time() - start))
    return best


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    shapes = random.Random(0)
    rates = {
        mode.__name__: rate([mode(tp) for tp in TPS], count, shapes)
        for mode, count in ((static, 2000), (continuous, 300))
    }
    print(json.dumps(rates))
