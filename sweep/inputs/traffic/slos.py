"""Named presets for latency SLOs."""

from functools import cache
from typing import Any

from sweep.inputs.files import shipped
from sweep.inputs.parameters import PARAMETERS
from sweep.inputs.values import read_value

SLO_KEYS = ("ttft_limit", "tpot_limit", "arrivals", "percentile")


@cache
def slo_catalog() -> dict[str, dict[str, Any]]:
    """Each preset's values of SLO_KEYS, by name."""
    return {
        name: {key: read_value(PARAMETERS[key], table[key]) for key in SLO_KEYS}
        for name, table in shipped("slos.toml").items()
    }
