"""The result files of benchmark tools, as rows of measurements."""

import math
from pathlib import Path
from typing import Any

from sweep.calibration.measured.console import BANNER, printed_runs
from sweep.calibration.measured.run import Run
from sweep.calibration.measured.tools import TOOLS, runs_in
from sweep.inputs.errors import InputError, as_table, find, place, warn
from sweep.inputs.files import parse_json
from sweep.inputs.models.sources import catalog_checkpoint
from sweep.inputs.parameters import PARAMETERS
from sweep.inputs.values import read_value

SMALLEST_CAP = 256
"""No engine's default `max_batch_size` is below this, so a smaller burst runs all at once."""
MIN_RATE_SHARE = 0.8
"""A run that completed less of the rate that it was offered was overloaded."""
FEW_REQUESTS = 30
"""A run of fewer may fall short of its rate just by starting and ending."""


def is_benchmark(text: str, path: Path) -> bool:
    """Whether a file is a tool's result, as against a table."""
    return (
        text.lstrip().startswith(("{", "[")) or path.suffix in (".json", ".jsonl") or BANNER in text
    )


def _documents(text: str) -> list[Any]:
    """Those of a console log, of one JSON document, or of one on each line."""
    if BANNER in text and (printed := printed_runs(text)):
        return printed
    try:
        document = parse_json(text)
        return document if isinstance(document, list) else [document]
    except InputError:
        lines = [line for line in text.split("\n") if line.strip()]
        if not all(line.lstrip().startswith("{") for line in lines):
            raise
    documents = []
    for number, line in enumerate(lines, start=1):
        with place(f"run {number}"):
            documents.append(parse_json(line))
    return documents


def read_benchmarks(text: str, path: Path, given: dict[str, Any]) -> list[dict[str, Any]]:
    """One row for each run in a file. `given` are the parameters that the user supplied."""
    with place(path):
        runs = _documents(text)
    found: list[Run] = []
    for number, document in enumerate(runs, start=1):
        with place(f"{path}: run {number}" if len(runs) > 1 else path):
            found += runs_in(as_table(document, f"the result of {TOOLS}"), given)
    rows = []
    for number, run in enumerate(found, start=1):
        with place(where := f"{path}: run {number}" if len(found) > 1 else str(path)):
            rows.append(_row(run, where, _decoders(run.settings, given)))
    return rows


def _decoders(recorded: dict[str, Any], given: dict[str, Any]) -> float:
    """The decode replicas that shared the load."""
    count = 1.0
    for name in ("replicas", "decode_workers"):
        with place(name):
            value = given.get(find(name, given) or "") or recorded.get(name) or 1
            number = read_value(PARAMETERS[name], value)
        count *= number if number > 0 else 1
    return count


def _row(run: Run, where: str, decoders: float) -> dict[str, Any]:
    if not (run.completed and run.input_tokens and run.output_tokens):
        raise InputError("no request completed, so there is nothing to compare. Repeat the run.")
    for doubt in run.doubts:
        warn(f"{where}: {doubt}.")
    if run.failed:
        warn(
            f"{where}: {run.failed:,.0f} requests failed, so its figures may look better than "
            "they are."
        )
    settings = dict(run.settings)
    if known := catalog_checkpoint(str(settings["model"])):
        settings["model"], settings["weight_dtype"] = known
    return {
        "source": where,
        **settings,
        "input_tokens": max(round(run.input_tokens), 1),
        "output_tokens": max(round(run.output_tokens), 1),
        **(_at_a_rate(run, where, decoders) if run.offered_rate else _closed_loop(run, decoders)),
        "measured_throughput": run.throughput and run.throughput / decoders,
    }


def _closed_loop(run: Run, decoders: float) -> dict[str, Any]:
    """It opens with a burst, which inflates the mean TTFT but not the median."""
    users = min(run.users or math.inf, run.completed)
    batch: Any = max(round(users / decoders), 1)
    ttft, cap = run.median_ttft or run.mean_ttft, run.settings.get("max_batch_size")
    if not run.users:  # All were sent at once, so the TTFT is time spent in that queue.
        batch, ttft = batch if batch < min(SMALLEST_CAP, cap or math.inf) else "max", None
    return {
        "arrivals": "closed",
        "batch_size": batch,
        "users": users if run.users and decoders > 1 else None,
        "measured_ttft": ttft,
        "measured_tpot": run.tpot or run.median_tpot,
    }


def _at_a_rate(run: Run, where: str, decoders: float) -> dict[str, Any]:
    """The mean batch is the rate times the latency, by Little's law."""
    assert run.offered_rate
    ttft, rate, tpot = (
        run.mean_ttft or run.median_ttft,
        run.offered_rate,
        run.tpot or run.median_tpot,
    )
    latency = run.latency or (ttft and tpot and ttft + (run.output_tokens - 1) * tpot)
    if not latency:
        raise InputError(
            "a run at a finite rate needs its mean latency, or TTFT and TPOT. Measure those."
        )
    row: dict[str, Any] = {
        "arrivals": "poisson",
        "measured_ttft": run.mean_ttft,
        "measured_tpot": run.tpot,
    }
    if not run.mean_ttft and (run.median_tpot or not run.tpot):
        row |= {
            "percentile": 50,
            "measured_ttft": run.median_ttft,
            "measured_tpot": run.median_tpot,
        }
    if run.pattern == "ramp-up":
        row["exclude"] = "its rate was ramped up"
    elif run.achieved_rate and run.achieved_rate < MIN_RATE_SHARE * rate:
        shortfall = f"it completed {run.achieved_rate:.3g} of the {rate:g} requests/s offered"
        rate = run.achieved_rate
        if run.completed < FEW_REQUESTS:
            warn(f"{where}: {shortfall}, in a very short run. The completed rate is used.")
        else:
            row["exclude"] = f"it was overloaded: {shortfall}"
    if "exclude" in row:
        warn(f"{where}: {row['exclude']}, so it is no steady run and is excluded.")
    elif run.pattern != "poisson":
        warn(
            f"{where}: its arrivals were {run.pattern} and are scored as Poisson ones, so its "
            "TTFT is left out."
        )
        row["measured_ttft"] = None
    batch = min(rate * latency, run.users or math.inf) / decoders
    return row | {"batch_size": max(round(batch, 3), 0.001)}
