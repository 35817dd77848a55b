"""Hits that follow from the cache's size and the load."""

from statistics import NormalDist

import numpy as np
import pytest
import xarray as xr
from pytest import approx
from scipy.optimize import brentq

import sweep
from tests.cases import LLAMA, status

TOKEN_BYTES = 163840 / 2  # on each of two GPUs
SHOWN = ["ttft", "tpot", "throughput", "cache_hit_rate", "kv_capacity", "status"]
PLAIN = LLAMA | {"gpu": "h200-sxm", "tp": 2, "input_tokens": 20000, "output_tokens": 100}
AGENTS = PLAIN | {"prefix_reuse": 0.95, "think_time": 600, "replicas": 1, "outputs": SHOWN}


def hit_rate(**changes):
    return sweep.run(**AGENTS | changes).cache_hit_rate.values


def test_the_defaults_change_nothing():
    plain = sweep.run(**PLAIN, users=20)
    zeros = dict.fromkeys(("think_time", "prefix_reuse", "host_cache", "disk_cache"), 0)
    xr.testing.assert_equal(sweep.run(**PLAIN, **zeros, users=20).drop_vars(zeros), plain)
    assert plain.prefix_hit_rate == 0
    among = sweep.run(**PLAIN, users=20, prefix_reuse=[0, 0.9], think_time=[0, 9])
    for name in ("ttft", "tpot", "throughput"):
        assert among[name][0, 0].item() == approx(plain[name].item(), rel=1e-3)


def test_a_cache_that_holds_every_session_hits_all_that_is_reused():
    roomy = sweep.run(**AGENTS | {"think_time": 0}, users=8)
    fixed = sweep.run(**PLAIN, users=8, prefix_hit_rate=0.95)
    assert roomy.cache_hit_rate == approx(0.95)
    for name in ("ttft", "tpot", "throughput"):
        assert roomy[name].item() == approx(fixed[name].item(), rel=0.01)


def test_a_given_hit_rate_is_taken_as_it_is():
    assert hit_rate(users=300, prefix_hit_rate=0.7) == approx(0.7)


def test_users_who_think_ask_at_the_rate_of_littles_law():
    found = sweep.run(**PLAIN, users=200, think_time=600, replicas=1)
    assert found.request_throughput.item() == approx(200 / (600 + found.latency.item()), rel=0.01)


@pytest.mark.parametrize("working_set", [2, 4, 8])
def test_idle_users_hit_by_ches_approximation(working_set):
    """So long a think time leaves next to nothing in flight."""
    point = AGENTS | {"think_time": 1e5, "prefix_reuse": 0.999, "output_tokens": 1}
    held = sweep.run(**point, users=1).kv_capacity.item() / TOKEN_BYTES / 20000
    deviates = np.array([NormalDist().inv_cdf(p) for p in np.arange(0.5, 1e5) / 1e5])
    pauses = np.exp(2.4 * deviates - 2.4**2 / 2)
    kept = brentq(lambda time: np.minimum(pauses, time).mean() - 1 / working_set, 0, 1e4)
    found = sweep.run(**point, users=round(working_set * held))
    assert found.cache_hit_rate == approx((pauses < kept).mean(), abs=0.03)


def test_hits_fall_with_the_users_and_rise_with_each_tier():
    users = [50, 100, 200, 400, 800, 1600]
    found = hit_rate(users=users, host_cache=["120 GB", "190 GB"], disk_cache=[0, "2 TB"])
    assert (np.diff(found, axis=0) <= 1e-3).all()
    assert (np.diff(found, axis=1) >= -1e-3).all() and (np.diff(found, axis=2) >= -1e-3).all()
    assert found[3, 0, 0] + 0.02 < found[3, 1, 0] < found[3, 1, 1] - 0.02


def test_a_host_cache_of_copies_adds_only_what_exceeds_the_gpus():
    found = hit_rate(users=300, engine=["vllm", "sglang", "trtllm"], host_cache=[0, "60 GB"])
    assert found[:2, 1] == approx(found[:2, 0])
    assert found[2, 1] > found[2, 0] + 0.03


def test_a_hit_from_the_host_costs_its_transfer():
    point = AGENTS | {"think_time": 1e6, "users": 200, "output_tokens": 2000}
    on_gpu = sweep.run(**point).cache_hit_rate.item()
    found = sweep.run(**point, host_cache="170 GB", host_bandwidth=["2 GB/s", "4 GB/s"])
    loaded = (found.cache_hit_rate[0].item() - on_gpu) * 20000 * TOKEN_BYTES
    assert loaded > 0
    assert (found.ttft[0] - found.ttft[1]).item() == approx(loaded / 2e9 - loaded / 4e9, rel=0.1)


def test_round_robin_throws_hits_away_unless_there_is_one_replica():
    found = hit_rate(replicas=[1, 8], routing=["round-robin", "cache-aware"], users=200)
    assert found[0, 0] == approx(found[0, 1])
    assert found[1, 0] < 0.7 and found[1, 1] > 0.9
    assert hit_rate(replicas=8, users=200) == approx(found[1, 1])


def test_max_stops_at_the_cliff():
    point = AGENTS | {"think_time": 60, "outputs": ["limited_by", "cache_hit_rate"]}
    found = sweep.run(**point, arrivals="poisson")
    assert found.limited_by.flag_meanings.split()[found.limited_by.item()] == "prefix_cache"


@pytest.mark.parametrize("model", ["gpt-oss-120b", "qwen3-next-80b-a3b"])
def test_windows_and_states_make_a_context_smaller(model):
    """Only the layers with full attention keep every token: 18 of 8 heads, or 12 of 2."""
    point = AGENTS | {"model": model, "tp": 1, "think_time": 1e5, "input_tokens": 100_000}
    token_bytes = {"gpt-oss-120b": 18 * 2 * 8 * 64, "qwen3-next-80b-a3b": 12 * 2 * 2 * 256}[model]
    held = sweep.run(**point, users=1).kv_capacity.item() / token_bytes / 100_000
    few, many = sweep.run(**point, users=[round(held / 3), round(held * 4)]).cache_hit_rate
    assert few > 0.93 and 0.5 < many < 0.8


def test_with_disaggregated_serving_the_prefill_pool_keeps_the_prefixes():
    point = {"serving": "disaggregated", "users": 300, "think_time": 3000}
    found = hit_rate(**point, prefill_workers=[1, 4], decode_workers=[1, 4])
    assert found[0, 0] == approx(found[0, 1], abs=0.02)
    assert found[1, 0] > found[0, 0] + 0.1


@pytest.mark.parametrize(
    ("name", "value", "offload"),
    [
        ("memory_capacity", 150e9, {}),
        ("host_cache", 150e9, {}),
        ("host_bandwidth", 5e9, {"host_cache": 150e9}),
        ("disk_cache", 300e9, {"host_cache": 150e9}),
        ("disk_bandwidth", 1e9, {"host_cache": 150e9, "disk_cache": 1e12}),
        ("think_time", 1500, {}),
    ],
)
def test_sensitivities_include_the_hits(name, value, offload):
    point = AGENTS | offload | {"users": 300, "think_time": 1500, "outputs": None}
    slope = sweep.run(**point | {name: value}, sensitivities=[name]).ttft_sensitivity.item()
    low, high = sweep.run(**point | {name: [value / 1.01, value * 1.01]}).ttft.values
    assert slope == approx(np.log(high / low) / np.log(1.01**2), rel=0.1) and slope < -0.02


def test_a_cache_larger_than_the_host():
    with pytest.warns(UserWarning, match="more than the host's memory.*h200-sxm"):
        sweep.run(**AGENTS, host_cache="350 GB")
    with pytest.raises(sweep.InputError, match=r"host_cache: 2 TB.*host_memory"):
        sweep.run(**AGENTS, host_cache="2 TB")
    large = {"gpus": {"h200-sxm": {"host_memory": "3 TB"}}}
    assert status(sweep.run(large, **AGENTS, host_cache="2 TB")) == "ok"


def test_offload_without_reuse_is_warned_of():
    with pytest.warns(UserWarning, match="host_cache changes no prediction"):
        sweep.run(**PLAIN, host_cache="100 GB")
