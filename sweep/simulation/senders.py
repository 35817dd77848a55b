"""Which kind of users a point's simulation has, and the lengths of their requests."""

import numpy as np

from sweep.grids.columns import Columns
from sweep.inputs.errors import InputError
from sweep.inputs.traffic.requests import Requests
from sweep.simulation.users import SteadySessions, TraceInOrder, TraceSessions, Users
from sweep.simulation.workload import drawn_lengths

MAX_THINKING = 1_000_000
Lengths = tuple[np.ndarray, np.ndarray]


class Senders:
    """Chooses the kind of users of one point, and their requests' lengths."""

    def __init__(self, columns: Columns, trace: Requests | None) -> None:
        self._columns, self._point, self._trace = columns, columns.row(), trace
        self._think_time = float(np.nan_to_num(self._point["think_time"]))
        self._modelled = bool(columns.models_cache.any())
        summary, has_users = (
            columns.definitions.traces.get(self._point["trace"]),
            columns.uses("users"),
        )
        own = summary and summary.reuse(has_users)
        self._replays = bool(
            self._modelled and own and own.prefix_reuse == self._point["prefix_reuse"]
        )
        self._by_session = bool(summary and summary.by_sessions(has_users))
        if self._replays and trace is None:
            raise InputError(
                "trace: a simulation of its prefix cache needs its file. Give that again, or give "
                "prefix_hit_rate."
            )

    def lengths(
        self, rows: np.ndarray | None, count: int, random: np.random.Generator
    ) -> tuple[Lengths, np.ndarray | None]:
        """Those of `count` requests or of the trace's `rows`, and the rows that they come from."""
        trace = self._trace
        if rows is None and self._replays and trace:
            total = len(trace.input_tokens)
            rows = np.arange(total) if self._by_session else np.arange(count) % total
        if rows is None or trace is None:
            prompts, outputs = drawn_lengths(self._columns, random, count)
        else:
            prompts, outputs = trace.input_tokens[rows], trace.output_tokens[rows]
        if trace and trace.only_sessions:
            model = self._columns.definitions.models[self._point["model"]]
            context = int(np.fmin(self._point["max_context"], model.architecture.context))
            outputs = np.minimum(outputs, context // 2)
            prompts = np.minimum(prompts, context - outputs)
        return (prompts, outputs), rows

    def thinking(self, rate: float) -> int:
        """The sessions that are between two requests, at a rate of random arrivals."""
        in_sessions = self._modelled and (self._by_session or not self._replays)
        return min(round(rate * self._think_time), MAX_THINKING) if in_sessions else 0

    def users(
        self, prompts: np.ndarray, rows: np.ndarray | None, random: np.random.Generator
    ) -> Users:
        """Those who send these prompts."""
        common = prompts, self._think_time, random
        if self._replays and self._trace and rows is not None:
            if self._by_session:
                return TraceSessions(*common, self._trace)
            return TraceInOrder(*common, self._trace, rows)
        if self._modelled:
            shared = int(self._point["shared_prefix_tokens"])
            return SteadySessions(*common, self._point["prefix_reuse"], shared)
        return Users(*common)
