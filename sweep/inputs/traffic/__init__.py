"""Traces and latency presets."""
