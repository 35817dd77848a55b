"""The requests of a simulation: drawn at random, or taken from a trace."""

from typing import NamedTuple

import numpy as np

from sweep.execution import interpreter
from sweep.formulas.tables import Tables
from sweep.formulas.traffic.lengths import lognormal_length
from sweep.formulas.traffic.quantiles import ENDS
from sweep.formulas.traffic.request import tokens_to_prefill
from sweep.grids.columns import Columns
from sweep.inputs.traffic.traces import Requests


class Traffic(NamedTuple):
    """Requests in the order in which they are sent."""

    input_tokens: np.ndarray
    output_tokens: np.ndarray
    cached: np.ndarray
    decode_steps: np.ndarray
    arrival: np.ndarray  # In a closed loop, there is one for each user.
    # Users who start together would stay in step for ever if their outputs are equal. So after the
    # first answer each pauses once, for this share of the time that it took to decode.
    pauses: np.ndarray


def drawn_lengths(
    columns: Columns, random: np.random.Generator, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The input and output tokens of `count` requests of one point."""
    point, defined = columns.row(), columns.definitions
    if (trace := defined.requests.get(point["trace"])) is not None:
        shares = None if trace.weight is None else trace.weight / trace.weight.sum()
        rows = random.choice(len(trace.input_tokens), count, p=shares)
        return trace.input_tokens[rows].astype(int), trace.output_tokens[rows].astype(int)

    def drawn(side: str) -> np.ndarray:
        if point["trace"]:  # A stored result has only the bins.
            means = getattr(defined.traces[point["trace"]].shape, f"{side}_means")
            relative = random.choice(means, count, p=np.diff(ENDS))
        else:
            deviates = random.standard_normal(count)
            relative = interpreter.call(lognormal_length, point[f"{side}_cv"], deviates)
        return np.maximum(np.rint(point[f"{side}_tokens"] * relative), 1).astype(int)

    return drawn("input"), drawn("output")


def stretch_of(trace: Requests, count: int, busiest: bool) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a trace's first `count` requests, or its busiest, and their times from zero."""
    assert trace.arrival is not None
    times, start = trace.arrival, 0
    if busiest and len(times) > count:
        start = int(np.argmin(times[count - 1 :] - times[: len(times) - count + 1]))
    rows = start + np.arange(min(count, len(times)))
    if trace.weight is not None:
        repeats = np.ceil(trace.weight[rows]).astype(int).clip(max=count)
        rows = np.repeat(rows, repeats)[:count]
    return rows, times[rows] - times[start]


def traffic(
    tables: Tables,
    lengths: tuple[np.ndarray, np.ndarray],
    arrival: np.ndarray,
    hit_rate: float,
    random: np.random.Generator,
) -> Traffic:
    """Requests of these lengths, with the tokens that are cached and the steps that they take."""
    prompts, outputs = lengths
    to_prefill = interpreter.call(tokens_to_prefill, prompts, hit_rate, tables.shared_prefix)
    steps = (outputs - 1) * float(tables.steps_per_token)
    if tables.verified > 1:  # Drafts are accepted at random. Rounding keeps the mean.
        steps = random.normal(steps, np.sqrt(steps * tables.step_variance))
        steps = np.floor(steps + random.random(len(steps)))
        steps = np.clip(steps, np.ceil((outputs - 1) / tables.verified), outputs - 1)
    pauses = random.random(len(arrival) if len(arrival) < len(prompts) else 0)
    cached = prompts - np.ceil(to_prefill)
    return Traffic(prompts, outputs, cached, steps.astype(int), arrival, pauses)
