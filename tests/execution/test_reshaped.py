"""Results that xarray has cut or joined, and the host that `sweep` runs in."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import sweep
from tests.cases import POINT

GRID = POINT | {"tp": [2, 4], "batch_size": [4, 32]}
OTHERS = {"model": "llama-3.1-8b", "gpu": "b200", "input_tokens": 300, "weight_dtype": "bf16"}


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(list(OTHERS)), st.permutations(range(3)), st.tuples(*[st.integers(0, 1)] * 3)
)
def test_run_evaluate_and_explain_agree_after_xarray(name, order, at):
    parts = [sweep.run(**GRID | {name: [value]}) for value in (GRID[name], OTHERS[name])]
    joined = xr.concat(parts, name, data_vars="all", coords="different", compat="equals")
    joined = joined.transpose(*(joined.tpot.dims[n] for n in order))
    again = sweep.run(joined).tpot.transpose(*joined.tpot.dims)
    assert again.values == approx(joined.tpot.values, rel=1e-4)
    point = joined.isel(dict(zip(joined.tpot.dims, at, strict=True)))
    assert sweep.explain(point).attrs["tpot"] == approx(point.tpot.item(), rel=1e-4)
    row = POINT | {key: point[key].item() for key in (name, "tp", "batch_size")}
    assert sweep.evaluate([row]).tpot[0] == approx(point.tpot.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("cut", "lost"),
    [
        (lambda r: r.sel(tp=2, drop=True), "tp"),
        (lambda r: r.min("batch_size", keep_attrs=True), "batch_size"),
    ],
)
def test_the_error_says_what_a_result_lacks(cut, lost, cli):
    cut(sweep.run(**GRID)).to_netcdf("cut.nc")
    outcome = cli("report cut.nc")
    assert outcome.code == 2 and lost in outcome.err


def test_selections_intersect():
    result = sweep.run(**GRID | {"gpu": ["h100-sxm", "b200"]})
    assert set(sweep.pareto(result, select={"gpu": "h100-sxm", "calibrated": True}).gpu) == {
        "h100-sxm"
    }


def test_threads_write_their_own_files():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: sweep.run(**GRID, out=f"{n}.nc").load(), range(8)))
    for result in results:
        xr.testing.assert_identical(result, results[0])


def test_the_hosts_settings_are_left_alone():
    before = dict(jax.config.values)
    single = sweep.explain(**POINT, tpot_limit=0.03).time.sum()
    assert dict(jax.config.values) == before
    with jax.enable_x64():
        assert sweep.explain(**POINT, tpot_limit=0.03).time.sum() == approx(single, rel=1e-4)


def test_overwriting_keeps_the_mode_and_a_link_loop_is_refused():
    sweep.run(**GRID, out="own.nc").close()
    Path("own.nc").chmod(0o600)
    sweep.run(**GRID, out="own.nc").close()
    assert Path("own.nc").stat().st_mode & 0o777 == 0o600
    os.symlink("loop.nc", "loop.nc")
    with pytest.raises(sweep.InputError, match=r"loop\.nc"):
        sweep.run(**GRID, out="loop.nc")


def joined(along="gpu", **second):
    parts = [sweep.run(**GRID | change) for change in ({}, {along: OTHERS[along]} | second)]
    return xr.concat(parts, along, data_vars="all", coords="different", compat="equals")


@pytest.mark.parametrize("own", [{"price": 9}, {"gpus": {"b200": {"price": 1}}}])
def test_a_joined_part_keeps_its_price(own):
    both = joined(**own)
    again = sweep.run(both).cost_per_million_tokens.transpose(*both.tpot.dims)
    assert again.values == approx(both.cost_per_million_tokens.values, rel=1e-4)


def test_a_joined_part_with_its_own_definition_is_not_rerun_with_the_catalogs():
    both = joined("model", models={"llama-3.1-8b": {"num_hidden_layers": 8}})
    with pytest.raises(sweep.InputError, match="own file"):
        sweep.run(both)


def test_a_setting_of_one_joined_part_does_not_pass_to_the_other():
    parts = [sweep.run(**GRID), sweep.run(**GRID | {"gpu": "b200"}, max_batched_tokens=256)]
    both = xr.concat(parts, "gpu", data_vars="all", coords="minimal", compat="override")
    with pytest.raises(sweep.InputError, match="own file"):
        sweep.run(both.sel(gpu="h200-sxm"))
