"""The record of which blocks of an unfinished file are safely on disk."""

import os
import zlib
from pathlib import Path

import numpy as np

from sweep.execution.blocks import Block


def checksum(block: Block) -> int:
    """Enough to tell a block from a hole, or from another block."""
    total = 0
    for values in block.values():
        total = zlib.crc32(np.ascontiguousarray(values).data, total)
    return total


class Journal:
    """A text file: a line that identifies the run, then a block's number and checksum on each."""

    def __init__(self, path: Path, identity: str) -> None:
        self.path, self.identity = path, identity

    def finished(self) -> dict[int, int]:
        """The checksums of finished blocks; none if the journal is another run's."""
        try:
            identity, *lines, _torn = self.path.read_text().split("\n")
            entries = {int(number): int(value) for number, value in map(str.split, lines)}
        except (OSError, ValueError):
            return {}
        return entries if identity == self.identity else {}

    def start(self, finished: dict[int, int]) -> None:
        """Begin again from `finished`."""
        self.path.write_text(self.identity + "\n")
        self.add(finished)

    def add(self, finished: dict[int, int]) -> None:
        """Record blocks whose data has been flushed."""
        with self.path.open("a") as file:
            file.writelines(f"{number} {value}\n" for number, value in finished.items())
            file.flush()
            os.fsync(file.fileno())
