"""`calibrate`, on the runs of made-up servers."""

import tomllib
from pathlib import Path

import pandas as pd
import pytest
from pytest import approx

import sweep
from sweep.engines.profile import shipped_profile
from tests.cases import FIXTURES, LLAMA, POINT

METRICS = ("ttft", "tpot", "throughput")
SLOWER = {"compute_efficiency": 0.5, "memory_efficiency": 0.62}


def slower_server(batches, input_tokens):
    """Runs of a made-up server whose kernels are less efficient."""
    rows = pd.DataFrame({"batch_size": batches, "input_tokens": input_tokens})
    rows = rows.assign(**LLAMA, gpu="h200-sxm", output_tokens=256)
    seen = sweep.evaluate(rows, **SLOWER)
    return rows.assign(**{f"measured_{metric}": seen[metric] for metric in METRICS})


def test_a_handful_of_runs_predicts_others():
    held_out = sweep.calibrate(slower_server([1, 4, 16, 64, 128], 1024), out="mine.toml")
    others = slower_server([2, 40, 90], 3000)
    assert (sweep.validate(others).error_tpot.abs() > 0.15).all()
    assert (sweep.validate(others, engine="mine.toml").error_tpot.abs() < 0.06).all()
    profile = tomllib.loads(Path("mine.toml").read_text())
    assert (profile["format_version"], profile["fitted_rows"]) == (1, 5)
    median = held_out.error_tpot.abs().median()
    assert profile["left_out_error"]["tpot"] == approx(median, abs=1e-4)


def test_a_row_is_never_scored_by_a_fit_that_saw_it():
    rows = slower_server([1, 4, 16, 64, 128], 1024)
    before = sweep.calibrate(rows, out="a.toml").predicted_tpot
    rows.loc[2, "measured_tpot"] *= 1.1
    after = sweep.calibrate(rows, out="b.toml").predicted_tpot
    assert (after == before).tolist() == [False, False, True, False, False]


def bar(engine, **changes):
    point = POINT | {"batch_size": 24, "engine": engine, "outputs": ["tpot_error"]}
    return sweep.run(point | changes).tpot_error.item()


def test_three_runs_halve_the_error_and_narrow_the_bars_there_alone(cli):
    sweep.calibrate(slower_server([1, 16, 96], 1024), out="mine.toml")
    others = slower_server([4, 40, 64], 2000)
    before, after = (
        sweep.validate(others, engine=e).error_tpot.abs() for e in ("vllm", "mine.toml")
    )
    assert (after < before / 2).all()

    assert bar("mine.toml") < 0.75 * bar("vllm")
    assert bar("mine.toml", model="llama-3.3-70b") == approx(bar("mine.toml"))  # the same shape
    for elsewhere in ({"gpu": "mi300x"}, {"gpu": "gh200"}, {"model": "qwen3-32b"}):
        assert bar("mine.toml", **elsewhere) == approx(bar("vllm", **elsewhere), rel=0.1)
    flags = "--model llama-3.1-70b --gpu h200-sxm --tp 2 --input-tokens 99 --output-tokens 9"
    assert "calibrated on 3 of your own runs" in cli(f"explain {flags} --engine mine.toml").out


def test_runs_on_a_new_gpu_make_it_calibrated_and_carry_over_to_other_models():
    gpus = {"chip": {"base": "h200-sxm", "generation": "next"}}
    rows = slower_server([1, 16, 96], 1024).assign(gpu="chip")
    sweep.calibrate(rows, gpus=gpus, out="mine.toml")
    point = POINT | {"gpu": "chip", "gpus": gpus, "batch_size": 8, "engine": ["vllm", "mine.toml"]}
    found = sweep.run(point, outputs=["evidence"])
    assert found.calibrated.values.tolist() == [False, True]
    assert found.evidence.values.tolist() == [2, 0]

    other = point | {"model": "qwen3-32b"}
    truth = sweep.run(other, gpu="h200-sxm", **SLOWER).tpot[0]
    before, after = abs(sweep.run(other).tpot.values / truth.item() - 1)
    assert after < 0.75 * before


def test_calibrating_again_adds_to_the_same_set_up():
    sweep.calibrate(slower_server([1, 16], 1024), out="first.toml")
    sweep.calibrate(slower_server([64, 96], 1024), engine="first.toml", out="second.toml")
    (setup,) = tomllib.loads(Path("second.toml").read_text())["setups"]
    assert (setup["gpu"], setup["model"], setup["runs"]) == ("h200-sxm", "llama 70.6B", 4)
    assert bar("second.toml") < bar("first.toml")


def test_a_gpu_of_unknown_power_is_calibrated_too():
    rows = slower_server([1, 16, 96], 1024).assign(gpu="chip")
    chip = {
        "flops": {"bf16": 1e15, "fp8": 2e15},
        "memory_bandwidth": 5e12,
        "memory_capacity": 15e10,
    }
    sweep.calibrate(rows, gpus={"chip": chip}, out="mine.toml")
    assert (
        sweep.validate(rows, gpus={"chip": chip}, engine="mine.toml").error_tpot.abs().max() < 0.06
    )


@pytest.mark.filterwarnings("ignore:Calibrating made")  # Each of three rows is far from the others.
@pytest.mark.parametrize("name", ["format-1", "6e35eeb-profile"])
def test_a_released_profile_can_be_updated(name):
    rows = slower_server([1, 16, 96], 1024)
    sweep.calibrate(rows, engine=FIXTURES / f"{name}.toml", out="mine.toml")
    assert sweep.validate(rows, engine="mine.toml").error_tpot.abs().max() < 0.06
    assert 0 < bar("mine.toml") < bar("vllm")


def test_a_pairings_factor_applies_to_its_family_on_its_generation_alone():
    ideal = shipped_profile("ideal")
    halved = ideal.model_copy(
        update={"pairings": {"hopper": {"llama": {"memory_efficiency": 0.5}}}}
    )
    Path("halved.toml").write_text(halved.to_toml())
    found = sweep.run(
        model=["llama-3.1-8b", "qwen3-32b"], gpu=["h200-sxm", "b200"], serving="static",
        engine=["halved.toml", "ideal"], batch_size=1, input_tokens=100, output_tokens=100,
    ).tpot.transpose("engine", "model", "gpu")  # fmt: skip
    assert (found[0] / found[1]).values.ravel() == approx([2, 1, 1, 1], rel=1e-3)
