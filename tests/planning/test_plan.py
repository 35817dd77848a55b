"""`plan`."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import sweep

CHAT = {"model": "llama-3.1-70b", "input_tokens": 2048, "output_tokens": 256}
CHAT |= {"ttft_limit": 2, "tpot_limit": 0.03}
LAYOUTS = {"tp": [1, 2, 4, 8], "pp": [1, 2], "max_batched_tokens": [512, 2048, 8192, 16384]}
MACHINES = {"gpu": ["h100-sxm", "b200", "mi300x"], "engine": ["vllm", "sglang", "trtllm"]}


def test_its_cheapest_is_as_good_as_an_exhaustive_grids_and_reproduces():
    table = sweep.plan(**CHAT, gpu=MACHINES["gpu"], explore=True)
    workers = {"prefill_workers": [1, 2, 3], "decode_workers": [1, 2]}
    split = {"serving": "disaggregated", "tp": [2, 4, 8], "prefill_tp": [2, 4, 8], **workers}
    for choices in (LAYOUTS, split):
        every = sweep.run(**CHAT, **MACHINES, **choices)
        least = every.cost_per_million_tokens.where(every.status == 0).min().item()
        assert table.cost_per_million_tokens.min() <= least * 1.0001
    again = sweep.evaluate(table)
    for name in ("ttft", "tpot", "cost_per_million_tokens"):
        assert again[name].values == approx(table[name].values, rel=1e-3)


def test_a_model_with_a_draft_head_speculates_where_that_pays():
    point = CHAT | {"model": "deepseek-r1", "gpu": "b200", "engine": "sglang", "tpot_limit": 0.012}
    point |= {"serving": "continuous", "tp": 8, "pp": 1}
    best = sweep.plan(**point).iloc[0]
    without = sweep.plan(**point, draft_tokens=0).iloc[0]
    assert best.draft_tokens > 0
    assert best.cost_per_million_tokens < 0.9 * without.cost_per_million_tokens


def test_what_is_given_is_kept_and_defaults_are_stated():
    table = sweep.plan(model="llama-3.1-70b", gpu="h100-sxm", gpu_budget=8, engine="sglang")
    assert set(table.engine) == {"sglang"}
    weights = sweep.evaluate(table).weight_memory * table.tp * table.pp
    assert weights.min() == approx(2 * 70.55e9, rel=0.02)  # BF16, as the checkpoint is
    assert (table.fleet_gpus <= 8).all()
    assert not table.draft_tokens.any()
    assert "input_tokens = 1,024" in table.attrs["notes"][0]


def test_a_fleet_meets_its_slos_in_the_simulation():
    traffic = {"request_rate": 30, "percentile": 90, "input_cv": 1.0, "output_cv": 0.7}
    fixed = CHAT | traffic | {"gpu": "b200", "engine": "vllm", "serving": "continuous"}
    table = sweep.plan(**fixed, out="plan.nc")
    best = table.iloc[0]
    layout = best[["tp", "pp", "max_batched_tokens"]].to_dict()
    seen = sweep.simulate(**fixed, **layout, replicas=best.replicas, seed=7).quantile(0.9)
    assert seen.ttft <= 2 * 1.05 and seen.tpot <= 0.03 * 1.05
    with sweep.open("plan.nc") as saved:
        cheapest = saved.fleet_cost_per_hour.where(saved.status == 0).min()
        assert float(cheapest) == approx(table.fleet_cost_per_hour.min())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"tpot_limit": 0.001}, "tpot_limit"),
        ({"gpu_budget": 1}, "gpu_budget"),
        ({"input_tokens": 30000, "input_cv": 1}, "input_cv to 0.5"),
    ],
)
def test_it_says_what_stands_in_the_way(change, words):
    with pytest.warns(UserWarning, match=words):
        assert sweep.plan(**CHAT | change, gpu="h100-sxm").empty


SMALL = {"model": "llama-3.1-8b", "gpu": "h100-sxm", "engine": "vllm", "tp": 1, "pp": 1}
SMALL |= {"serving": "continuous", "max_batched_tokens": 2048}
BURSTS = SMALL | {"trace": "late.csv", "percentile": 90, "ttft_limit": 1}


def late_burst(quiet, busy):
    """A request each second, and then a hundred."""
    gaps = np.r_[np.ones(quiet), np.full(busy, 0.01)]
    lengths = {"input_tokens": np.resize([900, 1100], len(gaps)), "output_tokens": 20}
    pd.DataFrame({"arrival": gaps.cumsum(), **lengths}).to_csv("late.csv", index=False)


@pytest.mark.study
def test_a_traced_fleet_is_the_least_that_keeps_the_limits_through_a_late_burst():
    late_burst(21000, 4000)
    needed = int(sweep.plan(**BURSTS, arrivals="trace").replicas[0])
    waits = [
        sweep.simulate(**BURSTS, arrivals="trace", requests=25000, replicas=n).quantile(0.9)
        for n in (needed - 1, needed)
    ]
    assert [bool(seen.ttft <= 1 and seen.tpot <= 0.05) for seen in waits] == [False, True]
    rate = 25000 / 21040
    with pytest.warns(UserWarning, match=f"gpu_budget to {needed} "):
        sweep.plan(**BURSTS, arrivals="trace", request_rate=rate, gpu_budget=needed - 1)


def test_each_workload_has_its_own_arrivals():
    late_burst(2000, 2000)
    workloads = {name: {"arrivals": name} for name in ("trace", "poisson")}
    table = sweep.plan(**BURSTS, request_rate=2, workloads=workloads).set_index("workload")
    assert table.replicas["poisson"] == 1 < table.replicas["trace"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--batch-size 32 --serving continuous", "the batch that was given"),
        ("--serving static --request-rate 10", "USD per hour"),
        ("--prefill-gpu b200 --prefill-tp 1 --gpu-budget 8", "b200 for prefill"),
    ],
)
def test_the_answer_in_words(flags, words, cli):
    outcome = cli(f"plan --model llama-3.1-8b --gpu h100-sxm --engine vllm --tp 1 --pp 1 {flags}")
    assert outcome.code == 0 and words in " ".join(outcome.out.split())


def test_a_saved_plan_is_searched_again():
    sweep.plan(**SMALL, input_tokens=1000, prefix_hit_rate=0.7, out="plan.nc")
    assert set(sweep.plan("plan.nc").gpu) == {"h100-sxm"}
