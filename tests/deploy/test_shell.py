"""The scripts, run against stand-ins for the engines."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from pytest import approx

import sweep
from tests.deploy.launched import SMALL, SPLIT, WIDE, awkward_model, launch, options, run

ON_A_HOST = {"HEAD_HOST": "first", "NODE_RANK": "0", "HOSTS": "first:8,second:8"}


def served(point, **changes):
    return run(launch(point, **changes) / "serve.sh", **ON_A_HOST)


@pytest.mark.parametrize(
    ("engine", "flag"),
    [("vllm", "--tensor-parallel-size"), ("sglang", "--tp-size"), ("trtllm", "--tp_size")],
)
def test_a_name_is_passed_as_one_word(engine, flag):
    model = awkward_model()
    folder = launch(SPLIT, model=model, engine=engine)
    for script in ("prefill", "decode", "benchmark"):
        ran = run(folder / f"{script}.sh")
        assert str(model) in ran.words and (script == "benchmark" or ran[flag] == "2")
    run(folder / "router.sh")
    assert not Path("owned").exists()


@pytest.mark.parametrize(
    ("target", "name"),
    [("shell", "decode.sh"), ("compose", "compose.yaml"), ("kubernetes", "kubernetes.yaml")],
)
def test_a_file_that_was_edited_stays(target, name):
    folder = launch(SPLIT, target=target)
    sweep.plan(**SPLIT, launch=folder, target=target)
    edited = (folder / name).read_text() + "# mine"
    (folder / name).write_text(edited)
    with pytest.raises(sweep.InputError, match=name):
        sweep.plan(**SPLIT, launch=folder, target=target)
    assert (folder / name).read_text() == edited


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        (
            "vllm",
            {"--max-num-batched-tokens": 2048, "--max-num-seqs": 8, "--data-parallel-size": 8},
        ),
        # SGLang takes these for the whole server, and divides them among its attention ranks.
        ("sglang", {"--chunked-prefill-size": 2048, "--max-running-requests": 64, "--tp-size": 8}),
        ("trtllm", {"--max_num_tokens": 2048, "--max_batch_size": 8, "--tp_size": 8}),
    ],
)
def test_it_has_the_sizes_that_were_predicted(engine, flags):
    ran = served(WIDE, engine=engine, gpu="b200", tp=8, batch_size=64)
    assert {flag: int(ran[flag]) for flag in flags} == flags


def test_a_service_keeps_the_engines_defaults():
    tight = {"tpot_limit": 0.009}  # It holds the predicted batch far below the engine's cap.
    vllm, sglang, trtllm = (served(SMALL | tight, engine=e) for e in ("vllm", "sglang", "trtllm"))
    assert (vllm["--max-model-len"], vllm["--max-num-seqs"]) == ("131072", "1024")
    assert not {"--gpu-memory-utilization", "--no-enable-prefix-caching"} & set(vllm.words)
    unwanted = {"--mem-fraction-static", "--disable-radix-cache", "--max-running-requests"}
    assert "--enable-metrics" in sglang.words and not unwanted & set(sglang.words)
    assert options(trtllm)["kv_cache_config"] == {"dtype": "auto"}
    assert options(trtllm)["return_perf_metrics"]


def test_the_users_own_choices_are_written():
    own = SMALL | {"memory_utilization": 0.8, "max_context": 9000, "max_batch_size": 40}
    vllm, sglang = (served(own, engine=engine) for engine in ("vllm", "sglang"))
    flags = ("--gpu-memory-utilization", "--max-model-len", "--max-num-seqs")
    assert [vllm[flag] for flag in flags] == ["0.8", "9000", "40"]
    flags = ("--mem-fraction-static", "--context-length", "--max-running-requests")
    assert [sglang[flag] for flag in flags] == ["0.8", "9000", "40"]


def test_the_context_is_one_that_both_pools_hold():
    point = SPLIT | {"gpu": "l4", "prefill_tp": 1, "input_tokens": 1000, "output_tokens": 100}
    folder = launch(point)
    (context,) = {int(run(folder / f"{r}.sh")["--max-model-len"]) for r in ("prefill", "decode")}
    codes = sweep.run(point, max_context=[context, round(1.2 * context)]).status
    assert codes.values.tolist() == [0, 4]


@pytest.mark.parametrize(
    ("point", "checkpoint", "quantizes"),
    [
        ({"model": "llama-3.1-70b", "weight_dtype": "fp8"},
         "nvidia/Llama-3.1-70B-Instruct-FP8", False),
        ({"model": "llama-3.1-70b", "weight_dtype": "fp8", "gpu": "mi300x"},
         "meta-llama/Llama-3.1-70B-Instruct", True),
        ({"model": "meta-llama/Llama-3.1-70B", "weight_dtype": "fp8"},
         "meta-llama/Llama-3.1-70B", True),
        ({"model": "glm-5", "weight_dtype": "nvfp4"}, "nvidia/GLM-5-NVFP4", False),
        ({"model": "llama-3.1-70b", "weight_dtype": "int4"}, "mine", False),
        ({"model": "deepseek-r1", "weight_dtype": "nvfp4"}, "mine", False),
        ({"model": "glm-5", "weight_dtype": "mxfp4", "gpu": "mi355x"}, "mine", False),
    ],
)  # fmt: skip
def test_it_starts_the_checkpoint_that_was_predicted_or_demands_it(point, checkpoint, quantizes):
    script = launch(SMALL | {"gpu": "b200", "tp": 8} | point) / "serve.sh"
    ran = run(script, MODEL="mine")
    assert (ran.words[2], "--quantization" in ran.words) == (checkpoint, quantizes)
    if checkpoint == "mine":
        with pytest.raises(subprocess.CalledProcessError) as stopped:
            run(script)
        assert "MODEL" in stopped.value.stderr


RACK = WIDE | SPLIT | {"model": "deepseek-r1", "gpu": "gb200", "tp": 8, "prefill_tp": 8}


@pytest.mark.parametrize(
    ("point", "variables"),
    [
        (SPLIT | {"gpu": "mi300x"}, {"VLLM_ROCM_USE_AITER": "1", "HIP_VISIBLE_DEVICES": "4,5"}),
        (SPLIT | {"gpu": "mi300x", "engine": "sglang"}, {"SGLANG_USE_AITER": "1"}),
        (SPLIT | {"model": "nemotron-3-nano-30b-a3b"}, {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}),
        (RACK | {"engine": "sglang"}, {"NCCL_MNNVL_ENABLE": "1", "MC_FORCE_MNNVL": "1"}),
        (RACK | {"batch_overlap": True, "max_batched_tokens": 256},
         {"NCCL_MNNVL_ENABLE": "1", "VLLM_DEEPEP_LOW_LATENCY_USE_MNNVL": "1"}),
    ],
)  # fmt: skip
def test_the_environment_that_the_hardware_needs(point, variables):
    environment = run(launch(point) / "decode.sh", **ON_A_HOST).environment
    assert {name: environment.get(name) for name in variables} == variables


def test_the_all_to_all_has_room_for_a_step():
    assert served(WIDE, engine="vllm")["--all2all-backend"] is None
    assert served(WIDE, engine="sglang", gpu="mi300x")["--moe-a2a-backend"] == "mori"
    ran = served(WIDE, engine="sglang", draft_tokens=2, batch_size=1600, max_batched_tokens=16384)
    assert ran.environment["SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"] == "384"  # 100 x 3


def test_tensorrt_llms_experts_and_drafts():
    found = options(
        served(WIDE, engine="trtllm", gpu="b200", expert_balancing=True, draft_tokens=2)
    )
    balancer = {"num_slots": 288, "layer_updates_per_iter": 1}
    assert found["moe_config"] == {"backend": "DEEPGEMM", "load_balancer": balancer}
    assert found["speculative_config"] == {"decoding_type": "MTP", "max_draft_len": 2}


@pytest.mark.parametrize(
    ("gpu", "tp", "hosts"), [("gh200", 2, 2), ("gb200", 8, 2), ("b200", 16, 2)]
)
def test_a_replica_spans_real_hosts(gpu, tp, hosts):
    script = launch(SMALL, gpu=gpu, tp=tp) / "serve.sh"
    first, second = (run(script, HEAD_HOST="first", NODE_RANK=rank) for rank in "01")
    assert first["--nnodes"] == str(hosts) and second["--node-rank"] == "1"
    assert ["--headless" in ran.words for ran in (first, second)] == [False, True]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_replicas_that_share_a_host_share_no_gpu_and_no_port(engine):
    folder = launch(SPLIT, engine=engine)
    replicas = [run(folder / f"{role}.sh", n) for role in ("prefill", "decode") for n in "01"]
    gpus = [ran.environment["CUDA_VISIBLE_DEVICES"] for ran in replicas]
    assert gpus == ["0,1", "2,3", "4,5", "6,7"]
    ports = [ran["--port"] for ran in replicas]
    sides = [
        ran.environment.get("VLLM_NIXL_SIDE_CHANNEL_PORT") or ran["--disaggregation-bootstrap-port"]
        for ran in replicas
    ]
    assert len({*ports, *sides} - {None}) == {"vllm": 8, "sglang": 6}[engine]
    router = run(folder / "router.sh").words
    assert [word[-4:] for word in router if word.startswith("http://")] == ports
    assert engine == "vllm" or [word for word in router if word in sides] == sides[:2]
    with pytest.raises(subprocess.CalledProcessError):
        run(folder / "decode.sh", "2")


def test_the_router_counts_the_replicas_of_each_host():
    folder = launch(SPLIT, engine="trtllm", prefill_workers=5)
    ran = run(folder / "router.sh", PREFILL_HOSTS="a b a", DECODE_HOSTS="c")
    found = yaml.safe_load(Path(ran["-c"]).read_text())
    assert found["context_servers"] == {"num_instances": 3, "urls": ["a:8100", "b:8100", "a:8110"]}
    assert found["generation_servers"] == {"num_instances": 1, "urls": ["c:8200"]}


def test_the_benchmark_sends_the_plans_load_and_prefix():
    point = SMALL | {"input_tokens": 1000, "prefix_hit_rate": 0.7, "ttft_limit": 1}
    ran = run(launch(point, request_rate=150) / "benchmark.sh")
    flags = ("--random-prefix-len", "--random-input-len", "--request-rate", "--port")
    assert [ran[flag] for flag in flags] == ["700", "300", "150", "8080"]
    assert run(launch(point, request_rate=0.01) / "benchmark.sh")["--num-prompts"] == "18"  # 30 min
    assert run(launch(point, users=900) / "benchmark.sh")["--max-concurrency"] == "900"


def listed(ran):
    return pd.DataFrame(map(json.loads, Path(ran["--dataset-path"]).read_text().splitlines()))


def test_the_benchmark_of_a_traced_plan_sends_that_trace():
    random = np.random.default_rng(0)
    trace = pd.DataFrame({"arrival": np.arange(300) / 4})
    trace["input_tokens"], trace["output_tokens"] = (
        random.integers(2, 3000, (2, 300)) // [[1], [10]] + 1
    )
    trace.to_csv("trace.csv", index=False)
    ran = run(launch(SMALL, trace="trace.csv", arrivals="trace") / "benchmark.sh")
    sent = listed(ran)
    assert sent.timestamp.values == approx(trace.arrival.values, rel=0.01)
    assert sent.input_length.equals(trace.input_tokens)
    assert sent.output_length.equals(trace.output_tokens)
    assert ran["--num-prompts"] == "300" and "--no-self-timed" not in ran.words
    blocks = np.ceil(sent.input_length / int(ran["--timed-trace-chunk-hash-size"]))
    assert sent.hash_ids.explode().nunique() == blocks.sum()  # No prompt shares any.


def test_the_benchmark_of_varied_lengths_has_their_spread_and_hits():
    point = SMALL | {"input_tokens": 2000, "input_cv": 0.5, "prefix_hit_rate": 0.5, "users": 300}
    ran = run(launch(point) / "benchmark.sh")
    sent = listed(ran)
    assert [sent.input_length.mean(), sent.input_length.std()] == approx([2000, 1000], rel=0.06)
    blocks = sent.hash_ids.explode()
    assert blocks.duplicated().mean() == approx(0.5, abs=0.02)
    assert "--no-self-timed" in ran.words and ran["--max-concurrency"] == "300"


@pytest.mark.parametrize("point", [SMALL | {"users": 1500}, SPLIT | {"batch_size": 20}])
def test_validate_reads_the_benchmarks_result_as_the_plan(point):
    best = sweep.plan(**point, launch="deploy").iloc[0]
    ran = run("deploy/benchmark.sh")
    result = dict(word.split("=") for word in ran.words[ran.words.index("--metadata") + 1 :])
    result |= {"completed": 10**4, "total_input_tokens": 1024e4, "total_output_tokens": 256e4}
    result |= {"max_concurrency": int(ran["--max-concurrency"]), "request_rate": "inf"}
    result |= {"mean_tpot_ms": 1000 * float(best.tpot), "model_id": ran["--model"]}
    Path("benchmark.json").write_text(json.dumps(result))
    assert sweep.validate("benchmark.json").error_tpot[0] == approx(0, abs=0.01)
