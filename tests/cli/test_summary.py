"""What the summary and the report say of results of many shapes."""

import re
from pathlib import Path

import pytest

import sweep
from tests.cases import FLAGS, POINT

RUN = f"run {FLAGS} --gpu b200 -o r.nc"
SPLIT = "--serving disaggregated --prefill-gpu b200,h200-sxm"
OWN = "x = { flops = { bf16 = 2e15 }, memory_bandwidth = 8e12, memory_capacity = 2e11 }"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (f"{SPLIT} --request-rate 20", "b200"),
        (SPLIT, "Expected error (80% interval)"),
        ("--tp 1,2 --request-rate 20", "with no latency SLO set"),
        ("--tpot-limit 1ms", "the quickest takes"),
        ("--request-rate 900 --gpu-budget 2", "The smallest fleet that meets the SLOs has"),
        ("--input-tokens 200k", "llama-3.1-70b holds 131,072 tokens"),
        (f"--gpus '{OWN}' --gpu x --tp 2", "The links of x have the default"),
    ],
)
def test_the_summary_and_the_report_say(cli, flags, words):
    Path("grid.toml").write_text("".join(f"{key} = {POINT[key]!r}\n" for key in POINT))
    assert words in cli(f"run grid.toml -o r.nc {flags}").out
    assert cli("report r.nc").code == 0
    assert "SLO set" in words or words in Path("r.html").read_text()


def test_each_workload_is_judged_by_its_own_goal(cli):
    workloads = "chat = { request_rate = 20 }, offline = { batch_size = 64 }"
    out = cli(f"{RUN} --tp 1,2 --workloads '{workloads}'").out
    assert "Cheapest fleets" in out and "Pareto configurations" in out and "None" not in out
    assert cli("plot r.nc --select workload=offline").code == 0


def test_advice_on_split_pools_counts_the_prefill_pool(cli):
    sweep.run(POINT, input_tokens="32k", tp=2, serving="disaggregated", out="r.nc").close()
    cli("report r.nc")
    assert "over both pools, gains most from compute" in Path("r.html").read_text()


def test_advice_on_a_chip_starts_from_the_unscaled_one(cli):
    scales = dict.fromkeys(("compute_scale", "bandwidth_scale"), (0.5, 1, 3))
    sweep.run(POINT | scales, out="r.nc").close()
    cli("report r.nc")
    page = Path("r.html").read_text()
    assert "simply the most hardware" in page
    assert re.search("For h200-sxm, compute scale 1, bandwidth scale 1", page)


def test_a_study_of_split_pools_can_be_narrowed_to_one_pool(cli):
    cli(f"{RUN} {SPLIT} --serving continuous")
    assert cli("report r.nc --select serving=continuous").code == 0
    assert "vllm serve" in cli("explain r.nc --serving continuous").out


def test_a_summary_needs_no_room_for_every_tie(cli, monkeypatch):
    monkeypatch.setattr("sweep.results.front.FEW_POINTS", 10)
    monkeypatch.setattr("sweep.results.front.MAX_FRONT_POINTS", 50)
    assert "Pareto configurations" in cli(f"{RUN} --batch-size 1:8 --max-batch-size 1:100").out
    assert "more than 50 points" in cli("pareto r.nc").err


def test_ten_percent_more_is_what_a_run_with_it_gives(cli):
    point = {"model": "llama-3.1-70b", "weight_dtype": "fp8", "gpu": "h100-sxm"}
    point |= {"input_tokens": 1000, "output_tokens": 300}
    sweep.run(**point, sensitivities=True, out="one.nc").close()
    now, more = sweep.run(**point, capacity_scale=[1, 1.1]).throughput.values
    assert cli("report one.nc").code == 0
    assert f"({more / now - 1:.1%})" in Path("one.html").read_text(encoding="utf-8")
