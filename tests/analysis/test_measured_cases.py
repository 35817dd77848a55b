"""Single measured cases, each of which needs one piece of physics to come out right."""

import itertools

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import sweep
from sweep.engines.registry import REAL_ENGINES
from sweep.inputs.gpus import gpu_catalog

pytestmark = pytest.mark.filterwarnings("ignore")
CHAT = {"input_tokens": 1024, "output_tokens": 256}


@pytest.fixture(scope="module")
def field(reference):
    return sweep.validate(reference / "measurements-field.csv")


def campaign(field, name):
    runs = field[field.campaign.str.contains(name)]
    assert len(runs)
    return runs


def test_4_bit_experts_on_a_consumer_card(field):
    runs = campaign(field, "rtx-4090/cpatonn_Qwen3-Coder-30B")
    assert runs.measured_tpot.tolist() == approx([7.4e-3, 13.9e-3], rel=0.01)
    assert (runs.error_tpot.abs() < [0.3, 0.6]).all()


def test_4_bit_experts_are_no_slower_than_8_bit_ones_at_a_small_batch():
    point = CHAT | {"model": "qwen3-30b-a3b", "gpu": "h100-sxm", "batch_size": 32}
    int4, fp8 = sweep.run(point, weight_dtype=["int4", "fp8"]).tpot.values
    assert int4 < fp8


def test_narrow_slices_of_experts(field):
    runs = campaign(field, "a100-sxm-80gb/Qwen3-235B-A22B-Instruct-2507$")
    assert runs.error_throughput.abs().max() < 0.2


def test_context_parallelism_gains_at_long_context_and_loses_at_short(field):
    runs = campaign(field, "rtx6kpro").astype({"context_parallel": bool, "batch_size": int})
    tpot = runs.set_index(["context_parallel", "input_tokens", "batch_size"]).predicted_tpot
    gains = tpot[False] / tpot[True]
    assert [gains[82864, 1], gains[82864, 128]] == approx([1.17, 1.67], rel=0.3)
    assert [gains[64, 1], gains[64, 128]] == approx([0.83, 0.65], rel=0.1)


def test_drafts_from_one_pass_at_long_context(field):
    assert campaign(field, "agentx/h200").error_tpot.abs().max() < 0.2


def test_energy_of_a_decode_pool(reference):
    runs = pd.read_csv(reference / "measurements-2026.csv").query("serving == 'disaggregated'")
    runs = runs[runs.measured_energy_per_token.notna() & runs.exclude.isna()]
    unpowered = {f"{gpu} off": {"base": gpu, "power": "0.01 W"} for gpu in set(runs.gpu)}
    found = sweep.validate(runs.assign(prefill_gpu=runs.gpu + " off"), gpus=unpowered)
    assert len(found) >= 49 and found.error_energy_per_token.abs().median() < 0.15


def test_a_lone_request_waits_for_no_other_rank():
    point = CHAT | {"model": "qwen3-30b-a3b", "gpu": "h200-sxm", "tp": 8, "expert_parallel": True}
    for load in ({"batch_size": 1}, {"request_rate": 1e-3, "replicas": 1}):
        shared, ranks = sweep.run(point | load, attention_dp=[False, True]).ttft.values
        assert ranks < 1.3 * shared


def test_sglang_keeps_five_states_for_a_request(reference):
    point = CHAT | {"model": reference / "run_configs/Qwen3.5-27B-FP8", "engine": "sglang"}
    found = sweep.run(point, gpu="rtx-6000-ada", outputs=["concurrency", "kv_capacity"])
    state = 48 * (48 * 128 * 128 * 4 + 3 * (2 * 16 + 48) * 128 * 2)
    assert found.concurrency == (0.47 * found.kv_capacity / state) // 5
    assert found.concurrency == approx(9, abs=2)  # as logged on a 48 GB card


def test_the_indexers_workspace():
    point = CHAT | {"model": "deepseek-v4-pro", "gpu": "gb300", "tp": 4, "kv_dtype": "fp8"}
    point |= {"memory_utilization": 0.92, "outputs": ["kv_capacity"]}
    whole = sweep.run(point).kv_capacity.item()
    assert whole / 2**30 == approx(39.3, rel=0.05)
    halved = sweep.run(point, max_context=2**19).kv_capacity.item()
    assert halved - whole == approx(2**19 * (5 * 1152 + 40 * 132), rel=1e-3)


@pytest.mark.parametrize("serving", ["continuous", "disaggregated"])
def test_drafts_are_accepted_at_random(serving):
    """The p99 of the steps that 63 tokens take, by drawing each acceptance."""
    accepted = np.random.default_rng(0).random((20000, 63, 3)) < 0.7
    emitted = (1 + accepted.cumprod(axis=2).sum(axis=2)).cumsum(axis=1)
    steps = 1 + (emitted < 63).sum(axis=1)
    expected = np.quantile(steps, 0.99) / steps.mean()

    point = {"model": "llama-3.1-8b", "gpu": "h100-sxm", "input_tokens": 100, "output_tokens": 64}
    point |= {"draft_tokens": 3, "acceptance_rate": 0.7, "request_rate": 0.01, "replicas": 1}
    point |= {"serving": serving}
    if serving == "disaggregated":
        point |= {"prefill_workers": 1, "decode_workers": 1}
    tail = sweep.run(point, percentile=99).tpot / sweep.run(point).tpot
    simulated = sweep.simulate(point, requests=4000).tpot
    assert tail == approx(expected, abs=0.04)
    assert simulated.quantile(0.99) / simulated.mean() == approx(expected, abs=0.04)


def is_faster(one, other):
    """In every figure, and across generations by more than their kernels' efficiencies differ."""
    margin = 1 if one.generation == other.generation else 1.15
    rates = all(one.rate(d) >= margin * other.rate(d) for d in ("bf16", "fp8", "fp4"))
    links = other.topology in (one.topology, "pcie") and one.link_bandwidth >= other.link_bandwidth
    return rates and links and one.memory_bandwidth >= margin * other.memory_bandwidth


@pytest.mark.parametrize("engine", REAL_ENGINES)
def test_a_vendors_faster_gpu_is_never_slower_for_one_user(engine):
    """Quantised weights are compared only where both GPUs have units for them or neither has: one
    that has them launches further kernels, to quantise the activations."""
    gpus = gpu_catalog()
    found = sweep.run(
        model=["llama-3.1-8b", "qwen3-30b-a3b", "llama-3.1-70b", "gpt-oss-120b", "deepseek-r1",
               "qwen3.5-397b-a17b", "deepseek-v4-pro", "kimi-k2.5", "glm-4.5", "minimax-m3"],
        gpu=list(gpus), engine=engine, weight_dtype=["bf16", "auto"], tp=[1, 2, 8],
        input_tokens=[128, 2048], output_tokens=128, batch_size=1, capacity_scale=200,
        scale_up_domain=8, outputs=["ttft", "tpot"],
    )[["ttft", "tpot"]].to_array().transpose("gpu", "weight_dtype", ...)  # fmt: skip
    seconds, slower, compared = dict(zip(gpus, found.values, strict=True)), set(), 0
    for (fast, one), (slow, other) in itertools.permutations(gpus.items(), 2):
        if one.vendor == other.vendor and is_faster(one, other):
            dtypes = 2 if one.flops.keys() == other.flops.keys() else 1
            ratios = (seconds[fast] / seconds[slow])[:dtypes]
            compared += np.isfinite(ratios).sum()
            if (ratios > 1.001).any():
                slower.add((fast, slow, round(float(np.nanmax(ratios)), 3)))
    assert compared > 1000 and slower == set()
