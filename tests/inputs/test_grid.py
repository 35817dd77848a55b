import re
from pathlib import Path

import pytest

import sweep
from sweep.results.reader import load_grid
from tests.cases import POINT

TOML = """model = "llama-3.1-70b"
gpu = ["h100-sxm", "b200"]
input_tokens = 8192
output_tokens = 1000
tpot_limit = "200 ms"
"""


def values(name, given):
    return load_grid(POINT | {name: given}, {}).values[name].tolist()


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("input_tokens", "8k", 8192),
        ("input_tokens", "1e3", 1000),
        ("input_tokens", "1,024", 1024),
        ("tpot_limit", "200ms", 0.2),
        ("tpot_limit", "0,5 s", 0.5),
        ("memory_capacity", "80 GiB", 80 * 2**30),
        ("memory_capacity", "80 GB", 80e9),
        ("network_bandwidth", "400 Gbit/s", 50e9),
        ("network_bandwidth", "400Gbps", 50e9),
        ("peak_flops", "1979 TFLOPS", 1.979e15),
        ("prefix_hit_rate", "30%", 0.3),
        ("gpu", "H100 SXM", "h100-sxm"),
        ("model", "Llama-3.1-70B", "llama-3.1-70b"),
        ("engine", "TensorRT-LLM", "trtllm"),
        ("batch_size", {"start": 1, "stop": 7, "step": 3}, [1, 4, 7]),
        ("batch_size", {"start": 1, "stop": 4, "num": 9, "scale": "log"}, [1, 2, 3, 4]),
        ("compute_scale", {"start": 0.1, "stop": 0.3, "step": 0.1}, [0.1, 0.2, 0.3]),
        ("tp", range(1, 3), [1, 2]),
    ],
)
def test_values_as_people_write_them(name, given, expected):
    assert values(name, given) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gpu": "h100-smx"}, 'gpu: no GPU named "h100-smx". Did you mean "h100-sxm"?'),
        ({"gpu": "h100"}, '"h100" is ambiguous'),
        ({"bach_size": 1}, 'Did you mean "batch_size"?'),
        ({"gpu": None}, "gpu is missing"),
        ({"tpot_limit": 200}, 'Did you mean "200 ms"?'),
        ({"memory_bandwidth": 3350}, 'Did you mean "3350 GB/s"?'),
        ({"tpot_limit": "3 GB"}, "wrong unit"),
        ({"tp": []}, "tp: the list is empty"),
        ({"tp": [2, 4, 2]}, "tp: 2 is repeated"),
        ({"gpu": ["b200", "B200"]}, "is repeated"),
        ({"tp": -1}, "out of range"),
        ({"tp": True}, "expected a number"),
        ({"tp": 1.5}, "not a whole number"),
        ({"batch_size": 1.5}, "not a whole number"),
        ({"input_tokens": float("nan")}, "NaN"),
        ({"input_tokens": "1.024"}, "ambiguous"),
        ({"batch_size": [1, "max"]}, 'cannot mix "max"'),
        ({"tp": {"start": 8, "stop": 1}}, "the range is empty"),
        ({"weight_dtype": ["bf16", "fp8"], "peak_flops": 1e15}, "ambiguous with several"),
        ({"serving": "static", "percentile": 99}, '"static" batch starts all at once'),
        ({"percentile": 99}, 'Set arrivals = "poisson"'),
        ({"slo": "mlperf-llama-2-70b-server", "ttft_limit": 1}, "the slo preset sets it to 2 s"),
        ({"prefill_tp": 2}, '"disaggregated" alone'),
        ({"outputs": ["replicas"]}, "replicas needs request_rate or gpu_budget"),
        ({"sensitivities": ["tp"]}, 'no sensitivity named "tp"'),
        ({"price": {"start": 1, "stop": 2, "num": 1e12}}, "more than the 10,000,000"),
        ({"batch_size": range(1, 10**15)}, "more than the 10,000,000"),
        (dict.fromkeys(["tp", "price", "batch_size"], range(1, 20000)), "over the limit"),
    ],
)
def test_bad_values(change, message):
    with pytest.raises(sweep.InputError, match=re.escape(message)):
        sweep.run(**POINT | change)


@pytest.mark.parametrize(
    "saved",
    [
        TOML.encode("utf-8-sig"),
        TOML.encode("utf-16"),
        TOML.replace(" = ", " =\u00a0").encode(),
        TOML.replace("\n", "\r\n").encode(),
        TOML.replace("8192", '"8k"').replace("1000", "1e3").replace("200 ms", "200ms").encode(),
        TOML.replace("h100-sxm", "H100 SXM").replace("model", "Model").encode(),
    ],
)
def test_files_as_people_save_them(saved):
    Path("plain.toml").write_text(TOML)
    Path("saved.toml").write_bytes(saved)
    assert load_grid("saved.toml", {}).to_json() == load_grid("plain.toml", {}).to_json()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TOML + "tp = [1,", "not valid TOML"),
        (TOML + "tp = " + "[" * 5000 + "]" * 5000, "nested"),
        (TOML + "a" + ".a" * 100_000 + " = 1", "nested"),
        (TOML + "#" * 5_000_000, "too large"),
        (TOML + "tp = 0", "tp: 0 is out of range"),
    ],
    ids=["broken", "nested", "dotted", "large", "value"],
)
def test_bad_files_are_named(text, message):
    Path("grid.toml").write_text(text)
    with pytest.raises(sweep.InputError, match=f"^grid.toml: .*{message}"):
        sweep.run("grid.toml")


def test_a_preset_sets_four_parameters():
    columns = load_grid(POINT, {"slo": "mlperf-llama-2-70b-interactive"}).columns
    names = ("ttft_limit", "tpot_limit", "arrivals", "percentile")
    assert [columns[name].item() for name in names] == [0.45, 0.04, "poisson", 99]


def test_paths_start_beside_the_grid_file():
    Path("study").mkdir()
    Path("study/grid.toml").write_text(TOML.replace("llama-3.1-70b", "mine.json"))
    Path("study/mine.json").write_text(
        '{"model_type": "gpt2", "n_embd": 64, "n_head": 4, "n_layer": 3, "n_positions": 9, '
        '"vocab_size": 99}'
    )
    assert (
        load_grid("study/grid.toml", {}).definitions.models["mine.json"].describe()["layers"] == 3
    )


def test_a_step_of_a_share_may_not_be_over_the_whole():
    with pytest.raises(sweep.InputError, match='Did you mean "10%"'):
        values("prefix_hit_rate", {"start": "50%", "stop": "90%", "step": 10})


def test_workloads_are_neither_repeated_nor_ignored():
    workloads = {"a": {"tp": 2}}
    with pytest.raises(sweep.InputError, match='"a" is repeated'):
        load_grid(POINT | {"workloads": workloads, "workload": ["a", "A"]}, {})
    with pytest.raises(sweep.InputError, match="a table takes none"):
        sweep.evaluate([POINT], workloads=workloads, workload="a")


def test_a_switch_that_one_workload_leaves_unset_is_not_shown_as_on():
    workloads = {"a": {"prefill_attention_dp": False}, "b": {"tp": 2}}
    result = sweep.run(POINT, serving="disaggregated", batch_size=4, workloads=workloads)
    assert result.prefill_attention_dp.isnull().values.tolist() == [False, True]
