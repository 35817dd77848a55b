"""Regenerate the shipped engine profiles from published measurements and kernel timings.

Usage: scripts/fit-profiles FOLDER, where FOLDER has measurements.csv and kernels.csv.
It prints the errors that docs/accuracy.md reports.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from sweep.calibration.profiles import SPREAD, as_constants, generations_of, with_profiles
from sweep.calibration.fitting import HIGH, LOW, TYPICAL, Evidence, Factor, Problem
from sweep.calibration.validation import compare, error_statistics, median_errors
from sweep.inputs.engines import CONSTANTS, FITTED_ENGINES, Profile, shipped_profile
from sweep.inputs.files import DATA
from sweep.inputs.gpus import gpu_catalog
from sweep.inputs.measurements import is_scored, read_measurements
from sweep.inputs.tables import table_columns

ENGINE_SPREAD = 0.1
GENERATION_SPREAD = 0.4
"""How far engines and generations may stray from what all share, in units of SPREAD."""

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


class JointFit:
    """Each constant is what all share, times an engine's factor, times a generation's."""

    def __init__(self, folder: Path) -> None:
        frame = read_measurements(folder / "measurements.csv", {})
        self.frame = frame[is_scored(frame)].reset_index(drop=True)
        self.columns, _ = table_columns(self.frame, {})
        self.kernels = kernel_constants(pd.read_csv(folder / "kernels.csv"))
        self.generations, everyone = generations_of(self.columns), np.ones(len(self.frame), bool)
        # Kernels timed alone are like one more engine, which has no serving runs.
        factors = {
            "shared": Factor(everyone, SPREAD),
            "kernels": Factor(~everyone, SPREAD * ENGINE_SPREAD),
        }
        for engine in FITTED_ENGINES:
            factors[engine] = Factor(self.columns["engine"] == engine, SPREAD * ENGINE_SPREAD)
        for name in sorted(set(self.generations)):
            factors[name] = Factor(self.generations == name, SPREAD * GENERATION_SPREAD)
        self.problem = Problem(self.frame, self.columns, TYPICAL, factors)

    def profiles(self, rows: np.ndarray) -> dict[str, Profile]:
        """The profiles that fit `rows`, and the kernel timings of the GPUs in those rows."""
        evidence, names = [], list(CONSTANTS)
        for (gpu, constant), value in self.kernels.items():
            if gpu in self.columns["gpu"][rows]:
                factors, index = (
                    ("shared", "kernels", gpu_catalog()[gpu].generation),
                    names.index(constant),
                )
                evidence.append(
                    Evidence(factors, index, np.log(value) - TYPICAL[index], KERNEL_NOISE)
                )
        fitted, profiles = self.problem.fit(rows, tuple(evidence)), {}
        for engine in FITTED_ENGINES:
            unclipped = TYPICAL + fitted["shared"] + fitted[engine]
            logs = np.clip(unclipped, LOW, HIGH)
            profiles[engine] = replace(
                shipped_profile(engine),
                constants=as_constants(logs),
                generations={
                    name: as_constants(fitted[name] + unclipped - logs)
                    for name in sorted(set(self.generations[rows].tolist()))
                },
                fitted_rows=int(rows.sum()),
            )
        return profiles

    def errors(self, profiles: dict[str, Profile]) -> pd.DataFrame:
        """Every row's error under `profiles`."""
        return compare(self.frame, with_profiles(self.columns, profiles))

    def left_out(self, column: str) -> pd.DataFrame:
        """Every row's error from the fit without the rows that share its `column`."""
        names = self.columns[column]
        return pd.concat(
            self.errors(self.profiles(names != name))[names == name] for name in sorted(set(names))
        )


def main() -> None:
    """Fit, cross-validate, write and report."""
    if len(sys.argv) != 2 or not Path(sys.argv[1], "kernels.csv").is_file():
        sys.exit(__doc__)
    fit = JointFit(Path(sys.argv[1]))
    profiles = fit.profiles(np.ones(len(fit.frame), bool))
    by_gpu, by_model, fitted = fit.left_out("gpu"), fit.left_out("model"), fit.errors(profiles)
    pooled = pd.concat([by_gpu, by_model])
    for engine, profile in profiles.items():
        error = median_errors(pooled) | median_errors(pooled[pooled["engine"] == engine])
        (DATA / "engines" / f"{engine}.toml").write_text(
            replace(profile, left_out_error=error).to_toml()
        )
    reports = {
        "All rows": error_statistics(fitted),
        "MLPerf Server rows": error_statistics(fitted[fitted["arrivals"] == "poisson"]),
        "Each GPU left out": pd.concat([error_statistics(by_gpu), error_statistics(by_gpu, "gpu")]),
        "Each model left out": pd.concat(
            [error_statistics(by_model), error_statistics(by_model, "model")]
        ),
        "Both, pooled": error_statistics(pooled),
    }
    for title, table in reports.items():
        print(f"\n{title}\n{table.to_string(index=False, float_format='{:.1%}'.format)}")


if __name__ == "__main__":
    main()
