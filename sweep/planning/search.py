"""Sweep the candidate deployments, in stages that each keep what can still win."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sweep.deploy.capacity import AT_REST
from sweep.execution.gather import predict_rows
from sweep.formulas.codes import Status
from sweep.grids.columns import Columns, as_column
from sweep.grids.grid import Grid
from sweep.inputs.errors import InputError
from sweep.inputs.variables import VARIABLES, computed
from sweep.planning.candidates import LAYOUT, PREFILL, SEARCHED, SWITCHES, WORKERS, Options, crossed
from sweep.results.selection import is_condition

FEW_ROWS, KEPT_CLOSED = 5000, 3
_PLAIN_TRAFFIC = {"arrivals": "closed", "percentile": np.nan}
_USABLE = [Status.OK, Status.OVER_BUDGET]
KEPT_PREFILLS, KEPT_SPLITS = 2, 4
"""For each GPU and engine."""
MAX_UNIT_GPUS = 32
"""Without a load or a budget, the two pools together stay within this many GPUs, unless one of
them has only a replica or two."""
MACHINE = ["place", "gpu", "engine"]
_UNSET = dict.fromkeys((*PREFILL, *WORKERS), np.nan)


class Search:
    """A table's rows are candidates. `place` is each one's point in the grid of all that is not
    searched, and `case` its combination of conditions."""

    def __init__(self, grid: Grid) -> None:
        self.options = Options(grid)
        rest = {name: values for name, values in grid.values.items() if name not in SEARCHED}
        stand_in = {"gpu": np.array(self.options.of("gpu", ["h100-sxm"])[0], object)}
        if any(name.startswith(("prefill_", "kv_transfer")) for name in rest):
            stand_in["serving"] = np.array("disaggregated", object)
        if (servings := self.options.of("serving", [])) == ["static"]:  # It changes the arrivals.
            stand_in["serving"] = np.array("static", object)
        self.grid = replace(grid, values=rest | stand_in, listed={})
        self.base = self.grid.columns
        if "static" in servings and "poisson" in self.base.names("arrivals"):
            raise InputError("serving: static batches have no random arrivals. Plan them alone.")
        self.conditions = [name for name in self.grid.sizes if is_condition(name)]
        shape = [n if name in self.conditions else 1 for name, n in self.grid.sizes.items()]
        cases = np.broadcast_to(
            np.arange(np.prod(shape, dtype=int)).reshape(shape), self.base.shape
        )
        every = self.base.listing(np.arange(self.grid.points))
        models = [
            self.base.definitions.models[name].architecture
            for name in np.broadcast_to(every["model"], every.shape)
        ]
        self.places = pd.DataFrame(
            {
                "place": np.arange(len(models)),
                "case": cases.ravel(),
                "draft_head": [model.draft_layers > 0 for model in models],
                "kv_heads": [
                    min((k[0].kv_heads for k in model.attention), default=99) for model in models
                ],
            }
        )
        # What a workload sets is fixed for that workload.
        by_workload = {name for table in grid.workloads.values() for name in table} & set(SEARCHED)
        self._fixed = {}
        for name in by_workload:
            own = [
                table.get(name)
                for table in map(grid.workloads.get, grid.values["workload"].flat)
                if table is not None
            ]
            along = [len(own) if dimension == "workload" else 1 for dimension in self.grid.sizes]
            self._fixed[name] = np.broadcast_to(
                np.array(own, object).reshape(along), self.base.shape
            ).ravel()
        self.refused = pd.DataFrame()

    def columns(self, rows: pd.DataFrame, **settings: Any) -> Columns:
        """The points that rows stand for."""
        names = [name for name in (*SEARCHED, "max_load", "max_batch_size") if name in rows]
        columns = self.base.listing(rows["place"].to_numpy())
        return columns.replace(**{n: as_column(n, rows[n]) for n in names} | settings)

    def setting(self, rows: pd.DataFrame, name: str) -> np.ndarray:
        """Each row's value of a parameter that is not searched."""
        return np.broadcast_to(self.base[name], self.base.shape).ravel()[rows["place"].to_numpy()]

    def evaluated(self, rows: pd.DataFrame, **settings: Any) -> pd.DataFrame:
        """Rows with their variables, and the `score` by which they rank: the lower the better."""
        rows = rows.reset_index(drop=True)
        for name, fixed in self._fixed.items():
            own = pd.Series(fixed[rows["place"]])
            rows[name] = own.fillna(rows[name]) if name in rows else own
        if rows.empty:
            return rows.assign(**dict.fromkeys([*VARIABLES, "score"], np.nan))
        columns = self.columns(rows, **settings)
        found = predict_rows(columns, computed(columns.traits))
        rows = rows.assign(**found)
        return rows.assign(score=score(rows, columns))

    def run(self) -> pd.DataFrame:
        """Every deployment that was worked out in full."""
        options, own = self.options, self.base.uses("price")
        machines = options.machines(self.base.names("price_list"), own)
        split_only = (
            bool({*PREFILL, *WORKERS} & options.given.keys()) or "split" in self.base.traits
        )
        servings = options.of("serving", ["continuous"] * (not split_only) + ["disaggregated"])
        pools = self._that_start(options.pools(machines))
        switched, parts = options.with_switches(pools), []
        for serving in [name for name in servings if name != "disaggregated"]:
            rows = options.with_budgets(switched, "continuous")
            parts.append(
                self._screened(rows.assign(serving=serving, **_UNSET), "max_batched_tokens")
            )
        if "disaggregated" in servings:
            if options.given.keys() & {*PREFILL, *LAYOUT} or self.base.uses("prefill_gpu"):
                pools = self._that_start(options.pools(machines, "prefill_"), prefill=True)
            parts.append(self._split(options.with_budgets(switched, "decode"), pools))
        tried = pd.concat([part for part in parts if len(part)] or parts, ignore_index=True)
        return tried.fillna({"prefill_replicas_per_decode": 0})

    def _screened(self, rows: pd.DataFrame, *apart: str) -> pd.DataFrame:
        """Random arrivals are slow to evaluate, so of many rows only those go on that lead their
        width and their values of `apart` in a closed loop."""
        if len(rows) > FEW_ROWS and "poisson" in self.base.names("arrivals"):
            closed = self.evaluated(rows, **_PLAIN_TRAFFIC)
            closed = closed.sort_values(["status", "score", "cost_per_million_tokens"])
            closed = closed[closed["status"].isin(_USABLE) | ~closed.duplicated(MACHINE)]
            rows = closed.groupby([*MACHINE, "tp", *apart]).head(KEPT_CLOSED)[rows.columns]
        return self.evaluated(rows)

    def _that_start(self, pools: pd.DataFrame, prefill: bool = False) -> pd.DataFrame:
        rows = self.places.merge(pools, how="cross")
        plain = AT_REST | {"serving": "continuous"}
        if prefill and self.base.uses("prefill_gpu"):
            plain["gpu"] = self.columns(rows)["prefill_gpu"]
        plain["max_batched_tokens"] = min(self.options.of("max_batched_tokens", [512]))
        tried = self.evaluated(rows, **plain)
        starts = tried["status"] == Status.OK
        if not prefill:
            self.refused = tried[~starts]
        tried = tried[starts]
        # Of layouts over the budget only the smallest stay, to say what it would take.
        gpus, budget = tried["tp"] * tried["pp"], self.setting(tried, "gpu_budget")
        smallest = gpus == gpus.groupby([tried[name] for name in MACHINE]).transform("min")
        return tried.loc[smallest | ~(gpus > budget), rows.columns]

    def _split(self, decoders: pd.DataFrame, pools: pd.DataFrame) -> pd.DataFrame:
        """The best prefill layouts behind every decode layout, then whole counts for the best."""
        rows = self.options.with_budgets(pools, "prefill")
        rows = rows.rename(columns={name.removeprefix("prefill_"): name for name in PREFILL})
        lean = decoders.sort_values(
            ["draft_tokens", *SWITCHES, "pp", "attention_dp", "tp"], ascending=[*[True] * 6, False]
        )
        rows = rows[[*MACHINE, *PREFILL]].merge(lean.drop_duplicates(MACHINE), on=MACHINE)
        rows = self.evaluated(rows.assign(serving="disaggregated"), tpot_limit=np.inf)
        rows = rows[rows["status"].isin(_USABLE)]
        gpus = rows["prefill_tp"] * rows["prefill_pp"]
        per_request = gpus * rows["prefill_replicas_per_decode"] / rows["request_throughput"]
        rate = np.nan_to_num(self.setting(rows, "request_rate"), nan=1e-9)
        rows = rows.assign(per_request=per_request, whole=np.ceil(per_request * rate / gpus) * gpus)
        ranked = [
            rows.sort_values(by).groupby(MACHINE).head(KEPT_PREFILLS)
            for by in ("per_request", ["whole", "per_request"])
        ]
        prefills = pd.concat(ranked)[[*MACHINE, *PREFILL]].drop_duplicates()

        matched = self._screened(
            decoders.merge(prefills, on=MACHINE).assign(serving="disaggregated"), *PREFILL
        )
        usable = matched[matched["status"].isin(_USABLE)]
        kept = [
            usable.sort_values(by).groupby(MACHINE).head(KEPT_SPLITS)
            for by in (["score", "cost_per_million_tokens"], "cost_per_million_tokens")
        ]
        chosen = pd.concat(kept)
        chosen = chosen[~chosen.index.duplicated()]
        return (
            self.evaluated(self._with_workers(chosen))
            if len(chosen)
            else matched.assign(**dict.fromkeys(WORKERS, np.nan))
        )

    def _with_workers(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Counts around those at which the rates match."""
        if set(WORKERS) <= self.options.given.keys():
            for name in WORKERS:
                rows = crossed(rows, name, self.options.given[name])
            return rows
        rows = crossed(crossed(rows, "more_decode", range(-2, 3)), "more_prefill", range(-3, 3))
        ratio, budget = rows["prefill_replicas_per_decode"], self.setting(rows, "gpu_budget")
        sizes = rows["tp"] * rows["pp"], rows["prefill_tp"] * rows["prefill_pp"]
        unsized = np.maximum(np.round(1 / ratio), 3).clip(upper=32)
        decoders = rows.get("replicas", pd.Series(np.nan, rows.index)).fillna(unsized)
        prefills = rows.get("prefill_replicas", pd.Series(np.nan, rows.index))

        def near(count: pd.Series, more: pd.Series) -> pd.Series:
            return np.maximum(count + more * np.maximum(np.round(count / 30), 1), 1)

        rows["decode_workers"] = near(decoders, rows["more_decode"])
        filling = np.floor((budget - rows["decode_workers"] * sizes[0]) / sizes[1])
        prefills = prefills.fillna(np.round(rows["decode_workers"] * ratio))
        rows["prefill_workers"] = near(prefills, rows["more_prefill"]).where(
            (rows["more_prefill"] < 2) | ~(filling >= 1), filling
        )
        for name in set(WORKERS) & self.options.given.keys():
            rows = crossed(rows, name, self.options.given[name])
        if "replicas" not in rows:
            gpus = (
                rows["decode_workers"] * rows["tp"] * rows["pp"]
                + rows["prefill_workers"] * rows["prefill_tp"] * rows["prefill_pp"]
            )
            rows = rows[(gpus <= MAX_UNIT_GPUS) | (rows[list(WORKERS)].min(axis=1) <= 2)]
        return rows.drop_duplicates(["place", *SEARCHED]).drop(
            columns=["more_decode", "more_prefill"]
        )


def goals(columns: Columns) -> np.ndarray:
    """The variable that ranks each point."""
    by_budget = np.where(
        columns["gpu_budget"] > 0, "fleet_request_throughput", "cost_per_million_tokens"
    )
    return np.broadcast_to(
        np.where(columns["request_rate"] > 0, "fleet_cost_per_hour", by_budget), columns.shape
    )


def score(rows: pd.DataFrame, columns: Columns) -> np.ndarray:
    """The goal as a cost. Deployments without a price come last, by their GPUs."""
    unpriced = {
        "fleet_cost_per_hour": rows.get("fleet_gpus"),
        "cost_per_million_tokens": 1 / rows["throughput_per_gpu"],
    }
    wanted, scores = goals(columns), np.full(len(rows), np.nan)
    for goal in set(wanted):
        values = rows[goal].astype(float)
        values = (
            values.fillna(1e15 * unpriced[goal].astype(float)) if goal in unpriced else 1 / values
        )
        scores = np.where(wanted == goal, values, scores)
    return scores
