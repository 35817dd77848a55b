"""When no deployment works: what stands in the way."""

from typing import Any

import numpy as np
import pandas as pd

from sweep.deploy.capacity import longest_request
from sweep.formulas.codes import Status
from sweep.grids.columns import Columns
from sweep.grids.support import SHAPE, as_started
from sweep.planning.space import Space
from sweep.results.labels import label

CV_STEP = 0.05


def obstacle(space: Space, rows: pd.DataFrame, refused: pd.DataFrame) -> str:
    """For one case, from the deployments that start, or else from the layouts that do not."""
    if len(rows) and (rows["status"] == Status.UNSUPPORTED).all():
        return _broken_rules(space, rows)
    if rows.empty or rows["tpot"].isna().all():
        return _none_starts(space, pd.concat([rows, refused]))
    too_wide = rows["tp"] * rows["pp"] > space.setting(rows, "gpu_budget")
    if too_wide.all():
        return "It does not fit in the memory of so few GPUs."
    if (rows["status"] == Status.OVER_BUDGET).any():
        return "Every fleet that meets the SLOs is over the GPU budget."
    return "Every deployment is too slow."


def _none_starts(space: Space, rows: pd.DataFrame) -> str:
    if rows.empty:
        return "No GPU is both priced and calibrated for that engine. Name the GPUs with gpu."
    statuses = set(rows["status"])
    if Status.CONTEXT_TOO_LONG in statuses:
        return too_long(space.columns(rows.iloc[:1], serving="continuous"))
    short = rows[rows["status"].isin([Status.WEIGHTS_DO_NOT_FIT, Status.KV_CACHE_DOES_NOT_FIT])]
    if len(short):
        nearest = short.loc[(short["kv_capacity"] - short["kv_memory"]).idxmax()]
        lacking = label("kv_memory", float(max(nearest["kv_memory"] - nearest["kv_capacity"], 0)))
        return (
            f"It does not fit in memory. The nearest layout, tp {nearest['tp']:.0f} and pp "
            f"{nearest['pp']:.0f} on {nearest['gpu']}, lacks at least {lacking} on each GPU."
        )
    if Status.UNSUPPORTED in statuses:
        return _broken_rules(space, rows)
    status = Status(min(statuses))
    return f"All layouts {status.meaning}. {status.cure}"


def _broken_rules(space: Space, rows: pd.DataFrame) -> str:
    """For each engine, the rule that refuses the most of them."""
    findings = as_started(space.columns(rows)).refusals
    findings = [each for each in findings if each.subject == SHAPE] or findings
    findings.sort(key=lambda finding: np.broadcast_to(finding.where, len(rows)).sum())
    return " ".join({finding.subject: str(finding) for finding in findings}.values())


def _context(columns: Columns) -> tuple[float, str]:
    """The longest request that a point accepts, and what sets that."""
    point = columns.row()
    context = columns.definitions.models[point["model"]].architecture.context
    if 0 < point["max_context"] <= context:
        return point["max_context"], "the max_context"
    return context, "the model's context"


def too_long(columns: Columns) -> str:
    """In words, why one point's requests do not fit its context."""
    context, limit = _context(columns)
    if columns.row()["max_context"] > context:
        return f"max_context exceeds {limit} of {context:,}. Lower it."
    longest = longest_request(columns)[0]
    return f"The longest request, of {longest:,.0f} tokens, exceeds {limit} of {context:,.0f}."


def fitting_spread(columns: Columns) -> list[dict[str, Any]]:
    """For a point whose longest prompts are too long, the most `input_cv` at which they are not."""
    point, (context, _) = columns.row(), _context(columns)
    spreads = np.arange(1, int(point["input_cv"] / CV_STEP + 1e-9) + 1) * CV_STEP
    if point["trace"] or not len(spreads) or longest_request(columns)[0] <= context:
        return []
    tried = columns.repeated(len(spreads)).replace(input_cv=spreads)
    fitting = spreads[longest_request(tried) <= context]
    return [{"input_cv": round(float(spread), 2)} for spread in fitting[-1:]]
