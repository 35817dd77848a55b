"""The fitted constants that turn a datasheet roofline into a real engine's times.

Stored profiles name them, so one cannot be renamed or retired without an entry in `retired`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constant:
    """A fitted constant. A fit starts from `typical` and stays between `low` and `high`.

    A profile that lacks it has `ideal`, at which it adds nothing to the other constants.
    """

    name: str
    ideal: float
    low: float
    typical: float
    high: float
    meaning: str
    varies_by: tuple[str, ...] = ()  # besides the engine
    doubt: float = 1  # narrows the prior of one that is known better than its range says

    def kept_in_range(self, value: float) -> float:
        """The nearest value that it may have."""
        return value if value == self.ideal else min(max(value, self.low), self.high)


CHIP = ("vendor", "generation")
"""Of kernels, which are written anew for each. What the CPU does never varies by the GPU."""
LATENCY = (*CHIP, "in order")
"""Of a time that no datasheet rate scales. It is never longer on a vendor's faster generation."""
FAMILY = ("family",)
"""Of what an engine has code of its own for in each family of models."""
PAIRING = ("pairing",)
"""Of what has a factor for each family on each generation that it was measured on."""
BACKEND = CHIP + PAIRING
"""Of kernels that an engine picks by the model as well as by the GPU."""
SETUP = ("setup",)
"""Of what differs between machines, releases and settings. Profiles have only its spread, which
makes the error bars, and `calibrate` finds the user's own."""


# fmt: off
# Used in formulas/step/operations.py.
_GEMMS = (
    Constant("compute_efficiency", 1, 0.2, 0.7, 1,
             "share of the 16-bit peak rate that a GEMM reaches", BACKEND + SETUP),
    Constant("memory_efficiency", 1, 0.3, 0.85, 1,
             "share of the memory bandwidth that a GEMM reaches", BACKEND + SETUP),
    Constant("narrow_compute", 1, 0.5, 0.9, 1.2,
             "efficiency kept at each doubling of the peak rate by quantisation", BACKEND + SETUP),
    Constant("widened_compute", 1, 0.2, 0.75, 1,
             "compute efficiency kept when 4-bit weights are dequantised inside the GEMM", BACKEND),
    Constant("dequantize_time", 0, 3e-14, 2e-13, 1e-12,
             "seconds to dequantise one 4-bit weight", LATENCY + SETUP),
    Constant("small_weight_memory", 1, 0.4, 0.85, 1,
             "memory efficiency that a dense GEMM keeps with 4-bit weights", BACKEND + SETUP),
    Constant("blockwise_compute", 1, 0.4, 0.85, 1.2,
             "compute efficiency kept when FP8 weights have a scale for each block", BACKEND),
    Constant("overlap_loss", 0, 0.02, 0.2, 0.8,
             "share of the shorter of compute and memory time that the longer does not hide",
             BACKEND),
    Constant("elementwise_traffic", 1, 0.2, 1, 4,
             "traffic of norms, activations and residuals, relative to one plain kernel each"),
)

# Used in formulas/step/operations.py.
_ATTENTION = (
    Constant("attention_compute", 1, 0.2, 0.8, 1.5,
             "attention's compute efficiency, relative to a GEMM's", BACKEND + FAMILY + SETUP),
    Constant("attention_memory", 1, 0.3, 0.95, 1.15,
             "attention's memory efficiency, likewise", BACKEND + SETUP),
    Constant("attention_tail", 0, 0.05, 0.5, 6,
             "sequences' worth of cache reads that decode loses while the GPU is partly idle",
             BACKEND),
    Constant("narrow_attention", 0, 0.05, 0.5, 1,
             "share of FP8's higher rate that attention gains on an FP8 cache", CHIP),
    Constant("latent_compute", 1, 0.4, 1.2, 3,
             "MLA's compute efficiency in decode, relative to other attention's", BACKEND),
    Constant("latent_memory", 1, 0.3, 0.9, 1.3, "MLA's memory efficiency, likewise", CHIP),
    Constant("head_tile", 0, 16, 40, 128,
             "queries of a sequence, over a GPU's heads, that MLA pads to in decode", CHIP),
    Constant("sparse_head_tile", 0, 16, 64, 128,
             "heads that MLA pads each token to, where its kernel also serves sparse prefill"),
    Constant("sparse_efficiency", 1, 0.15, 0.7, 1.5,
             "efficiency that attention keeps when it gathers the entries that an indexer chose",
             CHIP),
    Constant("state_efficiency", 1, 0.01, 0.05, 1,
             "compute efficiency of linear attention, relative to other attention's", CHIP),
)

# Used in formulas/step/operations.py and step/routing.py.
_MOE = (
    Constant("expert_compute", 1, 0.5, 0.85, 1.1,
             "wide experts' compute efficiency, relative to a dense GEMM's", BACKEND + SETUP),
    Constant("expert_memory", 1, 0.3, 0.9, 1.15, "experts' memory efficiency, likewise",
             BACKEND + FAMILY + SETUP),
    Constant("expert_padding", 0, 1, 32, 128,
             "rows that pad each expert that is read, with the largest tiles", BACKEND),
    Constant("routing_traffic", 0, 0.3, 3, 24,
             "passes over each routed token, to sort it to its experts and sum what they return",
             BACKEND + SETUP),
    Constant("routing_skew", 0, 0.02, 2, 20,
             "how unevenly popular the experts are, so that a batch reads fewer",
             FAMILY + PAIRING + SETUP),
    Constant("skew_power", 1, 0.2, 0.8, 2,
             "power of the share of experts that a token uses, by which that skew grows"),
    Constant("expert_spread", 1, 0.4, 1.2, 3,
             "chance imbalance between GPUs, relative to that of tokens routed independently"),
    Constant("expert_imbalance", 1, 1, 1.15, 1.5,
             "extra rows on the fullest GPU from popular experts, per doubling of the GPUs"),
    Constant("imbalance_reach", 65536, 2, 8, 64, "GPUs beyond which that imbalance stops growing"),
)

# Used in formulas/step/overheads.py and step/pool.py.
_COMMUNICATION = (
    Constant("link_efficiency", 1, 0.2, 0.7, 1,
             "share of a link's or the network's bandwidth that a collective reaches",
             BACKEND + SETUP),
    Constant("network_efficiency", 1, 0.3, 0.8, 1.4,
             "an all-reduce's share of the network, relative to that"),
    Constant("pcie_efficiency", 1, 0.1, 0.5, 1, "the share over PCIe", CHIP + SETUP),
    Constant("dispatch_traffic", 1, 0.3, 0.75, 1.5,
             "bytes of an all-to-all, relative to 16-bit tokens both ways", CHIP),
    Constant("collective_latency", 0, 1e-6, 6e-6, 1e-4,
             "seconds of a small collective between two GPUs", LATENCY + SETUP),
    Constant("network_hops", 3, 1, 20, 300,
             "hops inside a scale-up domain that take as long as one over the network", SETUP),
    Constant("norm_collectives", 0, 0.3, 1, 3,
             "time of a norm of queries and keys over all GPUs' heads, in small collectives"),
    Constant("ring_latency", 0, 1e-6, 1.2e-5, 5e-5,
             "seconds to start a large collective, per doubling of the GPUs", LATENCY),
    Constant("exchange_latency", 0, 3e-6, 3e-5, 2e-4,
             "further seconds of a layer's all-to-all inside a switched domain", LATENCY),
    Constant("far_exchange_latency", 0, 2e-5, 1.5e-4, 6e-4,
             "the same on a mesh, over PCIe or over the network", LATENCY + SETUP),
    Constant("pipeline_bubble", 0, 0.04, 0.15, 0.6,
             "share that uneven stages and gaps add to a step, per doubling of the stages", SETUP),
)

# Used in formulas/step/overheads.py.
_KERNEL_LAUNCHES = (
    Constant("expert_layer_overhead", 0, 1e-6, 3e-5, 4e-4,
             "seconds of routing and sorting, per layer of experts", doubt=0.3),
    Constant("kernel_overhead", 0, 1e-6, 4e-6, 2e-5,
             "seconds to launch and drain one kernel", LATENCY + FAMILY + SETUP),
    Constant("attention_kernels", 6, 3, 6, 12, "kernels of a layer of attention", doubt=0.3),
    Constant("latent_kernels", 6, 2, 6, 14, "further kernels of MLA", doubt=0.5),
    Constant("indexer_kernels", 5, 3, 12, 24, "further kernels of an indexer of entries",
             doubt=0.5),
    Constant("state_kernels", 6, 3, 8, 20, "kernels of a layer of linear attention or Mamba",
             doubt=0.5),
    Constant("stream_kernels", 2, 1, 4, 10,
             "kernels that mix parallel residual streams around a block"),
    Constant("shared_expert_kernels", 3, 0.5, 2.5, 8,
             "kernels of a shared expert that the routed ones do not hide", doubt=0.5),
    Constant("quantize_overhead", 0, 2e-7, 3e-6, 2e-5,
             "seconds to quantise a GEMM's input", doubt=0.3),
    Constant("blockwise_overhead", 1, 0.5, 1.3, 3, "factor on that where scales are by block"),
    Constant("prefill_kernel_overhead", 0, 1e-6, 1.5e-5, 2e-4,
             "seconds to launch a kernel outside a captured graph, in a step with a prompt",
             LATENCY + SETUP),
    Constant("host_launch_time", 0, 5e-6, 5e-5, 5e-4,
             "seconds of the CPU to issue one kernel of a step with a prompt, while the GPU works",
             FAMILY + SETUP),
)

# Used in formulas/step/overheads.py and serving/replica.py.
_SCHEDULER = (
    Constant("step_overhead", 0, 1e-5, 5e-4, 1e-2, "seconds of scheduling, per step", SETUP),
    Constant("sequence_overhead", 0, 1e-7, 3e-6, 2e-4,
             "seconds of sampling and bookkeeping, per sequence and step", SETUP),
    Constant("request_overhead", 0, 1e-4, 1e-2, 0.2,
             "seconds in the server's front end, per request", SETUP),
    Constant("prompt_token_overhead", 0, 1e-8, 2e-6, 5e-5,
             "seconds of tokenising, per prompt token", SETUP),
    Constant("admission_steps", 0, 0.1, 1.5, 8,
             "steps that pass between a request's arrival and its being scheduled"),
    Constant("gathering_steps", 0, 0.02, 0.4, 8,
             "further steps while prompts are gathered, per square root of the other users", SETUP),
    Constant("rank_gathering_steps", 0, 1, 10, 100, "further steps while attention ranks align"),
)

# Used in formulas/step/operations.py.
_SPECULATIVE_DECODING = (
    Constant("draft_layers", 1, 0.7, 1.5, 6, "mean layers' weights that a draft token passes"),
    Constant("draft_logits", 0, 0.2, 0.9, 1, "share of the vocabulary that a draft is scored on"),
    Constant("draft_overhead", 0, 2e-5, 3e-4, 3e-3, "seconds of launches, per draft and step",
             LATENCY + FAMILY + SETUP),
)

# Used in formulas/serving/disaggregation.py.
_DISAGGREGATED_SERVING = (
    Constant("decode_pool_overhead", 1, 0.5, 0.95, 1.3,
             "fixed costs of a replica that only decodes, relative to one that also prefills",
             BACKEND + SETUP),
    Constant("prefill_pack", 1024, 1024, 16384, 65536,
             "tokens of short prompts that a busy prefill replica gathers into a step, per rank"),
    Constant("prefill_speed", 1, 0.5, 1, 1.6,
             "speed of a busy prefill pool, relative to its steps' times", BACKEND + SETUP),
    Constant("prefill_queue", 0, 0.2, 2, 8,
             "prefills that a user of a closed loop waits, per unit of that pool's load odds",
             SETUP),
    Constant("transfer_exposed", 1, 0.1, 0.8, 6,
             "time from a prefill's end until its cache arrives, over that at the link's rate",
             BACKEND),
    Constant("handoff_overhead", 0, 2e-3, 3e-2, 0.3, "seconds to hand a request over",
             LATENCY + FAMILY),
    Constant("handoff_steps", 0, 0.3, 3, 20, "decode steps that pass meanwhile",
             BACKEND + FAMILY + SETUP),
)

# Used in formulas/serving/spending.py.
_POWER = (
    Constant("idle_power", 1, 0.1, 0.22, 0.5, "share of the rated power that a waiting GPU draws",
             CHIP),
    Constant("compute_power", 0, 0.2, 0.7, 2.5, "further share at the peak compute rate", CHIP),
    Constant("memory_power", 0, 0.2, 0.8, 2, "further share at the full memory bandwidth", CHIP),
)
# fmt: on

GROUPS = {
    "GEMMs and elementwise kernels": _GEMMS,
    "Attention": _ATTENTION,
    "MoE": _MOE,
    "Communication": _COMMUNICATION,
    "Kernel launches": _KERNEL_LAUNCHES,
    "Scheduler and front end": _SCHEDULER,
    "Speculative decoding": _SPECULATIVE_DECODING,
    "Disaggregated serving": _DISAGGREGATED_SERVING,
    "Power": _POWER,
}
CONSTANTS = {constant.name: constant for group in GROUPS.values() for constant in group}
