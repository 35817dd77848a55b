"""Datasets and their files; selection, Pareto fronts and the ranking."""
