"""Text for people, and CSV or JSON for programs."""

import enum
import re
import shutil
import sys
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from sweep.inputs.errors import InputError
from sweep.inputs.outputs import check_writable, replacing
from sweep.results.export import cells_of, form_of, table_text

UNBROKEN_HEADING = 8
"""A heading of up to so many characters stays on one line."""


class Format(enum.StrEnum):
    """How a table goes out."""

    table = "table"
    csv = "csv"
    json = "json"


FormatFlag = Annotated[
    Format,
    typer.Option(
        "--format",
        case_sensitive=False,
        help="With csv or json, standard output has nothing but data.",
    ),
]
TableFile = Annotated[
    Path | None, typer.Option("--out", "-o", help="Write the table to a .csv or .json file.")
]
SelectFlag = Annotated[
    list[str] | None,
    typer.Option("--select", metavar="NAME=VALUE", help="Narrow a dimension; may be repeated."),
]
SchedulerFlag = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler to compute on.")
]


def printable(text: object) -> str:
    """Text without the control characters by which a name could steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(text))


def say(text: str = "") -> None:
    """Print to standard output."""
    print(printable(text))


def tell(text: str) -> None:
    """Print to standard error, which carries whatever is not the answer."""
    print(printable(text), file=sys.stderr)


def show_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print aligned columns, with long headings on several lines."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 1)
    )
    for position, heading in enumerate(headings):
        cells = [row[position] for row in rows]
        longest = max(map(len, [*cells, *heading.split()]), default=0)
        width = max(longest, min(len(heading), UNBROKEN_HEADING))
        numeric = all(re.match(r"[-+]?\d|-$|none$", cell) for cell in cells)
        table.add_column(
            Text(printable(heading)),
            justify="right" if numeric else "left",
            max_width=width,
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=10_000, highlight=False)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def show_frame(frame: Any) -> None:
    """Print a DataFrame of points, with units."""
    from sweep.presentation.wording import readable

    show_texts(readable(frame))


def show_texts(texts: Any) -> None:
    """Print a DataFrame of text."""
    show_table(list(texts.columns), texts.to_numpy().tolist())


def paragraphs(lines: list[str]) -> None:
    """Print each line as a paragraph that fits the terminal."""
    width = min(shutil.get_terminal_size((120, 24)).columns, 120)
    for line in lines:
        say(
            textwrap.fill(
                line, width, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
            )
        )


def as_table(dataset: Any) -> Any:
    """The variables along the dimensions, without the other coordinates."""
    import pandas as pd

    if dataset.dims:
        return dataset.reset_coords(drop=True).to_dataframe().reset_index()
    return pd.DataFrame(
        {name: values.values.reshape(1) for name, values in dataset.variables.items()}
    )


def tell_if_equal_lengths(points: Any) -> None:
    """Warn of a percentile that was computed from equal lengths."""
    from sweep.evidence.notes import EQUAL_LENGTHS
    from sweep.results.summary import has_equal_percentiles

    if has_equal_percentiles(points):
        tell(EQUAL_LENGTHS)


class Destination:
    """Where a command's table goes."""

    def __init__(self, form: Format, path: Path | None = None) -> None:
        if path is not None and form is Format.table:
            if not form_of(path):
                raise InputError(
                    f"{path}: a table is written as CSV or JSON. End the name in .csv or .json."
                )
            form = Format(form_of(path))
        if path is not None:
            check_writable(path)
        self.form, self.path = form, path

    @property
    def wants_text(self) -> bool:
        """Whether standard output is free for text."""
        return self.form is Format.table or self.path is not None

    def send_frame(self, frame: Any, units: Mapping[str, str] = {}, **facts: Any) -> None:
        """Write a DataFrame, if data was asked for."""
        if self.form is not Format.table:
            self.send(*cells_of(frame), units, **facts)

    def send(
        self,
        names: Sequence[str],
        rows: Sequence[Sequence[Any]],
        units: Mapping[str, str] = {},
        **facts: Any,
    ) -> None:
        """Write rows in base units, if data was asked for. JSON also carries `facts`."""
        if self.form is Format.table:
            return
        text = table_text(self.form, names, rows, units, **facts)
        if self.path is None:
            sys.stdout.write(text)
            return
        with replacing(self.path) as scratch:
            scratch.write_text(text, encoding="utf-8")
        tell(f"Wrote {self.path}")
