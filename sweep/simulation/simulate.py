"""`simulate`: the requests of one point, drawn and served step by step."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sweep.execution import interpreter, points
from sweep.execution.gather import predict_rows
from sweep.formulas.codes import RUNNING, Status
from sweep.formulas.tables import Tables, tabulate
from sweep.grids.columns import Columns, is_set
from sweep.grids.grid import Grid, merged_grid, one_point
from sweep.grids.support import reasons
from sweep.inputs.errors import InputError, place, warn
from sweep.inputs.parameters import Parameter
from sweep.inputs.traffic.requests import Requests
from sweep.inputs.values import read_value
from sweep.inputs.variables import applicable
from sweep.results.reader import GridLike, stored_grid
from sweep.simulation.fleet import Fleet
from sweep.simulation.senders import Senders
from sweep.simulation.settling import drift, settled
from sweep.simulation.users import Users
from sweep.simulation.workload import Load, Traffic, stretch_of, traffic

MAX_REQUESTS = 2_000_000
LOADS = {"arrivals", "request_rate", "users", "batch_size", "slo"}
"""Without any of these, a trace is simulated at its own times."""


def simulate(
    grid: GridLike = None,
    *,
    requests: int = 20000,
    replicas: int | None = None,
    seed: int = 0,
    **parameters: Any,
) -> pd.DataFrame:
    """Simulate the engine's scheduler for one point, step by step.

    The load is `request_rate` or `users` over all `replicas`, the trace's own times, or
    `batch_size` users for each replica. It warns if the latencies have not settled.

    Args:
        grid: A grid file, a dict of parameters or a saved result, with one value of each.
        requests: How many to simulate.
        replicas: How many share the load; by default the grid's, or else one.
        seed: That of the random arrivals and lengths.
        **parameters: Values that override the grid's.

    Returns:
        A row for each request, with its `arrival`, lengths, `ttft` and `tpot`. `attrs["arrivals"]`
        says which kind of load it was, and `attrs["settled"]` whether its latencies were steady.
        Where the prefix cache is modelled, rows have their `cached_tokens`, and `attrs` the
        `cache_hit_rate`.
    """
    simulation = Simulation.checked(grid, parameters | {"replicas": replicas}, requests, seed)
    return simulation.run_and_warn()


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


def _predicted(point: Columns) -> dict[str, float]:
    wanted = (*applicable(point.traits), "cache_hit_rate")
    return {name: values.item() for name, values in predict_rows(point, wanted).items()}


class Simulation:
    """One point and its load. Of a longer trace it takes the first requests, or the `busiest`.

    If it is `one_of` several that a router serves in turn, its random arrivals are more regular.
    """

    def __init__(
        self,
        columns: Columns,
        traced: bool,
        requests: int,
        seed: int = 0,
        busiest: bool = False,
        one_of: int = 1,
    ) -> None:
        replicas = int(np.nan_to_num(columns["replicas"], nan=1))
        self.columns = columns.replace(replicas=replicas)
        self.traced, self.seed, self.requests = traced, seed, requests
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
                'users, or request_rate with arrivals = "poisson".'
            )
        self.busiest, self.one_of = busiest, one_of

    @classmethod
    def checked(
        cls, source: GridLike, parameters: dict[str, Any], requests: Any, seed: Any
    ) -> "Simulation":
        """From what a user gave."""
        counts = {}
        for name, given, low, high in (
            ("requests", requests, 1, MAX_REQUESTS),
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
        if "trace" in named and not named & LOADS:
            grid, traced = grid.variant({"arrivals": np.array("poisson", object)}), True
        columns = grid.columns
        if "static" in columns.names("serving"):
            raise InputError(
                'serving: a static batch has no queue to simulate. Use `run`, or "continuous".'
            )
        lone = {"batch_size": 1, "arrivals": "closed", "percentile": np.nan}
        lone |= {"request_rate": np.nan, "users": np.nan}
        status = Status(predict_rows(columns.replace(**lone), ("status",))["status"].item())
        if status not in RUNNING:
            cure = " ".join(reasons(columns)) if status == Status.UNSUPPORTED else status.cure
            raise InputError(
                f"this point cannot run: {status.name.lower()}. {cure or 'Use shorter requests.'}"
            )
        return cls(columns, traced, counts["requests"], counts["seed"])

    @property
    def rate(self) -> float:
        """Requests per second over all replicas; NaN in a closed loop."""
        if self.closed:
            return math.nan
        if self.point["request_rate"] > 0:
            return self.point["request_rate"]
        if self.traced:
            rows, arrival = self.traced_requests()
            return (len(rows) - 1) / arrival[-1] if arrival[-1] else math.inf
        return self.decoders * self._as_given()["request_throughput"]

    @property
    def omitted(self) -> int:
        """The requests of a trace that are not simulated."""
        if not (self.traced and self.trace):
            return 0
        weight = self.trace.weight
        total = len(self.trace.input_tokens) if weight is None else int(np.ceil(weight).sum())
        return max(total - self.requests, 0)

    def traced_requests(self) -> tuple[np.ndarray, np.ndarray]:
        """The trace's rows that are simulated, and their times, stretched to any given rate."""
        assert self.trace is not None
        rows, arrival = stretch_of(self.trace, self.requests, self.busiest)
        if self.point["request_rate"] > 0 and arrival[-1]:
            whole = self.columns.definitions.traces[self.point["trace"]].request_rate
            own = whole if self.busiest and self.omitted else (len(rows) - 1) / arrival[-1]
            arrival = arrival * own / self.point["request_rate"]
        return rows, arrival

    @property
    def users(self) -> int:
        """Those of a closed loop, over all replicas."""
        if self.point["users"] > 0:
            return int(self.point["users"])
        batch = self.point["batch_size"]
        if self.point["think_time"] > 0:  # Little's law
            full = self._as_given()
            batch = full["request_throughput"] * (full["latency"] + self.point["think_time"])
        return round(batch if batch > 0 else self._as_given()["concurrency"]) * self.decoders

    def _as_given(self) -> dict[str, float]:
        """A replica with `batch_size`, or at "max"."""
        found = _predicted(self.columns.replace(request_rate=np.nan, users=np.nan))
        if np.isnan(found["tpot"]):
            status = Status(int(found["status"]))
            raise InputError(
                f"batch_size: this load cannot run: {status.name.lower()}. {status.cure}"
            )
        return found

    def analytical(self, percentile: float = math.nan) -> dict[str, float]:
        """What `run` predicts at the same load. It is NaN where the replicas cannot keep up."""
        counts_users = self._prefills or "disaggregated" not in self.columns.traits
        if not self.closed:
            load = {"request_rate": self.rate, "percentile": percentile}
        elif counts_users or self.point["users"] > 0:
            load = {"users": self.users}
        else:
            return self._as_given()
        return _predicted(self.columns.replace(**load))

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
        served = Fleet(tables, *self._traffic(tables), self.decoders, self.prefills).serve()
        later = np.where(served.output_tokens > 1, served.output_tokens - 1, np.nan)
        table = pd.DataFrame(
            {
                "arrival": served.arrival,
                "input_tokens": served.input_tokens.astype(int),
                "output_tokens": served.output_tokens.astype(int),
                "ttft": served.ttft,
                "tpot": served.decoding / later,
            }
        )
        if tables.cache:
            table["cached_tokens"] = served.cached_tokens.astype(int)
        table = table.sort_values("arrival", kind="stable", ignore_index=True)
        table.attrs = {"arrivals": "trace" if self.traced else self.point["arrivals"]}
        table.attrs["users"] = self.users if self.closed else 0
        table.attrs["settled"] = not drift(table)
        if tables.cache:
            steady = settled(table)
            hits = steady["cached_tokens"].sum() / steady["input_tokens"].sum()
            table.attrs["cache_hit_rate"] = float(hits)
        return table

    def run_and_warn(self) -> pd.DataFrame:
        """`run`, with a warning wherever its rows could mislead."""
        table = self.run()
        if self.omitted:
            warn(
                f"Only the trace's first {self.requests:,} requests were simulated. Raise requests "
                f"to take in the other {self.omitted:,}."
            )
        if self.closed and self.users > self.requests:
            warn(
                f"Only {self.requests:,} of the {self.users:,} users sent a request. Raise "
                "requests to several for each user."
            )
        if not table.attrs["settled"]:
            warn(
                f"The simulation has not settled: {drift(table)}. If more requests do not settle "
                "it, the replicas cannot carry this load."
            )
        return table

    def _traffic(self, tables: Tables) -> tuple[Traffic, Users]:
        random, count = np.random.default_rng(self.seed), self.requests
        senders = Senders(self.columns, self.trace)
        rows, arrival = self.traced_requests() if self.traced else (None, np.zeros(0))
        lengths, rows = senders.lengths(rows, count, random)
        if self.traced:
            load = Load(len(arrival), arrival, 0)
        elif self.closed:
            load = Load(count, arrival, min(self.users, count))
        else:
            arrival = np.cumsum(random.gamma(self.one_of, 1 / self.rate / self.one_of, count))
            load = Load(count, arrival, senders.thinking(self.rate))
        sent = traffic(tables, lengths, load, self.point["prefix_hit_rate"], random)
        return sent, senders.users(sent.input_tokens, rows, random)
