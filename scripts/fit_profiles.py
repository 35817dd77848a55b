"""Regenerate the shipped engine profiles from published measurements and kernel timings.

Usage: scripts/fit-profiles FOLDER, where FOLDER has the four tables of measurements, wide_ep.csv
and kernels.csv. It prints the errors that docs/accuracy.md reports, beside their targets.
"""

import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import chain
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd

from fitting import bars, plans, report, studies
from fitting.hierarchy import Hierarchy
from fitting.kernels import kernel_timings
from fitting.order import fit_in_order
from fitting.profiles import profiles
from fitting.runs import published_runs
from sweep.calibration.validate import median_errors
from sweep.engines.profile import PROFILES, Profile, shipped_profile

MAX_WORKERS = 8


@cache
def hierarchy_of(folder: Path) -> Hierarchy:
    """Each process makes its own."""
    warnings.simplefilter("ignore")  # Those about the published tables are for their users.
    return Hierarchy(published_runs(folder), kernel_timings(pd.read_csv(folder / "kernels.csv")))


def fit_without(folder: Path, batch: list[studies.Fold]) -> list[studies.HeldOut]:
    """`studies.fit_without`, on this worker's own hierarchy."""
    return studies.fit_without(hierarchy_of(folder), batch)


def check(folder: Path, sizes: bars.Sizes, held: studies.HeldOut) -> pd.DataFrame:
    """`studies.checked`, likewise."""
    return studies.checked(hierarchy_of(folder).runs, held, sizes)


def finished(profile: Profile, held: pd.DataFrame, scales: dict[str, bars.Scale]) -> Profile:
    """A profile with what the held-out runs showed."""
    assert profile.evidence
    errors = median_errors(held) | median_errors(held[held["engine"] == profile.engine])
    evidence = profile.evidence.model_copy(update=scales)
    return profile.model_copy(update={"left_out_error": errors, "evidence": evidence})


def main() -> None:
    """Cross-validate, size the error bars, fit, write and report."""
    if len(sys.argv) != 2 or not Path(sys.argv[1], "kernels.csv").is_file():
        sys.exit(__doc__)
    hierarchy = hierarchy_of(folder := Path(sys.argv[1]))
    runs, everyone = hierarchy.runs, np.ones(len(hierarchy.runs.frame), bool)
    with ProcessPoolExecutor(min(os.cpu_count() or 1, MAX_WORKERS), get_context("spawn")) as pool:
        folds = list(chain(*pool.map(partial(fit_without, folder), studies.batches(runs.frame))))
        sizes = bars.learnt_sizes(*studies.pooled(folds))
        tables = pool.map(partial(check, folder, sizes), folds)
        fitted = profiles(hierarchy, everyone, fit_in_order(hierarchy, everyone))
        unscaled = pd.concat(tables, ignore_index=True)

    before, after = (unscaled[unscaled["is_calibrated"] == is_so] for is_so in (False, True))
    scale = bars.scale_of(list(studies.headlines(before).values()))
    own_scale = bars.scale_of([study for _, study in after.groupby("fold")])
    before, after = bars.rescaled(before, scale), bars.rescaled(after, own_scale)
    scales = {"scale": scale, "own_scale": own_scale}
    shipped = {e: finished(bars.with_sizes(p, sizes), before, scales) for e, p in fitted.items()}
    for engine, profile in shipped.items():
        (PROFILES / f"{engine}.toml").write_text(profile.to_toml(), encoding="utf-8")
    energy = studies.decode_energy_errors(runs, shipped)
    report.show(before, after, studies.scored(runs, shipped), energy)
    shipped_profile.cache_clear()
    plans.show(runs)


if __name__ == "__main__":
    main()
