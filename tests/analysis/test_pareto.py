import numpy as np
import pandas as pd
import pytest

import sweep
from sweep.results.reader import load_grid
from sweep.results.run import blocks_for
from tests.cases import LLAMA

GRID = LLAMA | {
    "gpu": ["h100-sxm", "twin", "b200", "mi300x"],
    "gpus": {"twin": {"base": "b200"}},
    "tp": [1, 2, 3, 8],
    "batch_size": range(1, 200, 7),
    "input_tokens": [500, 4000],
    "output_tokens": 200,
    "tpot_limit": "60 ms",
}
COST = "cost_per_million_tokens"


def brute_force(result, signs, by):
    """The coordinates of the points that no other of their group dominates."""
    points = result.to_dataframe().reset_index()
    points = points[(points.status == 0) & np.isfinite(points[list(signs)]).all(axis=1)]
    front = set()
    for _, group in points.groupby(by) if by else [(None, points)]:
        values = group[list(signs)].to_numpy(float) * list(signs.values())
        beaten = [((values <= row).all(1) & (values < row).any(1)).any() for row in values]
        front |= places(group[~np.array(beaten)], result)
    return front


def places(table, result):
    return set(table[list(result.status.dims)].itertuples(index=False))


@pytest.fixture(scope="module")
def result():
    return sweep.run(GRID)


def test_the_default_front_is_kept_apart_by_condition_and_has_ties(result):
    front = sweep.pareto(result)
    assert places(front, result) == brute_force(result, {COST: 1, "tpot": 1}, ["input_tokens"])
    assert (front.gpu == "twin").sum() == (front.gpu == "b200").sum() > 0


@pytest.mark.parametrize("by", [[], ["gpu"], ["tp", "input_tokens"]])
@pytest.mark.parametrize(
    "signs",
    [
        {"ttft": 1},
        {"throughput_per_gpu": -1, "tpot": 1},
        {"gpu_count": 1, "price": 1, "batch_size": -1},
        {COST: 1, "ttft": 1, "tpot": 1, "energy_per_token": 1},
    ],
)
def test_any_objectives_and_groups(result, signs, by):
    minimize, maximize = ([name for name in signs if signs[name] == s] for s in (1, -1))
    front = sweep.pareto(result, minimize, maximize, by)
    assert places(front, result) == brute_force(result, signs, by)


@pytest.mark.parametrize("seed", range(4))
def test_assigned_variables_with_ties_gaps_and_either_sign(result, seed):
    random = np.random.default_rng(seed)
    choices = [*range(-6, 7), np.nan, 1e300, 1 + 1e-12]
    own = {n: (result.status.dims, random.choice(choices, result.status.shape)) for n in "ab"}
    assigned = result.assign(own)
    front = sweep.pareto(assigned, "a", "b", by=[])
    assert places(front, result) == brute_force(assigned, {"a": 1, "b": -1}, [])


def test_select_narrows_before_the_front_is_taken(result):
    front = sweep.pareto(result, select={"gpu": ["H100 SXM", "mi300x"], "input_tokens": 500})
    part = result.sel(gpu=["h100-sxm", "mi300x"], input_tokens=[500])
    assert places(front, result) == brute_force(part, {COST: 1, "tpot": 1}, [])


def test_a_grid_a_file_and_memory_give_one_front():
    grid = GRID | {"batch_size": range(1, 257), "max_batched_tokens": range(256, 16385, 64)}
    grid |= {"outputs": [COST, "tpot"]}
    result = sweep.run(grid)
    sweep.run(grid, out="r.nc").close()
    front = sweep.pareto(result)
    assert result.status.size > 2e6
    for source in (grid, "r.nc"):
        pd.testing.assert_frame_equal(sweep.pareto(source), front)

    # Too many for brute force. In order of cost, a point is on the front if it sets a record.
    points = result.sel(input_tokens=500).to_dataframe().query("status == 0")
    pairs = points[[COST, "tpot"]].drop_duplicates().sort_values([COST, "tpot"])
    records = pairs[pairs.tpot < pairs.tpot.cummin().shift(fill_value=np.inf)]
    assert (front.input_tokens == 500).sum() == len(points.merge(records))


def test_gpus_without_a_price_are_left_out_and_named():
    with pytest.warns(UserWarning, match="No price is known for mi300a"):
        front = sweep.pareto(GRID | {"gpu": ["h100-sxm", "mi300a"]})
    assert set(front.gpu) == {"h100-sxm"}


def test_hardware_at_an_unchanged_price_is_warned_of():
    with pytest.warns(UserWarning, match="bandwidth_scale.*unchanged price"):
        sweep.pareto(GRID | {"bandwidth_scale": [1, 2]})


def test_nothing_feasible_gives_an_empty_front():
    assert sweep.pareto(GRID | {"tp": 3}).empty


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"minimize": "tpto"}, 'Did you mean "tpot"'),
        ({"minimize": "tpot", "maximize": "tpot"}, "twice"),
        ({"minimize": "replicas"}, "no numbers for replicas"),
        ({"select": {"tp": 5}}, "tp"),
    ],
)
def test_bad_questions(result, arguments, message):
    with pytest.raises(sweep.InputError, match=message):
        sweep.pareto(result, **arguments)


def test_a_grids_boxes_do_not_depend_on_the_variables_read():
    lengths = {"input_tokens": range(1, 201), "output_tokens": range(1, 201)}
    grid = load_grid({"model": "qwen3-8b", "gpu": "b200", "batch_size": range(1, 101)}, lengths)
    assert blocks_for(grid, ("tpot",)).boxes == blocks_for(grid, grid.variables).boxes
