"""`tune`: from a running server to the flags that are worth changing."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sweep.evidence.draws import overestimates
from sweep.evidence.slopes import with_slopes
from sweep.execution.progress import announced
from sweep.grids.columns import Columns
from sweep.inputs.files import PathLike
from sweep.inputs.parameters import LENGTHS
from sweep.inputs.variables import applicable
from sweep.planning.odds import TAIL
from sweep.planning.tables import table_of
from sweep.planning.tuning import findings, observed
from sweep.planning.tuning.changes import Choice, applied, choices
from sweep.planning.tuning.commands import advice
from sweep.planning.tuning.situation import Situation, read_situation


class Tuning(NamedTuple):
    """The table, with what its summary needs."""

    situation: Situation
    table: pd.DataFrame
    headroom: list[str]
    verdict: str
    cautions: list[str]


def tune(
    server: PathLike, *, metrics: Any = None, interval: float | str | None = None, **parameters: Any
) -> pd.DataFrame:
    """Say what a running server can carry within its SLOs, and which flags would add to that.

    Nothing in `server` is run, and no key or token in it is kept.

    Args:
        server: The command that starts it, or a script, Compose file, Kubernetes manifest or
            folder of launch files that has one.
        metrics: One or two saved dumps of its Prometheus metrics, or their URL.
        interval: The time between the dumps, or for one the time since the server started. A URL
            is read twice, by default 30 s apart.
        **parameters: `gpu` and the SLOs. Any other takes the place of what was read. Without
            metrics, give lengths and `request_rate` or `users`, or a `trace`.

    Returns:
        Rows as those of `plan`, at the server's load: first as it is, then changes, best first,
        and last those with `changes_precision`. Each has its flags in `change`, its whole
        `command`, and its `load_gain` within the SLOs, whose 80% interval runs from
        `load_gain_low` to `load_gain_high`. `attrs["notes"]` has the findings in words, and
        `attrs["observed"]` the metrics beside their predictions.
    """
    return make_tuning(server, metrics, interval, parameters).table


def make_tuning(
    server: PathLike, metrics: Any, interval: Any, parameters: Mapping[str, Any]
) -> Tuning:
    """`tune`, with what its summary needs."""
    situation = read_situation(server, metrics, interval, parameters)
    with announced("Trying changes..."):
        found = choices(situation)
        points = applied(situation.point, [choice.values for choice in found])
        table = _table(situation, points, found)
    headroom, verdict = findings.headroom(points, table), findings.verdict(points, table)
    cautions = findings.cautions(situation, table)
    table.attrs = {"notes": [*findings.as_read(situation, table), *headroom, verdict, *cautions]}
    if situation.comparison:
        table.attrs["observed"] = situation.comparison.table.to_dict("index")
    return Tuning(situation, table, headroom, verdict, cautions)


def _table(situation: Situation, points: Columns, found: list[Choice]) -> pd.DataFrame:
    capacities, loaded = np.array([choice.capacity for choice in found]), with_slopes(points)
    loaded["fleet_request_throughput"] = capacities
    loaded["utilization"] = loaded["utilization"].where(capacities > 0, np.inf)
    variables = loaded[[n for n in applicable(points.traits, extras=True) if n in loaded]]
    given = {*situation.given, *LENGTHS, "prefix_hit_rate"}.union(*(c.values for c in found))
    if points.row()["trace"] == observed.TRACE:
        given.remove("trace")
    if situation.deployment.free_share:
        given.add("memory_utilization")
    table = table_of(points, given, variables.assign(**_gains(points, loaded, capacities)))

    said = pd.DataFrame(advice(situation.deployment, points, [choice.values for choice in found]))
    table.insert(0, "change", said["change"])
    return table.assign(
        changes=[choice.changes for choice in found],
        changes_precision=[choice.changes_precision for choice in found],
        command=said["command"],
    )


def _gains(points: Columns, loaded: pd.DataFrame, capacities: np.ndarray) -> dict[str, np.ndarray]:
    """The errors that a change shares with the server as it is cancel."""
    errors = overestimates(points, loaded, apart=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.r_[1, capacities[1:] / capacities[0]]
    low, high = np.quantile(errors[0] / errors, [TAIL, 1 - TAIL], axis=1)
    return {
        "load_gain": ratios - 1,
        "load_gain_low": ratios * low - 1,
        "load_gain_high": ratios * high - 1,
    }
