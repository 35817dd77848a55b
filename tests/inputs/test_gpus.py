import pandas as pd
import pytest
from pytest import approx

import sweep
from sweep.inputs.gpus import gpu_catalog
from tests.cases import POINT, read_zeroed

AT = POINT | {"batch_size": 16, "tp": 2}


def test_the_catalog_has_the_published_figures(reference):
    files = ("gpus.csv", "more_gpus.csv", "new_gpus.csv")
    table = pd.concat(read_zeroed(reference / name) for name in files)
    market = pd.read_csv(reference / "market_prices.csv").set_index("gpu")
    prices = read_zeroed(reference / "prices.csv").set_index("gpu")
    assert set(gpu_catalog()) == set(table.id)
    for row in table.itertuples():
        gpu = gpu_catalog()[row.id]
        rates = (row.fp16_bf16_tflops, row.fp8_tflops, row.int8_tops, row.fp4_tflops)
        assert [gpu.flops.get(d, 0) / 1e12 for d in ("bf16", "fp8", "int8", "fp4")] == approx(rates)
        assert gpu.memory_bandwidth == approx(row.memory_gb_per_s * 1e9)
        assert gpu.memory_capacity / 2**20 == (
            row.memory_mib_driver or row.memory_gb_datasheet * 1024
        )
        is_mid_range = row.id == "mi355x"  # Its listed price is the highest of several.
        assert gpu.to_table().get("price", 0) == (
            round((2.59 + 8.6) / 2, 1)
            if is_mid_range
            else market.median_usd_per_gpu_hour.get(row.id)
            or row.usd_per_gpu_hour
            or prices.on_demand.get(row.id, 0)
        )
        if (providers := market.providers.get(row.id, 0)) > 1:
            assert f"{providers:.0f} providers" in gpu.price_source
        elif "price" in gpu.to_table() and not is_mid_range:
            assert "one provider's" in gpu.price_source
        assert ("gpurentalprices.com" in gpu.price_source) == bool(providers)
        for name in ("rented", "owned"):
            assert gpu.to_table().get(f"{name}_price", 0) == prices[name].get(row.id, 0)
        if prices.all_in_watts.get(row.id):
            assert gpu.power + gpu.host_power == prices.all_in_watts[row.id]
        assert gpu.source


def test_a_table_a_figure_and_a_scale_agree():
    gpus = {"mine": {"base": "h200-sxm", "memory_bandwidth": "9.6 TB/s"}}
    by_table = sweep.run(**AT | {"gpu": "mine"}, gpus=gpus).tpot.item()
    assert sweep.run(**AT, memory_bandwidth="9.6 TB/s").tpot.item() == approx(by_table)
    assert sweep.run(**AT, bandwidth_scale=2).tpot.item() == approx(by_table)
    assert by_table < 0.9 * sweep.run(**AT).tpot.item()


def test_peak_flops_keeps_the_ratio_between_precisions():
    doubled = sweep.run(**AT, peak_flops=2 * gpu_catalog()["h200-sxm"].flops["fp8"])
    assert doubled.ttft.item() == approx(sweep.run(**AT, compute_scale=2).ttft.item())


def test_a_catalog_name_amends_its_entry_for_one_run():
    assert sweep.run(**AT, gpus={"H200 SXM": {"price": 1.5}}).price.item() == 1.5
    assert sweep.run(**AT).price.item() == 4.5


def test_only_measured_generations_are_calibrated():
    new = {"flops": {"bf16": "1 PFLOPS"}, "memory_bandwidth": "4 TB/s", "memory_capacity": "99 GB"}
    result = sweep.run(**AT | {"gpu": ["h200-sxm", "tpu-v5p", "new"]}, gpus={"new": new})
    assert result.calibrated.values.tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("gpus", "message"),
    [
        ({"x": {"price": 1}}, "gpus.x: memory_bandwidth, memory_capacity is missing"),
        ({"x": {"base": "b20O"}}, 'gpus.x: base: no GPU named "b20O". Did you mean "b200"'),
        ({"x": {"base": "y"}, "y": {"base": "x"}}, "based on each other"),
        ({"b200": {"peak_flops": 1e15}}, "one rate for each precision"),
    ],
)
def test_bad_gpus(gpus, message):
    with pytest.raises(sweep.InputError, match=message):
        sweep.run(**AT, gpus=gpus)


def test_a_generation_in_any_spelling():
    gpus = {"mine": {"base": "mi300x", "generation": "CDNA 3"}}
    result = sweep.run(AT, gpu=["mi300x", "mine"], gpus=gpus)
    assert result.calibrated.all() and result.tpot[0] == result.tpot[1]


def test_price_lists_give_way_to_the_users_own_price():
    lists = {"price_list": ["on-demand", "rented", "owned"]}
    cost = sweep.run(AT, **lists).cost_per_million_tokens
    assert list(cost.values / cost.values[0]) == approx([1, 2.9 / 4.5, 1.22 / 4.5])
    assert (sweep.run(AT, **lists, gpus={"h200-sxm": {"price": 3}}).price == 3).all()
    assert (sweep.run(AT, **lists, price=3).price == 3).all()


def test_an_engine_runs_on_its_vendors_gpus_and_nvfp4_on_nvidias_units():
    point = AT | {"model": "deepseek-r1", "gpu": "mi355x", "tp": 8}
    result = sweep.run(point, engine=["trtllm", "sglang"], weight_dtype=["nvfp4", "mxfp4"])
    assert result.status.transpose("engine", ...).values.tolist() == [[9, 9], [0, 0]]
    assert result.calibrated.values.tolist() == [False, True]
    assert result.peak_flops.values.tolist() == [2516e12, 10066e12]
