"""A simulation's latencies over time."""

import pandas as pd
from matplotlib.figure import Figure

from sweep.presentation.plots import style

SLICES = 60


def timeline_figure(requests: pd.DataFrame, limits: dict[str, float]) -> Figure:
    """Each request by its arrival, with running percentiles, the SLOs and the arrival rate."""
    figure = Figure(figsize=(style.SIZE[0], 7), layout="constrained")
    *panels, below = figure.subplots(3, 1, sharex=True, height_ratios=(3, 3, 1.4))
    slices = requests.groupby(pd.cut(requests["arrival"], SLICES), observed=True)
    middles = slices["arrival"].mean()
    for ax, (metric, limit) in zip(panels, limits.items(), strict=True):
        style.new_axes(ax).grid(alpha=0.25)
        ax.plot(
            requests["arrival"],
            requests[metric],
            ".",
            ms=2,
            color="#bbbbbb",
            rasterized=True,
            label="request",
        )
        for share, name, colour in ((0.5, "median", "#1f78b4"), (0.99, "p99", "#d95f02")):
            ax.plot(middles, slices[metric].quantile(share), color=colour, lw=1.3, label=name)
        if limit < float("inf"):
            ax.axhline(limit, color="black", ls="--", lw=1, label="SLO")
        style.label_axis(ax.yaxis, metric, requests[metric].dropna())
        style.side_legend(ax, *ax.get_legend_handles_labels())
    span = max(requests["arrival"].max() - requests["arrival"].min(), 1e-9)
    style.new_axes(below).hist(
        requests["arrival"], SLICES, weights=[SLICES / span] * len(requests), color="#999999"
    )
    below.set(xlabel="Arrival (s)", ylabel="Requests/s")
    style.finish(
        panels[0], "Latency over time", [f"{len(requests):,} requests, simulated step by step."]
    )
    return figure
