import gc
import os
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parent.parent
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".jax_cache"))
os.environ["MPLBACKEND"] = "agg"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin.
gc.set_threshold(200_000)  # As the command does, since tracing makes many small objects.


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked `study`")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("study")])
        items[:] = [item for item in items if not item.get_closest_marker("study")]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")  # Or lines would wrap with the terminal.


@pytest.fixture(scope="session")
def reference():
    """The folder of published measurements and configs, which is not part of the project."""
    folder = Path(os.environ.get("SWEEP_REFERENCE", ROOT.parent / "shared" / "reference"))
    if not folder.is_dir():
        reason = f"the reference data is not in {folder}; SWEEP_REFERENCE names another place"
        (pytest.fail if os.environ.get("SWEEP_REQUIRE_REFERENCE") else pytest.skip)(reason)
    return folder


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Run a command line in this process."""
    import shlex

    from sweep.cli.main import main

    def call(line):
        with pytest.raises(SystemExit) as stopped:
            main(shlex.split(line))
        return Outcome(stopped.value.code or 0, *capsys.readouterr())

    return call
