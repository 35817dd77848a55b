"""The programs that deal requests to the replicas."""

from typing import NamedTuple

from sweep.engines.process import PORT, SIDE_PORT, Process
from sweep.engines.server import Server, Template

URL = Template("http://${HOST}:${PORT}")
_DISCOVERY = (
    *("--service-discovery", "--service-discovery-port", Template("${POD_PORT}")),
    *("--service-discovery-namespace", Template("${NAMESPACE}")),
)
_SELECTORS = (
    *("--prefill-selector", Template("${PREFILL_LABELS}")),
    *("--decode-selector", Template("${DECODE_LABELS}")),
)


class Router(NamedTuple):
    """A router, before it is told of the replicas.

    A word `${SERVE}`, `${PREFILL}` or `${DECODE}` stands for the `member` words of all replicas of
    that role, and `${PREFILL_COUNT}` and its like for their number.
    """

    process: Process
    member: dict[str, tuple[str, ...]]  # by role, with HOST, PORT and SIDE_PORT
    package: str = ""  # on PyPI, pinned; else it comes with the engine
    discovering: Process | None = None  # it finds pods by their labels, `${SERVE_LABELS}` and so on
    side_port_annotation: str = ""  # of a pod, from which it then reads SIDE_PORT


def _gateway(
    server: Server,
    program: tuple[str, ...],
    package: str,
    disaggregated_flag: str,
    prefill: tuple[str, ...],
) -> Router:
    """SGLang's router and vLLM's, which is derived from it, take nearly the same flags."""
    policy = "cache_aware" if server.caching.is_followed else "round_robin"
    start = (*program, "--host", "0.0.0.0", "--port", PORT, "--policy", policy)
    if not server.is_disaggregated:
        return Router(
            Process((*start, "--worker-urls", Template("${SERVE}"))),
            {"serve": (URL,)},
            package,
            Process((*start, *_DISCOVERY, "--selector", Template("${SERVE_LABELS}"))),
        )
    if server.caching.is_followed:  # A decode replica keeps no prefixes.
        start = (*start, "--prefill-policy", policy, "--decode-policy", "round_robin")
    return Router(
        Process((*start, disaggregated_flag, Template("${PREFILL}"), Template("${DECODE}"))),
        {"prefill": ("--prefill", *prefill), "decode": ("--decode", URL)},
        package,
        Process((*start, disaggregated_flag, *_DISCOVERY, *_SELECTORS)),
    )


def vllm_router(server: Server) -> Router:
    """It passes on what the prefill replica says of its side channel."""
    program: tuple[str, ...] = ("vllm-router",)
    if server.caching.by_rank:
        program += ("--intra-node-data-parallel-size", str(server.layout.ranks))
    return _gateway(server, program, "vllm-router==0.1.17", "--vllm-pd-disaggregation", (URL,))


def sglang_router(server: Server) -> Router:
    """It must be told each prefill replica's side channel."""
    program, package = ("python3", "-m", "sglang_router.launch_router"), "sglang-router==0.3.2"
    router = _gateway(server, program, package, "--pd-disaggregation", (URL, SIDE_PORT))
    return router._replace(side_port_annotation="sglang.ai/bootstrap-port")
