"""What each user of a simulation sends next, and how long they think before it."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from sweep.formulas.traffic.gaps import THINK_SIGMA
from sweep.inputs.traffic.prefix_tree import Span
from sweep.inputs.traffic.requests import Requests
from sweep.inputs.traffic.reuse import common_ends, split_path
from sweep.inputs.traffic.sessions import turns_in_order


class Prompt(NamedTuple):
    """A request's prompt, and the parts of it that other requests may have too."""

    row: int  # of the traffic, which has its output
    tokens: int
    path: list[Span]  # as far as another prompt may share it


class Pause(NamedTuple):
    """The one that a user is in when a simulation starts."""

    past: float
    left: float
    after: Prompt | None  # whose context is then in a cache


def _evenly(number: int, stride: float = (5**0.5 - 1) / 2) -> float:
    """A share. Those of any few numbers in a row are evenly spread, unlike random ones."""
    return (0.5 + number * stride) % 1


class Users:
    """Users whose requests have nothing in common."""

    in_sessions = False

    def __init__(self, prompts: np.ndarray, think_time: float, random: np.random.Generator) -> None:
        self._prompts, self.think_time, self._random = prompts.tolist(), think_time, random

    def prompt(self, user: int, number: int) -> Prompt:
        """That of the simulation's request of this number."""
        return Prompt(number, self._prompts[number], [])

    def pause(self, user: int) -> float:
        """The seconds after an answer."""
        return self._think(self._random.standard_normal()) if self.think_time else 0.0

    def first_pause(self, user: int) -> Pause:
        """As if the users had been at work for long: a moment falls more often in a long pause."""
        whole = self._think(THINK_SIGMA + NormalDist().inv_cdf(_evenly(user)))
        past = whole * _evenly(user, 2**0.5)
        return Pause(past, whole - past, None)

    def _think(self, deviate: float) -> float:
        return self.think_time * math.exp(THINK_SIGMA * (deviate - THINK_SIGMA / 2))


class SteadySessions(Users):
    """Without a trace, each user has a context of one length, and replaces its end at each turn."""

    in_sessions = True

    def __init__(
        self,
        prompts: np.ndarray,
        think_time: float,
        random: np.random.Generator,
        reuse: float,
        shared: int,
    ) -> None:
        super().__init__(np.sort(prompts), think_time, random)
        self._reuse, self._shared = reuse, shared

    def prompt(self, user: int, number: int) -> Prompt:
        """That of the simulation's request of this number."""
        tokens = self._prompts[int(_evenly(user, 3**0.5) * len(self._prompts))]
        kept = round(self._reuse * tokens)
        own = [Span(user, self._shared, kept)] if kept > self._shared else []
        return Prompt(number, tokens, own)

    def first_pause(self, user: int) -> Pause:
        """With their context in a cache."""
        return super().first_pause(user)._replace(after=self.prompt(user, 0))


class TraceInOrder(Users):
    """Whoever is next sends the trace's next request. When it runs out, it starts again as new."""

    def __init__(
        self,
        prompts: np.ndarray,
        think_time: float,
        random: np.random.Generator,
        trace: Requests,
        rows: np.ndarray,
    ) -> None:
        """`rows` are the trace's, for each of the traffic's."""
        super().__init__(prompts, think_time, random)
        assert trace.tree
        self._trace, self._rows, self._common = trace, rows.tolist(), common_ends(trace)
        self._branches = len(trace.tree.start)

    def prompt(self, user: int, number: int) -> Prompt:
        """That of the simulation's request of this number."""
        return self._as_new(number, number // len(self._trace.input_tokens))

    def _as_new(self, row: int, copy: int) -> Prompt:
        """Each copy of the trace has branches of its own, but for the common ones."""
        tokens, offset = self._prompts[row], (1 + copy) * self._branches
        shared, own = split_path(self._trace.path(self._rows[row]), self._common)
        spans = shared + [Span(branch + offset, start, end) for branch, start, end in own]
        cut = [
            Span(branch, start, min(end, tokens)) for branch, start, end in spans if start < tokens
        ]
        return Prompt(row, tokens, cut)


class TraceSessions(TraceInOrder):
    """Each user goes through one session of the trace after another."""

    in_sessions = True

    def __init__(
        self, prompts: np.ndarray, think_time: float, random: np.random.Generator, trace: Requests
    ) -> None:
        assert trace.session is not None
        super().__init__(prompts, think_time, random, trace, np.arange(len(prompts)))
        rows, is_last = turns_in_order(trace.session)
        self._turns, self._is_last = rows.tolist(), is_last.tolist()
        self._firsts = np.flatnonzero(np.roll(is_last, 1)).tolist()
        self._pauses = None
        if think_time and trace.pause is not None and trace.pause.any():
            self._pauses = trace.pause[rows] * think_time / trace.pause.mean()
        self._clock = np.cumsum(np.ones(len(rows)) if self._pauses is None else self._pauses)
        self._at: dict[int, tuple[int, int]] = {}  # by user: their last turn, and its copy
        self._copies = 0

    def prompt(self, user: int, number: int) -> Prompt:
        """The user's next turn."""
        turn, copy = self._at[user]
        if self._is_last[turn]:
            return self._begin(user, self._firsts[int(_evenly(self._copies) * len(self._firsts))])
        self._at[user] = turn + 1, copy
        return self._as_new(self._turns[turn + 1], copy)

    def pause(self, user: int) -> float:
        """The trace's own, if it has times."""
        if self._pauses is None:
            return super().pause(user)
        return float(self._pauses[self._at[user][0]])

    def first_pause(self, user: int) -> Pause:
        """At some moment of some session."""
        moment = _evenly(user) * self._clock[-1]
        turn = int(np.searchsorted(self._clock, moment))
        after = self._begin(user, turn)
        if self._pauses is None:
            return super().first_pause(user)._replace(after=after)
        left = float(self._clock[turn] - moment)
        return Pause(self.pause(user) - left, left, after)

    def _begin(self, user: int, turn: int) -> Prompt:
        self._at[user], self._copies = (turn, self._copies), self._copies + 1
        return self._as_new(self._turns[turn], self._copies - 1)
