"""Draw figures without a screen, and save them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from sweep.inputs.errors import InputError
from sweep.inputs.outputs import replacing
from sweep.presentation.plots import style

FORMATS = (".png", ".svg", ".pdf")


def draw(plot: Callable[..., Any], *arguments: Any, **options: Any) -> Figure:
    """A figure with one of `sweep.plot`'s functions on it."""
    figure = Figure(figsize=style.SIZE, layout="constrained")
    plot(*arguments, ax=figure.subplots(), **options)
    return figure


def check_format(path: Path) -> None:
    """Refuse a name that is no picture's."""
    if path.suffix.lower() not in FORMATS:
        raise InputError(
            f"{path}: a figure is written as PNG, SVG or PDF. End the name in one of those."
        )


def save(figure: Figure, path: Path) -> None:
    """Write a figure in the format that its name says."""
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=130, format=path.suffix.lower()[1:])
