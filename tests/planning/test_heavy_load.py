"""The analytical model against the simulation where the cache fills, or nearly does."""

from itertools import cycle, product

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import sweep
from sweep.inputs.variables import LIMITED_BY
from sweep.simulation.settling import settled

BIG = {"model": "llama-3.1-70b", "gpu": "h100-sxm", "tp": 4}
SMALL = {"model": "llama-3.1-8b", "gpu": "l40s"}
EVEN = {"input_tokens": 1000, "output_tokens": 1000}
VARIED = EVEN | {"input_cv": 0.6, "output_cv": 0.6}
TAIL = {"arrivals": "poisson", "percentile": 99}

TIGHT = [
    BIG,
    SMALL,
    {"model": "qwen3-32b", "gpu": "h100-sxm"},
    {"model": "mistral-7b", "gpu": "a100-sxm-40gb", "engine": "sglang"},
    {"model": "qwen3-30b-a3b", "gpu": "h100-nvl"},
    {"model": "llama-3.3-70b", "gpu": "b200", "weight_dtype": "fp8", "engine": "trtllm"},
]
ROOMY = [
    {"model": "llama-3.1-8b", "gpu": "mi300x", "max_batch_size": 256},
    {"model": "llama-3.1-70b", "gpu": "h200-sxm", "tp": 8, "max_batch_size": 512},
    {"model": "gpt-oss-120b", "gpu": "b200", "tp": 4},
    {"model": "qwen3-32b", "gpu": "h200-sxm", "tp": 4, "max_batch_size": 64, "engine": "sglang"},
    {"model": "qwen3-30b-a3b", "gpu": "mi355x", "max_batch_size": 128},
    {"model": "qwen3-8b", "gpu": "b200", "max_batch_size": 192, "engine": "trtllm"},
]
SHAPES = [
    EVEN,
    VARIED,
    {"input_tokens": 3000, "output_tokens": 400, "input_cv": 0.8, "output_cv": 0.5},
    {"input_tokens": 500, "output_tokens": 1500, "input_cv": 0.3, "output_cv": 0.3},
]


def poisson_ratio(point, requests, **load):
    """The predicted p99 TTFT at "max", over the simulated."""
    found = sweep.run(**point, **TAIL, **load)
    seen = sweep.simulate(**point, request_rate=found.request_throughput.item(), requests=requests)
    return found.ttft.item() / settled(seen).ttft.quantile(0.99)


def closed_ratio(point, requests):
    """The same for the mean TTFT of a closed loop, which has no percentile."""
    return (
        sweep.run(**point).ttft.item()
        / settled(sweep.simulate(**point, requests=requests)).ttft.mean()
    )


@pytest.mark.parametrize(("point", "load"), [(BIG | EVEN, 0.95), (SMALL | VARIED, 0.85)])
def test_max_stops_where_the_simulation_is_stable(point, load):
    assert 0.5 < poisson_ratio(point, 60000, max_load=load) < 2
    assert 0.5 < closed_ratio(point, 10000) < 2


def test_max_is_not_far_below_what_the_simulation_sustains():
    rate = sweep.run(**BIG, **EVEN, **TAIL).request_throughput.item()
    with pytest.warns(UserWarning, match="has not settled: the mean TTFT is"):
        seen = sweep.simulate(**BIG, **EVEN, request_rate=1.15 * rate)
    assert not seen.attrs["settled"]
    assert sweep.simulate(**BIG, **EVEN, request_rate=rate).attrs["settled"]


def test_the_wait_for_a_small_cache():
    point = {"model": "qwen3-32b", "gpu": "h100-sxm", "input_tokens": 4000, "output_tokens": 300}
    point |= {"input_cv": 0.6, "request_rate": 0.65, "replicas": 1}
    seen, roomy = (settled(sweep.simulate(**point, capacity_scale=n)).ttft for n in (1, 4))
    assert seen.quantile(0.99) > 2 * roomy.quantile(0.99)
    assert sweep.run(**point, percentile=99).ttft.item() == approx(seen.quantile(0.99), rel=0.4)
    assert sweep.run(**point).ttft.item() == approx(seen.mean(), rel=0.3)


@pytest.mark.parametrize("point", [BIG | VARIED, SMALL | VARIED | {"input_tokens": 500}])
def test_preemption_costs_throughput_as_in_the_simulation(point):
    most = sweep.run(**point)
    crowd = {"users": 3 * int(most.concurrency), "replicas": 1}
    found, seen = sweep.run(**point, **crowd), settled(sweep.simulate(**point, **crowd))
    assert found.throughput < 0.96 * most.throughput
    assert found.request_throughput.item() == approx(len(seen) / np.ptp(seen.arrival), rel=0.05)
    assert found.ttft.item() == approx(seen.ttft.mean(), rel=0.1)


@pytest.mark.study
@pytest.mark.filterwarnings("ignore:The simulation has not settled")
def test_forty_eight_set_ups_at_heavy_load():
    """`pytest -s` shows the figures of docs/accuracy.md."""
    points = [system | shape for system, shape in product(TIGHT + ROOMY, SHAPES)]
    by_memory = [sweep.run(**point).limited_by == LIMITED_BY.index("memory") for point in points]
    assert sum(by_memory) == 24
    loads = cycle((0.85, 0.9, 0.95))
    ratios = pd.DataFrame(
        [(poisson_ratio(p, 100_000, max_load=next(loads)), closed_ratio(p, 20000)) for p in points],
        columns=["poisson", "closed"],
    )
    factors = np.maximum(ratios, 1 / ratios)
    print(ratios.round(2), (ratios - 1).abs().median(), factors.max(), sep="\n")
    assert ((ratios - 1).abs().median() < 0.25).all()
    assert (ratios.min() > 1 / 2.5).all()
    # Where about 1% of the requests wait, the p99 swings threefold from seed to seed.
    assert (ratios > 2.5).sum(axis=None) <= 1
