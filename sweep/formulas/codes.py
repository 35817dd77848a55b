"""The codes of `status` and `limited_by`, and their wording. Stored results rely on them."""

from enum import IntEnum


class Code(IntEnum):
    """A number, what it means, and what to do about it."""

    meaning: str
    cure: str

    def __new__(cls, number: int, meaning: str = "", cure: str = "") -> "Code":
        code = int.__new__(cls, number)
        code._value_, code.meaning, code.cure = number, meaning, cure
        return code

    @classmethod
    def names(cls) -> tuple[str, ...]:
        """The names that users see, by number."""
        return tuple(code.name.lower() for code in cls)


class Status(Code):
    """Each meaning completes "These configurations ..."."""

    OK = 0, "run and meet every SLO"
    INVALID_PARALLELISM = (
        1,
        "split the model in a way that an engine would refuse",
        "tp must divide the heads, and cut quantised weights into whole blocks or groups; "
        "expert_parallel keeps experts whole.",
    )
    CONTEXT_TOO_LONG = 2, "ask for more tokens than the model or max_context allows"
    WEIGHTS_DO_NOT_FIT = (
        3,
        "have too little memory for the model",
        "To fit the weights, raise tp or pp, or quantise them with weight_dtype.",
    )
    KV_CACHE_DOES_NOT_FIT = (
        4,
        "have too little memory for that many requests",
        "To fit the cache, lower batch_size, raise tp, or quantise it with kv_dtype.",
    )
    BATCH_TOO_LARGE = (
        5,
        "have more requests than max_batched_tokens allows",
        "Raise max_batched_tokens to at least the batch.",
    )
    TTFT_LIMIT_MISSED = 6, "are too slow to the first token"
    TPOT_LIMIT_MISSED = 7, "are too slow between tokens"
    OVER_BUDGET = 8, "need more GPUs than the GPU budget"
    UNSUPPORTED = (
        9,
        "break a rule of their engine, or have a shape that cannot exist",
        "`sweep explain` on one of them names the rule, and what to change.",
    )
    OVERLOADED = (
        10,
        "have more load than their replicas can carry",
        "Raise replicas, or leave it out to get the fewest that carry the load.",
    )


RUNNING = (Status.OK, Status.TTFT_LIMIT_MISSED, Status.TPOT_LIMIT_MISSED, Status.OVER_BUDGET)
"""Those of a point that starts and keeps up with its load."""


class Bound(Code):
    """Each meaning completes "The load is bound by ..."."""

    NONE = 0, "the batch that was given"
    MEMORY = 1, "GPU memory: it cannot hold more requests at once"
    MAX_BATCH_SIZE = 2, "the engine's cap on requests at once"
    TTFT_LIMIT = 3, "the SLO on the time to first token"
    TPOT_LIMIT = 4, "the SLO on the time per token"
    MAX_LOAD = 5, "the headroom kept for bursts of traffic"
    TRANSFER_LINK = 6, "the link that carries each prompt's cache between the pools"
    PREFILL_POOL = 7, "the prefill pool: it cannot read prompts any faster"
    PREFIX_CACHE = 8, "the prefix cache: with more load it would lose its hits"
