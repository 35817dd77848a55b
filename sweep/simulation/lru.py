"""A prefix cache that evicts the least recently used tokens, and of one prompt its tail first."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from sweep.inputs.traffic.prefix_tree import Span

Path = Sequence[Span]


@dataclass(slots=True, eq=False)
class _Piece:
    """Tokens in a row on one branch, which were last used together."""

    branch: int
    start: float
    end: float


class Lru:
    """It holds the tokens that no request is using."""

    def __init__(self) -> None:
        self._pieces: OrderedDict[_Piece, None] = OrderedDict()  # oldest first
        self._of_branch: dict[int, list[_Piece]] = {}  # deepest first, and so oldest first
        self.tokens = 0.0

    def reach(self, branch: int) -> float:
        """The end of what it has of a branch. What comes before that is here too, or in use."""
        return pieces[0].end if (pieces := self._of_branch.get(branch)) else 0.0

    def take(self, path: Path) -> None:
        """Remove a prompt's tokens, which a request now uses."""
        for branch, _, end in path:
            pieces = self._of_branch.get(branch)
            while pieces and (piece := pieces[-1]).start < end:
                self.tokens -= min(piece.end, end) - piece.start
                if piece.end > end:
                    piece.start = end
                else:
                    self._remove(piece)

    def put(self, path: Path) -> None:
        """Make a prompt's tokens the most recently used."""
        self.take(path)
        for branch, start, end in reversed(path):
            piece = _Piece(branch, start, end)
            self._pieces[piece] = None
            self._of_branch.setdefault(branch, []).append(piece)
            self.tokens += end - start

    def shrink(self, room: float) -> None:
        """Evict down to so many tokens."""
        while self._pieces and (excess := self.tokens - room) > 0:
            piece = next(iter(self._pieces))
            self.tokens -= min(excess, piece.end - piece.start)
            if excess < piece.end - piece.start:
                piece.end -= excess
                return
            self._remove(piece)

    def _remove(self, piece: _Piece) -> None:
        del self._pieces[piece]
        pieces = self._of_branch[piece.branch]
        pieces.remove(piece)
        if not pieces:
            del self._of_branch[piece.branch]
