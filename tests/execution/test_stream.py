"""A real local cluster, started as a user would start it."""

import json
import subprocess
import sys
import time

import pandas as pd
import pytest
import xarray as xr
from distributed import Client

import sweep
from sweep.execution.blocks import Blocks
from tests.cases import LLAMA

GRID = LLAMA | {
    "gpu": ["h100-sxm", "h200-sxm", "b200", "mi300x"],
    "tp": [1, 2, 4, 8],
    "batch_size": range(1, 257),
    "input_tokens": range(64, 4097, 64),
    "output_tokens": range(16, 513, 16),
    "outputs": ["tpot", "cost_per_million_tokens"],
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The scheduler's address and the worker processes, each in a folder of its own."""
    processes = []

    def dask(*words):
        command = [sys.executable, "-m", "dask", *words, "--host", "127.0.0.1", "--no-dashboard"]
        command += ["--dashboard-address", "127.0.0.1:0"]
        folder = tmp_path_factory.mktemp("dask")
        processes.append(subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL))

    file = tmp_path_factory.mktemp("scheduler") / "address.json"
    try:
        dask("scheduler", "--port", "0", "--scheduler-file", str(file))
        while not (file.exists() and file.read_text().strip().endswith("}")):
            assert processes[0].poll() is None
            time.sleep(0.1)
        address = json.loads(file.read_text())["address"]
        for _ in range(2):
            dask("worker", address, "--nthreads", "1", "--no-nanny")
        with Client(address) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.study
def test_a_cluster_gives_the_same_result(cluster):
    with Client(cluster[0]) as client:
        xr.testing.assert_identical(sweep.run(GRID, scheduler=client), sweep.run(GRID))


@pytest.mark.study
def test_a_cluster_gives_the_same_front(cluster):
    front = sweep.pareto(GRID, by="input_tokens", scheduler=cluster[0])
    pd.testing.assert_frame_equal(front, sweep.pareto(GRID, by="input_tokens"))


@pytest.mark.study
def test_a_worker_is_killed_midway(cluster, monkeypatch):
    (address, workers), task = cluster, Blocks.task

    def task_and_kill(plan, number):
        if number == len(plan.boxes) - 2:
            workers[0].kill()
        return task(plan, number)

    monkeypatch.setattr(Blocks, "task", task_and_kill)
    with sweep.run(GRID, scheduler=address, out="r.nc") as result:
        assert workers[0].wait(10) < 0
        xr.testing.assert_identical(result.compute(), sweep.run(GRID))


def test_a_scheduler_must_be_a_client_or_an_address():
    with pytest.raises(sweep.InputError, match="scheduler: expected a Dask client"):
        sweep.run(GRID, scheduler=8786)
