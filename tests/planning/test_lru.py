"""The simulation's caches and routers, against a plain cache that lists every token."""

import random
from array import array

import pytest

from sweep.inputs.traffic.prefix_tree import Span, TreeOfBlocks
from sweep.simulation.cache import TieredCache
from sweep.simulation.routers import CacheAware, RoundRobin


class PlainLru:
    """A token is named by the whole prompt up to it."""

    def __init__(self, room):
        self.room, self.idle, self.running = room, [], []

    def in_use(self):
        return {token for prompt in self.running for token in tokens(prompt)}

    def start(self, prompt):
        held = {*self.idle, *self.in_use()}
        found = next((n for n, token in enumerate(tokens(prompt)) if token not in held), None)
        self.running.append(prompt)
        self.idle = [token for token in self.idle if token not in self.in_use()]
        self.idle = self.idle[max(len(self.idle) + len(self.in_use()) - self.room, 0) :]
        return len(prompt) if found is None else found

    def end(self, prompt):
        self.running.remove(prompt)
        self.idle += [token for token in reversed(tokens(prompt)) if token not in self.in_use()]
        self.idle = self.idle[max(len(self.idle) + len(self.in_use()) - self.room, 0) :]


def tokens(prompt):
    return [prompt[: n + 1] for n in range(len(prompt))]


def branching_prompts(chance, count):
    """Each keeps some start of an earlier one."""
    prompts = [()]
    for _ in range(count):
        earlier = chance.choice(prompts[-12:])
        kept = chance.choice([0, len(earlier), len(earlier), chance.randint(0, len(earlier))])
        added = chance.choices(range(3), k=chance.randint(0 if kept else 1, 5))
        prompts.append((*earlier[:kept], *added)[:15])
    return prompts[1:]


@pytest.mark.parametrize("seed", range(12))
def test_the_tiers_hit_as_plain_caches_of_their_sizes(seed):
    chance, blocks = random.Random(seed), TreeOfBlocks()
    rooms = [45, 45 + chance.randint(1, 30), 80 + chance.randint(0, 100)]
    cache, plain, running = TieredCache(rooms, [0, 1, 100]), list(map(PlainLru, rooms)), []
    from_host = from_disk = 0
    for number, prompt in enumerate(branching_prompts(chance, 300)):
        path = blocks.tree.path(blocks.add(array("q", prompt)), len(prompt))
        gpu, host, disk = (tier.start(prompt) for tier in plain)
        assert cache.acquire(path, now=number * 1e4) == (disk, host - gpu + 100 * (disk - host))
        from_host, from_disk = from_host + host - gpu, from_disk + disk - host
        running.append((prompt, path))
        while len(running) > chance.randint(0, 2):
            prompt, path = running.pop(chance.randrange(len(running)))
            cache.release(path)
            for tier in plain:
                tier.end(prompt)
    assert from_host + from_disk > 0


def test_contexts_are_loaded_one_at_a_time():
    cache = TieredCache([20, 100], [0, 0.5])
    first, second, *newer = ([Span(branch, 0, 10)] for branch in range(4))
    for path in first, second, *newer:
        cache.keep(path)
    assert cache.acquire(first, now=0) == (10, 5)
    assert cache.acquire(second, now=1) == (10, 9)


def turn(session, tokens=100):
    return [Span(session, 0, tokens), Span(-1, tokens, tokens + 10)]


def test_round_robin_ignores_the_session():
    router = RoundRobin(3)
    assert [router.choose(turn(7), 100) for _ in range(4)] == [0, 1, 2, 0]


def test_a_session_returns_to_its_cache_unless_that_is_swamped_or_has_little_of_it():
    router = CacheAware(2)
    assert [router.choose(turn(session), 100) for session in (1, 2, 2, 1)] == [0, 1, 1, 0]
    router.in_flight = [64, 0]
    assert router.choose(turn(1), 100) == 0
    router.in_flight = [65, 0]
    assert router.choose(turn(1), 100) == 1
    router.in_flight = [0, 1]
    assert router.choose(turn(2, 1000), 1000) == 0
