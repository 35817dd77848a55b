"""A plan on one screen."""

import pandas as pd

from sweep.deploy.capacity import served_context
from sweep.evidence.error_bars import interval
from sweep.evidence.notes import EQUAL_LENGTHS, point_notes
from sweep.formulas.codes import Bound
from sweep.grids.columns import Columns
from sweep.inputs.gpus import FIGURES
from sweep.inputs.parameters import PARAMETERS
from sweep.inputs.units import show_number
from sweep.planning import wording
from sweep.planning.answers import Answer, Plan
from sweep.planning.searched import SEARCHED
from sweep.planning.space import ROOM
from sweep.presentation.wording import demand
from sweep.results.labels import label
from sweep.results.selection import is_condition

MAX_GPUS = 5
HEADINGS = {
    "fleet_cost_per_hour": "USD/h",
    "fleet_request_throughput": "requests/s",
    "cost_per_million_tokens": "USD/1M",
    "fleet_gpus": "fleet",
    "throughput_per_gpu": "tokens/s per GPU",
}
UNCONFIRMED = "* Not confirmed."


def varied_choices(table: pd.DataFrame) -> list[str]:
    """Those in which a plan's rows differ, besides what it searches."""
    unsaid: tuple[str, ...] = (*SEARCHED, "replicas")
    if "plan_rank" in table:  # A saved plan has each GPU's figures as coordinates.
        unsaid += (*FIGURES, "peak_flops")
    choices = [n for n in table if n in PARAMETERS and (n in ROOM or not is_condition(n))]
    return [n for n in choices if n not in unsaid and table[n].nunique(dropna=False) > 1]


def _layout(row: pd.Series, table: pd.DataFrame) -> str:
    return wording.layout(row, varied_choices(table))


def _range(row: pd.Series) -> str:
    """Such as ` (10 to 15)`, where the size of the fleet is uncertain."""
    low, high = row["fleet_gpus_low"], row["fleet_gpus_high"]
    return f" ({low:,.0f} to {high:,.0f})" if low < high else ""


def recommendation(answer: Answer) -> list[str]:
    """The leader: what to buy, how to set it up, and what its users get."""
    best, goal = answer.table.iloc[0], answer.case.goal
    weights, cache = wording.precision(answer.leader)
    disaggregated = best["serving"] == "disaggregated"
    copies = best.get("replicas", 1) / (best["decode_workers"] if disaggregated else 1)
    amount, error = wording.amount(best, goal), best["throughput_error"]
    if goal != "fleet_cost_per_hour" and error > 0 and best[goal] > 0:
        low, high = map(show_number, interval(best[goal], error))
        amount += f" ({low} to {high})"
    return [
        f"Serve {best['model']} on {wording.size(best)}{_range(best)}, for {amount}.",
        f"Run {f'{copies:,.0f} replicas of ' if copies > 1 else ''}{_layout(best, answer.table)}, "
        f"with {weights.upper()} weights and its KV cache in {cache.upper()}. {answer.verdict}",
        _experience(answer, best),
    ]


def _experience(answer: Answer, best: pd.Series) -> str:
    figures = [f"TTFT {label('ttft', best['ttft'])}", f"TPOT {label('tpot', best['tpot'])}"]
    if answer.case.is_sized:
        figures.append(f"{best['utilization']:.0%} utilised")
    else:
        figures.append(f"{show_number(best['concurrency'])} in flight per replica")
    if answer.case.goal != "cost_per_million_tokens" and best["cost_per_million_tokens"] >= 0:
        figures.append(wording.amount(best, "cost_per_million_tokens"))
    bound = (
        "the trace's bursts" if answer.case.is_traced else Bound(best.get("limited_by", 0)).meaning
    )
    return (
        f"At {'your' if answer.case.is_sized else 'full'} load: {', '.join(figures)}. "
        f"Bound by {bound}."
    )


def best_of_each_gpu(table: pd.DataFrame, goal: str) -> tuple[pd.DataFrame, str]:
    """From a plan's rows, best first: a table of text, and its legend."""
    rows, chances = table.drop_duplicates("gpu").head(MAX_GPUS), table.groupby("gpu")
    texts = [
        {
            "GPU": row["gpu"] + ("" if row["confirmed"] else " *"),
            "GPUs": f"{wording.gpus(row):,.0f}{_range(row)}",
            HEADINGS[goal]: show_number(row[goal]),
            "TTFT": label("ttft", row["ttft"]),
            "TPOT": label("tpot", row["tpot"]),
            "best GPU": f"{chances['chance_cheapest'].sum()[row['gpu']]:.0%}",
            "layout": _layout(row, table),
        }
        for _, row in rows.iterrows()
    ]
    legend = f"Ranges: 80%. Layouts: {wording.legend(rows)}"
    return pd.DataFrame(texts), legend if rows["confirmed"].all() else f"{UNCONFIRMED} {legend}"


def assumptions(answer: Answer, assumed: dict[str, float]) -> list[str]:
    """What was asked, and what the leader's prediction rests on."""
    point = pd.Series(answer.leader.row())
    asked = f"{demand(point)} {_prices(point, answer.leader)}"
    if assumed:
        asked += f" Assumed: {', '.join(assumed)}."
    return [asked, *point_notes(answer.leader, answer.table.iloc[0].to_dict())]


def _prices(point: pd.Series, columns: Columns) -> str:
    if point["price"] >= 0:
        return "Prices are your own."
    date = columns.definitions.gpus[point["gpu"]].price_date
    dated = f" ({date})" if point["price_list"] == "on-demand" and date else ""
    return f"Prices are {point['price_list']}{dated}."


def overview(planned: Plan) -> pd.DataFrame:
    """A row for each case: whether it can be served, to how many users, and up to what context."""
    rows = []
    for answer in planned.answers:
        row, goal = {"for": answer.title.removeprefix("model = ")}, answer.case.goal
        if len(answer.table):
            best = answer.table.iloc[0]
            workers = best["decode_workers"] if best["serving"] == "disaggregated" else 1
            decoders = best["replicas"] if best.get("replicas", 0) > 0 else workers
            row |= {
                "deployment": f"{wording.size(best)}{_range(best)}: {_layout(best, answer.table)}"
                + ("" if best["confirmed"] else " *"),
                "weights": wording.precision(answer.leader)[0].upper(),
                "users": show_number(best["concurrency"] * decoders),
                "context": label("input_tokens", float(served_context(answer.leader)[0])),
                HEADINGS[goal]: show_number(best[goal]),
            }
        else:
            cause = answer.obstacle.split(". ")[0].removesuffix(".")
            row["deployment"] = f"none: {cause[0].lower()}{cause[1:]}"
        rows.append(row)
    return pd.DataFrame(rows).fillna("-")


def footnotes(planned: Plan) -> list[str]:
    """The notes under an `overview`."""
    leaders = pd.concat(answer.table.iloc[:1] for answer in planned.answers)
    notes = [
        *([] if leaders["confirmed"].all() else [UNCONFIRMED]),
        "Users are requests in flight. Context is the longest single request that the deployment "
        f"accepts. Layouts: {wording.legend(leaders)} Plan one case alone for odds and advice.",
    ]
    columns = planned.answers[0].leader
    if columns.uses("percentile") and not columns.varying:
        notes.append(EQUAL_LENGTHS)
    return notes
