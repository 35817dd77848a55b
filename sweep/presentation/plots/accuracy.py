"""Predicted against measured."""

import pandas as pd
from matplotlib.figure import Figure

from sweep.calibration.measured.measurements import METRICS
from sweep.inputs.errors import InputError
from sweep.presentation.plots import style


def accuracy_figure(validated: pd.DataFrame) -> Figure:
    """One panel for each metric that was measured."""
    panels = {m: validated.dropna(subset=[f"error_{m}", f"predicted_{m}"]) for m in METRICS}
    panels = {metric: rows for metric, rows in panels.items() if len(rows)}
    if not panels:
        raise InputError("there is nothing to draw: no scored row is predicted to run.")
    figure, entries = Figure(figsize=(4.2 * len(panels) + 1.4, 4.6), layout="constrained"), {}
    for ax, (metric, rows) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        style.new_axes(ax).set(xscale="log", yscale="log")
        both = rows[[f"measured_{metric}", f"predicted_{metric}"]]
        ends = pd.Series([both.min(axis=None) / 1.5, both.max(axis=None) * 1.5])
        band = ax.fill_between(ends, ends * 0.8, ends * 1.2, color="#e4e4e4")
        for gpu, part in both.groupby(rows["gpu"].to_numpy()):
            entries[str(gpu)] = ax.plot(
                *part.to_numpy().T, ls="", ms=3, alpha=0.7, **style.gpu_style(str(gpu))
            )[0]
        for axis, word in ((ax.xaxis, "Measured"), (ax.yaxis, "Predicted")):
            style.label_axis(axis, metric, ends)
            unit = axis.get_label_text().rpartition(" ")[2]
            axis.set_label_text(f"{word} {unit}")
        errors = validated[f"error_{metric}"].dropna().abs()
        title = "Throughput" if metric == "throughput" else style.title_of(metric)
        style.finish(ax, title, [f"Median error {errors.median():.1%} over {len(errors)} runs."])
    style.side_legend(ax, [*entries.values(), band], [*entries, "within 20%"])
    return figure
