"""Requests replayed step by step, as a check on the closed forms."""
