"""How an engine's flags and metrics are read. The names of the flags are those that it is started
with, so a reading asks for them by the parameter that they stand for."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sweep.engines.process import Flag
from sweep.inputs.errors import InputError, fold, quote
from sweep.inputs.shell.words import is_known, shown

LAYOUT = ("tp", "pp", "attention_dp", "expert_parallel")
MEMORY = ("memory_utilization", *LAYOUT)
_SIZES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_QUANTIZATIONS = {
    "w4a": "int4",
    "mxfp4": "mxfp4",
    "fp4": "nvfp4",
    "fp8": "fp8",
    "int8": "int8",
    "awq": "int4",
    "gptq": "int4",
}
"""Our dtype, by the first part that an engine's name of a quantisation contains."""
_CACHE_DTYPES = {
    "auto": None,
    "bfloat16": "bf16",
    "bf16": "bf16",
    "float16": "fp16",
    "fp16": "fp16",
}


class Given:
    """What one server was started with. A key is a flag, with dots for the entries of its table, or
    else the parameter that a flag stands for."""

    def __init__(
        self, values: Mapping[str, Any], flags: Iterable[Flag], environment: Mapping[str, str]
    ) -> None:
        """`values` are by the `fold` of each flag's name."""
        self._values, self.environment = values, environment
        self._names = {flag.parameter: flag.name for flag in flags if flag.parameter}

    def name(self, key: str) -> str:
        """That of the flag."""
        return self._names.get(key, key)

    def __getitem__(self, key: str) -> Any:
        """None if it was not given."""
        first, *path = self.name(key).split(".")
        value = self._values.get(fold(first))
        for entry in path:
            value = self._table(first, value).get(entry)
        return value

    def table(self, key: str) -> dict[str, Any]:
        """An empty one if it was not given."""
        return self._table(key, self[key])

    def _table(self, key: str, value: Any) -> dict[str, Any]:
        if not isinstance(value, dict | None):
            raise self.fault(key, value, "a table in JSON")
        return value or {}

    def text(self, key: str) -> str:
        """Empty if it was not given."""
        value = self[key]
        if not is_known(str(value)):
            raise self.fault(key, value, "text")
        return "" if value is None else str(value)

    def number(self, key: str) -> float | None:
        """It may be written as vLLM allows, such as 32k."""
        return self.as_number(key, self[key])

    def as_number(self, key: str, value: Any) -> float | None:
        """The same, of a value that stands somewhere in the table `key`."""
        if value is None:
            return None
        if not (match := re.fullmatch(r"(-?\d*\.?\d+(?:e[-+]?\d+)?)([kmgKMG]?)", str(value))):
            raise self.fault(key, value, "a number")
        return float(match[1]) * _SIZES[match[2]]

    def count(self, key: str) -> int:
        """One if it was not given."""
        number = self.number(key)
        if number is not None and not (1 <= number < math.inf and number.is_integer()):
            raise self.fault(key, self[key], "a whole number from 1")
        return int(number or 1)

    def is_on(self, key: str) -> bool:
        """Whether it was given, and not as false or 0."""
        return str(self[key]).lower() not in ("none", "false", "0", "0.0", "{}")

    def is_off(self, key: str) -> bool:
        """Whether it was given as false."""
        return self[key] is not None and not self.is_on(key)

    def fault(self, key: str, value: Any, expected: str) -> InputError:
        """The error for a value that cannot be read."""
        cure = f"Correct it{f', or give {key} to tune' if key in self._names else ''}."
        if is_known(str(value)):
            found = "nothing" if value is True else quote(value)
            return InputError(f"{self.name(key)}: expected {expected}, not {found}. {cure}")
        return InputError(
            f"{self.name(key)}: only running it would tell what {shown(value)} is. "
            + cure.replace("Correct it", "Write the value in its place")
        )


class Doubt(NamedTuple):
    """Something in a command that matters and is not modelled."""

    text: str
    fixes: tuple[str, ...] = ()  # the parameters that cannot be changed safely beside it


class MetricNames(NamedTuple):
    """An engine's, after the prefix. Of several, the first that a dump has counts."""

    prefix: str
    path: str
    switch: str  # how to turn them on
    requests: str
    lengths: tuple[str, str]  # the histograms of prompts and of outputs
    tpot: tuple[str, ...]
    hits: tuple[tuple[str, str], ...]  # the tokens that hit, and all
    cache: str
    cache_tokens: Callable[[dict[str, str], float, int], float]
    """Those of one attention rank, from a sample's labels and value and the number of samples."""
    labels: tuple[str, str] = ("", "")  # of that metric: `memory_utilization` and `kv_dtype`
    accept_length: str = ""  # a gauge of the tokens of a step
    accepted: tuple[str, str] | None = None  # or else counts of the accepted tokens, and of steps


@dataclass(frozen=True)
class Reader:
    """What an engine's module says of reading it."""

    programs: tuple[str, ...]  # the words after which its arguments come
    model_flag: str  # which its first plain argument stands for too
    file_flags: tuple[str, ...]  # that name a YAML file of further settings
    aliases: dict[str, str]
    readings: dict[str, Callable[[Given], Any]]
    """By parameter, None where the command says nothing. Others with a flag are that flag's value.
    Besides, `role` is a Server's, `ranks` are the attention ranks, `copies` the replicas that one
    command starts, and `free_share` is as in Capacity."""
    is_follower: Callable[[Given], bool]
    unmodelled: dict[str, Doubt]  # by flag
    doubts: Callable[[Given], list[Doubt]]
    metrics: MetricNames
    replaced: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """By parameter, the flags that are never written and must go when it changes."""
    graph_limits: tuple[str, ...] = ()  # the flags of the largest batch that has a CUDA graph
    image: str = ""  # part of the name of an image that starts it without a command
    file_overrides: bool = False  # the command line


def quantization_dtype(method: object) -> str | None:
    """Ours, for an engine's name of a quantisation."""
    return next((dtype for part, dtype in _QUANTIZATIONS.items() if part in str(method)), None)


def kv_dtype(given: Given) -> str | None:
    """Any other type is taken as FP8."""
    return _CACHE_DTYPES.get(given.text("kv_dtype") or "auto", "fp8")


def cache_doubts(given: Given) -> list[Doubt]:
    """That of a cache type which is not ours."""
    name = shown(str(given["kv_dtype"] or "auto"))
    if name in _CACHE_DTYPES or name.startswith("fp8"):
        return []
    return [Doubt(f"a KV cache in {name}, which is taken as FP8", ("kv_dtype",))]


def positive(number: float | None) -> float | None:
    """The engines take -1 for no limit."""
    return number if number and number > 0 else None


def is_above_zero(rank: object) -> bool:
    """One that is not known is taken as the first."""
    return str(rank).isdigit() and int(str(rank)) > 0


def for_all_ranks(number: float | None, ranks: int) -> float | None:
    """From a figure for each attention rank."""
    return number and number * ranks


def other_speculation(method: str) -> Doubt:
    """Where the drafts come from no model."""
    return Doubt(f"speculation by {shown(method)}", ("draft_tokens",))


NO_GRAPHS = Doubt("running without CUDA graphs, which slows small batches most")
GRAPH_LIMIT = Doubt("larger batches, which run without CUDA graphs")
GRAPH_SIZES = Doubt("the sizes of CUDA graphs", ("max_batch_size",))
OTHER_KERNELS = Doubt("a choice of kernels; check that they suit any change")
LORA = Doubt("LoRA adapters")
CPU_WEIGHTS = Doubt("weights in the host's memory", MEMORY)
FIXED_CACHE = Doubt("a fixed size of the KV cache, unless the metrics give it", MEMORY)
UNCHUNKED = Doubt("prompts that are not chunked", ("max_batched_tokens",))
OTHER_CONFIG = Doubt("changes to the model's config")
OTHER_PARALLELISM = Doubt("context parallelism in prefill", LAYOUT)
NO_OVERLAP = Doubt("scheduling that does not overlap the steps")
STREAM_INTERVAL = Doubt("streaming several tokens at a time")
MIXED_RANKS = Doubt(
    "attention ranks of several GPUs each, which are taken as one for each GPU",
    (*LAYOUT, "context_parallel", "max_batch_size", "max_batched_tokens"),
)
