"""A plan in a few lines."""

import pandas as pd

from sweep.deploy.capacity import served_context
from sweep.evidence.notes import EQUAL_LENGTHS, point_notes
from sweep.formulas.codes import Bound
from sweep.grids.columns import Columns
from sweep.inputs.units import show_number
from sweep.planning.candidates import SEARCHED
from sweep.planning.plan import Case, Plan
from sweep.presentation.wording import GOAL_WORDS, demand, readable
from sweep.results.ranking import complexity
from sweep.results.selection import configuration, in_words, label

MAX_GPUS = 6
_LAYOUT = [name for name in SEARCHED if name not in ("gpu", "serving")]


def layout(row: pd.Series, varied: list[str]) -> str:
    """Such as `sglang, tp 8, expert parallel, max batched tokens 8,192`."""
    return configuration(row, [name for name in (*_LAYOUT, *varied) if name in row])


def _briefly(row: pd.Series) -> str:
    """Such as `vllm, tp 4`, or `vllm, 3P (TP2) + 1D (TP8)` for prefill and decode workers."""
    if row["serving"] != "disaggregated":
        return configuration(row, ["engine", "tp", "pp"])

    def pool(workers: float, role: str, tp: float, pp: float) -> str:
        stages = f" PP{pp:.0f}" if pp > 1 else ""
        return f"{workers:.0f}{role} (TP{tp:.0f}{stages})"

    prefill = pool(row["prefill_workers"], "P", row["prefill_tp"], row["prefill_pp"])
    decode = pool(row["decode_workers"], "D", row["tp"], row["pp"])
    return f"{row['engine']}, {prefill} + {decode}"


def _varied(case: Case) -> list[str]:
    """Choices beyond those searched, of which the user listed several."""
    found = (*SEARCHED, "max_load", "replicas")
    others = [name for name in case.table if name in case.columns.values and name not in found]
    return [name for name in others if case.table[name].nunique() > 1]


def _size(row: pd.Series) -> str:
    disaggregated = row["serving"] == "disaggregated"
    unit = row["decode_workers"] if disaggregated else 1
    decoders = row["replicas"] if row.get("fleet_gpus", 0) > 0 else unit
    gpus = row["fleet_gpus"] if row.get("fleet_gpus", 0) > 0 else row["gpu_count"] * unit
    words = f"{gpus:,.0f} {row['gpu']}"
    if disaggregated and (other := row.get("prefill_gpu", row["gpu"])) != row["gpu"]:
        own = decoders * row["tp"] * row["pp"]
        words = f"{own:,.0f} {row['gpu']} and {gpus - own:,.0f} {other} for prefill"
    return f"{words} as {decoders / unit:,.0f} replicas" if decoders > unit else words


def _amount(row: pd.Series, goal: str) -> str:
    return (
        "an unknown price"
        if pd.isna(row[goal])
        else f"{show_number(row[goal])} {GOAL_WORDS[goal][1]}"
    )


def recommendation(case: Case) -> list[str]:
    """The best deployment, and any simpler one that its error bars cannot tell from it."""
    best, varied = case.table.iloc[0], _varied(case)
    lines = [
        f"Serve {best['model']} on {_size(best)} ({layout(best, varied)}) for "
        f"{_amount(best, case.goal)}."
    ]
    gaps = (case.table[case.goal] / best[case.goal] - 1).abs()
    tied = case.table[gaps <= case.table["throughput_error"].clip(upper=best["throughput_error"])]
    if len(tied) and (order := complexity(tied)).min() < order.iloc[0]:
        simple = tied.loc[order.idxmin()]
        lines += [
            f"A tie within the error bars ({best['throughput_error']:.0%}), the simpler first:",
            f"  {_size(simple)} ({layout(simple, varied)}): {_amount(simple, case.goal)}",
            f"  the above: {_amount(best, case.goal)}",
        ]
    return lines


def best_of_each_gpu(case: Case) -> pd.DataFrame:
    """A table of text. Those within the best one's error bar are marked as a tie."""
    rows = case.table.drop_duplicates("gpu").head(MAX_GPUS)
    wanted = dict.fromkeys(["gpu", case.goal, "fleet_gpus", "ttft", "tpot", "limited_by"])
    table = readable(rows[[name for name in wanted if name in rows]])
    gaps = (rows[case.goal] / rows[case.goal].iloc[0] - 1).abs().to_numpy()
    tied = gaps <= rows["throughput_error"].iloc[0]
    if tied.sum() > 1:
        table.loc[tied, "GPU"] += " (tie)"
    return table.assign(layout=[_briefly(row) for _, row in rows.iterrows()])


def facts(case: Case, assumed: dict[str, float]) -> list[str]:
    """What binds the best deployment, what it costs by phase, and the assumptions."""
    best, columns = case.table.iloc[0], case.columns.listing(pd.RangeIndex(1).to_numpy())
    lines = [
        f"It is bound by {Bound(best.get('limited_by', 0)).meaning}, at "
        f"{show_number(best['concurrency'])} requests in flight for each replica. "
        f"{case.verdict}".strip()
    ]
    money = [
        f"{show_number(best[name])} {words}"
        for name, words in (
            ("input_cost_per_million_tokens", "USD per million input tokens"),
            ("output_cost_per_million_tokens", "per million output tokens"),
            ("throughput_per_megawatt", "tokens/s per MW"),
        )
        if best[name] >= 0
    ]
    if money:
        lines.append(
            f"At {'this' if best.get('users', 0) > 0 else 'full'} load: {', '.join(money)}."
        )
    point = pd.Series(columns.row())
    lines.append(f"{demand(point)} {_prices(point, columns)}")
    if assumed:
        lines.append(f"Not given, and so assumed: {in_words(assumed)}.")
    return lines + point_notes(columns, best.to_dict())


def _prices(point: pd.Series, columns: Columns) -> str:
    """Which list they are from, and on the default one where the best GPU's comes from."""
    if point["price"] >= 0:
        return "Prices are your own."
    gpu = columns.definitions.gpus[point["gpu"]]
    if point["price_list"] != "on-demand" or not gpu.price_date:
        return f"Prices are {point['price_list']}."
    return (
        f"Prices are on-demand. That of {point['gpu']} on {gpu.price_date} is {gpu.price_source}."
    )


def overview(planned: Plan) -> pd.DataFrame:
    """A row for each case: whether it can be served, to how many users, and up to what context."""
    rows = []
    for case in planned.cases:
        row = {"for": case.title.removeprefix("model = ")}
        if len(case.table):
            best, first = case.table.iloc[0], case.columns.listing(pd.RangeIndex(1).to_numpy())
            workers = best["decode_workers"] if best["serving"] == "disaggregated" else 1
            row |= {
                "deployment": f"{_size(best)}: {_briefly(best)}",
                "users": show_number(best["concurrency"] * best.get("replicas", workers)),
                "context": label("input_tokens", float(served_context(first)[0])),
                GOAL_WORDS[case.goal][1]: show_number(best[case.goal]),
            }
        else:
            row["deployment"] = (
                f"none: {case.obstacle[0].lower()}{case.obstacle.split('. ')[0][1:]}"
            )
        rows.append(row)
    return pd.DataFrame(rows).fillna("-")


def footnotes(planned: Plan) -> list[str]:
    """The notes under an `overview`."""
    notes = [
        "Users are requests in flight within the SLOs. Context is the longest single request "
        "that the deployment accepts. Plan one case alone for its full layout and its error bars."
    ]
    columns = planned.cases[0].columns
    if columns.uses("percentile") and not columns.varying:
        notes.append(EQUAL_LENGTHS)
    return notes
