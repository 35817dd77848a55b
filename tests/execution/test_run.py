import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import sweep
from sweep.execution import tiling
from tests.cases import LLAMA, MODELS, POINT

SMALL = POINT | {"gpu": ["h200-sxm", "mi300a"], "tp": [1, 2, 3], "tpot_limit": ["30 ms", "none"]}
LARGE = LLAMA | {
    "input_tokens": list(range(100, 4000, 100)),
    "gpu": ["h100-sxm", "b200", "mi300x"],
    "batch_size": list(range(1, 212)),
    "tp": [1, 2, 8],
    "output_tokens": list(range(10, 200, 10)),
    "outputs": ["ttft", "tpot", "throughput"],
}


@pytest.fixture
def compilations():
    events = []

    def listen(event, seconds, **_):
        events.extend([event] * ("compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_lists_are_dimensions_in_the_order_given():
    result = sweep.run(tp=[1], **POINT, batch_size=[4, 2], sensitivities=True)
    assert result.tpot.dims == ("tp", "batch_size")
    assert result.tpot_sensitivity.dims == ("tp", "batch_size", "wrt")
    assert result.batch_size.values.tolist() == [4, 2]
    assert (result.input_tokens.dims, result.input_tokens.dtype) == ((), np.int64)
    assert (result.tpot.dtype, result.tpot.units, result.status.dtype) == ("float32", "s", "int8")


def test_what_follows_from_a_name_lies_along_it():
    workloads = {"chat": {"input_tokens": 900, "tpot_limit": "30 ms"}, "plain": {}}
    result = sweep.run(**POINT | {"gpu": ["h200-sxm", "mi300a"]}, workloads=workloads)
    assert result.input_tokens.to_series().to_dict() == {"chat": 900, "plain": 1024}
    assert result.tpot_limit.values.tolist() == [0.03, np.inf]
    assert result.price.dims == ("gpu",)
    assert result.cost_per_million_tokens.sel(gpu="mi300a").isnull().all()


def test_keywords_override_the_grid():
    assert sweep.run(SMALL, tp=2, outputs=["tpot"]).identical(
        sweep.run(SMALL | {"tp": 2, "outputs": "tpot"})
    )
    assert set(sweep.run(SMALL, outputs=["tpot"])) == {"tpot", "status"}


@pytest.mark.parametrize("grid", [POINT, SMALL | {"sensitivities": True, "title": "Ünï <b>"}])
@pytest.mark.parametrize("compress", [False, True])
def test_a_file_holds_what_memory_does(grid, compress):
    expected = sweep.run(grid)
    with sweep.run(grid, out="new/r.nc", compress=compress) as lazy:
        assert lazy.tpot.chunks or not lazy.tpot.ndim
        xr.testing.assert_identical(lazy.compute(), expected)
    with xr.open_dataset("new/r.nc") as plain:
        xr.testing.assert_identical(plain.load(), expected)
        assert plain.status.dtype == np.int8
    assert [path.name for path in Path("new").iterdir()] == ["r.nc"]


def test_blocks_agree_with_single_points_whatever_the_order():
    result = sweep.run(LARGE)
    assert result.status.size > 2 * tiling.BLOCK_POINTS
    random = np.random.default_rng(0)
    picks = {d: xr.DataArray(random.integers(n, size=500)) for d, n in result.sizes.items()}
    sample = result.isel(picks).to_dataframe()
    rows = sweep.evaluate(sample[list(result.sizes)], **LLAMA)
    np.testing.assert_array_equal(rows.status, sample.status)
    np.testing.assert_allclose(rows[LARGE["outputs"]], sample[LARGE["outputs"]], rtol=2e-5)
    with sweep.run(dict(reversed(LARGE.items())), out="r.nc") as turned:
        xr.testing.assert_allclose(turned.transpose(*result.status.dims), result, rtol=2e-5)


@pytest.mark.parametrize(
    "change",
    [{"model": "nemotron-h-56b"}, {"model": ["deepseek-v4-flash", *MODELS], "draft_tokens": 2}],
    ids=str,
)
@pytest.mark.study
def test_a_large_grid_with_only_its_own_blocks_gives_what_a_small_one_does(change):
    grid = LARGE | change | {"tp": [2, 4, 8]}
    part = {"input_tokens": 3900, "output_tokens": 50}
    xr.testing.assert_allclose(sweep.run(grid).sel(part), sweep.run(grid | part), rtol=2e-5)


@pytest.mark.study
def test_unrolled_sensitivities_agree_with_those_of_small_grids():
    large = sweep.run(LARGE, sensitivities=True, output_tokens=[10, 90])
    small = sweep.run(LARGE, sensitivities=True, output_tokens=90, input_tokens=1000)
    assert large.status.size > tiling.FLAT_UP_TO > small.status.size
    part = large.sel(output_tokens=90, input_tokens=1000)
    xr.testing.assert_allclose(part, small, atol=1e-4)


def test_new_names_and_values_compile_nothing(compilations):
    models = {"model": ["qwen3-30b-a3b", "llama-3.1-8b", "qwen3-8b"]}
    sweep.run(LARGE | models | {"gpu": "b200"})
    sweep.run(SMALL | models)
    jax.jit(lambda x: x + 1)(1)
    assert compilations
    compilations.clear()
    other = {
        "gpu": "mi300x",
        "model": ["deepseek-v3", "mistral-7b", "glm-4.5"],
        "tp": [2, 4, 16],
        "engine": "trtllm",
    }
    sweep.run(LARGE | other | {"weight_dtype": "nvfp4", "pp": 2, "expert_parallel": True})
    sweep.run(SMALL | other)
    assert not compilations


def test_a_result_serves_as_a_grid_with_the_figures_it_recorded():
    gpus = {"mine": {"base": "b200", "price": 2}}
    sweep.run(SMALL, gpu=["mine"], gpus=gpus, out="r.nc").close()
    with sweep.open("r.nc") as saved:
        xr.testing.assert_identical(sweep.run("r.nc"), saved.compute())
        assert json.loads(saved.grid)["gpus"]["mine"]["memory_bandwidth"] == 7.7e12
    assert sweep.run("r.nc", tp=8).gpu_count.max() == 8


def test_evaluate_keeps_rows_and_fills_empty_cells():
    table = pd.DataFrame({"note": ["a", "b"], "tp": [None, 2], "batch_size": [8, None]}, [7, 3])
    rows = sweep.evaluate(table, **POINT)
    assert (list(rows.index), list(rows.note), list(rows.gpu_count)) == ([7, 3], ["a", "b"], [1, 2])
    assert rows.concurrency[3] == sweep.run(**POINT, tp=2).concurrency.item()


@pytest.mark.parametrize(("out", "words"), [(None, "of memory is free"), ("r.nc", "disk is free")])
def test_a_result_that_cannot_fit_is_refused(out, words):
    huge = dict.fromkeys(["batch_size", "input_tokens", "output_tokens"], range(1, 10000))
    with pytest.raises(sweep.InputError, match=f"TB.*{words}.*`out`.*`outputs`.*`pareto`"):
        sweep.run(POINT | huge, out=out)
    assert not list(Path().iterdir())


def test_other_files_are_refused():
    Path("text.nc").write_text("hello")
    xr.Dataset({"a": 1}).to_netcdf("other.nc")
    sweep.run(POINT).assign_attrs(format_version=2).to_netcdf("later.nc")
    expected = {
        "text": "not a netCDF",
        "other": "not a result",
        "later": "Upgrade",
        "no": "no such",
    }
    for name, message in expected.items():
        with pytest.raises(sweep.InputError, match=f"{name}.nc: .*{message}"):
            sweep.open(f"{name}.nc")


def test_an_emptied_result_is_no_grid():
    with pytest.raises(sweep.InputError, match="gpu: no value is left"):
        sweep.run(sweep.run(SMALL).isel(gpu=[]))
