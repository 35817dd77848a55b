"""Replicas that are fed in turn, and the passage from a prefill pool to a decode pool."""

import math
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

import numpy as np

from sweep.formulas.tables import KNOTS, Replayed
from sweep.planning.replay.lane import Job, Lane
from sweep.planning.replay.steps import Steps, curve


class Traffic(NamedTuple):
    """Requests in the order in which they are sent."""

    input_tokens: np.ndarray
    output_tokens: np.ndarray
    cached: np.ndarray
    decode_steps: np.ndarray
    arrival: np.ndarray  # In a closed loop, there is one for each user.


class Served(NamedTuple):
    """The times of each request."""

    arrival: np.ndarray
    ttft: np.ndarray
    decoding: np.ndarray


def serve(point: Replayed, traffic: Traffic, replicas: int, prefill_replicas: int) -> Served:
    """Replay the traffic. Each user of a closed loop asks again when answered."""
    total, decode = len(traffic.input_tokens), Steps(point.decode)
    pace = float(point.verified), 1 / float(point.steps_per_token)
    decoders = [Lane(decode, *pace, True) for _ in range(min(replicas * decode.lanes, total))]
    entry = decoders
    front_end = point.front_end + point.per_prompt_token * (
        traffic.input_tokens - traffic.input_tokens.mean()
    )
    # The steps that pass in the server's own queues delay a request, and hold up no other.
    idle_steps = curve(np.maximum(point.admission_steps - 0.5, 0))
    if point.prefill and point.handoff:
        prefill = Steps(point.prefill)
        entry = [
            Lane(prefill, 1, 1, False) for _ in range(min(prefill_replicas * prefill.lanes, total))
        ]
        idle_steps, bandwidth = (
            curve(np.full(len(KNOTS), point.handoff.steps)),
            float(point.transfer_bandwidth),
        )
        passing, link_free = float(point.handoff.overhead), [0.0] * len(decoders)
        exposed = float(point.transfer_exposed)

    fields = (
        traffic.input_tokens,
        traffic.cached,
        traffic.decode_steps,
        traffic.input_tokens + traffic.output_tokens,
    )
    jobs = list(map(Job, range(total), *(field.tolist() for field in fields)))
    delays, steps = np.maximum(front_end, 0).tolist(), traffic.decode_steps.tolist()
    arrival, ttft, decoding = traffic.arrival.tolist(), [math.nan] * total, [0.0] * total
    homes = [number % len(decoders) for number in range(len(arrival))]  # A user keeps theirs.
    events: list[tuple[float, int, Lane, Job | None]] = []
    order, opening = count(), len(arrival)

    def send(number: int) -> None:
        lane = decoders[homes[number]] if entry is decoders else entry[number % len(entry)]
        heappush(events, (arrival[number] + front, next(order), lane, jobs[number]))

    def answer(job: Job, now: float) -> None:
        number, seconds = job.number, now - job.first_token
        late = idle_steps(len(decoders[homes[number]].running)) * (
            seconds / steps[number] if steps[number] else decode.decoding(1)
        )
        late += delays[number] - front
        ttft[number], decoding[number] = job.first_token - arrival[number] + late, seconds
        if len(arrival) < total:
            arrival.append(now + late)
            homes.append(homes[number])
            send(len(arrival) - 1)

    def hand_over(job: Job, now: float) -> None:
        home, size = homes[job.number], max(prefill.cache(job.length), decode.cache(job.length))
        begins = max(now, link_free[home])
        link_free[home] = begins + decode.cache(job.length) / bandwidth
        heappush(
            events,
            (begins + exposed * size / bandwidth + passing, next(order), decoders[home], job),
        )

    front, sent = min(delays), 1
    send(0)
    while events:
        now, _, lane, job = heappop(events)
        if job is not None:
            if job.number == sent - 1 and sent < opening:
                send(sent)
                sent += 1
            if not lane.add(job, now):
                continue
        elif now == lane.busy_until:
            for job in lane.finish():
                (answer if lane.decodes else hand_over)(job, now)
            lane.start(now)
        else:
            continue
        if lane.busy_until < math.inf:
            heappush(events, (lane.busy_until, next(order), lane, None))
    return Served(*map(np.array, (arrival, ttft, decoding)))
