import shlex

import numpy as np
import pytest
from pytest import approx

import sweep
from tests.cases import POINT, status

MLPERF = {"model": "llama-2-70b", "weight_dtype": "fp8", "kv_dtype": "fp8", "gpu": "mi300x"}
MLPERF |= {"input_tokens": 220, "output_tokens": 293, "batch_size": 768}
MEASURED = MLPERF | {"measured_throughput": 2520}
DEMAND = POINT | {"ttft_limit": "1 s", "tpot_limit": "30 ms"}


def test_amdahls_rule_on_the_mlperf_case():
    shares = {"decode_compute_share": 0.7, "prefill_compute_share": 0.85}
    found = sweep.project(**MEASURED, to_gpu="mi300a", **shares)
    assert found.decode_slowdown == approx(0.7 / 0.75 + 0.3, abs=1e-3)
    assert found.prefill_slowdown == approx(0.85 / 0.75 + 0.15, abs=1e-3)
    assert found.concurrency == 623
    assert found.throughput == approx(2520 * 623 / 768)


def test_the_full_model_supplies_the_ratio():
    twice = {"flops": {"bf16": "2614.8 TFLOPS", "fp8": "5229.8 TFLOPS"}}
    gpus = {"twice": twice | {"base": "mi300x", "memory_bandwidth": "10.6 TB/s"}}
    found = sweep.project(**MEASURED, engine="ideal", gpus=gpus, to_gpu=["mi300x", "twice"])
    assert found.throughput.values == approx([2520, 5040], rel=1e-3)
    assert found.decode_slowdown.values == approx([1, 0.5], rel=1e-3)


def test_a_projected_batch_shrinks_to_what_memory_holds():
    found = sweep.project(**MEASURED, to_gpu=["h100-sxm", "l4"])
    most = sweep.run(
        **MLPERF | {"gpu": "h100-sxm", "batch_size": "max"}, max_batch_size=768
    ).concurrency.item()
    assert found.concurrency[0] == most < 768
    assert status(found.sel(to_gpu="l4")) == "weights_do_not_fit"
    assert found.throughput[1].isnull()


@pytest.mark.parametrize("load", [{"batch_size": 32}, {"request_rate": 4, "percentile": 99}])
def test_required_hardware_is_enough_and_a_little_less_is_not(load):
    needed = sweep.require(**DEMAND, **load)
    assert needed.memory_bandwidth[0].isnull()
    enough = needed.dropna("peak_flops").to_dataframe().reset_index()
    hardware = enough[["peak_flops", "memory_bandwidth", "memory_capacity"]]
    assert len(hardware) > 4 and (np.diff(hardware.memory_bandwidth) <= 0).all()

    def meets(**scales):
        rows = sweep.evaluate(hardware, **DEMAND, **load, **scales)
        return (rows.status == 0) & (rows.get("replicas", 1) == 1)

    assert meets().all()
    assert not meets(bandwidth_scale=0.95).any()
    assert not meets(capacity_scale=0.95).all()


@pytest.mark.parametrize(
    ("parameters", "message"),
    [(DEMAND, "needs a load"), (POINT | {"batch_size": 8}, "needs an SLO")],
)
def test_require_needs_a_demand(parameters, message):
    with pytest.raises(sweep.InputError, match=message):
        sweep.require(**parameters)


def test_the_serve_command_survives_a_shell():
    point = POINT | {"tp": 2, "batch_size": 16, "draft_tokens": 2}
    words = shlex.split(sweep.explain(**point).attrs["command"], comments=True)
    flags = dict(zip(words[3::2], words[4::2], strict=True))
    assert words[:2] == ["vllm", "serve"]
    drafter = '{"model": "${DRAFT_MODEL:?}", "num_speculative_tokens": 2}'
    assert flags["--speculative-config"] == drafter
    assert (flags["--max-model-len"], flags["--max-num-seqs"]) == ("131072", "16")
    assert (flags["--tensor-parallel-size"], flags["--kv-cache-dtype"]) == ("2", "fp8")


def test_a_batch_that_rounds_to_nothing_is_slower_and_says_so():
    shares = {"decode_compute_share": 0, "prefill_compute_share": 1}
    point = MEASURED | {"model": "llama-2-7b", "gpu": "h100-sxm", "batch_size": 1}
    found = sweep.project(**point, to_gpu="l4", **shares)
    assert found.throughput == approx(2520 * 300 / 3350)
    assert status(found) == "tpot_limit_missed"
