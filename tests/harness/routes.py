"""The routes that a transfer can take. A new backend joins the conformance suite with a row in ROUTES."""

from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path

import pytest

from harness.memory import Memory


class Network(Enum):
    IPV4 = "127.0.0.1"
    IPV6 = "[::1]"
    NAMESPACES = "two network namespaces, joined by a veth pair"
    ISOLATED = "the loopback of one of those namespaces"


@dataclass(frozen=True)
class Route:
    name: str
    transport: str  # The expected `transfer.transport`.
    path: str  # The expected `transfer.path`.
    local: Memory  # The holder's kind of memory.
    remote: Memory  # The owner's kind of memory.
    transports: tuple[str, ...] | None = None
    environment: dict[str, str] = field(default_factory=dict)
    # Further variables for the holder alone, and for the owner alone.
    side_environments: tuple[dict[str, str], dict[str, str]] = ({}, {})
    network: Network = Network.IPV4
    launcher: tuple[str, ...] = ()  # What each helper's command starts with.
    # A variant differs from another route only in its addresses or allocator. The fault tests skip variants.
    variant: bool = False

    @property
    def gpu(self):
        return self.local.needs_gpu or self.remote.needs_gpu

    @property
    def marks(self):
        needs = {"gpu": self.gpu} | {name: self.transport == name for name in ("rdma", "libfabric", "ucx")}
        return [getattr(pytest.mark, name) for name, needed in needs.items() if needed]

    @property
    def one_sided(self):
        """Whether data moves while the owner is frozen."""
        # On the provider `tcp`, a thread of the owner's does the NIC's work.
        return (
            self.path in ("mapped", "cross-memory", "kernel", "one-sided") and self.transport != "libfabric"
        )


def with_libfabric_shim(**variables):
    """Returns a launcher that preloads tests/shims/libfabric.cc, which shuffles a provider's operations."""
    shim = Path(__file__).parents[2] / "build/dev/libfabric_shim.so"
    return ("env", f"LD_PRELOAD={shim}", *(f"{name}={value}" for name, value in variables.items()))


HOST, SHARED, PINNED = Memory.HOST, Memory.SHARED, Memory.PINNED
CUDA, EXPANDABLE, ALLOCATED = Memory.TORCH_CUDA, Memory.TORCH_EXPANDABLE, Memory.ALLOCATED_CUDA
ONLY_TCP = ("tcp",)

MAPPED = Route("shm-mapped", "shm", "mapped", HOST, SHARED)
CROSS_MEMORY = Route("shm-cross-memory", "shm", "cross-memory", HOST, HOST)
TCP = Route("tcp-ipv4", "tcp", "stream", HOST, HOST, ONLY_TCP)
TCP_NAMESPACES = Route(
    "tcp-namespaces", "tcp", "stream", HOST, HOST, network=Network.NAMESPACES, variant=True
)

# GPU memory is mapped, but no Unix socket joins the peers. The same holds between the containers of one host,
# and between the hosts of one NVLink domain.
CUDA_NAMESPACES = Route(
    "cuda-namespaces", "cuda_ipc", "kernel", CUDA, CUDA, network=Network.NAMESPACES, variant=True
)

# Each side has two NICs of its own, so that every byte crosses the virtual switch.
RDMA = Route(
    "rdma",
    "rdma",
    "one-sided",
    HOST,
    HOST,
    ("rdma",),
    side_environments=({"CROSSDOCK_RDMA_DEVICES": "rxe0,rxe1"}, {"CROSSDOCK_RDMA_DEVICES": "rxe2,rxe3"}),
)
LIBFABRIC = Route(
    "libfabric",
    "libfabric",
    "one-sided",
    HOST,
    HOST,
    ("libfabric",),
    network=Network.ISOLATED,
    launcher=with_libfabric_shim(),
)
EFA_RULES, CXI_RULES = (
    replace(
        LIBFABRIC,
        name=f"libfabric-as-{name}",
        launcher=with_libfabric_shim(LIBFABRIC_SHIM=name),
        variant=True,
    )
    for name in ("efa", "cxi")
)
UCX = Route("ucx", "ucx", "stream", HOST, HOST, ("ucx",), {"UCX_TLS": "tcp"}, network=Network.ISOLATED)
# NCCL carries only GPU memory, so the tests that also move host memory need TCP.
NCCL = Route("nccl", "nccl", "packed", CUDA, CUDA, ("nccl", "tcp"), {"NCCL_SOCKET_IFNAME": "lo"})

ROUTES = [
    MAPPED,
    CROSS_MEMORY,
    Route("shm-ring", "shm", "ring", HOST, HOST, environment={"CROSSDOCK_SHM_CROSS_MEMORY": "0"}),
    TCP,
    Route("tcp-ipv6", "tcp", "stream", SHARED, SHARED, ONLY_TCP, network=Network.IPV6, variant=True),
    TCP_NAMESPACES,
    replace(TCP, name="tcp-cleartext", environment={"CROSSDOCK_ENCRYPT": "off"}, variant=True),
    # A byte that is repeated shrinks, and random bytes go as they are.
    replace(TCP, name="tcp-compressed", environment={"CROSSDOCK_COMPRESS": "on"}),
    Route("cuda-legacy", "cuda_ipc", "kernel", CUDA, CUDA),
    Route("cuda-expandable", "cuda_ipc", "kernel", EXPANDABLE, EXPANDABLE, variant=True),
    Route("cuda-allocated", "cuda_ipc", "kernel", ALLOCATED, ALLOCATED, variant=True),
    Route("cuda-to-pinned", "cuda_ipc", "kernel", CUDA, PINNED, variant=True),
    Route("pinned-to-cuda", "cuda_ipc", "kernel", PINNED, CUDA, variant=True),
    CUDA_NAMESPACES,
    Route("cuda-to-host", "shm", "ring", CUDA, HOST),
    Route("host-to-cuda", "shm", "ring", HOST, CUDA),
    Route("cuda-over-tcp", "tcp", "stream", CUDA, CUDA, ONLY_TCP),
    Route("cuda-compressed", "tcp", "stream", CUDA, CUDA, ONLY_TCP, {"CROSSDOCK_COMPRESS": "on"}),
    RDMA,
    LIBFABRIC,
    EFA_RULES,
    CXI_RULES,
    UCX,
    replace(UCX, name="cuda-over-ucx", local=CUDA, remote=CUDA, variant=True),
    NCCL,
]


def on_routes(chosen):
    """Returns a decorator that runs a test once for each route that `chosen` accepts."""
    rows = [pytest.param(route, id=route.name, marks=route.marks) for route in ROUTES if chosen(route)]
    return pytest.mark.parametrize("route", rows)


def on_route(only):
    return on_routes(lambda route: route is only)


on_every_route = on_routes(lambda route: True)
on_main_routes = on_routes(lambda route: not route.variant)
on_main_host_routes = on_routes(lambda route: not route.variant and not route.gpu)
