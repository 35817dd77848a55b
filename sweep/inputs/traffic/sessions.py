"""Sessions in a log: which requests belong together, their pauses, and what their prompts share."""

import numpy as np
import pandas as pd

from sweep.inputs.traffic.prefix_tree import Tree


class SessionLabels:
    """Numbers the sessions of a log, piece by piece."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._count = 0

    def read(self, labels: pd.Series, parents: pd.Series | None) -> np.ndarray:
        """With `parents`, a label is that of one turn, and its parent that of the turn before.
        A request with a blank label is a session of its own."""
        own, numbers = _texts(labels), []
        for label, earlier in zip(own, own if parents is None else _texts(parents), strict=True):
            if (number := self._numbers.get(earlier)) is None:
                number, self._count = self._count, self._count + 1
            if label:
                self._numbers[label] = number
            numbers.append(number)
        return np.array(numbers, np.int32)


def _texts(cells: pd.Series) -> list[str]:
    """pandas reads whole numbers as floats where some cell is blank."""
    return [str(cell).strip().removesuffix(".0") for cell in cells.astype(object).fillna("")]


def turns_in_order(session: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows, one session after another, and for each of those whether it is its last."""
    rows = np.argsort(session, kind="stable")
    return rows, np.r_[np.diff(session[rows]) != 0, True]


def pauses_after(session: np.ndarray, asked: np.ndarray, answered: np.ndarray) -> np.ndarray:
    """For each row, the seconds until its session's next request; after its last, their mean."""
    rows, is_last = turns_in_order(session)
    found = np.maximum(np.roll(asked[rows], -1) - answered[rows], 0.0)
    pauses = np.empty(len(rows))
    pauses[rows] = np.where(is_last, found[~is_last].mean(), found)
    return pauses


def growing_prompts(session: np.ndarray, prompts: np.ndarray) -> tuple[Tree, np.ndarray]:
    """Without block ids, a prompt is taken to start with its session's last one, unless it is the
    shorter. Return the tree, and the branch of each row."""
    rows, is_last = turns_in_order(session)
    is_new = np.roll(is_last, 1) | (prompts[rows] < np.roll(prompts[rows], 1))
    branch, count = np.empty(len(rows), np.int32), int(is_new.sum())
    branch[rows] = np.cumsum(is_new) - 1
    return Tree([-1] * count, [0] * count), branch
