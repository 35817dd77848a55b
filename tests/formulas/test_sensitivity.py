import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.optimize import brentq

import sweep
from sweep.execution.gather import predict_rows
from sweep.inputs.parameters import DIFFERENTIABLE
from sweep.inputs.variables import LIMITED_BY
from sweep.results.reader import load_grid
from tests.cases import POINT, random_rows

METRICS = ("ttft", "tpot", "throughput")
KNOBS = {
    "peak_flops": "compute_scale",
    "memory_bandwidth": "bandwidth_scale",
    "memory_capacity": "capacity_scale",
    "link_bandwidth": "link_scale",
}
EFFICIENCIES = {"compute_efficiency": 0.6, "memory_efficiency": 0.8}
STEP = 1.01
# The others have tests of their own, here and in test_prefix_cache.py.
OTHERS = ("think", "host", "disk", "price", "prefix", "acceptance")
ALWAYS_SET = [name for name in DIFFERENTIABLE if not name.startswith(OTHERS)]


def differences(predict, point, parameter):
    """d ln(metric) / d ln(parameter) for each metric, by a central difference."""
    knob = KNOBS.get(parameter, parameter)
    up, down = (predict(**{knob: point.get(knob, 1) * factor}) for factor in (STEP, 1 / STEP))
    return [np.log(up[m] / down[m]) / (2 * np.log(STEP)) for m in METRICS]


def predictor(point):
    """Predicts the point with other values, which may be fractional."""
    columns = load_grid(point, {}).columns
    return lambda **values: predict_rows(columns.replace(**values))


def check(point, predict, parameters=ALWAYS_SET):
    result = sweep.run(**point, sensitivities=list(DIFFERENTIABLE))
    assert result.status.item() == 0
    for parameter in parameters:
        slopes = [result[f"{m}_sensitivity"].sel(wrt=parameter).item() for m in METRICS]
        expected = differences(predict, point, parameter)
        assert slopes == approx(expected, abs=0.01, rel=0.02), parameter


@pytest.mark.parametrize(
    "change",
    [
        {"batch_size": 8},
        {"batch_size": 300, "tp": 4},
        {"batch_size": 40, "model": "deepseek-v3", "tp": 8, "expert_parallel": True},
        {"batch_size": 30, "serving": "static", "tp": 2},
        {"batch_size": 30, "arrivals": "poisson", "percentile": 99, "tp": 2},
    ],
)
def test_a_fixed_batch_agrees_with_finite_differences(change):
    point = POINT | EFFICIENCIES | change
    check(point, predictor(point))


@pytest.mark.parametrize(
    "load", [{"batch_size": 30}, {"arrivals": "poisson", "percentile": 90, "tpot_limit": 0.02}]
)
def test_hits_and_acceptance_agree_with_finite_differences(load):
    point = POINT | {"tp": 2, "prefix_hit_rate": 0.5, "draft_tokens": 3, "acceptance_rate": 0.6}
    check(point | load, predictor(point | load), ["prefix_hit_rate", "acceptance_rate"])
    slopes = sweep.run(point | load, sensitivities=["prefix_hit_rate", "acceptance_rate"])
    assert (slopes.throughput_sensitivity > 0.05).all()
    assert "cost_per_million_tokens_sensitivity" not in slopes


@pytest.mark.parametrize("price", [{}, {"price": 7}])
def test_a_price_moves_the_cost_alone(price):
    result = sweep.run(POINT | price, batch_size=30, sensitivities=["price", "memory_bandwidth"])
    by_price, by_bandwidth = (result.sel(wrt=name) for name in result.wrt.values)
    assert [by_price[f"{metric}_sensitivity"].item() for metric in METRICS] == [0, 0, 0]
    assert by_price.cost_per_million_tokens_sensitivity.item() == approx(1)
    assert by_bandwidth.cost_per_million_tokens_sensitivity.item() == approx(
        -by_bandwidth.throughput_sensitivity.item()
    )


@pytest.mark.parametrize(("metric", "limit"), [("tpot", 0.04), ("ttft", 0.2)])
def test_max_agrees_with_finite_differences_of_the_unrounded_batch(metric, limit):
    point = POINT | EFFICIENCIES | {"tp": 2}
    fixed = predictor(point | {"batch_size": 1})

    def solved(**values):
        batch = brentq(lambda b: fixed(batch_size=b, **values)[metric] - limit, 1, 500, xtol=1e-4)
        return fixed(batch_size=batch, **values)

    parameters = [name for name in ALWAYS_SET if name != "batch_size"]
    check(point | {f"{metric}_limit": limit}, solved, parameters)


def test_max_under_memory_follows_the_capacity():
    point = POINT | EFFICIENCIES | {"engine": "ideal", "memory_capacity": "100 GB"}
    fixed = predictor(point | {"batch_size": 1, "memory_capacity": "1 TB"})
    scales = np.linspace(0.97, 1.03, 61)
    batches = sweep.run(point, capacity_scale=scales).concurrency.values
    unrounded = np.polynomial.Polynomial.fit(scales, batches + 0.5, 1)

    def solved(capacity_scale=1):
        return fixed(batch_size=unrounded(capacity_scale))

    check(point, solved, ["memory_capacity"])


def test_poisson_max_agrees_with_finite_differences():
    point = POINT | EFFICIENCIES | {"tp": 2, "arrivals": "poisson", "percentile": 99}
    # One limit binds clearly, or a difference would straddle the kink between the two.
    point |= {"ttft_limit": 0.6, "tpot_limit": 0.04}
    check(point, predictor(point), [name for name in ALWAYS_SET if name != "batch_size"])


def test_ideal_compute_and_bandwidth_slopes_sum_to_minus_one():
    choices = {"engine": ["ideal"], "tp": [1], "pp": [1], "batch_size": [1, 30, 400]}
    rows = sweep.evaluate(random_rows(400, 5, **choices), sensitivities=list(DIFFERENTIABLE))
    rows = rows.query("status == 0")
    assert len(rows) > 50
    both = rows.tpot_sensitivity_peak_flops + rows.tpot_sensitivity_memory_bandwidth
    np.testing.assert_allclose(both, -1, atol=1e-4)


@pytest.mark.study
def test_every_slope_is_finite_at_an_ok_point():
    choices = {"serving": ["static", "continuous", "disaggregated"], "batch_size": ["max", 1, 50]}
    choices |= {"ttft_limit": [1, "none"], "tpot_limit": [0.05, "none"]}
    rows = pd.DataFrame(random_rows(2000, 6, **choices, percentile=[None, None, 50, 99]))
    rows.loc[rows.serving == "static", "percentile"] = None
    rows["arrivals"] = np.where(rows.percentile.isna(), "closed", "poisson")
    ok = sweep.evaluate(rows, sensitivities=list(DIFFERENTIABLE)).query("status == 0")
    assert len(ok) > 400
    assert np.isfinite(ok.filter(like="_sensitivity_")).all(axis=None)
    assert (ok[list(METRICS)] > 0).all(axis=None)


@pytest.mark.parametrize(
    ("percentile", "limit", "bound"), [(99.9, 0.36, "ttft_limit"), (99, 0.6, "memory")]
)
def test_split_pools_bound_by_the_wait_for_the_cache(percentile, limit, bound):
    point = {"model": "llama-3.1-8b", "gpu": "h100-sxm", "input_tokens": 3000, "ttft_limit": limit}
    point |= {"output_tokens": 1000, "serving": "disaggregated", "arrivals": "poisson"}
    point |= {"percentile": percentile}
    result = sweep.run(point, sensitivities=["memory_capacity", "output_tokens"])
    assert result.limited_by == LIMITED_BY.index(bound)
    for name, slope in result.throughput_sensitivity.to_series().items():
        # The cache holds whole requests, so a difference must span several of their steps.
        values = [round(result[name].item() * factor) for factor in (0.9, 1 / 0.9)]
        low, high = sweep.run(point | {name: values}).throughput.values
        assert slope == approx(np.log(high / low) / np.log(1 / 0.81), abs=0.03)
