"""Joint draws of the errors of several predictions, from which the odds between them follow.

Points err together as far as they lean on the same uncertain constants. All of them share the
user's machines and the model's family, and those of one set-up share the rest too.
"""

import zlib
from functools import lru_cache

import numpy as np
import pandas as pd

from sweep.engines.fitted import MODES, independent
from sweep.evidence.slopes import SLOPES
from sweep.grids.columns import Columns

DRAWS = 1000
DEVIATIONS_IN_A_BAR = 1.2816
"""A normal distribution has 80% of its mass within so many standard deviations."""
_SETUP = ("model", "engine", "gpu", "serving")
_LAYOUT = ("tp", "pp", "expert_parallel", "attention_dp", "draft_tokens")
"""Points of one set-up that agree in these also share the error that no constant has."""


def overestimates(columns: Columns, predicted: pd.DataFrame, apart: bool = False) -> np.ndarray:
    """By point and draw, the predicted throughput over the real one. `predicted` is from
    `slopes`. A point without an error bar is taken as certain. With `apart`, no two share the
    error that no constant has."""
    defined, slopes = columns.definitions, np.nan_to_num(predicted[SLOPES].to_numpy(float))
    table = pd.DataFrame(
        {name: np.broadcast_to(columns[name], columns.shape) for name in (*_SETUP, *_LAYOUT)}
    )
    logs, layouts = np.zeros((len(table), DRAWS), np.float32), table[list(_LAYOUT)].to_numpy()
    layouts = np.arange(len(table))[:, None] if apart else layouts
    for (model, engine, gpu, serving), rows in table.groupby(list(_SETUP)).indices.items():
        if not (basis := defined.engines[engine].basis):
            continue
        setup = defined.setup(gpu, model)
        shared = independent(basis.spreads.measurer) + basis.of_family(setup.family)
        own = basis.of_gpu(setup.gpu) + independent(basis.spreads.setup)
        own_root = np.linalg.cholesky(own + 1e-12 * np.eye(len(own)))
        noise = basis.noise[MODES[serving == "disaggregated"]]["throughput"]
        logs[rows] = (
            slopes[rows] @ np.sqrt(shared) @ _normal(len(own))
            + slopes[rows] @ own_root @ _normal(len(own), engine, gpu, serving)
            + noise * np.vstack([_normal(1, engine, gpu, serving, *each) for each in layouts[rows]])
        )
    # The bars are scaled on held-out runs, so each point's spread is taken from its own.
    spreads = np.log1p(predicted["throughput_error"].fillna(0).to_numpy()) / DEVIATIONS_IN_A_BAR
    return np.exp(logs * (spreads / np.maximum(logs.std(axis=1), 1e-12))[:, None])


@lru_cache(maxsize=1024)
def _normal(count: int, *names: object) -> np.ndarray:
    """The same names get the same draws, whatever else is on offer. They come in opposite pairs."""
    seed = zlib.crc32(" ".join(map(str, names)).encode())
    half = np.random.default_rng(seed).standard_normal((count, DRAWS // 2), np.float32)
    return np.hstack([half, -half])
