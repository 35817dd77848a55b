"""The published runs, with what the fit and the studies group them by."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from sweep.calibration.measured.measurements import is_scored, read_measurements
from sweep.grids.columns import Columns
from sweep.grids.tables import table_columns

EARLIER, FIELD, TUNED = "measurements.csv", "measurements-field.csv", "wide_ep.csv"
OF_2026 = ("measurements-2026.csv", "measurements-2026-more.csv")
OLD_ENGINES = ("argonne", "qwen3-speed", "qwen2.5-speed")
"""The sources whose engines are from before May 2025, and a third slower than today's."""
RAMPS = 0.04
"""The share by which a run's opening and closing lower InferenceX's throughput."""


class Runs(NamedTuple):
    """Scored runs, and their points."""

    frame: pd.DataFrame
    columns: Columns

    def only(self, rows: np.ndarray) -> "Runs":
        """Those that a mask selects."""
        return Runs(self.frame[rows], self.columns.listing(np.flatnonzero(rows)))


def published_runs(folder: Path) -> Runs:
    """Those of every table in a folder."""
    names = EARLIER, *OF_2026, FIELD
    tables = [read_measurements(folder / name, {}).assign(table=name) for name in names]
    frame = pd.concat([*tables, _tuned_pools(folder / TUNED)], ignore_index=True)
    frame = frame[is_scored(frame)].reset_index(drop=True)
    frame.attrs = {"folder": str(folder)}
    # At a given request rate, the throughput is that rate and no prediction.
    frame.loc[frame["kind"] == "open", "measured_throughput"] = np.nan
    frame = frame.assign(measured_ttft_p99=np.nan, measured_tpot_p99=np.nan)

    columns = table_columns(frame, {})[0]
    gpus = [columns.definitions.gpus[name] for name in columns["gpu"]]
    models = [columns.definitions.models[name] for name in columns["model"]]
    precisions = map(lambda model, dtype: model.precision(dtype), models, columns["weight_dtype"])
    measurer = frame["source"].str.replace(r"^inferencex-.*", "inferencex", regex=True)
    frame = frame.assign(
        **{name: columns[name] for name in ("model", "gpu", "engine", "serving")},
        vendor=[gpu.vendor for gpu in gpus],
        generation=[gpu.generation for gpu in gpus],
        family=[model.family for model in models],
        measurer=measurer,
        campaign=frame["campaign"].fillna(measurer),
        is_moe=[bool(model.architecture.experts) for model in models],
        is_4_bit=[precision.main.width < 1 for precision in precisions],
        is_speculative=columns["draft_tokens"] > 0,
        is_old=frame["source"].isin(OLD_ENGINES),
    )
    setups = frame.groupby(["campaign", "model", "gpu", "engine", "serving"]).ngroup()
    return Runs(frame.assign(setup=setups), columns)


def as_fitted(frame: pd.DataFrame) -> pd.DataFrame:
    """With the figures of a steady state on a plain server, and without those that are not."""
    inferencex = frame["measurer"] == "inferencex"
    disaggregated = frame["serving"] == "disaggregated"
    burst = frame["source"] == "cloudrift"  # Each user sent only a few requests.
    # Its SGLang servers on Blackwell hold new requests back, to gather prompts.
    gathers = (frame["engine"] == "sglang") & (frame["generation"] == "blackwell")
    held_back = inferencex & ~disaggregated & gathers
    throughput = frame["measured_throughput"] * np.where(inferencex, 1 + RAMPS, 1)
    return frame.assign(
        measured_ttft=frame["measured_ttft"].mask(burst | held_back),
        measured_throughput=throughput.mask(burst & frame["measured_tpot"].notna()),
        # InferenceX counts the energy of a decode pool alone.
        measured_energy_per_token=frame["measured_energy_per_token"].mask(disaggregated),
    )


def _tuned_pools(path: Path) -> pd.DataFrame:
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
    return read_measurements(rows.assign(output_tokens=2), {}).assign(
        source=path.stem, table=path.name
    )
