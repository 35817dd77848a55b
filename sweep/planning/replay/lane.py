"""One scheduler: running requests go first, and the rest of the token budget goes to prompts."""

import math
from collections import deque
from dataclasses import dataclass
from heapq import heappop, heappush

from sweep.planning.replay.steps import Steps


@dataclass(slots=True, eq=False)
class Job:
    """A request on its way."""

    number: int
    length: float  # its prompt, and after a preemption what it had generated too
    ready: float  # tokens of that which are in the cache
    steps: int  # of decoding that are left
    final_length: int
    first_token: float = math.nan
    held: float = 0.0  # bytes that are set aside for it
    last_step: int = 0


class Lane:
    """It runs alike steps in one go: `start` plans a run, and `finish` ends it."""

    def __init__(self, steps: Steps, verified: float, emitted: float, decodes: bool) -> None:
        self.steps, self.verified, self.emitted, self.decodes = steps, verified, emitted, decodes
        self.waiting: deque[Job] = deque()
        self.running: dict[int, Job] = {}  # oldest first
        self.ends: list[tuple[int, int]] = []  # a heap of last steps and job numbers
        self.step, self.context, self.held = 0, 0.0, 0.0
        self.busy_until = math.inf
        self._began = self._seconds = 0.0
        self._count, self._prefilled, self._has_prompts = 0, [], False  # type: ignore[var-annotated]

    def _used(self, more_steps: float = 0) -> float:
        if self.steps.reserves_output or not (running := len(self.running)):
            return self.held
        length = self.context / running + more_steps * self.emitted
        return self.held + running * self.steps.cache(length)

    def add(self, job: Job, now: float) -> bool:
        """Queue a job. True if that changes `busy_until`."""
        self.waiting.append(job)
        if self.busy_until == math.inf:
            self.start(now)
            return True
        if self._has_prompts or len(self.waiting) > 1:
            return False
        # A run of decode steps ends with the one that is under way.
        count = int((now - self._began) / self._seconds) + 1
        if count >= self._count:
            return False
        self._count, self.busy_until = count, self._began + count * self._seconds
        return True

    def start(self, now: float) -> None:
        """Plan the next run of steps, if there is work."""
        steps, waiting = self.steps, self.waiting
        used = self._used(1)
        preempted = used > steps.capacity and len(self.running) > 1
        while used > steps.capacity and len(self.running) > 1:
            self._preempt()
            used = self._used(1)
        room = max(steps.budget - len(self.running) * self.verified, 0)
        count = self.ends[0][0] - self.step if self.running else 2**30
        tokens = attention = 0.0
        prefilled = self._prefilled = []
        while waiting and tokens < room and len(self.running) + len(prefilled) < steps.most_running:
            job = waiting[0]
            if not job.held:
                size = steps.cache(
                    job.final_length if steps.reserves_output and self.decodes else job.length
                )
                if (preempted or used + size > steps.capacity) and (self.running or prefilled):
                    break
                job.held, self.held, used = size, self.held + size, used + size
            if (left := job.length - job.ready) <= 0:  # It comes from a prefill pool.
                job.first_token = now if math.isnan(job.first_token) else job.first_token
                self._run(waiting.popleft())
                count, room = self.ends[0][0] - self.step, room - self.verified
                continue
            taken = min(left, room - tokens)
            count = min(count, math.ceil(left / room) - 1) if taken < left and not tokens else 1
            attention += (
                steps.attention(job.ready + taken * count) - steps.attention(job.ready)
            ) / count
            job.ready += taken * count
            tokens += taken
            if taken < left:
                break
            prefilled.append(waiting.popleft())

        running = len(self.running)
        if not tokens:
            if not running:
                self.busy_until = math.inf
                return
            if count > 1 and (full := self._used(count)) > steps.capacity and running > 1:
                count = max(int(count * (steps.capacity - used) / max(full - used, 1)), 1)
        seconds = steps.beside(running)(tokens) + attention if tokens else steps.decoding(running)
        if running:
            # An arrival may cut a long run short, so its context is taken not far ahead.
            count = count if tokens else min(count, 64 + int(self.context / running / 8))
            length = self.context / running + (count + 1) / 2 * self.emitted
            seconds += running * steps.per_sequence(length)
        if waiting:
            seconds /= steps.duty
        self._began, self._seconds, self._count = now, seconds, count
        self._has_prompts, self.busy_until = tokens > 0, now + count * seconds

    def finish(self) -> list[Job]:
        """End the run, and return the jobs that leave."""
        self.step += self._count
        self.context += len(self.running) * self._count * self.emitted
        done = []
        while self.ends and self.ends[0][0] <= self.step:
            done.append(self._stop(self.running[heappop(self.ends)[1]]))
        for job in self._prefilled:
            if self.decodes and math.isnan(job.first_token):
                job.first_token = self.busy_until
            if self.decodes and job.steps:
                self._run(job)
            else:
                self.held, job.held = self.held - job.held, 0.0
                done.append(job)
        return done

    def _run(self, job: Job) -> None:
        if not self.steps.reserves_output:
            self.held, job.held = self.held - job.held, 0.0
        job.last_step, self.running[job.number] = self.step + max(job.steps, 1), job
        self.context += job.length
        heappush(self.ends, (job.last_step, job.number))

    def _stop(self, job: Job) -> Job:
        left = job.last_step - self.step
        job.length += (max(job.steps, 1) - left) * self.emitted
        del self.running[job.number]
        self.context = self.context - job.length if self.running else 0.0
        self.held, job.held, job.steps = self.held - job.held, 0.0, left
        return job

    def _preempt(self) -> None:
        """The newest request gives up its cache, and will have to prefill it again."""
        job = self._stop(self.running[next(reversed(self.running))])
        self.ends = sorted(end for end in self.ends if end[1] != job.number)
        job.ready, job.steps = 0.0, job.steps - 1
        self.waiting.insert(bool(self.waiting and self.waiting[0].held), job)
