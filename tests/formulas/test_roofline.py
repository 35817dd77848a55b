from itertools import product

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import sweep
from tests import oracle
from tests.cases import LLAMA, POINT, random_rows

IDEAL = {"engine": "ideal", "serving": "static"}
MI300X = LLAMA | IDEAL | {"model": "llama-2-70b", "gpu": "mi300x"}
PRODUCTS = ["qkv_projection", "output_projection", "mlp_up", "mlp_down"]


def phase(name, **parameters):
    table = sweep.explain(**parameters)
    return table[table.phase == name].set_index("operation")


def test_grid_table_and_plain_python_agree():
    axes = {"gpu": ["big", "small"], "tp": [1, 2, 8], "batch_size": [1, 7, 90, 600]}
    axes |= {"input_tokens": [30, 2000], "output_tokens": [2, 40]}
    common = LLAMA | IDEAL | {"gpus": oracle.TABLES}
    points = list(product(*axes.values()))
    expected = np.array([oracle.static(*point) or [np.nan] * 3 for point in points])
    grid, table = sweep.run(**axes, **common), pd.DataFrame(points, columns=list(axes))
    rows = sweep.evaluate(table, **common)

    assert 0.2 < np.isnan(expected).mean() < 0.6
    for column, name in enumerate(["ttft", "tpot", "throughput"]):
        np.testing.assert_allclose(grid[name].values.ravel(), expected[:, column], rtol=1e-5)
        np.testing.assert_allclose(rows[name], expected[:, column], rtol=1e-5)


def test_decode_on_an_mi300x():
    step = phase("decode", **MI300X, batch_size=768, input_tokens=511, output_tokens=2)
    bound = step[step.bound == "compute"]
    assert step.time.sum() == approx(0.057, rel=0.02)
    assert bound.time.sum() / step.time.sum() == approx(0.70, abs=0.02)
    assert set(bound.index) == {*PRODUCTS, "logits"}


def test_prefill_on_an_mi300x():
    point = sweep.run(**MI300X, batch_size=1, input_tokens=512, output_tokens=1)
    assert point.ttft.item() == approx(0.030, rel=0.02)
    assert 0.85 <= point.prefill_compute_share.item() <= 0.90


def test_matrix_products_equal_torchs_counts(reference):
    counts = pd.read_csv(reference / "model_counts.csv").dropna(subset="linear_flops_b1_s128")
    assert len(counts) >= 15
    for row in counts.itertuples():
        model = reference / "configs" / row.file
        lengths = {"batch_size": 1, "input_tokens": 128, "output_tokens": 1}
        ops = phase("prefill", model=model, gpu="b200", capacity_scale=99, **IDEAL, **lengths).ops
        layers = ops[ops.index.isin([*PRODUCTS, "router", "experts_up", "experts_down"])].sum()
        assert ops["logits"] * 128 == approx(row.lm_head_flops_b1_s128, rel=1e-6), row.file
        assert layers + ops["logits"] * 128 == approx(row.linear_flops_b1_s128, rel=1e-6), row.file


def test_three_tokens_read_4_625_of_eight_experts():
    point = {"model": "mixtral-8x7b", "gpu": "b200", "input_tokens": 8, "output_tokens": 2}
    read = phase("decode", **point, **IDEAL, batch_size=3).bytes[["experts_up", "experts_down"]]
    assert read.sum() / (32 * 3 * 4096 * 14336 * 2) == approx(4.625, rel=1e-3)


def test_latent_attention_is_absorbed_in_decode():
    point = {"model": "deepseek-v3", "gpu": "h200-sxm", "tp": 8, "batch_size": 1}
    step = phase("decode", **point, **IDEAL, input_tokens=999, output_tokens=2)
    assert step.ops["decode_attention"] == approx(61 * 1000 * 16 * 2 * (576 + 512))


@pytest.mark.parametrize(
    ("model", "operation", "keys"),
    [
        ("gpt-oss-20b", "prefill_local_attention", lambda n: min(n, 128) * 12 * 4 * 4096),
        ("llama-4-maverick", "prefill_local_attention", lambda n: ((n - 1) % 8192 + 1) * 737280),
        ("deepseek-v3.2", "prefill_attention", lambda n: min(n, 2048) * 61 * 128 * 2 * 1088),
    ],
)
def test_limited_attention_counts_each_tokens_keys(model, operation, keys):
    point = {"model": model, "gpu": "b200", "batch_size": 1, "output_tokens": 1}
    step = phase("prefill", **point, **IDEAL, input_tokens=20000)
    assert step.ops[operation] == approx(sum(map(keys, range(1, 20001))), rel=1e-5)


def test_explain_adds_up_to_the_prediction():
    point = POINT | {"model": "qwen3-235b-a22b", "tp": 8, "pp": 2, "expert_parallel": True}
    point |= {"serving": "static", "batch_size": 64}
    assert phase("decode", **point).time.sum() == approx(sweep.run(**point).tpot.item(), rel=1e-5)


def test_twice_the_hardware_takes_half_the_ideal_time():
    rows = random_rows(300, 1, engine=["ideal"], tp=[1], pp=[1], batch_size=[1, 40], gpu=["b200"])
    once, twice = (sweep.evaluate(rows, compute_scale=n, bandwidth_scale=n) for n in (1, 2))
    assert once.tpot.notna().sum() > 100
    for name in ("ttft", "tpot"):
        np.testing.assert_allclose(twice[name], once[name] / 2, rtol=1e-5)


@pytest.mark.parametrize("scale", ["compute_scale", "bandwidth_scale", "link_scale"])
def test_faster_hardware_is_never_worse(scale):
    modes = ["static", "continuous", "disaggregated"]
    rows = random_rows(1500, 2, batch_size=[1, 8, 64, 500], serving=modes)
    before, after = (sweep.evaluate(rows, **{scale: n}).query("status == 0") for n in (1, 1.3))
    assert len(before) > 400
    assert (after.tpot <= before.tpot * 1.00001).all()
    assert (after.throughput >= before.throughput * 0.99999).all()


def test_a_gpu_without_units_stores_small_and_computes_at_16_bits():
    point = POINT | IDEAL | {"gpu": "a100-sxm-80gb", "tp": 4, "batch_size": 1}
    half, small = (phase("prefill", **point | {"weight_dtype": d}) for d in ("bf16", "fp8"))
    assert small.compute_time["mlp_up"] == approx(half.ops["mlp_up"] / 312e12)
    assert half.bytes["mlp_up"] - small.bytes["mlp_up"] == approx(80 * 2 * 8192 * 28672 / 4)


@pytest.mark.parametrize(
    ("gpu", "tp", "seconds_per_byte"),
    [
        ("h100-sxm", 8, 2 * 7 / 8 / 450e9),
        ("mi300x", 2, 2 * 1 / 2 / 64e9),  # one link of the mesh
        ("mi300x", 8, 2 * 7 / 8 / (7 * 64e9)),
        ("l40s", 4, 2 * 3 / 4 / 32e9),
        ("h100-sxm", 16, 2 * 7 / 8 / 450e9 + 2 * 1 / 2 / 8 / 50e9),  # two nodes
    ],
)
def test_all_reduce_by_kind_of_link(gpu, tp, seconds_per_byte):
    step = phase("prefill", **POINT | IDEAL | {"gpu": gpu, "tp": tp, "batch_size": 1})
    assert step.time["all_reduce"] == approx(160 * 1024 * 8192 * 2 * seconds_per_byte, rel=1e-5)
