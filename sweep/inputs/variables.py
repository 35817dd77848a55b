"""The table of a result's variables."""

from dataclasses import dataclass

from sweep.formulas.codes import Bound, Status
from sweep.inputs.parameters import PARAMETERS

STATUS, LIMITED_BY = Status.names(), Bound.names()
EVIDENCE = ("measured", "similar", "extrapolated")


@dataclass(frozen=True)
class Variable:
    """One variable of a result."""

    name: str
    unit: str
    long_name: str
    needs: tuple[str, ...] = ()  # keys of NEEDS
    more_is_better: bool = False
    flags: tuple[str, ...] = ()
    on_request: bool = False  # it comes only when `outputs` names it

    @property
    def dtype(self) -> str:
        """Its NumPy type."""
        return "int8" if self.flags else "float32"


NEEDS = {
    "search": 'batch_size = "max"',
    "fleet": "request_rate or gpu_budget (or users or replicas)",
    "load": "request_rate or users",
    "sized": "a fleet whose replicas are not given",
    "disaggregated": 'serving = "disaggregated"',
    "slopes": "sensitivities",
    "price slopes": "price among the sensitivities",
}


def _extra(name: str, unit: str, long_name: str, more_is_better: bool = False) -> Variable:
    return Variable(name, unit, long_name, more_is_better=more_is_better, on_request=True)


_TABLE = (
    Variable("ttft", "s", "Time to first token"),
    Variable("tpot", "s", "Time per output token"),
    Variable("latency", "s", "Request latency"),
    Variable("throughput", "tokens/s", "Output throughput of a replica", more_is_better=True),
    Variable("throughput_per_gpu", "tokens/s", "Output throughput per GPU", more_is_better=True),
    Variable("request_throughput", "requests/s", "Request rate of a replica", more_is_better=True),
    Variable("concurrency", "1", "Requests in flight per replica", more_is_better=True),
    Variable("gpu_count", "1", "GPUs per replica"),
    Variable("weight_memory", "bytes", "Weights on the fullest GPU"),
    Variable("kv_memory", "bytes", "KV cache on the fullest GPU"),
    Variable("cost_per_million_tokens", "USD", "Cost per million output tokens"),
    Variable("energy_per_token", "J", "GPU energy per output token"),
    Variable("prefill_compute_share", "1", "Compute-bound share of prefill"),
    Variable("decode_compute_share", "1", "Compute-bound share of decode"),
    Variable("status", "1", "Whether the point runs and meets its SLOs", flags=STATUS),
    Variable("limited_by", "1", "What stops the batch from growing", ("search",), flags=LIMITED_BY),
    Variable("replicas", "1", "Replicas in the fleet", ("fleet", "sized")),
    Variable("prefill_replicas", "1", "Prefill replicas in the fleet", ("fleet", "disaggregated")),
    Variable("fleet_gpus", "1", "GPUs in the fleet", ("fleet",)),
    Variable("fleet_cost_per_hour", "USD/h", "Cost of the fleet", ("fleet",)),
    Variable(
        "fleet_request_throughput", "requests/s", "Rate that the fleet can carry", ("fleet",), True
    ),
    Variable(
        "prefill_replicas_per_decode",
        "1",
        "Prefill replicas per decode replica",
        ("disaggregated",),
    ),
    Variable(
        "utilization",
        "1",
        "Load over the most that the fleet can carry within its SLOs",
        ("load",),
        on_request=True,
    ),
    _extra("tokens_per_user", "tokens/s", "Output speed of one user", True),
    _extra("total_throughput_per_gpu", "tokens/s", "Input and output throughput per GPU", True),
    _extra("cache_hit_rate", "1", "Prefix cache hit rate", True),
    _extra("kv_capacity", "bytes", "Room for the cache on the fullest GPU", True),
    _extra("power_draw", "W", "Mean power of one GPU"),
    _extra("throughput_per_megawatt", "tokens/s", "Output throughput per provisioned MW", True),
    _extra("input_cost_per_million_tokens", "USD", "Cost of prefill per million input tokens"),
    _extra("output_cost_per_million_tokens", "USD", "Cost of decode per million output tokens"),
    _extra("ttft_error", "1", "Relative error of TTFT: this point's 80% interval"),
    _extra("tpot_error", "1", "The same for TPOT"),
    _extra("throughput_error", "1", "The same for throughput"),
    Variable(
        "evidence", "1", "Whether runs like this point were fitted", flags=EVIDENCE, on_request=True
    ),
    Variable("ttft_sensitivity", "1", "d ln(ttft) / d ln(parameter)", ("slopes",)),
    Variable("tpot_sensitivity", "1", "d ln(tpot) / d ln(parameter)", ("slopes",)),
    Variable("throughput_sensitivity", "1", "d ln(throughput) / d ln(parameter)", ("slopes",)),
    Variable(
        "cost_per_million_tokens_sensitivity",
        "1",
        "d ln(cost) / d ln(parameter)",
        ("price slopes",),
    ),
)

VARIABLES = {variable.name: variable for variable in _TABLE}

OF_A_PLAN = {
    "plan_rank": "Place in the plan's list, from 0",
    "confirmed": "Whether a simulation that settled met the SLOs",
    "fleet_gpus_low": "GPUs in the fleet: the low end of the 80% interval",
    "fleet_gpus_high": "GPUs in the fleet: the high end of the 80% interval",
    "chance_cheapest": "Chance to be the best of the deployments listed",
}
"""What a saved plan has besides, for the deployments that it lists."""


PARAMETER_COUNTS = {"total_params": "Total parameters", "active_params": "Active parameters"}
"""The coordinates that a result with `architecture` has besides its keys."""


def applicable(traits: set[str], extras: bool = False) -> tuple[str, ...]:
    """The variables of a run with `traits`, which are keys of NEEDS."""
    return tuple(
        name
        for name, variable in VARIABLES.items()
        if traits >= set(variable.needs) and (extras or not variable.on_request)
    )


def computed(traits: set[str]) -> tuple[str, ...]:
    """Every variable that the formulas work out: all but the error bars and the evidence."""
    names = applicable(traits, extras=True)
    return tuple(name for name in names if not name.endswith(("_error", "evidence")))


def attributes(name: str) -> dict[str, object]:
    """The netCDF attributes of a variable or a parameter's coordinate."""
    if name in VARIABLES:
        return {"units": VARIABLES[name].unit, "long_name": VARIABLES[name].long_name}
    if long_name := (OF_A_PLAN | PARAMETER_COUNTS).get(name):
        return {"units": "1", "long_name": long_name}
    if name not in PARAMETERS:
        return {}
    parameter = PARAMETERS[name]
    if parameter.kind not in ("count", "number"):
        return {"long_name": parameter.help}
    return {"units": unit_of(name), "long_name": parameter.help}


def unit_of(name: str) -> str:
    """The base unit of a variable or parameter; "1" where it has none."""
    if name in VARIABLES:
        return VARIABLES[name].unit
    unit = PARAMETERS[name].unit if name in PARAMETERS else "1"
    return "1" if unit in ("count", "share") else unit
