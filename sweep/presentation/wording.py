"""Tables of points as people read them."""

from typing import Any

import pandas as pd

from sweep.analysis.selection import label
from sweep.inputs.variables import VARIABLES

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


def with_flag_names(table: pd.DataFrame) -> pd.DataFrame:
    """The table with `status` and `limited_by` in words."""
    coded = [
        n
        for n in table.columns
        if n in VARIABLES and VARIABLES[n].flags and table[n].dtype.kind in "iu"
    ]
    return table.assign(
        **{name: table[name].map(dict(enumerate(VARIABLES[name].flags))) for name in coded}
    )


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """Every cell as text with its unit, under plain headings."""

    def cell(name: str, row: dict[Any, Any]) -> str:
        if row[name] is None or (
            name.startswith("prefill_")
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
