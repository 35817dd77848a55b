"""From the tokens that a server's speculative decoding emits to its acceptance rate."""

import numpy as np

from sweep.execution import interpreter
from sweep.formulas.traffic.request import accepted_tokens


def acceptance_rate(draft_tokens: float, emitted: float) -> float:
    """That at which a step emits so many tokens, to three digits."""
    rates = np.linspace(0, 1, 1001)
    lengths = interpreter.call(accepted_tokens, float(draft_tokens), rates)
    return round(float(np.interp(emitted, lengths, rates)), 3)
