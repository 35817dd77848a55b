import numpy as np
import pytest
from pytest import approx

import sweep
from tests.cases import POINT, status

ONE = {"serving": "static", "batch_size": 1, "gpu": "h200-sxm", "output_tokens": 1}


def test_the_cache_stops_shrinking_past_one_head_per_gpu():
    result = sweep.run(**POINT | ONE | {"input_tokens": 999}, tp=[1, 2, 8, 16])
    assert list(result.kv_memory.values / 1000) == approx([163840, 81920, 20480, 20480])


def test_half_of_gpt_oss_keeps_a_window():
    result = sweep.run(**ONE, model="gpt-oss-120b", kv_dtype="fp8", input_tokens=65535)
    assert result.kv_memory.item() / 2**30 == approx(1.127, abs=5e-4)


def test_deepseek_fits_eight_h200s_but_not_eight_h100s():
    result = sweep.run(
        **ONE | {"gpu": ["h200-sxm", "h100-sxm"]}, model="deepseek-v3", tp=8, input_tokens=999
    )
    assert result.weight_memory.values == approx(85e9, rel=0.015)
    assert status(result.sel(gpu="h200-sxm")) == "ok"
    assert status(result.sel(gpu="h100-sxm")) == "weights_do_not_fit"


def test_a_latent_cache_is_spread_by_attention_dp_alone():
    point = ONE | {"model": "deepseek-v3", "input_tokens": 999, "batch_size": 32}
    result = sweep.run(**point, attention_dp=[False, True], tp=[8, 16])
    sequences = result.kv_memory.values / (35136 * 2 * 1000)
    np.testing.assert_allclose(sequences, [[32, 32], [4, 2]], rtol=1e-6)


def test_norms_and_routers_are_whole_on_every_gpu():
    weights = sweep.run(**ONE, model="mixtral-8x7b", input_tokens=9, tp=[1, 2]).weight_memory.values
    whole = (32 * (2 * 4096 + 8 * 4096) + 4096) * 2
    assert 2 * float(weights[1]) - float(weights[0]) == approx(whole, rel=0.01)


def test_a_pipeline_holds_the_cache_of_every_micro_batch():
    result = sweep.run(**POINT | ONE | {"input_tokens": 999, "batch_size": 8}, pp=[1, 4])
    assert list(result.kv_memory.values) == approx([8 * 163840e3, 8 * 163840e3 / 4])
    assert list(result.gpu_count.values) == [1, 4]


def test_continuous_batching_holds_sequences_at_their_mean_length():
    result = sweep.run(**POINT, batch_size=10)
    assert result.kv_memory.item() == approx(10 * (1024 + 128) * 163840)


def test_a_fixed_state_does_not_grow():
    result = sweep.run(**ONE, model="qwen3-next-80b-a3b", input_tokens=[999, 1999])
    short, long = result.kv_memory.values
    assert long - short == approx(1000 * 12 * 2 * 2 * 256 * 2)
    assert 2 * short - long == approx(36 * (32 * 128 * 128 + 8192 * 4) * 2, rel=1e-5)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, "ok"),
        ({"tp": 3}, "invalid_parallelism"),
        ({"pp": 81}, "invalid_parallelism"),
        ({"tp": 2, "expert_parallel": True}, "invalid_parallelism"),
        ({"model": "mixtral-8x7b", "tp": 16, "expert_parallel": True}, "invalid_parallelism"),
        ({"model": "llama-2-70b", "input_tokens": 3841, "gpu": "l4"}, "context_too_long"),
        ({"weight_dtype": "bf16", "gpu": "h100-sxm", "batch_size": 9999}, "weights_do_not_fit"),
        ({"batch_size": 9999}, "kv_cache_does_not_fit"),
        ({"max_batched_tokens": 31}, "batch_too_large"),
        ({"ttft_limit": "1 ms", "tpot_limit": "1 ms"}, "ttft_limit_missed"),
        ({"tpot_limit": "1 ms"}, "tpot_limit_missed"),
    ],
)
def test_status_is_the_first_fault(change, expected):
    result = sweep.run(**POINT | {"batch_size": 32} | change)
    assert status(result) == expected
    assert np.isfinite(result.tpot.item()) == (expected == "ok" or expected.endswith("missed"))
    assert result.weight_memory.item() > 0 and result.kv_memory.item() > 0
