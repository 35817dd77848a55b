"""A scheduler: running requests go first, and the rest of `max_batched_tokens` goes to prompts."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from heapq import heappop, heappush

from sweep.simulation.steps import Steps

UNBOUNDED = 2**30
"""The steps of a run that nothing ends."""
MIN_LOOKAHEAD, MAX_CONTEXT_GROWTH = 64, 1 / 8
"""All steps of a run are timed at its middle, and an arrival may cut it short. So a run has no
more steps than this many, plus this share of the mean context."""


@dataclass(slots=True, eq=False)
class Job:
    """A request on its way."""

    number: int
    length: float  # its prompt, and after a preemption what it had generated too
    ready: float  # tokens of that which are in the cache
    steps: int  # of decoding that are left
    final_length: int
    # The next four are for the fleet.
    user: int = 0
    home: int = 0  # its decoder
    sent: tuple[float, int, int] = (0.0, 0, 0)  # when, and its prompt and its steps then
    cached: float = 0.0  # tokens that it found in the prefix cache
    first_token: float = math.nan
    held: float = 0.0  # bytes that are set aside for it
    last_step: int = 0
    is_new: bool = True  # it has never been admitted
    loading: float = 0.0  # seconds that it waits for its cached tokens


@dataclass(slots=True)
class Run:
    """Steps in a row that are alike, and so are simulated in one go."""

    began: float
    count: int
    seconds: float = 0.0  # of each step
    prompt_tokens: float = 0.0  # in each step
    attention: float = 0.0  # the seconds that their context adds to it
    prefilled: list[Job] = field(default_factory=list)  # the jobs whose prompts it completes


class Scheduler:
    """That of one attention rank and micro-batch. `start` plans a run, and `finish` ends it."""

    def __init__(
        self, steps: Steps, decodes: bool, verified: float = 1, emitted: float = 1
    ) -> None:
        """A decode step takes `verified` tokens of each sequence, and adds `emitted` to it."""
        self.steps, self.decodes, self.verified, self.emitted = steps, decodes, verified, emitted
        self.waiting: deque[Job] = deque()
        self.running: dict[int, Job] = {}  # by number, oldest first
        self.ends: list[tuple[int, int]] = []  # a heap of last steps and job numbers
        self.step = 0  # how many have passed
        self.context = 0.0  # tokens, over the running jobs
        self.held = 0.0  # bytes that are set aside, over all jobs
        self.run = Run(began=0.0, count=0)
        self.busy_until = math.inf  # when the run ends; never, while there is none
        self.on_admission: Callable[[Job, float], None] | None = None  # looks up a prefix

    def add(self, job: Job, now: float) -> bool:
        """Queue a job. True if that changes `busy_until`."""
        self.waiting.append(job)
        if self.busy_until == math.inf:
            self.start(now)
            return True
        run = self.run
        if run.prompt_tokens or len(self.waiting) > 1:
            return False
        # A run of decode steps ends with the one that is under way.
        count = int((now - run.began) / run.seconds) + 1
        if count >= run.count:
            return False
        run.count, self.busy_until = count, run.began + count * run.seconds
        return True

    def start(self, now: float) -> None:
        """Plan the next run: make room for those who decode, admit prompts, and time the step."""
        run = self.run = Run(now, UNBOUNDED)
        used, preempted = self._cache_in_use(1.0), False
        while used > self.steps.capacity and len(self.running) > 1:
            self._preempt()
            used, preempted = self._cache_in_use(1.0), True
        if self.waiting:
            used = self._admit(run, used, preempted)
        if not run.prompt_tokens and not self.running:
            self.busy_until = math.inf
            return
        if self.running and not run.prompt_tokens:
            run.count = self._steps_until_change(used)
        run.seconds = self._step_seconds(run)
        self.busy_until = now + run.count * run.seconds

    def finish(self) -> list[Job]:
        """End the run, and return the jobs that leave."""
        run, ends, done = self.run, self.ends, []
        self.step += run.count
        self.context += len(self.running) * run.count * self.emitted
        while ends and ends[0][0] <= self.step:
            done.append(self._stop(self.running[heappop(ends)[1]]))
        for job in run.prefilled:
            if self.decodes and math.isnan(job.first_token):
                job.first_token = self.busy_until
            if self.decodes and job.steps:
                self._decode(job)
            else:
                self._release(job)
                done.append(job)
        return done

    def _admit(self, run: Run, used: float, preempted: bool) -> float:
        """Give the step's free tokens to waiting jobs, oldest first. Return the cache now in use.

        A job needs a place in the batch and room in the cache. No new one is let in just after a
        preemption.
        """
        steps, waiting = self.steps, self.waiting
        room = max(steps.max_batched_tokens - len(self.running) * self.verified, 0.0)
        while waiting and run.prompt_tokens < room:
            job, in_batch = waiting[0], len(self.running) + len(run.prefilled)
            if in_batch >= steps.max_running:
                break
            if not job.held:
                reserves = steps.reserves_output and self.decodes
                size = steps.cache(job.final_length) if reserves else self._added_by(job)
                if in_batch and (preempted or used + size > steps.capacity):
                    break
                job.held, self.held, used = size, self.held + size, used + size
                if self.on_admission and job.is_new:
                    job.is_new = False
                    self.on_admission(job, run.began)
            if job.ready >= job.length:  # It comes from a prefill pool.
                if math.isnan(job.first_token):
                    job.first_token = run.began
                self._decode(waiting.popleft())
                room -= self.verified
            elif self._prefill_chunk(run, job, room):
                run.prefilled.append(waiting.popleft())
            else:
                break
        return used

    def _prefill_chunk(self, run: Run, job: Job, room: float) -> bool:
        """Put as much of a prompt into the run as fits. True if that is all that was left."""
        left = job.length - job.ready
        chunk = min(left, room - run.prompt_tokens)
        if chunk < left and not run.prompt_tokens:  # It fills every step before its last.
            run.count = min(self._steps_until_one_ends(), math.ceil(left / room) - 1)
        else:
            run.count = 1
        start, job.ready = job.ready, job.ready + chunk * run.count
        run.attention += (self.steps.attention(job.ready) - self.steps.attention(start)) / run.count
        run.prompt_tokens += chunk
        return chunk == left

    def _steps_until_one_ends(self) -> int:
        return self.ends[0][0] - self.step if self.running else UNBOUNDED

    def _steps_until_change(self, used: float) -> int:
        """Decode steps are alike until a job ends, the cache fills or the contexts have grown."""
        count, capacity = self._steps_until_one_ends(), self.steps.capacity
        running = len(self.running)
        if count > 1 and running > 1 and (at_end := self._cache_in_use(count)) > capacity:
            count = max(int(count * (capacity - used) / max(at_end - used, 1)), 1)
        return min(count, MIN_LOOKAHEAD + int(self.context / running * MAX_CONTEXT_GROWTH))

    def _step_seconds(self, run: Run) -> float:
        """The time of the step's sequences and tokens, plus what their contexts add."""
        steps, running = self.steps, len(self.running)
        if run.prompt_tokens:
            seconds = steps.mixed(running)(run.prompt_tokens) + run.attention
        else:
            seconds = steps.decoding(running)
        if running:
            mean_length = self.context / running + (run.count + 1) / 2 * self.emitted
            seconds += steps.contexts(running, mean_length)
        if run.prompt_tokens and seconds < steps.host_time:
            seconds = steps.host_time
        return seconds / steps.speed if self.waiting else seconds

    def _cache_in_use(self, after_steps: float) -> float:
        """Bytes: those set aside, and those of the running jobs if they grow as they go."""
        if self.steps.reserves_output or not (running := len(self.running)):
            return self.held
        mean_length = self.context / running + after_steps * self.emitted
        return self.held + running * self.steps.cache(mean_length)

    def _added_by(self, job: Job) -> float:
        """The bytes that a job will add to `_cache_in_use`. With windowed layers they differ from
        its own, and admitting it for those would only have it preempted."""
        running, cache = len(self.running), self.steps.cache
        if not running:
            return cache(job.length)
        joined = (running + 1) * cache((self.context + job.length) / (running + 1))
        return joined - running * cache(self.context / running)

    def _release(self, job: Job) -> None:
        self.held, job.held = self.held - job.held, 0.0

    def _decode(self, job: Job) -> None:
        """Let a job whose prompt is ready join the running ones."""
        if not self.steps.reserves_output:
            self._release(job)
        job.last_step, self.running[job.number] = self.step + (job.steps or 1), job
        self.context += job.length
        heappush(self.ends, (job.last_step, job.number))

    def _stop(self, job: Job) -> Job:
        """Take a job from the running ones, with the tokens that it has generated."""
        left = job.last_step - self.step
        job.length += ((job.steps or 1) - left) * self.emitted
        job.steps = left
        del self.running[job.number]
        self.context = self.context - job.length if self.running else 0.0
        self._release(job)
        return job

    def _preempt(self) -> None:
        """The newest job gives up its cache. Its prefill will be done again, and emit a token."""
        job = self._stop(self.running[next(reversed(self.running))])
        self.ends = sorted(end for end in self.ends if end[1] != job.number)
        job.ready, job.steps = 0.0, job.steps - 1
        is_behind_a_chunk = self.waiting and self.waiting[0].held
        self.waiting.insert(1 if is_behind_a_chunk else 0, job)
