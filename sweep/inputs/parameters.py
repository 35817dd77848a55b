"""The parameter table. Validation, flags, netCDF attributes and the reference page come from it."""

import math
from dataclasses import dataclass
from typing import Literal

UNSET = math.nan


@dataclass(frozen=True)
class Parameter:
    """One thing that a user can fix or sweep."""

    name: str
    help: str
    kind: Literal["name", "option", "switch", "count", "number"]
    unit: str = "1"  # a key of `units.UNITS`
    default: object = UNSET
    low: float = 0
    high: float = math.inf
    plausible: tuple[float, float] = (0, math.inf)  # for a number given without its unit
    options: tuple[str, ...] = ()
    word: str = ""  # stands for the default, as "max" does
    fallback: str = ""  # the default, where it is no plain value
    condition: bool = False  # a circumstance, and not something that the user chooses
    traffic: bool = False  # leaves the model's cost per token alone, so it goes in the inner loop

    @property
    def is_text(self) -> bool:
        """Whether its values are names rather than numbers."""
        return self.kind in ("name", "option")

    @property
    def flag(self) -> str:
        """Its spelling on the command line."""
        return "--" + self.name.replace("_", "-")

    @property
    def meaning(self) -> str:
        """Its help, with its options if it has any."""
        return f"{self.help}: {', '.join(self.options)}" if self.options else self.help

    @property
    def default_text(self) -> str:
        """The default, as the manual gives it."""
        return self.word or self.fallback or str(self.default).lower()


MAX_COUNT = 2**24
"""The largest count up to which float32 is exact."""

WEIGHT_DTYPES = ("auto", "bf16", "fp16", "fp8", "int8", "int4", "nvfp4", "mxfp4")
REQUIRED = ("model", "gpu", "input_tokens", "output_tokens")


def _tokens(name: str, help: str) -> Parameter:
    return Parameter(
        name, help, "count", "tokens", low=1, high=MAX_COUNT,
        fallback="required", condition=True, traffic=True,
    )  # fmt: skip


def _spread(name: str, help: str) -> Parameter:
    return Parameter(name, help, "number", default=0, high=10, condition=True, traffic=True)


def _workers(name: str, help: str) -> Parameter:
    return Parameter(name, help, "count", "count", low=1, high=65536, word="matched", traffic=True)


def _limit(name: str, help: str, plausible: float) -> Parameter:
    return Parameter(
        name, help, "number", "s", default=math.inf, low=1e-9, plausible=(0, plausible),
        word="none", condition=True, traffic=True,
    )  # fmt: skip


def _figure(
    name: str, help: str, unit: str, least: float, fallback: str = "the GPU's"
) -> Parameter:
    return Parameter(
        name, help, "number", unit, low=least / 100, high=1e24,
        plausible=(least, math.inf), fallback=fallback,
    )  # fmt: skip


def _offload(name: str, help: str) -> Parameter:
    return Parameter(
        name, help, "number", "bytes", high=1e18, plausible=(1e7, math.inf), fallback="0",
        traffic=True,
    )  # fmt: skip


def _scale(name: str, figure: str) -> Parameter:
    return Parameter(
        name, f"Multiplies the GPU's {figure}", "number", default=1, low=1e-6, high=1e6
    )


def _share(name: str, help: str, condition: bool) -> Parameter:
    return Parameter(
        name,
        help,
        "number",
        "share",
        low=0.001,
        high=1,
        fallback="the engine's",
        condition=condition,
    )


# fmt: off
_TABLE = (
    Parameter("model", 'Catalog name, config.json or its folder, Hugging Face id, or "all"', "name",
              default="", fallback="required", condition=True),
    Parameter("gpu", 'Catalog name, a name under [gpus], or "all"', "name",
              default="", fallback="required"),
    _tokens("input_tokens", "Prompt length of a request"),
    _tokens("output_tokens", "Output length of a request"),
    _spread("input_cv", "Deviation of lognormal prompt lengths, over their mean"),
    _spread("output_cv", "Deviation of lognormal output lengths, over their mean"),
    Parameter("trace", "File of requests or folder of sessions, which gives the lengths in place "
              "of those four", "name", default="", fallback="none", condition=True, traffic=True),
    Parameter("engine", "vllm, sglang, trtllm, ideal, or a profile file written by calibrate",
              "name", default="vllm"),
    Parameter("weight_dtype", "Precision of the weights; auto is the checkpoint's", "option",
              default="auto", options=WEIGHT_DTYPES),
    Parameter("kv_dtype", "Precision of the KV cache; auto is the checkpoint's", "option",
              default="auto", options=("auto", "bf16", "fp16", "fp8")),
    Parameter("tp", "Tensor-parallel GPUs", "count", "count", default=1, low=1, high=65536),
    Parameter("pp", "Pipeline stages; a replica has tp x pp GPUs", "count", "count",
              default=1, low=1, high=1024),
    Parameter("expert_parallel", "Deal whole MoE experts out to the tp GPUs", "switch",
              default=False),
    Parameter("attention_dp", "Deal whole sequences out to the tp GPUs for attention", "switch",
              default=False),
    Parameter("context_parallel", "Split each sequence's cache by position over the tp GPUs",
              "switch", default=False),
    Parameter("expert_balancing", "EPLB: keep redundant copies of popular experts", "switch",
              default=False),
    Parameter("batch_overlap", "Two-batch overlap: one half batch computes while the other "
              "communicates",
              "switch", default=False),
    Parameter("serving", "How requests share a replica", "option", default="continuous",
              options=("continuous", "static", "disaggregated")),
    Parameter("batch_size", "Requests in flight per replica; max is the most that memory, "
              "max_batch_size and the SLOs allow", "number", "count", low=0.001, high=MAX_COUNT,
              word="max", traffic=True),
    Parameter("max_batch_size", "The most requests that run at once (vLLM's max_num_seqs); others "
              "queue", "count", "count", low=1,
              high=MAX_COUNT, fallback="the engine's, or a closed loop's batch_size if larger",
              traffic=True),
    Parameter("max_batched_tokens", "The most tokens in a step (vLLM's max_num_batched_tokens); "
              "static serving ignores it", "count", "tokens", low=1, high=MAX_COUNT,
              fallback="the engine's", traffic=True),
    Parameter("max_context", "The longest request that the server accepts, in and out; one of "
              "that length must fit", "count", "tokens", low=2, high=MAX_COUNT,
              fallback="the model's, or the most that fits", condition=True, traffic=True),
    _share("memory_utilization", "Share of the memory that the engine may use", condition=False),
    _limit("ttft_limit", "SLO on the time to first token", plausible=99),
    _limit("tpot_limit", "SLO on the time per output token", plausible=5),
    Parameter("arrivals", "A fixed number of users, random arrivals, or for simulate and plan "
              "the trace's own times", "option", default="",
              options=("closed", "poisson", "trace"),
              fallback="closed; poisson with request_rate or slo",
              condition=True, traffic=True),
    Parameter("percentile", "The statistic that ttft and tpot report and the SLOs apply to",
              "number", "percent", low=50, high=99.99, word="mean", condition=True, traffic=True),
    Parameter("slo", "Named preset for both SLOs, arrivals and percentile", "name", default="",
              fallback="none", condition=True, traffic=True),
    Parameter("max_load", 'Share of saturation beyond which "max" does not go with Poisson '
              "arrivals", "number", "share", default=0.95, low=0.01, high=0.999, condition=True,
              traffic=True),
    Parameter("request_rate", "Requests per second for the whole fleet", "number", "requests/s",
              low=1e-6, high=1e9, word="none", condition=True, traffic=True),
    Parameter("users", "Concurrent users of the whole fleet, in a closed loop", "count", "count",
              low=1, high=MAX_COUNT, word="none", condition=True, traffic=True),
    Parameter("think_time", "Mean time from an answer to that user's next request", "number", "s",
              high=1e6, fallback="0, or that of the trace's sessions", condition=True,
              traffic=True),
    Parameter("replicas", "A fixed fleet, whose figures are those at request_rate or users; with "
              "worker counts, copies of both pools", "count", "count", low=1, high=10**5,
              fallback="the fewest that carry the load", traffic=True),
    Parameter("gpu_budget", "The most GPUs that the fleet may have", "count", "count", low=1,
              high=MAX_COUNT, word="none", condition=True, traffic=True),
    Parameter("prefix_hit_rate", "Share of each prompt found in the prefix cache, whatever its "
              "size", "number", "share", high=1,
              fallback="the trace's cached tokens, or from prefix_reuse", condition=True,
              traffic=True),
    Parameter("prefix_reuse", "Share of each prompt that an unlimited prefix cache would hit",
              "number", "share", high=1, fallback="0, or the trace's", condition=True,
              traffic=True),
    Parameter("shared_prefix_tokens", "Start that all prompts share, prefilled and stored once",
              "count", "tokens", default=0, high=MAX_COUNT, condition=True, traffic=True),
    _offload("host_cache", "Host memory for offloaded KV cache, for each GPU"),
    _offload("disk_cache", "Disk space for offloaded KV cache, for each GPU"),
    _figure("host_bandwidth", "Bandwidth from the host's memory to one GPU", "bytes/s", 1e6),
    _figure("disk_bandwidth", "Bandwidth from the disk, for each GPU", "bytes/s", 1e6,
            fallback="3 GB/s"),
    Parameter("routing", "How requests are dealt to replicas", "option", default="",
              options=("round-robin", "cache-aware"),
              fallback="cache-aware where there is reuse, else round-robin", traffic=True),
    Parameter("draft_tokens", "Draft tokens per step of speculative decoding (MTP or EAGLE)",
              "count", "count", default=0, high=64),
    Parameter("acceptance_rate", "Chance that a draft token is accepted", "number", "share",
              default=0.7, high=1, condition=True, traffic=True),
    Parameter("prefill_gpu", "GPU of the prefill pool in disaggregated serving", "name",
              default="", fallback="gpu"),
    Parameter("prefill_tp", "Tensor-parallel GPUs of a prefill replica", "count", "count", low=1,
              high=65536, fallback="tp"),
    Parameter("prefill_pp", "Pipeline stages of a prefill replica", "count", "count", low=1,
              high=1024, fallback="pp"),
    Parameter("prefill_expert_parallel", "expert_parallel in a prefill replica", "switch",
              fallback="expert_parallel"),
    Parameter("prefill_attention_dp", "attention_dp in a prefill replica", "switch",
              fallback="attention_dp"),
    Parameter("prefill_max_batched_tokens", "max_batched_tokens in a prefill replica", "count",
              "tokens", low=1, high=MAX_COUNT, fallback="max_batched_tokens", traffic=True),
    _workers("prefill_workers", "Prefill replicas, given with decode_workers"),
    _workers("decode_workers",
             "Decode replicas; batch_size then counts each one's users at prefill too"),
    _figure("kv_transfer_bandwidth", "Bandwidth per GPU from the prefill pool to the decode pool",
            "bytes/s", 1e6, fallback="the slower GPU's network"),
    _figure("peak_flops", "Dense rate at the precision that the weights compute in", "FLOP/s", 1e9),
    _figure("memory_bandwidth", "Memory bandwidth", "bytes/s", 1e8),
    _figure("memory_capacity", "Memory capacity", "bytes", 1e7),
    _figure("link_bandwidth", "Scale-up bandwidth per GPU and direction", "bytes/s", 1e6),
    _figure("network_bandwidth", "Bandwidth per GPU beyond the scale-up domain", "bytes/s", 1e6),
    Parameter("scale_up_domain", "GPUs that the scale-up links join", "count", "count", low=1,
              high=1e6, fallback="the GPU's"),
    Parameter("price_list", "The catalog's prices to use", "option", default="on-demand",
              options=("on-demand", "rented", "owned"), condition=True),
    Parameter("price", "Price of one GPU for an hour", "number", "USD/h", high=1e6,
              fallback="the GPU's", condition=True),
    Parameter("power", "Rated power of one GPU", "number", "W", low=0.01, high=1e7,
              plausible=(5, math.inf), fallback="the GPU's"),
    _scale("compute_scale", "compute rates"),
    _scale("bandwidth_scale", "memory bandwidth"),
    _scale("capacity_scale", "memory capacity"),
    _scale("link_scale", "link bandwidth"),
    Parameter("overhead_scale", "Multiplies every fixed cost and latency of the engine", "number",
              default=1, high=1e6),
    _share("compute_efficiency", "Share of the peak rate that a GEMM reaches", True),
    _share("memory_efficiency", "Share of the memory bandwidth that it reaches", True),
)
# fmt: on

PARAMETERS = {parameter.name: parameter for parameter in _TABLE}

HARDWARE = ("peak_flops", "memory_bandwidth", "memory_capacity", "link_bandwidth")
"""What `sensitivities = true` differentiates by."""

DIFFERENTIABLE = (
    *HARDWARE,
    *("batch_size", "input_tokens", "output_tokens", "compute_efficiency", "memory_efficiency"),
    *("network_bandwidth", "overhead_scale", "think_time"),
    *("host_cache", "host_bandwidth", "disk_cache", "disk_bandwidth"),
    *("price", "prefix_hit_rate", "acceptance_rate"),
)
SCALES = ("compute_scale", "bandwidth_scale", "capacity_scale", "link_scale")
ROOM_FOR_ALL = 1e6
"""The `capacity_scale` at which memory limits nothing."""
DISAGGREGATED_ONLY = (
    *(name for name in PARAMETERS if name.startswith("prefill_")),
    *("decode_workers", "kv_transfer_bandwidth"),
)
FLEET = ("request_rate", "users", "replicas", "gpu_budget")
"""Each of these asks for a fleet."""
OFFLOADS = ("host_cache", "disk_cache")
IF_UNSET = dict.fromkeys(("think_time", "prefix_reuse", *OFFLOADS), 0.0)
IF_UNSET["disk_bandwidth"] = 3e9
"""What the formulas take for these. They are left unset, so that they add no coordinate to results
that do not use them. The disk's is a GPU's share of five NVMe drives in a host of eight."""

LENGTHS = ("input_tokens", "output_tokens", "input_cv", "output_cv")
"""What a trace takes the place of."""

MEASURED_THROUGHPUT = Parameter("throughput", "", "number", "tokens/s", low=1e-9, high=1e12)
