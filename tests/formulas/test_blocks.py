"""Each kind of block and of message against arithmetic done by hand from the published configs."""

import pytest
from pytest import approx

import sweep
from tests import oracle
from tests.cases import POINT, engine, status

IDEAL = {"engine": "ideal", "serving": "static", "gpu": "b200", "output_tokens": 2}
IDEAL |= {"input_tokens": 9999, "batch_size": 8, "capacity_scale": 20}


def decode(**parameters):
    table = sweep.explain(**IDEAL | parameters)
    return table[table.phase == "decode"].set_index("operation")


def test_the_indexer_scores_every_key():
    step = decode(model="deepseek-v3.2")
    assert step.ops["indexer"] == approx(61 * 8 * 10000 * 2 * 64 * 128, rel=0.01)
    assert step.bytes["indexer"] == approx(61 * 8 * 10000 * (128 + 4), rel=1e-3)


def test_the_state_is_read_and_written_once():
    step = decode(model="qwen3-next-80b-a3b")
    state, convolved = 32 * 128 * 128, 2 * 16 * 128 + 32 * 128
    assert step.ops["state_update"] == approx(36 * 8 * 6 * state)
    assert step.bytes["state_update"] == approx(36 * 8 * 2 * 2 * (state + 4 * convolved), rel=0.03)


def test_a_pipeline_sends_each_token_once_between_stages():
    step = decode(model="llama-3.1-70b", gpu="h100-sxm", tp=8, pp=2)
    assert step.time["pipeline_send"] == approx(4 * 8192 * 2 / 8 / 50e9, rel=1e-4)


@pytest.mark.parametrize(
    ("tp", "seconds_per_byte"),
    [(8, 7 * (1 - (7 / 8) ** 8) / 450e9), (32, 3 * (1 - (3 / 4) ** 8) / 50e9)],
)
def test_a_token_goes_once_to_each_place_that_has_its_experts(tp, seconds_per_byte):
    wide = {"tp": tp, "batch_size": 10 * tp, "expert_parallel": True, "attention_dp": True}
    step = decode(model="deepseek-v3", gpu="h100-sxm", **wide)
    assert step.time["all_to_all"] == approx(58 * 10 * 2 * 7168 * 2 * seconds_per_byte, rel=1e-4)


@pytest.mark.parametrize("batch", [1, 40, 3000])
def test_experts_latent_attention_and_an_engines_terms(batch):
    point = {"engine": engine(**oracle.ENGINE), "gpu": "big", "gpus": oracle.TABLES}
    point |= {"weight_dtype": "bf16"}
    step = decode(model="deepseek-v3", **point, batch_size=batch, input_tokens=99)
    for name, seconds in oracle.deepseek_decode(batch, 100).items():
        assert step.time[name] == approx(seconds, rel=1e-3), name


@pytest.mark.parametrize(("model", "each_layer"), [("minimax-m2.5", 3), ("qwen3-235b-a22b", 2)])
def test_a_norm_over_all_heads_is_one_more_collective(model, each_layer):
    own = engine(collective_latency=1e-5, norm_collectives=1)
    step = decode(model=model, engine=own, tp=2, link_scale=1000)
    layers = sweep.describe(model)["layers"]
    assert step.time["all_reduce"] == approx(layers * each_layer * 1e-5, rel=1e-3)


def test_the_network_is_slower_than_its_rating():
    own = engine(collective_latency=1e-5, network_hops=13, network_efficiency=0.5)
    step = decode(model="llama-3.1-70b", gpu="h100-sxm", engine=own, tp=16)
    sending = 8 * 8192 * 2 * (2 * 7 / 8 / 450e9 + 2 / 16 / 25e9)
    assert step.time["all_reduce"] == approx(160 * (1e-5 * (3 + 13) ** 0.5 + sending), rel=1e-4)


@pytest.mark.parametrize(
    ("model", "constant", "keys"),
    [("deepseek-v3.2", "sparse_head_tile", 2048), ("deepseek-v3", "head_tile", 10000)],
)
@pytest.mark.parametrize(("tp", "heads"), [(1, 128), (8, 64)])
def test_latent_attention_pads_the_heads_that_tp_leaves(model, constant, keys, tp, heads):
    step = decode(model=model, engine=engine(**{constant: 64}), tp=tp)
    assert step.ops["decode_attention"] == approx(61 * 8 * keys * heads * 2 * (576 + 512))


@pytest.mark.parametrize(
    ("constant", "point", "operation", "column"),
    [
        ("blockwise_compute", {"model": "deepseek-v3"}, "experts_up", "compute_time"),
        (
            "widened_memory",
            {"model": "gpt-oss-120b", "gpu": "h200-sxm"},
            "experts_up",
            "memory_time",
        ),
    ],
)
def test_half_the_efficiency_doubles_the_time(constant, point, operation, column):
    slow = decode(**point, engine=engine(**{constant: 0.5}))[column][operation]
    assert slow == approx(2 * decode(**point)[column][operation], rel=1e-4)


def test_a_draft_reads_a_layer_of_the_steps_experts():
    point = {"model": "qwen3-30b-a3b", "draft_tokens": 2}
    step = decode(**point, engine=engine(draft_experts=1))
    read = 128 * (1 - (1 - 8 / 128) ** 24)
    more = step.bytes["drafting"] - decode(**point).bytes["drafting"]
    assert more == approx(2 * read * 3 * 2048 * 768 * 2, rel=1e-3)


def test_context_parallel_stops_copying_a_latent_cache():
    point = IDEAL | {"model": "deepseek-v3", "tp": 8, "kv_dtype": "fp8"}
    held = sweep.run(**point, context_parallel=[False, True]).kv_memory.values
    assert held == approx([8 * 10001 * 61 * 576 / n for n in (1, 8)])


def test_context_parallel_gathers_queries_and_partial_outputs_from_seven_peers():
    step = decode(model="deepseek-v3", gpu="h200-sxm", tp=8, context_parallel=True)
    each_peer = 61 * 8 * 16 * (576 + 512) * 2  # layers, tokens, heads, elements and bytes
    assert step.time["context_gather"] == approx(7 * each_peer / 450e9, rel=1e-4)


def test_the_pipeline_bubble_grows_with_each_doubling_of_the_stages():
    point = {"model": "llama-3.1-70b", "pp": 4}
    stretched = decode(**point, engine=engine(pipeline_bubble=0.2)).time["mlp_up"]
    assert stretched == approx(1.4 * decode(**point).time["mlp_up"], rel=1e-4)


def test_batch_overlap_loses_at_a_small_batch_and_wins_at_a_large_one():
    point = {"model": "deepseek-v3", "gpu": "h200-sxm", "engine": "sglang", "tp": 32}
    point |= {"expert_parallel": True, "attention_dp": True, "serving": "static"}
    tpot = sweep.run(
        **point,
        input_tokens=1000,
        output_tokens=100,
        batch_size=[32, 8192],
        batch_overlap=[False, True],
    ).tpot.values
    assert tpot[0, 1] > tpot[0, 0] and tpot[1, 1] < tpot[1, 0]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"gpu": "mi355x", "engine": "trtllm"}, "unsupported"),
        ({"attention_dp": True, "tp": 2}, "invalid_parallelism"),
        ({"model": "deepseek-r1", "tp": 32, "weight_dtype": "auto"}, "invalid_parallelism"),
        ({"model": "minimax-m2.5", "tp": 8, "weight_dtype": "auto"}, "invalid_parallelism"),
        ({"model": "deepseek-r1", "tp": 72, "expert_parallel": True, "attention_dp": True}, "ok"),
    ],
)
def test_what_an_engine_would_refuse(change, expected):
    assert status(sweep.run(**POINT | change, batch_size=1)) == expected
