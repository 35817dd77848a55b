"""What earlier releases stored still opens, whole, and can be plotted, reported and rerun.

The fixtures named `format-1` were written by release 248a08e, and the others by the release in
their name. None is ever regenerated. Each CSV file has the values of the result beside it.
"""

import json
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sweep
from tests.cases import FIXTURES, POINT

RESULTS = {
    "format-1": ({"gpu": 2, "tp": 2, "workload": 2, "wrt": 4}, 23),
    "6e35eeb-result": ({"gpu": 2, "serving": 2, "tp": 2}, 22),
    "6e35eeb-plan": ({"deployment": 256}, 22),
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_opens_whole(name):
    stored = pd.read_csv(FIXTURES / f"{name}.csv")
    with sweep.open(FIXTURES / f"{name}.nc") as result:
        assert (dict(result.sizes), len(result.data_vars)) == RESULTS[name]
        assert result.format_version == 1
        for variable in stored.columns.drop(list(result.dims), errors="ignore"):
            np.testing.assert_allclose(result[variable].values.ravel(), stored[variable], rtol=1e-6)


@pytest.mark.parametrize("name", RESULTS)
@pytest.mark.study
def test_a_result_is_listed_plotted_and_reported(name, cli):
    path = FIXTURES / f"{name}.nc"
    assert "feasible" in cli(f"list '{path}'").out
    assert len(sweep.pareto(path)) >= 1
    assert cli(f"plot '{path}' -o front.png").code == 0
    assert cli(f"report '{path}' -o page.html").code == 0
    assert Path("front.png").stat().st_size and "Expected error" in Path("page.html").read_text()


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_is_rerun_on_the_same_grid(name):
    with sweep.open(FIXTURES / f"{name}.nc") as result:
        again = sweep.run(result)
        assert again.sizes == result.sizes and set(again) == set(result)
        assert (again.status == 0).any() and (again.price == result.price).all()


def test_a_saved_plan_is_planned_again():
    table = sweep.plan(FIXTURES / "6e35eeb-plan.nc")
    assert set(table.gpu) == {"h100-sxm", "b200"}
    assert (table.fleet_request_throughput >= 20).all()


@pytest.mark.parametrize("name", ["format-1", "6e35eeb-profile"])
def test_a_profile_opens_whole(name):
    result = sweep.run(**POINT, engine=FIXTURES / f"{name}.toml")
    (profile,) = json.loads(result.grid)["engines"].values()
    stored = tomllib.loads((FIXTURES / f"{name}.toml").read_text())
    assert stored["constants"].items() <= profile["constants"].items()
    for table in ("left_out_error", "generations"):
        assert profile[table] == stored[table]
    assert result.status.item() == 0


@pytest.mark.parametrize(
    ("model", "gpu", "tp", "released", "tolerance"),
    [
        ("llama-3.1-70b", "h200-sxm", 4, [0.01427, 0.04219], 0.001),
        ("qwen3-30b-a3b", "h100-sxm", 1, [0.00695, 0.03411], 0.1),
        ("gpt-oss-120b", "h200-sxm", 2, [0.00500, 0.02304], 0.1),
        ("deepseek-r1", "b200", 8, [0.01032, 0.04114], 0.15),
    ],
)
def test_retired_constants_keep_about_their_time(model, gpu, tp, released, tolerance):
    """The TPOT at batches of 1 and 64, as release 6e35eeb predicted it with this profile."""
    point = {"model": model, "gpu": gpu, "tp": tp, "input_tokens": 1024, "output_tokens": 256}
    found = sweep.run(point, batch_size=[1, 64], engine=FIXTURES / "6e35eeb-profile.toml")
    assert found.tpot.values == pytest.approx(released, rel=tolerance)
