"""The simulation against theory, the plain scheduler and real logs; the formulas against it."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.optimize import minimize_scalar

import sweep
from sweep.simulation.settling import settled
from sweep.simulation.simulate import Simulation
from tests import scheduler
from tests.cases import POINT

IDEAL = POINT | {"engine": "ideal", "tp": 4}
MEMORY_AND_TIMES = ["kv_capacity", "ttft", "tpot"]


def test_prompts_that_fill_a_step_wait_as_in_m_d_1():
    point = IDEAL | {"input_tokens": 2048, "max_batched_tokens": 2048, "output_tokens": 1}
    service = sweep.simulate(**point, request_rate=1e-3, requests=5).ttft.min()
    for load in (0.3, 0.7):
        wait = sweep.simulate(**point, request_rate=load / service).ttft.mean() - service
        assert wait == approx(service * load / (2 * (1 - load)), rel=0.07)


def test_the_simulation_agrees_with_the_plain_scheduler():
    step = scheduler.step_times(**IDEAL)
    expected = scheduler.simulate(step, 1024, 256, 2048, 20000, rate=17)
    found = settled(sweep.simulate(**IDEAL, max_batched_tokens=2048, request_rate=17))
    for name in ("ttft", "tpot"):
        assert found[name].mean() == approx(expected[name], rel=0.05)
        assert found[name].quantile(0.99) == approx(expected[f"{name}_p99"], rel=0.1)


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"draft_tokens": 2},
        {"serving": "disaggregated", "prefill_workers": 1, "decode_workers": 2},
    ],
)
def test_a_closed_loop_keeps_its_users_in_flight(more):
    found = settled(sweep.simulate(**IDEAL | more, output_cv=0.2, batch_size=32, requests=4000))
    latency = found.ttft + found.tpot * (found.output_tokens - 1)
    in_flight = latency.sum() / np.ptp(found.arrival)
    assert in_flight == approx(32 * more.get("decode_workers", 1), rel=0.03)


def test_a_full_cache_makes_requests_wait_but_loses_none():
    point = IDEAL | {"tp": 1, "request_rate": 8, "output_cv": 1, "requests": 1500}
    roomy = sweep.simulate(**point, memory_capacity="140 GB")
    with pytest.warns(UserWarning, match="has not settled"):
        tight = sweep.simulate(**point, memory_capacity="76 GB")
    assert len(tight) == 1500 and tight.notna().all().all()
    assert tight.ttft.mean() > 3 * roomy.ttft.mean()


def test_a_preempted_request_is_prefilled_again():
    """The cache holds two prompts and half of their outputs, so the second request gives way."""
    point = IDEAL | {"input_tokens": 20000, "output_tokens": 41, "max_batched_tokens": 65536}
    alone = sweep.run(**point, batch_size=1, serving="static", outputs=MEMORY_AND_TIMES)
    cache = 2 * 20020 * 163840 / 4
    capacity = alone.memory_capacity - alone.kv_capacity.astype(float) + cache
    found = sweep.simulate(**point, memory_capacity=capacity.item(), request_rate=1e6, requests=2)
    ends = found.ttft + 40 * found.tpot
    assert ends[1] - ends[0] == approx(alone.ttft.item() + 20 * alone.tpot.item(), rel=0.03)


def test_the_seed_fixes_the_draw():
    first, again, other = (
        sweep.simulate(**IDEAL, request_rate=9, requests=50, seed=seed) for seed in (1, 1, 2)
    )
    assert first.equals(again) and not first.equals(other)


@pytest.mark.parametrize(
    ("log", "point"),
    [
        (
            "RTX4090_Llama-3.1-8B",
            {"gpu": "rtx-4090", "max_batch_size": 256, "memory_utilization": 0.9},
        ),
        ("RTXPRO6000_Llama-3.1-8B", {}),
        ("RTXPRO6000_Qwen3-32B", {"model": "qwen3-32b", "tp": 2}),
    ],
)
def test_real_logs_with_one_factor_on_the_step_time(reference, log, point):
    seen = pd.read_json(reference / "request_logs" / f"{log}.jsonl", lines=True, dtype=False)
    seen["ttft"] = seen.first_token_ts - seen.queued_ts
    seen["tpot"] = (seen.last_token_ts - seen.first_token_ts) / (seen.output_toks - 1)
    lengths = {"input_tokens": seen.input_toks, "output_tokens": seen.output_toks}
    pd.DataFrame({"arrival": seen.queued_ts} | lengths).to_csv("log.csv", index=False)
    system = {"model": "llama-3.1-8b", "gpu": "rtx-pro-6000-server", "max_batch_size": 128} | point

    def worst(factor):
        scales = dict.fromkeys(["compute_scale", "bandwidth_scale", "link_scale"], 1 / factor)
        found = sweep.simulate(
            **system, **scales, overhead_scale=factor, trace="log.csv", max_batched_tokens=2048,
            requests=len(seen),
        )  # fmt: skip
        ours, theirs = (
            t[["ttft", "tpot"]].describe([0.99]).loc[["mean", "99%"]] for t in (found, seen)
        )
        return (ours / theirs - 1).abs().max().max()

    assert minimize_scalar(worst, bounds=(0.6, 1.5), options={"xatol": 0.003}).fun < 0.05


@pytest.mark.study
def test_the_analytical_model_against_the_simulation_on_real_traces(reference):
    """`pytest -s` shows the figures of docs/accuracy.md."""
    errors = []
    traces = ("azure-conv.csv", "azure-code.csv", "arxiv.csv", "mooncake.jsonl")
    for name, budget in product(traces, (512, 2048, 8192)):
        point = {"model": "llama-3.1-70b", "gpu": "h200-sxm", "tp": 8, "max_batched_tokens": budget}
        point["trace"] = reference / "traces" / name
        saturation = sweep.run(**point).request_throughput.item()
        for load in (0.3, 0.6, 0.85):
            traffic = {"request_rate": load * saturation, "arrivals": "poisson"}
            simulation = Simulation.checked(point, traffic, 20000, 0)
            seen, mean, tail = (
                settled(simulation.run()),
                simulation.analytical(),
                simulation.analytical(99),
            )
            errors.append(
                [mean[m] / seen[m].mean() for m in ("ttft", "tpot")]
                + [tail[m] / seen[m].quantile(0.99) for m in ("ttft", "tpot")]
            )
    medians = np.nanmedian(np.abs(np.array(errors) - 1), axis=0)
    print(medians)
    assert (medians < [0.06, 0.06, 0.1, 0.1]).all(), medians


def test_users_who_never_sent_a_request_are_warned_of():
    with pytest.warns(UserWarning, match="Only 50 of the 200 users"):
        sweep.simulate(**IDEAL, users=200, requests=50)
