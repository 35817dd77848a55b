"""Where the bins of `lengths` end. Traces are summarised by the same, without JAX."""

ENDS = (0, 0.2, 0.4, 0.6, 0.75, 0.85, 0.92, 0.96, 0.98, 0.99, 0.995, 0.999, 1)
LONGEST = 0.999
"""The quantile of a lognormal length that stands for the longest."""
