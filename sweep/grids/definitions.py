"""The models, GPUs and engines that names stand for in one run."""

from collections.abc import Container
from copy import copy
from pathlib import Path
from typing import Any

from sweep.engines.fitted import Setup
from sweep.engines.profile import Profile, read_profile, shipped_profile
from sweep.engines.registry import ENGINES
from sweep.inputs.errors import InputError, as_table, bases_first, choose, find, listing, place
from sweep.inputs.files import PathLike, read_toml
from sweep.inputs.gpus import CURE, GpuSpec, gpu_catalog, with_own_gpus
from sweep.inputs.models import sources
from sweep.inputs.models.shapes import Sizes, amended, shape_name, split_name
from sweep.inputs.models.spec import ModelSpec, text_keys, without_synonyms
from sweep.inputs.outputs import note_input
from sweep.inputs.parameters import PARAMETERS
from sweep.inputs.traffic.requests import Requests
from sweep.inputs.traffic.slos import slo_catalog
from sweep.inputs.traffic.trace_layout import read_trace_columns
from sweep.inputs.traffic.traces import Trace, summarise
from sweep.inputs.values import read_value

NAMED = ("model", "gpu", "prefill_gpu", "engine", "slo", "trace")
"""The parameters whose values stand for definitions."""


class Definitions:
    """The catalogs, with what a saved result recorded and the user defined laid over them."""

    def __init__(self, folder: Path = Path()) -> None:
        self.folder = folder  # that relative paths start from
        self.gpus: dict[str, GpuSpec] = dict(gpu_catalog())
        self.models: dict[str, ModelSpec] = {}
        self.shapes: dict[str, str] = {}  # for those of them that amend a model, its name
        self.own_models: list[str] = []
        self.engines: dict[str, Profile] = {}
        self.slos = dict(slo_catalog())
        self.traces: dict[str, Trace] = {}
        self.trace_columns: dict[str, str] = {}
        self.requests: dict[str, Requests] = {}  # of the traces whose files were read
        self.trace_files: dict[str, Path] = {}

    def define(
        self, gpus: object = None, models: object = None, trace_columns: object = None
    ) -> None:
        """Add a `[gpus]`, a `[models]` and a `[trace_columns]` table."""
        if trace_columns is not None:
            with place("trace_columns"):
                self.trace_columns |= read_trace_columns(trace_columns)
        if gpus is not None:
            self.gpus = with_own_gpus(gpus, self.gpus)
        tables = {} if models is None else as_table(models, "[models.NAME] and its keys")
        for name in bases_first(tables, "models"):
            with place(f"models.{name}"):
                self._define_model(name, text_keys(tables[name]))

    def _define_model(self, name: str, own: dict[str, Any]) -> None:
        label = find(name, [*self.models, *sources.model_catalog()])
        base, inherited = own.pop("base", label), {"model_type": "llama"}
        if base is not None:
            with place("base"):
                inherited = self.models[self.name("model", str(base))].keys
        if "quantization_config" in own:
            inherited = {key: value for key, value in inherited.items() if key != "checkpoints"}
        spec = ModelSpec(without_synonyms(inherited, own) | own)
        spec.check_own_keys(own, inherited)
        self.models[label or name] = spec
        self.own_models.append(label or name)
        for shape in [shape for shape, base in self.shapes.items() if base == (label or name)]:
            del self.shapes[shape], self.models[shape]

    def shape(self, model: str, sizes: Sizes) -> str:
        """The name of a model with other sizes, which is defined from here on."""
        if model in self.shapes:
            model, sizes = self.shapes[model], {**split_name(model)[1], **sizes}
        name = shape_name(model, sizes)
        if name not in self.models:
            self.models[name], self.shapes[name] = amended(self.models[model], sizes), model
        return name

    def base_of(self, model: str) -> str:
        """The model that a shape amends. Any other is its own."""
        return self.shapes.get(model, model)

    def name(self, parameter: str, given: str) -> str:
        """The proper spelling of a name, whose definition is loaded from here on."""
        if parameter in ("model", "engine", "trace"):  # A stored result need not read its files.
            note_input(sources.local_path(given, self.folder) or Path(given))
        if parameter == "model":
            return self._model(given)
        if parameter == "engine":
            return self._engine(given)
        if parameter == "trace":
            return self._trace(given)
        if parameter == "slo":
            return choose(given, self.slos, "preset", "`sweep list slos` shows them all.")
        titles = {spec.title: name for name, spec in gpu_catalog().items()}
        title = None if find(given, self.gpus) else find(given, titles)
        return titles[title] if title else choose(given, self.gpus, "GPU", CURE)

    def knows(self, parameter: str, name: str) -> bool:
        """Whether a name is defined here or in a catalog."""
        known: dict[str, Container[str]] = {
            "model": {*self.models, *sources.model_catalog()},
            "engine": {*self.engines, *ENGINES},
            "slo": self.slos,
            "trace": self.traces,
        }
        names = (name, split_name(name)[0]) if parameter == "model" else (name,)
        return any(each in known.get(parameter, self.gpus) for each in names)

    def _trace(self, given: str) -> str:
        if given not in self.traces:
            self.read_trace(given, sources.local_path(given, self.folder) or Path(given))
        return given

    def read_trace(self, name: str, path: Path) -> None:
        """Let a name stand for the requests in a file."""
        # It imports pandas, which a command without a trace need not wait for.
        from sweep.inputs.traffic.trace_files import read_requests

        self.requests[name], self.trace_files[name] = read_requests(path, self.trace_columns), path
        self.traces[name] = summarise(self.requests[name])

    def _model(self, given: str) -> str:
        catalog, (base, sizes) = sources.model_catalog(), split_name(given)
        if sizes and given not in self.models and not sources.local_path(given, self.folder):
            return self._named_shape(self._model(base), sizes)
        name = given if given in self.models else find(given, [*self.models, *catalog]) or given
        if name in self.models:
            return name
        if name in catalog:
            spec = sources.catalog_model(name)
        elif path := sources.local_path(name, self.folder):
            spec = sources.read_model(path)
        elif built_in := sources.catalog_name(name):
            spec = ModelSpec(catalog[built_in], name)
        elif sources.is_hub_id(name):
            spec = sources.download_model(name)
        elif "/" in name or name.endswith(".json"):
            raise InputError(f"{name}: no such file or folder. Check the path.")
        else:
            cure = "`sweep list models` shows them all; a config.json or a Hub id works too."
            return choose(name, [*self.models, *catalog], "model", cure)
        self.models[name] = spec
        return name

    def _named_shape(self, base: str, sizes: Sizes) -> str:
        """One that a launch command or a benchmark's record names."""
        name = self.shape(base, sizes)
        if flaw := self.models[name].flaw:
            raise InputError(f"this shape cannot exist. {flaw}")
        for key in sizes:
            if key.partition(".")[0] not in self.models[name].asked:
                raise InputError(f"{base} has no key named {key}. Give sizes under architecture.")
        return name

    def _engine(self, given: str) -> str:
        titles = {spec.title: name for name, spec in ENGINES.items()}
        title = find(given, titles)
        name = titles[title] if title else find(given, [*self.engines, *ENGINES]) or given
        if name in self.engines:
            return name
        if name in ENGINES:
            self.engines[name] = shipped_profile(name)
        elif path := sources.local_path(name, self.folder):
            table = read_toml(path)
            with place(path):
                self.engines[name] = read_profile(table)
        else:
            cure = f"Choose from {listing(ENGINES)}, or give the path of a profile file."
            choose(name, ENGINES, "engine or profile file", cure)
        return name

    def setup(self, gpu: str, model: str) -> Setup:
        """What a profile's factors go by."""
        spec = self.models[model]
        return Setup(self.gpus[gpu], gpu, spec.family, spec.label)

    def with_engines(self, profiles: dict[str, Profile]) -> "Definitions":
        """A copy in which some engines' names stand for other profiles."""
        other = copy(self)
        other.engines = self.engines | profiles
        return other

    def record(self, used: dict[str, set[str]]) -> dict[str, Any]:
        """Every figure behind the names in `used`, which is by parameter."""
        gpus = sorted(used["gpu"] | used["prefill_gpu"])
        return {
            "gpus": {name: self.gpus[name].to_table() for name in gpus},
            "models": {
                name: {"hub_id": self.models[name].hub_id, "config": self.models[name].keys}
                for name in sorted(set(map(self.base_of, used["model"])))
            },
            "engines": {name: self.engines[name].to_table() for name in sorted(used["engine"])},
            "slos": {name: self.slos[name] for name in sorted(used["slo"])},
            "traces": {name: self.traces[name].to_table() for name in sorted(used["trace"])},
        }

    def restore(self, record: dict[str, Any]) -> None:
        """Let names mean what they did when `record` was made."""
        self.gpus |= {name: GpuSpec.read(table) for name, table in record.get("gpus", {}).items()}
        for name, model in record.get("models", {}).items():
            self.models[name] = ModelSpec(model["config"], model["hub_id"])
        self.engines |= {
            name: read_profile(table) for name, table in record.get("engines", {}).items()
        }
        self.slos |= record.get("slos", {})
        self.traces |= {name: Trace.read(table) for name, table in record.get("traces", {}).items()}


def describe(model: PathLike, *, models: dict[str, Any] | None = None) -> dict[str, Any]:
    """Count a model's parameters and the size of its KV cache.

    Args:
        model: A catalog name, a config.json or its folder, a Hub id, or a name in `models`.
        models: Your own definitions by name, as under `[models]` in a grid file.

    Returns:
        Its `total_params` and `active_params`, its `layer_mix`, and the size of its cache.
    """
    definitions = Definitions()
    definitions.define(models=models)
    with place("model"):
        name = definitions.name("model", read_value(PARAMETERS["model"], model))
    return {"name": name, **definitions.models[name].describe()}
