"""Hold the fit to this: for one user of one engine, a vendor's faster GPU is never slower.

Each generation has its own efficiencies, which could undo a small lead on paper. Where they do, the
two times are expanded in the constants, and the fit goes on with their order as a constraint.
"""

from collections.abc import Iterator
from itertools import permutations, product

import numpy as np
import pandas as pd

from fitting.hierarchy import Hierarchy, groups_of
from fitting.profiles import profiles
from sweep.calibration.least_squares import Posterior, Reading
from sweep.calibration.logs import log_constants
from sweep.calibration.residuals import HIGH, LOW, NOISE, Residuals
from sweep.engines.registry import REAL_ENGINES
from sweep.execution.gather import predict_rows
from sweep.grids.columns import Columns
from sweep.grids.tables import table_columns
from sweep.inputs.gpus import GpuSpec, gpu_catalog

# fmt: off
MODELS = (
    "llama-3.1-8b", "llama-3.1-70b", "qwen3-32b", "qwen3-30b-a3b", "qwen3.5-397b-a17b",
    "gpt-oss-120b", "deepseek-r1", "deepseek-v4-pro", "kimi-k2.5", "glm-4.5", "glm-5",
    "minimax-m2.5", "minimax-m3",
)
# fmt: on
"""Of the families with the most runs, since those have the strongest factors."""
CASES = {
    "engine": REAL_ENGINES,
    "model": MODELS,
    "weight_dtype": ("bf16", "auto"),
    "tp": (1, 2, 8),
    "input_tokens": (128, 2048),
}
ONE_USER = {"batch_size": 1, "output_tokens": 128, "capacity_scale": 200, "scale_up_domain": 8}
LEAD = 1.15
"""Across generations, a GPU counts as faster if it leads by this factor in every figure."""
MARGIN, MARGIN_NOISE = 0.01, 0.002
MAX_ROUNDS = 8
SETTLED = 2e-5
"""This fit is made once and shipped, so it goes on for longer than a fold's."""


def fit_in_order(hierarchy: Hierarchy, rows: np.ndarray) -> Posterior:
    """The fit to some runs, with as many constraints as it takes."""
    points = pd.DataFrame(product(*CASES.values(), gpu_catalog()), columns=[*CASES, "gpu"])
    columns, found = table_columns(points, ONE_USER)[0], hierarchy.fit(rows)
    constraints: list[Reading] = []
    for _ in range(MAX_ROUNDS):
        columns = columns.with_engines(profiles(hierarchy, rows, found))
        if (wrong := _out_of_order(points, columns)).empty:
            return found
        constraints += _constraints(hierarchy, found, columns, wrong)
        found = hierarchy.fit(rows, near=found.unknowns, known=constraints, settled=SETTLED)
    raise SystemExit(f"Faster GPUs are still slower. Narrow the generations' priors.\n{wrong}")


def _is_faster(one: GpuSpec, other: GpuSpec) -> bool:
    rates = all(one.rate(dtype) >= LEAD * other.rate(dtype) for dtype in ("bf16", "fp8", "fp4"))
    links = other.topology in (one.topology, "pcie") and one.link_bandwidth >= other.link_bandwidth
    return rates and links and one.memory_bandwidth >= LEAD * other.memory_bandwidth


def _out_of_order(points: pd.DataFrame, columns: Columns) -> pd.DataFrame:
    """Each metric of two points of a case in which the one with the faster GPU takes longer."""
    pairs = pd.DataFrame(
        (fast, slow, one.flops.keys() == other.flops.keys())
        for (fast, one), (slow, other) in permutations(gpu_catalog().items(), 2)
        if one.vendor == other.vendor and _is_faster(one, other)
    ).set_axis(["gpu_fast", "gpu_slow", "same_units"], axis=1)
    times = points.assign(**predict_rows(columns, ("ttft", "tpot"))).reset_index(names="row")
    times = times.melt([*points, "row"], ["ttft", "tpot"], "metric", "seconds")
    both = times.merge(times, on=[*CASES, "metric"], suffixes=("_fast", "_slow")).merge(pairs)
    # A GPU with units for a precision launches further kernels, to quantise the activations.
    comparable = both["same_units"] | (both["weight_dtype"] == "bf16")
    return both[comparable & (both["seconds_fast"] > 1.001 * both["seconds_slow"])]


def _constraints(
    hierarchy: Hierarchy, found: Posterior, columns: Columns, wrong: pd.DataFrame
) -> Iterator[Reading]:
    """ln(fast) - ln(slow) <= -MARGIN, to first order in the logarithms of the constants."""
    pairs = wrong.to_dict("records")
    listed = columns.listing(wrong[["row_fast", "row_slow"]].to_numpy().ravel())
    defined, groups, logs = listed.definitions, [], []
    for pair, gpu in product(pairs, ("gpu_fast", "gpu_slow")):
        setup = defined.setup(pair[gpu], pair["model"])
        traits = {"engine": pair["engine"], "family": setup.family}
        traits |= {"vendor": setup.gpu.vendor, "generation": setup.gpu.generation}
        groups.append(list(filter(hierarchy.has, groups_of(traits))))
        logs.append(log_constants(defined.engines[pair["engine"]].constants_for(setup)))
    unmeasured = pd.DataFrame(np.nan, range(len(logs)), [f"measured_{m}" for m in NOISE])
    slopes = np.nan_to_num(Residuals(unmeasured, listed).predicted(np.array(logs))[1])
    slopes *= ((logs > LOW) & (logs < HIGH))[:, None]

    for number, pair in enumerate(pairs):
        fast, slow, metric = 2 * number, 2 * number + 1, list(NOISE).index(pair["metric"])
        terms = [(groups[fast], slopes[fast, metric]), (groups[slow], -slopes[slow, metric])]
        now = sum(weights @ found.logs(factors) for factors, weights in terms)
        excess = np.log(pair["seconds_fast"] / pair["seconds_slow"]) + MARGIN
        yield Reading(terms, now - excess, MARGIN_NOISE, at_most=True)
