"""The data of a page's scripts: its cases, and their points by column."""

import base64
import gzip
import itertools
import json
import math
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.colors import to_hex

from sweep.formulas.codes import Status
from sweep.formulas.serving.outcome import MILLION, SECONDS_PER_HOUR
from sweep.presentation.caveats import ways_out
from sweep.presentation.plots.style import gpu_style
from sweep.presentation.report import planned
from sweep.presentation.report.candidates import candidates, goal_of, thinned
from sweep.presentation.report.facts import MAX_EXACT, facts
from sweep.presentation.report.rows import columns_of
from sweep.presentation.wording import demand, stated_slos
from sweep.results import ranking, summary
from sweep.results.labels import in_words, is_percentile, label
from sweep.results.prices import COSTS, same_price_warnings
from sweep.results.ranking import GOAL_WORDS, WITHOUT_PRICE
from sweep.results.recorded import config_keys, definitions_of
from sweep.results.selection import dimensions, is_condition, values_at

MAX_CASES = 200
LOG_STEP, LOG_OFFSET = 1e-4, 1_000_000


def packed_data(result: xr.Dataset, most_bytes: int) -> str:
    """As compressed JSON in base 64, in which no text of a user's can end the script element. It
    is empty for a result that has nothing to choose."""
    if not ranking.goal(result):
        return ""
    offered, definitions = _on_offer(result), definitions_of(result)
    places = [dict(zip(offered, at, strict=True)) for at in itertools.product(*offered.values())]
    cases = [result.isel(at) for at in places]
    rows, step = candidates(cases, definitions)
    if rows.empty:
        return ""
    choices = summary.described(result)
    rows = rows.sort_values(_smooth_order(rows, choices)).reset_index(drop=True)
    table = facts(rows, columns_of(rows, definitions, config_keys(result)), choices)
    by_case = _by_case(rows, cases)
    ranks = [_ranks(own, table, goal_of(cases[n])) for n, own in enumerate(by_case)]
    table = table.join(pd.concat(ranks))
    gpus = sorted({*table["gpu"], *table["other_gpu"]})
    data = {
        "conditions": {
            name: [label(name, result[name].values[i]) for i in indices]
            for name, indices in offered.items()
        },
        "allCases": math.prod(result.sizes[name] for name in offered),
        "cases": [
            _case(points, in_words(values_at(result, at)), is_empty=own.empty)
            for points, at, own in zip(cases, places, by_case, strict=True)
        ],
        "isPlan": "plan_rank" in result,
        "warnings": same_price_warnings(result) if ranking.goal(result) in COSTS else [],
        "colours": [[gpu, to_hex(gpu_style(gpu)["color"])] for gpu in gpus],
        "logs": {"step": LOG_STEP, "offset": LOG_OFFSET},
    }
    while True:
        columns = {str(name): _encoded(values) for name, values in table.items()}
        text = json.dumps(data | {"step": step, "columns": columns}, separators=(",", ":"))
        packed = base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()
        if len(packed) <= most_bytes:
            return packed
        kept, coarseness = thinned(rows, len(table) * 2 // 3)
        if len(kept) >= len(table):
            return packed
        table, step = table.loc[table.index.intersection(kept.index)], max(step, coarseness)


def _by_case(rows: pd.DataFrame, cases: list[xr.Dataset]) -> list[pd.DataFrame]:
    bounds = rows["case"].searchsorted(np.arange(len(cases) + 1))
    return [rows.iloc[start:stop] for start, stop in itertools.pairwise(bounds)]


def _on_offer(result: xr.Dataset) -> dict[str, list[int]]:
    """For each condition, the positions that the reader can pick. Every combination is a case."""
    counts = {name: result.sizes[name] for name in dimensions(result) if is_condition(name)}
    while math.prod(counts.values()) > MAX_CASES:
        longest = max(counts, key=lambda name: counts[name])
        counts[longest] = min(counts[longest] - 1, MAX_CASES)
    return {
        name: np.linspace(0, result.sizes[name] - 1, count).round().astype(int).tolist()
        for name, count in counts.items()
    }


def _smooth_order(rows: pd.DataFrame, choices: list[str]) -> list[str]:
    """Neighbours then differ little, which compresses well."""
    layout = [name for name in choices if name != "batch_size"]
    return list(dict.fromkeys(["case", "gpu", "is_rung", *layout, "concurrency"]))


def _ranks(rows: pd.DataFrame, table: pd.DataFrame, goal: str) -> pd.DataFrame:
    """For one case. A priced goal is `own` times the GPU's price plus `other` times the prefill
    GPU's, and rows rank by the goal with their `handicap`."""
    if rows.empty:
        return pd.DataFrame(columns=["own", "other", "handicap"], dtype=float)
    handicap = planned.handicaps(rows, goal) if "plan_rank" in rows else 1.0
    if goal not in WITHOUT_PRICE:
        return pd.DataFrame({"own": rows[goal], "other": 0.0, "handicap": handicap})
    fleet = table.loc[rows.index]
    decoding, prefilling = fleet.decoders * fleet.decode_gpus, fleet.prefills * fleet.prefill_gpus
    share = (prefilling / (decoding + prefilling)).where(fleet.other_gpu != fleet.gpu, 0)
    is_fleet = goal == "fleet_cost_per_hour"
    whole = (
        rows["fleet_gpus"] if is_fleet else MILLION / SECONDS_PER_HOUR / rows["throughput_per_gpu"]
    )
    return pd.DataFrame({"own": whole * (1 - share), "other": whole * share, "handicap": handicap})


def _case(points: xr.Dataset, title: str, is_empty: bool) -> dict[str, Any]:
    first = pd.Series({str(n): v.values.item(0) for n, v in points.coords.items()}, dtype=object)
    goal, percentile = goal_of(points), first["percentile"]
    return {
        "title": title,
        "goal": goal,
        "aim": GOAL_WORDS[goal][0],
        "unit": GOAL_WORDS[goal][1],
        "priced": goal in WITHOUT_PRICE,
        "sign": ranking.sign(goal),
        "limits": stated_slos(first),
        "percentile": percentile if is_percentile(percentile) else None,
        "isTraced": first["arrivals"] == "trace",
        "demand": demand(first, with_slos=False),
        "obstacle": _obstacle(points) if is_empty else "",
    }


def _obstacle(points: xr.Dataset) -> str:
    counts = summary.status_counts(points)
    if counts.pop("ok", 0) and "plan_rank" in points:
        return "The plan found none that passed its checks."
    causes = (f"{count:,} {Status[name.upper()].meaning}" for name, count in counts.items())
    return " ".join([f"Of those tried, {'; '.join(causes)}.", *ways_out(points, counts)])


def _encoded(column: pd.Series) -> dict[str, list[Any]]:
    """Whole numbers, as the changes from row to row. Each is the place of a row's value in `values`
    or, without that, its logarithm, rounded down to stay within an SLO. Zero is a blank."""
    codes, different = pd.factorize(column, sort=column.dtype.kind in "fib")
    if column.dtype.kind != "f" or len(different) <= MAX_EXACT or column.name == "batch":
        values = [float(f"{v:.7g}") if isinstance(v, float) else v for v in different.tolist()]
        return {"changes": np.diff(codes + 1, prepend=0).tolist(), "values": [None, *values]}
    logs = np.floor(np.log(column.astype(float).clip(1e-30)) / LOG_STEP) + LOG_OFFSET
    return {"changes": np.diff(logs.fillna(0).astype(int), prepend=0).tolist()}
