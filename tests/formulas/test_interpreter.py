"""NumPy's run of the traced formulas against XLA's."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import sweep
from sweep.execution import blocks, compiler, interpreter
from sweep.execution.bins_first import over_matrix
from sweep.formulas.arithmetic import cube_root
from tests.cases import POINT, random_rows

QUEUES = {"arrivals": ["poisson"], "percentile": ["mean", 99], "output_cv": [0, 0.7]}
SLOS = {"ttft_limit": [1, "none"], "tpot_limit": [0.03, "none"], "request_rate": [3, 200]}


@pytest.mark.study
def test_it_gives_what_compiled_code_does_under_poisson_arrivals(monkeypatch):
    """`test_run.py` compares the two in a closed loop."""
    choices = {
        "model": ["llama-3.1-8b", "qwen3-30b-a3b"],
        "serving": ["continuous", "disaggregated"],
    }
    rows = pd.DataFrame(random_rows(300, 5, **choices, **SLOS, **QUEUES))
    interpreted = sweep.evaluate(rows)
    monkeypatch.setattr(blocks, "_is_quick_to_interpret", lambda _: False)
    compiled = sweep.evaluate(rows)
    assert (compiled.status == 0).sum() > 100
    np.testing.assert_array_equal(interpreted.status, compiled.status)
    for name in ("ttft", "tpot", "throughput", "fleet_cost_per_hour", "kv_memory"):
        np.testing.assert_allclose(interpreted[name], compiled[name], rtol=2e-3, err_msg=name)


def with_bins(rate, size, rounds):
    """It has a loop of each kind, sums and extremes over bins, and changes of shape."""
    bins = jnp.concatenate([size * jnp.arange(1.0, 4.0), jnp.ones(1)])
    grown = jax.lax.fori_loop(0, rounds, lambda _, total: total * rate + bins.sum(), size)
    scanned = jax.lax.map(lambda each: jnp.sin(each * rate), bins)
    slope = jax.grad(lambda x: jnp.sum(jnp.diff(bins * x) ** 2))(rate)
    return {"grown": grown, "top": scanned.max() - bins[1:].min(), "slope": slope, "same": size}


def test_bins_first_gives_what_vmap_does():
    rates, sizes = np.float32([0.5, 1, 2]), np.float32([1, 3, 7, 20])
    by_column = jax.vmap(with_bins, (None, 0, None))
    expected = jax.vmap(by_column, (0, None, None))(rates, sizes, 3)
    rounds = jnp.full((1, 1), 3)
    found = over_matrix(
        with_bins, (3, 4), jnp.array(rates)[:, None], jnp.array(sizes)[None], rounds
    )
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-6, err_msg=name)


@pytest.mark.study
def test_a_compiled_matrix_of_varying_lengths_gives_what_its_points_do():
    grid = POINT | {"input_cv": 1, "output_cv": 0.5, "arrivals": "poisson", "percentile": 99}
    grid |= {"tp": [2, 4], "ttft_limit": [1, 3], "tpot_limit": np.linspace(0.02, 0.1, 10)}
    grid |= {"input_tokens": range(100, 6100, 100), "output_tokens": range(20, 1220, 20)}
    some = {"input_tokens": slice(None, None, 12), "output_tokens": slice(None, None, 12)}
    compiled = sweep.run(grid, outputs=["tpot", "throughput"]).isel(some)
    interpreted = sweep.run(compiled)
    assert (compiled.status == 0).sum() > 500
    xr.testing.assert_allclose(interpreted, compiled, rtol=1e-3)


def test_the_cube_root_and_its_slope():
    values = np.geomspace(1e-20, 1e20, 401, dtype=np.float32)
    roots, slopes = jax.jvp(cube_root, (jnp.array(values),), (jnp.array(values),))
    np.testing.assert_allclose(interpreter.call(cube_root, values), np.cbrt(values), rtol=1e-6)
    np.testing.assert_allclose(roots, np.cbrt(values), rtol=1e-6)
    np.testing.assert_allclose(slopes, np.cbrt(values) / 3, rtol=1e-5)


def test_a_small_run_compiles_nothing(monkeypatch):
    monkeypatch.setattr(compiler, "call", None)
    monkeypatch.setattr(interpreter.jax, "vmap", None)
    rows = random_rows(50, 6, serving=["continuous", "disaggregated"], **SLOS, **QUEUES)
    assert (sweep.evaluate(rows).status == 0).any()


def sine(x):
    return jnp.sin(x)


def test_a_primitive_that_it_does_not_know_is_left_to_xla():
    found = interpreter.call(sine, np.array([0, np.pi / 6, np.pi / 2]))
    np.testing.assert_allclose(found, [0, 0.5, 1], atol=1e-6)
