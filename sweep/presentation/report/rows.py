"""A page's points are rows of a table, which has a result's coordinates and variables."""

import numpy as np
import pandas as pd

from sweep.execution.gather import predict_rows
from sweep.execution.points import with_prefill_defaults
from sweep.grids.columns import Columns, complete
from sweep.grids.definitions import Definitions
from sweep.grids.grid import restored
from sweep.grids.support import worded
from sweep.inputs.parameters import DISAGGREGATED_ONLY, LENGTHS, PARAMETERS
from sweep.inputs.variables import computed


def columns_of(rows: pd.DataFrame, definitions: Definitions, config_keys: list[str]) -> Columns:
    """The points that rows stand for. `replicas` must be the parameter, and not the variable."""
    taken_as_is = ("peak_flops", "max_load")
    given = {
        name: _single(restored(name, rows[name].to_numpy()))
        for name in PARAMETERS
        if name in rows and name not in ("slo", *taken_as_is)
    }
    if "trace" in given:
        given |= {name: np.where(given["trace"] == "", given[name], np.nan) for name in LENGTHS}
    if "disaggregated" not in given["serving"]:
        given = {name: values for name, values in given.items() if name not in DISAGGREGATED_ONLY}

    def shape(model: str, *sizes: np.generic) -> str:
        return definitions.shape(
            model, {k: v.item() for k, v in zip(config_keys, sizes, strict=True)}
        )

    if config_keys:
        given["model"] = worded(shape, given["model"], *(rows[k].to_numpy() for k in config_keys))
    columns = complete(given, (len(rows),), definitions)
    return columns.replace(**{name: rows[name] for name in taken_as_is})


def _single(values: np.ndarray) -> np.ndarray:
    """One value for all rows, if they agree."""
    return values[:1] if len(pd.unique(values)) == 1 else values


def predicted(columns: Columns) -> pd.DataFrame:
    """Every variable of some points but `replicas`, which `fleets` works out."""
    names = tuple(name for name in computed(columns.traits) if name != "replicas")
    return pd.DataFrame(predict_rows(columns, names))


def prefill_gpus(rows: pd.DataFrame) -> pd.Series:
    """The GPU that prefills: in aggregated serving, the one that decodes too."""
    prefills = with_prefill_defaults(rows).get("prefill_gpu", rows["gpu"])
    return prefills.where(rows["serving"] == "disaggregated", rows["gpu"])


def fleets(rows: pd.DataFrame) -> pd.DataFrame:
    """The replicas of each pool, and the GPUs of one. Without a fleet, it is a single replica, or
    the given workers, or a decode replica with its share of a matched prefill pool."""

    def column(name: str) -> pd.Series:
        return rows[name].astype(float) if name in rows else pd.Series(np.nan, rows.index)

    tp, pp = (column(f"prefill_{name}").fillna(rows[name]) for name in ("tp", "pp"))
    decode_gpus, prefill_gpus = rows["tp"] * rows["pp"], tp * pp
    prefills = column("prefill_replicas").fillna(column("prefill_workers"))
    prefills = prefills.fillna(column("prefill_replicas_per_decode"))
    prefills = prefills.where(rows["serving"] == "disaggregated", 0).fillna(0)
    decoders = (column("fleet_gpus") - prefills * prefill_gpus) / decode_gpus
    decoders = decoders.fillna(column("decode_workers").where(prefills > 0)).fillna(1)
    return pd.DataFrame(
        {
            "decoders": decoders,
            "prefills": prefills,
            "decode_gpus": decode_gpus,
            "prefill_gpus": prefill_gpus,
        }
    )
