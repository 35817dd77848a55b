"""The `compose` and `kubernetes` targets."""

import json
import re
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml

import sweep
from tests.deploy.launched import SMALL, SPLIT, WIDE, awkward_model, launch, run
from tests.inputs.test_models import TINY

pytestmark = pytest.mark.study

ENGINES = ("vllm", "sglang", "trtllm")
IMAGES = {"vllm": ":v0.35.0", "sglang": ":v1.0.1", "trtllm": ":1.3.0rc26"}
WIDE_SPLIT = SPLIT | WIDE | {"serving": "disaggregated", "prefill_tp": 8}


def composed(point, **changes):
    return yaml.safe_load((launch(point, target="compose", **changes) / "compose.yaml").read_text())


def manifests(point, **changes):
    text = (launch(point, target="kubernetes", **changes) / "kubernetes.yaml").read_text()
    return list(yaml.safe_load_all(text))


def of_kind(documents, kind):
    return [document for document in documents if document["kind"] == kind]


def pods(documents):
    found = [deployment["spec"]["template"] for deployment in of_kind(documents, "Deployment")]
    for group in of_kind(documents, "LeaderWorkerSet"):
        templates = group["spec"]["leaderWorkerTemplate"]
        found += [templates["leaderTemplate"], templates["workerTemplate"]]
    return found


def interpolated(words):
    """As Compose and Kubernetes do where no variable is set: only `$$` may be left."""
    assert not [word for word in words if "$" in word.replace("$$", "")]
    return [word.replace("$$", "$") for word in words]


@pytest.mark.parametrize(
    "point",
    [
        *(SPLIT | {"engine": engine} for engine in ENGINES),
        SMALL,
        SMALL | {"gpu": "mi300x", "engine": "sglang", "users": 5000, "weight_dtype": "int4"},
    ],
)
def test_compose_files_follow_the_specification(point, reference):
    found = composed(point)
    schema = json.loads((reference / "schemas" / "compose-spec.json").read_text())
    jsonschema.Draft7Validator(schema).validate(found)
    *servers, last = found["services"].values()
    assert all("healthcheck" in service and "ports" not in service for service in servers)
    assert len(last["ports"]) == 1 and len(last.get("depends_on", [])) == len(servers)
    assert IMAGES[point["engine"]] in (servers or [last])[0]["image"]


def test_compose_deals_out_the_gpus_and_routes_to_each_replica():
    *servers, router = composed(SMALL, tp=2, users=3000, max_batch_size=1000)["services"].values()
    reserved = [server["deploy"]["resources"]["reservations"]["devices"][0] for server in servers]
    assert [gpus["device_ids"] for gpus in reserved][:2] == [["0", "1"], ["2", "3"]]
    urls = [word for word in router["command"] if word.startswith("http")]
    assert urls == [f"http://serve-{n}:8000" for n in range(len(servers))]
    *servers, _ = composed(SPLIT)["services"].values()
    visible = [server["environment"]["CUDA_VISIBLE_DEVICES"] for server in servers]
    assert visible == ["0,1", "2,3", "4,5", "6,7"]


@pytest.mark.parametrize(
    ("point", "words"),
    [
        (SPLIT | {"target": "compose", "prefill_workers": 3}, "6 h100-sxm to prefill.*kubernetes"),
        (SPLIT | {"target": "compose", "prefill_gpu": "h200-sxm"}, "kubernetes"),
        (SMALL | {"target": "kubernetes", "gpu": "gaudi3"}, 'gaudi3. Use "shell"'),
        (SMALL | {"target": "kubernets"}, 'Did you mean "kubernetes"'),
        (SMALL | {"target": "compose", "launch": None}, "Name one with launch"),
    ],
)
def test_a_target_that_cannot_hold_it_says_what_can(point, words):
    with pytest.raises(sweep.InputError, match=f"^target: .*{words}"):
        sweep.plan(**{"launch": "deploy"} | point)
    assert not list(Path().glob("deploy/*"))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_name_stays_text_in_yaml(engine):
    point = SMALL | {"model": awkward_model(), "engine": engine}
    (service,) = composed(point)["services"].values()
    container = pods(manifests(point))[0]["spec"]["containers"][0]
    for words in (
        service["entrypoint"] + service["command"],
        container["command"] + container["args"],
    ):
        words = [word.replace("/tmp/options.yaml", "options.yaml") for word in interpolated(words)]
        assert str(point["model"]) in run(*words).words
    assert interpolated([service["volumes"][-1]["source"]]) == [str(point["model"])]
    assert container["volumeMounts"][-1]["mountPath"] == str(point["model"])
    assert not Path("owned").exists()


@pytest.mark.parametrize(
    "point",
    [
        *(WIDE_SPLIT | {"engine": engine} for engine in ENGINES),
        SMALL | {"gpu": "mi300x", "weight_dtype": "int4", "draft_tokens": 2},
    ],
)
def test_manifests_are_valid_and_refer_only_to_what_is_there(point, reference):
    documents = manifests(point)
    crd = yaml.safe_load((reference / "schemas" / "leaderworkerset.crd.yaml").read_text())
    for document in documents:
        if document["kind"] == "LeaderWorkerSet":
            jsonschema.validate(document, crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"])
        else:
            kubernetes_validate.validate(document, "1.31", strict=True)
        assert re.fullmatch(r"[a-z][a-z0-9-]{0,50}", document["metadata"]["name"])

    for pod in pods(documents):
        kubernetes_validate.validate(
            {"apiVersion": "v1", "kind": "Pod", **pod}, "1.31", strict=True
        )
        (container,) = pod["spec"]["containers"]
        defined = {"LWS_LEADER_ADDRESS", "LWS_WORKER_INDEX"} | {e["name"] for e in container["env"]}
        assert set(re.findall(r"(?<!\$)\$\((\w+)\)", json.dumps(container))) <= defined
    for service in of_kind(documents, "Service"):
        wanted = service["spec"]["selector"].items()
        (pod,) = [pod for pod in pods(documents) if wanted <= pod["metadata"]["labels"].items()]
        (container,) = pod["spec"]["containers"]
        port = container["ports"][0]["containerPort"]
        assert container["readinessProbe"]["httpGet"]["port"] == port
        assert re.search(rf"port(', '|: ){port}\b", str(container["command"] + container["args"]))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_replica_that_spans_hosts_is_a_leader_worker_set(engine):
    documents = manifests(WIDE_SPLIT, engine=engine)
    (group,) = of_kind(documents, "LeaderWorkerSet")
    assert (group["spec"]["replicas"], group["spec"]["leaderWorkerTemplate"]["size"]) == (2, 2)
    prefill, _, leader, follower = (pod["spec"] for pod in pods(documents))
    for pod in (prefill, leader, follower):
        (container,) = pod["containers"]
        assert container["resources"]["limits"] == {"nvidia.com/gpu": "8"}
        assert container["image"].endswith(IMAGES[engine])
        (token,) = (variable for variable in container["env"] if variable["name"] == "HF_TOKEN")
        assert token["valueFrom"]["secretKeyRef"]["name"] == "hf-token"
        assert pod["volumes"][0]["emptyDir"]["medium"] == "Memory"
        assert ("startupProbe" in container) == (pod is not follower)
        assert ("--headless" in container["args"]) == (engine == "vllm" and pod is follower)


def test_a_snapshot_in_the_hubs_cache_is_mounted_with_what_it_links_to():
    repository = Path("hub/models--a--b").resolve()
    (snapshot := repository / "snapshots" / "0123").mkdir(parents=True)
    (repository / "blob").write_text(json.dumps(TINY))
    (snapshot / "config.json").symlink_to("../../blob")
    (service,) = composed(SMALL, model=snapshot)["services"].values()
    assert str(snapshot) in service["command"]
    assert service["volumes"][-1]["source"] == str(repository)


def test_a_gpu_without_an_image_is_refused_in_words():
    with pytest.raises(sweep.InputError, match="image"):
        composed(SPLIT, gpu="gaudi3")
