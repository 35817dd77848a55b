"""What a step has more or less of. Every count and time is a sum of amounts of these."""

from enum import IntEnum, auto

from jax import Array

from sweep.formulas.arithmetic import add_up


class Per(IntEnum):
    """Each is counted on one attention rank, or if named `ALL_`, over the replica."""

    STEP = auto()
    PASS = auto()  # through the weights: two in a step of overlapped half batches
    DECODE_STEP = auto()
    PROMPT_STEP = auto()
    SEQUENCE = auto()
    DECODING = auto()  # sequence
    TOKEN = auto()
    PROMPT_TOKEN = auto()
    SAMPLE = auto()  # that passes a GPU's share of the logits
    ALL_TOKENS = auto()
    DENSE_ROW = auto()  # token that passes a GPU's share of the dense layers
    EXPERT = auto()  # that the fullest GPU reads
    EXPERT_ROW = auto()  # that it multiplies
    EMPTY_ROW = auto()  # that pads an expert's rows to whole tiles
    DRAFT_EXPERT = auto()  # that it reads in a layer of the draft head
    # Each kind of attention has its own amount of these.
    DECODE_KEY = auto()
    LONE_KEY = auto()  # of one decoding sequence
    PROMPT_KEY = auto()
    PROMPT_PAIR = auto()
    INDEXED_KEY = auto()
    INDEXED_PAIR = auto()


Terms = dict[Per, Array]
"""Either the amount of each quantity, or what one unit of each costs."""


def total(prices: Terms, amounts: Terms) -> Array:
    """Sum the terms whose quantity the step has."""
    return add_up([prices[per] * amounts[per] for per in prices if per in amounts])


def times(terms: Terms, factor: Array | float) -> Terms:
    """Every term multiplied by one factor."""
    return {per: value * factor for per, value in terms.items()}


def merged(*parts: Terms) -> Terms:
    """The sum of several, with one term for each quantity."""
    quantities = dict.fromkeys(per for part in parts for per in part)
    return {per: add_up([part[per] for part in parts if per in part]) for per in quantities}
