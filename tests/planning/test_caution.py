"""What a plan admits, which deployment leads, and how sure it says it is."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import sweep
from sweep.planning.odds import Odds
from sweep.planning.searched import SEARCHED
from sweep.results.ranking import ranked

QWEN = {"model": "qwen3-32b", "input_tokens": 1024, "output_tokens": 256}
PLAIN = {"engine": "vllm", "serving": "continuous", "pp": 1, "max_batched_tokens": 4096}
PAIR = QWEN | PLAIN | {"gpu": ["h100-sxm", "h200-sxm"], "users": 1500}


def said(table):
    return " ".join(table.attrs["notes"])


def test_the_default_answer_is_one_simple_server_on_one_screen(cli):
    lines = cli("plan --model qwen3-32b --launch deploy").out.splitlines()
    assert len(lines) <= 25 and max(map(len, lines)) <= 120
    assert re.match(r"Serve qwen3-32b on [12] ", lines[0]) and "BF16 weights" in lines[1]
    assert "--disaggregation" not in Path("deploy/serve.sh").read_text()


@pytest.mark.study
def test_what_was_never_measured_is_left_out_unless_it_is_asked_for():
    point = {"model": "deepseek-r1", "gpu": "gb200", "engine": "trtllm"}
    point |= {"input_tokens": 7373, "output_tokens": 922, "ttft_limit": 10}
    table, explored = sweep.plan(point), sweep.plan(point, explore=True)
    assert (table.evidence < 2).all() and (table.prefill_pp.fillna(1) == 1).all()
    assert (explored.evidence == 2).any()
    saving = 1 - explored.cost_per_million_tokens.min() / table.cost_per_million_tokens.min()
    assert ("With explore" in said(table)) == (saving > 0.15)
    assert (sweep.plan(point, prefill_pp=2, draft_tokens=0).evidence == 2).all()


def test_what_was_never_measured_is_admitted_where_nothing_else_works():
    table = sweep.plan(QWEN, gpu="rtx-4090", engine="trtllm", tp=1, tpot_limit=0.2)
    assert len(table) and (table.evidence == 2).all() and (table.pp > 1).all()


def odds(costs, spreads, servings):
    rows = pd.DataFrame({"serving": servings, "throughput_error": spreads, "tp": 1, "pp": 1})
    errors = np.random.default_rng(0).standard_normal((len(costs), 4000))
    scores = np.c_[list(costs)] * (1 + np.c_[list(spreads)]) ** (errors / 1.2816)
    return Odds(rows, scores, scores)


@pytest.mark.parametrize(
    ("costs", "spreads", "first"),
    [((1, 1.1), (0.2, 0.2), 1), ((1, 1.1), (0.02, 0.02), 0), ((1, 1.5), (0.2, 0.2), 0)],
)
def test_the_simpler_leads_unless_the_evidence_is_against_it(costs, spreads, first):
    assert next(odds(costs, spreads, ["disaggregated", "continuous"]).best_first()) == first


def test_a_surer_deployment_beats_a_luckier_one():
    found = odds((1, 1.1), (0.6, 0.1), ["continuous"] * 2)
    assert list(found.best_first()) == [1, 0]
    # ln(1.1) over the root of the sum of both variances is 0.255 standard deviations.
    assert found.columns()["chance_cheapest"] == approx([0.6, 0.4], abs=0.03)


def test_of_equal_fleets_the_simpler_leads():
    """Five prices do not add up to the same float32 as two and three do."""
    price = np.float32(6.79)
    rows = pd.DataFrame({"serving": ["disaggregated", "continuous"], "tp": 1, "pp": 1})
    rows["fleet_cost_per_hour"] = [np.nextafter(5 * price, 0), 5 * price]
    assert ranked(rows, "fleet_cost_per_hour").serving.iloc[0] == "continuous"


def test_every_row_of_either_mode_has_its_range():
    table = sweep.plan(QWEN, gpu="b200", engine="sglang", request_rate=100)
    assert table.serving.nunique() == 2 and table.confirmed[0]
    assert table.fleet_gpus.between(table.fleet_gpus_low, table.fleet_gpus_high).all()


def test_the_range_of_a_fleet_is_that_of_its_error_bar():
    table = sweep.plan(PAIR | {"users": 20000})
    assert table.chance_cheapest.sum() == approx(1)
    for _, row in table.iterrows():
        full = sweep.run(QWEN | PLAIN, gpu=row.gpu, tp=row.tp, outputs=["throughput_error"],
                         attention_dp=row.attention_dp, ttft_limit=2, tpot_limit=0.05)  # fmt: skip
        factor = 1 + full.throughput_error.item()
        expected = [row.fleet_gpus / factor, row.fleet_gpus * factor]
        assert [row.fleet_gpus_low, row.fleet_gpus_high] == approx(expected, rel=0.06)


def test_the_error_bars_at_a_rate_are_those_of_the_gradients():
    table = sweep.plan(QWEN | PLAIN, gpu="h200-sxm", tp=1, request_rate=40)
    point = QWEN | PLAIN | {"gpu": "h200-sxm", "ttft_limit": 2, "tpot_limit": 0.05}
    point |= {"request_rate": 40, "outputs": ["tpot_error", "throughput_error"]}
    at_load, full = sweep.run(point, replicas=int(table.replicas[0])), sweep.run(point)
    assert table.tpot_error[0] == approx(at_load.tpot_error.item(), rel=0.1)
    assert table.throughput_error[0] == approx(full.throughput_error.item(), rel=0.1)


def test_the_runner_up_leads_at_the_price_that_is_named():
    table = sweep.plan(PAIR)
    gpu, price = re.search(r"(\S+) would lead at ([\d.]+) USD", said(table)).groups()
    assert gpu != table.gpu[0]
    for factor, leads in ((1, True), (1.05, False)):
        repriced = sweep.plan(PAIR, gpus={gpu: {"price": float(price) * factor}})
        assert (repriced.gpu[0] == gpu) == leads


def test_a_close_call_names_the_load_that_would_settle_it():
    twins = {"one": {"base": "h200-sxm", "price": 4}, "other": {"base": "h200-sxm", "price": 4.1}}
    table = sweep.plan(PAIR | {"gpu": list(twins), "users": 20000}, gpus=twins, tp=1)
    gpu, users = re.search(
        r"benchmark (\w+) .* carries ([\d.]+) users per GPU", said(table)
    ).groups()
    rival = table[table.gpu != gpu].fleet_cost_per_hour.min()
    assert 20000 / float(users) * twins[gpu]["price"] == approx(rival, rel=0.02)


def test_the_help_says_what_is_searched(cli):
    text = " ".join(cli("plan --help").out.replace("│", " ").split())
    assert text.count("[required]") == 1 and "--explore" in text
    assert text.count("[searched]") == len(SEARCHED)
