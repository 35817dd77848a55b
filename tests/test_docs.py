"""Every example in the manual runs and prints what the page shows, and every grid runs."""

import inspect
import re
import runpy
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from distributed import LocalCluster

import sweep
import sweep.plot
from tests.cases import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NUMBER = r"\d[\d,]*\.?\d*"
# This suite itself, and the servers that tests/execution/test_stream.py starts.
RUN_ELSEWHERE = ("scripts/test", "dask ")
SCHEDULER = "tcp://scheduler-host:8786"


def is_like(shown, printed):
    """The same words, and numbers within 2%, since processors round differently."""
    words = (re.sub(NUMBER, "0", line).split() for line in (shown, printed))
    first, second = (
        [float(number.replace(",", "")) for number in re.findall(NUMBER, line)]
        for line in (shown, printed)
    )
    return next(words) == next(words) and first == pytest.approx(second, rel=0.02)


def run_commands(text, cli):
    printed = ""
    for line in text.replace("\\\n", "").splitlines():
        if line.startswith(RUN_ELSEWHERE):
            continue
        words = re.fullmatch(r"(?:scripts/)?sweep (.*?)(?: +#.*)?", line)[1]
        if SCHEDULER in words:
            with LocalCluster(n_workers=1, processes=False, dashboard_address=None) as cluster:
                outcome = cli(words.replace(SCHEDULER, cluster.scheduler_address))
        else:
            outcome = cli(words)
        assert outcome.code == 0, f"{line}\n{outcome.err}"
        printed += outcome.out
    return printed


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def case(page):
    marks = [] if page.name == "README.md" else [pytest.mark.study]
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", list(map(case, PAGES)))
def test_the_examples_on_a_page(page, cli, capsys):
    shutil.copytree(ROOT / "grids", "grids")
    text, names, printed = page.read_text(encoding="utf-8"), {}, ""
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "sh":
            printed = run_commands(code, cli)
        elif language == "python":
            exec(code, names)
            printed = capsys.readouterr().out
        elif language == "text":
            for shown in code.splitlines():
                assert any(is_like(shown, line) for line in printed.splitlines()), printed
        else:
            assert language in ("toml", "csv")
            Path(code.split("\n")[0].removeprefix("# ")).write_text(code)
    plt.close("all")
    for target, anchor in re.findall(r'(?:\]\(|src=")([^)"#]+)#?([^)"]*)', text):
        assert (page.parent / target).exists()
        assert not anchor or anchor in anchors(page.parent / target)


def test_every_public_argument_is_explained():
    public = [getattr(module, name) for module in (sweep, sweep.plot) for name in module.__all__]
    functions = list(filter(inspect.isfunction, public))
    assert len(functions) > 15
    for function in functions:
        explained = re.findall(r"^    \**(\w+): ", inspect.getdoc(function), re.MULTILINE)
        assert explained == list(inspect.signature(function).parameters), function.__name__


def test_generated_tables_are_current():
    refreshed = runpy.run_path(str(ROOT / "scripts/reference.py"))["refreshed"]
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        assert refreshed(text) == text, "run scripts/reference"


@pytest.mark.parametrize(
    "grid", sorted((ROOT / "grids").glob("*.toml")), ids=lambda grid: grid.stem
)
@pytest.mark.study
def test_a_shipped_grid(grid, cli):
    outcome = cli(f"run '{grid}'")
    assert outcome.code == 0 and "feasible" in outcome.out
    with sweep.open(f"results/{grid.stem}.nc") as result:
        assert (result.status == 0).any()
        assert ((result.throughput > 0) | (result.status != 0)).all()
