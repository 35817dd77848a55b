"""The size of a deployment's fleet: as predicted, if the prediction errs, and with more room.

A row's `decoders_needed` and `prefills_needed` are the replicas that its load fills, unrounded.
"""

import numpy as np
import pandas as pd

from sweep.execution.gather import predict_rows
from sweep.formulas.codes import Status
from sweep.formulas.serving.fleet import ROUNDING
from sweep.grids.columns import Columns
from sweep.inputs.parameters import PARAMETERS
from sweep.planning.space import Space
from sweep.results.ranking import UNPRICED, rounded

MAX_GROWTH, SPARE_REPLICAS = 10, 64
"""A fleet is tried at up to so many times its size, and so many replicas more."""
FLEETS_TRIED, LOADS_TRIED = 1500, 76


def with_needs(space: Space, rows: pd.DataFrame) -> pd.DataFrame:
    """Evaluated rows of one case, with what their pools need and what a replica of each scores."""
    if "utilization" not in rows or rows["utilization"].isna().all():
        return rows
    decoders, prefills = rows["replicas"], _prefills(rows)
    ratio = prefills / decoders
    if "matched_ratio" in rows and not space.fixes_workers:
        ratio = rows["matched_ratio"].fillna(0)
    # The fuller pool has the fleet's utilization.
    needed = rows["utilization"] * np.fmin(decoders, prefills / ratio)
    prices = np.array(space.prices(rows))
    prices = np.where(np.isnan(prices).any(axis=0), UNPRICED, prices)
    (decode_gpus, prefill_gpus), (decode_price, prefill_price) = _replica_gpus(rows), prices
    return rows.assign(
        prefill_replicas=prefills,
        decoders_needed=needed,
        prefills_needed=needed * ratio,
        decoder_score=decode_price * decode_gpus,
        prefill_score=prefill_price * prefill_gpus,
    )


def _prefills(rows: pd.DataFrame) -> pd.Series:
    return rows.get("prefill_replicas", pd.Series(0.0, rows.index)).fillna(0)


def _replica_gpus(rows: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    return rows["tp"] * rows["pp"], (rows["prefill_tp"] * rows["prefill_pp"]).fillna(0)


def unrounded_score(rows: pd.DataFrame) -> pd.Series:
    """The score, if replicas could be bought in fractions."""
    if "decoders_needed" not in rows:
        return rows["score"]
    decode = rows["decoders_needed"] * rows["decoder_score"]
    return decode + rows["prefills_needed"] * rows["prefill_score"]


def _steps(space: Space, rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The replicas by which each pool grows. With given workers, that is a copy of both pools."""
    workers = rows[["decode_workers", "prefill_workers"]].to_numpy(float).T
    decode, prefill = (
        np.nan_to_num(workers, nan=1) if space.fixes_workers else np.ones_like(workers)
    )
    return decode, prefill


def _whole(needed: np.ndarray, step: np.ndarray) -> np.ndarray:
    return np.ceil(needed / step * ROUNDING) * step


def fleets_if_wrong(
    space: Space, rows: pd.DataFrame, overestimates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """By row and draw, the score and the GPUs that it takes if throughput was overestimated so."""
    if "decoders_needed" not in rows:
        gpus = rows.get("fleet_gpus", pd.Series(np.nan, rows.index)).to_numpy()[:, None]
        return rows["score"].to_numpy()[:, None] * overestimates, gpus * np.ones_like(overestimates)

    def pool(replicas: str, needed: str, step: np.ndarray) -> np.ndarray:
        # A pool that is larger than the formulas ask for is taken to need half of its last replica.
        size, need = rows[replicas].to_numpy(), rows[needed].to_numpy()
        need = np.where(need > size - step, need, size - step / 2)
        return _whole(need[:, None] * overestimates, step[:, None])

    decode_step, prefill_step = _steps(space, rows)
    decoders = pool("replicas", "decoders_needed", decode_step)
    prefills = pool("prefill_replicas", "prefills_needed", prefill_step)

    def total(decode: pd.Series, prefill: pd.Series) -> np.ndarray:
        return decoders * decode.to_numpy()[:, None] + prefills * prefill.to_numpy()[:, None]

    return total(rows["decoder_score"], rows["prefill_score"]), total(*_replica_gpus(rows))


def grown(space: Space, rows: pd.DataFrame, growth: np.ndarray) -> pd.DataFrame:
    """Rows with the fleets for `growth` times their load. No pool shrinks."""
    decode_step, prefill_step = _steps(space, rows)
    decoders = np.maximum(rows["replicas"], _whole(rows["decoders_needed"] * growth, decode_step))
    prefills = _whole(rows["prefills_needed"] * growth, prefill_step)
    prefills = np.maximum(rows["prefill_replicas"], prefills)
    decode_gpus, prefill_gpus = _replica_gpus(rows)
    gpus = decoders * decode_gpus + prefills * prefill_gpus
    rows = rows.assign(
        replicas=decoders,
        prefill_replicas=prefills,
        fleet_gpus=gpus,
        score=rounded(decoders * rows["decoder_score"] + prefills * rows["prefill_score"]),
        status=np.where(gpus > space.setting(rows, "gpu_budget"), Status.OVER_BUDGET, Status.OK),
    )
    if space.fixes_workers:
        return rows
    disaggregated = rows["serving"] == "disaggregated"
    return rows.assign(
        decode_workers=decoders.where(disaggregated), prefill_workers=prefills.where(disaggregated)
    )


def with_more_room(space: Space, row: pd.DataFrame) -> pd.DataFrame:
    """A deployment, and then the same with ever less load on each replica, within the budget."""
    is_sized = space.case_of(row).is_sized
    rungs = _larger_fleets(space, row) if is_sized else _lighter_loads(space, row)
    rungs = pd.concat([row, rungs[rungs["status"] == Status.OK]])
    return rungs.drop_duplicates(["score", "fleet_gpus" if is_sized else "throughput"])


def _larger_fleets(space: Space, row: pd.DataFrame) -> pd.DataFrame:
    replicas, needed = row["replicas"].item(), row["decoders_needed"].item()
    most = MAX_GROWTH * replicas + SPARE_REPLICAS
    growth = np.geomspace(1 / row["utilization"].item(), most / needed, FLEETS_TRIED)
    return grown(space, row.iloc[np.zeros(FLEETS_TRIED, int)], growth)


def _lighter_loads(space: Space, row: pd.DataFrame) -> pd.DataFrame:
    """As values of `max_load`, or in a closed loop of `max_batch_size`."""
    columns, shares = space.columns(row), np.geomspace(1, 1 / MAX_GROWTH, LOADS_TRIED)[1:]
    rows = row.iloc[np.zeros(len(shares), int)]
    if columns.uses("batch_size"):
        return rows.iloc[:0]
    if columns["arrivals"].item() == "closed":
        lighter = rows.assign(max_batch_size=np.ceil(rows["concurrency"] * shares))
    else:
        least = PARAMETERS["max_load"].low
        idle = columns.replace(max_load=least, ttft_limit=np.inf, tpot_limit=np.inf)
        saturation = predict_rows(idle)["request_throughput"].item() / least
        loads = rows["request_throughput"].astype(float) * shares / saturation
        lighter = rows.assign(max_load=loads.round(3).clip(lower=least))
    return with_needs(space, space.evaluated(lighter)).set_axis(rows.index)


def copies(rows: pd.DataFrame) -> np.ndarray:
    """The parameter `replicas` of each row's fleet: with worker counts, copies of both pools."""
    if "replicas" not in rows:
        return np.ones(len(rows))
    return np.rint((rows["replicas"] / rows["decode_workers"].fillna(1)).fillna(1).to_numpy(float))


def at_load(space: Space, rows: pd.DataFrame) -> Columns:
    """The points of one case's rows, with their fleets at the user's load if there is one."""
    if space.case_of(rows).is_sized:
        return space.columns(rows, replicas=copies(rows))
    return space.columns(rows)
