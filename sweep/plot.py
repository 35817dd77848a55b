"""Figures of a result. Each function returns the matplotlib axes that it drew on.

Of the dimensions that a figure does not show, choices are reduced to their best point and
conditions are held at their middle value; a note on the figure says which.
"""

from sweep.presentation.plots.fronts import pareto, throughput
from sweep.presentation.plots.point import operations, roofline, sensitivities
from sweep.presentation.plots.surfaces import heatmap, line

__all__ = ["heatmap", "line", "operations", "pareto", "roofline", "sensitivities", "throughput"]
