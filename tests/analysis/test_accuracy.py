import pandas as pd
import pytest
from pytest import approx

import sweep
from sweep.engines.registry import REAL_ENGINES
from sweep.inputs.gpus import gpu_catalog
from tests.cases import POINT

METRICS = ("ttft", "tpot", "throughput")
WEAK = {"glm-4.5": 0.21, "deepseek-v4-pro": 0.15, "bf16": 0.14}


def test_errors_against_published_runs_do_not_grow(reference):
    table = sweep.validate(reference / "measurements.csv")
    errors = table[[f"error_{metric}" for metric in METRICS]].abs()
    assert errors.notna().any(axis=1).sum() == 815
    assert (errors.median() <= [0.10, 0.055, 0.07]).all()
    assert errors.error_tpot.quantile(0.9) <= 0.175
    assert errors.error_throughput[table.arrivals == "poisson"].median() <= 0.06


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file", ["measurements.csv", "measurements-2026.csv"])
def test_no_engine_gpu_model_or_layout_is_left_behind(reference, file):
    runs = sweep.validate(reference / file).dropna(subset="error_tpot")
    for column in ("engine", "gpu", "model", "weight_dtype", "tp"):
        errors = runs.error_tpot.abs().groupby(runs[column]).agg(["median", "size"])
        medians = errors["median"][errors["size"] >= 20]
        assert {k: v for k, v in medians.items() if v > WEAK.get(k, 0.12)} == {}


def test_an_h200_holds_a_hundred_requests():
    limits = {"output_tokens": 1024, "ttft_limit": "2 s", "tpot_limit": "50 ms"}
    assert sweep.run(POINT | limits, engine="trtllm").concurrency >= 100


@pytest.mark.parametrize("engine", REAL_ENGINES)
def test_calibration_keeps_the_what_if_sharp(engine):
    tpot = sweep.run(POINT, engine=engine, batch_size=8, bandwidth_scale=[1, 1.2]).tpot.values
    assert tpot[0] / tpot[1] >= 1.10


def test_an_infeasible_run_counts_in_full_and_an_excluded_one_not_at_all():
    rows = [{"gpu": "h200-sxm"}, {"gpu": "l4"}, {"gpu": "l4", "exclude": "a typing error"}]
    point = POINT | {"batch_size": 8}
    tpot = sweep.run(point).tpot.item()
    table = sweep.validate([point | row | {"measured_tpot": tpot * 2} for row in rows])
    assert table.error_tpot.tolist() == approx([-0.5, 1, float("nan")], nan_ok=True)


@pytest.mark.filterwarnings("ignore")
def test_this_years_runs(reference):
    runs = sweep.validate(reference / "measurements-2026.csv").query("exclude.fillna('') == ''")
    errors = runs[["error_tpot", "error_throughput", "error_ttft"]].abs()
    medians = errors.groupby(runs.serving == "disaggregated").median()
    assert (medians.loc[False] < [0.08, 0.08, 0.15]).all()
    assert (medians.loc[True] < [0.09, 0.09, 0.30]).all()
    assert 8 not in runs.status.values  # over a budget that was not given
    assert runs.error_energy_per_token.abs().median() < 0.13


def subgroups(runs):
    return {
        "dense": ~runs.is_moe,
        "MoE": runs.is_moe,
        "4-bit": runs.weight_dtype.isin(["int4", "nvfp4", "mxfp4"])
        | runs.model.str.contains("oss"),
        "disaggregated": runs.serving == "disaggregated",
        "speculative": runs.draft_tokens > 0,
        **{vendor: runs.vendor == vendor for vendor in set(runs.vendor)},
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("files", "bound", "weak"),
    [
        (["field"], 0.10, {"amd": 0.2}),
        (["2026", "2026-more"], 0.09, {"speculative": 0.11, "amd": 0.11}),
    ],
)
@pytest.mark.study
def test_no_subgroup_is_left_behind(reference, files, bound, weak):
    """These runs were fitted, so the bounds are tighter than the errors in docs/accuracy.md."""
    runs = pd.concat(sweep.validate(reference / f"measurements-{name}.csv") for name in files)
    runs = runs[~runs.source.isin(["argonne", "qwen3-speed", "qwen2.5-speed"])]  # old engines
    facts = {m: sweep.describe(reference / m if "/" in m else m) for m in set(runs.model)}
    runs["is_moe"] = ["experts" in facts[model]["layer_mix"] for model in runs.model]
    runs["vendor"] = [gpu_catalog()[gpu].vendor for gpu in runs.gpu]
    groups = subgroups(runs)
    assert {"nvidia", "amd"} <= groups.keys()
    for name, rows in groups.items():
        for metric in ("tpot", "throughput"):
            errors = runs[f"error_{metric}"][rows.to_numpy()].dropna().abs()
            assert len(errors) < 10 or errors.median() < weak.get(name, bound), (name, metric)


def test_published_figures_of_wide_expert_parallelism(reference):
    table = pd.read_csv(reference / "wide_ep.csv")
    prefill = table.phase == "prefill"
    switches = ("expert_parallel", "attention_dp", "expert_balancing", "batch_overlap")
    rows = table[["model", "gpu", "link_bandwidth", "tp", "weight_dtype", "kv_dtype"]].assign(
        batch_size=table.sequences_per_gpu * table.tp, input_tokens=table.context_tokens
    )
    # As measurements, since today's SGLang would refuse the width of 72 in one pool.
    seconds = table.sequences_per_gpu / table.tokens_per_second_per_gpu
    rows["measured_ttft"] = (seconds * table.context_tokens).where(prefill)
    rows["measured_tpot"] = seconds.where(~prefill)
    found = sweep.validate(
        rows, **dict.fromkeys(switches, True), engine="sglang", serving="static", output_tokens=2,
    )  # fmt: skip
    rates = table.sequences_per_gpu * (table.context_tokens / found.predicted_ttft).where(
        prefill, 1 / found.predicted_tpot
    )
    assert (rates / table.tokens_per_second_per_gpu).tolist() == pytest.approx([1] * 6, abs=0.3)


def test_logged_start_ups(reference):
    logs = pd.read_csv(reference / "startups.csv")
    given = ["gpu", "engine", "tp", "pp", "expert_parallel", "attention_dp", "weight_dtype"]
    rows = logs[[*given, "kv_dtype", "memory_utilization", "max_batched_tokens"]].assign(
        model=[str(reference / name) if "/" in name else name for name in logs.model],
        input_tokens=logs.context_tokens - 1,
    )
    found = sweep.evaluate(
        rows, output_tokens=1, batch_size=1, outputs=["kv_capacity", "kv_memory"]
    )
    recent = (logs.engine == "vllm") & (logs.engine_version >= "0.19")
    errors = (found.kv_capacity - logs.measured_kv_memory)[recent] / 2**30
    assert errors.abs().median() < 0.75 and errors.median() < 0.1
    spare = (found.kv_capacity - found.kv_memory) / 2**30
    assert ((found.status != 0) | (spare < 3))[logs.started.eq(False)].all()
