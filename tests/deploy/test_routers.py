"""The makers' own routers, on loopback, in front of stand-ins for the servers."""

import argparse
import importlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.deploy.launched import SMALL, SPLIT, launch
from tests.deploy.test_containers import manifests, pods

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the routers are built for Linux")
HOST = f"127.{os.getpid() % 250 + 1}.{os.getpid() // 250 % 250}.1"  # The ports are fixed.
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class StandIn(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({"model_path": "m", "served_model_name": "m", "data": [{"id": "m"}]})

    def do_POST(self):
        self.server.received.append(
            json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        )
        choice = {"index": 0, "text": str(self.server.server_port)}
        self.answer({"choices": [choice], "kv_transfer_params": {"remote_block_ids": [1]}})

    def answer(self, document):
        body = json.dumps(document).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def stand_in(port):
    with ThreadingHTTPServer((HOST, port), StandIn) as server:
        server.received = []
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server.received
        server.shutdown()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def answers(folder, ports, enough):
    """The ports that answered through the router, and what each stand-in received."""
    port, hosts = free_port(), f"{HOST} {HOST}"
    flags = ["--host", "127.0.0.1", "--port", port]
    flags += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    environment = {f"{role}_HOSTS": hosts for role in ("SERVE", "PREFILL", "DECODE")}
    environment |= {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "HF_HUB_OFFLINE": "1"}
    body = json.dumps({"model": "m", "prompt": "Hello", "max_tokens": 4}).encode()
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions", body, {"Content-Type": "application/json"}
    )
    with ExitStack() as stack:
        received = {each: stack.enter_context(stand_in(each)) for each in ports}
        router = subprocess.Popen([folder / "router.sh", *flags], env=environment)
        stack.enter_context(router)
        stack.callback(router.kill)
        answered, deadline = set(), time.monotonic() + 60
        while not (enough <= answered and all(received.values())) and time.monotonic() < deadline:
            assert router.poll() is None
            with suppress(OSError), DIRECT.open(request, timeout=10) as response:
                answered.add(int(json.load(response)["choices"][0]["text"]))
            time.sleep(0.05)
        return answered, received


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_requests_reach_each_replica(engine):
    folder = launch(SMALL, engine=engine, users=200, max_batch_size=100, ttft_limit=1)
    assert answers(folder, (8000, 8010), {8000, 8010})[0] == {8000, 8010}


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_request_passes_through_both_pools(engine):
    answered, received = answers(
        launch(SPLIT, engine=engine), (8100, 8110, 8200, 8210), {8200, 8210}
    )
    assert answered == {8200, 8210} and all(received.values())
    if engine == "sglang":
        assert [received[port][0]["bootstrap_port"] for port in (8100, 8110)] == [5600, 5610]
    else:
        assert received[8200][0]["kv_transfer_params"]["remote_block_ids"] == [1]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("point", [SMALL, SPLIT])
def test_in_kubernetes_the_router_selects_the_pools_pods(engine, point):
    *servers, router = pods(manifests(point, engine=engine))
    words = router["spec"]["containers"][0]["args"]
    arguments = importlib.import_module(f"{engine}_router.router_args").RouterArgs
    arguments.add_cli_args(parser := argparse.ArgumentParser())
    read = arguments.from_cli_args(parser.parse_args(words[words.index("--host") :]))
    selectors = [read.prefill_selector, read.decode_selector] if point is SPLIT else [read.selector]
    for selector, pod in zip(selectors, servers, strict=True):
        assert selector and selector.items() <= pod["metadata"]["labels"].items()
        assert (
            pod["spec"]["containers"][0]["ports"][0]["containerPort"] == read.service_discovery_port
        )
    if engine == "sglang" and point is SPLIT:
        assert servers[0]["metadata"]["annotations"] == {read.bootstrap_port_annotation: "5600"}
