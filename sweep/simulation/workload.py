"""The requests of a simulation: drawn at random, or taken from a trace."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from sweep.execution import interpreter
from sweep.formulas.tables import Tables
from sweep.formulas.traffic.lengths import lognormal_length
from sweep.formulas.traffic.quantiles import ENDS
from sweep.formulas.traffic.request import tokens_to_prefill
from sweep.grids.columns import Columns
from sweep.inputs.traffic.requests import Requests

OUTPUT_WORK = 4.0
"""An output token takes about as long as this many of a prompt."""
TYPICAL_WAIT = 0.2


class Load(NamedTuple):
    """When requests are sent."""

    requests: int
    arrival: np.ndarray  # A closed loop has none.
    users: int  # of a closed loop, or with given arrivals those who think at any time


class Traffic(NamedTuple):
    """The rows from which `Users` take their requests, and the load."""

    input_tokens: np.ndarray
    output_tokens: np.ndarray
    cached: np.ndarray  # at a given hit rate
    decode_steps: np.ndarray
    load: Load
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
    times = trace.arrival
    repeats = np.ones(len(times)) if trace.weight is None else np.ceil(trace.weight)
    before = np.r_[0, np.cumsum(repeats)]  # the requests before each row
    ends = np.searchsorted(before, before[:-1] + count).clip(max=len(times))
    start = 0
    if busiest and before[-1] > count:
        waited = np.r_[0, np.cumsum(repeats * _waits(trace, repeats))]
        is_whole = before[:-1] + count <= before[-1]
        start = int(np.argmax(np.where(is_whole, waited[ends] - waited[:-1], -1)))
    rows = np.arange(start, ends[start])
    rows = np.repeat(rows, repeats[rows].clip(max=count).astype(int))[:count]
    return rows, times[rows] - times[start]


def _waits(trace: Requests, repeats: np.ndarray) -> np.ndarray:
    """Each row's wait at one server that is so fast that the mean wait is about TYPICAL_WAIT. They
    show where work piles up, whether it comes as many requests or as long ones."""
    assert trace.arrival is not None
    times, work = trace.arrival, repeats * (trace.input_tokens + OUTPUT_WORK * trace.output_tokens)
    done_before = np.cumsum(work) - work

    def waits(speed: float) -> np.ndarray:
        """Behind earlier rows, and behind half of the others of its own."""
        behind = done_before / speed - times
        return behind - np.minimum.accumulate(behind) + work * (1 - 1 / repeats.clip(1)) / 2 / speed

    speeds = work.sum() / max(times[-1], 1e-9) * np.geomspace(1, 1e6, 128)
    fast_enough = bisect_left(
        speeds[:-1], True, key=lambda s: np.average(waits(s), weights=repeats) < TYPICAL_WAIT
    )
    return waits(speeds[fast_enough])


def traffic(
    tables: Tables,
    lengths: tuple[np.ndarray, np.ndarray],
    load: Load,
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
    pauses = random.random(0 if len(load.arrival) else load.users)
    cached = prompts - np.ceil(to_prefill)
    return Traffic(prompts, outputs, cached, steps.astype(int), load, pauses)
