"""How much `plan` promises, against the best that vendors reached by tuning the same set-up."""

import warnings

import numpy as np
import pandas as pd

import sweep
from fitting.runs import OF_2026, Runs

SETUP = ["model", "gpu", "weight_dtype", "engine"]
LENGTHS = {"input_tokens": 7373, "output_tokens": 922}
TPOT_LIMITS, TTFT_LIMIT = (0.02, 0.035), 10.0


def best_measured(runs: pd.DataFrame, tpot: float) -> float:
    """The throughput per GPU on the runs' Pareto front, at a TPOT that the front spans; or NaN."""
    runs = runs.sort_values("measured_tpot")
    front = runs[runs["per_gpu"] >= runs["per_gpu"].cummax()]
    tpots, rates = np.log(front[["measured_tpot", "per_gpu"]].to_numpy(float).T)
    return float(np.exp(np.interp(np.log(tpot), tpots, rates, left=np.nan, right=np.nan)))


def _comparable(runs: Runs) -> pd.DataFrame:
    """Those with LENGTHS and no speculative decoding, with the throughput per GPU of both pools."""
    names = ("tp", "pp", "prefill_tp", "prefill_pp", "prefill_workers", "decode_workers")
    frame = runs.frame.assign(
        **{name: runs.columns[name] for name in (*names, *LENGTHS, "weight_dtype", "kv_dtype")}
    )
    prefill = frame["prefill_tp"].fillna(frame["tp"]) * frame["prefill_pp"].fillna(frame["pp"])
    share = (prefill * frame["prefill_workers"] / frame["decode_workers"]).fillna(0)
    frame["per_gpu"] = frame["measured_throughput"] / (frame["tp"] * frame["pp"] + share)
    alike = (frame[list(LENGTHS)] == pd.Series(LENGTHS)).all(axis=1) & ~frame["is_speculative"]
    return frame[alike & frame["table"].isin(OF_2026)].dropna(subset=["per_gpu", "measured_tpot"])


def promises(runs: Runs) -> pd.DataFrame:
    """For each set-up with measured disaggregated runs and each TPOT, the throughput per GPU of the
    plan's leader, and of its cheapest row, over the best measured."""
    cases = []
    for values, own in _comparable(runs).groupby(SETUP):
        if not (own["serving"] == "disaggregated").any():
            continue
        setup = dict(zip(SETUP, values, strict=True)) | {"kv_dtype": own["kv_dtype"].mode()[0]}
        for tpot in TPOT_LIMITS:
            if np.isnan(measured := best_measured(own, tpot)):
                continue
            limits = {"tpot_limit": tpot, "ttft_limit": TTFT_LIMIT}
            with warnings.catch_warnings(action="ignore"):
                table = sweep.plan(setup | LENGTHS | limits, draft_tokens=0)
            ratios = table["throughput_per_gpu"] / measured
            found = {"leader": ratios.get(0, np.nan), "cheapest": ratios.max()}
            cases.append(setup | {"tpot": tpot, "serving": table["serving"].get(0)} | found)
    return pd.DataFrame(cases)


def show(runs: Runs) -> None:
    """Print what plans promise with the shipped profiles, over the best measured."""
    cases = promises(runs)
    print(f"\nPlans, over the best measured\n{cases.round(3).to_string(index=False)}")
    for name in ("leader", "cheapest"):
        low, median, high = cases[name].quantile([0.1, 0.5, 0.9])
        print(f"The {name}: a median of {median:.2f}, and 80% from {low:.2f} to {high:.2f}")
    print("Target for the leader's median: 0.85 to 1.15.")
