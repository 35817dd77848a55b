"""What kernels that were timed alone say of the constants."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from sweep.engines.constants import CONSTANTS
from sweep.inputs.gpus import gpu_catalog


class KernelTiming(NamedTuple):
    """A constant on one GPU."""

    gpu: str
    constant: str
    value: float


def kernel_timings(kernels: pd.DataFrame) -> list[KernelTiming]:
    """What kernels reach that are large enough to hide their launch."""
    found = []
    for name, timings in kernels.groupby("gpu"):
        gpu, seconds = gpu_catalog()[name], timings["latency_s"]
        compute = timings["flops"] / timings["dtype"].map(gpu.rate) / seconds
        attention = timings["flops"] / gpu.rate("bf16") / seconds
        memory = timings["bytes"] / gpu.memory_bandwidth / seconds
        gpus = timings["n_gpus"]
        link = timings["bytes"] * 2 * (gpus - 1) / gpus / gpu.link_bandwidth / seconds
        gemm, long = timings["op"] == "gemm", seconds > 1e-4
        big = gemm & long & (timings["m"] >= 1024)
        reduces = (timings["op"] == "allreduce") & (gpu.topology != "pcie")
        half = compute[big & (timings["dtype"] == "bf16")].median()
        fp8 = compute[big & (timings["dtype"] == "fp8")].median()
        typical_fp8 = CONSTANTS["narrow_compute"].typical
        half = fp8 / typical_fp8 if np.isnan(half) else half
        stream = memory[gemm & long & (timings["m"] <= 16)].median()
        figures = {
            "compute_efficiency": half,
            "narrow_compute": fp8 / half,
            "memory_efficiency": stream,
            "attention_compute": attention[long & (timings["op"] == "attention_prefill")].median()
            / half,
            "attention_memory": memory[long & (timings["op"] == "attention_decode")].median()
            / stream,
            "link_efficiency": link[reduces & long].median(),
            "collective_latency": seconds[
                reduces & (gpus == 2) & (timings["bytes"] < 1e5)
            ].median(),
        }
        found += [KernelTiming(str(name), *item) for item in figures.items() if item[1] > 0]
    return found
