"""The `kubernetes` target: one file of manifests."""

import re
from typing import Any

from sweep.deploy import containers, pods
from sweep.deploy.pods import CHECKPOINTS, KEY_SECRET, TOKEN_SECRET, Manifest, labels
from sweep.deploy.service import PORTS, Pool, Service

NAMES = ("kubernetes.yaml",)
_RBAC = "rbac.authorization.k8s.io"


def files(service: Service) -> dict[str, str]:
    """The file, by name. It always has a router, so that a pool can be scaled."""
    name, manifests = _name(service.model), []
    for pool in service.pools:
        role = pool.server.role
        manifests += [
            _workload(service, name, pool),
            _service(f"{name}-{role}-http", labels(name, role), PORTS[role]),
        ]
    manifests += _router(service, name)
    manifests.append(_service(name, labels(name, "router"), service.port))
    return {NAMES[0]: containers.as_yaml(_notes(service, name), *manifests)}


def _name(model: str) -> str:
    """A DNS label, with room for what Kubernetes appends."""
    parts = [part for part in model.lower().split("/") if part not in ("", "config.json")]
    label = re.sub(r"[^a-z0-9]+", "-", "".join(parts[-1:]))
    return re.sub(r"^[^a-z]+", "", label)[:30].strip("-") or "model"


def _notes(service: Service, name: str) -> list[str]:
    servers = [pool.server for pool in service.pools]
    notes = containers.notes_of(service)
    notes += [
        f"The {s.role} pods need {s.gpu_name!a}. Select its nodes if you have others."
        for s in servers
    ]
    if any(server.multi_host for server in servers):
        notes.append("The cluster needs the LeaderWorkerSet controller.")
    if any(s.gpu.is_in_rack and (s.multi_host or s.is_disaggregated) for s in servers):
        notes.append("Put the pods in one NVLink domain, with a ComputeDomain of NVIDIA's driver.")

    steps = [f'kubectl create secret generic {TOKEN_SECRET} --from-literal=token="$HF_TOKEN"']
    variables = service.engine.process(servers[0]).variables
    if demanded := [n for n in containers.DEMANDED if n in variables]:
        literals = " ".join(f'--from-literal={n}="${n}"' for n in demanded)
        steps.append(f"kubectl create configmap {CHECKPOINTS} {literals}")
    if any(pods.uses_mpi(service, server) for server in servers):
        steps.append("ssh-keygen -t ed25519 -N '' -f key")
        steps.append(f"kubectl create secret generic {KEY_SECRET} --from-file=key")
    steps += [f"kubectl apply -f {NAMES[0]}", f"kubectl port-forward service/{name} {service.port}"]
    return [*notes, "To start it and reach it:", *(f"  {step}" for step in steps)]


def _manifest(version: str, kind: str, name: str, **body: Any) -> Manifest:
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **body}


def _deployment(name: str, replicas: int, pod: Manifest) -> Manifest:
    spec = {
        "replicas": replicas,
        "selector": {"matchLabels": pod["metadata"]["labels"]},
        # An update that starts the new pod first would wait for spare GPUs.
        "strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}},
        "template": pod,
    }
    return _manifest("apps/v1", "Deployment", name, spec=spec)


def _workload(service: Service, name: str, pool: Pool) -> Manifest:
    server, own_name = pool.server, f"{name}-{pool.server.role}"
    leader = pods.server_pod(service, name, server)
    if not server.multi_host:
        return _deployment(own_name, pool.replicas, leader)
    group = {
        "size": server.hosts,
        "restartPolicy": "RecreateGroupOnPodRestart",
        "leaderTemplate": leader,
        "workerTemplate": pods.follower_pod(service, name, server),
    }
    spec = {"replicas": pool.replicas, "leaderWorkerTemplate": group}
    return _manifest("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", own_name, spec=spec)


def _service(name: str, selector: dict[str, str], port: int) -> Manifest:
    spec = {"selector": selector, "ports": [{"name": "http", "port": port, "targetPort": "http"}]}
    return _manifest("v1", "Service", name, spec=spec)


def _router(service: Service, name: str) -> list[Manifest]:
    """It finds the pods by their labels if it can, and else is given each pool's Service."""
    own, roles = f"{name}-router", [pool.server.role for pool in service.pools]
    manifests = [_manifest("v1", "ServiceAccount", own)]
    if discovering := service.router.discovering:
        selectors = {f"{role.upper()}_LABELS": f"pool={name}-{role}" for role in roles}
        process = discovering.filled(PORT=service.port, POD_PORT=pods.POD_PORT, **selectors)
        reads_pods = {"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list", "watch"]}
        binding = {
            "subjects": [{"kind": "ServiceAccount", "name": own}],
            "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": own},
        }
        manifests.append(_manifest(f"{_RBAC}/v1", "Role", own, rules=[reads_pods]))
        manifests.append(_manifest(f"{_RBAC}/v1", "RoleBinding", own, **binding))
    else:
        process = service.router_to({role: [f"{name}-{role}-http"] for role in roles})
    return [*manifests, _deployment(own, 1, pods.router_pod(service, name, process))]
