"""What `validate` and `calibrate` both print."""

from typing import Any

from sweep.cli.output import say, show_frame, show_table
from sweep.inputs.parameters import PARAMETERS

MAX_ROWS = 20


def show_as_read(validated: Any) -> None:
    """Print the first rows, so that the user can check how their file was understood."""
    from sweep.calibration.measured.measurements import is_scored

    first = validated.head(MAX_ROWS)
    wanted = [name for name in first if name in PARAMETERS or name.startswith("measured_")]
    say(
        "The table as it was read"
        + (f", first {MAX_ROWS} rows:" if len(validated) > MAX_ROWS else ":")
    )
    show_frame(first[[*wanted, "status"]].dropna(axis="columns", how="all"))
    scored = is_scored(validated)
    stuck = (scored & validated["predicted_tpot"].isna()).sum()
    say(
        f"\nRows: {len(validated):,}. Excluded: {(~scored).sum():,}. "
        f"Predicted not to run, and counted as 100% off: {stuck:,}."
    )


def show_errors(validated: Any, by: str | None) -> None:
    """Print the errors' statistics, over all rows or by a column."""
    from sweep.calibration.validate import error_statistics

    rows = [
        [
            row["group"],
            row["metric"],
            str(row["rows"]),
            *(f"{row[name]:.1%}" for name in ("median", "mean", "p90")),
        ]
        for row in error_statistics(validated, by).to_dict("records")
    ]
    headings = [str(by), "metric", "rows", "median", "mean", "p90"]
    first = 0 if by else 1
    show_table(headings[first:], [row[first:] for row in rows])
