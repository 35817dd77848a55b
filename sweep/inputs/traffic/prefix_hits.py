"""The share of a trace's prompts that a prefix cache would hold, from the ids of their blocks."""

import re

import numpy as np
import pandas as pd

from sweep.inputs.sheets import NOTHING

HASHED_REQUESTS = 100_000
"""Prefix hits are counted over this many requests, as if the cache forgot nothing."""
BLOCK_SIZES = (512, 256, 128, 64, 32, 16)


class PrefixHits:
    """Counts the prompt tokens in leading blocks that an earlier request had too."""

    def __init__(self) -> None:
        self.seen: set[str] = set()
        self.requests, self.tokens, self.hits = 0, 0, 0.0

    def add(self, cells: pd.Series, lengths: np.ndarray) -> None:
        """Count the next requests, from their block ids and their prompts' lengths."""
        room = max(HASHED_REQUESTS - self.requests, 0)
        for cell, length in zip(cells.iloc[:room], lengths.tolist(), strict=False):
            blocks = re.findall(r"[\w-]+", str(cell)) if isinstance(cell, list | str) else []
            if str(cell).strip("[] ").lower() in NOTHING:
                blocks = []
            known = next(
                (n for n, block in enumerate(blocks) if block not in self.seen), len(blocks)
            )
            self.seen.update(blocks)
            self.hits += min(known * _block_size(length, len(blocks)), length)
            self.tokens += length
        self.requests += len(cells)

    @property
    def rate(self) -> float:
        """The share of the tokens so far."""
        return self.hits / max(self.tokens, 1)


def _block_size(length: int, blocks: int) -> float:
    fitting = (size for size in BLOCK_SIZES if blocks == -(-length // size))
    return next(fitting, length / max(blocks, 1))
