"""The prefix caches of the pool that prefills, behind their router."""

from itertools import count

from sweep.formulas.tables import CacheTables
from sweep.inputs.traffic.prefix_tree import Span
from sweep.simulation.cache import TieredCache
from sweep.simulation.routers import CacheAware, RoundRobin
from sweep.simulation.scheduler import Job, Scheduler
from sweep.simulation.users import Prompt


class CachingPool:
    """The schedulers of a pipeline's stages share one cache."""

    def __init__(self, tables: CacheTables, schedulers: list[Scheduler], stages: int) -> None:
        self._stages = [schedulers[n : n + stages] for n in range(0, len(schedulers), stages)]
        tiers = [list(map(float, by_tier)) for by_tier in (tables.tokens, tables.load_seconds)]
        self._caches = [TieredCache(*tiers) for _ in self._stages]
        self._router = (CacheAware if tables.is_followed else RoundRobin)(len(self._caches))
        self._new_branches = count(-1, -1)
        self._held: dict[int, tuple[int, list[Span]]] = {}  # by job: its cache, and its context
        for scheduler in schedulers:
            scheduler.on_admission = self._look_up

    def warm(self, prompt: Prompt) -> None:
        """Store a context from before the simulation's start."""
        path = self._context(prompt, 1)
        self._caches[self._router.choose(path, prompt.tokens)].keep(path)

    def route(self, job: Job, prompt: Prompt, outputs: int) -> Scheduler:
        """The scheduler for a request, which will leave so many output tokens in its cache."""
        path = self._context(prompt, max(outputs, 1))
        chosen = self._router.choose(path, prompt.tokens)
        self._router.in_flight[chosen] += 1
        self._held[job.number] = chosen, path
        return min(self._stages[chosen], key=lambda stage: len(stage.waiting) + len(stage.running))

    def release(self, job: Job) -> None:
        """Let a request leave the pool."""
        chosen, path = self._held.pop(job.number)
        self._router.in_flight[chosen] -= 1
        self._caches[chosen].release(path)

    def _context(self, prompt: Prompt, outputs: int) -> list[Span]:
        """The prompt's path, and then all that no later prompt shares."""
        end = prompt.path[-1].end if prompt.path else 0
        return [*prompt.path, Span(next(self._new_branches), end, prompt.tokens + outputs)]

    def _look_up(self, job: Job, now: float) -> None:
        """A context may be evicted while its request queues, so this waits for its admission."""
        chosen, path = self._held[job.number]
        found, job.loading = self._caches[chosen].acquire(path, now)
        job.cached = job.ready = max(job.ready, min(int(found), job.length - 1))
