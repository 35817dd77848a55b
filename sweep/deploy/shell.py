"""The `shell` target: a script for each kind of server, and one for the router."""

from sweep.deploy import bash
from sweep.deploy.service import (
    PORT_STEP,
    PORTS,
    VISIBLE_DEVICES,
    Pool,
    Service,
    ports,
)
from sweep.engines.process import Process
from sweep.engines.server import Server

NAMES = tuple(f"{name}.sh" for name in (*PORTS, "router"))


def files(service: Service) -> dict[str, str]:
    """The scripts, by name."""
    scripts = {f"{pool.server.role}.sh": _server(service, pool) for pool in service.pools}
    if service.needs_router:
        scripts["router.sh"] = _router(service)
    return {name: bash.script(service.heading, lines) for name, lines in scripts.items()}


def as_command(servers: list[Server]) -> str:
    """What starts one replica of each pool, and their router, with comments."""
    service, parts = Service("", tuple(Pool(server, 1) for server in servers)), []
    for server in servers:
        process = service.engine.process(server).filled(**ports(server.role))
        role = [f"A {server.role} replica."] if server.is_disaggregated else []
        notes = bash.comments([*role, *_notes(server, process)])
        parts.append("\n".join([*notes, bash.one_line(process)]))
    if service.needs_router:
        hosts = {server.role: [f"${{{server.role.upper()}_HOST}}"] for server in servers}
        names = " and ".join(f"{server.role.upper()}_HOST" for server in servers)
        note = f"# The router. Set {names} to each replica's first host."
        parts.append(f"{note}\n{bash.one_line(service.router_to(hosts))}")
    return f"# {' '.join(service.heading)}\n" + "\n\n".join(parts)


def start_note(server: Server, count: int, copies: int = 1) -> str:
    """For a command that starts so many `copies` of a server. `reading.comments` reads it back."""
    return f"Start {count} of these, each on {copies * server.layout.gpus} x {server.gpu_name!a}."


def _notes(server: Server, process: Process) -> list[str]:
    notes, each = list(server.notes), server.gpus_per_host
    if "NODE_RANK" in process.variables:
        notes.append(
            f"Run this on each of its {server.hosts} hosts, with NODE_RANK from 0 and HEAD_HOST "
            "the first one."
        )
    if "HOSTS" in process.variables:
        notes.append(
            f"Run this on the first of its {server.hosts} hosts, with HOSTS as "
            f"first:{each},second:{each} and so on."
        )
    return notes


def _ports_of_replica(role: str, needed: list[str]) -> list[str]:
    firsts = ports(role)
    return [
        f"{name}=$(({firsts[name]} + {PORT_STEP} * replica))" for name in firsts if name in needed
    ]


def _server(service: Service, pool: Pool) -> list[str]:
    server, devices = pool.server, service.devices(pool)
    process, role = service.engine.process(server), server.role
    notes = [start_note(server, pool.replicas), *_notes(server, process)]
    if len(devices) < 2 and not (service.needs_router and service.fits_one_host):
        return [*bash.comments(notes), *bash.exec_lines(process.filled(**ports(role)))]

    if len(devices) > 1:
        notes.append(f"{len(devices)} share a host. Number them from 0 on each: ./{role}.sh 1")
    lines = ["replica=${1:-0}", *_ports_of_replica(role, process.variables)]
    if variable := VISIBLE_DEVICES.get(server.gpu.maker):
        notes.append("Set GPUS, such as 2,3, to choose others than those dealt out here.")
        lines += [
            f"gpus=({' '.join(','.join(map(str, each)) for each in devices)})",
            f"export {variable}=${{GPUS:-${{gpus[replica]:?is not one of this host}}}}",
        ]
    else:
        notes.append("Give each its own devices, in the way of their vendor.")
    return [*bash.comments(notes), *lines, *bash.exec_lines(process)]


def _router(service: Service) -> list[str]:
    router = service.router
    names = " and ".join(f"{pool.server.role.upper()}_HOSTS" for pool in service.pools)
    notes = [
        f"The router. Start it once the servers answer; clients reach it at port {service.port}.",
        f"Set {names} to each replica's first host, separated by spaces.",
        "Name a host once for each replica on it. Further arguments go to the router.",
        *([f"It needs: pip install {router.package}"] if router.package else []),
    ]
    lines = [*bash.comments(notes), "declare -A named"]
    for server, replicas in service.pools:
        role, member = server.role, router.member[server.role]
        otherwise = f"-{' '.join(['127.0.0.1'] * replicas)}" if service.fits_one_host else "?"
        body = [
            f'replica=${{named["{role} $HOST"]:-0}}',
            f'named["{role} $HOST"]=$((replica + 1))',
            *_ports_of_replica(role, Process(member).variables),
            f"{role}+=({' '.join(map(bash.quoted, member))})",
        ]
        loop = f"for HOST in ${{{role.upper()}_HOSTS:{otherwise}}}; do"
        lines += [f"{role}=()", loop, *(f"  {line}" for line in body), "done"]
    return [*lines, *bash.exec_lines(router.process.filled(PORT=service.port), '"$@"')]
