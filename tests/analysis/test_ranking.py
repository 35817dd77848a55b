import numpy as np
import pandas as pd

from sweep.results.ranking import ranked


def order(goal, **rows):
    plain = {"serving": "continuous", "tp": 1, "pp": 1, "draft_tokens": 0}
    table = pd.DataFrame([plain | row for row in rows.values()], index=list(rows))
    return list(ranked(table, goal).index)


def test_of_equals_the_simpler_leads():
    cost = "fleet_cost_per_hour"
    assert order(
        cost,
        disaggregated={cost: 10, "serving": "disaggregated"},
        speculating={cost: 10, "draft_tokens": 3},
        expensive={cost: 11},
        plain={cost: 10},
        cheap={cost: 9, "serving": "disaggregated", "pp": 2},
    ) == ["cheap", "plain", "speculating", "disaggregated", "expensive"]


def test_rows_without_a_price_come_last_by_their_gpus():
    cost = "fleet_cost_per_hour"
    assert order(
        cost,
        large={cost: np.nan, "fleet_gpus": 4},
        small={cost: np.nan, "fleet_gpus": 2},
        priced={cost: 5000, "fleet_gpus": 900},
    ) == ["priced", "small", "large"]


def test_more_load_is_better():
    load = "fleet_request_throughput"
    assert order(load, less={load: 1}, more={load: 2}) == ["more", "less"]
