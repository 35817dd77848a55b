"""Engine profiles: the constants that turn a datasheet roofline into a real engine's times."""

import json
import math
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from sweep.inputs.errors import InputError, as_table, known_keys, place, quote
from sweep.inputs.files import DATA, read_toml
from sweep.inputs.gpus import GpuSpec
from sweep.inputs.parameters import PARAMETERS, Parameter
from sweep.inputs.values import read_value
from sweep.version import FORMAT_VERSION

FITTED_ENGINES = ("vllm", "sglang", "trtllm")
ENGINES = (*FITTED_ENGINES, "ideal")


@dataclass(frozen=True)
class Constant:
    """A fitted constant. A fit starts from `typical` and stays between `low` and `high`."""

    name: str
    ideal: float
    low: float
    typical: float
    high: float
    meaning: str


# fmt: off
_TABLE = (
    Constant("compute_efficiency", 1, 0.2, 0.7, 1,
             "share of the 16-bit peak rate that a matrix product reaches"),
    Constant("memory_efficiency", 1, 0.3, 0.85, 1,
             "share of the memory bandwidth that a matrix product reaches"),
    Constant("narrow_compute", 1, 0.5, 0.9, 1.2,
             "efficiency kept at each doubling of the peak rate by a narrower type"),
    Constant("widened_compute", 1, 0.2, 0.75, 1,
             "compute efficiency kept when 4-bit weights are widened inside the product"),
    Constant("small_weight_memory", 1, 0.4, 0.85, 1,
             "memory efficiency that a dense product keeps with 4-bit weights"),
    Constant("overlap_loss", 0, 0.02, 0.2, 0.8,
             "share of the shorter of compute and memory time that the longer does not hide"),
    Constant("attention_compute", 1, 0.2, 0.8, 1.5,
             "attention's compute efficiency, relative to a matrix product's"),
    Constant("attention_memory", 1, 0.3, 0.95, 1.15,
             "attention's memory efficiency, likewise"),
    Constant("elementwise_traffic", 1, 0.2, 1, 4,
             "traffic of norms, activations and residuals, relative to one plain kernel each"),
    Constant("link_efficiency", 1, 0.2, 0.7, 1,
             "share of a link's or the network's bandwidth that a collective reaches"),
    Constant("pcie_efficiency", 1, 0.1, 0.5, 1, "the same over PCIe"),
    Constant("expert_compute", 1, 0.5, 0.85, 1.1,
             "wide experts' compute efficiency, relative to a dense product's"),
    Constant("expert_memory", 1, 0.3, 0.9, 1.15, "experts' memory efficiency, likewise"),
    Constant("expert_half_width", 0, 32, 400, 4096,
             "width of an expert's slice at which it computes at half that efficiency"),
    Constant("expert_padding", 0, 1, 16, 128,
             "rows of padding for each expert that is read"),
    Constant("routing_skew", 0, 0.02, 1, 20,
             "how unevenly popular the experts are, so that a batch reads fewer"),
    Constant("expert_imbalance", 1, 1, 1.08, 1.5,
             "extra rows on the fullest GPU from popular experts, per doubling of the GPUs"),
    Constant("expert_layer_overhead", 0, 1e-6, 3e-5, 4e-4,
             "seconds of routing and sorting, per layer of experts"),
    Constant("kernel_overhead", 0, 1e-6, 4e-6, 2e-5,
             "seconds to launch and drain one kernel"),
    Constant("quantize_overhead", 0, 2e-7, 3e-6, 2e-5,
             "seconds to narrow a product's input"),
    Constant("collective_latency", 0, 1e-6, 6e-6, 1e-4,
             "seconds of a small collective between two GPUs"),
    Constant("ring_latency", 0, 1e-6, 1.2e-5, 5e-5,
             "seconds to start a large collective, per doubling of the GPUs"),
    Constant("step_overhead", 0, 1e-5, 5e-4, 1e-2, "seconds of scheduling, per step"),
    Constant("prefill_kernel_overhead", 0, 1e-6, 1.5e-5, 2e-4,
             "seconds to launch a kernel outside a captured graph, in a step with a prompt"),
    Constant("sequence_overhead", 0, 1e-7, 1e-5, 2e-4,
             "seconds of sampling and bookkeeping, per sequence and step"),
    Constant("request_overhead", 0, 1e-4, 1e-2, 0.2,
             "seconds in the server's front end, per request"),
    Constant("prompt_token_overhead", 0, 1e-8, 2e-6, 5e-5,
             "seconds of tokenising, per prompt token"),
    Constant("admission_steps", 0, 0.1, 1.5, 8,
             "steps that pass between a request's arrival and its being scheduled"),
)
# fmt: on

CONSTANTS = {constant.name: constant for constant in _TABLE}

_LIMITS = {
    "memory_utilization": PARAMETERS["memory_utilization"],
    "memory_reserve": Parameter("memory_reserve", "", "number", "bytes", high=1e12),
    "reserves_output": Parameter("reserves_output", "", "switch"),
    "max_batch_size": PARAMETERS["max_batch_size"],
    "max_batched_tokens": PARAMETERS["max_batched_tokens"],
}
_POSITIVE = Parameter("factor", "", "number", high=1e6)


@dataclass(frozen=True)
class Profile:
    """An engine's constants, their factors by GPU generation, and its default limits."""

    engine: str
    constants: dict[str, float]
    limits: list[dict[str, Any]]  # the first whose conditions a GPU meets applies
    generations: dict[str, dict[str, float]] = field(default_factory=dict)
    left_out_error: dict[str, float] = field(default_factory=dict)  # median, by metric
    fitted_rows: int = 0

    def is_calibrated(self, gpu: GpuSpec) -> bool:
        """Whether the fit saw a GPU of this generation."""
        return gpu.generation in self.generations

    def on(self, gpu: GpuSpec) -> dict[str, float]:
        """The constants and limits that apply on `gpu`."""
        factors, values = self.generations.get(gpu.generation, {}), dict(self.constants)
        for name, factor in factors.items():
            if values[name]:
                low, high = CONSTANTS[name].low, CONSTANTS[name].high
                values[name] = min(max(values[name] * factor, low), high)
        tier = next(
            tier
            for tier in self.limits
            if gpu.memory_capacity >= tier.get("from_memory", 0)
            and gpu.generation != tier.get("except_generation")
        )
        return values | {name: tier[name] for name in _LIMITS}

    def to_table(self) -> dict[str, Any]:
        """The profile as it is stored."""
        return {"format_version": FORMAT_VERSION, **vars(self)}

    def to_toml(self) -> str:
        """The text of a profile file."""

        def entries(table: dict[str, Any]) -> list[str]:
            return [f"{key} = {_toml_value(value)}" for key, value in table.items()]

        head = {"format_version": FORMAT_VERSION, "engine": self.engine}
        lines = [
            "# An engine profile for sweep. Times are in seconds.",
            *entries(head | {"fitted_rows": self.fitted_rows}),
            "\n# Median absolute error on rows that were left out of the fit.\n[left_out_error]",
            *entries(self.left_out_error),
            "\n[constants]",
        ]
        for name, line in zip(self.constants, entries(self.constants), strict=True):
            lines.append(f"{line:<35} # {CONSTANTS[name].meaning}")
        lines.append("\n# The engine's defaults. The first entry that a GPU matches applies.")
        for tier in self.limits:
            lines += ["[[limits]]", *entries(tier), ""]
        lines.append("# Factors on the constants, for each GPU generation that was measured.")
        for generation, factors in self.generations.items():
            lines += [f"[generations.{_toml_value(generation)}]", *entries(factors), ""]
        return "\n".join(lines)


def _toml_value(value: object) -> str:
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else f"{value:.4g}"
    return json.dumps(value, ensure_ascii=False)


@cache
def shipped_profile(engine: str) -> Profile:
    """One of ENGINES."""
    if engine != "ideal":
        return read_profile(read_toml(DATA / "engines" / f"{engine}.toml"))
    limits = dict(zip(_LIMITS, (1.0, 0.0, 0.0, 65536.0, 65536.0), strict=True))
    return Profile("ideal", {name: float(c.ideal) for name, c in CONSTANTS.items()}, [limits])


def read_profile(table: dict[str, Any]) -> Profile:
    """Check a stored profile. A constant that it lacks has its ideal value."""
    version = table.get("format_version")
    if version is None or "constants" not in table:
        raise InputError("not an engine profile. `sweep calibrate` writes one.")
    if version != FORMAT_VERSION:
        raise InputError(
            f"format_version is {quote(version)}, and this release reads {FORMAT_VERSION}. "
            "Upgrade llm-sweep."
        )
    known_keys(table, ("format_version", *Profile.__annotations__))
    constants = shipped_profile("ideal").constants | _numbers(table["constants"], "constants")
    for name, value in constants.items():
        constant = CONSTANTS[name]
        if value != constant.ideal and not constant.low <= value <= constant.high:
            raise InputError(
                f"constants: {name}: {value:g} is out of range: it must lie between "
                f"{constant.low:g} and {constant.high:g}."
            )
    generations = as_table(table.get("generations", {}), "[generations.hopper]")
    metrics = ("ttft", "tpot", "throughput")
    with place("fitted_rows"):
        rows = int(read_value(_POSITIVE, table.get("fitted_rows", 0)))
    with place("limits"):
        limits = _read_limits(table.get("limits"))
    return Profile(
        engine=str(table.get("engine", "")),
        constants=constants,
        limits=limits,
        generations={name: _numbers(t, f"generations.{name}") for name, t in generations.items()},
        left_out_error=_numbers(table.get("left_out_error", {}), "left_out_error", metrics),
        fitted_rows=rows,
    )


def _numbers(
    table: object, where: str, keys: tuple[str, ...] = tuple(CONSTANTS)
) -> dict[str, float]:
    numbers = {}
    with place(where):
        for name, value in known_keys(as_table(table, f"[{where}]"), keys).items():
            with place(name):
                numbers[name] = read_value(_POSITIVE, value)
    return numbers


def _read_limits(tiers: object) -> list[dict[str, Any]]:
    if not isinstance(tiers, list) or not tiers:
        raise InputError("there are none. Copy the [[limits]] entries of a shipped profile.")
    kinds = _LIMITS | {
        "from_memory": _LIMITS["memory_reserve"],
        "except_generation": PARAMETERS["gpu"],
    }
    read = []
    for tier in tiers:
        table = known_keys(as_table(tier, "[[limits]]"), kinds)
        for name in [*_LIMITS, *table.keys() - _LIMITS.keys()]:
            with place(name):
                table[name] = read_value(kinds[name], table.get(name, math.nan))
        read.append(table)
    if read[-1].keys() != _LIMITS.keys():
        raise InputError("the last entry must apply to every GPU. Remove its conditions.")
    return read
