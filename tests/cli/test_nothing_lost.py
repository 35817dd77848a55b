"""No command replaces one of its inputs, and none writes before its checks have passed."""

import gc
import os
import signal
import time
from pathlib import Path

import pandas as pd
import pytest

import sweep
from sweep.execution.interrupts import interruptible
from tests.cases import FIXTURES

POINT = "--model llama-3.1-8b --gpu h100-sxm"
LENGTHS = "--input-tokens 100 --output-tokens 10"
PLAN = f"plan {POINT} {LENGTHS} --engine vllm --tp 1 --serving continuous --tpot-limit 50ms"
FILES = {
    "log.csv": "timestamp,input_tokens,output_tokens\n0,100,10\n1,200,20\n",
    "grid.toml": 'model = "llama-3.1-8b"\ngpu = "h100-sxm"\ntrace = "log.csv"\n',
    "cases.csv": "batch_size,measured_tpot\n1,0.007\n8,0.008\n16,0.009\n",
}


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        f"run {POINT} --trace log.csv -o log.csv",
        f"evaluate cases.csv {POINT} --trace log.csv -o log.csv",
        f"evaluate cases.csv {POINT} {LENGTHS} -o ./cases.csv",
        f"validate cases.csv {POINT} {LENGTHS} -o cases.csv",
        f"calibrate cases.csv {POINT} {LENGTHS} --engine vllm -o cases.csv",
        "simulate grid.toml -o log.csv",
        "simulate grid.toml -o link.csv",
        "pareto grid.toml -o log.csv",
        "plan grid.toml -o log.csv",
        "run grid.toml -o grid.toml",
        "run old.nc -o old.nc",
    ],
)
def test_no_output_replaces_an_input(cli, line):
    for name, text in FILES.items():
        Path(name).write_text(text)
    Path("link.csv").symlink_to("log.csv")
    Path("old.nc").write_bytes((FIXTURES / "format-1.nc").read_bytes())
    before = contents()
    outcome = cli(line)
    assert (outcome.code, contents()) == (2, before)
    assert "would replace the input" in outcome.err


def test_nor_from_python():
    Path("log.csv").write_text(FILES["log.csv"])
    with pytest.raises(sweep.InputError, match="would replace the input"):
        sweep.run(model="llama-3.1-8b", gpu="h100-sxm", trace="log.csv", out="log.csv")
    assert Path("log.csv").read_text() == FILES["log.csv"]


def test_a_plan_checks_its_launch_folder_first(cli):
    Path("old.nc").write_text("earlier")
    Path("launch").mkdir()
    Path("launch/serve.sh").write_text("echo my own")
    before = contents()
    assert cli(f"{PLAN} -o old.nc --launch launch").code == 2
    assert contents() == before


def test_a_plan_is_written_as_its_suffix_says(cli):
    assert cli(f"{PLAN} -o plan.csv").code == 0
    assert set(pd.read_csv("plan.csv").gpu) == {"h100-sxm"}


class InterruptedWhenCollected:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(1)


@pytest.mark.parametrize("seconds_of_work", [0, 5])
def test_ctrl_c_during_a_garbage_collection_still_stops(seconds_of_work):
    steps = []
    with pytest.raises(KeyboardInterrupt), interruptible():
        InterruptedWhenCollected()
        gc.collect()
        for step in range(100 * seconds_of_work):
            time.sleep(0.01)
            steps.append(step)
    assert len(steps) < 500
