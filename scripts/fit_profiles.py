"""Regenerate the shipped engine profiles from published measurements and kernel timings.

Usage: scripts/fit-profiles FOLDER, where FOLDER has the two tables of measurements, wide_ep.csv and
kernels.csv. It prints the errors that docs/accuracy.md reports.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from sweep.calibration.calibrate import as_constants, generations_of, with_profiles
from sweep.calibration.least_squares import HIGH, LOW, TYPICAL, Evidence, Factor, Problem
from sweep.calibration.measured.measurements import is_scored, read_measurements
from sweep.calibration.validate import compare, error_statistics, median_errors
from sweep.engines.constants import CONSTANTS
from sweep.engines.profile import PROFILES, Profile, shipped_profile
from sweep.engines.registry import REAL_ENGINES
from sweep.evidence.error_bars import COVERED, METRICS, blocks_of, kind, kinds
from sweep.grids.tables import table_columns
from sweep.inputs.gpus import gpu_catalog

TABLES = ("measurements.csv", "measurements-2026.csv")
UNFITTED = ["measured_ttft_p99", "measured_tpot_p99"]
TRAITS = ["split", "drafts", "new_generation", "new_blocks"]

ENGINE_SPREAD, VENDOR_SPREAD, GENERATION_SPREAD = 0.4, 0.22, 0.15
ON_VENDOR_SPREAD, ON_GENERATION_SPREAD = 0.05, 0.5
"""How far each factor may stray from one. An engine's kernels are tuned anew for each generation,
so its record on one says little about the vendor's next."""

ROW_WEIGHT, SETUP_ROWS, TUNED_WEIGHT = 0.45, 150.0, 3.0
FEWEST_RUNS = 40
KERNEL_NOISE = 0.1


def kernel_constants(kernels: pd.DataFrame) -> dict[tuple[str, str], float]:
    """By GPU and constant: what kernels large enough to hide their launch reach."""
    found: dict[tuple[str, str], float] = {}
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
        narrow = compute[big & (timings["dtype"] == "fp8")].median()
        typical_narrow = CONSTANTS["narrow_compute"].typical
        half = narrow / typical_narrow if np.isnan(half) else half
        stream = memory[gemm & long & (timings["m"] <= 16)].median()
        figures = {
            "compute_efficiency": half,
            "narrow_compute": narrow / half,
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
        found |= {(str(name), key): value for key, value in figures.items() if value > 0}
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


class JointFit:
    """Each constant is what all share, times factors for the engine, the vendor, the engine on
    that vendor, the generation, and the engine on that generation."""

    def __init__(self, folder: Path) -> None:
        tables = [read_measurements(folder / name, {}).assign(table=name) for name in TABLES]
        tables.append(tuned_pools(folder / "wide_ep.csv"))
        frame = pd.concat(tables, ignore_index=True).assign(**dict.fromkeys(UNFITTED, np.nan))
        self.frame = frame[is_scored(frame)].reset_index(drop=True)
        self.columns = replace(table_columns(self.frame, {})[0], measured=True)
        self.kernels = kernel_constants(pd.read_csv(folder / "kernels.csv"))
        self.generations, everyone = generations_of(self.columns), np.ones(len(self.frame), bool)
        self.vendors = np.array([gpu_catalog()[name].vendor for name in self.columns["gpu"]])
        engines, models = self.columns["engine"], self.columns.definitions.models
        self.blocks = {name: blocks_of(model) for name, model in models.items()}
        # Kernels timed alone are like one more engine, which has no serving runs.
        groups = {"shared": (everyone, 1.0), "kernels": (~everyone, ENGINE_SPREAD)}
        groups |= {engine: (engines == engine, ENGINE_SPREAD) for engine in REAL_ENGINES}
        for vendor in sorted(set(self.vendors)):
            groups[vendor] = self.vendors == vendor, VENDOR_SPREAD
            for engine in sorted(set(engines[self.vendors == vendor])):
                groups[f"{engine} on {vendor}"] = (
                    groups[vendor][0] & groups[engine][0],
                    ON_VENDOR_SPREAD,
                )
        for name in sorted(set(self.generations)):
            groups[name] = self.generations == name, GENERATION_SPREAD
            for engine in REAL_ENGINES:
                if (both := groups[name][0] & groups[engine][0]).sum() >= FEWEST_RUNS:
                    groups[f"{engine} on {name}"] = both, ON_GENERATION_SPREAD
        factors = {name: Factor(rows, spread) for name, (rows, spread) in groups.items()}
        self.problem = Problem(self.frame, self.columns, TYPICAL, factors)
        # Runs of one set-up share their surprises, so a hundred are not a hundred witnesses.
        setups = self.frame.groupby(["model", "gpu", "engine", "serving"])["model"].transform(
            "size"
        )
        weights = ROW_WEIGHT / (1 + setups / SETUP_ROWS)
        # TPOT and throughput say much the same, so a run with one of them counts as one with both.
        weights *= 2 / self.frame[["measured_tpot", "measured_throughput"]].count(axis=1).clip(1)
        # The tuned pools are the only witnesses of their switches.
        self.weights = weights.where(self.frame["table"].isin(TABLES), TUNED_WEIGHT).to_numpy()

    def profiles(self, rows: np.ndarray) -> dict[str, Profile]:
        """The profiles that fit `rows`, and the kernel timings of the GPUs in those rows."""
        evidence, names = [], list(CONSTANTS)
        for (name, constant), value in self.kernels.items():
            if name in self.columns["gpu"][rows]:
                gpu, index = gpu_catalog()[name], names.index(constant)
                factors = ("shared", "kernels", gpu.vendor, gpu.generation)
                evidence.append(
                    Evidence(factors, index, np.log(value) - TYPICAL[index], KERNEL_NOISE)
                )
        fitted, profiles = self.problem.fit(rows * self.weights, tuple(evidence)), {}
        measured = dict(
            sorted(zip(self.generations[rows].tolist(), self.vendors[rows].tolist(), strict=True))
        )
        for engine in REAL_ENGINES:
            unclipped = TYPICAL + fitted["shared"] + fitted[engine]
            logs = np.clip(unclipped, LOW, HIGH)
            vendors = {
                vendor: fitted[vendor] + fitted.get(f"{engine} on {vendor}", 0) + unclipped - logs
                for vendor in measured.values()
                if engine != "trtllm" or vendor == "nvidia"
            }
            fields = {
                "constants": as_constants(logs),
                "vendors": {vendor: as_constants(factors) for vendor, factors in vendors.items()},
                "generations": {
                    name: as_constants(
                        fitted[name] + fitted.get(f"{engine} on {name}", 0) + vendors[vendor]
                    )
                    for name, vendor in measured.items()
                    if vendor in vendors
                },
                "blocks": sorted(self.measured_blocks(rows)),
                "fitted_rows": int(rows.sum()),
            }
            profiles[engine] = shipped_profile(engine).model_copy(update=fields)
        return profiles

    def measured_blocks(self, rows: np.ndarray) -> set[str]:
        """The kinds of block in the models of some rows."""
        return set().union(*(self.blocks[name] for name in set(self.columns["model"][rows])))

    def errors(self, rows: np.ndarray) -> tuple[dict[str, Profile], pd.DataFrame]:
        """The fit to `rows`, and under it every row's error and kind."""
        profiles, blocks = self.profiles(rows), self.measured_blocks(rows)
        return profiles, compare(self.frame, with_profiles(self.columns, profiles)).assign(
            split=self.columns["serving"] == "disaggregated",
            drafts=self.columns["draft_tokens"] > 0,
            new_generation=~np.isin(self.generations, self.generations[rows]),
            new_blocks=[not self.blocks[name] <= blocks for name in self.columns["model"]],
        )

    def left_out(self, names: np.ndarray) -> pd.DataFrame:
        """Every row's error from the fit without the rows that share its name."""
        runs = self.frame["table"].isin(TABLES).to_numpy()
        return pd.concat(
            self.errors(names != name)[1][runs & (names == name)]
            for name in sorted(set(names[runs]))
        )


def error_bars(left_out: pd.DataFrame) -> dict[str, dict[str, float]]:
    """For each kind, the error that holds its left-out runs.

    A kind with too few borrows from its pools' other runs, and none is given a narrower bar than
    the same kind with its generation and its blocks measured.
    """

    def bar(wanted: tuple[bool, ...], metric: str) -> float:
        for compared in (TRAITS, [TRAITS[0], *TRAITS[2:]], TRAITS[:3:2], TRAITS[:1]):
            alike = (left_out[compared] == pd.Series(wanted, TRAITS)[compared]).all(axis=1)
            errors = left_out[f"error_{metric}"][alike].dropna().abs()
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


def inside_bars(left_out: pd.DataFrame, bars: dict[str, dict[str, float]]) -> dict[str, str]:
    """The share of the runs that their bars hold."""
    own = pd.DataFrame([bars[name] for name in map(kind, *(left_out[t] for t in TRAITS))])
    errors = {m: left_out[f"error_{m}"].abs().reset_index(drop=True) for m in METRICS}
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
    fit = JointFit(Path(sys.argv[1]))
    profiles, fitted = fit.errors(np.ones(len(fit.frame), bool))
    folds = {"GPU": fit.left_out(fit.columns["gpu"]), "model": fit.left_out(fit.columns["model"])}
    pooled, by_generation = pd.concat(folds.values()), fit.left_out(fit.generations)
    bars = error_bars(pd.concat([pooled[~pooled["new_generation"]], by_generation]))
    for engine, profile in profiles.items():
        error = median_errors(pooled) | median_errors(pooled[pooled["engine"] == engine])
        text = profile.model_copy(update={"left_out_error": error, "error_bars": bars}).to_toml()
        (PROFILES / f"{engine}.toml").write_text(text)

    for table in TABLES:
        for by in (None, "split"):
            show(f"{table}: fitted", fitted[fitted["table"] == table], by)
        show(f"{table}: either left out, pooled", pooled[pooled["table"] == table])
        for name, errors in folds.items():
            own = errors[errors["table"] == table]
            for by in (None, "split", name.lower()):
                show(f"{table}: each {name} left out", own, by)
    tuned = fitted[~fitted["table"].isin(TABLES)]
    rates = 1 / (1 + tuned["error_ttft"].fillna(tuned["error_tpot"]))
    print(f"\nTuned pools, predicted over published rate: {rates.round(2).tolist()}")
    show("Each generation left out", by_generation)
    for name, errors in folds.items():
        print(f"Inside their error bars, each {name} left out: {inside_bars(errors, bars)}")


if __name__ == "__main__":
    main()
