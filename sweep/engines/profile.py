"""Engine profiles: an engine's fitted constants, its default limits and its error bars."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import tomli_w
from pydantic import AfterValidator, BeforeValidator

from sweep.engines.constants import CONSTANTS
from sweep.engines.registry import engine_spec
from sweep.engines.spec import EngineSpec
from sweep.inputs.errors import InputError, as_table, known_keys, quote
from sweep.inputs.gpus import GpuSpec
from sweep.inputs.parameters import MAX_COUNT, PARAMETERS, Parameter
from sweep.inputs.schema import Record, like
from sweep.version import FORMAT_VERSION

PROFILES = Path(__file__).parent / "profiles"

Number = Annotated[float, like(Parameter("factor", "", "number", high=1e6))]
Bytes = Annotated[float, like(Parameter("bytes", "", "number", "bytes", high=1e12))]
Switch = Annotated[float, like(Parameter("switch", "", "switch"))]
Share = Annotated[float, like(PARAMETERS["memory_utilization"])]


def _keyed(keys: Any) -> BeforeValidator:
    return BeforeValidator(lambda table: known_keys(as_table(table, "NAME = 1.0"), keys))


ByConstant = Annotated[dict[str, Number], _keyed(CONSTANTS)]
ByMetric = Annotated[dict[str, Number], _keyed(("ttft", "tpot", "throughput"))]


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
    expert_tile: Number = (
        1.0  # 4-bit experts are padded to this many columns and twice as many rows
    )
    # These three make up the engine's own choice of fraction, which the user's replaces.
    margin: Bytes = 0.0
    token_margin: Bytes = 0.0
    free_share: Share = 1.0  # of what is then left
    state_width: Number = 2.0  # bytes per element of a recurrent state, unless the config says
    state_share: Number = 0.0  # of the cache that is set aside for states; 0 shares it freely

    def applies_to(self, gpu: GpuSpec) -> bool:
        """Whether `gpu` meets the conditions."""
        excepted = self.except_generation and gpu.generation == self.except_generation
        wanted = self.only_vendor in ("", gpu.maker)
        return gpu.memory_capacity >= self.from_memory and wanted and not excepted


_CONDITIONS = {"from_memory", "except_generation", "only_vendor"}


def _in_range(given: dict[str, float]) -> dict[str, float]:
    for name, value in given.items():
        constant = CONSTANTS[name]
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
    fitted_rows: Annotated[int, like(Parameter("rows", "", "count", "count"))] = 0
    left_out_error: ByMetric = {}  # the median
    error_bars: dict[str, ByMetric] = {}  # by kind of point; see `evidence.error_bars`
    blocks: list[str] = []  # the kinds that the fit saw
    constants: Annotated[ByConstant, AfterValidator(_in_range)]
    limits: Annotated[list[Limits], AfterValidator(_ends_in_general)]  # the first that applies
    generations: dict[str, ByConstant] = {}  # factors, for those that were measured
    vendors: dict[str, ByConstant] = {}  # factors, for a measured vendor's other generations

    @property
    def spec(self) -> EngineSpec:
        """What is known of its engine."""
        return engine_spec(self.engine)

    def is_calibrated(self, gpu: GpuSpec) -> bool:
        """Whether the fit saw a GPU of this generation."""
        return gpu.generation in self.generations and self.runs_on(gpu)

    def runs_on(self, gpu: GpuSpec) -> bool:
        """Whether its engine runs on `gpu`."""
        return self.spec.runs_on(gpu.maker)

    def factors_on(self, gpu: GpuSpec) -> dict[str, float]:
        """Those on the constants."""
        return self.generations.get(gpu.generation, self.vendors.get(gpu.maker, {}))

    def on(self, gpu: GpuSpec) -> dict[str, float]:
        """The fields of `formulas.records.Engine` on `gpu`."""
        values = dict(self.constants)
        for name, factor in self.factors_on(gpu).items():
            if values[name]:
                low, high = CONSTANTS[name].low, CONSTANTS[name].high
                values[name] = min(max(values[name] * factor, low), high)
        tier = next(tier for tier in self.limits if tier.applies_to(gpu))
        dispatched = self.spec.dispatch_tokens.get(gpu.maker, MAX_COUNT)
        traits = {"splits_dense": self.spec.splits_dense, "dispatch_tokens": dispatched}
        return values | tier.model_dump(exclude=_CONDITIONS) | traits

    def to_toml(self) -> str:
        """The text of a profile file."""
        limits = [tier.model_dump(exclude_defaults=True) for tier in self.limits]
        heading = "# An engine profile for sweep. Times are in seconds.\n"
        return heading + tomli_w.dumps(self.to_table() | {"limits": limits})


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
