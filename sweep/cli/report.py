"""`sweep report`."""

from pathlib import Path
from typing import Annotated

import typer

from sweep.cli import flags
from sweep.cli.flags import Result
from sweep.cli.output import (
    SelectFlag,
    say,
)
from sweep.inputs.outputs import check_writable, replacing


def report(
    file: Result,
    select: SelectFlag = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="The page [FILE.html]")] = None,
) -> None:
    """Write one self-contained HTML page about a saved result."""
    from sweep.presentation.report.page import render
    from sweep.results.reader import open_lazily
    from sweep.results.selection import positions

    with open_lazily(file) as result:
        out = out or file.with_suffix(".html")
        check_writable(out)
        page = render(result.isel(positions(result, flags.selection(select))), file.name)
    with replacing(out) as scratch:
        scratch.write_text(page, encoding="utf-8")
    say(f"Wrote {out}")
