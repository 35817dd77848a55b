"""What the engines refuse or ignore. Cases are from their source, and their manuals."""

import warnings

import pandas as pd
import pytest

import sweep
from sweep.engines.registry import ENGINES
from sweep.formulas.codes import Status
from sweep.grids.grid import merged_grid
from sweep.grids.support import as_started
from sweep.results.reader import stored_grid
from tests.cases import status

BASE = {"input_tokens": 512, "output_tokens": 64, "batch_size": 16, "capacity_scale": 20}
BASE |= {"gpu": "h200-sxm", "model": "llama-3.1-70b", "tp": 8}
SPLIT = {"serving": "disaggregated"}
EP = {"expert_parallel": True, "attention_dp": True}
R1 = {"model": "deepseek-r1"}
NEXT = {"model": "qwen3-next-80b-a3b", "tp": 2}
PIPED = SPLIT | {"prefill_pp": 2}
REUSED, HOST = {"prefix_reuse": 0.9}, {"host_cache": 1e11}

# A point that is refused, and the least change by which it starts.
# fmt: off
REFUSED = {
    "vllm": [
        (SPLIT | {"pp": 2}, {"pp": 1, "prefill_pp": 2}),
        (PIPED | NEXT, {"prefill_pp": 1}),
        (PIPED | {"model": "deepseek-v4-flash"}, {"prefill_pp": 1}),
        (PIPED | R1 | {"context_parallel": True}, {"context_parallel": False}),
        (SPLIT | {"model": "glm-4.5", "tp": 8, "prefill_tp": 6}, {"prefill_tp": 4}),
        (SPLIT | {"prefill_tp": 16}, {"tp": 16}),
        (SPLIT | R1 | {"prefill_gpu": "b200"}, {"prefill_gpu": "h100-sxm"}),
        (SPLIT | {"prefill_gpu": "mi300x"}, {"prefill_gpu": "b200"}),
        (SPLIT | {"prefill_gpu": "t4"}, {"prefill_gpu": "a10"}),
        (SPLIT | {"model": "phi-3-mini", "prefill_gpu": "b200"}, {"model": "qwen3-8b"}),
        ({"gpu": "a10", "model": "gemma-4-31b", "tp": 2, "kv_dtype": "fp8"}, {"gpu": "l4"}),
        ({"model": "deepseek-v4-flash", "kv_dtype": "bf16"}, {"kv_dtype": "fp8"}),
        ({"batch_overlap": True, "pp": 2}, {"pp": 1}),
        (NEXT | {"batch_overlap": True}, {"batch_overlap": False}),
        (EP | {"model": "kimi-k2.5", "batch_overlap": True, "max_batched_tokens": 256}, R1),
        (EP | R1 | {"batch_overlap": True, "max_batched_tokens": 512}, {"max_batched_tokens": 511}),
        ({"gpu": "v100-sxm2-16gb", "weight_dtype": "fp8"}, {"gpu": "t4"}),
        ({"gpu": "t4", "model": "gpt-oss-20b"}, {"gpu": "a10"}),
        ({"gpu": "t4", "kv_dtype": "fp8"}, {"gpu": "l4"}),
        ({"gpu": "t4", "model": "gemma-2-9b"}, {"gpu": "l4"}),
        ({"model": "gemma-3-27b", "weight_dtype": "fp16"}, {"weight_dtype": "bf16"}),
        ({"model": "glm-5", "gpu": "l40s"}, {"gpu": "h100-sxm"}),
        ({"model": "deepseek-v4-flash", "gpu": "a100-sxm-80gb"}, {"gpu": "h100-sxm"}),
        (REUSED | {"disk_cache": 1e12}, HOST),
    ],
    "sglang": [
        (SPLIT | {"pp": 2, "prefill_pp": 4}, {"prefill_pp": 2}),
        (PIPED | {"model": "gpt-oss-120b", "prefill_tp": 4}, {"prefill_tp": 8}),
        (R1 | {"pp": 2, "draft_tokens": 2}, PIPED | {"pp": 1}),
        (NEXT | {"pp": 2}, {"pp": 1}),
        ({"model": "llama-4-scout", "pp": 2}, {"pp": 1}),
        ({"attention_dp": True}, {"model": "qwen3-32b"}),
        ({"model": "mixtral-8x7b", "expert_parallel": True, "expert_balancing": True},
         {"expert_balancing": False}),
        (EP | R1 | {"tp": 72, "batch_size": 72}, {"tp": 64}),
        (EP | {"model": "gpt-oss-120b"}, {"attention_dp": False}),
        (EP | {"model": "glm-4.5", "batch_overlap": True}, R1),
        ({"gpu": "v100-sxm2-16gb"}, {"gpu": "t4"}),
        ({"gpu": "t4", "weight_dtype": "nvfp4"}, {"gpu": "a10"}),
        ({"model": "deepseek-v3.2", "gpu": "a100-sxm-80gb"}, R1),
        (REUSED | {"disk_cache": 1e12}, HOST),
        (REUSED | HOST | R1 | {"context_parallel": True, "draft_tokens": 1}, {"draft_tokens": 0}),
    ],
    "trtllm": [
        ({"gpu": "mi300x"}, {"gpu": "h100-sxm"}),
        ({"gpu": "t4"}, {"gpu": "a10"}),
        ({"gpu": "a100-sxm-80gb", "weight_dtype": "fp8"}, {"gpu": "l40s"}),
        ({"gpu": "rtx-pro-6000-server", "model": "minimax-m2.5", "tp": 4}, {"gpu": "b200"}),
        ({"weight_dtype": "nvfp4"}, {"gpu": "b200"}),
        ({"weight_dtype": "int4", "gpu": "b200"}, {"gpu": "h100-sxm"}),
        ({"model": "falcon-40b"}, {"engine": "vllm"}),
        (R1 | {"weight_dtype": "bf16", "gpu": "a100-sxm-80gb"}, {"gpu": "h100-sxm"}),
        ({"model": "deepseek-v4-flash"}, {"gpu": "b200"}),
        ({"model": "kimi-k3"}, {"gpu": "b200"}),
        (SPLIT | {"model": "gemma-4-31b", "tp": 2}, {"serving": "continuous"}),
        ({"model": "gemma-4-31b", "tp": 2, "prefix_hit_rate": 0.5}, {"prefix_hit_rate": 0}),
        (NEXT | {"draft_tokens": 1}, {"draft_tokens": 0}),
        (R1 | {"pp": 2, "draft_tokens": 1}, {"pp": 1}),
    ],
}
IGNORED = [
    ("vllm", {"model": "minimax-m2.5", "tp": 4}, {"draft_tokens": 2}),
    ("sglang", {"model": "minimax-m2.5", "tp": 4}, {"draft_tokens": 2}),
    ("trtllm", {"model": "minimax-m2.5", "tp": 4}, {"draft_tokens": 2}),
    ("vllm", EP | {"model": "gpt-oss-120b"}, {"expert_balancing": True}),
    ("vllm", R1 | {"attention_dp": True}, {"batch_overlap": True}),
    ("sglang", R1, {"batch_overlap": True}),
    ("sglang", EP | {"model": "deepseek-v4-flash"}, {"batch_overlap": True}),
    ("trtllm", EP | R1, {"batch_overlap": True}),
    ("trtllm", R1, {"context_parallel": True}),
]
TAKING_TURNS = [
    ("vllm", REUSED | R1 | EP | SPLIT | {"prefill_tp": 16}),
    ("sglang", REUSED | R1 | EP),
    ("trtllm", REUSED | R1 | EP),
]
# fmt: on
MODELOPT = {"base": "llama-3.1-70b", "quantization_config": {"quant_algo": "FP8"}}


def statuses(points):
    return [Status(code).name.lower() for code in sweep.evaluate(points).status]


@pytest.mark.parametrize("engine", REFUSED)
def test_what_an_engine_refuses_is_unsupported_and_the_ideal_one_runs_it(engine):
    refused = [BASE | {"engine": engine} | point for point, _ in REFUSED[engine]]
    cured = [point | cure for point, (_, cure) in zip(refused, REFUSED[engine], strict=True)]
    assert statuses(refused) == ["unsupported"] * len(refused)
    assert statuses(cured) == ["ok"] * len(refused)
    assert "unsupported" not in statuses([point | {"engine": "ideal"} for point in refused])


@pytest.mark.parametrize(("engine", "point"), TAKING_TURNS)
def test_a_router_that_cannot_follow_the_caches_is_predicted_as_round_robin(engine, point):
    point = BASE | point | {"engine": engine, "capacity_scale": 1, "input_tokens": 50000}
    point |= {"think_time": 600, "replicas": 4, "outputs": ["cache_hit_rate"]}
    in_turn, followed = sweep.run(**point, routing=["round-robin", "cache-aware"]).cache_hit_rate
    assert sweep.run(**point).cache_hit_rate == pytest.approx(in_turn.item())
    assert in_turn < followed - 0.05


def test_every_rule_has_a_case_here():
    points = [{"engine": e} | point for e, cases in REFUSED.items() for point, _ in cases]
    points += [{"engine": e} | point | switch for e, point, switch in IGNORED]
    points += [{"engine": e} | point for e, point in TAKING_TURNS]
    points.append({"engine": "sglang", "gpu": "mi300x", "model": "own"})
    met = set()
    for point in points:
        grid = merged_grid({"models": {"own": MODELOPT}}, BASE | point, stored_grid)[0]
        started = as_started(grid.columns)
        met |= {(found.subject, found.rule) for found in started.refusals + started.ignored}
    rules = {(f"{e.title} {e.version}", rule) for e in ENGINES.values() for rule in e.rules}
    assert [rule.reason for _, rule in rules - met] == []


@pytest.mark.parametrize(("engine", "point", "switch"), IGNORED)
def test_a_switch_that_is_ignored_earns_nothing_and_is_not_written(engine, point, switch):
    point = BASE | point | {"engine": engine, "batch_size": 256}
    without, given = (sweep.explain(**point | extra).attrs for extra in ({}, switch))
    assert given["status"] == "ok"
    assert (given["tpot"], given["command"]) == (without["tpot"], without["command"])
    assert f"{next(iter(switch))} earns nothing" in given["notes"][0]
    ideal = sweep.evaluate([point | {"engine": "ideal"} | extra for extra in ({}, switch)])
    assert ideal.tpot[0] != ideal.tpot[1] or "expert_balancing" in switch


def test_a_prefill_pool_overlaps_only_if_its_own_layout_can():
    point = BASE | SPLIT | R1 | EP | {"engine": "sglang", "input_tokens": 8000, "batch_size": 1024}
    point |= {"prefill_attention_dp": False, "prefill_expert_parallel": False}
    plain, overlapped = (sweep.explain(**point, batch_overlap=on) for on in (False, True))
    prefill, decode = overlapped.attrs["command"].split("# A decode replica.")
    assert "two-batch" in decode and "two-batch" not in prefill
    steps = [table.groupby("phase").time.sum() for table in (plain, overlapped)]
    assert steps[0].prefill == pytest.approx(steps[1].prefill)
    assert steps[0].decode != pytest.approx(steps[1].decode)


def test_a_grid_marks_just_the_points_that_break_a_rule():
    found = sweep.run(BASE | SPLIT, engine=["vllm", "sglang"], pp=[1, 2], prefill_pp=[1, 2])
    refused = found.status.transpose("engine", "pp", "prefill_pp") == Status.UNSUPPORTED
    assert refused.values.tolist() == [
        [[False, False], [True, True]],
        [[False, False], [True, False]],
    ]


def test_each_command_gives_the_reason_and_the_cure(cli):
    point = BASE | SPLIT | {"engine": "vllm", "pp": 2}
    why = "pipelined decode pool. Set pp to 1"
    explained = sweep.explain(**point).attrs
    assert why in explained["notes"][0] and not explained["command"]
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in point.items())
    assert why in " ".join(cli(f"explain {flags}").out.split())
    with pytest.raises(sweep.InputError, match=why):
        sweep.simulate(**point)
    with pytest.warns(UserWarning, match=why):
        assert sweep.plan(**point).empty


def test_a_plan_offers_nothing_that_is_refused_or_ignored():
    table = sweep.plan(model=["deepseek-r1", "minimax-m2.5"], gpu="gb200", tpot_limit=0.03)
    vllm, sglang, trtllm = (table[table.engine == name] for name in REFUSED)
    assert len(vllm) and len(sglang) and len(trtllm)
    assert (vllm.pp[vllm.serving == "disaggregated"] == 1).all()
    assert not ((sglang.tp == 72) | ((sglang.pp > 1) & (sglang.draft_tokens > 0))).any()
    assert not (trtllm.batch_overlap | ((trtllm.prefill_pp > 1) & (trtllm.draft_tokens > 0))).any()
    assert not table.draft_tokens[table.model == "minimax-m2.5"].any()


def test_a_group_of_quantised_weights_cannot_be_cut(reference):
    model = str(reference / "new_configs" / "qwen2.5-72b-awq")  # 29,568 is 231 groups of 128.
    assert statuses([BASE | {"model": model, "tp": tp} for tp in (1, 2)]) == [
        "ok",
        "invalid_parallelism",
    ]
    assert statuses([BASE | {"model": model, "tp": 1, "gpu": "v100-sxm2-16gb"}]) == ["unsupported"]


def test_deepep_sends_at_most_1024_tokens_from_a_rank():
    point = BASE | R1 | EP | {"engine": "sglang", "draft_tokens": 3, "max_batched_tokens": 65536}
    assert sweep.run(point | {"batch_size": "max"}).concurrency == 8 * 1024 / 4


def test_a_server_must_hold_one_request_of_max_context():
    point = {"model": "llama-3.1-8b", "gpu": "l4", "input_tokens": 1000, "output_tokens": 100}
    # 131,072 tokens of 128 KiB are 16 GiB, beside 15 GiB of weights on a card of 22.
    contexts = {1099: "context_too_long", 1100: "ok", 131072: "kv_cache_does_not_fit"}
    contexts[131073] = "context_too_long"
    assert {n: status(sweep.run(point, max_context=n)) for n in contexts} == contexts
    with pytest.warns(UserWarning, match="exceeds the max_context of 1,099"):
        sweep.plan(point, max_context=1099)


@pytest.mark.parametrize(
    ("point", "is_fixed"),
    [({"gpu": "mi300x"}, True), (SPLIT, True), (SPLIT | {"gpu": "gb200"}, False), ({}, False)],
)
def test_vllm_keeps_its_old_share_of_memory_on_amd_and_with_nixl(point, is_fixed):
    point = BASE | point | {"capacity_scale": 1, "outputs": ["kv_capacity"]}
    default, fixed = sweep.run(point), sweep.run(point, memory_utilization=0.92)
    assert (default.kv_capacity == fixed.kv_capacity) == is_fixed


@pytest.mark.study
def test_no_published_run_is_refused(reference):
    with warnings.catch_warnings(action="ignore"):
        runs = pd.concat(map(sweep.validate, sorted(reference.glob("measurements*.csv"))))
    assert len(runs) > 5000
    assert not runs.status.isin([Status.UNSUPPORTED, Status.INVALID_PARALLELISM]).any()
