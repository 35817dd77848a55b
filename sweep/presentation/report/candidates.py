"""The points that a page needs in order to answer at any prices, and under any tighter SLOs."""

import math
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sweep.deploy.servers import servers
from sweep.deploy.shell import as_command
from sweep.evidence.error_bars import ERRORS
from sweep.evidence.variables import evidence_of
from sweep.execution.points import with_prefill_defaults
from sweep.formulas.codes import Bound
from sweep.grids.columns import Columns, complete
from sweep.grids.definitions import Definitions
from sweep.grids.grid import restored
from sweep.inputs.parameters import DISAGGREGATED_ONLY, LENGTHS, PARAMETERS
from sweep.presentation.wording import demand
from sweep.results import ranking, summary
from sweep.results.pareto import front_table
from sweep.results.ranking import GOAL_WORDS, WITHOUT_PRICE
from sweep.results.recorded import definitions_of
from sweep.results.selection import cases, configuration, dimensions, is_condition, label
from sweep.results.sources import DatasetSource

MAX_CASES, MAX_COMMANDS = 200, 1500
SHOWN = (
    *("ttft", "tpot", "throughput_per_gpu", "concurrency", "fleet_gpus", "limited_by"),
    "plan_rank",
)


def page_data(result: xr.Dataset, most: int) -> tuple[dict[str, Any], list[str]]:
    """The data for the page's script, with up to `most` points, and notes on what is left out."""
    conditions = [name for name in dimensions(result) if is_condition(name)]
    chosen: list[dict[str, Any]] = []
    parts: list[pd.DataFrame] = []
    notes, room = [], most
    for at in _by_priority(list(cases(result, MAX_CASES))) if ranking.goal(result) else ():
        points = result.isel(at)
        goal = _goal(points)
        rows = _front(points, goal)
        if len(rows) > room and parts:
            break
        if len(rows) > room:
            notes.append(
                f"It holds {most:,} of the {len(rows):,} points that could win, so its answer "
                "may be a little off."
            )
            rows = rows.sample(most, random_state=0)
        room -= len(rows)
        parts.append(rows.assign(case=len(chosen), **_prices(rows, goal)))
        chosen.append(_case(points, [at[name] for name in conditions], goal))
    if len(chosen) < (total := math.prod(result.sizes[name] for name in conditions)):
        notes.append(
            f"It holds {len(chosen):,} of the {total:,} sets of conditions. "
            "Write another page with --select for the others."
        )
    rows = pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()
    if rows.empty:
        return {}, notes
    definitions = definitions_of(result)
    rows["other_price"] = _prefill_prices(rows, definitions)
    used = {name: sorted({case["at"][i] for case in chosen}) for i, name in enumerate(conditions)}
    data: dict[str, Any] = {
        "conditions": [
            {
                "name": name,
                "options": [[i, label(name, result[name].values[i])] for i in used[name]],
            }
            for name in conditions
        ],
        "cases": chosen,
        "numbers": {
            n: _rounded(rows[n])
            for n in ("case", "own", "other", "price", "other_price", *SHOWN)
            if n in rows
        },
        "texts": _texts(rows, summary.described(result), definitions),
        "bounds": [bound.meaning for bound in Bound],
    }
    return data, notes


def _by_priority(places: list[dict[str, int]]) -> list[dict[str, int]]:
    """Of many, the middle one and then those nearest to it, since the last may find no room."""
    if len(places) <= summary.MAX_CASES:
        return places
    middle = places[len(places) // 2]
    return sorted(places, key=lambda at: sorted(abs(at[n] - middle[n]) for n in at))


def _goal(points: xr.Dataset) -> str:
    """The reader may give a price to a GPU that has none."""
    goal = ranking.goal(points) or ""
    return next((priced for priced, other in WITHOUT_PRICE.items() if goal == other), goal)


def _front(points: xr.Dataset, goal: str) -> pd.DataFrame:
    """Prices scale all of one GPU's points alike, so its front is the same at any price."""
    basis = WITHOUT_PRICE[goal] if WITHOUT_PRICE.get(goal) in points else goal
    names = [basis, "ttft", "tpot", "throughput_per_gpu"]
    by = ["gpu", *summary.priced_hardware(points)]
    if "prefill_gpu" in points.coords:  # The two pools' prices may move apart.
        by += ["prefill_gpu", "tp", "pp"]
        names.append("replicas" if "replicas" in points.data_vars else "throughput")
    objectives = {name: ranking.sign(name) for name in names if name in points}
    front = front_table(DatasetSource(points), objectives, by).drop_duplicates([*by, *objectives])
    if (listed := summary.planned_rows(points)).empty:
        return front
    return pd.concat([listed, front[front["plan_rank"].isna()]], ignore_index=True)


def _prices(rows: pd.DataFrame, goal: str) -> dict[str, Any]:
    """A priced goal is `own` times the GPU's price plus `other` times the prefill GPU's."""
    if goal not in WITHOUT_PRICE:
        return {"own": rows[goal], "other": 0.0}
    replica = rows["tp"] * rows["pp"]
    if WITHOUT_PRICE[goal] not in rows:
        return {"own": rows[goal] / rows["price"], "other": 0.0}
    if goal == "fleet_cost_per_hour":
        whole, share = (
            rows["fleet_gpus"],
            _decoders(rows) * replica / rows["fleet_gpus"],
        )
    else:
        whole, share = (
            1e6 / 3600 / rows["throughput_per_gpu"],
            replica / rows.get("gpu_count", np.nan),
        )
    share = share.fillna(1).where(_prefill_gpus(rows) != rows["gpu"], 1)
    return {"own": whole * share, "other": whole * (1 - share)}


def _decoders(rows: pd.DataFrame) -> pd.Series:
    """The decode replicas of each fleet, from the GPUs that any prefill pool leaves."""
    if "prefill_replicas" not in rows:
        return rows.get("replicas", np.nan)
    tp, pp = (rows.get(f"prefill_{name}", rows[name]).fillna(rows[name]) for name in ("tp", "pp"))
    prefill_gpus = rows["prefill_replicas"] * tp * pp
    return (rows["fleet_gpus"] - prefill_gpus) / (rows["tp"] * rows["pp"])


def _prefill_gpus(rows: pd.DataFrame) -> pd.Series:
    """The GPU that prefills: in aggregated serving, the one that decodes too."""
    prefills = with_prefill_defaults(rows).get("prefill_gpu", rows["gpu"])
    return prefills.where(rows["serving"] == "disaggregated", rows["gpu"])


def _prefill_prices(rows: pd.DataFrame, definitions: Definitions) -> pd.Series:
    gpus = _prefill_gpus(rows)
    lists = rows.get("price_list", pd.Series("on-demand", rows.index))
    prices = [definitions.gpus[gpu].price_on(name) for gpu, name in zip(gpus, lists, strict=True)]
    return pd.Series(prices, rows.index).where(gpus != rows["gpu"], rows["price"])


def _case(points: xr.Dataset, at: list[int], goal: str) -> dict[str, Any]:
    first = pd.Series({str(n): v.values.item(0) for n, v in points.coords.items()}, dtype=object)
    limits = {m: first[f"{m}_limit"] for m in ("ttft", "tpot")}
    return {
        "at": at,
        "aim": GOAL_WORDS[goal][0],
        "unit": GOAL_WORDS[goal][1],
        "priced": goal in WITHOUT_PRICE,
        "sign": ranking.sign(goal),
        "limits": {
            m: v if isinstance(v, float) and v < math.inf else None for m, v in limits.items()
        },
        "searched": summary.is_searched(points),
        "demand": demand(first),
    }


def _rounded(values: pd.Series) -> list[float | None]:
    return [float(f"{value:.6g}") if math.isfinite(value) else None for value in values.tolist()]


def _coded(values: Any) -> dict[str, list[Any]]:
    codes, different = pd.factorize(np.asarray(values, object))
    return {"codes": codes.tolist(), "values": list(different)}


def _columns(rows: pd.DataFrame, definitions: Definitions) -> Columns:
    sized = "replicas" in rows and rows["replicas"].dtype == np.float32  # It is the variable.
    given = {
        n: restored(n, rows[n].to_numpy())
        for n in PARAMETERS
        if n in rows and n not in ("slo", "peak_flops") and not (n == "replicas" and sized)
    }
    if "trace" in given:
        given |= {name: np.where(given["trace"] == "", given[name], np.nan) for name in LENGTHS}
    if "disaggregated" not in given["serving"]:
        given = {name: values for name, values in given.items() if name not in DISAGGREGATED_ONLY}
    given.pop("max_load")
    columns = complete(given, (len(rows),), definitions)
    return columns.replace(peak_flops=rows["peak_flops"], max_load=rows["max_load"])


def _bars(columns: Columns) -> dict[str, list[Any]]:
    """In whole per cent, so that many points share an entry."""
    bars = evidence_of(columns)[list(ERRORS)].astype(float).round(2)
    codes = bars.groupby(list(ERRORS), dropna=False, sort=False).ngroup()
    found = bars.drop_duplicates().to_dict("records")
    values = [{k: v for k, v in each.items() if not math.isnan(v)} for each in found]
    return {"codes": codes.tolist(), "values": values}


def _texts(rows: pd.DataFrame, names: list[str], definitions: Definitions) -> dict[str, Any]:
    def each_kind(keys: list[str], text: Any) -> dict[str, list[Any]]:
        codes = rows.groupby(keys, dropna=False, sort=False).ngroup()
        firsts = rows.loc[codes.drop_duplicates().index]
        return {"codes": codes.tolist(), "values": text(firsts)}

    shown = list(dict.fromkeys(["gpu", *names]))
    # Each GPU's best comes first, then its second best, and so on.
    rank = (rows["own"] + rows["other"]).groupby([rows["case"], rows["gpu"]]).rank(method="first")
    launched = rows.loc[rank.sort_values(kind="stable").index[:MAX_COMMANDS]]
    commands = pd.Series(map(as_command, servers(_columns(launched, definitions))), launched.index)
    return {
        "gpu": _coded(rows["gpu"]),
        "other_gpu": _coded(_prefill_gpus(rows)),
        "name": each_kind(
            [*shown, "serving"],
            lambda firsts: [configuration(r, shown) for r in firsts.to_dict("records")],
        ),
        "bars": _bars(_columns(rows, definitions)),
        "command": _coded(commands.reindex(rows.index, fill_value="")),
    }
