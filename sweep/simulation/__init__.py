"""Requests simulated step by step, as a check on the analytical model."""
