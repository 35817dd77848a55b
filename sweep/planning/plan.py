"""`plan`: from a model and a load to the best deployments."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from sweep.deploy.folder import TARGETS, LaunchFolder
from sweep.execution.progress import announced
from sweep.formulas.codes import Status
from sweep.grids.grid import merged_grid
from sweep.inputs.errors import InputError, choose, place, warn
from sweep.inputs.files import PathLike, as_path
from sweep.inputs.outputs import check_writable, protecting_inputs, replacing
from sweep.inputs.parameters import Parameter
from sweep.inputs.values import read_value
from sweep.planning import saved
from sweep.planning.answers import Answer, Plan
from sweep.planning.cures import cures
from sweep.planning.decision import Decision, decide
from sweep.planning.defaults import with_defaults
from sweep.planning.obstacles import obstacle
from sweep.planning.remarks import remarks
from sweep.planning.savings import offload, savings
from sweep.planning.search import Searched, search
from sweep.planning.searched import SEARCHED
from sweep.planning.space import Case, Space
from sweep.planning.tables import as_table
from sweep.results.export import cells_of, form_of, table_text
from sweep.results.reader import GridLike
from sweep.simulation.simulate import without_trace_times

MAX_PLACES = 200
MAX_SIMULATED = 12
"""Of more cases, closed loops without given users are not simulated."""
MAX_ADVISED = 3
"""Changes are tried only if no more cases than this have failed."""


@protecting_inputs()
def plan(
    grid: GridLike = None,
    *,
    out: PathLike | None = None,
    launch: PathLike | None = None,
    target: str = "shell",
    explore: bool = False,
    **parameters: Any,
) -> pd.DataFrame:
    """Search every choice that is not given, and return the deployments that work, best first.

    With `request_rate` or `users` the best is the cheapest fleet; with only `gpu_budget`, the most
    load; with neither, the least cost per token. Deployments rank by a cautious estimate, and of
    those that the evidence cannot tell apart, the simplest leads. Each combination of conditions
    has its own ranking.

    Args:
        grid: A grid file, a mapping of parameters, or a saved plan to search again.
        out: A netCDF file for the plan and all that it tried, or a CSV or JSON file for its table.
        launch: A folder for the launch files of the best deployment.
        target: What they are for: "shell", "compose" or "kubernetes".
        explore: Whether to admit deployments whose `evidence` is `extrapolated`.
        **parameters: Values or lists that override the grid's. Only `model` is required.

    Returns:
        A row for each deployment, at the load that was given, with its `evidence`, whether a
        simulation has `confirmed` it, its 80% interval from `fleet_gpus_low` to `fleet_gpus_high`,
        and its `chance_cheapest`. `attrs["notes"]` has the defaults that were assumed, what the
        simulation found, any obstacle, and advice.
    """
    planned = make_plan(grid, parameters, out, launch, target, explore)
    for answer in planned.answers:
        if answer.obstacle:
            where = f" for {answer.title}" if answer.title else ""
            warn(f"No deployment works{where}. {answer.obstacle}")
    return planned.table


def make_plan(
    source: GridLike,
    parameters: Mapping[str, Any],
    out: Any,
    launch: Any,
    target: Any,
    explore: Any,
) -> Plan:
    """`plan`, with what its summary needs."""
    space, assumed = _space(source, parameters, explore)
    if out is not None:
        with place("out"):
            check_writable(out := as_path(out))
    folder = _launch_folder(space, launch, target)

    with announced("Searching deployments..."):
        searched = search(space)
    with announced("Simulating the finalists..."):
        decisions = [_decide(space, searched, case) for case in space.cases]
    with announced("Trying changes..."):
        advises = sum(decision.odds is None for decision in decisions) <= MAX_ADVISED
        pairs = zip(space.cases, decisions, strict=True)
        answers = [_answer(space, searched, case, decision, advises) for case, decision in pairs]

    planned, first, files = Plan(answers, assumed, written=[]), answers[0], {}
    if folder and len(first.table):
        files = folder.files(first.leader, first.table.iloc[0].to_dict(), first.case.is_traced)
    if out and form_of(out):
        text = table_text(
            form_of(out), *cells_of(planned.table), notes=planned.table.attrs["notes"]
        )
        with replacing(out) as scratch:
            scratch.write_text(text, encoding="utf-8")
        planned.written.append(out)
    elif out and (len(planned.table) or (searched.tried["status"] != Status.OK).any()):
        saved.save(space, searched.tried, decisions, out)
        planned.written.append(out)
    if folder:
        planned.written.extend(folder.write(files))
    return planned


def _space(
    source: GridLike, parameters: Mapping[str, Any], explore: Any
) -> tuple[Space, dict[str, float]]:
    """What to search, and the defaults that were assumed."""
    with place("explore"):
        explore = read_value(Parameter("explore", "", "switch"), explore)
    reopened = saved.Reopened()
    grid, traced = without_trace_times(merged_grid(source, parameters, reopened.grid, ["model"])[0])
    grid, assumed = with_defaults(grid, bool(traced))
    if math.prod(n for name, n in grid.sizes.items() if name not in SEARCHED) > MAX_PLACES:
        raise InputError(
            f"plan takes up to {MAX_PLACES} combinations of what it does not search. List fewer."
        )
    space = Space(grid, traced, bool(explore) or reopened.explore)
    if space.base.uses("replicas"):
        raise InputError("replicas: plan finds their number. Bound the fleet with gpu_budget.")
    return space, assumed


def _launch_folder(space: Space, launch: Any, target: Any) -> LaunchFolder | None:
    with place("target"):
        target = choose(target, TARGETS, "target")
        if launch is None and target != "shell":
            raise InputError(f"the files for {target} need a folder. Name one with launch.")
    if launch is None:
        return None
    with place("launch"):
        folder = LaunchFolder(as_path(launch), target)
        if len(space.cases) > 1:
            raise InputError("the files are for one deployment. Give each condition one value.")
    folder.refuse_foreign()
    return folder


def _decide(space: Space, searched: Searched, case: Case) -> Decision:
    is_quiet = case.stand_in["arrivals"].item() == "closed" and not case.is_sized
    simulates = len(space.cases) <= MAX_SIMULATED or not is_quiet
    return decide(space, searched.of_case(case).tried, simulates)


def _answer(
    space: Space, searched: Searched, case: Case, decision: Decision, advises: bool
) -> Answer:
    table = as_table(space, case, decision.odds)
    if decision.odds is None:
        tried, refused = searched.of_case(case)
        cause = decision.failure or obstacle(space, tried, refused)
        advice = cures(space, case, tried if len(tried) else refused) if advises else ""
        return Answer(case, table, case.stand_in, obstacle=f"{cause} {advice}".strip())
    leader = decision.odds.rows.iloc[:1]
    said = []
    if len(space.cases) == 1:
        said = [*remarks(space, decision), offload(space, leader), savings(space, leader)]
    return Answer(
        case, table, space.columns(leader), leader["verdict"].item(), tuple(filter(None, said))
    )
