"""The traffic and the SLOs that a plan assumes where the user gives none."""

import math
from dataclasses import replace

import numpy as np

from sweep.grids.grid import Grid
from sweep.inputs.parameters import LENGTHS

DEFAULTS = {"input_tokens": 1024, "output_tokens": 256, "tpot_limit": 0.05}
TTFT_DEFAULT, PROMPT_TOKENS_PER_SECOND = 2.0, 4000
"""The default TTFT SLO, or for long prompts the time that they take at this rate."""

_GIVEN_BY = dict.fromkeys(LENGTHS, "trace") | dict.fromkeys(("ttft_limit", "tpot_limit"), "slo")


def with_defaults(grid: Grid, traced: bool) -> tuple[Grid, dict[str, float]]:
    """The grid with lengths and SLOs filled in, and the values that were assumed."""
    labels = np.ravel(grid.values.get("workload", []))
    tables = [grid.values | grid.workloads[label] for label in labels] or [grid.values]

    def any_has(name: str) -> bool:
        return any(name in table for table in tables)

    def is_given(name: str) -> bool:
        return all(name in table for table in tables) or any_has(_GIVEN_BY.get(name, name))

    traces = [grid.definitions.traces[n] for t in tables for n in np.ravel(t.get("trace", []))]
    prompts = [np.max(t.get("input_tokens", 0)) for t in tables] + [t.input_tokens for t in traces]
    ttft = max(TTFT_DEFAULT, float(math.ceil(max(prompts) / PROMPT_TOKENS_PER_SECOND)))
    defaults = DEFAULTS | {"ttft_limit": ttft}
    if traced and len(traces) == 1 and not any_has("gpu_budget") and traces[0].request_rate > 0:
        defaults["request_rate"] = round(traces[0].request_rate, 4)

    assumed = {name: value for name, value in defaults.items() if not is_given(name)}
    values = {name: np.array(float(value)) for name, value in assumed.items()} | grid.values
    if "percentile" in values and not any_has("arrivals"):
        values["arrivals"] = np.array("poisson", object)
    return replace(grid, values=values), assumed
