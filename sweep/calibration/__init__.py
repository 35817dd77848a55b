"""Predictions against measurements: errors, fits and error bars."""
