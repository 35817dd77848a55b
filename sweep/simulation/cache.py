"""The prefix cache of one attention rank, in tiers: the GPU, the host's memory and the disk."""

from collections.abc import Sequence

from sweep.inputs.traffic.prefix_tree import Span
from sweep.simulation.lru import Lru, Path


class TieredCache:
    """Each tier with the faster ones is an LRU cache, of which running requests take room first."""

    def __init__(self, rooms: Sequence[float], load_seconds: Sequence[float]) -> None:
        """By tier: the tokens that it holds with the faster ones, and the seconds to load one."""
        self._tiers = [
            (Lru(), room, seconds)
            for room, faster, seconds in zip(rooms, [-1, *rooms], load_seconds, strict=False)
            if room > faster
        ]
        self._in_use: dict[int, list[int]] = {}  # by branch, the ends of the running requests
        self._running = 0.0  # tokens
        self._link_free = 0.0

    def acquire(self, path: Path, now: float) -> tuple[float, float]:
        """Let a request start. Return the token up to which it hits, and its wait for the link."""
        found, loading = float(path[0].start), 0.0
        for lru, _, seconds in self._tiers:
            end = self._matched(lru, path)
            found, loading = max(end, found), loading + max(end - found, 0) * seconds
        self._running += sum(end - start for _, start, end in self._unused(path))
        for span in path:
            self._in_use.setdefault(span.branch, []).append(span.end)
        for lru, room, _ in self._tiers:
            lru.take(path)
            lru.shrink(room - self._running)
        if loading:
            self._link_free = max(self._link_free, now) + loading
        return found, self._link_free - now if loading else 0.0

    def release(self, path: Path) -> None:
        """Let a request end."""
        for branch, _, end in path:
            self._in_use[branch].remove(end)
            if not self._in_use[branch]:
                del self._in_use[branch]
        self._running -= sum(end - start for _, start, end in self._unused(path))
        self.keep(path)

    def keep(self, path: Path) -> None:
        """Store a context as the most recently used."""
        unused = self._unused(path)
        for lru, room, _ in self._tiers:
            lru.put(unused)
            lru.shrink(room - self._running)

    def _unused(self, path: Path) -> Path:
        """The part of a context that no running request has."""
        for position, (branch, start, end) in enumerate(path):
            if (used := max(self._in_use.get(branch, (start,)))) < end:
                return [Span(branch, max(used, start), end), *path[position + 1 :]]
        return []

    def _matched(self, lru: Lru, path: Path) -> float:
        for branch, start, end in path:
            reach = max(lru.reach(branch), *self._in_use.get(branch, ()), start)
            if reach < end:
                return reach
        return end
