"""Goals, traffic and tables of points as people read them."""

from typing import Any

import numpy as np
import pandas as pd

from sweep.inputs.errors import listing
from sweep.inputs.parameters import HARDWARE
from sweep.results.export import with_flag_names
from sweep.results.selection import label

HEADINGS = {
    "cost_per_million_tokens": "USD per 1M tokens",
    "fleet_cost_per_hour": "USD per hour",
    "throughput": "tokens/s",
    "throughput_per_gpu": "tokens/s per GPU",
    "request_throughput": "requests/s",
    "fleet_request_throughput": "fleet requests/s",
    "prefill_replicas_per_decode": "prefill per decode",
    "concurrency": "in flight",
    "ttft": "TTFT",
    "tpot": "TPOT",
    "gpu": "GPU",
    "prefill_gpu": "prefill GPU",
    "fleet_gpus": "GPUs",
}
"""Those that name a unit stand for variables whose cells then leave it out."""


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
        in_heading = "/s" in HEADINGS.get(name, "") or "USD" in HEADINGS.get(name, "")
        return label(
            "" if in_heading else name.removeprefix("measured_").removeprefix("predicted_"),
            row[name],
        )

    rows = with_flag_names(table).to_dict("records")
    return pd.DataFrame(
        {
            HEADINGS.get(n, n.replace("_", " ")): [cell(n, row) for row in rows]
            for n in table.columns
        }
    )


def demand(row: pd.Series, with_slos: bool = True) -> str:
    """The traffic and the SLOs."""
    varying = row.get("input_cv", 0) > 0 or row.get("output_cv", 0) > 0
    lengths = f"{row['input_tokens']:,.0f} tokens in and {row['output_tokens']:,.0f} out"
    words = [
        f"Requests to {row['model']} have {lengths}{' on average' if varying else ', all alike'}."
    ]
    percentile = row["percentile"]
    statistic = f"p{percentile:g}" if isinstance(percentile, float) and percentile > 0 else "mean"
    limits = {m: row[f"{m}_limit"] for m in ("ttft", "tpot")}
    stated = [
        f"{m.upper()} {label(m, v)}"
        for m, v in limits.items()
        if isinstance(v, float) and v < np.inf
    ]
    if stated and with_slos:
        words.append(f"SLOs on the {statistic}: {listing(stated)}.")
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
