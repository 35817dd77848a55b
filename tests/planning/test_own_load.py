"""`replicas` and `users`: the figures at the user's own load, against the simulation."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from pytest import approx

import sweep
from sweep.simulation.settling import settled
from tests.cases import random_rows, status

QWEN = {"model": "qwen3-32b", "gpu": "h200-sxm", "input_tokens": 1024, "output_tokens": 256}
CAPPED = QWEN | {"model": "llama-3.3-70b", "gpu": "h100-sxm", "tp": 4, "kv_dtype": "fp8"}
CAPPED |= {"max_batch_size": 64}
USE = {"outputs": ["ttft", "tpot", "request_throughput", "utilization", "replicas"]}


def test_latency_power_and_cost_are_those_of_the_load():
    load = QWEN | {"request_rate": 2, "replicas": 1, "price": 3.6}
    found, seen = sweep.run(load), settled(sweep.simulate(load, requests=4000))
    assert found.tpot.item() == approx(seen.tpot.mean(), rel=0.05)
    assert found.ttft.item() == approx(seen.ttft.mean(), rel=0.15)
    # The bill is 0.001 USD a second, for 512 tokens.
    assert found.cost_per_million_tokens.item() == approx(1000 / 512, rel=2e-3)

    full = sweep.run(QWEN, request_rate=2)
    assert full.tpot > 2 * found.tpot
    assert full.energy_per_token < found.energy_per_token / 2


def test_replicas_are_an_axis_and_too_few_are_overloaded():
    most = sweep.run(QWEN, arrivals="poisson").request_throughput.item()
    found = sweep.run(QWEN, **USE, request_rate=3.5 * most, replicas=[1, 4, 8])
    assert [status(found.sel(replicas=n)) for n in (1, 4, 8)] == ["overloaded", "ok", "ok"]
    assert np.isnan(found.ttft[0]) and found.ttft[1] > found.ttft[2]

    capacity = 3.5 * most / found.utilization.sel(replicas=4).item()
    edge = sweep.run(QWEN, request_rate=[0.99 * capacity, 1.01 * capacity], replicas=4)
    assert edge.status.values.tolist() == [0, 10]


def test_users_are_shared_among_the_replicas():
    found = sweep.run(QWEN, users=[32, 64], replicas=[2, 4])
    each = sweep.run(QWEN, batch_size=16)
    for at in ({"users": 32, "replicas": 2}, {"users": 64, "replicas": 4}):
        assert found.tpot.sel(at).item() == approx(each.tpot.item(), rel=1e-3)
    seen = settled(sweep.simulate(QWEN, users=64, replicas=4, requests=4000))
    assert each.tpot.item() == approx(seen.tpot.mean(), rel=0.05)


def test_without_replicas_users_get_the_fewest_that_meet_the_limits():
    goal = QWEN | {"users": 500, "tpot_limit": 0.03}
    fewest = int(sweep.run(goal).replicas)
    found = sweep.run(goal, replicas=[fewest - 1, fewest])
    assert found.status.values.astype(bool).tolist() == [True, False]


@pytest.mark.parametrize("crowd", [{"users": 500, "replicas": 1}, {"batch_size": 500}])
def test_users_beyond_the_cap_queue(crowd):
    found, seen = sweep.run(CAPPED | crowd), settled(sweep.simulate(CAPPED | crowd, requests=5000))
    assert found.ttft.item() == approx(seen.ttft.mean(), rel=0.1)
    assert found.request_throughput.item() == approx(len(seen) / np.ptp(seen.arrival), rel=0.1)


def test_every_command_takes_one_path():
    point = QWEN | {"gpu": "h100-sxm"}  # Its cache holds about thirty of them.
    expected = sweep.run(point, users=[10, 400], replicas=2)
    assert expected.ttft[1] > 10 * expected.ttft[0]
    rows = pd.DataFrame({"users": [10, 400], "replicas": 2, "measured_ttft": 1.0})
    assert list(sweep.evaluate(rows, **point).ttft) == approx(expected.ttft.values, rel=1e-3)
    assert list(sweep.validate(rows, **point).predicted_ttft) == approx(
        expected.ttft.values, rel=1e-3
    )


def test_a_table_that_we_wrote_evaluates_as_before(cli):
    pd.DataFrame([QWEN | {"request_rate": 40}]).to_csv("cases.csv", index=False)
    assert cli("evaluate cases.csv -o first.csv").code == 0
    assert cli("evaluate first.csv -o again.csv").code == 0
    first, again = pd.read_csv("first.csv"), pd.read_csv("again.csv")
    assert first.replicas[0] > 1
    pd.testing.assert_frame_equal(again.loc[:, "ttft [s]":], first.loc[:, "ttft [s]":])


def test_a_saved_load_is_rerun_and_reported(cli):
    first = sweep.run(QWEN, users=[50, 500], replicas=[1, 2], out="load.nc")
    xr.testing.assert_allclose(sweep.run("load.nc"), first)
    assert cli("report load.nc -o load.html").code == 0
    assert "users" in Path("load.html").read_text()


def test_the_fleet_is_sized_for_a_router_that_takes_turns():
    point = {"model": "llama-3.1-8b", "gpu": "h100-sxm", "weight_dtype": "fp8", "request_rate": 30}
    point |= {"input_tokens": 4096, "output_tokens": 64, "input_cv": 0.8, "output_cv": 0.8}
    sized = int(sweep.run(point, percentile=99, ttft_limit=1, tpot_limit=0.03).replicas)

    def meets_limits(replicas):
        seen = settled(sweep.simulate(point, replicas=replicas))
        return seen.ttft.quantile(0.99) < 1 and seen.tpot.quantile(0.99) < 0.03

    assert meets_limits(sized) and not meets_limits(sized - 2)


def test_a_load_is_given_one_way():
    with pytest.raises(sweep.InputError, match=r"users.*request_rate|request_rate.*users"):
        sweep.run(QWEN, users=5, request_rate=2)
    with pytest.raises(sweep.InputError, match="replicas"):
        sweep.plan(**QWEN, request_rate=2, replicas=2)


def test_power_does_not_throttle():
    with pytest.warns(UserWarning, match="throttle"):
        sweep.run(QWEN, power=[100, 350, 700])


def test_a_trace_that_is_cut_short_says_so():
    rows = "".join(f"{n},100,2\n" for n in range(300))
    Path("log.csv").write_text(f"timestamp,input_tokens,output_tokens\n{rows}")
    with pytest.warns(UserWarning, match="Only the trace's first 250 requests"):
        sweep.simulate(model="qwen3-32b", gpu="h200-sxm", trace="log.csv", requests=250)


def test_the_summary_shows_every_size_of_fleet(cli):
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in QWEN.items())
    lines = cli(f"run {flags} --users 500 --replicas 3,5,7").out.splitlines()
    assert {"3", "5", "7"} <= {line.split()[0] for line in lines if " ms " in line}


@pytest.mark.parametrize("workers", [{}, {"prefill_workers": (1, 8), "decode_workers": (1, 3)}])
def test_a_replica_of_a_huge_fleet_carries_no_less_than_a_lone_one(workers):
    choices = {"tp": (4, 16, 32), "pp": (1,), "serving": ("disaggregated",), **workers}
    rows, slos = random_rows(200, 3, **choices), {"ttft_limit": 2, "tpot_limit": 0.05}
    lone, many = (sweep.evaluate(rows, **slos, request_rate=rate) for rate in (1e-3, 1e5))
    works = lone.status == 0
    assert works.sum() > 50 and (many.status[works] == 0).all()
    assert (many.request_throughput >= 0.99 * lone.request_throughput)[works].all()
