"""The prefix cache's formulas against published runs, none of which was fitted.

`pytest -s --all` prints the figures of the accuracy page.
"""

import json

import numpy as np
import pandas as pd
import pytest

import sweep

pytestmark = pytest.mark.study
REQUESTS = 12_000
QWEN = {"model": "qwen3-32b", "gpu": "h100-sxm"}
LLAMA = {"model": "llama-3.1-70b", "gpu": "h100-sxm"}
RANDOM = ("random", "round-robin (Kubernetes Service)")


@pytest.fixture(scope="module")
def runs(reference):
    table = pd.read_csv(reference / "caching" / "cache_runs.csv")
    return dict(list(table[table.quality != "weak"].groupby("set")))


def pooled(row):
    """The fleet of a run whose requests are drawn from a pool of prompts with shared starts."""
    prefix, question, each = int(row.prefix_tokens), int(row.question_tokens), row.prompts_per_group
    block = np.gcd(prefix, question)
    drawn = np.random.default_rng(0).integers(row.prefix_groups * each, size=REQUESTS).tolist()
    with open(name := f"pool-{prefix}.jsonl", "w") as file:
        for prompt in drawn:
            ids = [int(prompt // each)] * (prefix // block) + [-1 - prompt] * (question // block)
            lengths = {"input_tokens": prefix + question, "output_tokens": int(row.output_tokens)}
            print(json.dumps(lengths | {"hash_ids": ids}), file=file)
    engine = row.engine.split()[0]
    return {"trace": name, "tp": int(row.tp), "replicas": int(row.replicas), "engine": engine}


def open_gains(before, after, point, change, speed):
    """Measured and predicted: the gain in the most throughput, and in TTFT at the lightest load."""
    (name,), rate = change, before.rate_per_s.min()
    found = sweep.run(**point, **change, request_rate=rate)
    most, ttft = (found[v].transpose(name).values for v in ("fleet_request_throughput", "ttft"))
    yield "throughput", after[speed].max() / before[speed].max(), most[1] / most[0]
    if not np.isnan(ttft).any():
        yield "TTFT", before.ttft_mean_s.iloc[0] / after.ttft_mean_s.iloc[0], ttft[0] / ttft[1]


def judged(gains):
    """The table of errors, once every gain of over 5% is seen to have the right sign."""
    table = pd.DataFrame(gains, columns=["set", "gain in", "measured", "predicted"])
    table["error"] = table.predicted / table.measured - 1
    print(f"\n{table.round(2)}\nMedian error: {table.error.abs().median():.0%}")
    clear = table[np.abs(np.log(table.measured)) > 0.05]
    assert ((clear.predicted > 1) == (clear.measured > 1)).all()
    return table


def test_the_gains_of_routing(runs):
    """They miss the target of 35%. Requests that run at once share their prefixes' memory, which
    the formulas leave out, so these promise less throughput than routing gave."""
    gains, change = [], {"routing": ["round-robin", "cache-aware"]}
    for name in ("llmd-routing-73", "llmd-routing-37", "llmd-routing-2026"):
        table = runs[name]
        before, after = table[table.routing.isin(RANDOM)], table[table.routing.str.contains("KV")]
        point = (LLAMA if "Llama" in table.model.iloc[0] else QWEN) | pooled(table.iloc[0])
        gains += [(name, *g) for g in open_gains(before, after, point, change, "output_tok_per_s")]
    table = judged(gains)
    assert table[table["gain in"] == "throughput"].error.between(-0.6, 0).all()


def test_the_gains_of_offload(runs):
    gains = []
    # The sizes for each GPU are those of the table's notes. That of gpt-oss is not published.
    for name, host_cache in ("llmd-offload-vllm", "100 GiB"), ("llmd-offload-sglang", "200 GB"):
        table, change = runs[name], {"host_cache": [0, host_cache]}
        before, after = table[table.offload == "none"], table[table.offload != "none"]
        point = QWEN | pooled(table.iloc[0])
        gains += [(name, *g) for g in open_gains(before, after, point, change, "total_tok_per_s")]
    for prefix, table in runs["llmd-offload-closed"].groupby("prefix_tokens"):
        before, after = table.iloc[0], table.iloc[1]
        host_cache = 41000 * 16 * 2**18 / 2
        point = QWEN | pooled(before) | {"users": 45, "memory_utilization": 0.65}
        found = sweep.run(**point, host_cache=[0, host_cache])
        speed, ttft, name = found.throughput.values, found.ttft.values, f"closed, {prefix:.0f}"
        measured = after.total_tok_per_s / before.total_tok_per_s
        gains.append((name, "throughput", measured, speed[1] / speed[0]))
        if before.ttft_mean_s > 1:  # The others differ by their last digit.
            gains.append((name, "TTFT", before.ttft_mean_s / after.ttft_mean_s, ttft[0] / ttft[1]))
    assert judged(gains).error.abs().median() < 0.35


def test_the_cliff_of_agents_on_glm(runs, reference):
    """Its lengths are not published, so they are those of AgentX's runs on another model."""
    field = pd.read_csv(reference / "measurements-field.csv").query("source == 'inferencex-agentx'")
    measured = runs["agentx-glm52"].query("dp_attention == 0")
    found = sweep.run(
        model=reference / "more_configs" / "zai-org--GLM-5.2-FP8",
        **{"weight_dtype": "nvfp4", "kv_dtype": "fp8", "gpu": "b300", "tp": 8, "replicas": 1},
        **{"engine": "sglang", "memory_utilization": 0.85, "max_batched_tokens": 8192},
        input_tokens=round(field.input_tokens.mean()),
        output_tokens=round(field.output_tokens.mean()),
        input_cv=0.55,  # The most at which the longest request fits the context.
        prefix_reuse=0.97,
        users=measured.concurrency.tolist(),
        outputs=["cache_hit_rate", "request_throughput"],
    )
    tokens = (found.request_throughput * (found.input_tokens + found.output_tokens)).values
    shown = measured[["concurrency", "hbm_hit_rate", "total_tok_per_s"]]
    print(f"\n{shown.assign(hit_rate=found.cache_hit_rate.values, tokens=tokens).round(2)}")
    assert tokens.argmax() == measured.total_tok_per_s.argmax()
    assert found.cache_hit_rate.sel(users=8) > 0.95 and found.cache_hit_rate.sel(users=32) < 0.1
