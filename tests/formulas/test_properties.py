"""What must hold at any point. Each example is a seeded table of 600 random rows."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import sweep
from sweep.inputs.gpus import gpu_catalog
from sweep.inputs.models.sources import model_catalog
from tests import scheduler
from tests.cases import POINT, random_rows

SEEDS = range(3)
ROUNDING = 0.9999  # of float32, through a bisection
EVERYTHING = {
    "model": list(model_catalog()),
    "gpu": list(gpu_catalog()),
    "tp": (2, 4, 8, 8, 16),
    "serving": ("continuous", "disaggregated"),
    "input_cv": (0, 0, 0.8),
    "output_cv": (0, 0, 0.6),
    "batch_overlap": (False, False, True),
    "arrivals": ("poisson", "poisson", "closed"),
    "percentile": (None, None, 50, 90, 99),
    "batch_size": (1, 3, 16, 60),
    "tpot_limit": (np.inf,),
}


def drawn(seed, **choices):
    rows = pd.DataFrame(random_rows(600, seed, **EVERYTHING | choices))
    return rows.assign(percentile=rows.percentile.where(rows.arrivals == "poisson"))


def both_ok(first, second):
    before, after = (sweep.evaluate(rows) for rows in (first, second))
    ok = (before.status == 0) & (after.status == 0)
    assert ok.sum() > 40
    return before[ok], after[ok]


def holds(kept, rows):
    assert kept.all(), rows[~kept].head(3).T.to_string()


@pytest.mark.parametrize("seed", SEEDS)
def test_littles_law(seed):
    found = sweep.evaluate(drawn(seed)).query("status == 0 and percentile.isna()")
    assert len(found) > 40
    rate, whole = found.request_throughput, found.serving == "continuous"
    holds(~whole | np.isclose(rate * found.latency, found.concurrency, 2e-3), found)
    # Where pools are matched in rate, the batch leaves out those that are at prefill.
    decoding = found.tpot * np.maximum(found.output_tokens - 1, 1)
    holds(whole | (rate * decoding <= found.concurrency * 1.002), found)
    holds(whole | (rate * (decoding + found.ttft) >= found.concurrency * 0.998), found)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("growth", [1.2, 2])
def test_latencies_never_fall_as_load_rises(seed, growth):
    rows = drawn(seed, batch_size=(5, 15, 60))
    light, heavy = both_ok(rows, rows.assign(batch_size=(growth * rows.batch_size).round()))
    for name in ("ttft", "tpot"):
        holds(heavy[name] >= light[name] * ROUNDING, light.assign(heavy=heavy[name]))


@pytest.mark.parametrize(("seed", "limit"), [(0, "ttft_limit"), (1, "tpot_limit")])
def test_a_looser_limit_never_lowers_throughput(seed, limit):
    rows = drawn(seed, batch_size=["max"], ttft_limit=(0.5, 3), tpot_limit=(0.02, 0.06))
    tight, loose = both_ok(rows, rows.assign(**{limit: 1.5 * rows[limit]}))
    holds(loose.throughput >= tight.throughput * 0.999, tight.assign(loose=loose.throughput))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("scale", ["compute_scale", "bandwidth_scale", "link_scale"])
def test_better_hardware_never_hurts_a_closed_loop(seed, scale):
    rows = drawn(seed, serving=("static", "continuous", "disaggregated"), arrivals=["closed"])
    slow, fast = both_ok(rows, rows.assign(**{scale: 1.4}))
    holds(fast.throughput >= slow.throughput * ROUNDING, slow.assign(fast=fast.throughput))
    holds(fast.tpot * ROUNDING <= slow.tpot, slow.assign(fast=fast.tpot))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("scale", ["compute_scale", "bandwidth_scale", "link_scale"])
def test_better_hardware_never_lowers_what_split_pools_carry(seed, scale):
    rows = drawn(seed, serving=["disaggregated"], batch_size=("max", 4, 60), workers=(None, 1, 3))
    workers = rows.pop("workers")
    rows = rows.assign(prefill_workers=workers, decode_workers=2 * workers)
    slow, fast = both_ok(rows, rows.assign(**{scale: 1.4}))
    holds(fast.throughput >= slow.throughput * ROUNDING, slow.assign(fast=fast.throughput))


SPLIT = POINT | {"serving": "disaggregated", "kv_dtype": "auto", "input_tokens": 8192}


@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(st.integers(10, 200), st.sampled_from([1, 2, 4]), st.sampled_from([512, 8192]))
def test_a_budget_is_spent_as_brute_force_would(budget, prefill_tp, prompt):
    point = SPLIT | {"tp": 4, "prefill_tp": prefill_tp, "input_tokens": prompt}
    fleet = sweep.run(**point, gpu_budget=budget)
    decode = fleet.request_throughput.item()
    prefill = decode / fleet.prefill_replicas_per_decode.item()
    counts = product(range(1, budget), repeat=2)
    most = max(min(d * decode, p * prefill) for d, p in counts if 4 * d + prefill_tp * p <= budget)
    assert fleet.fleet_request_throughput.item() == approx(most, rel=1e-4)
    assert fleet.fleet_gpus == 4 * fleet.replicas + prefill_tp * fleet.prefill_replicas <= budget


def test_a_small_budget_still_buys_both_pools():
    fleet = sweep.run(**SPLIT | {"tp": 8, "prefill_tp": 2}, gpu_budget=16)
    assert (fleet.status, fleet.replicas, fleet.prefill_replicas) == (0, 1, 4)


def test_without_a_budget_nothing_is_over_it():
    counts = {"prefill_workers": range(1, 8), "decode_workers": range(1, 8), "tp": [2, 4, 8]}
    assert (sweep.run(**SPLIT | counts, batch_size=4).status == 0).all()


def test_a_slow_transfer_link_binds():
    point = sweep.run(**SPLIT | {"tp": 4, "input_tokens": 2048}, kv_transfer_bandwidth="1 GB/s")
    assert point.limited_by.flag_meanings.split()[point.limited_by.item()] == "transfer_link"
    assert point.request_throughput <= 1.001e9 / (2048 * 327680 / 4)


@pytest.mark.parametrize("load", [0.6, 0.85])
def test_the_median_tpot_under_long_prompts(load):
    point = POINT | {"tp": 8, "input_tokens": 16384, "output_tokens": 128}
    step = scheduler.step_times(**point)
    seen = scheduler.simulate(step, 16384, 128, 8192, 6000, rate=load / (2 * step(0, 8192)))
    found = sweep.run(**point, arrivals="poisson", percentile=50, batch_size=seen["in_flight"])
    assert found.tpot.item() == approx(seen["tpot_p50"], rel=0.2)
