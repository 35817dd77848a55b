"""`sweep list TRACE`: its lengths, its rate, and the hits that a cache of each size would give."""

import numpy as np

from sweep.cli.flags import read_flag
from sweep.cli.output import paragraphs, say, show_table
from sweep.grids.definitions import Definitions
from sweep.inputs.traffic.requests import Requests
from sweep.inputs.traffic.reuse import Reuse
from sweep.inputs.traffic.traces import BURST_SECONDS, Trace
from sweep.inputs.units import show

SIZES = np.outer(10 ** np.arange(2, 12), (1, 3)).ravel()
"""The sizes of cache that may be shown, in tokens."""
MAX_SIZES = 7


def show_trace(path: str, titles: list[str] | None) -> None:
    """`titles` are the words of `--trace-columns`."""
    defined = Definitions()
    defined.define(trace_columns=titles and read_flag("trace_columns", titles))
    trace, requests = defined.traces[defined.name("trace", path)], defined.requests[path]
    sessions = "" if requests.session is None else f" in {len(set(requests.session)):,} sessions"
    skipped = f", and {trace.skipped:,} skipped" if trace.skipped else ""
    say(f"{trace.requests:,} requests{sessions}{skipped}\n")
    _show_lengths(trace, requests)
    say()
    paragraphs(_pace(trace))
    for reuse, heading in (
        (trace.in_order, "tokens cached"),
        (trace.by_session, "tokens per user"),
    ):
        if reuse and reuse.prefix_reuse:
            say()
            _show_hits(trace, reuse, heading)
    if trace.in_order or trace.by_session:
        say("Requests in flight need room besides. `sweep list models NAME` gives a token's bytes.")


def _show_lengths(trace: Trace, requests: Requests) -> None:
    rows = []
    for side in ("input", "output"):
        lengths = getattr(requests, f"{side}_tokens")
        marks = np.percentile(
            lengths, (50, 90, 99, 100), weights=requests.weight, method="inverted_cdf"
        )
        figures = getattr(trace, f"{side}_tokens"), getattr(trace, f"{side}_cv"), *marks.tolist()
        rows.append([f"{side} tokens", *map(show, figures)])
    show_table(["", "mean", "cv", "median", "p90", "p99", "longest"], rows)


def _pace(trace: Trace) -> list[str]:
    rate = show(trace.request_rate, "requests/s")
    unknown = "give users or request_rate" if trace.shape.cut else "unknown, as it has no times"
    lines = [f"Rate: {rate if trace.request_rate > 0 else unknown}"]
    if trace.burstiness >= 0:
        lines.append(
            f"Burstiness: {show(trace.burstiness)}, the variance over the mean of the arrivals "
            f"in {BURST_SECONDS} s. Poisson traffic has 1."
        )
    if trace.think_time >= 0:
        lines.append(f"Think time: {show(trace.think_time, 's')} on average")
    if trace.prefix_hit_rate:
        lines.append(f"Prefix hit rate: {trace.prefix_hit_rate:.0%}")
    return lines


def _show_hits(trace: Trace, reuse: Reuse, heading: str) -> None:
    tokens, rates = reuse.curve(trace.input_tokens, trace.output_tokens)
    first, last = np.searchsorted(SIZES, (tokens[1], tokens[-1]))
    sizes = SIZES[max(first - 1, 0) : last + 1][-MAX_SIZES:]
    rows = [[f"{size:,}", f"{np.interp(size, tokens, rates):.0%}"] for size in sizes.tolist()]
    show_table([heading, "hit rate"], [*rows, ["unlimited", f"{reuse.prefix_reuse:.0%}"]])
