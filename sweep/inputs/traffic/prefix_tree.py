"""The prompts of a trace as a tree, in which those that start alike share their first branches."""

from array import array
from bisect import bisect_left
from typing import NamedTuple

MAX_BLOCKS, MAX_BRANCHES = 30_000_000, 500_000
"""Beyond so many, earlier prompts are forgotten, to bound the memory. No cache holds as much."""


class Span(NamedTuple):
    """The tokens that a prompt has on one branch, by their places in the prompt."""

    branch: int
    start: int
    end: int


class Tree(NamedTuple):
    """For each branch, the one that it leaves (or -1), and the token at which it does."""

    parent: list[int]
    start: list[int]

    def path(self, branch: int, end: int) -> list[Span]:
        """The spans, from the root, of the first `end` tokens of a prompt that ends on `branch`."""
        spans = []
        while branch >= 0:
            if (start := self.start[branch]) < end:
                spans.append(Span(branch, start, end))
                end = start
            branch = self.parent[branch]
        return spans[::-1]

    def add_branch(self, parent: int, start: int) -> int:
        """Return its number."""
        self.parent.append(parent)
        self.start.append(start)
        return len(self.start) - 1


class TreeOfBlocks:
    """Grows a tree from the ids of each prompt's blocks."""

    def __init__(self) -> None:
        self.tree = Tree([], [])
        self.forget()

    def forget(self) -> None:
        """Let no later prompt share a block with those so far."""
        self._forks: dict[tuple[int, int, int], int] = {}  # by branch, depth and the next id
        self._ids: dict[int, array[int]] = {}  # of each branch
        self._blocks = 0

    def add(self, ids: "array[int]", block_size: int = 1) -> int:
        """The branch on which a prompt ends; -1 if it has no blocks."""
        if self._blocks > MAX_BLOCKS or len(self._ids) > MAX_BRANCHES:
            self.forget()
        branch, depth, at_its_end = -1, 0, False
        while depth < len(ids) and (fork := (branch, depth, ids[depth])) in self._forks:
            branch = self._forks[fork]
            alike = _alike(self._ids[branch], ids[depth:])
            depth, at_its_end = depth + alike, alike == len(self._ids[branch])
        if depth == len(ids):
            return branch
        if not at_its_end:
            branch = self._forks[fork] = self.tree.add_branch(branch, depth * block_size)
        self._ids.setdefault(branch, array("q")).extend(ids[depth:])
        self._blocks += len(ids) - depth
        return branch


def _alike(ones: "array[int]", others: "array[int]") -> int:
    """The length of their common start."""
    most = min(len(ones), len(others))
    if ones[:most] == others[:most]:
        return most
    return bisect_left(range(most), True, key=lambda n: ones[: n + 1] != others[: n + 1])
