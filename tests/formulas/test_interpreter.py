"""NumPy's run of the traced formulas against XLA's."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import sweep
from sweep.execution import blocks, compiler, interpreter
from tests.cases import random_rows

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
