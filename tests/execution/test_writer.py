"""Real processes that are interrupted, killed, or run out of room."""

import contextlib
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import xarray as xr

import sweep
from tests.cases import POINT

GRID = """model = "llama-3.1-8b"
gpu = "h200-sxm"
compute_scale = { start = 0.5, stop = 2, num = 24 }
batch_size = { start = 1, stop = 128 }
input_tokens = { start = 64, stop = 4096, step = 64 }
output_tokens = { start = 8, stop = 512, step = 8 }
outputs = ["tpot"]
"""
# The command, made slow enough between blocks to be caught in the middle.
# A shell starts its background jobs with Ctrl-C ignored, and children inherit that.
SLOWLY = """
import signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)
from sweep.cli.main import main
from sweep.execution.blocks import Task
finish = Task.finish
Task.finish = lambda *arguments: time.sleep(0.3) or finish(*arguments)
main()
"""
JOURNAL, PARTIAL = Path(".r.nc.journal"), Path(".r.nc.partial")


def start(slowly=False):
    program = ["-c", SLOWLY] if slowly else ["-m", "sweep"]
    command = [sys.executable, *program, "run", "grid.toml", "-o", "r.nc"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **pipes)


def finish(process):
    errors = process.communicate(timeout=300)[1]
    assert "Traceback" not in errors
    return process.returncode, errors


def midway():
    process, deadline = start(slowly=True), time.monotonic() + 300
    while not (JOURNAL.exists() and JOURNAL.read_text().count("\n") > 3):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)
    return process


@pytest.fixture(scope="module")
def left_by_a_kill(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("killed")):
        Path("grid.toml").write_text(GRID)
        process = midway()
        process.kill()
        finish(process)
    return folder


@pytest.fixture
def killed_midway(left_by_a_kill):
    for file in (JOURNAL, PARTIAL):
        shutil.copy(left_by_a_kill / file, file)


@pytest.fixture
def run_again(cli):
    def run(*flags):
        outcome = cli(shlex.join(["run", "grid.toml", "-o", "r.nc", *flags]))
        return outcome.code, outcome.err

    return run


def assert_whole(**changes):
    with sweep.open("r.nc") as result:
        xr.testing.assert_identical(result.compute(), sweep.run("grid.toml", **changes))
    assert sorted(path.name for path in Path().iterdir()) == ["grid.toml", "r.nc"]


@pytest.fixture(autouse=True)
def earlier(_in_a_scratch_folder):
    Path("grid.toml").write_text(GRID)
    sweep.run(POINT, out="r.nc").close()
    return Path("r.nc").read_bytes()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.study
def test_a_stopped_run_loses_nothing_and_resumes(stop, earlier, run_again):
    process = midway()
    process.send_signal(stop)
    assert finish(process)[0] in (130, -signal.SIGKILL)
    assert Path("r.nc").read_bytes() == earlier
    with pytest.raises(sweep.InputError, match="incomplete"):
        sweep.open(PARTIAL)

    code, errors = run_again()
    assert code == 0 and "Resuming" in errors and "damaged" not in errors
    assert_whole()


@pytest.mark.parametrize("change", ["--tp=2", "--gpus=h200-sxm = { price = 1 }"])
def test_another_grid_or_catalog_is_not_resumed(change, killed_midway, run_again):
    assert run_again(change) == (0, "")
    assert_whole(**{"tp": 2} if "tp" in change else {"gpus": {"h200-sxm": {"price": 1}}})


def test_another_version_is_not_resumed(monkeypatch, caplog, killed_midway):
    monkeypatch.setattr("sweep.results.writer.__version__", "99")
    with caplog.at_level("INFO", "sweep"):
        sweep.run("grid.toml", out="r.nc").close()
    assert not caplog.text
    assert_whole()


def test_damaged_blocks_are_computed_again(killed_midway, run_again):
    with PARTIAL.open("rb+") as file:
        file.seek(1_000_000)
        file.write(np.ones(1000).tobytes())
    code, errors = run_again()
    assert code == 0 and "damaged" in errors
    assert_whole()


@pytest.mark.skipif(sys.platform != "linux", reason="it limits another process's files")
def test_running_out_of_room_loses_nothing(earlier, run_again):
    process = start()
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (30_000_000, 30_000_000))
    code, errors = finish(process)
    assert code == 2 and "may be full" in errors
    assert Path("r.nc").read_bytes() == earlier
    code, errors = run_again()
    assert code == 0 and "Resuming" in errors
    assert_whole()


def test_a_disk_that_fills_up_stops_the_run_in_time(monkeypatch, caplog, earlier):
    def usage(_):
        return SimpleNamespace(free=0 if PARTIAL.exists() and PARTIAL.stat().st_size > 2e7 else 1e9)

    with monkeypatch.context() as patch, pytest.raises(sweep.InputError, match="No space left"):
        patch.setattr("shutil.disk_usage", usage)
        sweep.run("grid.toml", out="r.nc")
    assert Path("r.nc").read_bytes() == earlier
    with caplog.at_level("INFO", "sweep"):
        sweep.run("grid.toml", out="r.nc").close()
    assert "Resuming" in caplog.text and "damaged" not in caplog.text
    assert_whole()


@pytest.mark.study
def test_a_second_run_is_turned_away(run_again):
    first = midway()
    first.send_signal(signal.SIGSTOP)
    code, errors = run_again("--tp=2")
    first.send_signal(signal.SIGCONT)
    assert code == 2 and "another run is writing" in errors
    assert finish(first)[0] == 0
    assert_whole()


def test_a_result_that_is_open_can_be_replaced():
    with sweep.open("r.nc") as old:
        before = old.tpot.values
        with sweep.run(POINT, tp=2, out="r.nc") as new:
            assert new.tp.item() == 2 and new.tpot.values != before


@pytest.mark.parametrize("out", [".", "grid.toml/r.nc"])
def test_an_unwritable_output(out):
    with pytest.raises(sweep.InputError, match="cannot be written"):
        sweep.run("grid.toml", out=out)
