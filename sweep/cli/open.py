"""`sweep open`: the summary of a saved result, as text."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from sweep.cli.output import paragraphs, say, show_frame, show_table, show_texts
from sweep.inputs.variables import VARIABLES

MAX_ROWS = 10


def summarise(file: Annotated[Path, typer.Argument(help="A saved result.")]) -> None:
    """Summarise a saved result."""
    from sweep.presentation.caveats import caveats, ways_out
    from sweep.results import ranking, summary
    from sweep.results.reader import open_lazily
    from sweep.results.recorded import check_whole
    from sweep.results.selection import dimensions

    with open_lazily(file) as result:
        check_whole(result)
        if title := result.attrs.get("title"):
            say(title)
        counts = summary.status_counts(result)
        points = sum(counts.values())
        sizes = [f"{name} ({result.sizes[name]:,})" for name in dimensions(result)]
        say(f"{points:,} points: {' x '.join(sizes)}" if sizes else "1 point")
        say(f"{counts.get('ok', 0):,} feasible\n")
        rows = [[status, f"{n:,}", f"{n / points:.1%}"] for status, n in counts.items()]
        show_table(["status", "points", "share"], rows)
        target, notes = ranking.goal(result), []
        if points == 1 and target and "plan_rank" not in result:
            _show_point(result)
            notes = summary.notes_at(result.squeeze())
        elif target and "ok" in counts:
            notes = _show_cases(result)
        say()
        for note in (*ways_out(result, counts), *notes, *caveats(result)):
            say(note)


def _show_point(result: Any) -> None:
    from sweep.results.labels import label

    rows = []
    for name, variable in result.data_vars.items():
        if variable.size == 1 and name != "status" and name in VARIABLES:
            value = variable.values.item()
            text = VARIABLES[name].flags[value] if VARIABLES[name].flags else label(name, value)
            rows.append([name, text])
    say()
    show_table(["variable", "value"], rows)


def _show_cases(result: Any) -> list[str]:
    """Show the best of each case, and return the notes on the points that are recommended."""
    from sweep.results import summary

    cases, count = summary.chosen_cases(result)
    notes: dict[str, list[str]] = {}
    for case in cases:
        target = case.target
        if len(best := summary.planned_rows(case.points)):
            heading = "The plan"
        else:
            heading, best = _best(case.points, target)
        say(f"\n{heading}, for {case.title}:" if case.title else f"\n{heading}:")
        if best.empty:
            say("None is feasible and has a price." if "cost" in target else "None is feasible.")
        else:
            _show_best(best, case.points, target)
            for note in summary.notes_at(summary.point_of(case.points, best.iloc[0])):
                notes.setdefault(note, []).append(case.title)
    if count > len(cases):
        say(
            f"\nThat is {len(cases)} of {count:,} sets of conditions. "
            "`sweep pareto` gives the front of each."
        )
    return [
        note if len(titles) == len(cases) else f"{note} (For {'; '.join(titles)}.)"
        for note, titles in notes.items()
    ]


def _show_best(best: Any, points: Any, target: str) -> None:
    from sweep.presentation import plans
    from sweep.results import summary

    if "plan_rank" in best and best["plan_rank"].notna().any():
        texts, legend = plans.best_of_each_gpu(best, target)
        show_texts(texts)
        paragraphs([legend])
    else:
        show_frame(best[summary.points_of_interest(best, points, target)])


def _best(points: Any, target: str) -> tuple[str, Any]:
    """A heading, and the configurations worth showing under one set of conditions."""
    from sweep.results import summary

    limited = any(points[name] < math.inf for name in ("ttft_limit", "tpot_limit"))
    within = "that meet the SLOs" if limited else "with no latency SLO set"
    if target == "fleet_request_throughput":
        heading = "Largest fleets within the GPU budget"
    elif target.startswith("fleet") and "replicas" not in points.dims:
        heading = f"Cheapest fleets {within}"
    elif summary.is_at_tpot_limit(points) or {"prefill_gpu", "deployment"} & set(points.dims):
        heading = f"Each GPU's best configurations {within}, by {target}"
    else:
        front = summary.trade_off(points, target)
        shown = summary.landmarks(front, summary.choices(points), MAX_ROWS)
        part = f" ({len(shown)} of {len(front):,})" if len(shown) < len(front) else ""
        if target == "tpot":
            return "The configuration with the lowest tpot", shown
        return f"Pareto configurations, {target} against tpot{part}", shown
    return heading, summary.best_of_each(points, target, MAX_ROWS)
