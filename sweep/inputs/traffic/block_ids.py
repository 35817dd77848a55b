"""A log's column of `hash_ids`: the ids of each prompt's blocks, and the size of a block."""

import math
import re
from array import array
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd

from sweep.inputs.errors import InputError, quote
from sweep.inputs.sheets import NOTHING
from sweep.inputs.traffic.prefix_tree import Tree, TreeOfBlocks

CURE = "Give one id for each block, or ignore them with --trace-columns hash_ids=none."
_ID = re.compile(r"-?[\w-]+")
_BETWEEN = re.compile(r"""[\s,;|"']+""")


class _Bound(NamedTuple):
    """On the block size, and the prompt that sets it."""

    size: float
    words: str


class BlockIds:
    """Reads the column piece by piece."""

    def __init__(self) -> None:
        self._blocks = TreeOfBlocks()
        self._above, self._below = _Bound(0, ""), _Bound(math.inf, "")
        self._tokens = self._ids = 0

    def read(self, cells: pd.Series, prompts: np.ndarray) -> dict[str, np.ndarray]:
        """For each row, the `branch` on which its prompt ends, and its number of `blocks`."""
        branches, blocks = [], []
        for (line, cell), prompt in zip(cells.items(), prompts.tolist(), strict=True):
            ids = _ids_in(cell, line)
            if ids:
                self._narrow(prompt, len(ids), line)
            branches.append(self._blocks.add(ids))
            blocks.append(len(ids))
        return {"branch": np.array(branches, np.int32), "blocks": np.array(blocks, np.int64)}

    def _narrow(self, prompt: int, blocks: int, line: object) -> None:
        """The last block may be partly filled, and have an id or none."""
        above, below = prompt / (blocks + 1), prompt / (blocks - 1) if blocks > 1 else math.inf
        self._tokens, self._ids = self._tokens + prompt, self._ids + blocks
        if blocks > prompt:
            raise InputError(f"line {line}: hash_ids: {blocks:,} ids for {prompt:,} tokens. {CURE}")
        if above <= self._above.size and below >= self._below.size:
            return
        words = f"{blocks:,} ids for {prompt:,} tokens"
        for other, clashes in (
            (self._above, below <= self._above.size),
            (self._below, above >= self._below.size),
        ):
            if clashes:
                raise InputError(
                    f"line {line}: hash_ids: it has {words}, and {other.words}, so no size of "
                    f"block fits both. {CURE}"
                )
        self._above = max(self._above, _Bound(above, f"line {line} has {words}"))
        self._below = min(self._below, _Bound(below, f"line {line} has {words}"))

    @property
    def block_size(self) -> float:
        """A power of two if one fits every prompt, and of those the nearest to the mean."""
        mean = max(self._tokens / max(self._ids, 1), 1)
        fitting = [2**n for n in range(25) if self._above.size < 2**n < self._below.size]
        if fitting:
            return min(fitting, key=lambda size: abs(math.log(size / mean)))
        return min(max(mean, self._above.size), self._below.size)

    def tree(self) -> Tree:
        """That of all the prompts."""
        tree, size = self._blocks.tree, self.block_size
        return tree._replace(start=[int(blocks * size) for blocks in tree.start])


def _ids_in(cell: object, line: object) -> "array[int]":
    """Ids are whole numbers or hashes, in a list or with any separator between them."""
    if isinstance(cell, list):
        with suppress(TypeError, OverflowError):
            return array("q", cell)
        words = [str(item) if isinstance(item, int | str) else repr([item]) for item in cell]
    elif (text := str(cell).strip().strip("[]() ")).lower() in NOTHING:
        return array("q")
    else:
        words = list(filter(None, _BETWEEN.split(text)))
    with suppress(ValueError, OverflowError):
        return array("q", map(int, words))
    if broken := next((word for word in words if not _ID.fullmatch(word)), None):
        raise InputError(f"line {line}: hash_ids: {quote(broken)} is no id of a block. {CURE}")
    return array("q", (int(w) if w.isdecimal() and len(w) < 19 else hash(w) for w in words))
