"""The pods of the `kubernetes` target."""

import math
from dataclasses import replace
from typing import Any

from sweep.deploy import containers
from sweep.deploy.containers import DEMANDED, HUB_CACHE, MAX_START_SECONDS, Start
from sweep.deploy.service import PORTS, SIDE_PORTS, Service
from sweep.engines.process import Process
from sweep.engines.server import DISK_FOLDER, Server

Manifest = dict[str, Any]

POD_PORT = PORTS["serve"]
"""Of every server, since the router looks for both pools at one port."""
TOKEN_SECRET, KEY_SECRET, CHECKPOINTS = "hf-token", "mpi-key", "checkpoints"
_PROBE_SECONDS, _SHARED_GIB = 10, 32
_FIELDS = {
    "THIS_HOST": "status.podIP",
    "POD_NAME": "metadata.name",
    "NAMESPACE": "metadata.namespace",
}
_FROM_LEADER_WORKER_SET = {"HEAD_HOST": "${LWS_LEADER_ADDRESS}", "NODE_RANK": "${LWS_WORKER_INDEX}"}
_SSH = [
    "install -D -m 600 /mpi-key/key /root/.ssh/id_ed25519",
    "ssh-keygen -y -f /root/.ssh/id_ed25519 > /root/.ssh/authorized_keys",
    "echo 'StrictHostKeyChecking accept-new' > /root/.ssh/config",
    "mkdir -p /run/sshd && ssh-keygen -A",
]


def labels(name: str, role: str) -> dict[str, str]:
    """Those by which Services and the router find a pod."""
    return {"app": name, "pool": f"{name}-{role}"}


def uses_mpi(service: Service, server: Server) -> bool:
    """Whether a replica's first host starts the others."""
    return "HOSTS" in service.engine.process(server).variables


def server_pod(service: Service, name: str, server: Server) -> Manifest:
    """The only pod of a replica, or its leader."""
    process, first = _process(service, server), []
    if uses_mpi(service, server):
        group, each = f"{name}-{server.role}", server.gpus_per_host
        followers = [f"${{POD_NAME}}-{n}.{group}" for n in range(1, server.hosts)]
        process = process.filled(HOSTS=",".join(f"{h}:{each}" for h in ("localhost", *followers)))
        whole_names = {"OMPI_MCA_orte_keep_fqdn_hostnames": "true"}
        process = replace(process, environment=process.environment | whole_names)
        first = [*_SSH, *(f"until ssh {host} true; do sleep 5; done" for host in followers)]
    pod = _gpu_pod(service, server, process, first)
    pod["containers"][0] |= _serving(POD_PORT)
    metadata: Manifest = {"labels": labels(name, server.role)}
    if server.role == "prefill" and (annotation := service.router.side_port_annotation):
        metadata["annotations"] = {annotation: str(SIDE_PORTS["prefill"])}
    return {"metadata": metadata, "spec": pod}


def follower_pod(service: Service, name: str, server: Server) -> Manifest:
    """Each further pod of a replica that spans hosts. It serves no requests."""
    process, first = _process(service, server), []
    process = replace(process, words=process.words + process.follower_words)
    if uses_mpi(service, server):
        process, first = Process(("/usr/sbin/sshd", "-D", "-e")), _SSH
    metadata = {"labels": labels(name, f"{server.role}-follower")}
    return {"metadata": metadata, "spec": _gpu_pod(service, server, process, first)}


def router_pod(service: Service, name: str, process: Process) -> Manifest:
    """It needs no GPU."""
    image, setup = containers.router_setup(service)
    container = _container("router", image, process, setup) | _serving(service.port)
    spec = {"serviceAccountName": f"{name}-router", "containers": [container]}
    return {"metadata": {"labels": labels(name, "router")}, "spec": spec}


def _process(service: Service, server: Server) -> Process:
    own = {"PORT": POD_PORT, "SIDE_PORT": SIDE_PORTS[server.role]}
    return service.engine.process(server).filled(**own, **_FROM_LEADER_WORKER_SET)


def _container(name: str, image: str, process: Process, first: list[str]) -> Manifest:
    start = containers.start_of(process, lambda variable: f"$({variable})", first)
    return {
        "name": name,
        "image": image,
        "command": start.program,
        "args": start.arguments,
        "env": _environment(process, start),
    }


def _environment(process: Process, start: Start) -> list[Manifest]:
    """A variable can refer only to those before it."""
    sources: dict[str, Manifest] = {
        **{name: {"fieldRef": {"fieldPath": path}} for name, path in _FIELDS.items()},
        **{name: {"configMapKeyRef": {"name": CHECKPOINTS, "key": name}} for name in DEMANDED},
    }
    found = [{"name": n, "valueFrom": sources[n]} for n in process.variables if n in sources]
    return [*found, *({"name": n, "value": value} for n, value in start.environment.items())]


def _serving(port: int) -> Manifest:
    probe = {"httpGet": {"path": "/health", "port": port}}
    probe_often = probe | {"periodSeconds": _PROBE_SECONDS, "timeoutSeconds": 30}
    return {
        "ports": [{"name": "http", "containerPort": port}],
        "startupProbe": probe_often | {"failureThreshold": MAX_START_SECONDS // _PROBE_SECONDS},
        "readinessProbe": probe_often,
        "livenessProbe": probe_often | {"failureThreshold": 6},
    }


def _gpu_pod(service: Service, server: Server, process: Process, first: list[str]) -> Manifest:
    container = _container("server", containers.image_of(service, server), process, first)
    token = {"secretKeyRef": {"name": TOKEN_SECRET, "key": "token", "optional": True}}
    container["env"].append({"name": "HF_TOKEN", "valueFrom": token})
    resource = f"{server.gpu.maker}.com/gpu"
    container["resources"] = {"limits": {resource: str(server.gpus_per_host)}}
    if server.is_disaggregated or server.multi_host:  # RDMA pins memory.
        container["securityContext"] = {"capabilities": {"add": ["IPC_LOCK"]}}

    # vLLM keeps its host cache in shared memory.
    offloaded = math.ceil(server.caching.host_bytes * server.gpus_per_host / 2**30)
    shared = {"medium": "Memory", "sizeLimit": f"{_SHARED_GIB + offloaded}Gi"}
    if offloaded:
        container["resources"]["requests"] = {"memory": f"{offloaded}Gi"}
    volumes: dict[str, tuple[str, Manifest]] = {
        "shared-memory": ("/dev/shm", {"emptyDir": shared}),
        "hub": (HUB_CACHE, {"emptyDir": {}}),
    }
    if server.caching.disk_bytes:
        volumes["disk-cache"] = (DISK_FOLDER, {"emptyDir": {}})
    if folder := containers.folder_of(server):
        volumes["checkpoint"] = (folder, {"hostPath": {"path": folder, "type": "Directory"}})
    if uses_mpi(service, server):
        volumes["mpi-key"] = ("/mpi-key", {"secret": {"secretName": KEY_SECRET}})
    container["volumeMounts"] = [{"name": n, "mountPath": path} for n, (path, _) in volumes.items()]
    return {
        "enableServiceLinks": False,  # vLLM would take a Service's variable for its own port.
        "containers": [container],
        "tolerations": [{"key": resource, "operator": "Exists", "effect": "NoSchedule"}],
        "volumes": [{"name": name, **source} for name, (_, source) in volumes.items()],
    }
