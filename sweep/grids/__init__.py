"""Grids and tables of points, with names resolved and defaults filled in."""
