"""What a page says of each point, whatever the prices."""

from typing import Any

import numpy as np
import pandas as pd

from sweep.evidence.coverage import EXTRAPOLATED, evidence_note, never_measured
from sweep.evidence.error_bars import ERRORS, interval
from sweep.evidence.notes import cautions
from sweep.evidence.variables import evidence_of
from sweep.execution.points import listed_prices
from sweep.formulas.codes import Bound
from sweep.grids.columns import Columns
from sweep.grids.support import as_started, worded
from sweep.inputs.parameters import HARDWARE
from sweep.planning import wording
from sweep.presentation.plans import varied_choices
from sweep.presentation.report.commands import commands
from sweep.presentation.report.rows import fleets, prefill_gpus
from sweep.presentation.wording import HARDWARE_WORDS
from sweep.results.labels import configuration
from sweep.results.summary import gains

MAX_EXACT = 20_000
"""Beyond so many points, a page keeps fewer digits."""
AS_THEY_ARE = ("case", "is_rung", "ttft", "tpot", "throughput_per_gpu", "concurrency", "price")


def facts(rows: pd.DataFrame, columns: Columns, choices: list[str]) -> pd.DataFrame:
    """For rows whose points are `columns`, and which differ in some `choices`."""
    fleet, engines = fleets(rows), columns.definitions.engines
    titles = {n: p.spec.title if p.spec.is_real else "an ideal engine" for n, p in engines.items()}
    # A plan has stored the bars of its rows, which are those at full load.
    trust = rows.filter(ERRORS).combine_first(evidence_of(columns))
    shares = pd.concat([trust[list(ERRORS)], rows.filter(like="compute_share")], axis=1)
    helps = gains(columns.replace(replicas=np.nan, users=np.nan, request_rate=np.nan))
    others = prefill_gpus(rows)
    other_prices = listed_prices(columns, others.to_numpy(object))
    found: dict[str, Any] = {
        "gpu": rows["gpu"],
        "other_gpu": others,
        "other_price": rows["price"].where(others == rows["gpu"], other_prices),
        "name": _names(rows, fleet, choices),
        "engine": rows["engine"].map(titles),
        "batch": np.broadcast_to(columns["batch_size"], len(rows)),
        "command": commands(columns),
        "bound": _bounds(rows),
        "helps": np.array([HARDWARE_WORDS[name] for name in HARDWARE])[helps.argmax(axis=0)],
        "gain": helps.max(axis=0).round(3),
        "evidence": _evidence(columns, trust["evidence"].to_numpy()),
        "is_extrapolated": trust["evidence"] == EXTRAPOLATED,
        "notes": np.broadcast_to(_notes(rows, columns), len(rows)),
        **_fleet_range(rows, fleet, trust["throughput_error"]),
    }
    digits = 4 if len(rows) <= MAX_EXACT else 2
    kept = rows.filter([*AS_THEY_ARE, "fleet_gpus", "confirmed"])
    return pd.concat([kept, fleet, shares.astype(float).round(digits)], axis=1).assign(**found)


def _bounds(rows: pd.DataFrame) -> pd.Series:
    """What keeps each row's load from growing, in words."""
    codes = rows.reindex(columns=["limited_by"], fill_value=0)["limited_by"].fillna(0)
    words = codes.map({int(bound): bound.meaning for bound in Bound})
    words = words.mask(rows["is_rung"], "tighter SLOs than those that were computed first")
    return words.mask(rows["arrivals"] == "trace", "the trace's bursts")


def _names(rows: pd.DataFrame, fleet: pd.DataFrame, choices: list[str]) -> np.ndarray:
    """As the terminal has them, without the GPU."""
    shown = [name for name in choices if name != "gpu"]
    if "plan_rank" in rows:
        others = varied_choices(rows.drop(columns="max_batch_size", errors="ignore"))
        rows = rows.assign(prefill_workers=fleet["prefills"], decode_workers=fleet["decoders"])
        shown += ["prefill_workers", "decode_workers"]
    kinds = rows.groupby(list({*shown, "serving"}), dropna=False, sort=False).ngroup()
    names = [
        wording.layout(row, others) if "plan_rank" in rows else configuration(row, shown)
        for row in rows.loc[kinds.drop_duplicates().index].to_dict("records")
    ]
    return np.array(names, object)[kinds]


def _evidence(columns: Columns, levels: np.ndarray) -> np.ndarray:
    """In words. One point stands for all that have its set-up and lack the same measurements."""
    keys = {name: columns[name] for name in ("engine", "gpu")} | {"model": columns.setup_models}
    table = pd.DataFrame(
        {
            name: np.broadcast_to(v, len(levels))
            for name, v in (keys | never_measured(columns)).items()
        }
    )
    kinds = table.groupby([*table, levels], sort=False).ngroup()
    firsts = kinds.drop_duplicates().index
    return np.array([evidence_note(columns.listing(np.array([n]))) for n in firsts], object)[kinds]


def _notes(rows: pd.DataFrame, columns: Columns) -> np.ndarray:
    ignored = [np.where(each.where, str(each), "") for each in as_started(columns).ignored]
    variables = {str(name): rows[name].to_numpy() for name in rows}
    notes = [*cautions(columns, variables), *ignored]
    return worded(lambda *each: "\n".join(dict.fromkeys(filter(None, each))), *notes)


def _fleet_range(rows: pd.DataFrame, fleet: pd.DataFrame, error: pd.Series) -> dict[str, Any]:
    """The 80% interval of the GPUs that the load takes, in whole replicas. A plan has its own."""
    if "utilization" not in rows:
        return {}
    gpus, each = rows["fleet_gpus"], fleet["decode_gpus"]
    is_sized = "plan_rank" in rows or "replicas" not in rows
    needed = (gpus * rows["utilization"]).where(pd.Series(is_sized, rows.index))
    low, high = (np.ceil(end / each) * each for end in interval(needed, error))
    return {
        name: rows[name].fillna(values) if name in rows else values
        for name, values in (
            ("fleet_gpus_low", np.minimum(low, gpus)),
            ("fleet_gpus_high", np.maximum(high, gpus)),
        )
    }
