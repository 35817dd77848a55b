"""Simulations and plans for users who come back. `pytest -s --all` prints the studies' figures."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import sweep
from sweep.simulation.settling import settled
from tests.cases import LLAMA

SYSTEM = LLAMA | {"gpu": "h200-sxm", "tp": 2}
AGENTS = SYSTEM | {"input_tokens": 30000, "output_tokens": 100, "prefix_reuse": 0.95}
ASKED = AGENTS | {"users": 600, "think_time": 300, "engine": "vllm", "serving": "continuous"}
ASKED |= {"pp": 1, "max_batched_tokens": 8192, "ttft_limit": 3, "tpot_limit": 0.05}
ASKED |= {"gpu": "h100-sxm"}
WORKING_SETS = (0.25, 0.5, 1, 2, 4, 8)
FLEETS = {"replicas": 1}, {"replicas": 4}, {"replicas": 4, "routing": "round-robin"}
KIMI = {"model": "kimi-k2.5", "gpu": "b200", "tp": 8, "kv_dtype": "fp8"}
TOKEN_BYTES = {"llama-3.1-70b": 163840 / 2, "kimi-k2.5": 61 * 576}  # on each GPU


def test_a_lone_user_waits_for_each_answer_and_finds_the_last_prompt():
    served = sweep.simulate(**AGENTS, users=1, think_time=5, requests=4000)
    answered = served.arrival + served.ttft + 99 * served.tpot
    pauses = served.arrival.values[1:] - answered.values[:-1]
    assert pauses.min() > 0 and np.median(pauses) == approx(5 * 10 / 177, rel=0.15)
    assert set(served.cached_tokens) == {28500}


def test_sessions_that_take_turns_in_too_small_a_cache_never_hit():
    room = tokens_held(AGENTS | {"replicas": 1}) / 30100
    point = AGENTS | {"users": round(room * 1.5), "max_batch_size": 4, "requests": 1000}
    assert sweep.simulate(**point).attrs["cache_hit_rate"] < 0.05
    assert sweep.simulate(**point, host_cache="170 GB").attrs["cache_hit_rate"] > 0.9


def test_round_robin_finds_a_session_only_where_it_has_been():
    point = AGENTS | {"users": 400, "think_time": 3000, "replicas": 8, "requests": 6000}
    found = {
        routing: sweep.simulate(**point, routing=routing).attrs["cache_hit_rate"]
        for routing in ("round-robin", "cache-aware")
    }
    assert found["round-robin"] < 0.5 and found["cache-aware"] > 0.85


@pytest.mark.study
def test_a_plan_offloads_where_that_saves_gpus_and_says_how_many(cli):
    table = sweep.plan(**ASKED, out="plan.nc")
    leader, without = table.iloc[0], sweep.plan(**ASKED, host_cache=0).iloc[0]
    assert leader.confirmed and 0 < leader.host_cache < 234 * 2**30
    assert leader.fleet_gpus < without.fleet_gpus
    (remark,) = (note for note in table.attrs["notes"] if note.startswith("Offload"))
    assert f"{leader.fleet_gpus:.0f} h100-sxm instead of {without.fleet_gpus:.0f}" in remark

    assert sweep.evaluate(table).ttft.values == approx(table.ttft.values, rel=1e-3)
    assert sweep.plan("plan.nc").iloc[0].host_cache == leader.host_cache
    assert cli("report plan.nc -o plan.html").code == 0
    assert "host cache 201 GB" in Path("plan.html").read_text(encoding="utf-8")


def test_a_plan_does_without_offload_where_all_sessions_fit():
    table = sweep.plan(**ASKED | {"users": 3})
    assert table.iloc[0].host_cache == 0
    assert any("saves little or nothing" in note for note in table.attrs["notes"])


def against_the_simulation(points):
    """The errors of the hit rate and of the mean TTFT."""
    rows = []
    for working_set, point in points:
        predicted = sweep.run(**point, outputs=["ttft", "cache_hit_rate"])
        served = sweep.simulate(**point, requests=12000)
        hits = predicted.cache_hit_rate.item(), served.attrs["cache_hit_rate"]
        rows.append((working_set, *hits, predicted.ttft.item(), settled(served).ttft.mean()))
    table = pd.DataFrame(rows, columns=["working set", "hits", "simulated", "ttft", "sim. ttft"])
    errors = table["hits"] - table["simulated"], (table["ttft"] / table["sim. ttft"] - 1).fillna(1)
    print(f"\n{table.round(3)}")
    for name, own in zip(("Hit rate", "TTFT"), errors, strict=True):
        print(f"{name}: median error {own.abs().median():.3f}, {own.min():.3f} to {own.max():.3f}")
    return errors


def tokens_held(point):
    on_gpu = sweep.run(**point, batch_size=1, outputs=["kv_capacity"]).kv_capacity.item()
    return point["replicas"] * (on_gpu + point.get("host_cache", 0)) / TOKEN_BYTES[point["model"]]


def with_users(point):
    """The working set is a mean prompt for each user."""
    users = tokens_held(point) / 81_000
    return [(size, point | {"users": round(size * users)}) for size in WORKING_SETS]


@pytest.mark.study
@pytest.mark.filterwarnings("ignore:The simulation has not settled")
def test_the_formulas_on_agent_sessions(reference):
    point = KIMI | {"trace": reference / "caching" / "agent_sessions"}
    offloading = {"replicas": 1, "host_cache": 1e11}
    points = [each for setup in (*FLEETS, offloading) for each in with_users(point | setup)]
    hits, ttft = against_the_simulation(points)
    assert hits.abs().median() < 0.05 and ttft.abs().median() < 0.2


@pytest.mark.study
@pytest.mark.filterwarnings("ignore:The simulation has not settled")
def test_the_formulas_on_sessions_that_are_cut_to_the_context(reference):
    """Their TTFT misses the target of 20%, on the safe side: reuse is that of the whole prompts."""
    point = SYSTEM | {"trace": reference / "caching" / "agent_sessions", "replicas": 1}
    hits, ttft = against_the_simulation(with_users(point))
    assert hits.abs().median() < 0.05 and ttft.between(0, 0.7).all()


@pytest.mark.study
@pytest.mark.filterwarnings("ignore:The simulation has not settled")
def test_the_formulas_on_mooncake(reference):
    """The working set is the blocks that come more than once. The cache is sized to it, and the
    load is half of what the fleet could carry without hits."""
    path = reference / "traces" / "mooncake.jsonl"
    reused = 512 * (pd.read_json(path, lines=True).hash_ids.explode().value_counts() > 1).sum()
    points = []
    for fleet in FLEETS:
        point = SYSTEM | fleet | {"trace": path, "engine": "trtllm", "arrivals": "poisson"}
        cold = sweep.run(**point, prefix_hit_rate=0).fleet_request_throughput.item()
        on_gpu = tokens_held(point)
        for size in WORKING_SETS:
            beyond = (reused / size - on_gpu) * TOKEN_BYTES[point["model"]] / point["replicas"]
            sized = {"disk_cache": beyond} if beyond > 0 else {"memory_capacity": 151e9 + beyond}
            points.append((size, point | sized | {"request_rate": cold / 2}))
    hits, ttft = against_the_simulation(points)
    assert hits.abs().median() < 0.05 and ttft.abs().median() < 0.2
