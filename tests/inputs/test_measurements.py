import json
from pathlib import Path

import pandas as pd
import pytest
from pytest import approx

import sweep
from tests.inputs.test_models import TINY

CSV = """model,gpu,tp,batch_size,input_tokens,output_tokens,measured_tpot,measured_throughput
llama-3.1-8b,h100-sxm,1,8,1024,128,0.0085,850.5
llama-3.1-8b,l40s,2,32,8192,1000,0.05,600
"""
SEMICOLONS = CSV.replace(",", ";").replace("0.0", "0,0").replace("850.5", "850,5")
READ = ["tp", "measured_tpot", "measured_throughput", "predicted_tpot", "predicted_throughput"]
SETUP = {"gpu": "h100-sxm", "tp": 1, "engine": "vllm"}
NGRAM = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 12}
VLLM = {
    "model_id": "meta-llama/Llama-3.1-8B-Instruct",
    "backend": "openai",
    "num_prompts": 100,
    "completed": 100,
    "total_input_tokens": 102400,
    "total_output_tokens": 20100,
    "request_rate": "inf",
    "max_concurrency": 16,
    "request_throughput": 7.5,
    "output_throughput": 1500.0,
    "mean_ttft_ms": 120.0,
    "median_ttft_ms": 80.0,
    "mean_tpot_ms": 10.0,
    "mean_itl_ms": 77.0,
}
AIPERF = {
    "input_config": {
        "endpoint": {"model_names": ["llama-3.1-8b"]},
        "loadgen": {"concurrency": 16},
    },
    "input_sequence_length": {"unit": "tokens", "avg": 1024.0},
    "output_sequence_length": {"unit": "tokens", "avg": 201.0},
    "time_to_first_token": {"unit": "ms", "avg": 120.0, "p50": 80.0},
    "inter_token_latency": {"unit": "ms", "avg": 10.0},
    "output_token_throughput": {"unit": "tokens/sec", "avg": 1500.0},
}


def validated(content, name="runs.csv", **parameters):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return sweep.validate(name, **parameters)


def benchmark(*runs):
    return validated("\n".join(map(json.dumps, runs)), "runs.json", **SETUP)


@pytest.mark.parametrize(
    "content",
    [
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.replace(",", "\t").encode("utf-16"),
        SEMICOLONS,
        "Our runs, March\n\n" + CSV.replace("\nllama", "\n,,,,,,,\n\nllama"),
        CSV.replace("input_tokens", " Input Tokens").replace("h100-sxm", "H100 SXM"),
        CSV.replace("8192", "8k").replace("1000", "1e3").replace("0.05", "50ms"),
        CSV.replace("_tpot", "_tpot [ms]").replace("0.0085", "8.5").replace("0.05", "50"),
    ],
    ids=["excel", "tabs", "semicolons", "title", "case", "units", "header unit"],
)
def test_tables_as_people_save_them(content):
    expected = validated(CSV)[READ]
    assert list(expected.measured_tpot) == [0.0085, 0.05]
    pd.testing.assert_frame_equal(validated(content)[READ], expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV.replace("l40s", "l40z"), 'line 3: gpu: no GPU named "l40z"'),
        (CSV.replace("0.05", "50"), 'line 3: measured_tpot: .*Did you mean "50 ms"'),
        (CSV.replace("850.5", "850,5"), "line 2: it has 9 cells"),
        (CSV.replace(",32,", ",32.5,"), "line 3: batch_size"),
        (CSV.replace("batch_size", "batch_sise"), 'Did you mean "batch_size"'),
        ("a,b\n1,2\n", "no header"),
    ],
)
def test_bad_tables_name_the_line(content, message):
    with pytest.raises(sweep.InputError, match=f"^runs.csv: .*{message}"):
        validated(content)


@pytest.mark.parametrize("run", [VLLM, VLLM | {"request_rate": float("inf")}, AIPERF])
def test_a_closed_loop_benchmark(run):
    row = benchmark(run).iloc[0]
    assert (row.batch_size, row.input_tokens, row.output_tokens) == (16, 1024, 201)
    assert (row.measured_ttft, row.measured_tpot) == approx((0.08, 0.01))
    assert (row.measured_throughput, row.arrivals, row.status) == (1500, "closed", 0)


def test_a_finite_rate_is_poisson_with_littles_batch():
    row = benchmark(VLLM | {"request_rate": 8, "max_concurrency": None}).iloc[0]
    assert (row.arrivals, row.measured_ttft) == ("poisson", approx(0.12))
    assert row.batch_size == approx(8 * (0.12 + 200 * 0.01))


def test_sglang_records_its_server_on_each_line():
    run = {key: value for key, value in VLLM.items() if key != "model_id"} | {"backend": "sglang"}
    lines = [run | {"server_info": {"model_path": "qwen3-32b", "tp_size": n}} for n in (2, 4)]
    table = validated("\n".join(map(json.dumps, lines)), "runs.jsonl", gpu="h100-sxm")
    assert (list(table.tp), set(table.engine)) == ([2, 4], {"sglang"})


def test_zero_is_not_a_measurement():
    assert benchmark(VLLM | {"mean_tpot_ms": 0}).error_tpot.isna().all()


def test_failed_requests_and_assumptions_are_warned_of():
    with pytest.warns(UserWarning, match="7 requests failed"):
        benchmark(VLLM | {"failed": 7})
    with pytest.warns(UserWarning, match="does not record tp"):
        validated(json.dumps(VLLM), "run.json", gpu="h100-sxm", engine="vllm")
    with pytest.raises(sweep.InputError, match="--gpu"):
        validated(json.dumps(VLLM), "run.json", tp=1, engine="vllm")


def test_no_more_are_in_flight_than_were_sent():
    assert benchmark(VLLM | {"max_concurrency": 5000}).batch_size[0] == VLLM["completed"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"request_rate": 7.5, "burstiness": "inf"}, "constant"),
        ({"server_info": {"speculative_algorithm": "EAGLE"}}, "--draft-tokens"),
        ({"server_info": NGRAM}, "n-grams"),
        ({"server_info": {"disaggregation_mode": "decode"}}, "was disaggregated"),
        ({"server_info": {"kv_cache_dtype": "fp4_e2m1"}}, "4-bit"),
    ],
)
def test_a_setting_that_cannot_be_used_is_warned_of(change, words):
    Path("run.json").write_text(json.dumps(VLLM | change))
    with pytest.warns(UserWarning, match=words):
        sweep.validate("run.json", **SETUP)


def test_sglangs_names_of_types():
    server = {"quantization": "awq_marlin", "kv_cache_dtype": "fp8_e4m3"}
    Path("run.json").write_text(json.dumps(VLLM | {"server_info": server}))
    row = sweep.validate("run.json", **SETUP).iloc[0]
    assert (row.weight_dtype, row.kv_dtype) == ("int4", "fp8")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("inference-perf-stage3.json", {"batch_size": 92.19 * 1.0213, "measured_ttft": 0.05055}),
        (
            "llmperf-summary.json",
            {"batch_size": 5, "input_tokens": 550, "measured_throughput": 207.5},
        ),
        (
            "guidellm-old-stripped.json",
            {"batch_size": 1, "output_tokens": 128, "measured_tpot": 0.0049416},
        ),
        (
            "vllm-console-rate0.5.log",
            {"input_tokens": 5806, "measured_ttft": 0.19724, "measured_tpot": 0.02509},
        ),
    ],
)
def test_other_tools_results(reference, name, expected):
    path = reference / "more_benchmark_files" / name
    row = sweep.validate(path, **SETUP, model="llama-3.1-8b").iloc[0]
    assert row[list(expected)].to_dict() == approx(expected, rel=1e-3)


@pytest.mark.filterwarnings("ignore")
def test_a_benchmark_measures_the_whole_fleet(reference):
    path = reference / "more_benchmark_files" / "dstack-pd-1p3d-conc32.json"
    pools = {"serving": "disaggregated", "prefill_workers": 1, "decode_workers": 3}
    row = sweep.validate(path, gpu="h200-sxm", tp=2, engine="sglang", **pools).iloc[0]
    point = {"model": "gpt-oss-120b", "input_tokens": 2046, "output_tokens": 725, "users": 32}
    whole = sweep.run(point, gpu="h200-sxm", tp=2, engine="sglang", replicas=1, **pools)
    assert row.predicted_tpot == approx(whole.tpot.item(), rel=1e-3)
    assert row.predicted_tpot == approx(0.008065, rel=0.05)
    assert row.error_throughput == approx(0, abs=0.15)


def test_replicas_behind_a_router_share_the_users():
    alone = benchmark(VLLM).iloc[0]
    both = VLLM | {"max_concurrency": 32, "output_throughput": 3000.0}
    row = validated(json.dumps(both), "run.json", **SETUP, replicas=2).iloc[0]
    for name in ("error_ttft", "error_tpot", "error_throughput"):
        assert row[name] == approx(alone[name], abs=1e-3)


def test_a_run_that_was_broken_off_lends_the_next_no_settings():
    result = """============ Serving Benchmark Result ============
Successful requests: 100
Benchmark duration (s): 20
Total input tokens: 102400
Total generated tokens: 20000
Mean TPOT (ms): 10
==================================================
"""
    log = f"Maximum request concurrency: 64\n^C\nMaximum request concurrency: 8\n{result}"
    assert validated(log, "run.log", model="llama-3.1-8b", **SETUP).batch_size.tolist() == [8]


def test_each_of_several_tables_names_the_files_beside_it():
    for folder, layers in (("a", 4), ("b", 8)):
        Path(folder).mkdir()
        Path(folder, "config.json").write_text(json.dumps(TINY | {"num_hidden_layers": layers}))
        Path(folder, "runs.csv").write_text(CSV.replace("llama-3.1-8b", "config.json"))
    apart = pd.concat(sweep.validate(f"{folder}/runs.csv") for folder in "ab")
    together = sweep.validate(["a/runs.csv", "b/runs.csv"])
    assert together.predicted_tpot.tolist() == approx(apart.predicted_tpot.tolist(), nan_ok=True)
    assert together.predicted_tpot[2] > together.predicted_tpot[0]
