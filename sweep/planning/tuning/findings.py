"""What `tune` found, in words."""

import math

import numpy as np
import pandas as pd

from sweep.deploy.servers import sizes_of
from sweep.evidence.coverage import evidence_note
from sweep.evidence.notes import point_notes
from sweep.execution.lists import predicted
from sweep.formulas.codes import Bound, Status
from sweep.grids.columns import Columns
from sweep.inputs.errors import listing
from sweep.inputs.units import show, show_number
from sweep.planning import wording
from sweep.planning.tuning.changes import WORTHWHILE
from sweep.planning.tuning.situation import Situation
from sweep.results.labels import in_words, label, statistic

FEW_REQUESTS = 30
OVER_THE_CAP = 1.25
"""Metrics that have so many times the requests that may run at once are misread."""
FAR_OFF = {"tpot": 1.25, "ttft": 2.0}
"""The factors by which a calibrated prediction may miss the observation without a word."""
OTHER_MEMORY = 1.15
LATENCIES = ("ttft", "tpot")


def as_read(situation: Situation, table: pd.DataFrame) -> list[str]:
    """The server, and what its metrics cover."""
    row, (weights, cache) = table.iloc[0], wording.precision(situation.point)
    copies = f"{row['replicas']:,.0f} replicas of " if row["replicas"] > 1 else ""
    layout = wording.layout(row)
    said = [
        f"You serve {row['model']} on {wording.size(row)}: {copies}{layout}, with "
        f"{weights.upper()} weights and its KV cache in {cache.upper()}."
    ]
    if (seen := situation.observation) and (comparison := situation.comparison):
        hits = f", with {seen.hit_rate:.1%} hits" if seen.hit_rate > 0 else ""
        said.append(
            f"The metrics cover {seen.requests:,.0f} requests in {show_number(seen.seconds)} s"
            f"{hits}. A replica had {show_number(comparison.in_flight)} in flight on average."
        )
    return said


def headroom(points: Columns, table: pd.DataFrame) -> list[str]:
    """Of the server as it is: at its load, at its limit, and at twice its load."""
    row, point = table.iloc[0], points.repeated()
    doubled = point.replace(**{name: 2 * point[name] for name in ("request_rate", "users")})
    twice = pd.Series({name: values[0] for name, values in predicted(doubled).items()})
    twice["utilization"] = 2 * row["utilization"]
    return [
        _capacity(point, row),
        f"At your load {_state(point, row)}",
        f"At twice the load {_state(point, twice)}",
    ]


def _capacity(point: Columns, row: pd.Series) -> str:
    if not (rate := row["fleet_request_throughput"]):
        return "It misses the SLOs even with one request at a time, so it has no headroom."
    most, unit, share, code = rate, "requests/s", row["utilization"], Bound(row["limited_by"])
    if point.uses("users"):
        most, unit = row["users"] / share, "users"
    if code in (Bound.MAX_BATCH_SIZE, Bound.MEMORY) and point.uses("users"):
        unit += " without a queue"
    elif (spread := 1 + row["throughput_error"]) > 1:
        unit += f" ({show_number(most / spread)} to {show_number(most * spread)})"
    room = f"{1 / share - 1:.0%} more than" if share <= 1 else f"only {1 / share:.0%} of"
    return (
        f"Headroom: within the SLOs it carries {show_number(most)} {unit}, which is {room} your "
        f"load. It is bound by {_bound(point, code)}."
    )


def _bound(point: Columns, code: Bound) -> str:
    if code not in (Bound.MAX_BATCH_SIZE, Bound.MEMORY, Bound.MAX_LOAD):
        return code.meaning
    sizes = sizes_of(point)
    cap, held = sizes.batch_cap[0], sizes.cache_cap[0]
    limit = "the engine's cap" if cap <= held else "what its KV cache holds"
    places = f"{limit}, {min(cap, held):,.0f} requests at once on a replica"
    return f"saturation at {places}" if code == Bound.MAX_LOAD else places


def _state(point: Columns, found: pd.Series) -> str:
    if math.isnan(found["tpot"]):
        return "it is overloaded: its queue grows without end."
    which = statistic(point["percentile"].item())
    figures = " and ".join(f"{m.upper()} {label(m, float(found[m]))}" for m in LATENCIES)
    missed = [m.upper() for m in LATENCIES if found[m] > point[f"{m}_limit"].item()]
    outcome = "within the SLOs" if found["utilization"] <= 1 else "barely within the SLOs"
    outcome = f"over the SLO on {' and '.join(missed)}" if missed else outcome
    return f"it has a {which} {figures}, {outcome}."


def gain_in_words(row: pd.Series) -> str:
    """With its 80% interval."""
    gain, low, high = row[["load_gain", "load_gain_low", "load_gain_high"]]
    return f"{gain:+z.0%} ({low:+z.0%} to {high:+z.0%})"


def verdict(points: Columns, table: pd.DataFrame) -> str:
    """What the best change does, and the replicas that the load then takes."""
    now, changes = table.iloc[0], table[1:][~table["changes_precision"][1:]]
    works = now["fleet_request_throughput"] > 0
    if changes.empty and not works:
        return (
            "No change of flags meets the SLOs, and more replicas would not. Loosen them, or let "
            "`sweep plan` try other GPUs."
        )
    if changes.empty:
        return (
            f"No change of flags adds even {WORTHWHILE - 1:.0%}. As it is, {_replicas(points, 0)}."
        )
    best = changes.iloc[0]
    kind = "combination" if best["changes"] > 1 else "change"
    gain = f"for {gain_in_words(best)}" if works else "which meets the SLOs"
    doubt = " It may not help, so measure it." if best["load_gain_low"] < 0 else ""
    return f"The best {kind} is {best['change']}, {gain}.{doubt} With it, {_replicas(points, 1)}."


def _replicas(points: Columns, number: int) -> str:
    """What one of the points lacks, for its load and for twice that."""
    row, own = points.row(number), points.listing(np.full(2, number))
    loads = {name: row[name] * np.array([1, 2]) for name in ("request_rate", "users")}
    decoders = predicted(own.replace(replicas=np.nan, **loads))["replicas"]
    now, twice = (decoders / np.fmax(row["decode_workers"], 1) - row["replicas"]).astype(int)
    noun = "set{} of both pools" if row["serving"] == "disaggregated" else "replica{}"

    def more(count: int) -> str:
        return f"{count:,} more {noun.format('' if count == 1 else 's')}"

    if now > 0:
        return f"your load takes {more(now)}, and twice the load {twice:,} more"
    if twice > 0:
        return f"these GPUs carry your load, and twice the load takes {more(twice)}"
    return "these GPUs carry even twice the load"


def cautions(situation: Situation, table: pd.DataFrame) -> list[str]:
    """What the answer rests on, and what speaks against it."""
    row, point = table.iloc[0], situation.point
    said = [*_of_the_metrics(situation, row), *situation.notes]
    if situation.assumed:
        said.append(f"Assumed: {in_words(situation.assumed)}.")
    if point["prefix_hit_rate"].item() > 0:
        said.append(
            "The hit rate is taken to stay as it is. Several replicas need a cache-aware router "
            "for that, and more sessions a larger cache. prefix_reuse and think_time model both."
        )
    if (table["draft_tokens"] > 0).any() and not row["draft_tokens"]:
        rate = point["acceptance_rate"].item()
        said.append(f"The gain of speculative decoding assumes an acceptance_rate of {rate:.0%}.")
    if row["status"] != Status.OK:  # Near overload, the bars of the latencies say nothing.
        return [*said, f"Ranges are 80% intervals. {evidence_note(point)}"]
    variables = row.to_dict() | {"kv_memory": 0, "kv_capacity": math.inf}  # It is known to start.
    return said + point_notes(point, variables)


def _of_the_metrics(situation: Situation, row: pd.Series) -> list[str]:
    if not ((seen := situation.observation) and (comparison := situation.comparison)):
        return []
    said, figures, point = [], comparison.table, situation.point.row()
    for metric in LATENCIES:
        observed, calibrated = (figures.at[metric, name] for name in ("observed", "calibrated"))
        limit, name = point[f"{metric}_limit"], metric.upper()
        if observed > limit >= row[metric]:
            said.append(
                f"Warning: the observed {name} of {show(observed, 's')} was over its SLO, so there "
                "was no headroom then."
            )
        if max(observed / calibrated, calibrated / observed) > FAR_OFF[metric]:
            said.append(
                f"Warning: calibration could not explain the observed {name}, so trust the advice "
                "less. Check the GPU and the interval, and take dumps under a steady load."
            )
    if max(scale := point["capacity_scale"], 1 / scale) > OTHER_MEMORY:
        said.append(
            f"Warning: the cache is that of a GPU with {scale:.0%} of this one's memory. Check the "
            "GPU and the precisions, unless a flag fixes its size."
        )
    cap = sizes_of(situation.point).batch_cap[0]
    if (decoding := figures.at["throughput", "observed"] * seen.tpot) > OVER_THE_CAP * cap:
        said.append(
            f"Warning: by the metrics {decoding:,.0f} requests ran at once, and the command allows "
            f"{cap:,.0f}. Check the interval and its unit."
        )
    if comparison.is_saturated:
        said.append("The server was full, so its clients may have wanted more than this load.")
    if seen.requests < FEW_REQUESTS:
        said.append("So few requests say little. Watch the server for longer.")
    if row["fleet_gpus"] > seen.servers * situation.deployment.copies * row["gpu_count"]:
        said.append("Every replica is taken to have the load of those in the metrics.")
    if "/" in seen.model and seen.model not in situation.deployment.served_names:
        names = listing(situation.deployment.served_names)
        said.append(f"Warning: the metrics are of {seen.model}, and the command serves {names}.")
    return said
