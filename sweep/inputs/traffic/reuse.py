"""How much of a trace's prompts is used again, and after how long."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from sweep.formulas.traffic.gaps import RETURNED, idle_stay, lognormal_gaps
from sweep.inputs.schema import Record
from sweep.inputs.traffic.prefix_tree import Span
from sweep.inputs.traffic.requests import Requests
from sweep.inputs.traffic.sessions import turns_in_order

MAX_ANALYSED, SAMPLED = 200_000, 2000
COMMON_SHARE, FEWEST_SHARING = 0.2, 20
"""A start that so many prompts have, such as a system prompt, is in every cache at all times."""


class Reuse(Record):
    """`prefix_reuse`, and the fields of `formulas.records.Reuse` that a trace gives."""

    prefix_reuse: float
    gaps: tuple[float, ...]
    cut_gaps: tuple[float, ...]
    common: float
    depth: float

    def curve(self, prompt: float, output: float) -> tuple[np.ndarray, np.ndarray]:
        """For requests of these mean lengths: idle tokens, and the hit rates that they buy. The
        tokens are those of the fleet, or if gaps are think times, those of each user who thinks."""
        always = self.common * self.prefix_reuse
        reused, context = self.prefix_reuse - always, prompt * (1 - always) + output
        stays: Any = idle_stay(
            np.array(self.gaps), np.array(self.cut_gaps), reused * prompt / context
        )
        return stays * context, always + reused * np.array(RETURNED)


def assumed_reuse() -> Reuse:
    """That of sessions without a trace."""
    gaps, cut_gaps = map(tuple, lognormal_gaps())
    return Reuse(prefix_reuse=0, gaps=gaps, cut_gaps=cut_gaps, common=0, depth=0)


def reuse_in_order(requests: Requests) -> Reuse:
    """With gaps in requests, as they stand in the log."""
    rows = np.arange(min(len(requests.input_tokens), MAX_ANALYSED))
    return _reuse(requests, rows, np.zeros(len(rows)), rows)


def reuse_by_session(requests: Requests) -> Reuse:
    """With gaps in mean think times. Sessions share only what is common to many."""
    assert requests.session is not None
    rows = turns_in_order(requests.session)[0][:MAX_ANALYSED]
    if requests.pause is None or not requests.pause.any():
        found = _reuse(requests, rows, requests.session[rows], np.zeros(len(rows)))
        return found.model_copy(update=assumed_reuse().model_dump(include={"gaps", "cut_gaps"}))
    pauses = requests.pause[rows] / requests.pause.mean()
    return _reuse(requests, rows, requests.session[rows], np.cumsum(pauses) - pauses)


def common_ends(requests: Requests) -> dict[int, int]:
    """By branch, the token up to which it is common to many sessions, or else to many requests."""
    rows = np.arange(len(requests.input_tokens))
    if requests.session is not None:
        rows = np.unique(requests.session, return_index=True)[1]
    rows = rows[:: max(len(rows) // SAMPLED, 1)]
    ends = defaultdict(list)
    for row in rows.tolist():
        for span in requests.path(row):
            ends[span.branch].append(span.end)
    enough = max(int(COMMON_SHARE * len(rows)), FEWEST_SHARING)
    return {branch: sorted(own)[-enough] for branch, own in ends.items() if len(own) >= enough}


def split_path(path: list[Span], common: dict[int, int]) -> tuple[list[Span], list[Span]]:
    """Its common start, and the rest."""
    shared, own = [], []
    for branch, start, end in path:
        middle = min(common.get(branch, start), end)
        if middle > start:
            shared.append(Span(branch, start, middle))
        if end > middle:
            own.append(Span(branch, middle, end))
    return shared, own


class _LastUses:
    """When each token was last used. A branch has steps, of which the deepest is the oldest."""

    def __init__(self) -> None:
        self._steps: dict[int, list[tuple[int, float]]] = defaultdict(list)

    def use(self, path: list[Span], now: float) -> Iterator[tuple[int, float]]:
        """The runs of a prompt's tokens that were used before, each with the gap since then."""
        for branch, start, end in path:
            steps = self._steps[branch]
            while steps and start < end:
                reach, then = steps[-1]
                yield min(reach, end) - start, now - then
                start = reach
                if reach <= end:
                    steps.pop()
            steps.append((end, now))


def _reuse(requests: Requests, rows: np.ndarray, groups: np.ndarray, clock: np.ndarray) -> Reuse:
    common, last_group, of_common = common_ends(requests), None, _LastUses()
    tokens, gaps, hits, always = [0], [0.0], [], 0
    for row, group, now in zip(rows.tolist(), groups.tolist(), clock.tolist(), strict=True):
        if group != last_group:
            last_group, uses = group, _LastUses()
        shared, own = split_path(requests.path(row), common)
        found = sum(count for count, _ in of_common.use(shared, now))
        always += found
        for count, gap in uses.use(own, now):
            tokens.append(count)
            gaps.append(gap)
            found += count
        hits.append(found)
    prompts = requests.input_tokens[rows].astype(float)
    share, weights = sum(hits) / prompts.sum(), tokens if sum(tokens) else None
    cuts = np.quantile(gaps, RETURNED, weights=weights, method="inverted_cdf")
    cut_gaps = [np.average(np.minimum(gaps, cut), weights=weights) for cut in cuts]
    return Reuse(
        prefix_reuse=share,
        gaps=tuple(cuts),
        cut_gaps=tuple(cut_gaps),
        common=always / max(sum(hits), 1),
        depth=_depth(share, ((prompts - hits) ** 2).sum() / (prompts**2).sum()),
    )


def _depth(reuse: float, squared_misses: float) -> float:
    """The formulas take a share w of the requests to find `depth` of their prompts, and the others
    nothing. To match the trace, w depth = reuse, and w depth (2 - depth) = 1 - squared misses."""
    return float(np.clip(2 - (1 - squared_misses) / reuse, reuse, 1)) if reuse else 0.0
