"""What a server did between two dumps of its metrics, or before one."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sweep.deploy.reading import scrape
from sweep.deploy.reading.dumps import MAX_BYTES, Dump, read_dump
from sweep.engines.reader import MetricNames
from sweep.engines.spec import EngineSpec
from sweep.execution.progress import announced
from sweep.inputs.errors import InputError, place, warn
from sweep.inputs.files import as_path, read_text
from sweep.inputs.traffic.histograms import Histogram

SAMPLING_SECONDS = 30.0
_TOKENS = ("prompt_tokens_total", "generation_tokens_total")


class Observation(NamedTuple):
    """Of the requests that finished. What the metrics lack is NaN."""

    seconds: float
    requests: float
    servers: int
    model: str
    prompts: Histogram
    outputs: Histogram
    hit_rate: float
    ttft: float
    tpot: float
    tokens_per_step: float  # of a request, with speculative decoding
    cache_tokens: float  # of one attention rank
    memory_utilization: float
    has_fp8_cache: bool

    @property
    def request_rate(self) -> float:
        """Of each server."""
        return self.requests / self.seconds / self.servers


def observe(
    sources: Any, interval: float | None, engine: EngineSpec, models: list[str]
) -> Observation:
    """`sources` are one or two files, or a URL. `models` is as for `read_dump`."""
    sources = [sources] if isinstance(sources, str | os.PathLike) else sources
    sources = sources if isinstance(sources, Sequence) else []
    if not 1 <= len(sources) <= (1 if any(map(scrape.is_url, sources)) else 2):
        raise InputError("metrics: give one URL, or one or two files that were saved from it.")
    if scrape.is_url(sources[0]):
        with place(scrape.without_login(sources[0])):
            dumps = _sampled(sources[0], interval or SAMPLING_SECONDS, engine, models)
        interval = None
    else:
        dumps = [_saved(source, engine, models) for source in sources]
    with place("metrics"):
        return _observation(_window(dumps, interval, engine.reader.metrics), engine.reader.metrics)


def _saved(source: Any, engine: EngineSpec, models: list[str]) -> Dump:
    with place("metrics"):
        path = as_path(source)
    text = read_text(path, MAX_BYTES)
    with place(path):
        return read_dump(text, engine, models)


def _sampled(url: str, seconds: float, engine: EngineSpec, models: list[str]) -> list[Dump]:
    def sample() -> Dump:
        asked, text = time.time(), scrape.fetch(url, engine.reader.metrics.path)
        return replace(read_dump(text, engine, models), time=asked)

    first = sample()
    with announced(f"Watching the server for {seconds:g} s..."):
        time.sleep(max((first.time or 0) + seconds - time.time(), 0))
    return [first, sample()]


class _Window(NamedTuple):
    """Without `before`, it opens when the server starts."""

    before: Dump | None
    after: Dump
    seconds: float

    def increases(self, name: str) -> dict[frozenset[tuple[str, str]], float]:
        earlier = self.before.series(name) if self.before else {}
        return {key: value - earlier.get(key, 0) for key, value in self.after.series(name).items()}

    def total(self, name: str) -> float:
        """A counter's increase, over all ranks."""
        return sum(self.increases(name).values()) if name in self.after.samples else math.nan

    def ratio(self, part: str, whole: str) -> float:
        return self.total(part) / (self.total(whole) or math.nan)

    def mean(self, *histograms: str) -> float:
        """That of the first which has any."""
        means = (self.ratio(f"{name}_sum", f"{name}_count") for name in histograms)
        return next((mean for mean in means if mean > 0), math.nan)


def _window(dumps: list[Dump], interval: float | None, names: MetricNames) -> _Window:
    if len(dumps) == 2 and dumps[0].model and dumps[1].model != dumps[0].model:
        raise InputError("the two dumps are of different models. Give two of the same server.")
    if len(dumps) == 2 and _is_reversed(dumps[0], dumps[1], names):
        dumps = dumps[::-1]
    *earlier, after = dumps
    since_start = after.time - after.started if after.time and after.started else 0
    if not earlier:
        if not (seconds := interval or since_start) > 0:
            raise InputError(
                "one dump counts from the server's start, and does not say how long ago that was. "
                "Give that time, as in --interval 2h, or better two dumps from a busy hour."
            )
        return _Window(None, after, seconds)
    before = earlier[0]
    between = after.time - before.time if after.time and before.time else 0
    if before.started != after.started or _falls(before, after, names):
        if not 0 < since_start <= between or after.servers(names.requests) > 1:
            raise InputError(
                "a server restarted between the dumps, or they are in the wrong order. Take two "
                "new ones, or give the later one alone, with the time since the restart as "
                "--interval."
            )
        warn(f"The server restarted, so only the {since_start:,.0f} s since then count.")
        return _Window(None, after, since_start)
    if not (seconds := interval or between) > 0:
        raise InputError(
            "the dumps do not say when they were taken. Give the time between them, as in "
            "--interval 15min."
        )
    return _Window(before, after, seconds)


def _is_reversed(first: Dump, second: Dump, names: MetricNames) -> bool:
    if first.time and second.time:
        return second.time < first.time
    return bool(first.started) and first.started == second.started and _falls(first, second, names)


def _falls(before: Dump, after: Dump, names: MetricNames) -> bool:
    """Whether a counter has fallen or gone, as only a restart lets it."""
    return any(
        after.series(name).get(key, 0) < value
        for name in (names.requests, *_TOKENS)
        for key, value in before.series(name).items()
    )


def _observation(window: _Window, names: MetricNames) -> Observation:
    if not (requests := window.total(names.requests)) > 0:
        raise InputError(
            f"no request finished in those {window.seconds:,.3g} s ({names.requests}). Watch the "
            "server for longer, while it is busy."
        )
    prompts, outputs = (
        _histogram(window, name, counter, requests)
        for name, counter in zip(names.lengths, _TOKENS, strict=True)
    )
    # SGLang has no counter of hits until there is one.
    hits = [window.ratio(*pair) for pair in names.hits if pair[0] in window.after.samples]
    cache = window.after.samples.get(names.cache)
    share, dtype = (cache[0].labels.get(label, "") if cache else "" for label in names.labels)
    return Observation(
        seconds=window.seconds,
        requests=requests,
        servers=window.after.servers(names.requests),
        model=window.after.model,
        prompts=prompts,
        outputs=outputs,
        hit_rate=min(hits[0], 1) if hits else 0 if names.hits else math.nan,
        ttft=window.mean("time_to_first_token_seconds"),
        tpot=window.mean(*names.tpot),
        tokens_per_step=_tokens_per_step(window, names),
        cache_tokens=_cache_tokens(window.after, names),
        memory_utilization=_number(share),
        has_fp8_cache=dtype.startswith("fp8"),
    )


def _histogram(window: _Window, name: str, counter: str, requests: float) -> Histogram:
    has_histogram = f"{name}_sum" in window.after.samples
    mean = window.mean(name) if has_histogram else window.total(counter) / requests
    if not 1 <= mean < math.inf:
        raise InputError(f"the lengths are missing ({name or counter}). Save the whole page again.")
    at_most: dict[float, float] = defaultdict(float)
    for labels, count in window.increases(f"{name}_bucket").items():
        at_most[_number(dict(labels).get("le"))] += count
    return Histogram(mean, {bound: count for bound, count in at_most.items() if bound > 0})


def _number(text: str | None) -> float:
    try:
        return float(text or "")
    except ValueError:
        return math.nan


def _tokens_per_step(window: _Window, names: MetricNames) -> float:
    if names.accepted:
        return 1 + window.ratio(*names.accepted)
    gauges = [v for v in window.after.series(names.accept_length).values() if v >= 1]
    return sum(gauges) / len(gauges) if gauges else math.nan


def _cache_tokens(dump: Dump, names: MetricNames) -> float:
    """Each rank reports its own, and the smallest binds."""
    samples = dump.samples.get(names.cache, [])
    of_each_server = len(samples) // max(dump.servers(names.cache), 1)
    try:
        sizes = [names.cache_tokens(s.labels, s.value, of_each_server) for s in samples]
    except (KeyError, ValueError):
        return math.nan
    return min((size for size in sizes if size > 0), default=math.nan)
