import re
from itertools import combinations
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.text import Text

import sweep
from sweep.presentation.plots.style import gpu_style
from tests.cases import FIXTURES, POINT

pytestmark = pytest.mark.filterwarnings("ignore:No price is known")
HOSTILE = "<script>alert(1)</script> $x^$"


@pytest.fixture(scope="module")
def result():
    axes = {"gpu": "all", "tp": [1, 8], "batch_size": [1, 4, 16, 64], "input_tokens": [512, 2048]}
    return sweep.run(POINT | axes, tpot_limit="50 ms", sensitivities=True)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def words(ax):
    return " ".join(text.get_text() for text in ax.texts)


@pytest.mark.parametrize("kind", sweep.plot.__all__)
def test_a_figure_draws_on_the_axes_given_and_says_what_it_holds(result, kind):
    figure, ax = plt.subplots()
    assert getattr(sweep.plot, kind)(result, select={"input_tokens": 512}, ax=ax) is ax
    figure.canvas.draw()
    assert ax.has_data() and "input_tokens = 512" in words(ax)


def test_a_line_shows_the_best_point_and_the_limit(result):
    ax = sweep.plot.line(result, "tpot", "batch_size", select={"gpu": "b200", "input_tokens": 512})
    expected = result.tpot.sel(gpu="b200", input_tokens=512).min("tp")
    np.testing.assert_allclose(ax.lines[0].get_ydata(), expected)
    assert ax.lines[-1].get_ydata() == [0.05, 0.05]
    assert ax.get_ylabel() == "TPOT (ms)" and "Best tpot over tp" in words(ax)


def test_a_gpu_keeps_its_colour(result):
    def colours(part):
        legend = sweep.plot.throughput(part).get_legend()
        pairs = zip(legend.texts, legend.legend_handles, strict=True)
        return {text.get_text(): handle.get_color() for text, handle in pairs}

    assert colours(result.sel(gpu=["mi300x", "b200"])).items() < colours(result).items()


def test_labels_of_a_front_do_not_collide(result):
    ax = sweep.plot.pareto(result)
    ax.figure.canvas.draw()
    boxes = [Text.get_window_extent(text) for text in ax.texts]
    assert len(boxes) > 5 and not any(a.overlaps(b) for a, b in combinations(boxes, 2))


@pytest.mark.parametrize(
    ("name", "start"), [("a.png", b"\x89PNG"), ("a.svg", b"<?xml"), ("a.pdf", b"%PDF")]
)
def test_the_command_writes_each_format(cli, name, start):
    assert cli(f"plot '{FIXTURES}/format-1.nc' -o {name}").code == 0
    assert Path(name).read_bytes().startswith(start)


def test_a_report_stands_alone_and_keeps_text_as_text(cli):
    gpus = {HOSTILE: {"base": "b200", "price": 0.5}}
    grid = POINT | {"gpu": ["h200-sxm", HOSTILE], "tp": [1, 2], "tpot_limit": "40 ms"}
    sweep.run(grid, gpus=gpus, title=HOSTILE, out="r.nc").close()
    assert cli("report r.nc").code == 0
    page, scripts = Path("r.html").read_text().split('<script id="points"')
    assert HOSTILE not in scripts and "<script src" not in scripts
    assert "<script" not in page and "&lt;script&gt;" in page
    links = re.findall(r'(?:src|href)="([^"]{5})', page)
    assert links and set(links) == {"data:"}
    for fact in ("the SLO on the time per token", "Expected error", "2026-", "given by the user"):
        assert fact in page


def test_a_report_of_nothing_feasible_says_why(cli):
    sweep.run(POINT, gpu="l4", out="r.nc").close()
    assert cli("report r.nc").code == 0
    assert "too little memory for the model" in Path("r.html").read_text()


def test_eight_gpus_of_ones_own_can_be_told_apart():
    styles = [gpu_style(f"chip-{number}") for number in range(8)]
    assert len({(style["color"], style["marker"]) for style in styles}) == 8


def test_wrt_can_be_selected_but_makes_no_groups(result):
    select = {"gpu": "b200", "tp": 8, "batch_size": 4, "input_tokens": 512, "wrt": "peak_flops"}
    assert len(sweep.plot.sensitivities(result, select=select).patches) == 3
    with pytest.raises(sweep.InputError, match="The dimensions are gpu"):
        sweep.pareto(result, by="wrt")
