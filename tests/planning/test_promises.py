"""A plan's figures hold at the user's load, its advice works, and it means the same when saved."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import sweep
from sweep.inputs.traffic.requests import Requests
from sweep.simulation.settling import settled
from sweep.simulation.workload import stretch_of

SMALL = {"model": "llama-3.1-8b", "engine": "vllm", "serving": "continuous", "pp": 1}
CHAT = SMALL | {"gpu": "h100-sxm", "input_tokens": 1024, "output_tokens": 256}
LAYOUT = ["gpu", "tp", "attention_dp", "max_batched_tokens"]


def said(table):
    return " ".join(table.attrs["notes"])


def bursty_trace(requests=1500):
    random = np.random.default_rng(0)
    gaps = random.exponential(np.where(np.arange(requests) % 500 < 200, 0.01, 0.5))
    lengths = random.lognormal([7.3, 3], 0.6, (requests, 2)).astype(int) + 2
    table = pd.DataFrame(lengths, columns=["input_tokens", "output_tokens"])
    table.assign(arrival=gaps.cumsum()).to_csv("bursts.csv", index=False)
    return SMALL | {"trace": "bursts.csv", "arrivals": "trace", "percentile": 99, "tp": [1, 2]}


@pytest.mark.parametrize("load", [{"request_rate": 2}, {"users": 10}])
def test_the_figures_are_those_of_the_users_load(load):
    table = sweep.plan(CHAT | load, price=3.6)
    best = table.iloc[0]
    seen = settled(sweep.simulate(CHAT | load | best[LAYOUT].to_dict(), requests=3000))
    assert best.fleet_gpus == 1 and best.confirmed and best.utilization < 0.2
    assert best.tpot == approx(seen.tpot.mean(), rel=0.06)
    tokens_per_second = 256 * len(seen) / np.ptp(seen.arrival)
    assert best.cost_per_million_tokens == approx(1000 / tokens_per_second, rel=0.06)
    assert sweep.evaluate(table).tpot.values == approx(table.tpot.values, rel=1e-3)


def test_a_plans_csv_file_evaluates_to_its_own_figures():
    table = sweep.plan(
        CHAT | {"serving": ["continuous", "disaggregated"]}, request_rate=100, out="plan.csv"
    )
    assert table.serving.nunique() == 2
    assert sweep.evaluate("plan.csv").tpot.values == approx(table.tpot.values, rel=1e-3)


def test_a_plan_in_which_nothing_works_is_saved_too(cli):
    with pytest.warns(UserWarning, match="too slow"):
        sweep.plan(CHAT, tp=1, tpot_limit=0.001, out="plan.nc")
        sweep.plan(CHAT, tp=1, tpot_limit=[0.001, 0.05], out="both.nc")
    assert "tpot_limit_missed" in cli("list plan.nc").out
    assert "None is feasible" in cli("list both.nc").out
    assert cli("report plan.nc").code == cli("report both.nc").code == 0


def test_a_plans_rows_are_sized_again_for_another_rate():
    table = sweep.plan(CHAT, request_rate=2, tp=1)
    assert (sweep.evaluate(table, request_rate=500).replicas > 5).all()


@pytest.mark.study
def test_every_row_shown_holds_in_a_long_simulation_or_is_marked(cli):
    point = SMALL | {"input_tokens": 1000, "output_tokens": 1000, "input_cv": 0.6, "output_cv": 0.6}
    point |= {"request_rate": 40, "percentile": 99, "ttft_limit": 4}
    table = sweep.plan(point, gpu=["l40s", "rtx-5090", "a100-sxm-40gb"], out="plan.nc")
    shown = cli("list plan.nc").out
    assert table.confirmed[0]
    for _, row in table.drop_duplicates("gpu").iterrows():
        assert (f"{row.gpu} *" in shown) != row.confirmed
        if row.confirmed:
            fleet = point | row[LAYOUT].to_dict() | {"replicas": row.replicas}
            seen = settled(sweep.simulate(fleet, requests=200_000, seed=5)).quantile(0.99)
            assert seen.ttft < 4 * 1.1 and seen.tpot < 0.05 * 1.05


@pytest.mark.parametrize("heavy", ["weight", "input_tokens"])
def test_the_busiest_stretch_is_by_work(heavy):
    """The first rows come closest together, and the late ones have the most to do."""
    arrival = np.r_[np.arange(3000) * 0.5, 1500 + np.arange(7000.0)]
    columns = {name: np.ones(10000, int) for name in ("input_tokens", "output_tokens", "weight")}
    columns[heavy][8000:8100] = 40
    rows, times = stretch_of(Requests(**columns, arrival=arrival), 2000, busiest=True)
    assert len(rows) == 2000 and times[0] == 0
    assert np.isin(rows, range(8000, 8100)).sum() >= (1900 if heavy == "weight" else 100)


@pytest.mark.study
def test_a_traced_plan_means_the_same_when_it_is_saved(cli, monkeypatch):
    point = bursty_trace() | {"gpu": "h100-sxm", "tpot_limit": 0.2}
    table = sweep.plan(point, out="plan.nc")
    best = table.iloc[0]
    assert best.fleet_gpus > 1 and table.confirmed.all() and set(table.arrivals) == {"trace"}
    seen = sweep.simulate(point | best[LAYOUT].to_dict(), replicas=best.replicas).quantile(0.99)
    assert [best.ttft, best.tpot] == approx([seen.ttft, seen.tpot], rel=0.01)
    assert len(sweep.evaluate(table)) == len(table)

    with sweep.open("plan.nc") as saved:
        first = saved.compute().isel(deployment=int(saved.plan_rank.argmin("deployment")))
    assert (first.arrivals, first.ttft, first.fleet_gpus) == ("trace", best.ttft, best.fleet_gpus)
    assert re.search(rf"h100-sxm +{best.fleet_gpus:.0f} ", cli("list plan.nc").out)
    assert cli("report plan.nc").code == cli("run plan.nc -o again.nc").code == 0

    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    pd.testing.assert_frame_equal(sweep.plan("../plan.nc"), table)
    Path("../bursts.csv").unlink()
    with pytest.raises(sweep.InputError, match="needs the file of a trace"):
        sweep.plan("../plan.nc")


def test_a_saved_plan_lists_the_terminals_table_and_keeps_what_was_fixed(cli):
    flags = "--model qwen3-32b --gpu h100-sxm,b200 --engine vllm --tp 2,4 --users 900 --explore"
    printed = cli(f"plan {flags} -o plan.nc").out
    rows = [line for line in printed.splitlines() if re.match(r"(h100-sxm|b200) .* ms ", line)]
    assert len(rows) == 2 and "\n".join(rows) in cli("list plan.nc").out
    again = cli("plan plan.nc").out  # Its defaults are now given.
    assert again.split("Requests to")[0] == printed.split("Requests to")[0]


def followed(advice):
    """Each change that some advice names, as keywords."""
    for settings in re.findall(r"set (.*?) \(", advice):
        yield dict(setting.split(" to ") for setting in settings.split(" and "))


DEEPSEEK = {"model": "deepseek-r1", "input_tokens": 2000, "output_tokens": 4000, "request_rate": 3}


@pytest.mark.parametrize(
    ("point", "changed"),
    [
        ({"model": "qwen3-32b", "gpu": "rtx-4090", "gpu_budget": 2}, "weight_dtype"),
        ({"model": "llama-3.1-70b", "gpu": "l40s", "gpu_budget": 1}, "gpu_budget"),
        (
            CHAT | {"slo": "mlperf-llama-3.1-8b-interactive", "input_tokens": 60000, "tp": 1},
            "ttft_limit",
        ),
        pytest.param(
            DEEPSEEK | {"gpu": "h100-sxm", "gpu_budget": 16, "tpot_limit": 0.02},
            "tpot_limit",
            marks=pytest.mark.study,
        ),
    ],
)
@pytest.mark.study
def test_advice_works_when_it_is_followed(point, changed):
    with pytest.warns(UserWarning, match="No deployment works"):
        changes = list(followed(said(sweep.plan(point))))
    assert any(changed in change for change in changes)
    for change in changes:
        without_preset = {"slo": None} if "ttft_limit" in change else {}
        assert len(sweep.plan(point | change | without_preset)), change


def test_lower_precisions_are_offered_with_their_gain_and_not_chosen():
    point = CHAT | {"model": "qwen3-32b", "users": 3000}
    table = sweep.plan(point)
    offers = re.findall(r"(\w+) = (\w+) would save \d+% \((\d+) h100", said(table))
    assert {value for _, value, _ in offers} >= {"fp8"} and "weight_dtype" not in table
    for name, value, gpus in offers:
        assert sweep.plan(point | {name: value}).fleet_gpus.min() <= int(gpus) < table.fleet_gpus[0]


def test_workloads_get_a_total():
    workloads = {"few": {"users": 100}, "many": {"users": 900}}
    table = sweep.plan(CHAT, workloads=workloads, gpu_budget=12, out="plan.nc")
    total = table.drop_duplicates("workload").fleet_gpus.sum()
    assert f"together take {total:.0f} GPUs" in said(table) and "for each workload" in said(table)
    pd.testing.assert_frame_equal(sweep.plan("plan.nc"), table)


@pytest.mark.study
@pytest.mark.parametrize("seed", range(6))
def test_asking_for_less_never_costs_more(seed):
    random = np.random.default_rng(seed)
    gpus = random.permutation(["h100-sxm", "h200-sxm", "b200", "l40s"]).tolist()
    point = bursty_trace() if seed % 2 else CHAT | {"percentile": 90, "input_cv": 0.7}
    point |= {"gpu": gpus[:1], "request_rate": random.uniform(3, 8) * (1 if seed % 2 else 20)}
    point |= {"ttft_limit": random.uniform(1, 3), "tpot_limit": random.uniform(0.05, 0.15)}
    easier = [
        {"ttft_limit": 1.5 * point["ttft_limit"]},
        {"tpot_limit": 2 * point["tpot_limit"]},
        {"request_rate": 0.8 * point["request_rate"]},
        {"gpu": gpus[:2]},
    ]
    first, *others = (sweep.plan(point | c).fleet_cost_per_hour.min() for c in [{}, *easier])
    assert max(others) <= first * (1 + 1e-5), (first, others)


def test_a_saved_plan_is_explained_one_deployment_at_a_time():
    table = sweep.plan(CHAT, tp=[1, 2], out="plan.nc")
    with sweep.open("plan.nc") as saved:
        with pytest.raises(sweep.InputError, match=r"deployments.*isel\(deployment=0\)"):
            sweep.explain(saved)
        for leader in (saved.isel(deployment=0), saved.isel(deployment=[0])):
            assert sweep.explain(leader).attrs["tpot"] == approx(table.tpot[0], rel=1e-3)
