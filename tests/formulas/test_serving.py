from itertools import product

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import sweep
from tests import scheduler
from tests.cases import LLAMA, POINT, status

SYSTEM = LLAMA | {"gpu": "h200-sxm", "tp": 4, "engine": "ideal", "capacity_scale": 100}


def test_a_closed_loop_follows_the_scheduler():
    rows = []
    for prompt, output in product((128, 1024, 4096), (64, 256)):
        lengths = {"input_tokens": prompt, "output_tokens": output}
        step = scheduler.step_times(**SYSTEM, **lengths)
        for budget, users in product((2048, 8192), (1, 16, 128)):
            seen = scheduler.simulate(step, prompt, output, budget, 400 + 12 * users, users=users)
            row = SYSTEM | lengths | {"max_batched_tokens": budget, "batch_size": users}
            rows.append(row | {f"simulated_{name}": value for name, value in seen.items()})
    table = sweep.evaluate(rows)
    for name, tolerance in (("throughput", 0.05), ("tpot", 0.10), ("ttft", 0.35)):
        errors = (table[name] / table[f"simulated_{name}"] - 1).abs()
        assert (errors < tolerance).mean() >= 0.9, name


@pytest.mark.study
@pytest.mark.parametrize(
    "system", [SYSTEM, SYSTEM | {"model": "qwen3-32b", "gpu": "mi300x", "tp": 1}]
)
def test_nine_poisson_cases_in_ten_follow_the_scheduler(system):
    rows = pd.DataFrame(scheduler.poisson_cases(system, requests=3000, users=256))
    mean, tail = (sweep.evaluate(rows, arrivals="poisson", percentile=p) for p in ("mean", 99))
    within = [
        (mean.throughput / rows.simulated_throughput - 1).abs() <= 0.05,
        (mean.tpot / rows.simulated_tpot - 1).abs() <= 0.10,
        (mean.ttft / rows.simulated_ttft - 1).abs() <= 0.20,
        (tail.tpot / rows.simulated_tpot_p99 - 1).abs() <= 0.30,
        (tail.ttft / rows.simulated_ttft_p99 - 1).abs() <= 0.30,
    ]
    assert np.all(within, axis=0).mean() >= 0.9


def test_poisson_points_at_one_limit_tie_and_keep_it():
    grid = POINT | {"tp": [2, 4, 8], "tpot_limit": [0.02, 0.025], "arrivals": "poisson"}
    result = sweep.run(grid)
    assert (result.tpot <= result.tpot_limit).all()
    assert (result.tpot == result.tpot.sel(tp=2)).all()
    assert len(sweep.pareto(result)) == 2


def test_a_higher_percentile_is_slower():
    result = sweep.run(**POINT, batch_size=20.5, arrivals="poisson", percentile=[50, 90, 99, 99.9])
    assert (result.ttft.diff("percentile") > 0).all() and (result.tpot.diff("percentile") > 0).all()


def test_no_hits_and_no_drafts_change_nothing():
    plain = sweep.run(**POINT, batch_size=32)
    both = sweep.run(**POINT, batch_size=32, prefix_hit_rate=[0, 0.5], draft_tokens=[0, 3])
    for name in ("ttft", "tpot", "throughput", "kv_memory"):
        assert both[name].sel(prefix_hit_rate=0, draft_tokens=0).item() == plain[name].item()
    with_head = both.kv_memory.sel(draft_tokens=3) / plain.kv_memory
    assert with_head.values == approx(81 / 80)


def test_prefix_hits_skip_their_share_of_the_prefill():
    point = POINT | {"engine": "ideal", "serving": "static", "batch_size": 8}
    result = sweep.run(**point, prefix_hit_rate=[0, 0.75])
    assert result.ttft.values[1] / result.ttft.values[0] == approx(0.25, rel=0.05)
    assert result.tpot.values[1] == result.tpot.values[0]


def test_drafts_pay_at_a_small_batch_and_not_at_a_large_one():
    point = POINT | {"engine": "ideal", "serving": "static", "input_tokens": 64}
    tpot = sweep.run(**point, draft_tokens=[0, 3], batch_size=[1, 1000]).tpot
    speedup = (tpot.sel(draft_tokens=0) / tpot.sel(draft_tokens=3)).values
    assert speedup[0] == approx((1 + 0.7 + 0.7**2 + 0.7**3) / (1 + 3 / 80), rel=0.01)
    assert speedup[1] < 1


def test_split_pools_match_their_rates_and_count_both():
    point = POINT | {"engine": "ideal", "input_tokens": 8192, "tp": 2, "batch_size": 32}
    gpus = {"h200-sxm": {"price": 4}, "b200": {"price": 6}}
    split = sweep.run(**point, gpus=gpus, serving="disaggregated", prefill_gpu="b200", prefill_tp=1)
    decode = sweep.run(**point, serving="static").tpot.item()
    alone = point | {"gpu": "b200", "tp": 1, "batch_size": 1}
    prefill, rate = sweep.run(**alone, serving="static").ttft.item(), 32 / (255 * decode)

    assert split.tpot.item() == approx(decode)
    assert split.ttft.item() == approx(prefill + 8192 * 163840 / 50e9)
    assert split.prefill_replicas_per_decode.item() == approx(rate * prefill)
    assert split.gpu_count.item() == approx(2 + rate * prefill)
    hourly = 2 * 4 + rate * prefill * 6
    assert split.cost_per_million_tokens.item() == approx(hourly / 3600 / (rate * 256) * 1e6)


def test_a_slow_transfer_caps_the_rate():
    result = sweep.run(
        **POINT, batch_size=64, serving="disaggregated", kv_transfer_bandwidth="100 MB/s"
    )
    assert result.request_throughput.item() == approx(1e8 / (1024 * 163840))


def test_a_prefill_pool_that_cannot_hold_the_model_spoils_only_the_split():
    result = sweep.run(**POINT, serving=["continuous", "disaggregated"], prefill_gpu="l4")
    assert [status(result.isel(serving=n)) for n in (0, 1)] == ["ok", "weights_do_not_fit"]


FLEET = POINT | {"tp": 2, "batch_size": 32, "price": 3, "arrivals": "closed"}


def test_a_fleet_has_the_fewest_replicas_that_carry_the_rate():
    result = sweep.run(**FLEET, request_rate=[0.1, 50, 1000], gpu_budget=100)
    each = result.request_throughput.values
    replicas = np.ceil(result.request_rate.values / each)
    assert list(result.replicas.values) == list(replicas)
    assert list(result.fleet_gpus.values) == list(2 * replicas)
    assert list(result.fleet_cost_per_hour.values) == approx(6 * replicas)
    assert list(result.fleet_request_throughput.values) == approx(replicas * each)
    assert [status(result.isel(request_rate=n)) for n in range(3)] == ["ok", "ok", "over_budget"]


def test_a_budget_alone_is_filled():
    result = sweep.run(**FLEET, gpu_budget=[1, 2, 9])
    assert list(result.replicas.values[1:]) == [1, 4]
    assert status(result.sel(gpu_budget=1)) == "over_budget"


def test_a_budget_is_split_between_the_pools_as_well_as_can_be():
    budgets = range(3, 40)
    result = sweep.run(**FLEET, serving="disaggregated", prefill_tp=1, gpu_budget=budgets)
    rate, ratio = result.request_throughput[0].item(), result.prefill_replicas_per_decode[0].item()
    best = [
        max(rate * min(n, (budget - 2 * n) / ratio) for n in range(1, budget)) for budget in budgets
    ]
    assert list(result.fleet_request_throughput.values) == approx(best)
    assert (result.fleet_gpus <= result.gpu_budget).all()


@pytest.mark.parametrize("engine", ["vllm", "ideal"])
def test_with_short_outputs_users_share_the_prefill_capacity(engine):
    point = POINT | {"engine": engine, "tp": 2, "input_tokens": 8000, "output_tokens": [1, 2, 4]}
    rate = sweep.run(point, batch_size=[1, 2, 3, 4, 8, 32]).request_throughput
    capacity = 1 / sweep.run(point, serving="static", batch_size=1).ttft
    assert (rate >= 0.99 * rate.sel(batch_size=1)).all()
    assert (rate <= 1.03 * capacity).all()


def test_drafts_cannot_make_decoding_shorter_than_a_step():
    point = POINT | {"batch_size": 1, "output_tokens": [1, 2], "draft_tokens": [0, 4]}
    tpot = sweep.run(point, serving=["static", "continuous", "disaggregated"]).tpot
    assert (tpot.sel(draft_tokens=4) >= tpot.sel(draft_tokens=0)).all()


@pytest.mark.parametrize("percentile", ["mean", 50, 95, 99])
def test_a_prefill_pool_waits_as_a_simulated_queue_does(percentile):
    point = POINT | {"engine": "ideal", "serving": "disaggregated", "input_tokens": 8192}
    point |= {"batch_size": 4, "kv_transfer_bandwidth": "1000 TB/s"}
    service = sweep.run(point).ttft.item()
    limits = [service * factor for factor in (1.1, 1.5, 2.5, 5)]
    result = sweep.run(point, arrivals="poisson", percentile=percentile, ttft_limit=limits)
    loads = result.request_throughput * service / result.prefill_replicas_per_decode
    assert (result.status == 0).all()
    for load, ttft in zip(loads.values, result.ttft.values, strict=True):
        gaps = np.random.default_rng(0).exponential(1 / load, 400_000)
        backlog = np.cumsum(1 - gaps)
        waits = backlog - np.minimum.accumulate(np.minimum(backlog, 0))  # Lindley's recursion
        wait = waits.mean() if percentile == "mean" else np.percentile(waits, percentile)
        assert ttft == approx(service * (1 + wait), rel=0.12)
