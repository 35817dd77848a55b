"""Cost and power against arithmetic done by hand."""

from pytest import approx

import sweep
from tests.cases import POINT, engine

GPUS = {
    "h200-sxm": {"power": 700, "host_power": 300},
    "b200": {"power": 1000, "host_power": 500},
}
POWER = ["throughput", "energy_per_token", "power_draw", "throughput_per_megawatt"]
LOADED = POINT | {"gpus": GPUS, "tp": 2, "batch_size": 16, "outputs": POWER}


def test_cost_and_energy():
    point = sweep.run(**POINT, tp=2, batch_size=16, price=3.6, power="500 W", engine="ideal")
    rate = point.throughput.item()
    assert point.cost_per_million_tokens.item() == approx(2 * 3.6 / 3600 / rate * 1e6)
    assert point.energy_per_token.item() == approx(1000 / rate)
    assert point.latency.item() == approx(point.ttft.item() + 255 * point.tpot.item())
    assert rate == approx(16 * 256 / point.latency.item())


def test_input_and_output_costs_add_up_to_the_bill():
    names = [f"{side}cost_per_million_tokens" for side in ("", "input_", "output_")]
    point = sweep.run(**POINT, batch_size=32, outputs=names)
    whole, read, written = (point[name].item() for name in names)
    assert 0 < read < written and 1024 * read + 256 * written == approx(256 * whole, rel=1e-5)


def test_a_megawatt_also_feeds_the_hosts():
    point = sweep.run(**LOADED)
    replicas = 1e6 / (2 * (700 + 300))
    assert point.throughput_per_megawatt.item() == approx(replicas * point.throughput.item())


def test_each_pool_draws_and_provisions_its_own_power():
    pools = {"prefill_gpu": "b200", "prefill_tp": 4, "prefill_workers": 1, "decode_workers": 2}
    point = sweep.run(**LOADED, **pools, serving="disaggregated", engine=engine(idle_power=0.4))
    # A decode replica of two GPUs has half of the prefill replica of four.
    rate, drawn, provisioned = point.throughput.item(), 0.4 * (1400 + 2000), 2000 + 3000
    assert point.energy_per_token.item() == approx(drawn / rate)
    assert point.power_draw.item() == approx(drawn / 4)
    assert point.throughput_per_megawatt.item() == approx(rate * 1e6 / provisioned)


def test_a_prefill_pool_draws_more_only_while_it_computes():
    own = engine(idle_power=0.2, compute_power=0.5)
    point = LOADED | {"serving": "disaggregated", "engine": own, "input_tokens": 8192}
    one, two = (sweep.run(**point, prefill_workers=n, decode_workers=1) for n in (100, 200))
    watts = [each.energy_per_token.item() * each.throughput.item() for each in (one, two)]
    assert watts[1] - watts[0] == approx(100 * 2 * 0.2 * 700, rel=1e-3)


def test_speed_per_user_and_total_throughput():
    names = ["tpot", "throughput_per_gpu", "tokens_per_user", "total_throughput_per_gpu"]
    point = {"model": "llama-3.1-8b", "gpu": "h100-sxm", "input_tokens": 900, "output_tokens": 300}
    result = sweep.run(point, tp=2, serving=["continuous", "disaggregated"], outputs=names)
    assert (result.tokens_per_user * result.tpot).values == approx([1, 1])
    assert (result.total_throughput_per_gpu / result.throughput_per_gpu).values == approx([4, 4])
    assert not set(names[2:]) & set(sweep.run(point))
