"""A whole deployment: its pools of servers, their ports and GPUs, and their router."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sweep.deploy.servers import servers
from sweep.engines.process import Process, fill
from sweep.engines.registry import engine_spec
from sweep.engines.routers import Router
from sweep.engines.server import Server
from sweep.engines.spec import EngineSpec
from sweep.grids.columns import Columns

PORTS = {"serve": 8000, "prefill": 8100, "decode": 8200}
SIDE_PORTS = {"serve": 5500, "prefill": 5600, "decode": 5700}
"""By role, for the first replica on a host."""
PORT_STEP = 10
"""To the next replica's. Each of a replica's attention ranks takes a side port."""
ROUTER_PORT = 8080
"""Of a router in front of aggregated replicas, one of which may share its host."""
VISIBLE_DEVICES = {"nvidia": "CUDA_VISIBLE_DEVICES", "amd": "HIP_VISIBLE_DEVICES"}
NOT_RUN = "This has not been run on a GPU."


class Pool(NamedTuple):
    """Replicas of one server."""

    server: Server
    replicas: int

    @property
    def gpus(self) -> int:
        """Of all its replicas."""
        return self.replicas * self.server.layout.gpus


@dataclass(frozen=True)
class Service:
    """One pool, or a prefill pool and a decode pool."""

    model: str
    pools: tuple[Pool, ...]

    @property
    def engine(self) -> EngineSpec:
        """That of all its servers."""
        return engine_spec(self.pools[0].server.engine)

    @property
    def is_disaggregated(self) -> bool:
        """Whether it has a prefill pool."""
        return len(self.pools) > 1

    @property
    def needs_router(self) -> bool:
        """Whether it has several servers, or several caches to choose among."""
        server, replicas = self.pools[0]
        return self.is_disaggregated or replicas > 1 or server.caching.by_rank

    @property
    def router(self) -> Router:
        """The router that its engine provides."""
        return self.engine.router(self.pools[0].server)

    @property
    def port(self) -> int:
        """At which clients reach it."""
        return ROUTER_PORT if self.needs_router and not self.is_disaggregated else PORTS["serve"]

    @property
    def gpus(self) -> int:
        """Of all its pools."""
        return sum(pool.gpus for pool in self.pools)

    @property
    def fits_one_host(self) -> bool:
        """A host has one kind of GPU."""
        kinds = {pool.server.gpu_name for pool in self.pools}
        return len(kinds) == 1 and self.gpus <= self.pools[0].server.gpu.per_host

    @property
    def heading(self) -> list[str]:
        """How far its files were checked."""
        return [self.engine.checked, NOT_RUN]

    def devices(self, pool: Pool) -> list[range]:
        """The GPUs of each of a pool's replicas on one host. Pools share only a single host."""
        size, is_second = pool.server.layout.gpus, pool.server.role == "decode"
        first = self.pools[0].gpus if is_second and self.fits_one_host else 0
        count = min(pool.replicas, pool.server.gpu.per_host // size)
        return [range(first + n * size, first + (n + 1) * size) for n in range(count)]

    def router_to(self, hosts: Mapping[str, Sequence[str]]) -> Process:
        """The router, in front of one replica on each of these hosts, by role."""
        router, words = self.router, []
        members = {
            role.upper(): [
                fill(word, {"HOST": host, **ports(role)})
                for host in own
                for word in router.member[role]
            ]
            for role, own in hosts.items()
        }
        by_placeholder = {f"${{{name}}}": own for name, own in members.items()}
        for word in router.process.words:
            words += by_placeholder.get(word, [word])
        counts = {f"{role.upper()}_COUNT": len(own) for role, own in hosts.items()}
        in_a_file = {name: " ".join(own) for name, own in members.items()}
        process = replace(router.process, words=tuple(words))
        return process.filled(PORT=self.port, **counts, **in_a_file)


def ports(role: str) -> dict[str, int]:
    """Those of a replica that is alone or first on its host."""
    return {"PORT": PORTS[role], "SIDE_PORT": SIDE_PORTS[role]}


def service_of(columns: Columns, variables: Mapping[str, float]) -> Service:
    """From a list of one point. Its fleet is in its variables, or else in its worker counts."""
    (own,), point = servers(columns), columns.row()

    def replicas(role: str) -> int:
        fleet = variables.get("prefill_replicas" if role == "prefill" else "replicas", math.nan)
        counts = (fleet, point.get(f"{role}_workers", 1), 1)
        return round(next(count for count in counts if count > 0))

    return Service(point["model"], tuple(Pool(server, replicas(server.role)) for server in own))
