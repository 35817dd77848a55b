"""The routers of a simulation with prefix caches. Each picks one of the caches for a request."""

from itertools import count

from sweep.simulation.lru import Path

MIN_MATCH, MAX_LEAD, MAX_RATIO = 0.3, 64, 1.5
"""The defaults of `cache_aware` in vLLM's and SGLang's routers."""


class RoundRobin:
    """It takes the caches in turn."""

    def __init__(self, caches: int) -> None:
        self.in_flight = [0] * caches
        self._turns = count()

    def choose(self, path: Path, prompt: float) -> int:
        """The number of the cache for a prompt."""
        return next(self._turns) % len(self.in_flight)


class CacheAware(RoundRobin):
    """It follows the longest start that it has sent anywhere before, whether or not that is still
    cached. If that is short, or the loads are far apart, it takes the least loaded."""

    def __init__(self, caches: int) -> None:
        super().__init__(caches)
        self._sent: dict[int, tuple[int, int]] = {}  # by branch: the cache, and the end sent

    def choose(self, path: Path, prompt: float) -> int:
        """The number of the cache for a prompt."""
        least, most = min(self.in_flight), max(self.in_flight)
        chosen, matched = self._longest_match(path)
        if matched <= MIN_MATCH * prompt or (most - least > MAX_LEAD and most > MAX_RATIO * least):
            idlest = [number for number, load in enumerate(self.in_flight) if load == least]
            chosen = idlest[next(self._turns) % len(idlest)]
        for branch, _, end in path[:-1]:  # The last span is new, and never comes again.
            if end >= self._sent.get(branch, (0, 0))[1]:
                self._sent[branch] = chosen, end
        return chosen

    def _longest_match(self, path: Path) -> tuple[int, int]:
        for branch, _, end in reversed(path):
            if branch in self._sent:
                cache, sent = self._sent[branch]
                return cache, min(end, sent)
        return 0, 0
