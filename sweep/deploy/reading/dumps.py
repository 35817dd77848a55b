"""The text of a `/metrics` page, as the samples of one model."""

import re
from collections import defaultdict
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from sweep.engines.registry import REAL_ENGINES
from sweep.engines.spec import EngineSpec
from sweep.inputs.errors import InputError, find, listing

MAX_BYTES = 16 * 2**20
_START = "process_start_time_seconds"
_SERVER_LABELS = ("instance", "pod")
"""Prometheus adds these to what it collects from several servers."""


@dataclass(frozen=True)
class Dump:
    """Names are without the engine's prefix, and times in seconds since 1970."""

    samples: dict[str, list[Sample]]
    model: str
    time: float | None
    started: float | None

    def series(self, name: str) -> dict[frozenset[tuple[str, str]], float]:
        """A metric's values, by their labels."""
        return {frozenset(s.labels.items()): s.value for s in self.samples.get(name, ())}

    def servers(self, name: str) -> int:
        """Those that have a metric."""
        return len({tuple(map(s.labels.get, _SERVER_LABELS)) for s in self.samples.get(name, ())})


def read_dump(text: str, engine: EngineSpec, models: list[str]) -> Dump:
    """`models` are what the server's own may be called."""
    names, samples, starts = engine.reader.metrics, defaultdict(list), []
    for sample in _samples(text, f"{names.prefix}[:_]|{_START}"):
        if sample.name == _START:
            starts.append(sample.value)
        else:
            samples[sample.name[len(names.prefix) + 1 :]].append(sample)
    if not samples:
        raise InputError(_what_else(text, engine))

    model = _model(samples[names.requests], models)
    own = {
        name: [sample for sample in every if sample.labels.get("model_name", model) == model]
        for name, every in samples.items()
    }
    requests = own[names.requests]
    times = [float(sample.timestamp) for sample in requests if sample.timestamp]
    # The counters begin when the model has loaded, which is minutes after the process starts.
    created = [s.value for s in own.get(names.requests.replace("_total", "_created"), ())]
    return Dump(
        samples={name: found for name, found in own.items() if found},
        model=model,
        time=max(times, default=None),
        started=max(created or starts, default=None),
    )


def _samples(text: str, start: str) -> list[Sample]:
    """Those of the lines that begin so."""
    found = []
    for number, line in enumerate(text.split("\n"), start=1):
        if re.match(start, line := line.strip()):
            try:
                found += [s for each in text_string_to_metric_families(line) for s in each.samples]
            except (ValueError, IndexError):
                raise InputError(
                    f"line {number}: not a metric with its value. Save the whole page again."
                ) from None
    return found


def _what_else(text: str, engine: EngineSpec) -> str:
    for other in REAL_ENGINES.values():
        if re.search(rf"(?m)^{other.reader.metrics.prefix}[:_]", text):
            return (
                f"these are the metrics of {other.title}, and the command starts {engine.title}. "
                "Give those of the same server."
            )
    names = engine.reader.metrics
    return f"it has no metrics of {engine.title}, as its {names.path} has. {names.switch}"


def _model(requests: list[Sample], wanted: list[str]) -> str:
    models = sorted({sample.labels.get("model_name", "") for sample in requests})
    matches = [match for name in wanted if (match := find(name, models))]
    if len(models) > 1 and not matches:
        raise InputError(
            f"it has the metrics of several models: {listing(models)}. Add --served-model-name to "
            "the server's command, with the one that it serves."
        )
    return next(iter(matches or models), "")
