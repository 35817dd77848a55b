"""Reading traffic and latencies from dumps and from a URL."""

import math
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from sweep import InputError
from sweep.deploy.reading import scrape
from sweep.deploy.reading.metrics import observe
from sweep.engines.registry import ENGINES
from sweep.inputs.traffic.histograms import Histogram, requests_like
from tests.tuning.servers import dump, saved

VLLM = ENGINES["vllm"]


def pair(reference, name):
    return [reference / "servers/metrics" / f"{name}.{when}.prom" for when in ("before", "after")]


@pytest.mark.parametrize(
    ("name", "engine", "expected"),
    [
        (
            "vllm-0.21-minimax-conc32",
            "vllm",
            {"requests": 1571, "ttft": 0.0485, "hit_rate": 0.999, "cache_tokens": 444200 * 16},
        ),
        (
            "sglang-minimax-conc32",
            "sglang",
            {"requests": 1571, "ttft": 0.0787, "tpot": 0.0170, "cache_tokens": 6814016},
        ),
        ("vllm-0.32-cpu", "vllm", {"requests": 8, "hit_rate": 896 / 1152, "cache_tokens": 11648}),
    ],
)
def test_real_dumps(reference, name, engine, expected):
    seen = observe(pair(reference, name), 100, ENGINES[engine], [])
    assert {key: getattr(seen, key) for key in expected} == pytest.approx(expected, rel=1e-3)
    means = (144, 8) if "cpu" in name else (10_707_647 / 1571, 2_347_540 / 1571)
    assert (seen.prompts.mean, seen.outputs.mean) == pytest.approx(means)


def test_coarse_and_fine_histograms_of_the_same_requests_agree(reference):
    spreads = []
    for name, engine in ("vllm-0.21-minimax-conc32", "vllm"), ("sglang-minimax-conc32", "sglang"):
        seen = observe(pair(reference, name), 100, ENGINES[engine], [])
        prompts, outputs, *_ = requests_like(seen.prompts, seen.outputs, 40960)
        assert (prompts.mean(), outputs.mean()) == pytest.approx((6816, 1494), abs=1)
        assert np.mean(prompts <= 5000) == pytest.approx((3030 - 2355) / 1571, abs=1e-3)
        spreads.append([lengths.std() / lengths.mean() for lengths in (prompts, outputs)])
    assert spreads[0] == pytest.approx(spreads[1], rel=0.1)


def test_no_request_is_longer_than_the_context():
    prompts = Histogram(300, {200: 30, 500: 100, math.inf: 100})
    inputs, outputs, *_ = requests_like(prompts, Histogram(120, {100: 50, 500: 100}), 512)
    assert (inputs + outputs).max() == 512 and outputs.min() >= 1
    assert (inputs.mean(), outputs.mean()) == pytest.approx((300, 120), abs=1)


def observed(folder, *texts, interval=None, models=()):
    return observe(saved(folder, *texts), interval, VLLM, list(models))


def test_only_what_happened_between_the_dumps_counts(tmp_path):
    texts = dump(100, ttft=1, time=1000), dump(400, ttft=0.4, time=1060)
    for order in texts, texts[::-1]:
        seen = observed(tmp_path, *order)
        assert (seen.request_rate, seen.ttft, seen.hit_rate) == pytest.approx((5, 0.2, 0.1))


@pytest.mark.parametrize("texts", [[dump(5)], [dump(5), dump(9)]])
def test_without_times_it_asks_for_the_interval(tmp_path, texts):
    with pytest.raises(InputError, match="--interval"):
        observed(tmp_path, *texts)


@pytest.mark.parametrize("since", [40, 400])
def test_after_a_restart_only_the_time_since_counts(tmp_path, since):
    def page(requests, started, **time):
        return dump(requests, more={"request_success_created": started}, **time)

    with pytest.warns(UserWarning, match="restarted"):
        seen = observed(tmp_path, page(100, 1, time=1000), page(since, 1080, time=1100))
    assert seen.request_rate == since / 20
    with pytest.raises(InputError, match=r"restarted.*the later one alone"):
        observed(tmp_path, page(100, 1), page(since, 1080), interval=100)


def test_a_counter_that_falls_is_a_restart(tmp_path):
    with pytest.raises(InputError, match="restarted"):
        observed(tmp_path, dump(100), dump(40), interval=100)


def test_ranks_add_up_and_servers_do_not(tmp_path):
    def page(*labels):
        cache = ',block_size="16",num_gpu_blocks="1000"} 1\n'
        return "".join(dump(50, labels=n) + "vllm:cache_config_info{" + n + cache for n in labels)

    ranks = observed(tmp_path, page('engine="0"', 'engine="1"'), interval=10)
    assert (ranks.request_rate, ranks.cache_tokens, ranks.prompts.mean) == (10, 8000, 1000)
    servers = observed(tmp_path, page('instance="a"', 'instance="b"'), interval=10)
    assert (servers.request_rate, servers.cache_tokens) == (5, 16000)


def test_of_several_models_the_servers_own_counts(tmp_path):
    page = dump(10, labels='model_name="a"') + dump(70, labels='model_name="b"')
    assert observed(tmp_path, page, interval=10, models=["b", "x/y"]).requests == 70
    with pytest.raises(InputError, match=r"several models: a, b.*--served-model-name"):
        observed(tmp_path, page, interval=10, models=["x/y"])


def test_tensorrt_llms_counters(tmp_path):
    page = dump(50, more={"kv_cache_max_blocks": 100}).replace("vllm:", "trtllm_")
    page = page.replace("request_time_per", "time_per")
    seen = observe(saved(tmp_path, page), 10, ENGINES["trtllm"], [])
    assert (seen.request_rate, seen.outputs.mean, seen.tpot, seen.cache_tokens) == (
        5,
        300,
        0.02,
        3200,
    )


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["<html>"], r"0\.prom: it has no metrics of vLLM"),
        ([dump(5).replace("vllm:", "sglang:")], "the metrics of SGLang"),
        (["# A comment\nvllm:a{b="], "line 2: not a metric"),
        ([dump(5), dump(5)], "no request finished"),
        ([dump(5).split("\n")[0]], "the lengths are missing"),
        ([dump(5), dump(9, labels='model_name="b"')], "different models"),
        ([dump(1), dump(2), dump(3)], "one or two files"),
    ],
)
def test_a_fault_is_named(tmp_path, texts, message):
    with pytest.raises(InputError, match=message):
        observed(tmp_path, *texts, interval=10)


@contextmanager
def serving(answer):
    """The address of a server on loopback."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(OSError):
                answer(self)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def send(handler, body, status=200, length=None):
    handler.send_response(status)
    if length:
        handler.send_header("Content-Length", length)
    handler.end_headers()
    handler.wfile.write(body)


def test_a_url_is_read_twice(reference, cli):
    pages, paths = [p.read_bytes() for p in pair(reference, "vllm-0.21-minimax-conc32")], []

    def answer(handler):
        paths.append(handler.path)
        send(handler, pages[(len(paths) - 1) % 2])

    with serving(answer) as url:
        seen = observe(url, 0.3, VLLM, [])
        server = "'vllm serve MiniMaxAI/MiniMax-M2.5 -tp 4 --kv-cache-dtype fp8' --gpu gb300"
        outcome = cli(f"tune {server} --metrics {url}/metrics --interval 0.1")
    assert seen.requests == 1571 and seen.seconds >= 0.3 and paths == ["/metrics"] * 4
    assert outcome.code == 0 and "1,571 requests" in outcome.out


def dripping(handler):
    send(handler, b"")
    for _ in range(40):
        handler.wfile.write(b"#")
        time.sleep(0.05)


def endless(handler):
    send(handler, b"")
    while True:
        handler.wfile.write(b"#" * 2**20)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (dripping, "no whole reply came"),
        (endless, "over 16 MiB"),
        (lambda handler: send(handler, b"<html>"), "no metrics of vLLM"),
        (lambda handler: send(handler, b"", status=401), "status 401"),
        (lambda handler: send(handler, dump(5).encode(), length=10**4), "broke off"),
        (lambda handler: handler.wfile.write(b"\0\1\2"), "not HTTP"),
    ],
)
def test_a_bad_reply_is_refused_before_any_wait(answer, message, monkeypatch):
    if answer is dripping:
        monkeypatch.setattr(scrape, "PATIENCE", 0.3)
    with serving(answer) as url, pytest.raises(InputError, match=f"^{url}/metrics: .*{message}"):
        observe(f"{url}/metrics?key=1", 10**6, VLLM, [])


def test_a_server_that_is_down():
    with serving(None) as url:
        pass
    with pytest.raises(InputError, match="cannot be reached"):
        observe(url, 1, VLLM, [])
