"""Traffic and tables of points as people read them."""

from typing import Any

import numpy as np
import pandas as pd

from sweep.inputs.errors import listing
from sweep.inputs.parameters import HARDWARE
from sweep.results.export import with_flag_names
from sweep.results.labels import label, statistic

_WITH_UNITS = {
    "cost_per_million_tokens": "USD per 1M tokens",
    "fleet_cost_per_hour": "USD per hour",
    "throughput": "tokens/s",
    "throughput_per_gpu": "tokens/s per GPU",
    "request_throughput": "requests/s",
    "fleet_request_throughput": "fleet requests/s",
}
"""The headings that name a unit, which their cells then leave out."""
HEADINGS = _WITH_UNITS | {
    "prefill_replicas_per_decode": "prefill per decode",
    "concurrency": "in flight",
    "ttft": "TTFT",
    "tpot": "TPOT",
    "gpu": "GPU",
    "prefill_gpu": "prefill GPU",
    "fleet_gpus": "GPUs",
}


HARDWARE_WORDS = dict(
    zip(HARDWARE, ("compute", "memory bandwidth", "memory capacity", "link bandwidth"), strict=True)
)


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """Every cell as text with its unit, under plain headings."""

    def cell(name: str, row: dict[Any, Any]) -> str:
        if row[name] is None or (
            name.startswith(("prefill_", "decode_workers"))
            and "share" not in name
            and row.get("serving", "disaggregated") != "disaggregated"
        ):
            return "-"
        variable = name.removeprefix("measured_").removeprefix("predicted_")
        return label("" if name in _WITH_UNITS else variable, row[name])

    rows = with_flag_names(table).to_dict("records")
    return pd.DataFrame(
        {
            HEADINGS.get(n, n.replace("_", " ")): [cell(n, row) for row in rows]
            for n in table.columns
        }
    )


def stated_slos(row: pd.Series) -> dict[str, float]:
    """The finite ones, by metric."""
    limits = {metric: row[f"{metric}_limit"] for metric in ("ttft", "tpot")}
    return {m: limit for m, limit in limits.items() if isinstance(limit, float) and limit < np.inf}


def demand(row: pd.Series, with_slos: bool = True) -> str:
    """The traffic and the SLOs."""
    varying = row.get("input_cv", 0) > 0 or row.get("output_cv", 0) > 0
    lengths = f"{row['input_tokens']:,.0f} tokens in and {row['output_tokens']:,.0f} out"
    words = [
        f"Requests to {row['model']} have {lengths}{' on average' if varying else ', all alike'}."
    ]
    stated = [f"{m.upper()} {label(m, limit)}" for m, limit in stated_slos(row).items()]
    if stated and with_slos:
        words.append(f"SLOs on the {statistic(row['percentile'])}: {listing(stated)}.")
    if row.get("request_rate", 0) > 0:
        words.append(f"The load is {label('request_rate', row['request_rate'])}.")
    if row.get("users", 0) > 0:
        words.append(f"The load is {row['users']:,.0f} concurrent users.")
    if row.get("think_time", 0) > 0:
        words.append(f"Users think for {label('think_time', row['think_time'])} on average.")
    if row.get("prefix_hit_rate", 0) > 0:
        words.append(f"The prefix cache has {100 * row['prefix_hit_rate']:.3g}% of each prompt.")
    elif row.get("prefix_reuse", 0) > 0 and row.get("prefix_hit_rate") != 0:
        words.append(f"{row['prefix_reuse']:.0%} of each prompt was seen before.")
    return " ".join(words)
