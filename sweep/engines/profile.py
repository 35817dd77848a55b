"""Engine profiles: an engine's fitted constants, its default limits, and the evidence."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import tomli_w
from pydantic import AfterValidator

from sweep.engines.constants import CONSTANTS
from sweep.engines.fitted import ByConstant, ByMetric, Count, Evidence, Number, OwnSetup, Setup
from sweep.engines.registry import REAL_ENGINES, engine_spec
from sweep.engines.retired import RETIRED, migrated
from sweep.engines.spec import EngineSpec
from sweep.inputs.errors import InputError, quote
from sweep.inputs.gpus import GpuSpec
from sweep.inputs.parameters import MAX_COUNT, PARAMETERS, Parameter
from sweep.inputs.schema import Record, like
from sweep.version import FORMAT_VERSION

PROFILES = Path(__file__).parent / "profiles"

Bytes = Annotated[float, like(Parameter("bytes", "", "number", "bytes", high=1e12))]
Switch = Annotated[float, like(Parameter("switch", "", "switch"))]
Share = Annotated[float, like(PARAMETERS["memory_utilization"])]


class Limits(Record):
    """An engine's defaults on the GPUs that meet the conditions.

    `formulas.step.memory.cache_capacity` has the rule that they go into.
    """

    from_memory: Bytes = 0.0
    except_generation: str = ""
    only_vendor: str = ""

    max_batch_size: Annotated[float, like(PARAMETERS["max_batch_size"])]
    max_batched_tokens: Annotated[float, like(PARAMETERS["max_batched_tokens"])]
    shares_budget: Switch = 0.0  # the attention ranks divide max_batched_tokens among them
    reserves_output: Switch  # a request is admitted only with room for its whole output
    memory_utilization: Share
    memory_reserve: Bytes  # the context, graphs and workspaces
    parallel_reserve: Bytes = 0.0  # communication buffers, with tp above 1
    rank_reserve: Bytes = 0.0  # further ones, with attention_dp
    activation_copies: Number = 0.0  # of a step's widest tensors
    logit_bytes: Number = 0.0  # for each sequence that may run and each word of the vocabulary
    vision_reserve: Bytes = 0.0  # for encoding an image
    index_workspace: Bytes = 0.0  # of sparse MLA, for each token of the longest context
    expert_tile: Number = 1.0  # 4-bit experts are padded to so many columns, and twice the rows
    # These three make up the engine's own choice of fraction, which the user's replaces.
    margin: Bytes = 0.0
    token_margin: Bytes = 0.0
    free_share: Share = 1.0  # of what is then left
    state_width: Number = 2.0  # bytes per element of a recurrent state, unless the config says
    state_share: Number = 0.0  # of the cache that is set aside for states; 0 shares it freely
    state_slots: Number = 1.0  # states that a request takes while the prefix cache is on

    def applies_to(self, gpu: GpuSpec) -> bool:
        """Whether `gpu` meets the conditions."""
        excepted = self.except_generation and gpu.generation == self.except_generation
        wanted = self.only_vendor in ("", gpu.maker)
        return gpu.memory_capacity >= self.from_memory and wanted and not excepted


_CONDITIONS = {"from_memory", "except_generation", "only_vendor"}


def _in_range(given: dict[str, float]) -> dict[str, float]:
    for name in given.keys() - RETIRED:
        constant, value = CONSTANTS[name], given[name]
        if value != constant.ideal and not constant.low <= value <= constant.high:
            raise InputError(
                f"{name}: {value:g} is out of range: it must lie between "
                f"{constant.low:g} and {constant.high:g}."
            )
    return {name: float(constant.ideal) for name, constant in CONSTANTS.items()} | given


def _ends_in_general(tiers: list[Limits]) -> list[Limits]:
    if not tiers:
        raise InputError("there are none. Copy the [[limits]] entries of a shipped profile.")
    if any(getattr(tiers[-1], name) for name in _CONDITIONS):
        raise InputError("the last entry must apply to every GPU. Remove its conditions.")
    return tiers


class Profile(Record):
    """One engine."""

    format_version: int = FORMAT_VERSION
    engine: str = ""
    fitted_rows: Count = 0
    left_out_error: ByMetric = {}  # the median
    constants: Annotated[ByConstant, AfterValidator(_in_range)]
    limits: Annotated[list[Limits], AfterValidator(_ends_in_general)]  # the first that applies
    # Factors on the constants.
    generations: dict[str, ByConstant] = {}  # for those that were measured, with any engine
    vendors: dict[str, ByConstant] = {}  # for a measured vendor's other generations
    families: dict[str, ByConstant] = {}  # for those of models that were measured
    pairings: dict[str, dict[str, ByConstant]] = {}  # for a generation and a family, run together
    setups: list[OwnSetup] = []  # for those that `calibrate` was given
    evidence: Evidence | None = None
    # Older profiles have these in place of `evidence`.
    error_bars: dict[str, ByMetric] = {}
    blocks: list[str] = []

    @property
    def spec(self) -> EngineSpec:
        """What is known of its engine."""
        return engine_spec(self.engine)

    @property
    def general_limits(self) -> Limits:
        """Those on any GPU that no other entry is for."""
        return self.limits[-1]

    @property
    def basis(self) -> Evidence | None:
        """Its evidence. A profile with the error bars of an earlier release has today's."""
        if self.evidence is None and self.error_bars and self.engine in REAL_ENGINES:
            return shipped_profile(self.engine).evidence
        return self.evidence

    @property
    def measured_generations(self) -> list[str]:
        """Those on which the fit saw this engine."""
        return list(filter(None, self.evidence.runs if self.evidence else self.generations))

    def is_calibrated(self, gpu: GpuSpec) -> bool:
        """Whether the fit saw this engine on a GPU of this generation."""
        return gpu.generation in self.measured_generations and self.runs_on(gpu)

    def runs_on(self, gpu: GpuSpec) -> bool:
        """Whether its engine runs on `gpu`."""
        return self.spec.runs_on(gpu.maker)

    def factors_on(self, gpu: GpuSpec) -> dict[str, float]:
        """Those on the constants."""
        return self.generations.get(gpu.generation, self.vendors.get(gpu.maker, {}))

    def own(self, setup: Setup) -> OwnSetup | None:
        """What `calibrate` found of a set-up."""
        names = setup.gpu_name, setup.model
        return next((own for own in self.setups if (own.gpu, own.model) == names), None)

    def constants_for(self, setup: Setup) -> dict[str, float]:
        """The constants times every factor that applies, each within its range."""
        values, own = dict(self.constants), self.own(setup)
        paired = self.pairings.get(setup.gpu.generation, {}).get(setup.family, {})
        tables = self.factors_on(setup.gpu), self.families.get(setup.family, {}), paired
        for factors in (*tables, own.factors if own else {}):
            for name in factors.keys() & values.keys():
                values[name] *= factors[name]
        return {
            name: CONSTANTS[name].kept_in_range(value) for name, value in migrated(values).items()
        }

    def on(self, setup: Setup) -> dict[str, float]:
        """The fields of `formulas.records.Engine`."""
        gpu, values = setup.gpu, self.constants_for(setup)
        tier = next(tier for tier in self.limits if tier.applies_to(gpu))
        dispatched = self.spec.dispatch_tokens.get(gpu.maker, MAX_COUNT)
        traits = {"splits_dense": self.spec.splits_dense, "dispatch_tokens": dispatched}
        return values | tier.model_dump(exclude=_CONDITIONS) | traits

    def to_toml(self) -> str:
        """The text of a profile file."""
        limits = [tier.model_dump(exclude_defaults=True) for tier in self.limits]
        heading = "# An engine profile for sweep. Times are in seconds.\n"
        tables = {key: value for key, value in self.to_table().items() if value not in ({}, [])}
        return heading + tomli_w.dumps(tables | {"limits": limits})


@cache
def shipped_profile(engine: str) -> Profile:
    """That of one of `registry.ENGINES`."""
    return read_profile(tomllib.loads((PROFILES / f"{engine}.toml").read_text(encoding="utf-8")))


def read_profile(table: dict[str, Any]) -> Profile:
    """Check a stored profile."""
    version = table.get("format_version")
    if version is None or "constants" not in table:
        raise InputError("not an engine profile. `sweep calibrate` writes one.")
    if version != FORMAT_VERSION:
        raise InputError(
            f"format_version is {quote(version)}, and this release reads {FORMAT_VERSION}. "
            "Upgrade llm-sweep."
        )
    return Profile.read({"limits": []} | table)
