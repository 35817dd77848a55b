"""The flags of offload, whose units differ between the engines, and the routers."""

import json
from pathlib import Path

import pytest
from pytest import approx

from tests.deploy.launched import SMALL, SPLIT, launch, options, run
from tests.deploy.test_containers import manifests, pods

SESSIONS = {"prefix_reuse": 0.9, "tp": 2}
OFFLOADED = SESSIONS | {"host_cache": "100 GiB"}
WITH_DISK = OFFLOADED | {"disk_cache": "1 TB"}
TWO = {"users": 200, "max_batch_size": 100, "ttft_limit": 1, "host_cache": 0}


def served(point, script="serve.sh", **changes):
    return run(launch(point, **changes) / script)


def test_vllm_takes_gibibytes_over_all_ranks():
    assert served(SMALL | OFFLOADED)["--kv-offloading-size"] == "200"


def test_sglang_takes_gigabytes_for_each_rank():
    ran = served(SMALL | WITH_DISK, engine="sglang")
    assert ran["--hicache-size"] == "108" and "--enable-hierarchical-cache" in ran.words
    assert ran["--hicache-storage-backend"] == "file"


def test_trtllm_takes_bytes():
    cache = options(served(SMALL | WITH_DISK, engine="trtllm"))["kv_cache_config"]
    assert (cache["host_cache_size"], cache["disk_cache_size"]) == (100 * 2**30, 10**12)


def test_vllm_reaches_a_disk_through_a_connector():
    ran = served(SMALL | WITH_DISK)
    config = json.loads(ran["--kv-transfer-config"])["kv_connector_extra_config"]
    assert config["cpu_bytes_to_use"] == 200 * 2**30 and ran["--kv-offloading-size"] is None
    assert config["spec_name"] == "TieringOffloadingSpec"


def test_only_the_prefill_pool_offloads_and_it_still_sends_its_caches():
    folder = launch(SPLIT | OFFLOADED)
    prefill, decode = (
        json.loads(run(folder / script)["--kv-transfer-config"])
        for script in ("prefill.sh", "decode.sh")
    )
    connectors = prefill["kv_connector_extra_config"]["connectors"]
    assert [each["kv_connector"] for each in connectors] == ["NixlConnector", "OffloadingConnector"]
    assert decode == {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}


def test_a_pod_has_room_for_its_host_cache():
    pod = pods(manifests(SMALL | OFFLOADED))[0]["spec"]
    assert pod["containers"][0]["resources"]["requests"]["memory"] == "200Gi"
    assert any(v.get("emptyDir", {}).get("sizeLimit") == "232Gi" for v in pod["volumes"])


@pytest.mark.parametrize(
    ("changes", "policy"),
    [
        (SESSIONS, "cache_aware"),
        ({"prefix_hit_rate": 0.9}, "cache_aware"),
        (SESSIONS | {"routing": "round-robin"}, "round_robin"),
        ({}, "round_robin"),
    ],
)
def test_the_router_is_the_one_that_was_assumed(changes, policy):
    ran = run(launch(SMALL | TWO | changes) / "router.sh", SERVE_HOSTS="a a")
    assert ran["--policy"] == policy


def test_the_benchmark_sends_the_predicted_hits_to_every_replica():
    folder = launch(SMALL | TWO | SESSIONS, input_tokens=2000)
    sent = [json.loads(line) for line in Path(folder, "requests.jsonl").read_text().splitlines()]
    assert len({request["hash_ids"][0] for request in sent}) == 2
    first, _, third = (set(request["hash_ids"]) for request in sent[:3])
    assert len(first & third) / len(first) == approx(0.9, abs=0.05)
