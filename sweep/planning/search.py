"""Evaluate the candidate deployments, in stages that each keep what can still win.

1. Keep the layouts in which the model starts.
2. Aggregated serving: each of them with each feature and each `max_batched_tokens`.
3. Disaggregated serving: pick a few prefill layouts, put each before every decode layout at
   matched rates, and give the best pairs whole numbers of workers.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from sweep.deploy.capacity import AT_REST
from sweep.formulas.codes import Status
from sweep.grids.support import as_started
from sweep.planning.candidates import MAX_BATCHED_TOKENS
from sweep.planning.searched import LAYOUT, PREFILL, SWITCHES, WORKERS
from sweep.planning.space import Case, Space
from sweep.planning.workers import with_workers

MACHINE = ["place", "gpu", "engine"]
"""Candidates compete within these, so that every GPU and engine reaches the last stage."""

SCREENED_ABOVE, KEPT_BY_SCREEN = 5000, 3
KEPT_PREFILLS, KEPT_PAIRS = 2, 4


class Searched(NamedTuple):
    """What a search evaluated."""

    tried: pd.DataFrame  # whole deployments
    refused: pd.DataFrame  # layouts in which the model does not start

    def of_case(self, case: Case) -> "Searched":
        """The rows of one case."""
        return Searched(*(rows[rows["case"] == case.number] for rows in self))


def search(space: Space) -> Searched:
    """Run every stage."""
    options, machines = space.options, space.machines
    pools, refused = _starting(space, options.pools(machines))
    featured, servings = _without_ignored(space, options.with_features(pools)), _servings(space)

    parts = [_aggregated(space, featured, name) for name in servings if name != "disaggregated"]
    if "disaggregated" in servings:
        prefill_pools = pools
        if options.any_given([*PREFILL, *LAYOUT]) or space.base.uses("prefill_gpu"):
            prefill_pools, _ = _starting(space, options.pools(machines, "prefill_"), prefill=True)
        parts.append(_disaggregated(space, featured, prefill_pools))
    tried = pd.concat([part for part in parts if len(part)] or parts, ignore_index=True)
    return Searched(tried.fillna({"prefill_replicas_per_decode": 0}), refused)


def _servings(space: Space) -> list[str]:
    """Both modes, unless the user has described a prefill pool."""
    if space.options.any_given([*PREFILL, *WORKERS]) or "disaggregated" in space.base.traits:
        return space.options.of("serving", ["disaggregated"])
    return space.options.of("serving", ["continuous", "disaggregated"])


def _starting(
    space: Space, pools: pd.DataFrame, prefill: bool = False
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """At each place, the layouts that can serve one request, and those that cannot."""
    rows = space.places.merge(pools, how="cross")
    fewest_tokens = min(space.options.of("max_batched_tokens", MAX_BATCHED_TOKENS["aggregated"]))
    settings = AT_REST | {"serving": "continuous", "max_batched_tokens": fewest_tokens}
    settings["batch_size"] = np.nan  # At "max" it shares its traced program with the next stage.
    if prefill and space.base.uses("prefill_gpu"):
        settings["gpu"] = space.columns(rows)["prefill_gpu"]
    tried = space.evaluated(rows, **settings)
    starts = tried["status"] == Status.OK
    started = tried[starts]

    # Of layouts over the GPU budget only the smallest stay, to say what it would take.
    gpus = started["tp"] * started["pp"]
    over_budget = gpus > space.setting(started, "gpu_budget")
    smallest = gpus == gpus.groupby([started[name] for name in MACHINE]).transform("min")
    return started.loc[smallest | ~over_budget, rows.columns], tried[~starts]


def _without_ignored(space: Space, rows: pd.DataFrame) -> pd.DataFrame:
    """Less those with a switch that the search turned on, and that their engine would ignore."""
    if rows.empty:
        return rows
    ignored = np.zeros(len(rows), bool)
    for _, rule, where in as_started(space.columns(rows)).ignored:
        if rule.ignored not in space.options.given:
            ignored |= where
    return rows[~ignored]


def _aggregated(space: Space, layouts: pd.DataFrame, serving: str) -> pd.DataFrame:
    rows = space.options.with_max_batched_tokens(layouts, "aggregated")
    rows = rows.assign(serving=serving, **dict.fromkeys((*PREFILL, *WORKERS), np.nan))
    return space.evaluated(_screened(space, rows, ["tp", "max_batched_tokens"]))


def _disaggregated(space: Space, layouts: pd.DataFrame, pools: pd.DataFrame) -> pd.DataFrame:
    decoders = space.options.with_max_batched_tokens(layouts, "decode")
    decoders = decoders.assign(serving="disaggregated")
    pairs = decoders.merge(_best_prefills(space, pools, decoders), on=MACHINE)
    matched = space.evaluated(_screened(space, pairs, ["tp", *PREFILL]))

    # The cheapest per token go on too, since rounding to whole workers may favour them.
    orders = [["score", "cost_per_million_tokens"], ["cost_per_million_tokens"]]
    working = matched[_meets_slos(matched)]
    best = _leaders(space, working, orders, KEPT_PAIRS, _is_doubtful(space, working))
    if best.empty:
        return matched.assign(**dict.fromkeys(WORKERS, np.nan))
    best = best.assign(matched_ratio=best["prefill_replicas_per_decode"])
    return space.evaluated(with_workers(space, best))


def _best_prefills(space: Space, pools: pd.DataFrame, decoders: pd.DataFrame) -> pd.DataFrame:
    """The prefill layouts that take the fewest GPUs: for each request/s, and in whole replicas."""
    rows = space.options.with_max_batched_tokens(pools, "prefill")
    rows = rows.rename(columns={name.removeprefix("prefill_"): name for name in PREFILL})
    rows = rows[[*MACHINE, *PREFILL]].merge(_plainest(decoders), on=MACHINE)
    rows = space.evaluated(rows, tpot_limit=np.inf)
    if not _meets_slos(rows).any():  # One of each machine goes on, to explain why.
        return rows.sort_values("status").drop_duplicates(MACHINE)[[*MACHINE, *PREFILL]]
    rows = rows[_meets_slos(rows)]

    replica_gpus = rows["prefill_tp"] * rows["prefill_pp"]
    gpus_per_rate = replica_gpus * rows["prefill_replicas_per_decode"] / rows["request_throughput"]
    rate = np.nan_to_num(space.setting(rows, "request_rate"))
    replicas = np.maximum(np.ceil(gpus_per_rate * rate / replica_gpus), 1)
    rows = rows.assign(gpus_per_rate=gpus_per_rate, whole_gpus=replicas * replica_gpus)
    orders = [["gpus_per_rate"], ["whole_gpus", "gpus_per_rate"]]
    # An engine may refuse a pipeline beside the best decode pool, so the best without one stay.
    apart = _is_doubtful(space, rows) | (rows["prefill_pp"] > 1)
    return _leaders(space, rows, orders, KEPT_PREFILLS, apart)[[*MACHINE, *PREFILL]]


def _plainest(decoders: pd.DataFrame) -> pd.DataFrame:
    """For each machine, one decode layout to test prefill layouts with: plain, and wide."""
    extras = ["draft_tokens", *SWITCHES, "pp", "attention_dp"]
    ascending = [True for _ in extras] + [False, False]
    ordered = decoders.sort_values([*extras, "tp", "host_cache"], ascending=ascending)
    return ordered.drop_duplicates(MACHINE)


def _screened(space: Space, rows: pd.DataFrame, groups: list[str]) -> pd.DataFrame:
    """Of many rows with Poisson arrivals, those that lead their group in a closed loop.

    A closed loop is far quicker to evaluate. A machine on which nothing meets the SLOs keeps its
    nearest miss, to explain why.
    """
    if len(rows) <= SCREENED_ABOVE or not space.has_poisson_arrivals:
        return rows
    closed = space.evaluated(rows, arrivals="closed", percentile=np.nan)
    closed = closed.sort_values(["status", "score", "cost_per_million_tokens"])
    closed = closed[_meets_slos(closed) | ~closed.duplicated(MACHINE)]
    kept = _first(space, closed, groups, KEPT_BY_SCREEN, _is_doubtful(space, closed))
    return kept[rows.columns]


def _is_doubtful(space: Space, rows: pd.DataFrame) -> pd.Series:
    """Whether a row has more that was never measured than another of its machine. The two kinds
    compete apart, since a plan may leave such rows out."""
    doubts = pd.Series(space.doubts(rows), rows.index)
    return doubts > doubts.groupby([rows[name] for name in MACHINE]).transform("min")


def _meets_slos(rows: pd.DataFrame) -> pd.Series:
    return rows["status"].isin([Status.OK, Status.OVER_BUDGET])


def _first(
    space: Space, rows: pd.DataFrame, groups: list[str], count: int, doubtful: pd.Series
) -> pd.DataFrame:
    """For each machine, each group's first `count` rows. The doubtful ones compete apart. Unless
    the plan explores, the machine's first is enough to say what they might save."""
    doubtful = doubtful[rows.index]
    places = rows.groupby([*MACHINE, *groups, doubtful]).cumcount()
    if space.explore:
        return rows[places < count]
    is_first = rows.groupby([*MACHINE, doubtful]).cumcount() == 0
    return rows[is_first | (~doubtful & (places < count))]


def _leaders(
    space: Space, rows: pd.DataFrame, orders: list[list[str]], count: int, doubtful: pd.Series
) -> pd.DataFrame:
    """The rows that are among their machine's first in any of the orders."""
    leaders = pd.concat(_first(space, rows.sort_values(by), [], count, doubtful) for by in orders)
    return leaders[~leaders.index.duplicated()]
