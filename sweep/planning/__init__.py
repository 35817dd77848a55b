"""Decisions about a deployment or a chip."""
