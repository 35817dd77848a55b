"""What a report recommends without its scripts, and why, in words and figures."""

import base64
import io
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sweep.formulas.codes import Bound, Status
from sweep.inputs.errors import InputError, listing
from sweep.inputs.parameters import SCALES
from sweep.inputs.units import show_number
from sweep.presentation.plots import fronts, surfaces
from sweep.presentation.plots.files import draw
from sweep.presentation.plots.point import operations
from sweep.presentation.wording import HARDWARE_WORDS, demand, readable
from sweep.results import summary
from sweep.results.labels import configuration, is_percentile, label
from sweep.results.ranking import GOAL_WORDS

MAX_ROWS = 8


def section(case: summary.Case, with_figures: bool) -> dict[str, Any]:
    """The texts, table and figures for one set of conditions."""
    target = case.target
    best = summary.best_of_each(case.points, target, MAX_ROWS)
    if best.empty:
        return {"title": case.title, "choice": None}
    first, swept = best.iloc[0], summary.described(case.points)
    shown = dict.fromkeys(["gpu", *swept])
    choice = configuration(first, shown)
    if first.get("fleet_gpus", np.nan) > 0:
        choice = f"{first['fleet_gpus']:,.0f} GPUs: {choice}"
    aim, unit = GOAL_WORDS[target]
    amount = f"{show_number(first[target])} {unit}"
    why = f"Of the configurations that meet every SLO, it gives {aim}: {amount}."
    runner_up = ""
    if first.get("plan_rank", np.nan) >= 0:  # It may be simpler or surer, and not the cheapest.
        why = f"The plan leads with it, at {amount}."
    elif len(best) > 1 and first[target]:
        gap = abs(best[target][1] / first[target] - 1)
        runner_up = f"Next comes {configuration(best.iloc[1], swept)}, {gap:.0%} behind."
    if summary.swept_hardware(case.points) != summary.priced_hardware(case.points):
        runner_up = "All designs have one price here, so this is simply the most hardware tried."
    studied = _starting_point(case.points, first)
    point, at = summary.point_of(case.points, studied), configuration(studied, shown)
    helps = _helps(summary.gains_at(point), first["serving"] == "disaggregated")
    plots = [(function, case.points) for function in _overviews(case.points, target)]
    plots.append((operations, point))
    figures = [
        name
        for name in dict.fromkeys((target, "ttft", "tpot", "throughput_per_gpu"))
        if name in best
    ]
    table = readable(best[figures])
    table.insert(0, "Configuration", [configuration(row, shown) for _, row in best.iterrows()])
    return {
        "title": case.title,
        "choice": choice,
        "demand": demand(first),
        "why": f"{why} {_experience(first)} {runner_up}",
        "binds": _binds(first),
        "helps": f"For {at}: {helps[0].lower()}{helps[1:]}",
        "notes": summary.notes_at(summary.point_of(case.points, first)),
        "table": table,
        "figures": [image for pair in plots if with_figures and (image := _image(*pair))],
    }


def _starting_point(points: xr.Dataset, best: pd.Series) -> pd.Series:
    """The best configuration, with swept hardware at a scale of 1 or its middle if that is ok."""
    start = best.copy()
    for name in summary.swept_hardware(points):
        values = points[name].values
        start[name] = values[np.abs(values - (1 if name in SCALES else np.median(values))).argmin()]
    return start if summary.point_of(points, start)["status"] == Status.OK else best


def _overviews(points: xr.Dataset, target: str) -> list[Callable[..., Any]]:
    """The figures that compare the choices."""
    swept, hardware = summary.choices(points), summary.swept_hardware(points)
    if not swept:
        return []
    if len(hardware) > 1:
        priced = hardware[0] in summary.priced_hardware(points)
        metric = target if priced or "throughput" not in points else "throughput"
        return [partial(surfaces.heatmap, metric=metric, x=hardware[0], y=hardware[1])]
    if {"gpu", "prefill_gpu"} <= set(swept):
        disaggregated = {"serving": "disaggregated"}
        return [
            partial(surfaces.heatmap, metric=target, x="prefill_gpu", y="gpu", select=disaggregated)
        ]
    if not summary.is_at_tpot_limit(points):
        return [fronts.pareto, fronts.throughput]
    bars = [
        partial(surfaces.line, metric=target, x=name)
        for name in ("gpu", "prefill_gpu")
        if name in swept
    ]
    return [*bars, fronts.pareto]


def _experience(row: pd.Series) -> str:
    words = []
    if row.get("fleet_gpus", np.nan) > 0 and "fleet_request_throughput" in row:
        words.append(
            f"{row['fleet_gpus']:,.0f} GPUs carry {show_number(row['fleet_request_throughput'])} "
            "requests per second."
        )
    if "ttft" in row and "tpot" in row:
        percentile = row.get("percentile")
        who = (
            f"For {percentile:g}% of requests or more"
            if is_percentile(percentile)
            else "On average"
        )
        words.append(
            f"{who}, the first token comes within {label('ttft', row['ttft'])} and the rest at "
            f"{show_number(1 / row['tpot'])} tokens per second."
        )
    return " ".join(words)


def _binds(row: pd.Series) -> str:
    words = []
    if row.get("limited_by", 0):
        words.append(f"Its load is bound by {Bound(row['limited_by']).meaning}.")
    elif isinstance(row.get("batch_size"), int | float | np.number):
        words.append(
            f"Its load is the batch that was given, {label('batch_size', row['batch_size'])}."
        )
    for phase, doing in (("prefill", "reading prompts"), ("decode", "generating tokens")):
        if (share := row.get(f"{phase}_compute_share")) is not None:
            words.append(f"Compute bounds {share:.0%} of the time spent {doing}.")
    return " ".join(words)


def _helps(gains: pd.Series, disaggregated: bool) -> str:
    output = "throughput per GPU, over both pools," if disaggregated else "throughput"
    gains = gains[gains >= 0.001].sort_values(ascending=False)
    if gains.empty:
        return "None of the hardware figures looked at would raise its throughput."
    first, *others = (f"{HARDWARE_WORDS[name]} ({gain:.1%})" for name, gain in gains.items())
    rest = f", then {listing(others)}" if others else ""
    return f"Of 10% more of each hardware figure, {output} gains most from {first}{rest}."


def _image(function: Callable[..., Any], points: xr.Dataset) -> dict[str, str] | None:
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # The page has them.
            figure, picture = draw(function, points), io.BytesIO()
            figure.savefig(picture, format="png", dpi=100)
    except InputError:  # The result lacks a variable that this figure needs.
        return None
    return {
        "alt": figure.axes[0].get_title("left"),
        "data": base64.b64encode(picture.getvalue()).decode(),
    }
