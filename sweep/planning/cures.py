"""When no deployment works: the changes with which one does."""

import math
from typing import Any

import numpy as np
import pandas as pd

from sweep.formulas.codes import RUNNING, Status
from sweep.inputs.traffic.slos import SLO_KEYS
from sweep.planning import wording
from sweep.planning.changes import QUALITY, Change, outcomes, smaller_cache, smaller_weights
from sweep.planning.obstacles import fitting_spread
from sweep.planning.space import Case, Space
from sweep.results.labels import label

LOOSER = (1, 1.1, 1.25, 1.5, 2, 3, 5, 10)
"""The factors on an SLO that are tried."""
LATE = (Status.TTFT_LIMIT_MISSED, Status.TPOT_LIMIT_MISSED)


def cures(space: Space, case: Case, tried: pd.DataFrame) -> str:
    """In words, from the rows that were tried."""
    running = tried[tried["status"].isin(RUNNING)]
    nearest = _nearest(space, running) if len(running) else tried[:1]
    point = space.columns(nearest) if len(nearest) else case.stand_in
    offers = _first_that_works(space, case, fitting_spread(point))
    if len(running):
        offers += _larger_budget(space, case) + _looser_slos(space, case, nearest)

    listed = space.asked.sizes
    weights, cache = smaller_weights(point, listed), smaller_cache(point, listed)
    smaller = _first_that_works(space, case, weights) + _first_that_works(space, case, cache)
    both = [one | other for one in weights for other in cache]
    smaller = smaller or _first_that_works(space, case, both)
    if not offers + smaller:
        return "No lower precision, looser SLO or larger budget helps on its own."
    return f"It works if you {'; or '.join(offers + smaller)}. {QUALITY if smaller else ''}".strip()


def _first_that_works(space: Space, case: Case, changes: list[Change], **kept: Any) -> list[str]:
    """In words, the first change with which a deployment passes the simulation; or nothing."""
    asked = case.stand_in.row()
    for change, outcome in zip(changes, outcomes(space, case, changes, **kept), strict=True):
        if len(passed := outcome.confirmed()):
            replaces_preset = asked["slo"] and "ttft_limit" in change
            said = {n: v for n, v in change.items() if v != asked[n] or replaces_preset}
            settings = " and ".join(f"{name} to {label(name, v)}" for name, v in said.items())
            instead = " in place of slo" if replaces_preset else ""
            return [f"set {settings} ({_result(outcome.space, passed)}){instead}"]
    return []


def _result(space: Space, row: pd.DataFrame) -> str:
    if space.case_of(row).is_sized:  # The fleet may have grown since it was priced.
        row = row.assign(fleet_cost_per_hour=row["score"].where(row["fleet_cost_per_hour"] >= 0))
    amount = wording.amount(row.iloc[0], space.case_of(row).goal)
    unmeasured = ", but extrapolated" if space.doubts(row).any() else ""
    return f"{wording.size(row.iloc[0])} for {amount}{unmeasured}"


def _nearest(space: Space, running: pd.DataFrame) -> pd.DataFrame:
    """The row that misses least. One that misses an SLO has the latencies of a single request."""
    budget = np.nan_to_num(space.setting(running, "gpu_budget"), nan=np.inf)
    excess = (running["ttft"] / space.setting(running, "ttft_limit")).clip(lower=1)
    excess *= (running["tpot"] / space.setting(running, "tpot_limit")).clip(lower=1)
    if "fleet_gpus" in running:
        excess *= (running["fleet_gpus"] / budget).where(running["status"] == Status.OVER_BUDGET, 1)
    too_wide = running["tp"] * running["pp"] > budget
    return running.iloc[np.lexsort((excess, too_wide))[:1]]


def _larger_budget(space: Space, case: Case) -> list[str]:
    if not case.stand_in.uses("gpu_budget"):
        return []
    # At one price for all GPUs, the cheapest fleet is the smallest.
    unbounded = {"gpu_budget": math.nan, "price": 1.0}
    (outcome,) = outcomes(space, case, [unbounded], gpu=sorted({gpu for gpu, _ in space.machines}))
    rows = outcome.confirmed() if case.goal == "fleet_cost_per_hour" else outcome.rows
    sizes = sorted(round(wording.gpus(row)) for _, row in rows.iterrows())
    return _first_that_works(space, case, [{"gpu_budget": size} for size in sizes[:1]])


def _looser_slos(space: Space, case: Case, nearest: pd.DataFrame) -> list[str]:
    """On the GPU of the nearest miss: the least change of one SLO, or else of both."""
    point, row = space.columns(nearest).row(), nearest.iloc[0]
    least = {f"{metric}_limit": point[f"{metric}_limit"] for metric in ("ttft", "tpot")}
    for name, limit in least.items():
        if row["status"] in LATE and (alone := row[name.removesuffix("_limit")]) > limit:
            least[name] = _rounded_up(1.01 * alone)
    preset = {name: point[name] for name in SLO_KEYS} if point["slo"] else {}
    factors = LOOSER if row["status"] in LATE else LOOSER[1:]
    for loosened in (["tpot_limit"], ["ttft_limit"], list(least)):
        changes = [
            preset | least | {name: _rounded_up(least[name] * factor) for name in loosened}
            for factor in factors
        ]
        if offers := _first_that_works(space, case, changes, gpu=row["gpu"]):
            return offers
    return []


def _rounded_up(value: float) -> float:
    """To the three digits that are printed."""
    if math.isinf(value):
        return value
    unit = 10.0 ** (math.floor(math.log10(value)) - 2)
    return float(f"{math.ceil(value / unit - 1e-6) * unit:.3g}")
