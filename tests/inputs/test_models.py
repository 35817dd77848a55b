import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pandas as pd
import pytest
from pytest import approx

import sweep
from sweep.inputs.models.sources import catalog_name, model_catalog
from tests.cases import FIXTURES, read_zeroed

ONE = {"gpu": "b200", "engine": "ideal", "serving": "static", "batch_size": 1, "output_tokens": 1}
TINY = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 4,
    "vocab_size": 1000,
}
ATTENTION, MLP = 4 * 256 * (2 * 256 + 2 * 64), 4 * 3 * 256 * 1024
REST = 2 * 1000 * 256 + 9 * 256


def saved(config, name="config.json"):
    Path(name).write_text(json.dumps(config))
    return name


def weights(model, **parameters):
    return sweep.run(**ONE, model=model, input_tokens=8, **parameters).weight_memory.item()


@pytest.fixture
def counts(reference):
    return read_zeroed(reference / "model_counts.csv")


def test_parameter_counts_match_transformers(reference, counts):
    assert len(counts) >= 44
    for row in counts.itertuples():
        model = sweep.describe(reference / "configs" / row.file)
        assert model["total_params"] == approx(row.total_params, rel=0.005), row.file
        assert model["active_params"] == approx(row.active_params, rel=0.005), row.file


@pytest.mark.parametrize(
    ("folder", "billions"),
    [
        ("CohereLabs--North-Mini-Code-1.0", 30.48),
        ("LiquidAI--LFM2.5-8B-A1B", 8.47),
        ("Qwen--Qwen3.8-Flash-Next", 180.00),
        ("inclusionAI--Ling-3.0-flash", 127.49),
        ("meta-models--Muse-Glimmer-30B", 30 - 1.93),  # Less its vision tower.
        ("nvidia--Llama-3_3-Nemotron-Super-49B-v1", 49.87),
    ],
)
def test_newer_families_have_their_published_size(reference, folder, billions):
    model = sweep.describe(reference / "new_configs" / folder)
    assert model["total_params"] == approx(billions * 1e9, rel=0.03)


def test_cache_sizes_are_exact(reference, counts):
    for row in counts[counts.model_type != "deepseek_v4"].itertuples():
        model = sweep.describe(reference / "configs" / row.file)
        full = row.full_layers * (row.kv_elems_full + row.indexer_elems)
        windowed = (row.sliding_layers + row.chunked_layers) * row.kv_elems_windowed
        state = row.linear_layers * (row.linear_state_elems + row.linear_conv_elems)
        assert model["kv_elements_per_token"] == full, row.file
        assert model["windowed_kv_elements_per_token"] == windowed, row.file
        assert model["window"] == (row.window if windowed else 0), row.file
        assert model["state_elements"] == state, row.file


def test_the_catalog_equals_the_published_configs(reference, counts):
    matched = 0
    for file in counts.file:
        if name := catalog_name(file.removesuffix(".json").replace("--", "/")):
            published, matched = sweep.describe(reference / "configs" / file), matched + 1
            assert sweep.describe(name) | {"name": ""} == published | {"name": ""}
    assert matched >= 25
    for table in ("measurements.csv", "measurements-2026.csv"):
        assert set(pd.read_csv(reference / table).model) <= set(model_catalog())


def test_quantisation_beside_the_config(reference):
    folder = reference / "quantized" / "nvidia--Llama-3.1-70B-Instruct-FP8"
    tables = 2 * 128256 * 8192
    result = sweep.run(**ONE, model=folder, input_tokens=999)
    assert result.weight_memory.item() == approx(70_553_706_496 + tables, rel=1e-4)
    assert result.kv_memory.item() == 163840 * 1000
    # Its attention is left in 16 bits, so it is far larger than 31 billion weights of 4.5 bits.
    assert weights(reference / "quantized" / "nvidia--Gemma-4-31B-IT-NVFP4") > 28e9


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": -1}


def group(target, bits):
    return {"targets": [target], "weights": {"type": "int", "num_bits": bits}}


@pytest.mark.parametrize(
    ("quantization", "attention", "mlp"),
    [
        (None, 2, 2),
        ({"quant_method": "fp8", "weight_block_size": [16, 16]}, 1 + 4 / 256, 1 + 4 / 256),
        ({"quant_method": "fp8", "ignored_layers": ["model.layers.0.mlp"]}, 1, 1.25),
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, 0.5 + 2.5 / 32, 0.5 + 2.5 / 32),
        ({"quant_algo": "NVFP4", "exclude_modules": ["*self_attn*"]}, 2, 0.5 + 1 / 16),
        (
            {"quant_method": "gptq", "bits": 8, "group_size": -1, "dynamic": {"-:.*attn.*": {}}},
            2,
            1,
        ),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, 0.5, 1),
        (GPTQ | {"quant_method": "auto-round", "extra_config": {"mlp": {"bits": 16}}}, 0.5, 2),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn"]]}, 0.5, 2),
        ({"config_groups": {"a": group("Linear", 8), "b": group("re:.*mlp.*", 4)}}, 1, 0.5),
        ({"quant_algo": None, "kv_cache_quant_algo": "FP8"}, 2, 2),
        ({"quant_method": "mxfp4", "ignore": ["re:.*mlp.*"]}, 0.5 + 1 / 32, 2),
    ],
)
def test_bytes_of_quantised_weights(quantization, attention, mlp):
    model = saved(TINY | {"quantization_config": quantization})
    assert weights(model) == approx(ATTENTION * attention + MLP * mlp + REST * 2)


def test_own_models_amend_a_base_or_stand_alone():
    models = {"tiny": TINY, "deep": {"base": "tiny", "num_hidden_layers": 8}}
    assert sweep.describe("tiny", models=models)["total_params"] == ATTENTION + MLP + REST
    assert sweep.describe("deep", models=models)["kv_elements_per_token"] == 8 * 2 * 64


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "rwkv"}, r'family "rwkv" is not known.*\[models.NAME\]'),
        ({"intermediate_size": None}, r"intermediate_size is missing.*\[models.NAME\]"),
        ({"num_key_value_heads": 3}, "does not divide"),
        ({"hidden_size": -1}, "hidden_size: -1 is out of range"),
        ({"num_hidden_layers": 10**9}, "over the limit"),
    ],
)
def test_bad_configs(change, message):
    with pytest.raises(sweep.InputError, match=f"config.json: .*{message}"):
        sweep.describe(saved(TINY | change))


def test_a_misspelt_size_is_not_ignored():
    with pytest.raises(sweep.InputError, match='Did you mean "hidden_size"'):
        sweep.describe("mine", models={"mine": {"base": "qwen3-8b", "hiden_size": 1}})


def test_a_catalog_hub_id_needs_no_network(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    assert sweep.describe("Qwen/Qwen3-32B")["total_params"] == approx(32.76e9, rel=1e-3)


def test_the_hub_is_asked_for_configs_alone(monkeypatch):
    asked = []

    def download(hub_id, name, **_):
        asked.append(name)
        if name != "config.json":
            raise huggingface_hub.errors.EntryNotFoundError("none")
        return saved(TINY)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert sweep.describe("someone/tiny")["layers"] == 4
    assert asked == ["config.json", "hf_quant_config.json"]


def test_a_gated_model_says_so(monkeypatch):
    def download(*_):
        response = SimpleNamespace(headers={}, request=None)
        raise huggingface_hub.errors.GatedRepoError("gated", response=response)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(sweep.InputError, match=r"is gated.*HF_TOKEN"):
        sweep.describe("someone/secret")


def test_a_refused_file_is_not_taken_for_a_missing_one(monkeypatch):
    def download(hub_id, name, **_):
        if name == "config.json":
            return saved(TINY)
        response = SimpleNamespace(headers={}, request=None, status_code=403)
        raise huggingface_hub.errors.HfHubHTTPError("403 Forbidden", response=response)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(sweep.InputError, match=r"hf_quant_config\.json could not be fetched"):
        sweep.describe("someone/tiny")


def test_offline_says_so():
    command = [sys.executable, "-m", "sweep", "list", "models", "someone/tiny"]
    done = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True)
    assert done.returncode == 2 and b"offline" in done.stderr and b"Traceback" not in done.stderr


def test_quantised_logits_and_mlx_configs():
    def size(**keys):
        return weights(saved(TINY | {"tie_word_embeddings": False} | keys))

    gptq = {"quant_method": "gptq", "bits": 8, "group_size": -1}
    plain = size(quantization_config=gptq)
    logits = TINY["vocab_size"] * TINY["hidden_size"]
    assert size(quantization_config=gptq | {"lm_head": True}) == plain - logits
    assert size(quantization={"bits": 8, "group_size": -1}) == plain


def test_sizes_without_a_default_are_asked_for():
    with pytest.raises(sweep.InputError, match="bits is missing"):
        weights(saved(TINY | {"quantization_config": {"quant_method": "gptq"}}))
    mine = {"base": "qwen3-next-80b-a3b", "shared_expert_intermediate_size": None}
    with pytest.raises(sweep.InputError, match="shared_expert_intermediate_size is missing"):
        sweep.describe("mine", models={"mine": mine})


BUILT = json.loads((FIXTURES / "transformers-counts.json").read_text())


@pytest.mark.parametrize("name", BUILT["built"])
def test_members_of_a_family_match_transformers(name):
    config, expected = (BUILT["built"][name][key] for key in ("config", "total_params"))
    assert sweep.describe(saved(config))["total_params"] == approx(expected, rel=0.005)


def test_recent_configs_match_transformers(reference):
    for name, expected in BUILT["published"].items():
        found = sweep.describe(reference / "more_configs" / name)["total_params"]
        assert found == approx(expected, rel=0.005), name


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("nvidia--Gemma-4-26B-A4B-NVFP4", 17, 18.5), ("nvidia--Qwen3.6-27B-NVFP4", 19.8, 20.4)],
)
def test_published_sizes_of_quantised_checkpoints(reference, name, low, high):
    config = json.loads((reference / "more_configs" / name / "config.json").read_text())
    config.pop("vision_config")
    for beside in (reference / "more_configs" / name).glob("hf_quant_config.json"):
        saved(json.loads(beside.read_text()), beside.name)
    assert low < weights(saved(config)) / 1e9 < high


def test_index_keys_stay_8_bit(reference):
    model = reference / "more_configs" / "zai-org--GLM-5.1-FP8"
    held = sweep.run(**ONE, model=model, kv_dtype="bf16", input_tokens=999).kv_memory.item()
    assert held == approx(1000 * 78 * (576 * 2 + 128 + 4))


@pytest.mark.parametrize("order", [1, -1])
def test_a_chain_of_bases_works_in_any_order(order):
    chain = [
        ("half", {"base": "llama-3.1-8b", "num_hidden_layers": 16}),
        ("narrow", {"base": "half", "num_key_value_heads": 2}),
    ]
    point = {"gpu": "h100-sxm", "input_tokens": 99, "output_tokens": 1, "batch_size": 1}
    result = sweep.run(**point, model="narrow", models=dict(chain[::order]), serving="static")
    assert result.kv_memory == 100 * 16 * 2 * 2 * 128 * 2


@pytest.mark.parametrize(
    ("base", "key", "usual", "value"),
    [
        ("mixtral-8x7b", "moe_top_k", "num_experts_per_tok", 4),
        ("llama-3.1-8b", "n_embed", "hidden_size", 2048),
    ],
)
def test_any_name_of_a_size_takes_the_place_of_the_inherited_one(base, key, usual, value):
    models = {name: {"base": base, name: value} for name in (key, usual)}
    tpot = sweep.run(ONE, model=[key, usual, base], models=models, input_tokens=9).tpot.values
    assert tpot[0] == tpot[1] != tpot[2]


def test_a_depth_that_the_pattern_of_layers_contradicts_is_refused():
    models = {"short": {"base": "nemotron-h-56b", "num_hidden_layers": 10}}
    with pytest.raises(sweep.InputError, match="pattern of layers has 118"):
        sweep.run(ONE, model="short", models=models, input_tokens=9)
