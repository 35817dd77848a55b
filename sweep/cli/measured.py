"""The commands that take measurements: validate and calibrate."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sweep.cli import flags
from sweep.cli.output import (
    Destination,
    Format,
    FormatFlag,
    TableFile,
    check_output,
    say,
    show_frame,
    show_table,
)
from sweep.inputs.parameters import PARAMETERS

MOST_ROWS = 20

Files = Annotated[
    list[Path], typer.Argument(help="CSV or Excel tables, or result files of benchmark tools.")
]


@flags.with_parameters()
def validate(
    parameters: dict[str, Any],
    files: Files,
    plot: Annotated[
        Path | None, typer.Option(help="Draw predicted against measured, as PNG, SVG or PDF.")
    ] = None,
    form: FormatFlag = Format.table,
    out: TableFile = None,
) -> None:
    """Compare predictions with measurements."""
    import sweep

    destination = Destination(form, out, *files)
    if plot:
        from sweep.presentation.plots import accuracy
        from sweep.presentation.plots import files as pictures

        pictures.check_format(plot)
        check_output(plot, *files)
    validated = sweep.validate(files, **parameters)
    destination.send_frame(validated)
    if destination.wants_text:
        _show_as_read(validated)
        for by in (None, "gpu", "model", "engine"):
            say(f"\nAbsolute error by {by}:" if by else "\nAbsolute error:")
            _show_errors(validated, by)
    if plot:
        pictures.save(accuracy.accuracy_figure(validated), plot)


@flags.with_parameters()
def calibrate(
    parameters: dict[str, Any],
    files: Files,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The profile [results/ENGINE-profile.toml]")
    ] = None,
) -> None:
    """Fit an engine profile to measurements."""
    import shlex

    import sweep

    check_output(out, *files)
    left_out = sweep.calibrate(files, out=out, **parameters)
    _show_as_read(left_out)
    say("\nAbsolute error on rows left out of the fit:")
    _show_errors(left_out, None)
    before = ", ".join(
        f"{metric} {error:.1%}" for metric, error in left_out.attrs["error_before"].items()
    )
    say(f"\nMedian error before calibration: {before}.")
    say(
        f"Wrote {left_out.attrs['profile']}. Use it with --engine "
        f"{shlex.quote(left_out.attrs['profile'])}"
    )


def _show_as_read(validated: Any) -> None:
    from sweep.inputs.measured.measurements import is_scored

    first = validated.head(MOST_ROWS)
    wanted = [name for name in first if name in PARAMETERS or name.startswith("measured_")]
    say(
        "The table as it was read"
        + (f", first {MOST_ROWS} rows:" if len(validated) > MOST_ROWS else ":")
    )
    show_frame(first[[*wanted, "status"]].dropna(axis="columns", how="all"))
    scored = is_scored(validated)
    stuck = (scored & validated["predicted_tpot"].isna()).sum()
    say(
        f"\nRows: {len(validated):,}. Excluded: {(~scored).sum():,}. "
        f"Predicted not to run, and counted as 100% off: {stuck:,}."
    )


def _show_errors(validated: Any, by: str | None) -> None:
    from sweep.calibration.validation import error_statistics

    rows = [
        [
            *[row["group"]] * bool(by),
            row["metric"],
            str(row["rows"]),
            *(f"{row[name]:.1%}" for name in ("median", "mean", "p90")),
        ]
        for row in error_statistics(validated, by).to_dict("records")
    ]
    show_table([*[str(by)] * bool(by), "metric", "rows", "median", "mean", "p90"], rows)
