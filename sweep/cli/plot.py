"""`sweep plot`."""

import inspect
from pathlib import Path
from typing import Annotated

import typer

from sweep.cli import flags
from sweep.cli.flags import Result
from sweep.cli.output import (
    SelectFlag,
    say,
)
from sweep.inputs.errors import InputError, choose, listing
from sweep.inputs.outputs import check_writable

KINDS = ("pareto", "throughput", "line", "heatmap", "sensitivities", "roofline", "operations")


def plot(
    file: Result,
    kind: Annotated[str, typer.Argument(help=f"One of {listing(KINDS)}.")] = "pareto",
    metric: Annotated[str | None, typer.Option(help="What a line or heatmap shows [tpot]")] = None,
    x: Annotated[
        str | None, typer.Option("--x", "-x", help="A dimension; for pareto, a variable.")
    ] = None,
    y: Annotated[str | None, typer.Option("--y", "-y", help="Likewise.")] = None,
    by: Annotated[
        str | None, typer.Option(help="The dimension that a line has a curve for [gpu]")
    ] = None,
    select: SelectFlag = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="PNG, SVG or PDF [FILE-KIND.png]")
    ] = None,
) -> None:
    """Draw a figure of a saved result."""
    import sweep
    from sweep.presentation.plots import files
    from sweep.results.reader import open_lazily

    if str(file) in KINDS and not file.exists():  # The two are easily given the other way round.
        file, kind = Path(kind), str(file)
    kind = choose(kind, KINDS, "kind of plot")
    function = getattr(sweep.plot, kind)
    options = {name: v for name, v in {"metric": metric, "x": x, "y": y, "by": by}.items() if v}
    for name in options.keys() - inspect.signature(function).parameters.keys():
        raise InputError(f"--{name}: a {kind} plot does not take it. Leave it out.")
    with open_lazily(file) as result:
        out = out or file.with_name(f"{file.stem}-{kind}.png")
        files.check_format(out)
        check_writable(out)
        files.save(files.draw(function, result, select=flags.selection(select), **options), out)
    say(f"Wrote {out}")
