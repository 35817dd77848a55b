"""Settings that several tests share."""

from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
LLAMA = {"model": "llama-3.1-70b", "weight_dtype": "fp8", "kv_dtype": "fp8"}
POINT = LLAMA | {"gpu": "h200-sxm", "input_tokens": 1024, "output_tokens": 256}
FLAGS = "--model llama-3.1-70b --weight-dtype fp8 --input-tokens 1024 --output-tokens 256"
MODELS = ("llama-3.1-8b", "llama-3.1-70b", "qwen3-30b-a3b", "gpt-oss-120b", "deepseek-v3.2")
MODELS += ("qwen3-next-80b-a3b", "llama-4-maverick", "nemotron-3-nano-30b-a3b")


def random_rows(count, seed, **choices):
    """Seeded points over many models, GPUs, layouts and lengths."""
    random = np.random.default_rng(seed)
    options = {
        "model": MODELS,
        "gpu": ("h100-sxm", "h200-sxm", "b200", "mi300x", "l40s", "tpu-v6e"),
        "engine": ("vllm", "sglang", "trtllm", "ideal"),
        "weight_dtype": ("auto", "fp8", "nvfp4"),
        "tp": (1, 2, 4, 8, 16),
        "pp": (1, 1, 2),
        "expert_parallel": (False, False, True),
        "attention_dp": (False, False, True),
        "input_tokens": (1, 100, 1000, 9000),
        "output_tokens": (1, 2, 64, 900),
        "prefix_hit_rate": (0, 0, 0.5, 1),
        "draft_tokens": (0, 0, 3),
    } | choices
    return [
        {name: values[random.integers(len(values))] for name, values in options.items()}
        for _ in range(count)
    ]


def read_zeroed(path):
    """A table whose empty numbers are 0."""
    table = pd.read_csv(path)
    return table.fillna(dict.fromkeys(table.select_dtypes("number"), 0))


def status(dataset):
    """A one-point result's status in words."""
    return dataset.status.flag_meanings.split()[dataset.status.item()]


def engine(**constants):
    """The file of a profile that has these constants, and is otherwise ideal."""
    limits = {"max_batch_size": 4096, "max_batched_tokens": 65536, "memory_utilization": 1}
    limits |= {"reserves_output": 0, "memory_reserve": 0}
    profile = {"format_version": 1, "engine": "vllm", "constants": constants, "limits": [limits]}
    Path("own.toml").write_text(tomli_w.dumps(profile))
    return "own.toml"
