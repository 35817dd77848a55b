"""Replicas behind a router, and the hand-off from a prefill pool to a decode pool."""

import math
from array import array
from functools import cache
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

import numpy as np

from sweep.formulas.tables import Tables
from sweep.simulation.caching import CachingPool
from sweep.simulation.population import Population
from sweep.simulation.scheduler import Job, Scheduler
from sweep.simulation.steps import Steps, curve
from sweep.simulation.users import Pause, Users
from sweep.simulation.workload import Traffic


class Served(NamedTuple):
    """The lengths and times of each request."""

    arrival: np.ndarray
    input_tokens: np.ndarray
    output_tokens: np.ndarray
    cached_tokens: np.ndarray
    ttft: np.ndarray
    decoding: np.ndarray


class Fleet:
    """The schedulers of every replica, and the requests that they are to serve."""

    def __init__(
        self, tables: Tables, traffic: Traffic, users: Users, replicas: int, prefill_replicas: int
    ) -> None:
        total, steps = traffic.load.requests, Steps(tables.decode)
        verified, emitted = float(tables.verified), 1 / float(tables.steps_per_token)
        self._decoders = [
            Scheduler(steps, decodes=True, verified=verified, emitted=emitted)
            for _ in range(min(replicas * steps.schedulers, total))
        ]
        self._prefills = []
        if tables.prefill and tables.transfer:
            steps = Steps(tables.prefill)
            self._prefills = [
                Scheduler(steps, decodes=False)
                for _ in range(min(prefill_replicas * steps.schedulers, total))
            ]
            self._receiving = curve(tables.transfer.receiving)
            self._transfer_delay = curve(tables.transfer.delay)
            self._link_free = [0.0] * len(self._decoders)
        self._caching = tables.cache and CachingPool(
            tables.cache, self._prefills or self._decoders, steps.stages
        )
        self._unscheduled_steps = cache(curve(tables.unscheduled_steps))
        # Requests keep their order in the front end: its longer times are added to the answers.
        self._front_end = cache(curve(tables.front_end))
        self._least_front_end = self._front_end(int(traffic.input_tokens.min()))

        self._load, self._users, self._shared = traffic.load, users, float(tables.shared_prefix)
        by_row = traffic.output_tokens, traffic.decode_steps, traffic.cached
        self._rows = list(zip(*(column.tolist() for column in by_row), strict=True))
        self._arrival = traffic.load.arrival.tolist()
        self._unpaused = dict(enumerate(traffic.pauses.tolist()))
        self._served = array("d")  # for each request, its number and then the fields of `Served`
        self._sent = 0
        # A heap of times at which a job reaches a scheduler or, without a job, its run ends.
        # Without a scheduler, a user sends a request.
        self._events: list[tuple[float, int, Scheduler | None, Job | int | None]] = []
        self._order = count()

    def serve(self) -> Served:
        """Simulate every request. Each user of a closed loop asks again when answered."""
        self._start()
        events, order = self._events, self._order
        while events:
            now, _, scheduler, job = heappop(events)
            if scheduler is None:
                if self._sent == self._load.requests:
                    continue
                assert not isinstance(job, Job)
                scheduler, job = self._send(job, now - self._least_front_end)
            if isinstance(job, Job):
                replanned = scheduler.add(job, now)
            elif replanned := now == scheduler.busy_until:  # Otherwise that run was cut short.
                for job in scheduler.finish():
                    if self._caching and scheduler.on_admission:
                        self._caching.release(job)
                    (self._answer if scheduler.decodes else self._hand_off)(job, now)
                scheduler.start(now)
            if replanned and scheduler.busy_until < math.inf:
                heappush(events, (scheduler.busy_until, next(order), scheduler, None))
        numbers, *fields = np.reshape(self._served, (self._sent, -1)).T
        as_sent = np.argsort(numbers, kind="stable")
        return Served(*(values[as_sent] for values in fields))

    def _expect_request(self, time: float, user: int | None) -> None:
        heappush(self._events, (time + self._least_front_end, next(self._order), None, user))

    def _start(self) -> None:
        pauses = [self._users.first_pause(user) for user in range(self._load.users)]
        for pause in sorted(pauses, key=lambda pause: -pause.past):
            self._warm(pause)
        self._population = Population([pause.left for pause in pauses])
        if self._arrival:
            self._expect_request(self._arrival[0], None)
        else:
            for user, pause in enumerate(pauses):
                self._expect_request(pause.left, user)

    def _warm(self, pause: Pause) -> None:
        if self._caching and pause.after:
            self._caching.warm(pause.after)

    def _next_in_session(self) -> int:
        user, joins = self._population.next_user()
        if joins:
            self._warm(self._users.first_pause(user))
        return user

    def _send(self, user: int | None, now: float) -> tuple[Scheduler, Job]:
        """Without a user, it is the next of the given arrivals."""
        number, self._sent = self._sent, self._sent + 1
        home = (number if user is None else user) % len(self._decoders)
        if user is None:
            now = self._arrival[number]
            user = self._next_in_session() if self._users.in_sessions else number
            if self._sent < len(self._arrival):  # One at a time keeps the heap small.
                self._expect_request(self._arrival[self._sent], None)
        prompt = self._users.prompt(user, number)
        output, steps, cached = self._rows[prompt.row]
        if self._caching:
            cached = min(self._shared, prompt.tokens - 1)
        length, sent = float(prompt.tokens), (now, prompt.tokens, steps)
        job = Job(number, length, ready=cached, steps=steps, final_length=prompt.tokens + output)
        job.user, job.home, job.sent, job.cached = user, home, sent, cached
        if self._caching:
            scheduler = self._caching.route(job, prompt, 0 if self._prefills else output)
        elif self._prefills:
            scheduler = self._prefills[number % len(self._prefills)]
        else:
            scheduler = self._decoders[home]
        return scheduler, job

    def _hand_off(self, job: Job, now: float) -> None:
        """A decoder's link carries one KV cache at a time."""
        begins = max(now, self._link_free[job.home])
        self._link_free[job.home] = begins + self._receiving(job.length)
        arrives = begins + self._transfer_delay(job.length)
        heappush(self._events, (arrives, next(self._order), self._decoders[job.home], job))

    def _answer(self, job: Job, now: float) -> None:
        """The steps that pass in the server's own queues delay a request, and hold up no other.
        So does the loading of its context."""
        (arrival, prompt, steps), decoding = job.sent, now - job.first_token
        decoder = self._decoders[job.home]
        step_seconds = decoding / steps if steps else decoder.steps.decoding(1)
        late = self._unscheduled_steps(len(decoder.running)) * step_seconds
        late += self._front_end(prompt) - self._least_front_end + job.loading
        ttft, output = job.first_token - arrival + late, job.final_length - prompt
        self._served.fromlist([job.number, arrival, prompt, output, job.cached, ttft, decoding])
        if not self._arrival:
            pause = self._users.pause(job.user) + self._unpaused.pop(job.user, 0.0) * decoding
            self._expect_request(now + late + pause, job.user)
        elif self._users.in_sessions:
            self._population.answered(job.user, now + late + self._users.pause(job.user))
