"""The servers that a user runs, as our parameters."""

import os
import re
from typing import Any, NamedTuple

import numpy as np

from sweep.deploy.reading.command import Command
from sweep.deploy.reading.launches import Launch, launches_in
from sweep.deploy.servers import sizes_of
from sweep.engines.reader import MIXED_RANKS, Doubt, Given
from sweep.grids.columns import Columns
from sweep.grids.grid import Grid, read_one
from sweep.inputs.errors import InputError, find, listing, place
from sweep.inputs.files import PathLike
from sweep.inputs.models.sources import catalog_checkpoint
from sweep.inputs.parameters import OFFLOADS, PARAMETERS
from sweep.inputs.shell.words import is_known, shown

_OF_THE_PREFILL_POOL = (*OFFLOADS, "prefix_hit_rate")
_NOT_WRITTEN_BACK = {"weight_dtype", "prefix_hit_rate", "serving"}
"""A user who gives these tells us of the server, and asks for no change of its flags."""
_PROBED_SHARE = 0.99


class Deployment(NamedTuple):
    """One pool, or a prefill pool and a decode pool."""

    parameters: dict[str, Any]
    overridden: dict[str, Any]  # what the flags say, or None, where the user has said otherwise
    launches: list[Launch]  # of each pool, the one that decodes last
    copies: int  # the replicas that each of the last one's commands starts
    free_share: float | None  # which takes the place of memory_utilization
    fixed: set[str]  # the parameters that are not to be changed
    notes: list[str]

    @property
    def served_names(self) -> list[str]:
        """What its metrics may call the model."""
        return _names(self.launches[-1].command)


class _Pool(NamedTuple):
    launch: Launch
    settings: dict[str, Any]  # of `Reader.readings`


def read_deployment(source: PathLike, asked: Grid) -> Deployment:
    """What `asked` sets takes the place of what the commands say, and is left out here."""
    found = launches_in(source)
    launches = _of_one_model(found.servers, asked)
    pools = _pools([_pool(launch, asked) for launch in launches])
    decode = pools[-1]
    launch, engine = decode.launch, decode.launch.command.engine
    with place(launch.where):
        parameters = _model(decode, asked)
    model = asked.definitions.models[parameters["model"]]
    parameters |= {"engine": engine.name, "routing": found.routing}
    copied = not (engine.splits_dense or model.architecture.experts)
    *prefill, decode = pools = [_as_copies(pool) if copied else pool for pool in pools]

    parameters = {n: v for n, v in decode.settings.items() if n in PARAMETERS} | parameters
    parameters |= _with_prefill(prefill[0], decode) if prefill else {"replicas": _replicas(decode)}
    overridden = _overridden(parameters, asked, launch.command)
    parameters = {n: v for n, v in parameters.items() if v is not None and n not in asked.values}
    doubts = [doubt for pool in pools for doubt in _doubts(pool)]
    method = launch.command.given["weight_dtype"]
    if method and not (model.quantization or "weight_dtype" in parameters | asked.values):
        text = f"the quantisation {shown(str(method))}, unless weight_dtype gives its type"
        doubts.append(Doubt(text, ("weight_dtype",)))
    free_share = None if "memory_utilization" in asked.values else decode.settings.get("free_share")
    return Deployment(
        parameters=parameters,
        overridden=overridden,
        launches=[pool.launch for pool in pools],
        copies=decode.settings.get("copies", 1),
        free_share=free_share,
        fixed={name for doubt in doubts for name in doubt.fixes},
        notes=_notes(launches, doubts, "replicas" in asked.values),
    )


def _overridden(parameters: dict[str, Any], asked: Grid, command: Command) -> dict[str, Any]:
    flagged = {flag.parameter for flag in command.engine.flags} - _NOT_WRITTEN_BACK
    both = parameters.keys() & asked.values.keys()
    return {name: parameters[name] for name in both if name.removeprefix("prefill_") in flagged}


def with_free_share(columns: Columns, free_share: float) -> Columns:
    """One point, with the `memory_utilization` at which its cache takes this share of what is free.
    The memory that is left unused is in proportion to 1 - free_share."""
    probed = float(sizes_of(columns.replace(memory_utilization=_PROBED_SHARE)).free_share[0])
    unused = (1 - _PROBED_SHARE) * (1 - free_share) / (1 - probed)
    return columns.replace(memory_utilization=np.clip(round(1 - unused, 3), 0.001, 1))


def _names(command: Command) -> list[str]:
    given = command.given
    names = given["--served-model-name"], given[command.engine.reader.model_flag]
    return [shown(str(name)) for name in names if name]


def _of_one_model(launches: list[Launch], asked: Grid) -> list[Launch]:
    """Of several, `model` picks one."""
    models = {_names(launch.command)[-1] for launch in launches if _names(launch.command)}
    if len(models) < 2:
        return launches
    wanted = asked.values["model"].item() if "model" in asked.values else ""
    if picked := [launch for launch in launches if find(wanted, _names(launch.command))]:
        return picked
    raise InputError(
        f"{launches[0].where}: there are servers of several models: {listing(sorted(models))}. "
        "Pick one with model, or give its command alone."
    )


def _pool(launch: Launch, asked: Grid) -> _Pool:
    engine = launch.command.engine
    flagged = [flag.parameter for flag in engine.flags if flag.parameter not in ("", "serving")]
    settings = {}
    for name in dict.fromkeys([*flagged, *engine.reader.readings]):
        try:
            settings[name] = _setting(launch, name, asked)
        except InputError:
            if name not in asked.values:
                raise
    role = settings.get("role") or "serve"
    gpus, disk = launch.comments.gpus, launch.comments.disk_cache
    settings["gpu"] = gpus.get(role) or gpus.get("")
    if disk and role != "decode" and not settings.get("disk_cache"):
        replica_gpus = settings.get("tp", 1) * settings.get("pp", 1)
        settings["disk_cache"] = read_one("disk_cache", disk, asked.definitions) / replica_gpus
    return _Pool(launch, settings)


def _setting(launch: Launch, name: str, asked: Grid) -> Any:
    given, reading = launch.command.given, launch.command.engine.reader.readings.get(name)
    with place(launch.where):
        value = reading(given) if reading else _plain_value(given, name)
        with place(given.name(name)):
            is_checked = name in PARAMETERS and value is not None
            return read_one(name, value, asked.definitions) if is_checked else value


def _plain_value(given: Given, name: str) -> Any:
    if PARAMETERS[name].kind == "switch":
        return given.is_on(name)
    return given.count(name) if name in ("tp", "pp") else given.number(name) or None


def _pools(servers: list[_Pool]) -> list[_Pool]:
    """Servers that are alike become one pool. The one that decodes comes last."""
    by_role: dict[str, _Pool] = {}
    for server in servers:
        role = server.settings.get("role") or "serve"
        if not (first := by_role.get(role)):
            by_role[role] = server
            continue
        differing = [n for n, value in first.settings.items() if server.settings.get(n) != value]
        if differing or first.launch.command.engine is not server.launch.command.engine:
            raise InputError(
                f"{server.launch.where}: it starts servers that differ in "
                f"{listing(differing or ['their engine'])}. Give the command of one, with replicas."
            )
        is_instead = "a branch" in first.launch.statement.within & server.launch.statement.within
        count = first.launch.replicas + (0 if is_instead else server.launch.replicas)
        by_role[role] = first._replace(launch=first.launch._replace(replicas=count))
    if sorted(by_role) not in (["serve"], ["decode", "prefill"]):
        raise InputError(
            f"{servers[0].launch.where}: it has servers to {' and '.join(by_role)}. Disaggregated "
            "serving needs those that prefill and those that decode, in one file or folder."
        )
    return [by_role[role] for role in ("prefill", "decode", "serve") if role in by_role]


def _model(pool: _Pool, asked: Grid) -> dict[str, Any]:
    """`model` and `weight_dtype`."""
    command, dtype = pool.launch.command, pool.settings.get("weight_dtype")
    given, flag = command.given, command.engine.reader.model_flag
    name = given[flag]
    if "model" in asked.values:
        name = asked.values["model"].item()
    elif not isinstance(name, str) or not is_known(name):
        if not pool.launch.comments.model:
            said = f"only running it would tell what {shown(name)} is" if name else "none is named"
            raise InputError(f"model: {said}. Give it to tune, as in --model qwen3-32b.")
        name, dtype = pool.launch.comments.model
    elif name.startswith(("/", ".", "~")) and not os.path.exists(os.path.expanduser(name)):
        raise InputError(
            f"model: {name} is not on this machine. Give its config.json, its Hub id or a name "
            "from `sweep list models`, as in --model qwen3-32b, and --weight-dtype if that differs."
        )
    elif published := catalog_checkpoint(name):
        name, dtype = published
    name = read_one("model", name, asked.definitions)
    if not dtype and given["--dtype"] in ("float16", "half"):
        is_unquantised = not asked.definitions.models[name].quantization
        dtype = "fp16" if is_unquantised else None
    return {"model": name, "weight_dtype": dtype}


def _as_copies(pool: _Pool) -> _Pool:
    """The pool with each of its ranks counted as a replica, as it is for a dense model."""
    settings, ranks = pool.settings, pool.settings.get("ranks", 1)
    shared = {n: settings[n] / ranks for n in ("tp", "max_batch_size") if settings.get(n)}
    alone = {"ranks": 1, "copies": ranks, "attention_dp": False}
    return pool._replace(settings=settings | shared | alone)


def _replicas(pool: _Pool) -> int:
    return pool.launch.replicas * pool.settings.get("copies", 1)


def _with_prefill(prefill: _Pool, decode: _Pool) -> dict[str, Any]:
    own = {f"prefill_{name}": value for name, value in prefill.settings.items()}
    own = {name: value for name, value in own.items() if name in PARAMETERS}
    if own["prefill_gpu"] == decode.settings["gpu"]:
        del own["prefill_gpu"]
    own |= {name: prefill.settings.get(name) for name in _OF_THE_PREFILL_POOL}
    workers = {"prefill_workers": _replicas(prefill), "decode_workers": _replicas(decode)}
    return own | workers | {"serving": "disaggregated", "replicas": 1}


def _doubts(pool: _Pool) -> list[Doubt]:
    command, settings = pool.launch.command, pool.settings
    given, reader = command.given, command.engine.reader
    with place(pool.launch.where):
        doubts = [
            doubt._replace(text=f"{flag} ({doubt.text})")
            for flag, doubt in reader.unmodelled.items()
            if given.is_on(flag)
        ]
        doubts += reader.doubts(given)
    if 1 < settings.get("ranks", 1) < settings.get("tp", 1):
        doubts.append(MIXED_RANKS)
    if given["--dtype"] in ("float32", "float"):
        doubts.append(Doubt("32-bit weights"))
    return doubts


def _notes(launches: list[Launch], doubts: list[Doubt], knows_replicas: bool) -> list[str]:
    notes = []
    if doubts:
        notes.append(f"Not modelled: {'; '.join(dict.fromkeys(d.text for d in doubts))}.")
    within = {block for launch in launches for block in launch.statement.within}
    if (repeating := sorted(within - {"a branch", "a shell"})) and not knows_replicas:
        notes.append(
            f"Warning: the server is started by {' and '.join(repeating)}, and counted once. If "
            "more run, give replicas."
        )
    if assumed := sorted({name for launch in launches for name in launch.statement.assumed}):
        notes.append(
            f"Taken at their defaults, whatever a branch or the caller sets: {listing(assumed)}."
        )
    plain = (own.words[0] for one in launches for own in one.command.arguments if not own.flag)
    if further := sorted({shown(w) for w in plain if re.match(r"\$\{?[\w@*]", shown(w))}):
        notes.append(f"Any flags in {listing(further)} are not known, and so not counted.")
    return notes
