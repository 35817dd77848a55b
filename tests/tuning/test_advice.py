"""What `tune` answers, against `run`, `simulate` and its own commands read back."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

import sweep
from sweep import InputError
from tests.deploy import launched
from tests.tuning.servers import LLAMA, LOAD, SMALL, dump, saved, tune

CAPPED = f"vllm serve {SMALL} --max-num-seqs 16"
SLOS = {"ttft_limit": 2, "tpot_limit": 0.05}


def notes(table):
    return " ".join(table.attrs["notes"])


def test_a_low_cap_is_the_flag_to_change():
    table = tune(CAPPED)
    now, singles = table.iloc[0], table[(table["changes"] == 1) & ~table["changes_precision"]]
    assert (now["change"], now["command"], now["load_gain"]) == ("none", CAPPED, 0)
    assert singles["change"].iloc[0].startswith("--max-num-seqs")
    assert "bound by the engine's cap, 16 requests at once" in notes(table)
    for _, rows in table[1:].groupby("changes_precision"):
        assert rows["load_gain"].is_monotonic_decreasing
    assert table["changes_precision"].is_monotonic_increasing and table["changes_precision"].any()
    assert (table["load_gain_low"] <= table["load_gain"]).all()
    assert (table["load_gain_high"][1:] > table["load_gain"][1:]).all()


def test_the_figures_are_those_of_run():
    table = tune(CAPPED)
    point = LOAD | SLOS | {"model": SMALL, "max_batch_size": 16, "replicas": 1}
    now, twice = (sweep.run(point, request_rate=rate) for rate in (2, 4))
    for name in ("ttft", "tpot", "fleet_request_throughput"):
        assert table[name][0] == pytest.approx(now[name].item(), rel=1e-3)
    assert f"twice the load it has a mean TTFT {1000 * twice.ttft.item():.3g} ms" in notes(table)
    assert f"{now.fleet_request_throughput.item() / 2 - 1:.0%} more than your" in notes(table)


def test_a_simulation_bears_the_advice_out():
    best = tune(CAPPED).query("changes == 1 and not changes_precision").iloc[0]
    point = LOAD | {"model": SMALL, "request_rate": 0.9 * best["fleet_request_throughput"]}
    point |= {"replicas": 1, "max_batch_size": best["max_batch_size"]}
    after = sweep.simulate(point, requests=3000)
    assert after["ttft"].mean() < 2 and after["tpot"].mean() < 0.05
    with pytest.warns(UserWarning, match="has not settled"):
        sweep.simulate(point, max_batch_size=16, requests=3000)


MOE = "Qwen/Qwen3-235B-A22B"
STUDY = pytest.mark.study


@pytest.mark.parametrize(
    ("server", "parameters"),
    [
        (f"vllm serve {SMALL} -tp=4 -dp 2 --max-num-seqs 32 --gpu-memory-utilization .3", {}),
        (f"sglang serve --model {SMALL} --tp 2 --dp 2 --chunked-prefill-size 256", {}),
        (f"trtllm-serve {SMALL} --tp_size 2 --max_batch_size 8 --free_gpu_memory_fraction .2", {}),
        *(
            pytest.param(server, parameters, marks=STUDY)
            for server, parameters in [
                (f"vllm serve {MOE} -tp 8 --max-num-seqs 32", {"gpu": "b200", "replicas": 2}),
                ("sglang serve --model zai-org/GLM-5-FP8 --tp 8", {"gpu": "b200"}),
                ("trtllm-serve deepseek-ai/DeepSeek-R1 --tp_size 8", {"gpu": "b200"}),
                (
                    "sglang serve --model deepseek-ai/DeepSeek-R1 --tp 8 --dp 8 "
                    "--enable-dp-attention",
                    {"gpu": "h200-sxm", "tpot_limit": 0.02},
                ),
                (
                    f"vllm serve {LLAMA} -tp 4 --no-enable-prefix-caching",
                    {"prefix_reuse": 0.9, "think_time": 60, "input_tokens": 20_000},
                ),
                (
                    f"sglang serve --model {LLAMA} --tp 4 --disable-radix-cache",
                    {"prefix_reuse": 0.9, "think_time": 60, "input_tokens": 20_000},
                ),
            ]
        ),
    ],
)
def test_each_new_command_reads_back_as_its_row(server, parameters):
    table = tune(server, **parameters)
    assert len(table) > 1 and table["fleet_gpus"].nunique() == 1
    parameters = {name: value for name, value in parameters.items() if name != "replicas"}
    for _, row in table[~table["command"].str.contains("MODEL")].iterrows():
        again = tune(row["command"], **parameters).iloc[0]
        for name in ("fleet_gpus", "tp", "fleet_request_throughput"):
            assert again[name] == pytest.approx(row[name], rel=0.02), row["command"]


def test_a_table_keeps_the_users_own_entries():
    config = {"method": "eagle3", "model": "my/head", "num_speculative_tokens": 8}
    table = tune(f"vllm serve {SMALL} -sc '{json.dumps(config)}'", tpot_limit=0.005)
    row = table[table["draft_tokens"].between(1, 3)].iloc[0]
    ran = launched.run("bash", "-c", row["command"])
    assert json.loads(ran["-sc"]) == config | {"num_speculative_tokens": row["draft_tokens"]}


def test_a_file_of_options_is_changed_in_a_copy():
    text = "enable_chunked_prefill: true\nmax_batch_size: 8\nmine: {a: $HOME `id`}\n"
    Path("o.yml").write_text(text)
    row = tune(f"trtllm-serve {SMALL} --extra_llm_api_options o.yml").iloc[1]
    options = launched.options(launched.run("bash", "-c", row["command"]))
    assert options["max_batch_size"] == row["max_batch_size"] > 8
    assert options["mine"] == {"a": "$HOME `id`"} and Path("o.yml").read_text() == text


def test_a_container_gets_its_new_options_and_gpus():
    docker = "docker run --gpus device=0,1,2,3 -v ~/hub:/hub image"
    table = tune(f"{docker} trtllm-serve {SMALL} --tp_size 4 --max_batch_size 8")
    assert table["command"][0].startswith(docker)
    command = table[table["tp"] < 4]["command"].iloc[0]
    mount = '--volume="$OPTIONS":"$OPTIONS":ro'
    assert f'docker run {mount} --gpus "${{GPUS:?}}" -v ~/hub:/hub' in command


def test_cuda_graphs_grow_with_the_cap():
    table = tune(f"sglang serve --model {SMALL} --max-running-requests 16 --cuda-graph-max-bs 16")
    assert f"--cuda-graph-max-bs {table['max_batch_size'][1]}" in table["command"][1]
    assert table["max_batch_size"][1] > 16


def test_disaggregated_workers_move_to_the_pool_that_binds():
    sweep.plan(**launched.SPLIT | {"prefill_workers": 3, "decode_workers": 1}, launch="pools")
    table = tune("pools", input_tokens=200, output_tokens=2000)
    best = table.iloc[1]
    assert (best["prefill_workers"], best["decode_workers"]) == (1, 3) and "1P + 3D" in best[
        "change"
    ]
    assert best["load_gain_low"] < best["load_gain"] < best["load_gain_high"]
    assert best["command"].count("vllm serve") == 2 and "Start 3 of these" in best["command"]


@pytest.mark.study
def test_a_decode_servers_metrics_stand_for_its_pool(tmp_path):
    sweep.plan(**launched.SPLIT, launch="pools")
    table = sweep.tune("pools", metrics=saved(tmp_path, dump(600, tpot=0.006)), interval=200)
    now, seen = table.iloc[0], table.attrs["observed"]
    assert (now["request_rate"], now["prefix_hit_rate"]) == (2 * 3, 0)
    assert math.isnan(seen["ttft"]["observed"]) and now["tpot"] == pytest.approx(0.006, rel=0.1)


def test_what_is_not_modelled_is_not_changed():
    server = f"vllm serve {SMALL} -tp 4 --max-num-batched-tokens 128"
    assert tune(server)["max_batched_tokens"].nunique() > 1 < tune(server)["tp"].nunique()
    table = tune(f"{server} --no-enable-chunked-prefill --kv-cache-memory-bytes 1G")
    assert table["max_batched_tokens"].nunique() == 1 == table["tp"].nunique()
    assert "--kv-cache-memory-bytes" in notes(table)


def test_no_change_leaves_too_little_room_for_the_context():
    """Two H100s hold the weights, but not 131,072 tokens of 320 KiB each besides."""
    assert tune(f"vllm serve {LLAMA} -tp 8", input_tokens=100, output_tokens=10)["tp"].min() == 4


def test_if_nothing_helps_it_counts_the_replicas():
    table = tune(f"vllm serve {SMALL} --max-num-seqs 512", request_rate=60, weight_dtype="fp8")
    assert table["changes_precision"][1:].all()
    point = LOAD | SLOS | {"model": SMALL, "max_batch_size": 512, "weight_dtype": "fp8"}
    now, twice = (sweep.run(point, request_rate=rate).replicas.item() - 1 for rate in (60, 120))
    assert "No change of flags adds" in notes(table) and now > 0
    assert f"takes {now:.0f} more replica" in notes(table) and f"load {twice:.0f} more" in notes(
        table
    )


def test_an_slo_that_one_request_misses():
    table = tune(CAPPED, tpot_limit="1 ms")
    assert len(table) == 1 and "more replicas would not" in notes(table)
    table = tune(f"vllm serve {LLAMA} -tp 4", replicas=2, tpot_limit="16 ms", request_rate=0.1)
    assert table["fleet_request_throughput"][0] == 0 and math.isinf(table["load_gain"][1])
    assert table["tp"][1] == 8 and "which meets the SLOs" in notes(table)


@pytest.mark.parametrize(("cap", "rate"), [(256, 10), (16, None)])
def test_calibration_finds_a_slower_machine(tmp_path, cap, rate):
    """The metrics are those of a simulation on a GPU with 80% of the rates."""
    point = LOAD | {"model": SMALL, "max_batch_size": cap, "prefix_hit_rate": 0.1, "replicas": 1}
    slower = point | {"compute_scale": 0.8, "bandwidth_scale": 0.8, "request_rate": rate}
    requests = sweep.simulate(slower, users=None if rate else 40, requests=3000)
    means = requests.mean(numeric_only=True)
    seconds = np.ptp(requests["arrival"])
    metrics = saved(tmp_path, dump(len(requests), ttft=means["ttft"], tpot=means["tpot"]))
    server = f"vllm serve {SMALL} --max-num-seqs {cap}"
    table = sweep.tune(server, metrics=metrics, interval=seconds, gpu="h100-sxm")

    tpot = table.attrs["observed"]["tpot"]
    assert tpot["predicted"] < 0.87 * tpot["observed"]
    assert tpot["calibrated"] == pytest.approx(means["tpot"], rel=0.06)
    truth = sweep.run(slower | SLOS, request_rate=1).fleet_request_throughput.item()
    assert table["fleet_request_throughput"][0] == pytest.approx(truth, rel=0.1)
    assert ("The server was full" in notes(table)) == (rate is None)


def test_the_real_cache_and_acceptance_are_taken(tmp_path):
    more = {"spec_decode_num_drafts_total": 100, "spec_decode_num_accepted_tokens_total": 75}
    cache = 'vllm:cache_config_info{kv_cache_size_tokens="300000",gpu_memory_utilization="0.8"} 1'
    table = sweep.tune(
        f"vllm serve {SMALL} --spec-tokens 2",
        metrics=saved(tmp_path, dump(600, tpot=0.006, more=more) + cache),
        interval="5 min",
        gpu="h100-sxm",
        replicas=3,
    )
    now, token_bytes = table.iloc[0], 2 * 33 * 8 * 128 * 2  # 32 layers and the draft head
    assert now["kv_capacity"] == pytest.approx(300_000 * token_bytes, rel=1e-3)
    assert now["acceptance_rate"] == 0.5  # 0.5 + 0.25 of two drafts are accepted.
    assert (now["request_rate"], now["memory_utilization"]) == (6, 0.8)


def test_an_observation_that_it_cannot_explain_is_warned_of(tmp_path):
    metrics = saved(tmp_path, dump(100, tpot=0.2))
    table = sweep.tune(f"vllm serve {SMALL}", metrics=metrics, interval=1000, gpu="h100-sxm")
    assert "could not explain the observed TPOT" in notes(table)
    assert "TPOT of 200 ms was over its SLO" in notes(table)
    table = sweep.tune(CAPPED, metrics=metrics, interval=10, gpu="h100-sxm")
    assert "600 requests ran at once, and the command allows 16" in notes(table)


@pytest.mark.parametrize(
    ("name", "seconds", "server"),
    [
        ("vllm-0.21-minimax-conc32", 947, "vllm serve {} -tp 4"),
        ("sglang-minimax-conc32", 1542, "sglang serve --model {} --tp 4 --kv-cache-dtype fp8_e4m3"),
    ],
)
@pytest.mark.study
def test_real_servers_are_matched(reference, name, seconds, server):
    metrics = sorted((reference / "servers/metrics").glob(f"{name}.*"), reverse=True)
    server = server.format("MiniMaxAI/MiniMax-M2.5")
    table = sweep.tune(server, metrics=metrics, interval=seconds, gpu="gb300")
    assert table["kv_dtype"][0] == "fp8" and "Warning" not in notes(table)
    assert table["request_rate"][0] == pytest.approx(1571 / seconds)
    for metric in ("ttft", "tpot"):
        assert table[metric][0] == pytest.approx(
            table.attrs["observed"][metric]["observed"], rel=0.2
        )


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"gpu": None}, "gpu is missing"),
        ({"gpu": ["h100-sxm", "b200"]}, "tune takes one point"),
        ({"input_tokens": None}, "the traffic is missing"),
        ({"request_rate": None}, "the load is missing"),
        ({"batch_size": 4}, "max_batch_size"),
        ({"engine": "sglang"}, "the command starts vLLM"),
        ({"interval": 60}, "interval: .*Give those too"),
        ({"max_context": 512}, "it would refuse some of this traffic"),
        ({"model": LLAMA}, "would not start on 1 h100-sxm.*too little memory"),
    ],
)
def test_a_fault_is_named(parameters, message):
    with pytest.raises(InputError, match=message):
        tune(CAPPED, **parameters)
