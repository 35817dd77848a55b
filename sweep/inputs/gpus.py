"""The GPU catalog, and GPUs that users define or amend."""

import math
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any

from sweep.inputs.errors import InputError, as_table, choose, find, fold, known_keys, listing, place
from sweep.inputs.files import DATA, read_toml
from sweep.inputs.parameters import PARAMETERS, Parameter
from sweep.inputs.values import read_value

CURE = "`sweep list gpus` shows them all."
FIGURES = (
    "memory_bandwidth",
    "memory_capacity",
    "link_bandwidth",
    "network_bandwidth",
    "price",
    "power",
)
_RATES = {"bf16": "bf16", "fp16": "bf16", "fp8": "fp8", "int8": "int8"}
_RATES |= {"fp4": "fp4", "nvfp4": "fp4", "mxfp4": "fp4"}
_TEXTS = ("title", "generation", "source", "price_source", "price_date", "notes")
_KEYS = {
    **{name: PARAMETERS[name] for name in FIGURES},
    "scale_up_domain": Parameter("scale_up_domain", "", "count", "count", low=1, high=1e6),
    "topology": Parameter("topology", "", "option", options=("switch", "mesh", "pcie")),
}


@dataclass(frozen=True)
class GpuSpec:
    """One accelerator. Rates are dense, and links are per direction."""

    flops: dict[str, float]
    memory_bandwidth: float
    memory_capacity: float
    link_bandwidth: float = 64e9
    network_bandwidth: float = 50e9
    scale_up_domain: float = 8
    topology: str = "switch"
    price: float = math.nan
    power: float = math.nan
    generation: str = ""
    title: str = ""
    source: str = ""
    price_source: str = ""
    price_date: str = ""
    notes: str = ""

    def rate(self, dtype: str) -> float:
        """The rate at which weights of `dtype` compute: the 16-bit one without units for it."""
        if dtype == "mxfp8":  # 8-bit activations on 4-bit weights: FP4 units at the FP8 rate
            dtype = "fp8" if "fp4" in self.flops else "bf16"
        return self.flops.get(_RATES.get(dtype, "bf16"), self.flops["bf16"])

    def to_table(self) -> dict[str, Any]:
        """Every figure that is known."""
        return {key: value for key, value in asdict(self).items() if value == value and value != ""}


@cache
def gpu_catalog() -> dict[str, GpuSpec]:
    """The built-in GPUs by name."""
    return {name: _read(table, None) for name, table in read_toml(DATA / "gpus.toml").items()}


def with_own_gpus(tables: object, known: dict[str, GpuSpec]) -> dict[str, GpuSpec]:
    """`known`, amended and extended by a `[gpus]` table."""
    gpus = dict(known)
    pending = dict(as_table(tables, "[gpus.NAME] and its figures"))
    if find("all", pending):
        raise InputError('gpus.all: the name "all" stands for every GPU. Choose another.')

    def define(name: str, trail: tuple[str, ...]) -> None:
        with place(f"gpus.{name}"):
            table = as_table(pending.pop(name), 'base = "h200-sxm" and the figures that differ')
            table = known_keys(table, ("base", "flops", "peak_flops", *_KEYS, *_TEXTS))
            label = find(name, gpus) or name
            base = table.pop("base", label if label in gpus else None)
            if (first := find(base, pending)) is not None and len(trail) < 50:
                define(first, (*trail, name))
            elif find(base, trail) and not find(base, gpus):
                raise InputError(f"base: {listing([*trail, name])} are based on each other.")
            with place("base"):
                parent = None if base is None else gpus[choose(base, gpus, "GPU", CURE)]
            if (
                parent
                and "price" not in table
                and not math.isnan(parent.price)
                and label not in gpus
            ):
                table.setdefault("price_source", f"assumed equal to that of {base}")
            gpus[label] = _read(table, parent)

    while pending:
        define(next(iter(pending)), ())
    return gpus


def _read(table: dict[str, Any], base: GpuSpec | None) -> GpuSpec:
    fields: dict[str, Any] = {key: str(table[key]) for key in _TEXTS if key in table}
    if "generation" in fields:
        fields["generation"] = fold(fields["generation"])
    for key in _KEYS.keys() & table.keys():
        with place(key):
            fields[key] = read_value(_KEYS[key], table[key])
    if "price" in table:
        fields = {"price_source": "given by the user", "price_date": "", **fields}
    fields["flops"] = _read_rates(table, base.flops if base else {})
    if base is not None:
        return replace(base, **fields)
    missing = [key for key in ("memory_bandwidth", "memory_capacity") if key not in fields]
    if missing or "bf16" not in fields["flops"]:
        missing = missing or ['flops = { bf16 = "1000 TFLOPS" }']
        raise InputError(
            f'{listing(missing)} is missing. Give it, or start from base = "h200-sxm".'
        )
    return GpuSpec(**fields)


def _read_rates(table: dict[str, Any], inherited: dict[str, float]) -> dict[str, float]:
    example = 'flops = { bf16 = "1000 TFLOPS", fp8 = "2000 TFLOPS" }'
    if "peak_flops" in table:
        raise InputError(f"peak_flops: a GPU has one rate for each precision. Write {example}.")
    rates = dict(inherited)
    with place("flops"):
        given = known_keys(as_table(table.get("flops", {}), example), _RATES)
        for dtype in sorted(given, reverse=True):  # bf16 comes last, and so wins over fp16
            with place(dtype):
                rates[_RATES[dtype]] = read_value(PARAMETERS["peak_flops"], given[dtype])
    return rates
