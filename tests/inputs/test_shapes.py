"""`architecture`: the sizes of a model as axes."""

import itertools
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from pytest import approx

import sweep
from sweep.execution import compiler
from sweep.grids.definitions import Definitions
from sweep.inputs.models.sources import model_catalog
from tests.cases import status

LOAD = {"gpu": "h200-sxm", "input_tokens": 1024, "output_tokens": 128, "batch_size": 16}
DENSE = LOAD | {"model": "llama-3.1-8b"}
FLAGS = "--model llama-3.1-8b --gpu h200-sxm --input-tokens 1k --output-tokens 128 --batch-size 16"
SIZES = {"num_hidden_layers": [8, 20, 40], "intermediate_size": [4096, 16384]}


def layer_mix(model, **sizes):
    defined = Definitions()
    shape = defined.models[defined.shape(defined.name("model", model), sizes)]
    assert not shape.flaw
    return shape.architecture.layer_mix


def test_the_counts_of_a_dense_shape():
    result = sweep.run(DENSE, architecture=SIZES | {"hidden_size": 2048})
    assert result.tpot.dims == tuple(SIZES) and result.model.item() == "llama-3.1-8b"
    assert result.hidden_size.item() == 2048 and result.num_hidden_layers.dtype == np.int64
    attention = 2 * 2048 * 2048 + 2 * 2048 * 8 * 64  # 32 heads of 64, and 8 KV heads
    layer = attention + 3 * 2048 * result.intermediate_size + 2 * 2048
    total = result.num_hidden_layers * layer + 2 * 128256 * 2048 + 2048
    assert (result.total_params == total).all() and (result.active_params == total).all()


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        ("qwen3-30b-a3b", {"num_experts": [16, 256], "num_key_value_heads": [2, 8]}),
        ("deepseek-v3", {"num_hidden_layers": [2, 12], "num_experts": [64, 128]}),
        ("gemma-3-27b", {"sliding_window": [128, 4096], "tie_word_embeddings": [True, False]}),
        ("mixtral-8x7b", {"num_local_experts": [4, 8], "num_experts_per_tok": [1, 4]}),
    ],
)
def test_a_shape_is_the_model_that_has_its_sizes(model, sizes):
    result = sweep.run(LOAD, model=model, tp=2, architecture=sizes)
    for values in itertools.product(*sizes.values()):
        own = dict(zip(sizes, values, strict=True))
        models = {"own": {"base": model, **own}}
        named, shape = sweep.run(LOAD, model="own", tp=2, models=models), result.sel(own)
        assert status(named) == "ok"
        assert {k: v.item() for k, v in shape.items()} == approx(
            {k: v.item() for k, v in named.items()}, rel=1e-5
        )
        assert shape.active_params == sweep.describe("own", models=models)["active_params"]


def test_every_model_at_its_own_depth_is_itself():
    defined = Definitions()
    for name in model_catalog():
        model = defined.models[defined.name("model", name)]
        depth = len(model.architecture.layers)
        same, deeper, shallower = (
            defined.models[defined.shape(name, {"num_hidden_layers": layers})].describe()
            for layers in (depth, 2 * depth, 5)
        )
        assert same == model.describe(), name
        assert (deeper["layers"], shallower["layers"]) == (2 * depth, 5), name
        assert deeper["layer_mix"].keys() == same["layer_mix"].keys(), name


def test_lists_by_layer_go_on_in_their_period():
    # Kimi K3 has MLA in every fourth layer and in its 93rd, and a dense first layer.
    assert layer_mix("kimi-k3", num_hidden_layers=133) == {
        "latent_attention": 34, "linear_attention": 99, "experts": 132, "dense_mlp": 1,
    }  # fmt: skip
    kinds = ["sliding_attention", "sliding_attention", "full_attention"] * 2
    models = {"own": {"base": "gemma-2-9b", "num_hidden_layers": 6, "layer_types": kinds}}
    defined = Definitions()
    defined.define(models=models)
    shape = defined.models[defined.shape("own", {"num_hidden_layers": 10})]
    assert shape.keys["layer_types"] == (kinds * 2)[:10]


def test_a_key_of_a_nested_table():
    nested, dotted = (
        sweep.run(LOAD, model="kimi-k3", tp=16, architecture=table)
        for table in (
            {"linear_attn_config": {"num_heads": [32, 96]}},
            {"linear_attn_config.num_heads": [32, 96]},
        )
    )
    xr.testing.assert_identical(nested, dotted)
    fewer, own = nested.total_params.values
    assert fewer < own == sweep.describe("kimi-k3")["total_params"]


def test_a_shape_that_cannot_exist_stops_nothing():
    sizes = {"num_key_value_heads": [0, 7, 8], "hidden_size": [4096, 4100]}
    result = sweep.run(DENSE, engine=["vllm", "ideal"], architecture=sizes)
    exists = (result.num_key_value_heads == 8) & (result.hidden_size == 4096)
    assert (result.status == xr.where(exists, 0, 9)).all()
    for name in ("tpot", "weight_memory", "kv_memory", "total_params"):
        assert (result[name].notnull() == exists).all(), name
    point = result.sel(engine="vllm", hidden_size=4096)
    assert point.tpot[2].item() == approx(sweep.run(DENSE).tpot.item())
    sweep.plot.line(result.isel(hidden_size=[1, 0]), "tpot", "engine")
    plt.close("all")
    (note,) = sweep.explain(point.sel(num_key_value_heads=7)).attrs["notes"]
    assert "7 does not divide the 32 attention heads" in note
    with pytest.warns(UserWarning, match="no shape can exist.*more than the 128 experts"):
        sweep.run(LOAD, model="qwen3-30b-a3b", architecture={"num_experts_per_tok": 200})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"num_hiden_layers": 3}, 'Did you mean "num_hidden_layers"'),
        ({"num_experts": [4, 8]}, "num_experts changes nothing in llama-3.1-8b"),
        ({"hidden_size": 4096, "n_embd": 2048}, "n_embd changes nothing"),
        ({"hidden_size": 4096, "Hidden-Size": 2048}, "given twice"),
        ({"hidden_size": [1024, 1024]}, "hidden_size: 1024 is repeated"),
        ({"hidden_size": -1}, "hidden_size: -1 is out of range"),
        ({"hidden_size": 10.5}, "not a whole number"),
        ({"hidden_size": []}, "the list is empty"),
        ({"model_type": "mixtral"}, r"\[models.NAME\]"),
        ({"tp": [1, 2]}, "no key of a config"),
        ({"workload": [1, 2]}, "no key of a config"),
        ({"hidden_size": True}, "expected a whole number"),
        ({"hidden_size": {"min": 8, "max": 16}}, "expected a whole number"),
        ({"hidden_size": range(1, 1000), "vocab_size": range(1, 1000)}, "998,001 shapes"),
        ("wide", "expected a table"),
    ],
)
def test_a_bad_table_is_refused(table, message):
    with pytest.raises(sweep.InputError, match=f"^architecture: .*{message}"):
        sweep.run(DENSE, architecture=table)


def test_a_key_that_only_some_models_have():
    with pytest.warns(UserWarning, match="num_experts changes nothing in llama-3.1-8b"):
        result = sweep.run(
            LOAD, model=["llama-3.1-8b", "qwen3-30b-a3b"], architecture={"num_experts": [32, 64]}
        )
    assert np.sign(result.total_params.diff("num_experts")).values.tolist() == [[0], [1]]
    with pytest.raises(sweep.InputError, match="num_experts changes nothing"):
        sweep.run(result, model="llama-3.1-8b")
    dense = result.sel(model="llama-3.1-8b")
    xr.testing.assert_allclose(sweep.run(dense).tpot, dense.tpot)


def test_a_file_and_flags_give_what_keywords_do(cli):
    expected = sweep.run(DENSE, architecture=SIZES)
    Path("g.toml").write_text(
        '[architecture]\nnum_hidden_layers = [8, 20, 40]\nintermediate_size = ["4k", "16k"]'
    )
    for given in (
        "g.toml",
        "--architecture num_hidden_layers=8,20,40 --architecture intermediate-size=4k:16k:12k",
        "--architecture 'num_hidden_layers=8,20,40 intermediate_size=start=4k,stop=16k,num=2'",
        "--architecture '{num_hidden_layers = [8, 20, 40], intermediate_size = [4096, 16384]}'",
    ):
        assert cli(f"run {FLAGS} {given} -o r.nc").code == 0
        with sweep.open("r.nc") as result:
            xr.testing.assert_equal(result, expected)
    for slip in ("48", "'{num_hidden_layers=16'"):
        assert "expected KEY=VALUES" in cli(f"run {FLAGS} --architecture {slip}").err
    assert (
        "1 point"
        in cli(
            f"run {FLAGS} g.toml --architecture 'num_hidden_layers=none intermediate_size=8k'"
        ).out
    )
    assert "--architecture num_hidden_layers=VALUE" in cli("explain r.nc").err
    assert "architecture: tune is" in cli("tune 'vllm serve x' --architecture hidden_size=8").err


def test_a_saved_result_is_rerun_drawn_and_reported(cli):
    result = sweep.run(DENSE, tp=[1, 2], architecture=SIZES, out="r.nc").load()
    xr.testing.assert_equal(sweep.run("r.nc"), result)
    for part in (result.isel(num_hidden_layers=[2, 0]), result.sel(intermediate_size=4096)):
        xr.testing.assert_allclose(sweep.run(part), part)
    parts = [sweep.run(DENSE, architecture={"num_hidden_layers": n}) for n in (8, 20)]
    joined = xr.concat(parts, "num_hidden_layers", coords="different", compat="equals")
    xr.testing.assert_allclose(sweep.run(joined).tpot, joined.tpot)

    own_depth = sweep.run("r.nc", architecture={"num_hidden_layers": None, "vocab_size": 128256})
    assert own_depth.tpot.dims == ("tp", "intermediate_size")
    assert own_depth.tpot.values[0, 1] > sweep.run(DENSE).tpot.item() > own_depth.tpot.values[0, 0]
    smaller = sweep.run("r.nc", models={"llama-3.1-8b": {"vocab_size": 256}})
    assert (result.total_params - smaller.total_params == 2 * 128000 * 4096).all()
    for line in (
        "plot r.nc heatmap -x num_hidden_layers -y intermediate_size",
        "plot r.nc pareto -x total_params",
        "plot r.nc roofline --select intermediate_size=4k",
        "report r.nc",
        "open r.nc",
    ):
        assert cli(line).code == 0, line


def test_fronts_compare_shapes_only_by_their_size():
    grid = DENSE | {"tp": [1, 2], "architecture": SIZES}
    assert len(sweep.pareto(grid).drop_duplicates(list(SIZES))) == 6
    front = sweep.pareto(grid, minimize="tpot", maximize="total_params")
    rows = sweep.run(grid).to_dataframe().reset_index()
    unbeaten = [
        not ((rows.tpot < row.tpot) & (rows.total_params >= row.total_params)).any()
        for row in rows.itertuples()
    ]
    assert sorted(front.tpot) == approx(sorted(rows.tpot[unbeaten]))
    front.to_csv("front.csv", index=False)
    assert sweep.evaluate("front.csv").tpot.values == approx(front.tpot.values)


def test_a_table_of_shapes():
    expected = sweep.run(DENSE, architecture={"num_hidden_layers": [8, 20, 32, 40]}).tpot.values
    cells = [{"num_hidden_layers": 8}, "num_hidden_layers = 20", "dense", "num_hidden_layers=40"]
    table = sweep.evaluate(pd.DataFrame({"architecture": cells}), **DENSE)
    assert table.tpot.values == approx(expected)
    table.to_csv("t.csv", index=False)
    assert sweep.evaluate("t.csv").tpot.values == approx(expected)
    for_all = sweep.evaluate([DENSE], architecture={"num_hidden_layers": 8})
    assert sweep.evaluate(for_all).tpot.item() == approx(expected[0])
    with pytest.warns(UserWarning, match="num_hidden_layers differs from the model's own"):
        noted = sweep.evaluate([DENSE | {"num_hidden_layers": 8}])
    assert noted.tpot.item() == approx(expected[2])


@pytest.mark.parametrize(
    "cell",
    [
        "num-hidden-layers=16",
        "{num_hidden_layers=16}",
        "num_hidden_layers: 16",
        "{'num_hidden_layers': 16}",
    ],
)
def test_a_cell_as_people_write_it(cell):
    assert sweep.evaluate([DENSE | {"Architecture": cell}]).num_hidden_layers.item() == 16


@pytest.mark.parametrize("cell", ["num_hidden_layers=16,32", "hidden_size=-16", [1, 2]])
def test_a_bad_cell_is_refused(cell):
    with pytest.raises(sweep.InputError, match=r"row 0: architecture: "):
        sweep.evaluate([DENSE | {"architecture": cell}])


def test_a_results_table_keeps_keys_that_other_keys_bring_into_play():
    sizes = {"use_sliding_window": True, "sliding_window": [128, 512], "max_window_layers": 0}
    result = sweep.run(LOAD, model="qwen3-8b", architecture=sizes)
    assert result.tpot[0] < result.tpot[1]
    table = sweep.evaluate(result.to_dataframe().reset_index())
    assert table.tpot.values == approx(result.tpot.values)


def test_added_layers_are_quantised_as_those_that_they_copy():
    left_out = [f"model.layers.{layer}.self_attn" for layer in range(32)]
    quantization = {"quant_method": "fp8", "ignored_layers": left_out}
    models = {"own": {"base": "llama-3.1-8b", "quantization_config": quantization}}
    sizes = {"num_hidden_layers": [16, 32, 48]}
    result = sweep.run(LOAD, model="own", models=models, architecture=sizes)
    first, second = result.weight_memory.diff("num_hidden_layers").values
    assert second == approx(first, rel=1e-4)


def test_a_shape_can_be_calibrated():
    shape, sizes = {"num_hidden_layers": 16}, {"num_hidden_layers": [8, 16, 24]}
    runs = sweep.evaluate([DENSE | {"batch_size": n} for n in (1, 8, 64)], architecture=shape)
    measured = runs[list(DENSE)].assign(measured_tpot=runs.tpot * 1.5)
    sweep.calibrate(measured, architecture=shape, out="own.toml")
    result = sweep.run(DENSE, engine=["vllm", "own.toml"], architecture=sizes)
    ratios = (result.tpot[1] / result.tpot[0]).values
    assert ratios[1] == approx(1.5, rel=0.1) and ratios.argmax() == 1


def test_the_name_of_a_shape_is_checked():
    assert sweep.describe("llama-3.1-8b (num_hidden_layers=8)")["layers"] == 8
    for sizes, message in (("num_hiden_layers=8", "no key"), ("num_key_value_heads=7", "exist")):
        with pytest.raises(sweep.InputError, match=message):
            sweep.describe(f"llama-3.1-8b ({sizes})")


def test_a_plan_for_each_shape():
    sizes = {"num_hidden_layers": [16, 48]}
    table = sweep.plan(model="llama-3.1-8b", gpu="h100-sxm", engine="vllm", architecture=sizes)
    shallow, deep = table.groupby("num_hidden_layers").cost_per_million_tokens.min()
    assert 2 < deep / shallow < 4 and set(table.model) == {"llama-3.1-8b"}
    assert sweep.evaluate(table).tpot.values == approx(table.tpot.values, rel=1e-4)
    command = sweep.explain(DENSE, architecture={"num_hidden_layers": 16}).attrs["command"]
    assert "${MODEL:?}" in command and "meta-llama" not in command


def test_many_shapes_compile_once(monkeypatch):
    signatures, call = set(), compiler.call

    def noting(*arguments, **static):
        signatures.add(static["signature"])
        return call(*arguments, **static)

    monkeypatch.setattr(compiler, "call", noting)
    sizes = {"num_hidden_layers": range(8, 48), "num_key_value_heads": [1, 2, 3, 8]}
    grid = DENSE | {"batch_size": range(1, 101), "input_tokens": range(100, 8100, 100)}
    result = sweep.run(grid, architecture=sizes, outputs=["tpot"])
    some = result.isel(batch_size=[0, 50], input_tokens=[3], num_hidden_layers=[0, 39])
    assert len(signatures) == 1
    xr.testing.assert_allclose(sweep.run(some), some, rtol=1e-4)
