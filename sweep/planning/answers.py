"""What a plan found, for each of its cases and in all."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from sweep.grids.columns import Columns
from sweep.inputs.units import show_number
from sweep.planning.space import Case
from sweep.results.labels import in_words


@dataclass(frozen=True)
class Answer:
    """The deployments and the advice for one combination of conditions."""

    case: Case
    table: pd.DataFrame  # its deployments, best first
    leader: Columns  # the first of them, or a stand-in if there are none
    verdict: str = ""  # the simulation's, on the leader
    remarks: tuple[str, ...] = ()
    obstacle: str = ""

    @property
    def title(self) -> str:
        """Its conditions, if there are several cases."""
        return in_words(self.case.conditions)


@dataclass(frozen=True)
class Plan:
    """All that a search found."""

    answers: list[Answer]
    assumed: dict[str, float]
    written: list[Path]

    @property
    def assumptions(self) -> list[str]:
        """A note on the defaults that were used, if any were."""
        return [f"Assumed: {in_words(self.assumed)}."] if self.assumed else []

    @property
    def totals(self) -> list[str]:
        """For each combination of the other conditions, the fleets of all workloads together."""
        together: dict[str, list[Answer]] = {}
        for answer in self.answers:
            others = dict(answer.case.conditions)
            if others.pop("workload", None) is not None:
                together.setdefault(in_words(others), []).append(answer)
        return [text for title, own in together.items() if (text := _total(title, own))]

    @property
    def table(self) -> pd.DataFrame:
        """The deployments of every case."""
        tables = [answer.table for answer in self.answers if len(answer.table)]
        table = pd.concat(tables or [self.answers[0].table], ignore_index=True)
        findings = [
            f"{answer.title}: {text}" if answer.title else text
            for answer in self.answers
            for text in (answer.verdict, *answer.remarks, answer.obstacle)
            if text
        ]
        table.attrs = {"notes": self.assumptions + findings + self.totals}
        return table


def _total(title: str, answers: list[Answer]) -> str:
    leaders = pd.concat(answer.table.iloc[:1] for answer in answers)
    if len(answers) < 2 or leaders.get("fleet_gpus", pd.Series()).count() < len(answers):
        return ""
    gpus, cost = leaders["fleet_gpus"].sum(), leaders["fleet_cost_per_hour"].sum(skipna=False)
    text = f"All workloads together{f' at {title}' if title else ''} take {gpus:,.0f} GPUs"
    text += f", for {show_number(cost)} USD per hour." if cost >= 0 else "."
    if "gpu_budget" in leaders:
        text += " The gpu_budget is for each workload, and not for their total."
    return text
