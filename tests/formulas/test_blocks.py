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
    attention = step.loc["decode_attention"]
    assert attention.ops == approx(61 * 8 * keys * 128 / tp * 2 * (576 + 512))
    assert attention.padding_time / attention.compute_time == approx(heads * tp / 128 - 1, abs=1e-5)


def test_context_parallel_gives_each_gpu_all_heads_and_so_no_padding():
    step = decode(model="deepseek-v3", engine=engine(head_tile=64), tp=8, context_parallel=True)
    assert step.padding_time["decode_attention"] == 0


def test_padding_does_not_make_a_lone_sequence_compute_bound():
    point = {"model": "deepseek-v3", "engine": engine(head_tile=128), "tp": 8, "batch_size": 1}
    point |= {"gpu": "h20"}
    attention = decode(**point).loc["decode_attention"]
    assert attention.padding_time > attention.memory_time and attention.bound == "memory"
    assert sweep.run(IDEAL | point).decode_compute_share == 0


def test_a_lone_sequence_leaves_attention_partly_idle():
    lost = decode(model="llama-3.1-8b", engine=engine(attention_tail=2)).memory_time
    whole = decode(model="llama-3.1-8b").memory_time
    assert lost["decode_attention"] / whole["decode_attention"] == approx(10 / 8, rel=1e-3)


def test_a_step_with_a_prompt_waits_for_the_cpu():
    point = IDEAL | {"model": "llama-3.1-8b", "engine": engine(host_launch_time=1e-4)}
    short, long = (sweep.explain(point, input_tokens=n) for n in (10, 9999))
    assert short.attrs["ttft"] == approx(32 * (6 + 4) * 1e-4)  # layers, and the kernels of each
    assert short.time[short.phase == "prefill"].sum() == approx(short.attrs["ttft"])
    assert "waiting_for_cpu" not in [*long.operation, *short.operation[short.phase == "decode"]]


def test_half_the_efficiency_doubles_the_time():
    slow = decode(model="deepseek-v3", engine=engine(blockwise_compute=0.5)).compute_time
    assert slow["experts_up"] == approx(2 * decode(model="deepseek-v3").compute_time["experts_up"])


@pytest.mark.parametrize(("gpu", "dequantized"), [("h200-sxm", 1), ("b200", 0)])
def test_4_bit_weights_are_dequantised_on_a_gpu_without_units_for_them(gpu, dequantized):
    point = {"model": "llama-3.1-8b", "weight_dtype": "nvfp4", "gpu": gpu}
    step = decode(**point, engine=engine(dequantize_time=1e-13))
    width = 0.5 + 1 / 16  # with a scale for each 16
    expected = dequantized * 32 * 4096 * 14336 * 1e-13 * 2 * (1 - width)
    assert step.padding_time["mlp_down"] == approx(expected, rel=1e-3)


def test_each_draft_reads_one_layer_with_its_cache_and_the_experts_of_one_token_each():
    step = decode(model="qwen3-30b-a3b", draft_tokens=2)
    projections = 2048 * 128 * (2 * 32 + 2 * 4)
    experts = 128 * (1 - (1 - 8 / 128) ** 8) * 3 * 2048 * 768
    cache = 8 * 10000 * 2 * 4 * 128
    assert step.bytes["drafting"] == approx(2 * (projections + experts + cache) * 2, rel=1e-3)


@pytest.mark.parametrize("serving", ["static", "continuous", "disaggregated"])
def test_the_rows_of_a_speculating_step_add_up(serving):
    point = POINT | {"model": "qwen3-30b-a3b", "draft_tokens": 3, "acceptance_rate": 0.5}
    table = sweep.explain(point, serving=serving, batch_size=1)
    assert "drafting" not in table.operation[table.phase == "prefill"].tolist()
    assert table.time[table.phase == "decode"].sum() == approx(
        table.attrs["tpot"] * 1.875, rel=1e-3
    )


def test_dspark_launches_all_its_drafts_at_once(reference):
    point = {"model": reference / "run_configs/DeepSeek-V4.1-Flash", "draft_tokens": 5}
    assert decode(**point, engine=engine(draft_overhead=1e-3)).time["engine_overhead"] == approx(
        1e-3
    )
    for name, flag in (("vllm", '"method": "dspark"'), ("sglang", "algorithm DSPARK")):
        assert flag in sweep.explain(IDEAL | point, engine=name, tp=4).attrs["command"]


def test_indexers_after_the_one_that_proposes_score_its_candidates_alone(reference):
    step = decode(model=reference / "run_configs/DeepSeek-V4.1-Flash", input_tokens=99999)
    keys = 3 * 100000 / 2 + 100000 + 4 * 2048 * 8
    assert step.ops["indexer"] == approx(8 * keys * 2 * 32 * 128, rel=1e-3)


def test_a_hybrid_keeps_a_state_for_each_draft():
    point = IDEAL | {"model": "qwen3-next-80b-a3b", "batch_size": 1}
    one, three = sweep.run(point, draft_tokens=[1, 3]).kv_memory.values
    state = 36 * 2 * (32 * 128 * 128 + 3 * (2 * 16 * 128 + 32 * 128))
    assert three - one == approx(2 * state * 49 / 48, rel=0.02)  # The draft head is a 49th layer.


def test_context_parallel_stops_copying_a_latent_cache():
    point = IDEAL | {"model": "deepseek-v3", "tp": 8, "kv_dtype": "fp8"}
    held = sweep.run(**point, context_parallel=[False, True]).kv_memory.values
    assert held == approx([8 * 10001 * 61 * 576 / n for n in (1, 8)])


def test_context_parallel_gathers_queries_and_partial_outputs_from_seven_peers():
    step = decode(model="deepseek-v3", gpu="h200-sxm", tp=8, context_parallel=True)
    each_peer = 61 * 8 * 16 * (576 + 512) * 2  # layers, tokens, heads, elements and bytes
    assert step.time["context_gather"] == approx(7 * each_peer / 450e9, rel=1e-4)


def test_each_collective_of_context_parallelism_has_half_an_all_reduces_latency():
    point = {"model": "deepseek-v3", "gpu": "h200-sxm", "tp": 8, "context_parallel": True}
    quick, slow = (decode(**point, engine=engine(collective_latency=s)).time for s in (1e-6, 9e-6))
    added = slow - quick
    assert added["context_gather"] / added["all_reduce"] == approx(3 / 2 / 2, rel=1e-3)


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
