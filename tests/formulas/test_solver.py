from itertools import product

import numpy as np
import pandas as pd
from pytest import approx

import sweep
from sweep.inputs.variables import LIMITED_BY, STATUS
from tests import oracle
from tests.cases import LLAMA, POINT, random_rows, status

LIMITS = {"ttft_limit": [0.3, 2, "none"], "tpot_limit": [0.015, 0.06, "none"]}
STOPS = {
    "memory": "kv_cache_does_not_fit",
    "ttft_limit": "ttft_limit_missed",
    "tpot_limit": "tpot_limit_missed",
}


def test_max_equals_counting_upward():
    axes = {"gpu": ["big", "small"], "tp": [2, 8], "input_tokens": [300, 5000]}
    axes |= {"output_tokens": [4], "ttft_limit": [2, 60], "tpot_limit": [0.012, 0.05]}
    result = sweep.run(**LLAMA, **axes, gpus=oracle.TABLES, engine="ideal", serving="static")
    expected = [oracle.largest_batch(*point) for point in product(*axes.values())]
    assert len(set(expected)) > 10
    assert result.concurrency.where(result.status == 0, 0).values.ravel().tolist() == expected


def test_max_is_ok_and_the_next_batch_is_not():
    modes = ["static", "continuous", "disaggregated"]
    rows = pd.DataFrame(random_rows(2000, 3, serving=modes, **LIMITS))
    found = sweep.evaluate(rows).query("status == 0")
    at, beyond = (
        sweep.evaluate(rows.loc[found.index].assign(batch_size=found.concurrency + n))
        for n in (0, 1)
    )
    assert (at.status == 0).all()
    np.testing.assert_allclose(at.throughput, found.throughput, rtol=1e-5)
    for reason, fault in STOPS.items():
        stopped = found.limited_by == LIMITED_BY.index(reason)
        if reason == "memory":  # Other modes leave room for their requests to grow.
            stopped &= found.serving == "static"
        assert stopped.sum() > 20
        assert (beyond.status[stopped] == STATUS.index(fault)).all()


def test_where_one_request_misses_max_reports_one():
    result = sweep.run(**POINT, tpot_limit="1 ms")
    assert (status(result), result.concurrency.item()) == ("tpot_limit_missed", 1)
    assert result.tpot.item() == approx(sweep.run(**POINT, batch_size=1).tpot.item())


def test_the_cap_bounds_max_and_refuses_no_batch():
    assert sweep.run(**POINT, max_batch_size=17).concurrency.item() == 17
    assert status(sweep.run(**POINT, max_batch_size=17, batch_size=40)) == "ok"


def test_poisson_max_is_the_highest_load_within_the_limits():
    modes = {"serving": ["continuous"], "output_tokens": [64, 900], "percentile": ["mean", 99]}
    rows = pd.DataFrame(random_rows(600, 4, **modes, **LIMITS)).assign(arrivals="poisson")
    found = sweep.evaluate(rows).query("status == 0")
    by_limit = found.limited_by.isin([LIMITED_BY.index(name) for name in LIMITS])
    at, beyond = (
        sweep.evaluate(rows.loc[found.index].assign(batch_size=found.concurrency * n))
        for n in (1, 1.02)
    )
    assert by_limit.sum() > 50
    assert (at.status == 0).all()
    assert (beyond.status[by_limit] != 0).all()


def test_max_load_is_a_share_of_saturation():
    saturated = sweep.run(**POINT).request_throughput.item()
    result = sweep.run(**POINT, arrivals="poisson", max_load=[0.3, 0.8])
    assert list(result.request_throughput.values / saturated) == approx([0.3, 0.8], rel=2e-3)
    assert (result.limited_by == LIMITED_BY.index("max_load")).all()


def test_a_looser_slo_never_makes_matched_pools_cost_more():
    limits = {"ttft_limit": [0.1, 0.15, 0.3, 1], "tpot_limit": [0.004, 0.006, 0.01, 0.02, 0.1]}
    result = sweep.run(
        model=["llama-3.1-8b", "llama-3.1-70b"],
        gpu="b200",
        tp=[1, 4],
        input_tokens=1000,
        output_tokens=200,
        serving="disaggregated",
        arrivals="poisson",
        **limits,
    )
    cost = result.cost_per_million_tokens.where(result.status == 0)
    assert cost.count() > 40
    for limit in limits:
        assert (cost / cost.shift({limit: 1})).max() < 1.001
