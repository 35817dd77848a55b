"""Regenerate the shipped engine profiles from published measurements and kernel timings.

Usage: scripts/fit-profiles FOLDER, where FOLDER has the two tables of measurements, wide_ep.csv and
kernels.csv. It prints the errors that docs/accuracy.md reports.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from sweep.calibration.fit import Fit, KernelTiming, Level
from sweep.calibration.measured.measurements import is_scored, read_measurements
from sweep.calibration.validate import error_statistics, median_errors
from sweep.engines.constants import CONSTANTS
from sweep.engines.profile import PROFILES, Profile, shipped_profile
from sweep.engines.registry import REAL_ENGINES
from sweep.evidence.error_bars import COVERED, METRICS, blocks_of, kind, kinds
from sweep.grids.tables import table_columns
from sweep.inputs.gpus import gpu_catalog

TABLES = ("measurements.csv", "measurements-2026.csv")
UNFITTED = ["measured_ttft_p99", "measured_tpot_p99"]
TRAITS = ["disaggregated", "speculative", "new_generation", "new_blocks"]

FEWEST_RUNS = 40
LEVELS = (
    Level((), spread=1.0),
    Level(("engine",), spread=0.4),
    Level(("vendor",), spread=0.22),
    Level(("engine", "vendor"), spread=0.05),
    Level(("generation",), spread=0.15),
    Level(("engine", "generation"), spread=0.5, fewest_runs=FEWEST_RUNS),
)
"""An engine's kernels are tuned anew for each generation, so its record on one says little about
the vendor's next."""

ROW_WEIGHT, SETUP_ROWS, TUNED_WEIGHT = 0.45, 150.0, 3.0


def kernel_timings(kernels: pd.DataFrame) -> list[KernelTiming]:
    """What kernels reach that are large enough to hide their launch."""
    found = []
    for name, timings in kernels.groupby("gpu"):
        gpu, seconds = gpu_catalog()[name], timings["latency_s"]
        compute = timings["flops"] / timings["dtype"].map(gpu.rate) / seconds
        attention = timings["flops"] / gpu.rate("bf16") / seconds
        memory = timings["bytes"] / gpu.memory_bandwidth / seconds
        gpus = timings["n_gpus"]
        link = timings["bytes"] * 2 * (gpus - 1) / gpus / gpu.link_bandwidth / seconds
        gemm, long = timings["op"] == "gemm", seconds > 1e-4
        big = gemm & long & (timings["m"] >= 1024)
        reduces = (timings["op"] == "allreduce") & (gpu.topology != "pcie")
        half = compute[big & (timings["dtype"] == "bf16")].median()
        fp8 = compute[big & (timings["dtype"] == "fp8")].median()
        typical_fp8 = CONSTANTS["narrow_compute"].typical
        half = fp8 / typical_fp8 if np.isnan(half) else half
        stream = memory[gemm & long & (timings["m"] <= 16)].median()
        figures = {
            "compute_efficiency": half,
            "narrow_compute": fp8 / half,
            "memory_efficiency": stream,
            "attention_compute": attention[long & (timings["op"] == "attention_prefill")].median()
            / half,
            "attention_memory": memory[long & (timings["op"] == "attention_decode")].median()
            / stream,
            "link_efficiency": link[reduces & long].median(),
            "collective_latency": seconds[
                reduces & (gpus == 2) & (timings["bytes"] < 1e5)
            ].median(),
        }
        found += [KernelTiming(str(name), *item) for item in figures.items() if item[1] > 0]
    return found


def tuned_pools(path: Path) -> pd.DataFrame:
    """Each published rate of one pool, as the time of one static step."""
    table = pd.read_csv(path)
    prefill, seconds = table["phase"] == "prefill", 1 / table["tokens_per_second_per_gpu"]
    seconds *= table["sequences_per_gpu"]
    rows = table[["model", "gpu", "link_bandwidth", "tp", "weight_dtype", "kv_dtype"]].assign(
        batch_size=table["sequences_per_gpu"] * table["tp"],
        input_tokens=table["context_tokens"],
        measured_ttft=(seconds * table["context_tokens"]).where(prefill),
        measured_tpot=seconds.where(~prefill),
    )
    switches = ("expert_parallel", "attention_dp", "expert_balancing", "batch_overlap")
    rows = rows.assign(**dict.fromkeys(switches, True), engine="sglang", serving="static")
    return read_measurements(rows.assign(output_tokens=2), {}).assign(table=path.name)


def weights(frame: pd.DataFrame) -> np.ndarray:
    """How much each run counts."""
    # Runs of one set-up share their surprises, so a hundred are not a hundred witnesses.
    setups = frame.groupby(["model", "gpu", "engine", "serving"])["model"].transform("size")
    each = ROW_WEIGHT / (1 + setups / SETUP_ROWS)
    # TPOT and throughput say much the same, so a run with one of them counts as one with both.
    each *= 2 / frame[["measured_tpot", "measured_throughput"]].count(axis=1).clip(1)
    # The tuned pools are the only witnesses of their switches.
    return each.where(frame["table"].isin(TABLES), TUNED_WEIGHT).to_numpy()


def unfitted(engine: str) -> Profile:
    """The engine's defaults, with every constant at its typical value."""
    typical = {name: constant.typical for name, constant in CONSTANTS.items()}
    blank = {"constants": typical, "vendors": {}, "generations": {}}
    return shipped_profile(engine).model_copy(update=blank)


def joint_fit(folder: Path) -> Fit:
    """All engines together, since they share their GPUs and many of their kernels."""
    tables = [read_measurements(folder / name, {}).assign(table=name) for name in TABLES]
    tables.append(tuned_pools(folder / "wide_ep.csv"))
    frame = pd.concat(tables, ignore_index=True).assign(**dict.fromkeys(UNFITTED, np.nan))
    frame = frame[is_scored(frame)].reset_index(drop=True)
    columns = table_columns(frame, {})[0]
    starts = {engine: unfitted(engine) for engine in REAL_ENGINES}
    kernels = kernel_timings(pd.read_csv(folder / "kernels.csv"))
    return Fit(frame, columns, starts, LEVELS, weights(frame), kernels)


def measured_blocks(fit: Fit, rows: np.ndarray) -> set[str]:
    """The kinds of block in the models of some rows."""
    models = fit.columns.definitions.models
    return set().union(*(blocks_of(models[name]) for name in set(fit.columns["model"][rows])))


def held_out_runs(fit: Fit, folds: np.ndarray) -> pd.DataFrame:
    """The errors of each published run when its fold is held out, and its TRAITS in that fit."""
    generations, models = fit.traits["generation"].to_numpy(), fit.columns["model"]
    new_generation, new_blocks = np.zeros((2, len(folds)), bool)
    for fold in set(folds):
        own, seen = folds == fold, measured_blocks(fit, folds != fold)
        new_generation[own] = ~np.isin(generations[own], generations[~own])
        for model in set(models[own]):
            new_blocks[own & (models == model)] = not measured_blocks(fit, models == model) <= seen
    errors = fit.held_out_errors(folds).assign(
        disaggregated=fit.columns["serving"] == "disaggregated",
        speculative=fit.columns["draft_tokens"] > 0,
        new_generation=new_generation,
        new_blocks=new_blocks,
    )
    return errors[errors["table"].isin(TABLES)]


def error_bars(held_out: pd.DataFrame) -> dict[str, dict[str, float]]:
    """For each kind, the error that holds its held-out runs.

    A kind with too few borrows from its pools' other runs, and none is given a narrower bar than
    the same kind with its generation and its blocks measured.
    """

    def bar(wanted: tuple[bool, ...], metric: str) -> float:
        for compared in (TRAITS, [TRAITS[0], *TRAITS[2:]], TRAITS[:3:2], TRAITS[:1]):
            alike = (held_out[compared] == pd.Series(wanted, TRAITS)[compared]).all(axis=1)
            errors = held_out[f"error_{metric}"][alike].dropna().abs()
            if len(errors) >= FEWEST_RUNS:
                break
        return round(float(errors.quantile(COVERED)), 3)

    return {
        kind(*k): {
            metric: max(bar((*k[:2], g, b), metric) for g in {False, k[2]} for b in {False, k[3]})
            for metric in METRICS
        }
        for k in kinds()
    }


def inside_bars(held_out: pd.DataFrame, bars: dict[str, dict[str, float]]) -> dict[str, str]:
    """The share of the runs that their bars hold."""
    own = pd.DataFrame([bars[name] for name in map(kind, *(held_out[t] for t in TRAITS))])
    errors = {m: held_out[f"error_{m}"].abs().reset_index(drop=True) for m in METRICS}
    return {m: f"{(e <= own[m])[e.notna()].mean():.0%}" for m, e in errors.items()}


def show(title: str, errors: pd.DataFrame, by: str | None = None) -> None:
    """Print median errors."""
    table = error_statistics(errors, by).pivot(index="group", columns="metric", values="median")
    rows = errors.groupby(by).size() if by else len(errors)
    print(
        f"\n{title}\n{table.assign(rows=rows).to_string(float_format='{:.1%}'.format)}", flush=True
    )


def main() -> None:
    """Fit, cross-validate, write and report."""
    if len(sys.argv) != 2 or not Path(sys.argv[1], "kernels.csv").is_file():
        sys.exit(__doc__)
    fit = joint_fit(Path(sys.argv[1]))
    everyone = np.ones(len(fit.frame), bool)
    profiles = fit.profiles(everyone)
    fitted = fit.errors(profiles).assign(disaggregated=fit.columns["serving"] == "disaggregated")
    folds = {name: held_out_runs(fit, fit.columns[name.lower()]) for name in ("GPU", "model")}
    pooled = pd.concat(folds.values())
    by_generation = held_out_runs(fit, fit.traits["generation"].to_numpy())
    bars = error_bars(pd.concat([pooled[~pooled["new_generation"]], by_generation]))
    blocks = sorted(measured_blocks(fit, everyone))
    for engine, profile in profiles.items():
        error = median_errors(pooled) | median_errors(pooled[pooled["engine"] == engine])
        record = {"left_out_error": error, "error_bars": bars, "blocks": blocks}
        text = profile.model_copy(update=record).to_toml()
        (PROFILES / f"{engine}.toml").write_text(text)

    for table in TABLES:
        for by in (None, "disaggregated"):
            show(f"{table}: fitted", fitted[fitted["table"] == table], by)
        show(f"{table}: either held out, pooled", pooled[pooled["table"] == table])
        for name, errors in folds.items():
            own = errors[errors["table"] == table]
            for by in (None, "disaggregated", name.lower()):
                show(f"{table}: each {name} held out", own, by)
    tuned = fitted[~fitted["table"].isin(TABLES)]
    rates = 1 / (1 + tuned["error_ttft"].fillna(tuned["error_tpot"]))
    print(f"\nTuned pools, predicted over published rate: {rates.round(2).tolist()}")
    show("Each generation held out", by_generation)
    for name, errors in folds.items():
        print(f"Inside their error bars, each {name} held out: {inside_bars(errors, bars)}")


if __name__ == "__main__":
    main()
