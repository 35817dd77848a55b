"""How far to trust a prediction: what was measured, and the error bars."""
