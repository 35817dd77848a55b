"""The `compose` target: one file for a deployment that fits one host."""

from typing import Any

from sweep.deploy import containers
from sweep.deploy.containers import DEMANDED, HUB_CACHE, MAX_START_SECONDS, Start
from sweep.deploy.service import PORTS, VISIBLE_DEVICES, Service, ports
from sweep.engines.server import DISK_FOLDER, Server
from sweep.inputs.errors import InputError

NAMES = ("compose.yaml",)


def files(service: Service) -> dict[str, str]:
    """The file, by name."""
    if not service.fits_one_host:
        sizes = " and ".join(
            f"{pool.gpus} {pool.server.gpu_name} to {pool.server.role}" for pool in service.pools
        )
        raise InputError(
            f"compose runs on one host, and the best deployment takes {sizes}. A host has "
            f'{service.pools[0].server.gpu.per_host} GPUs of one kind. Use "kubernetes".'
        )
    services, hosts = {}, {}
    for pool in service.pools:
        role = pool.server.role
        hosts[role] = [f"{role}-{number}" for number in range(pool.replicas)]
        for name, devices in zip(hosts[role], service.devices(pool), strict=True):
            services[name] = _server(service, pool.server, name, devices)
    if service.needs_router:
        services["router"] = _router(service, hosts)
    services[list(services)[-1]]["ports"] = [f"{service.port}:{service.port}"]
    notes = [
        *containers.notes_of(service),
        *(f"The {s.role} containers need {s.gpu_name!a}." for s, _ in service.pools),
        f"Start it with `docker compose up`, with HF_TOKEN set. It serves at port {service.port}.",
    ]
    return {NAMES[0]: containers.as_yaml(notes, {"services": services, "volumes": {"hub": {}}})}


def _demanded(name: str) -> str:
    return f"${{{name}:?see the top of compose.yaml}}"


def _container(image: str, start: Start, port: int) -> dict[str, Any]:
    probe = f"import urllib.request as r; r.urlopen('http://127.0.0.1:{port}/health')"
    return {
        "image": image,
        "entrypoint": start.program,
        "command": start.arguments,
        "restart": "unless-stopped",
        "healthcheck": {
            "test": ["CMD", "python3", "-c", probe],
            "interval": "10s",
            "timeout": "30s",
            "start_period": f"{MAX_START_SECONDS}s",
        },
    }


def _server(service: Service, server: Server, name: str, devices: range) -> dict[str, Any]:
    process = service.engine.process(server).filled(**ports(server.role), THIS_HOST=name)
    start = containers.start_of(process, _demanded)
    environment = start.environment | {"HF_TOKEN": "${HF_TOKEN:-}"}
    environment |= {name: _demanded(name) for name in DEMANDED if name in process.variables}
    image = containers.image_of(service, server)
    volumes: list[Any] = [f"hub:{HUB_CACHE}"]
    if folder := containers.folder_of(server).replace("$", "$$"):
        volumes.append({"type": "bind", "source": folder, "target": folder, "read_only": True})
    if server.caching.disk_bytes:
        volumes.append(f"{DISK_FOLDER}/{name}:{DISK_FOLDER}")

    # A cache goes from GPU to GPU only between processes that can reach each other's.
    sees_all = server.on_amd or server.is_disaggregated
    if sees_all:
        environment[VISIBLE_DEVICES[server.gpu.maker]] = ",".join(map(str, devices))
    return {
        **_container(image, start, PORTS[server.role]),
        "environment": environment,
        "volumes": volumes,
        "ipc": "host",
        **({"pid": "host"} if server.is_disaggregated else {}),
        "ulimits": {"memlock": -1},
        **_gpus(server, None if sees_all else devices),
    }


def _gpus(server: Server, devices: range | None) -> dict[str, Any]:
    """Access to these GPUs, or to all."""
    if server.on_amd:
        return {"devices": ["/dev/kfd", "/dev/dri"], "group_add": ["video"]}
    which = {"device_ids": [str(device) for device in devices]} if devices else {"count": "all"}
    reserved = {"driver": "nvidia", **which, "capabilities": ["gpu"]}
    return {"deploy": {"resources": {"reservations": {"devices": [reserved]}}}}


def _router(service: Service, hosts: dict[str, list[str]]) -> dict[str, Any]:
    image, setup = containers.router_setup(service)
    start = containers.start_of(service.router_to(hosts), _demanded, setup)
    healthy = {name: {"condition": "service_healthy"} for own in hosts.values() for name in own}
    return _container(image, start, service.port) | {"depends_on": healthy}
