"""The server as it is, with its load and its SLOs, as one point."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sweep.deploy.capacity import AT_REST, context_of, served_context
from sweep.deploy.reading.deployment import Deployment, read_deployment, with_free_share
from sweep.deploy.reading.metrics import Observation, observe
from sweep.deploy.servers import sizes_of
from sweep.execution.lists import predicted
from sweep.formulas.codes import Status
from sweep.grids.columns import Columns, refuse_missing
from sweep.grids.grid import Grid, one_point
from sweep.grids.support import as_started
from sweep.inputs.errors import InputError, place
from sweep.inputs.files import PathLike
from sweep.inputs.models.spec import ModelSpec
from sweep.inputs.parameters import LENGTHS, Parameter
from sweep.inputs.values import read_value
from sweep.planning.defaults import with_defaults
from sweep.planning.obstacles import too_long
from sweep.planning.tuning import observed
from sweep.planning.tuning.observed import Comparison

INTERVAL = Parameter("interval", "", "number", "s", low=1e-3, high=1e9)
_NOT_TAKEN = {
    "batch_size": "tune finds the requests in flight. Cap them with max_batch_size.",
    "gpu_budget": "tune keeps to the server's own GPUs. Use plan for others.",
    "workload": "tune is for one load. Give it with parameters.",
}


class Situation(NamedTuple):
    """All that was read."""

    deployment: Deployment
    point: Columns  # a list of one, under the calibrated profile
    given: set[str]  # the parameters that were read or asked
    assumed: dict[str, float]
    possible_hit_rate: float | None  # the parameter, if the prefix cache is off and could help
    observation: Observation | None
    comparison: Comparison | None
    notes: list[str]


def read_situation(
    server: PathLike, metrics: Any, interval: Any, parameters: Mapping[str, Any]
) -> Situation:
    """What the user gives takes the place of what the command and the metrics say."""
    asked = _asked(parameters)
    with place("interval"):
        interval = None if interval is None else read_value(INTERVAL, interval)
        if interval and not metrics:
            raise InputError("it is the time that the metrics cover. Give those too.")
    deployment = read_deployment(server, asked)
    grid, settings = asked.variant({}), dict(deployment.parameters)
    is_uncached = settings.pop("prefix_hit_rate", None) == 0
    grid.update(settings)
    refuse_missing({"gpu"} - grid.values.keys())
    engine = deployment.launches[-1].command.engine
    if grid.definitions.engines[grid.values["engine"].item()].spec.reader is not engine.reader:
        raise InputError(f"engine: the command starts {engine.title}. Give a profile of that.")

    if grid.is_disaggregated and len(deployment.launches) == 1:
        raise InputError(
            "serving: the command starts aggregated servers. Give the prefill and the decode "
            "commands in one file, or use plan to weigh disaggregation."
        )
    if grid.values["replicas"] % deployment.copies and "decode_workers" not in grid.values:
        raise InputError(f"replicas: each command starts {deployment.copies}. Give a multiple.")
    _extend_context(grid, deployment)

    observation = None
    if metrics:
        observation = observe(metrics, interval, engine, deployment.served_names)
        grid.update(observed.traffic(observation, grid, deployment.copies))
    grid, assumed = with_defaults(_with_load(grid), traced=False)
    point = grid.columns.repeated()
    possible = point["prefix_hit_rate"].item() if point.reuses_prefixes.any() else None
    point = point.replace(prefix_hit_rate=0) if is_uncached else point
    point, notes = _as_it_runs(point, deployment)
    comparison = None
    if observation:
        point, comparison = observed.calibrated(point, observation, deployment)
    point = _with_context(point)
    _refuse_if_it_cannot_start(point)
    if is_uncached and possible is None:
        notes.append("Its prefix cache is off. If prompts share their starts, give prefix_reuse.")
    return Situation(
        deployment=deployment,
        point=point,
        given=set(grid.values),
        assumed=assumed,
        possible_hit_rate=possible if is_uncached else None,
        observation=observation,
        comparison=comparison,
        notes=notes,
    )


def _asked(parameters: Mapping[str, Any]) -> Grid:
    grid = Grid()
    grid.update(parameters)
    grid = one_point(grid, "tune")
    for name, cure in _NOT_TAKEN.items():
        if name in grid.values:
            raise InputError(f"{name}: {cure}")
    if grid.architecture:
        raise InputError("architecture: tune is for the server's own model. Use plan for others.")
    if grid.values.get("serving") == "static":
        raise InputError("serving: no server waits for static batches. Leave it out.")
    return grid


def _extend_context(grid: Grid, deployment: Deployment) -> None:
    """A server that runs with more than its model's context has had that stretched, as by YaRN."""
    name, context = grid.values["model"].item(), deployment.parameters.get("max_context", 0)
    if context > (model := grid.definitions.models[name]).architecture.context:
        keys = model.keys | {"max_position_embeddings": context}
        grid.definitions.models[name] = ModelSpec(keys, model.hub_id)


def _with_load(grid: Grid) -> Grid:
    """A trace's own rate, if there is no other."""
    values, trace = grid.values, grid.values.get("trace", np.array("")).item()
    if not trace and not values.keys() >= set(LENGTHS[:2]):
        raise InputError(
            "the traffic is missing. Give the server's metrics, or a trace, or input_tokens and "
            "output_tokens with request_rate."
        )
    if any(values.get(name, 0) > 0 for name in ("request_rate", "users")):
        return grid
    if not (rate := grid.definitions.traces[trace].request_rate if trace else 0) > 0:
        raise InputError("the load is missing. Give request_rate, users or the server's metrics.")
    return grid.variant({"request_rate": np.array(rate)})


def _as_it_runs(point: Columns, deployment: Deployment) -> tuple[Columns, list[str]]:
    """It runs, so a rule that it breaks is one of another release."""
    notes = list(deployment.notes)
    if refusals := as_started(point).refusals:
        point = replace(point, measured=True)
        notes += [f"It is taken to run, although {finding}" for finding in refusals]
    if deployment.free_share:
        point = with_free_share(point, deployment.free_share)
    return point, notes


def _with_context(point: Columns) -> Columns:
    """Every change must still hold the longest request that the server takes now."""
    if point.uses("max_context"):
        return point
    context = context_of(point.definitions.models[point.row()["model"]], math.nan)
    fits = sizes_of(point).cache_tokens[0] >= context
    return point.replace(max_context=context if fits else served_context(point))


def _refuse_if_it_cannot_start(point: Columns) -> None:
    at_full_load = point.replace(request_rate=np.nan, users=np.nan)
    lax = {name: AT_REST[name] for name in ("ttft_limit", "tpot_limit")}
    status = Status(predicted(at_full_load.replace(**lax))["status"].item())
    if status == Status.CONTEXT_TOO_LONG:
        raise InputError(f"server: it would refuse some of this traffic. {too_long(point)}")
    if status != Status.OK:
        row = point.row()
        raise InputError(
            f"server: {row['model']} would not start on {row['tp'] * row['pp']:.0f} {row['gpu']}: "
            f"such servers {status.meaning}. Check gpu, and give weight_dtype, kv_dtype or "
            "max_context if the command does not show them."
        )
