"""The figures of docs/accuracy.md, beside their targets."""

import pandas as pd

from fitting.runs import EARLIER, FIELD, OF_2026, TUNED
from fitting.studies import headlines

METRICS = ("tpot", "throughput", "ttft")
TARGETS = {
    "campaign": "12 / 12 / 28%",
    "campaign, MoE": "15%",
    "gpu": "11 / 11 / 26%",
    "model": "13 / 13 / 32%",
    "after three runs": "7%",
}


def figures(runs: pd.DataFrame) -> dict[str, object]:
    """Median errors and bars, the shares inside the bars, and how well bars rank errors."""
    errors = {metric: runs[f"error_{metric}"].dropna().abs() for metric in METRICS}
    bars = {metric: runs[f"{metric}_error"][errors[metric].index] for metric in METRICS}

    def each(values: list[float], form: str = "{:.1%}") -> str:
        return " / ".join("-" if pd.isna(value) else form.format(value) for value in values)

    return {
        "runs": len(runs),
        "error": each([errors[m].median() for m in METRICS]),
        "bar": each([bars[m].median() for m in METRICS], "{:.0%}"),
        "inside": each([(errors[m] <= bars[m]).mean() for m in METRICS], "{:.0%}"),
        "rank correlation": each(
            [errors[m].rank().corr(bars[m].rank()) for m in METRICS], "{:.2f}"
        ),
    }


def _table(title: str, groups: dict[str, pd.DataFrame], **more: dict[str, str]) -> None:
    table = pd.DataFrame({name: figures(runs) for name, runs in groups.items() if len(runs)}).T
    columns = {name: pd.Series(values) for name, values in more.items()}
    print(f"\n{title}\n{table.assign(**columns).fillna('').to_string()}")


def _by(runs: pd.DataFrame, column: str) -> dict[str, pd.DataFrame]:
    return {str(name): part for name, part in runs.groupby(column)}


def _subgroups(runs: pd.DataFrame) -> dict[str, pd.DataFrame]:
    disaggregated = runs["serving"] == "disaggregated"
    return {
        "dense": runs[~runs["is_moe"]],
        "MoE": runs[runs["is_moe"]],
        "4-bit": runs[runs["is_4_bit"]],
        "aggregated": runs[~disaggregated],
        "disaggregated": runs[disaggregated],
        "speculative": runs[runs["is_speculative"]],
    } | _by(runs, "vendor")


def show(
    before: pd.DataFrame, calibrated: pd.DataFrame, fitted: pd.DataFrame, decode_energy: pd.Series
) -> None:
    """The runs of every fold `before` and after a few of their own, and all runs as `fitted`."""
    print("Each figure is for TPOT / throughput / TTFT.")
    print("Targets: 74% to 86% inside the bar, and a rank correlation of 0.35.")
    studies = headlines(before)
    campaigns, pooled = studies["campaign"], pd.concat(studies.values())
    rows = {"campaign": campaigns, "campaign, MoE": campaigns[campaigns["is_moe"]]} | studies
    rows |= {
        "those three, pooled": pooled,
        "before three runs": before.merge(calibrated[["fold", "run"]]),
        "after three runs": calibrated,
        "after three runs, campaigns": calibrated[calibrated["fold"] == "campaign"],
    }
    _table("Held out", rows, target=TARGETS)

    for name, runs in studies.items():
        _table(f"Each {name} held out, by subgroup", _subgroups(runs))
        _table(f"Each {name} held out", _by(runs, "source" if name == "campaign" else name))
    _table("Held out, by evidence", _by(pooled, "evidence"))
    _table("The earlier runs, held out", _by(before[before["table"] == EARLIER], "fold"))
    _table("Fitted", _by(fitted, "table") | {"2026": fitted[fitted["table"].isin(OF_2026)]})
    _table("Fitted, old engines", {"all": fitted[(fitted["table"] == FIELD) & fitted["is_old"]]})

    by_gpu = studies["gpu"]
    energy = by_gpu["error_energy_per_token"][by_gpu["serving"] != "disaggregated"]
    print(f"\nEnergy, aggregated, each GPU held out: {energy.abs().median():.1%}")
    print(f"Energy of decode pools, which was not fitted: {decode_energy.abs().median():.1%}")
    tuned = fitted[fitted["table"] == TUNED]
    rates = 1 / (1 + tuned["error_ttft"].fillna(tuned["error_tpot"]))
    print(f"Tuned pools, predicted over published rate: {rates.round(2).tolist()}")
