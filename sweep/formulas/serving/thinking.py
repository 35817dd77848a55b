"""Users of a closed loop who pause for `think_time` between an answer and their next request.

A batch is then the request that arrives and the others that it meets in flight. Each other user is
in flight for life / (think_time + life) of the time, which gives the users behind a batch.
"""

from jax import Array

from sweep.formulas.arithmetic import larger, smaller
from sweep.formulas.serving.timing import Timing


def users_behind(batch: Array, life: Array, think_time: Array) -> Array:
    """With lives of 5 s and 45 s of thinking, a batch of 3 stands for 21 users."""
    return batch + larger(batch - 1, 0.0) * think_time / life


def with_thinking(times: Timing, think_time: Array) -> Timing:
    """From the timing of a batch whose users never pause."""
    life = times.in_flight / times.request_rate
    users = users_behind(times.in_flight, life, think_time)
    share = users / (think_time + life) / times.request_rate
    return times._replace(
        users=users,
        request_rate=times.request_rate * share,
        in_flight=times.in_flight * share,
        prefilling=times.prefilling * share,
        prefill_replicas=times.prefill_replicas * share,
        link_use=times.link_use * share,
        prefill_use=times.prefill_use * share,
        busy=smaller(times.in_flight * share, 1.0),
    )


def randomness(think_time: Array, prefill_seconds: Array) -> Array:
    """How far requests come at random, rather than in the order in which the last ones left."""
    return think_time / (think_time + prefill_seconds)
