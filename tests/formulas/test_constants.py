"""No fitted constant, and no use of one, can change unnoticed.

`pinned.csv` has points that between them use every constant, with their predictions. Those
say what was predicted, not what is true. After a new fit, or a formula that is meant to change
them, evaluate the table again and review the difference.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sweep
from sweep.engines.constants import CONSTANTS
from sweep.engines.profile import Profile
from sweep.engines.registry import REAL_ENGINES

PINNED = pd.read_csv(Path(__file__).with_name("pinned.csv"))
METRICS = ["ttft", "tpot", "energy_per_token"]
TOLERANCE = 1e-3


def changes():
    found = sweep.evaluate(PINNED.drop(columns=METRICS), outputs=METRICS)
    return (found[METRICS] / PINNED[METRICS] - 1).abs().fillna(np.inf).max(axis=1)


def test_the_pinned_predictions_hold():
    assert PINNED[changes() > TOLERANCE].empty


@pytest.mark.parametrize("name", CONSTANTS)
def test_ten_times_a_constant_moves_a_pinned_prediction_of_every_engine(name, monkeypatch):
    shipped = Profile.on

    def tenfold(profile, setup):
        constants = shipped(profile, setup)
        return constants | {name: 10 * constants[name]}

    monkeypatch.setattr(Profile, "on", tenfold)
    assert set(PINNED.engine[changes() > 2 * TOLERANCE]) == set(REAL_ENGINES)
