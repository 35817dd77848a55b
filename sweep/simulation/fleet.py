"""Replicas behind a round-robin router, and the hand-off from a prefill pool to a decode pool."""

import math
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

import numpy as np

from sweep.formulas.tables import Tables
from sweep.simulation.scheduler import Job, Scheduler
from sweep.simulation.steps import Steps, curve
from sweep.simulation.workload import Traffic


class Served(NamedTuple):
    """The times of each request."""

    arrival: np.ndarray
    ttft: np.ndarray
    decoding: np.ndarray


class Fleet:
    """The schedulers of every replica, and the requests that they are to serve."""

    def __init__(
        self, tables: Tables, traffic: Traffic, replicas: int, prefill_replicas: int
    ) -> None:
        total, decode = len(traffic.input_tokens), Steps(tables.decode)
        verified, emitted = float(tables.verified), 1 / float(tables.steps_per_token)
        self._decoders = [
            Scheduler(decode, decodes=True, verified=verified, emitted=emitted)
            for _ in range(min(replicas * decode.schedulers, total))
        ]
        self._prefills = []
        if tables.prefill and tables.transfer:
            prefill = Steps(tables.prefill)
            self._prefills = [
                Scheduler(prefill, decodes=False)
                for _ in range(min(prefill_replicas * prefill.schedulers, total))
            ]
            self._receiving = curve(tables.transfer.receiving)
            self._transfer_delay = curve(tables.transfer.delay)
            self._link_free = [0.0] * len(self._decoders)
        self._unscheduled_steps = curve(tables.unscheduled_steps)

        prompts, self._steps = traffic.input_tokens.tolist(), traffic.decode_steps.tolist()
        finals = (traffic.input_tokens + traffic.output_tokens).tolist()
        self._jobs = list(map(Job, count(), prompts, traffic.cached.tolist(), self._steps, finals))
        # Requests keep their order in the front end: its longer times are added to the answers.
        self._front_end = list(map(curve(tables.front_end), prompts))
        self._least_front_end = min(self._front_end)

        self._arrival = traffic.arrival.tolist()
        self._pauses = traffic.pauses.tolist()
        self._ttft, self._decoding = [math.nan] * total, [0.0] * total
        # The decoder of each request. A user of a closed loop keeps theirs.
        self._homes = [number % len(self._decoders) for number in range(len(self._arrival))]
        # A heap of times at which a job reaches a scheduler or, without a job, its run ends.
        self._events: list[tuple[float, int, Scheduler, Job | None]] = []
        self._order = count()

    def serve(self) -> Served:
        """Simulate every request. Each user of a closed loop asks again when answered."""
        scheduled, sent = len(self._arrival), 1
        self._send(0)
        while self._events:
            now, _, scheduler, job = heappop(self._events)
            if job is not None:
                if (
                    job.number == sent - 1 and sent < scheduled
                ):  # One at a time keeps the heap small.
                    self._send(sent)
                    sent += 1
                replanned = scheduler.add(job, now)
            elif replanned := now == scheduler.busy_until:  # Otherwise that run was cut short.
                for job in scheduler.finish():
                    (self._answer if scheduler.decodes else self._hand_off)(job, now)
                scheduler.start(now)
            if replanned and scheduler.busy_until < math.inf:
                self._expect(scheduler.busy_until, scheduler, None)
        return Served(np.array(self._arrival), np.array(self._ttft), np.array(self._decoding))

    def _expect(self, time: float, scheduler: Scheduler, job: Job | None) -> None:
        heappush(self._events, (time, next(self._order), scheduler, job))

    def _send(self, number: int) -> None:
        if self._prefills:
            scheduler = self._prefills[number % len(self._prefills)]
        else:
            scheduler = self._decoders[self._homes[number]]
        self._expect(self._arrival[number] + self._least_front_end, scheduler, self._jobs[number])

    def _hand_off(self, job: Job, now: float) -> None:
        """A decoder's link carries one KV cache at a time."""
        home = self._homes[job.number]
        begins = max(now, self._link_free[home])
        self._link_free[home] = begins + self._receiving(job.length)
        self._expect(begins + self._transfer_delay(job.length), self._decoders[home], job)

    def _answer(self, job: Job, now: float) -> None:
        """The steps that pass in the server's own queues delay a request, and hold up no other."""
        number, decoding = job.number, now - job.first_token
        decoder, steps = self._decoders[self._homes[number]], self._steps[number]
        step_seconds = decoding / steps if steps else decoder.steps.decoding(1)
        late = self._unscheduled_steps(len(decoder.running)) * step_seconds
        late += self._front_end[number] - self._least_front_end
        self._ttft[number] = job.first_token - self._arrival[number] + late
        self._decoding[number] = decoding
        if len(self._arrival) < len(self._jobs):
            pause = self._pauses[number] * decoding if number < len(self._pauses) else 0.0
            self._arrival.append(now + late + pause)
            self._homes.append(self._homes[number])
            self._send(len(self._arrival) - 1)
