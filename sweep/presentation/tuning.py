"""The tables of `tune`."""

import math

import pandas as pd

from sweep.formulas.codes import Bound
from sweep.inputs.units import show_number
from sweep.planning.tuning.findings import gain_in_words
from sweep.results.labels import label

_FIGURES = {
    "ttft": "mean TTFT",
    "tpot": "mean TPOT",
    "throughput": "output tokens/s",
    "cache_tokens": "KV cache, tokens",
}


def comparison(figures: pd.DataFrame) -> pd.DataFrame:
    """The metrics beside their predictions."""

    def cell(name: str, value: float) -> str:
        return label(name, value) if name in ("ttft", "tpot") and value > 0 else show_number(value)

    return pd.DataFrame(
        {"a replica": title} | {kind: cell(name, v) for kind, v in figures.loc[name].items()}
        for name, title in _FIGURES.items()
        if figures.loc[name, "observed"] > 0
    )


def changes(rows: pd.DataFrame) -> pd.DataFrame:
    """Each with the load that it carries within the SLOs."""

    def gain(row: pd.Series) -> str:
        return "-" if math.isinf(row["load_gain"]) or not row["changes"] else gain_in_words(row)

    def bound(row: pd.Series) -> str:
        code = Bound(row["limited_by"])
        return "saturation" if code == Bound.MAX_LOAD else code.name.lower()

    return pd.DataFrame(
        {
            "requests/s": show_number(row["fleet_request_throughput"]),
            "gain": gain(row),
            "bound by": bound(row),
            "change": row["change"],
        }
        for _, row in rows.iterrows()
    )
