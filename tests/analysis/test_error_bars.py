"""Each point's error bars and `evidence`."""

import json
import tomllib
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import tomli_w
from pytest import approx

import sweep
import sweep.plot
from sweep.engines.profile import PROFILES
from tests.cases import FIXTURES, POINT, random_rows

METRICS = ["ttft", "tpot", "throughput"]
ERRORS = [f"{metric}_error" for metric in METRICS]
AT = POINT | {"batch_size": 16}
NEW_GPU = {"flops": {"bf16": "989 TFLOPS", "fp8": "1979 TFLOPS"}, "memory_bandwidth": "4.8 TB/s"}
NEW_GPU |= {"memory_capacity": "141 GB"}


def bar(metric="tpot", **changes):
    return sweep.run(AT | changes, outputs=[f"{metric}_error"])[f"{metric}_error"].item()


def evidence(**changes):
    found = sweep.run(AT | changes, outputs=["evidence"]).evidence
    return found.flag_meanings.split()[found.item()]


def shipped():
    return tomllib.loads((PROFILES / "vllm.toml").read_text())


def written(profile, name="own.toml"):
    Path(name).write_text(tomli_w.dumps(profile))
    return name


def with_known_covariance():
    """Two constants are uncertain, with deviations of 0.1 and 0.05 and a correlation of -0.6."""
    profile, modes = shipped(), ("aggregated", "disaggregated")
    profile["evidence"] = {
        "scale": dict.fromkeys(modes, dict.fromkeys(METRICS, 1.5)),
        "own_scale": dict.fromkeys(modes, dict.fromkeys(METRICS, 1)),
        "noise": dict.fromkeys(modes, dict.fromkeys(METRICS, 0.02)),
        "spreads": {"measurer": {}, "setup": {}, "family": {}},
        "other": {"compute_efficiency": "100", "memory_efficiency": "-30 40"},
    }
    return profile


def finite_slope(point, constant, metric):
    ends = []
    for factor in (0.98, 1.02):
        profile = with_known_covariance()
        profile["constants"][constant] *= factor
        ends.append(sweep.run(point, engine=written(profile, f"{factor}.toml"))[metric].item())
    return np.log(ends[1] / ends[0]) / np.log(1.02 / 0.98)


@pytest.mark.parametrize(
    ("load", "metrics"),
    [
        ({"batch_size": 16}, METRICS),
        ({"batch_size": 16, "serving": "disaggregated"}, METRICS),
        ({"request_rate": 1.5, "replicas": 1, "output_cv": 0.5}, METRICS),
        ({"arrivals": "poisson", "tpot_limit": 0.04}, ["throughput"]),
    ],
)
def test_a_bar_is_the_covariance_through_finite_differences(load, metrics):
    point = POINT | load
    found = sweep.run(point, engine=written(with_known_covariance()), outputs=ERRORS)
    for metric in metrics:
        a, b = (finite_slope(point, f"{c}_efficiency", metric) for c in ("compute", "memory"))
        variance = (0.1 * a) ** 2 + (0.05 * b) ** 2 - 2 * 0.6 * 0.1 * 0.05 * a * b
        assert found[f"{metric}_error"] == approx(1.5 * (variance + 0.02**2) ** 0.5, rel=0.04)


def test_a_latency_at_its_slo_is_as_uncertain_as_at_that_batch():
    most = sweep.run(POINT, tpot_limit=0.04, outputs=["concurrency", *ERRORS])
    batch = int(most.concurrency)
    assert most.tpot_error == approx(bar(batch_size=batch), rel=0.03)
    assert most.throughput_error > bar("throughput", batch_size=batch)


def test_a_load_that_follows_its_prefill_pool_is_not_taken_to_flood_it():
    pools = {"serving": "disaggregated", "prefill_workers": 1, "decode_workers": 2}
    load = {"model": "llama-3.1-8b", "arrivals": "poisson", "batch_size": "max", "ttft_limit": 9}
    found = sweep.run(POINT | pools | load, outputs=["limited_by", "ttft_error"])
    assert found.limited_by == 7 and found.ttft_error < 1.5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("arrivals", ["closed", "poisson"])
def test_every_point_that_runs_has_bars(arrivals):
    choices = {"engine": ("vllm", "sglang", "trtllm"), "serving": ("continuous", "disaggregated")}
    rows = random_rows(400, 5, **choices, batch_size=(1, 9, "max"), tpot_limit=(0.05, 1))
    found = sweep.evaluate(rows, arrivals=arrivals, outputs=["tpot", *ERRORS])
    runs = found.tpot.notna()
    assert runs.sum() > 100 and found[~runs][ERRORS].isna().all(axis=None)
    assert ((found[runs][ERRORS] > 0.02) & np.isfinite(found[runs][ERRORS])).all(axis=None)


def test_bars_widen_away_from_the_data():
    twin = {"base": "h200-sxm", "generation": "next"}
    own = {"new": NEW_GPU, "twin": twin}
    assert bar(gpu="new", gpus=own) > bar(gpu="twin", gpus=own) > 1.3 * bar()
    assert (
        bar(model="mine", models={"mine": {"base": "llama-3.1-70b", "model_type": "granite"}})
        > bar()
    )
    assert bar(gpu="mi300x", weight_dtype="int4") > 1.2 * bar(gpu="mi300x")
    assert bar(tp=16, gpu="h100-sxm") > 1.2 * bar(tp=2, gpu="h100-sxm")


@pytest.mark.study
def test_a_large_grid_has_the_bars_of_its_points():
    axes = {"gpu": ["h200-sxm", "mi300x"], "batch_size": np.arange(1, 65)}
    axes |= {"input_tokens": np.arange(100, 3400, 100), "output_tokens": np.arange(10, 330, 10)}
    wanted = ["tpot_error", "evidence"]
    with sweep.run(POINT | axes, outputs=wanted, out="large.nc") as large:
        for gpu, batch in (("h200-sxm", 3), ("mi300x", 50)):
            at = {"gpu": gpu, "batch_size": batch, "input_tokens": 900, "output_tokens": 200}
            alone = sweep.run(POINT | at, outputs=wanted)
            assert float(large.sel(at).tpot_error) == approx(alone.tpot_error.item(), rel=1e-3)
            assert int(large.sel(at).evidence) == alone.evidence.item()


def test_the_ideal_engine_has_no_bars_and_no_evidence():
    assert np.isnan(bar(engine="ideal")) and evidence(engine="ideal") == "extrapolated"


def test_a_released_profile_has_todays_bars():
    assert bar(engine=FIXTURES / "6e35eeb-profile.toml") == approx(bar(), rel=0.3)


MOE = {"model": "deepseek-r1", "weight_dtype": "auto", "engine": "sglang", "tp": 8}
WIDE = MOE | {"gpu": "gb200", "expert_parallel": True, "attention_dp": True, "batch_size": 64}
WIDE |= {"serving": "disaggregated", "prefill_tp": 8, "engine": "trtllm"}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, "measured"),
        (MOE, "measured"),
        (WIDE | {"tp": 32}, "measured"),
        (MOE | {"engine": "vllm", "gpu": "l40s", "tp": 16}, "extrapolated"),
        ({"model": "qwen3.5-397b-a17b", "gpu": "l40s", "tp": 8}, "similar"),
        ({"gpu": "tpu-v5p"}, "extrapolated"),
        ({"gpu": "new", "gpus": {"new": NEW_GPU}}, "extrapolated"),
        ({"gpu": "tpu-v6e", "engine": "sglang"}, "extrapolated"),
        (WIDE | {"tp": 72}, "extrapolated"),
        (WIDE | {"tp": 32, "prefill_pp": 2}, "extrapolated"),
        (WIDE | {"tp": 32, "prefill_gpu": "rubin"}, "extrapolated"),
        (MOE | {"context_parallel": True}, "extrapolated"),
    ],
)
def test_evidence(change, expected):
    assert evidence(**change) == expected


def test_an_engine_is_calibrated_only_where_it_was_measured():
    found = sweep.run(AT, gpu=["tpu-v6e", "gaudi3", "l40s"], engine=["vllm", "sglang"]).calibrated
    assert found.sel(engine="vllm").all() and not found.sel(engine="sglang").any()


def test_explain_names_what_was_never_measured(cli):
    said = cli("explain --model qwen3-8b --gpu tpu-v5p --input-tokens 99 --output-tokens 9").out
    assert "Extrapolated: no run of this engine was measured with this GPU's generation" in said


def test_profiles_count_the_published_runs(reference):
    tables = map(pd.read_csv, reference.glob("measurements*.csv"))
    runs = pd.concat(
        table[["gpu", "engine"]][table.filter(["exclude"]).isna().all(axis=1)] for table in tables
    )
    on_gaudi = ((runs.gpu == "gaudi3") & (runs.engine == "vllm")).sum()
    (counts,) = shipped()["evidence"]["runs"]["gaudi3"].values()
    assert sum(counts.values()) == on_gaudi == 8


@pytest.mark.parametrize("row", ["3 x", "--5 1", "9" * 50])
def test_a_damaged_covariance_is_named(row):
    profile = with_known_covariance()
    profile["evidence"]["other"]["memory_efficiency"] = row
    with pytest.raises(sweep.InputError, match=r"own\.toml: evidence: other: memory_efficiency"):
        bar(engine=written(profile))


def test_a_result_keeps_its_evidence_for_a_rerun():
    first = sweep.run(AT, engine=written(with_known_covariance()), outputs=ERRORS)
    Path("own.toml").unlink()
    assert "evidence" in json.loads(first.grid)["engines"]["own.toml"]
    assert sweep.run(first).tpot_error == first.tpot_error


def test_plots_draw_the_bars_as_a_band():
    batches = [1, 4, 16, 64]
    wanted = ["tpot", "throughput_per_gpu", *ERRORS]
    result = sweep.run(POINT, batch_size=batches, outputs=wanted)
    (band,) = sweep.plot.line(result, "tpot").collections
    heights = band.get_paths()[0].vertices[:, 1]
    assert heights.max() == approx((result.tpot * (1 + result.tpot_error)).max())
    assert heights.min() == approx((result.tpot / (1 + result.tpot_error)).min())

    (band,) = sweep.plot.throughput(result).patches
    most = (result.throughput_per_gpu * (1 + result.throughput_error)).max()
    assert band.get_xy()[:, 1].max() == approx(most)
    assert not sweep.plot.line(result.drop_vars(ERRORS), "tpot").collections
    plt.close("all")
