"""`simulate`: the requests of one point, drawn and served step by step."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sweep.execution import interpreter, points
from sweep.execution.gather import predict_rows
from sweep.formulas.codes import Status
from sweep.formulas.tables import Tables, tabulate
from sweep.grids.columns import Columns, is_set
from sweep.grids.grid import Grid, merged_grid, one_point
from sweep.inputs.errors import InputError, place
from sweep.inputs.parameters import Parameter
from sweep.inputs.traffic.traces import Requests
from sweep.inputs.values import read_value
from sweep.results.reader import GridLike, stored_grid
from sweep.simulation.fleet import Fleet
from sweep.simulation.workload import Traffic, drawn_lengths, stretch_of, traffic

MAX_REQUESTS = 2_000_000
SETTLED = 0.1
"""The share of random or looping requests that pass before the replicas have filled up."""


def simulate(
    grid: GridLike = None,
    *,
    requests: int = 20000,
    replicas: int = 1,
    seed: int = 0,
    **parameters: Any,
) -> pd.DataFrame:
    """Simulate the engine's scheduler for one point, step by step.

    The load is `request_rate` over all `replicas`, the trace's own times, or `batch_size` users for
    each replica.

    Args:
        grid: A grid file, a dict of parameters or a saved result, with one value of each.
        requests: How many to simulate.
        replicas: How many share the load, in turn.
        seed: That of the random arrivals and lengths.
        **parameters: Values that override the grid's.

    Returns:
        A row for each request, with its `arrival`, lengths, `ttft` and `tpot`. `attrs["arrivals"]`
        says which kind of load it was.
    """
    return Simulation.checked(grid, parameters, requests, replicas, seed).run()


def without_trace_times(grid: Grid) -> tuple[Grid, set[str]]:
    """A grid that the analytical model can take, and those of its workloads that had asked for a
    trace's own times. A grid without workloads has one named ""."""
    own, values = grid.values.get("arrivals", np.array("")), grid.values
    if "trace" in own.flat:
        if own.size > 1:
            raise InputError('arrivals: "trace" cannot be one of several. Run it on its own.')
        values = values | {"arrivals": np.array("poisson", object)}
    traced = {
        label
        for label in np.ravel(grid.values.get("workload", "")).tolist()
        if grid.workloads.get(label, {}).get("arrivals", own.flat[0]) == "trace"
    }
    workloads = {
        label: table | {"arrivals": "poisson"} if table.get("arrivals") == "trace" else table
        for label, table in grid.workloads.items()
    }
    return replace(grid, values=values, workloads=workloads), traced


class Simulation:
    """One point and its load. Of a longer trace it takes the first requests, or the `busiest`."""

    def __init__(
        self,
        columns: Columns,
        traced: bool,
        requests: int,
        replicas: int,
        seed: int = 0,
        busiest: bool = False,
    ) -> None:
        self.columns, self.traced, self.seed, self.requests = columns, traced, seed, requests
        self.point = columns.row()
        self.closed = self.point["arrivals"] == "closed"
        counted = is_set(columns["decode_workers"]).any() and "disaggregated" in columns.traits
        self.decoders = replicas * (int(self.point["decode_workers"]) if counted else 1)
        self._prefills = replicas * int(self.point["prefill_workers"]) if counted else 0
        self.trace: Requests | None = columns.definitions.requests.get(self.point["trace"])
        if traced and (
            self.trace is None or self.trace.arrival is None or not self.trace.arrival[-1]
        ):
            raise InputError(
                'arrivals: "trace" needs the file of a trace with times. Give one, or give '
                'request_rate with arrivals = "poisson".'
            )
        self.busiest = busiest

    @classmethod
    def checked(
        cls, source: GridLike, parameters: dict[str, Any], requests: Any, replicas: Any, seed: Any
    ) -> "Simulation":
        """From what a user gave."""
        counts = {}
        for name, given, low, high in (
            ("requests", requests, 1, MAX_REQUESTS),
            ("replicas", replicas, 1, 10**5),
            ("seed", seed, 0, 2**53),
        ):
            with place(name):
                counts[name] = int(
                    read_value(Parameter(name, "", "count", "count", low=low, high=high), given)
                )
        grid, timed = without_trace_times(
            one_point(merged_grid(source, parameters, stored_grid)[0], "simulate")
        )
        named = {*grid.values, *(name for table in grid.workloads.values() for name in table)}
        traced = bool(timed)
        if "trace" in named and not named & {"arrivals", "request_rate", "batch_size", "slo"}:
            grid, traced = grid.variant({"arrivals": np.array("poisson", object)}), True
        columns = grid.columns
        if "static" in columns.names("serving"):
            raise InputError(
                'serving: a static batch has no queue to simulate. Use `run`, or "continuous".'
            )
        lone = {"batch_size": 1, "arrivals": "closed", "percentile": np.nan, "request_rate": np.nan}
        status = Status(predict_rows(columns.replace(**lone), ("status",))["status"].item())
        if status and status not in (
            Status.TTFT_LIMIT_MISSED,
            Status.TPOT_LIMIT_MISSED,
            Status.OVER_BUDGET,
        ):
            raise InputError(
                f"this point cannot run: {status.name.lower()}. "
                f"{status.cure or 'Use shorter requests.'}"
            )
        return cls(columns, traced, counts["requests"], counts["replicas"], counts["seed"])

    @property
    def rate(self) -> float:
        """Requests per second over all replicas; NaN in a closed loop."""
        if self.closed:
            return math.nan
        if self.point["request_rate"] > 0:
            return self.point["request_rate"]
        if self.traced:
            rows, arrival = self._traced()
            return (len(rows) - 1) / arrival[-1] if arrival[-1] else math.inf
        return self.decoders * self._as_given()["request_throughput"]

    @property
    def omitted(self) -> int:
        """The requests of a trace that are not simulated."""
        lines = len(self.trace.input_tokens) if self.traced and self.trace else 0
        return max(lines - self.requests, 0)

    def _traced(self) -> tuple[np.ndarray, np.ndarray]:
        """The trace's rows that are simulated, and their times, stretched to any given rate."""
        assert self.trace is not None
        rows, arrival = stretch_of(self.trace, self.requests, self.busiest)
        if self.point["request_rate"] > 0 and arrival[-1]:
            whole = self.columns.definitions.traces[self.point["trace"]].request_rate
            own = whole if self.busiest and self.omitted else (len(rows) - 1) / arrival[-1]
            arrival = arrival * own / self.point["request_rate"]
        return rows, arrival

    def _as_given(self) -> dict[str, float]:
        found = predict_rows(replace(self.columns, measured=self.closed))
        if np.isnan(found["tpot"]):
            status = Status(found["status"].item())
            raise InputError(
                f"batch_size: this load cannot run: {status.name.lower()}. {status.cure}"
            )
        return {name: values.item() for name, values in found.items()}

    def analytical(self, percentile: float = math.nan) -> dict[str, float]:
        """What the sweep predicts at the same load. It is NaN for a rate beyond its reach."""
        if self.closed:
            return self._as_given()
        batches = np.geomspace(1e-3, 2**14, 1024)
        listed = self.columns.listing(np.zeros(len(batches), int))
        found = predict_rows(listed.replace(batch_size=batches, percentile=percentile))
        runs = ~np.isnan(found["tpot"]) & ~(batches > self.point["max_batch_size"])
        rates = np.maximum.accumulate(found["request_throughput"][runs])
        return {
            name: float(np.interp(self.rate / self.decoders, rates, values[runs], right=np.nan))
            for name, values in found.items()
        }

    @property
    def prefills(self) -> int:
        """Prefill replicas: as given, or as many as match the rate."""
        if self._prefills or "disaggregated" not in self.columns.traits:
            return self._prefills
        ratio = self.analytical(self.point["percentile"])["prefill_replicas_per_decode"]
        if math.isnan(ratio):
            ratio = self._as_given()["prefill_replicas_per_decode"]
        return math.ceil(ratio * self.decoders)

    def run(self) -> pd.DataFrame:
        """A row for each request."""
        features = points.features(self.columns).without_load()
        tables = interpreter.call_once(tabulate, points.point(self.columns), features=features)
        sent = self._traffic(tables)
        served = Fleet(tables, sent, self.decoders, self.prefills).serve()
        later = np.where(sent.output_tokens > 1, sent.output_tokens - 1, np.nan)
        table = pd.DataFrame(
            {
                "arrival": served.arrival,
                "input_tokens": sent.input_tokens,
                "output_tokens": sent.output_tokens,
                "ttft": served.ttft,
                "tpot": served.decoding / later,
            }
        )
        table = table.sort_values("arrival", kind="stable", ignore_index=True)
        table.attrs = {"arrivals": "trace" if self.traced else self.point["arrivals"]}
        return table

    def _traffic(self, tables: Tables) -> Traffic:
        random, count = np.random.default_rng(self.seed), self.requests
        if self.traced:
            assert self.trace is not None
            rows, arrival = self._traced()
            lengths = self.trace.input_tokens[rows], self.trace.output_tokens[rows]
        elif self.closed:
            lengths = drawn_lengths(self.columns, random, count)
            users = round(self._as_given()["concurrency"]) * self.decoders
            arrival = np.zeros(min(users, count))
        else:
            lengths = drawn_lengths(self.columns, random, count)
            arrival = np.cumsum(random.exponential(1 / self.rate, count))
        return traffic(tables, lengths, arrival, self.point["prefix_hit_rate"], random)


def settled(table: pd.DataFrame) -> pd.DataFrame:
    """The requests that met replicas under their full load."""
    if table.attrs["arrivals"] == "trace":
        return table
    opening = max(int(SETTLED * len(table)), int((table["arrival"] == 0).sum()))
    return table.iloc[opening:] if opening < len(table) else table
