"""Predictions against measurements: errors and fits."""
