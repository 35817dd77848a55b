"""The page: its still parts, and the data and scripts that bring it to life."""

from typing import Any

import jinja2
import pandas as pd
import xarray as xr
from plotly.offline import get_plotlyjs

from sweep.formulas.codes import Status
from sweep.inputs.errors import listing
from sweep.inputs.gpus import LISTED_PRICE_SOURCE
from sweep.inputs.models.config import SIZE
from sweep.inputs.parameters import PARAMETERS
from sweep.inputs.units import show, show_number
from sweep.presentation.advice import section
from sweep.presentation.caveats import caveats, ways_out
from sweep.presentation.report.data import packed_data
from sweep.results import summary
from sweep.results.labels import label
from sweep.results.prices import unpriced_warnings
from sweep.results.recorded import check_whole, config_keys, definitions_of, record_of
from sweep.results.selection import dimensions

MAX_BYTES = 9_800_000
MEANINGS = {
    "workload": "Named sets of the values below",
    "model": "The model that is served",
    "gpu": "The GPUs compared; in disaggregated serving, those that decode",
    "engine": "The serving software",
}
"""Where the parameter's own help speaks of how to type it."""


def render(result: xr.Dataset, name: str) -> str:
    """The page. It reads the result block by block."""
    counts = summary.status_counts(result)
    check_whole(result)
    record, (cases, case_count) = record_of(result), summary.chosen_cases(result)
    sections = [section(case, number == 0) for number, case in enumerate(cases)]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sweep.presentation.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    models = dict.fromkeys(result["model"].values.flat)
    fields = {
        "title": result.attrs.get("title") or f"Serving {listing(models, 3)}",
        "name": name,
        "version": result.attrs.get("sweep_version", ""),
        "points": f"{sum(counts.values()):,}",
        "counts": [(f"{n:,}", Status[status.upper()].meaning) for status, n in counts.items()],
        "sections": sections,
        "case_count": case_count,
        "hints": ways_out(result, counts),
        "caveats": caveats(result),
        # The scripts say these anew after every edit.
        "superseded": [*unpriced_warnings(result), "ttft_limit", "tpot_limit", "slo", "price"],
        "assumptions": _assumptions(result, record),
        "gpus": _gpus(result, record),
        "plotly": get_plotlyjs(),
    }
    template = environment.get_template("page.html")
    room = MAX_BYTES - len(template.render(fields, packed=" ").encode())
    return template.render(fields, packed=packed_data(result, room))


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
    if result["draft_tokens"].any():
        stated |= {"draft_tokens", "acceptance_rate"}
    rows = []
    for name in dict.fromkeys([*dimensions(result), *PARAMETERS, *config_keys(result)]):
        if name in stated and name in result.coords:
            values = pd.unique(result[name].values.reshape(-1))
            if len(values) > 12 and values.dtype.kind in "if":
                low, high = label(name, values.min()), label(name, values.max())
                text = f"{len(values):,} values from {low} to {high}"
            else:
                labels = [label(name, value) for value in values]
                text = (
                    listing(dict.fromkeys(labels), 50)
                    if result[name].dtype.kind in "UO"
                    else "; ".join(labels)
                )
            rows.append((name, text, MEANINGS.get(name) or PARAMETERS.get(name, SIZE).help))
    return pd.DataFrame(rows, columns=["Parameter", "Value", "Meaning"])


def _gpus(result: xr.Dataset, record: dict[str, Any]) -> pd.DataFrame:
    own_price = "price" in record["parameters"] or any(
        "price" in w for w in record["workloads"].values()
    )
    own_price |= bool(summary.priced_hardware(result))
    defined, rows = definitions_of(result), []
    names = {
        str(n)
        for side in ("gpu", "prefill_gpu")
        if side in result.coords
        for n in result[side].values.flat
    }
    lists = (
        list(dict.fromkeys(result["price_list"].values.flat))
        if "price_list" in result.coords
        else ["on-demand"]
    )
    for name, gpu in ((name, gpu) for name, gpu in defined.gpus.items() if name in names):
        prices = "; ".join(show_number(gpu.price_on(each)) for each in lists)
        origins = [
            f"{gpu.price_source} {gpu.price_date}"
            if each == "on-demand" or gpu.price == gpu.price_on(each)
            else LISTED_PRICE_SOURCE
            for each in lists
        ]
        rows.append(
            (
                name,
                show(gpu.flops["bf16"], "FLOP/s"),
                show(gpu.memory_bandwidth, "bytes/s"),
                f"{gpu.memory_capacity / 2**30:,.0f} GiB",
                *(
                    ("as swept or set", "given by the user")
                    if own_price
                    else (prices, "; ".join(origins))
                ),
            )
        )
    headings = [
        "GPU",
        "16-bit compute",
        "Bandwidth",
        "Memory",
        "Listed USD per hour",
        "Price from",
    ]
    return pd.DataFrame(rows, columns=headings)
