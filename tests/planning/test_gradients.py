"""`predictor` and `optimize`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from pytest import approx

import sweep
from tests.cases import POINT

CHIP = {"model": "qwen3-32b", "gpu": "h200-sxm", "weight_dtype": "fp8", "output_tokens": 256}
CHIP |= {"tpot_limit": 0.02, "tp": [1, 2], "input_tokens": [256, 8192]}
VARY = {"peak_flops": (2e14, 8e15), "memory_bandwidth": ("1 TB/s", "30 TB/s")}


def price(peak_flops, memory_bandwidth):
    return 1 + (peak_flops / 1e15) ** 1.5 + 0.3 * memory_bandwidth / 1e12


def watts(peak_flops, memory_bandwidth):
    return 300 * peak_flops / 1e15 + 50 * memory_bandwidth / 1e12


@pytest.mark.parametrize(
    "mode",
    [
        {"serving": "static", "batch_size": 16},
        {"tpot_limit": 0.05, "tp": 4},
        {"serving": "disaggregated", "tp": 16, "batch_size": 16},
    ],
)
@pytest.mark.study
def test_values_equal_runs_and_slopes_equal_sensitivities(mode):
    names = ["memory_bandwidth", "network_bandwidth", "overhead_scale"]
    point = POINT | dict(zip(names, [4.8e12, 5e10, 1.0], strict=True)) | mode
    predict, result = sweep.predictor(**point), sweep.run(**point, sensitivities=names)

    def throughput(logs):
        scaled = {name: point[name] * jnp.exp(x) for name, x in zip(names, logs, strict=True)}
        return jnp.log(predict(**scaled)["throughput"])

    value, slopes = jax.jit(jax.value_and_grad(throughput))(jnp.zeros(3))
    assert np.exp(value) == approx(result.throughput.item(), rel=1e-4)
    assert np.array(slopes) == approx(result.throughput_sensitivity.values, abs=2e-3)
    for name, slope in zip(names, slopes.tolist(), strict=True):
        ends = sweep.run(**point | {name: point[name] * np.exp([-0.1, 0.1])}).throughput.values
        assert slope == approx(np.log(ends[1] / ends[0]) / 0.2, abs=0.1)


@pytest.mark.study
def test_every_transformation_in_64_bits():
    with jax.enable_x64():
        predict = sweep.predictor(**POINT, batch_size=16, serving="static")

        def tpot(scale):
            return predict(bandwidth_scale=scale)["tpot"]

        slope = float(tpot(1 + 1e-6) - tpot(1 - 1e-6)) / 2e-6
        assert jax.jacfwd(tpot)(1.0).item() == approx(slope, rel=1e-6)
        slopes = jax.jit(jax.vmap(jax.jacrev(tpot)))(jnp.ones(2))
        assert slopes.tolist() == approx([slope] * 2, rel=1e-6)


def test_a_predictor_refuses_what_it_cannot_vary():
    predict = sweep.predictor(**POINT, batch_size=16)
    with pytest.raises(sweep.InputError, match="memory_bandwidth"):
        predict(memory_bandwith=1e12)
    for value in (np.nan, -1e12, None, "fast"):
        with pytest.raises(sweep.InputError, match="memory_bandwidth"):
            predict(memory_bandwidth=value)
    with pytest.raises(sweep.InputError, match="a prefill pool"):
        predict(prefill_tp=2)
    with pytest.raises(sweep.InputError, match="vmap"):
        predict(price=np.ones(2))


@pytest.mark.study
def test_the_optimum_beats_a_dense_grid_and_names_what_is_active():
    best = sweep.optimize(
        **CHIP, vary=VARY, price=price, constraints=[lambda **v: watts(**v) - 700]
    )
    axes = {
        "peak_flops": np.geomspace(2e14, 8e15, 60),
        "memory_bandwidth": np.geomspace(1e12, 3e13, 60),
    }
    plane = sweep.run(**CHIP, **axes, price=1)
    own = {name: plane[name] for name in axes}
    cost = plane.cost_per_million_tokens.where((plane.status == 0) & (watts(**own) <= 700)) * price(
        **own
    )
    cost = cost.min("tp")
    found = best.cost_per_million_tokens.where(best.status == 0).min("tp")

    def mean(costs):
        return np.exp(np.log(costs).mean("input_tokens", skipna=False))

    assert mean(found) <= mean(cost).min() * 1.001
    assert best.attrs["objective"] == approx(mean(found).item(), rel=1e-3)
    assert watts(best.peak_flops, best.memory_bandwidth) == approx(700, rel=0.01)
    assert "constraint 1" in best.attrs["active"]
    xr.testing.assert_allclose(
        best.loss.reset_coords(drop=True),
        (found / cost.min(list(axes)) - 1).reset_coords(drop=True),
        atol=0.04,
    )


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"vary": {"peak_flops": (2e15, 1e15)}}, "no range"),
        ({"vary": {"tp": (1, 8)}}, "continuous"),
        ({"vary": {"batch_size": (1, 8)}}, "whole users"),
        ({"vary": VARY | {"price": (5, 9)}}, "both varied and given"),
        ({"constraints": lambda **v: watts(**v) <= 700}, "return a - b"),
        ({"price": lambda x: x}, "price: the function failed"),
        ({"price": lambda **v: jnp.log(v["peak_flops"] - 1e15)}, "returns nan"),
        ({"constraints": [lambda **v: watts(**v) - 1]}, "nothing is feasible"),
    ],
)
def test_optimize_names_a_mistake(mistake, words, monkeypatch):
    monkeypatch.setattr("sweep.studies.optimize.SAMPLES", 16)
    with pytest.raises(sweep.InputError, match=words):
        sweep.optimize(**CHIP, **{"vary": VARY, "price": price} | mistake)


def test_a_chip_of_sram_and_thousands_of_peers():
    chip = {"memory_capacity": "230 MB", "memory_bandwidth": "80 TB/s", "scale_up_domain": 4096}
    chip |= {"tp": 64, "pp": 16, "batch_size": 1, "max_batched_tokens": 256}
    result = sweep.run(**POINT | chip, overhead_scale=[1, 0.01])
    assert (result.status == 0).all() and result.tpot[1] < result.tpot[0] / 3


def test_a_predictor_ignores_neither_think_time_nor_prefix_reuse():
    point = POINT | {"batch_size": 8}
    predict, thinking = sweep.predictor(point), sweep.run(point, think_time=20)
    assert predict(think_time=20)["throughput"] == approx(thinking.throughput.item(), rel=1e-3)
    with pytest.raises(sweep.InputError, match="first value above 0"):
        predict(prefix_reuse=0.9)
