"""One self-contained HTML page about a saved result."""

from importlib import resources
from typing import Any

import jinja2
import pandas as pd
import xarray as xr

from sweep.analysis import summary
from sweep.analysis.selection import dimensions, label
from sweep.execution.recorded import record_of
from sweep.inputs.errors import listing
from sweep.inputs.parameters import PARAMETERS
from sweep.inputs.units import show
from sweep.presentation.advice import section
from sweep.presentation.caveats import caveats, ways_out

STATUS_WORDS = {
    "ok": "run and keep every limit",
    "invalid_parallelism": "split the model in a way that an engine would refuse",
    "context_too_long": "ask for more tokens than the model can hold",
    "weights_do_not_fit": "have too little memory for the model",
    "kv_cache_does_not_fit": "have too little memory for that many requests",
    "batch_too_large": "have more requests than the token budget allows",
    "ttft_limit_missed": "are too slow to the first token",
    "tpot_limit_missed": "are too slow between tokens",
    "over_budget": "need more GPUs than the budget",
}
MEANINGS = {
    "workload": "Named sets of the values below",
    "model": "The model that is served",
    "gpu": "The GPUs compared; with split pools, those that decode",
    "engine": "The serving software",
}
"""Where the parameter's own help speaks of how to type it."""


def render(result: xr.Dataset, name: str) -> str:
    """The page. It reads the result block by block, and nothing else."""
    record = record_of(result)
    cases, case_count = summary.chosen_cases(result)
    sections = [section(case, number < 3) for number, case in enumerate(cases)]
    counts = summary.status_counts(result)
    source = (
        resources.files("sweep.presentation").joinpath("report.html").read_text(encoding="utf-8")
    )
    return (
        jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
        .from_string(source)
        .render(
            title=result.attrs.get("title") or f"Serving {listing(record['models'], 3)}",
            name=name,
            version=result.attrs.get("sweep_version", ""),
            points=f"{sum(counts.values()):,}",
            counts=[(f"{count:,}", STATUS_WORDS[status]) for status, count in counts.items()],
            sections=sections,
            case_count=case_count,
            hints=ways_out(result, counts),
            caveats=caveats(result),
            assumptions=_assumptions(result, record),
            gpus=_gpus(result, record),
        )
    )


def _assumptions(result: xr.Dataset, record: dict[str, Any]) -> pd.DataFrame:
    stated = {
        *record["parameters"],
        *(name for table in record["workloads"].values() for name in table),
    }
    stated |= {
        "engine",
        "serving",
        "arrivals",
        "weight_dtype",
        "kv_dtype",
        "batch_size",
        "ttft_limit",
        "tpot_limit",
        "percentile",
    }
    rows = []
    for name in dict.fromkeys([*dimensions(result), *PARAMETERS]):
        if name in stated and name in result.coords:
            values = result[name].values.reshape(-1)
            if len(values) > 12 and values.dtype.kind in "if":
                low, high = label(name, values.min()), label(name, values.max())
                text = f"{len(values):,} values from {low} to {high}"
            else:
                labels = [label(name, value) for value in values]
                text = "; ".join(labels if len(set(labels)) > 1 else labels[:1])
            rows.append((name, text, MEANINGS.get(name) or PARAMETERS[name].help))
    return pd.DataFrame(rows, columns=["Parameter", "Value", "Meaning"])


def _gpus(result: xr.Dataset, record: dict[str, Any]) -> pd.DataFrame:
    own_price = "price" in record["parameters"] or any(
        "price" in w for w in record["workloads"].values()
    )
    own_price |= bool(summary.priced_hardware(result))
    rows = []
    for name, gpu in record["gpus"].items():
        price = f"{gpu['price']:.2f}" if "price" in gpu else "unknown"
        origin = (gpu.get("price_source", "-"), gpu.get("price_date", "-"))
        rows.append(
            (
                name,
                show(gpu["flops"]["bf16"], "FLOP/s"),
                show(gpu["memory_bandwidth"], "bytes/s"),
                f"{gpu['memory_capacity'] / 2**30:,.0f} GiB",
                *(("as swept or set", "given by the user", "-") if own_price else (price, *origin)),
            )
        )
    headings = [
        "GPU",
        "16-bit compute",
        "Bandwidth",
        "Memory",
        "USD per hour",
        "Price from",
        "Price date",
    ]
    return pd.DataFrame(rows, columns=headings)
