"""The GPU catalog, and GPUs that users define or amend."""

import math
from functools import cache
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from sweep.inputs.errors import (
    InputError,
    as_table,
    bases_first,
    choose,
    find,
    fold,
    known_keys,
    listing,
    place,
)
from sweep.inputs.files import shipped
from sweep.inputs.parameters import PARAMETERS, Parameter
from sweep.inputs.schema import Record, like
from sweep.inputs.units import show

CURE = "`sweep list gpus` shows them all."
FIGURES = (
    "memory_bandwidth",
    "memory_capacity",
    "link_bandwidth",
    "network_bandwidth",
    "scale_up_domain",
    "price",
    "power",
)
DEFAULT_LINK = 64e9
GPUS_IN_A_HOST, GPUS_IN_A_TRAY = 8, 4
MAX_HOST_MEMORY = 378 * 2**30
"""For each GPU, in the largest server of those behind the catalog's `host_memory`."""
LISTED_PRICE_SOURCE = "SemiAnalysis's estimate"

_RATES = {"bf16": "bf16", "fp16": "bf16", "fp8": "fp8", "int8": "int8"}
_RATES |= {"fp4": "fp4", "nvfp4": "fp4", "mxfp4": "fp4"}
_EXAMPLE = 'flops = { bf16 = "1000 TFLOPS", fp8 = "2000 TFLOPS" }'
_TOPOLOGY = Parameter("topology", "", "option", options=("switch", "mesh", "pcie"))

Price = Annotated[float, like(PARAMETERS["price"])]
Power = Annotated[float, like(PARAMETERS["power"])]
Bandwidth = Annotated[float, like(PARAMETERS["link_bandwidth"])]
Label = Annotated[str, AfterValidator(fold)]
Text = Annotated[str, BeforeValidator(str)]


class GpuSpec(Record):
    """One accelerator. Rates are dense, and links are per direction."""

    flops: dict[str, Annotated[float, like(PARAMETERS["peak_flops"])]]
    memory_bandwidth: Annotated[float, like(PARAMETERS["memory_bandwidth"])]
    memory_capacity: Annotated[float, like(PARAMETERS["memory_capacity"])]
    link_bandwidth: Bandwidth = DEFAULT_LINK
    network_bandwidth: Bandwidth = 50e9
    host_bandwidth: Bandwidth = 26e9  # PCIe 4
    host_memory: Annotated[float, like(PARAMETERS["memory_capacity"])] = math.nan  # its share
    scale_up_domain: Annotated[float, like(PARAMETERS["scale_up_domain"])] = 8.0
    topology: Annotated[str, like(_TOPOLOGY)] = "switch"
    price: Price = math.nan
    rented_price: Price = math.nan
    owned_price: Price = math.nan
    power: Power = math.nan
    host_power: Power = math.nan
    vendor: Label = ""
    generation: Label = ""
    title: Text = ""
    source: Text = ""
    price_source: Text = ""
    price_date: Text = ""
    notes: Text = ""

    @property
    def maker(self) -> str:
        """The vendor, or else that of the catalog's GPUs of its generation."""
        kin = (g.vendor for g in gpu_catalog().values() if g.generation == self.generation != "")
        return self.vendor or next(kin, "")

    @property
    def is_in_rack(self) -> bool:
        """Whether NVLink joins it to the GPUs of other hosts."""
        return self.maker == "nvidia" and self.scale_up_domain > GPUS_IN_A_HOST

    @property
    def per_host(self) -> int:
        """A rack is made of small trays, and a chip with no peers is a computer of its own."""
        if self.is_in_rack:
            return GPUS_IN_A_TRAY
        return 1 if self.scale_up_domain == 1 else GPUS_IN_A_HOST

    @property
    def usual_host_memory(self) -> float:
        """Its `host_memory`, or where that is unknown, the most that any GPU has."""
        return MAX_HOST_MEMORY if math.isnan(self.host_memory) else self.host_memory

    def rate(self, dtype: str) -> float:
        """The rate at which weights of `dtype` compute: the 16-bit one without units for it."""
        if dtype == "mxfp8":  # Microscaled 8-bit GEMMs need the units that FP4 came with.
            dtype = "fp8" if "fp4" in self.flops else "bf16"
        if dtype == "nvfp4" and self.maker not in ("nvidia", ""):  # Others' FP4 is MXFP4.
            dtype = "bf16"
        return self.flops.get(_RATES.get(dtype, "bf16"), self.flops["bf16"])

    def host_remark(self, name: str, host_cache: float) -> str:
        """What to say of a `host_cache` that only some of its servers hold. Refuse one that none
        does."""
        if not host_cache > (most := self.usual_host_memory):
            return ""
        remark = (
            f"host_cache: {show(host_cache, 'bytes')} for each GPU is more than the host's memory, "
            f"which is {show(most, 'bytes')} for each {name}. Lower it, or if your servers have "
            f"more, set host_memory under [gpus.{name}]."
        )
        if host_cache > max(most, MAX_HOST_MEMORY):
            raise InputError(remark)
        return remark

    def price_on(self, price_list: str) -> float:
        """USD per hour; NaN if that list lacks the GPU."""
        return {"rented": self.rented_price, "owned": self.owned_price}.get(price_list, self.price)


@cache
def gpu_catalog() -> dict[str, GpuSpec]:
    """The built-in GPUs by name."""
    return {name: GpuSpec.read(table) for name, table in shipped("gpus.toml").items()}


def with_own_gpus(tables: object, known: dict[str, GpuSpec]) -> dict[str, GpuSpec]:
    """`known`, amended and extended by a `[gpus]` table."""
    gpus, tables = dict(known), as_table(tables, "[gpus.NAME] and its figures")
    if find("all", tables):
        raise InputError('gpus.all: the name "all" stands for every GPU. Choose another.')
    for name in bases_first(tables, "gpus"):
        with place(f"gpus.{name}"):
            table = as_table(tables[name], 'base = "h200-sxm" and the figures that differ')
            table = known_keys(table, ("base", "peak_flops", *GpuSpec.model_fields))
            label = find(name, gpus) or name
            base = table.pop("base", label if label in gpus else None)
            with place("base"):
                inherited = {} if base is None else gpus[choose(base, gpus, "GPU", CURE)].to_table()
            if "price" in table:  # The user's own price holds on every list.
                inherited |= dict.fromkeys(("rented_price", "owned_price"), table["price"])
                inherited |= {"price_source": "given by the user", "price_date": ""}
            elif "price" in inherited and label not in gpus:
                inherited["price_source"] = f"assumed equal to that of {base}"
            if "generation" in table:
                inherited.pop("vendor", None)
            gpus[label] = _amended(inherited, table)
    return gpus


def _amended(inherited: dict[str, Any], table: dict[str, Any]) -> GpuSpec:
    if "peak_flops" in table:
        raise InputError(f"peak_flops: a GPU has one rate for each precision. Write {_EXAMPLE}.")
    with place("flops"):
        given = known_keys(as_table(table.get("flops", {}), _EXAMPLE), _RATES)
    # bf16 comes last, and so wins over fp16.
    rates = {_RATES[dtype]: given[dtype] for dtype in sorted(given, reverse=True)}
    fields = inherited | table | {"flops": inherited.get("flops", {}) | rates}
    missing = [key for key in ("memory_bandwidth", "memory_capacity") if key not in fields]
    if missing or "bf16" not in fields["flops"]:
        missing = missing or ['flops = { bf16 = "1000 TFLOPS" }']
        raise InputError(
            f'{listing(missing)} is missing. Give it, or start from base = "h200-sxm".'
        )
    return GpuSpec.read(fields)
