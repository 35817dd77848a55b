"""When no deployment works: what stands in the way, and the least change that would do."""

import numpy as np
import pandas as pd

from sweep.deploy.capacity import longest_request
from sweep.formulas.codes import Status
from sweep.grids.columns import Columns
from sweep.grids.support import as_started
from sweep.planning.space import Space
from sweep.results.selection import label

CV_STEP = 0.05


def obstacle(space: Space, rows: pd.DataFrame, refused: pd.DataFrame) -> str:
    """For one case, from the deployments that start, or else from the layouts that do not."""
    if "verdict" in rows and rows["verdict"].notna().any():
        order = ["status", "fleet_gpus"] if "fleet_gpus" in rows else ["status", "score"]
        return str(rows.sort_values(order, ascending=[False, True])["verdict"].dropna().iloc[0])
    if len(rows) and (rows["status"] == Status.UNSUPPORTED).all():
        return _broken_rules(space, rows)
    if rows.empty or rows["tpot"].isna().all():
        return _none_starts(space, pd.concat([rows, refused]))

    cause = "Every deployment is too slow"
    point, cures = space.columns(rows.iloc[:1]).row(), []
    if len(over := rows[rows["status"] == Status.OVER_BUDGET]):
        least = over.loc[over["fleet_gpus"].idxmin()]
        cause = f"It takes {least['fleet_gpus']:,.0f} GPUs, which is over the GPU budget"
        cures.append(f"raise gpu_budget to {least['fleet_gpus']:,.0f} ({least['gpu']})")
    # A point that misses an SLO has the latencies of a single request.
    late = rows[rows["status"].isin([Status.TTFT_LIMIT_MISSED, Status.TPOT_LIMIT_MISSED])]
    late = late[~(late["gpu_count"] > point["gpu_budget"])]
    if len(late):
        excess = {m: (late[m] / point[f"{m}_limit"]).clip(lower=1) for m in ("ttft", "tpot")}
        nearest = late.loc[(excess["ttft"] * excess["tpot"]).idxmin()]
        limits = [
            f"{m}_limit to {label(m, float(nearest[m]) * 1.01)}"
            for m in excess
            if nearest[m] > point[f"{m}_limit"]
        ]
        cures.append(
            f"raise {' and '.join(limits)}, which {nearest['gpu']} meets at the lightest load"
        )
    return f"{cause}. The least change: {', or '.join(cures)}."


def _none_starts(space: Space, rows: pd.DataFrame) -> str:
    if rows.empty:
        return "No GPU is both priced and calibrated for that engine. Name the GPUs with gpu."
    statuses = set(rows["status"])
    if Status.CONTEXT_TOO_LONG in statuses:
        return _too_long(space.columns(rows.iloc[:1], serving="continuous"))
    short = rows[rows["status"].isin([Status.WEIGHTS_DO_NOT_FIT, Status.KV_CACHE_DOES_NOT_FIT])]
    if len(short):
        nearest = short.loc[(short["kv_capacity"] - short["kv_memory"]).idxmax()]
        lacking = label("kv_memory", float(max(nearest["kv_memory"] - nearest["kv_capacity"], 0)))
        return (
            f"It does not fit in memory. The nearest layout, tp {nearest['tp']:.0f} and pp "
            f"{nearest['pp']:.0f} on {nearest['gpu']}, lacks at least {lacking} on each GPU. "
            f"{Status(nearest['status']).cure}"
        )
    if Status.UNSUPPORTED in statuses:
        return _broken_rules(space, rows)
    status = Status(min(statuses))
    return f"All layouts {status.meaning}. {status.cure}"


def _broken_rules(space: Space, rows: pd.DataFrame) -> str:
    """For each engine, the rule that refuses the most of them."""
    findings = as_started(space.columns(rows)).refusals
    findings.sort(key=lambda finding: np.broadcast_to(finding.where, len(rows)).sum())
    return " ".join({finding.engine.name: str(finding) for finding in findings}.values())


def _too_long(columns: Columns) -> str:
    point = columns.row()
    context, limit = (
        columns.definitions.models[point["model"]].architecture.context,
        "the model's context",
    )
    if point["max_context"] > context:
        return f"max_context exceeds {limit} of {context:,}. Lower it."
    if point["max_context"] > 0:
        context, limit = point["max_context"], "the max_context"
    cause = (
        f"The longest request, of {longest_request(columns)[0]:,.0f} tokens, exceeds {limit} "
        f"of {context:,.0f}."
    )
    spreads = np.arange(1, int(point["input_cv"] / CV_STEP + 1e-9) + 1) * CV_STEP
    if len(spreads) and not point["trace"]:
        tried = columns.listing(np.zeros(len(spreads), int)).replace(input_cv=spreads)
        if len(fitting := spreads[longest_request(tried) <= context]):
            return f"{cause} That is the 99.9th percentile: lower input_cv to {fitting[-1]:g}."
    return f"{cause} Shorten it."
