"""A trace's requests, as its readers give them."""

from typing import NamedTuple

import numpy as np

from sweep.inputs.traffic.prefix_tree import Span, Tree


class Requests(NamedTuple):
    """In the order of their arrival."""

    input_tokens: np.ndarray
    output_tokens: np.ndarray
    weight: np.ndarray | None = None
    arrival: np.ndarray | None = None  # seconds since the first
    prefix_hit_rate: float = 0.0  # as the log has counted it
    skipped: int = 0
    # What their prompts share, from block ids or sessions.
    tree: Tree | None = None
    branch: np.ndarray | None = None  # on which each ends
    prefix_end: np.ndarray | None = None  # the tokens of each that are in the tree
    session: np.ndarray | None = None
    pause: np.ndarray | None = None  # seconds from each answer to the session's next request
    only_sessions: bool = False  # they have no common clock, and no common limit on the context

    def path(self, row: int) -> list[Span]:
        """That of one prompt through the tree."""
        assert self.tree and self.branch is not None and self.prefix_end is not None
        return self.tree.path(int(self.branch[row]), int(self.prefix_end[row]))
