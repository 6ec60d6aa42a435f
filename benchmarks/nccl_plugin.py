"""Times real NCCL's all_reduce on the plugin, against NCCL's own sockets. It needs a GPU.

Two ranks share the GPU under MPS, and NCCL takes each for another host. The plugin may use only `tcp`, since
`shm` would be no fair race.
"""

import os
import sys
import tempfile
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist
from crossdock import _native
from crossdock.cli.nccl import PLUGIN

from benchmarks.engines import use_nccl_on_one_gpu
from benchmarks.mps import mps
from benchmarks.pair import child, receive_from
from benchmarks.verdicts import Verdict, conclude
from benchmarks.workload import median_seconds

LARGE = 64 << 20
ROUNDS = {8: 200, 1 << 20: 50, LARGE: 30}
GOAL = 1.5

ON_PLUGIN = {"NCCL_NET": "crossdock", "NCCL_NET_PLUGIN": str(PLUGIN), "CROSSDOCK_TRANSPORTS": "tcp"}
SOCKETS, CLEAR = "NCCL's sockets", "plugin, unencrypted"
NETWORKS = {
    SOCKETS: {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"},
    CLEAR: ON_PLUGIN | {"CROSSDOCK_ENCRYPT": "off"},
    "plugin, encrypted": ON_PLUGIN | {"CROSSDOCK_ENCRYPT": "on"},
}


def _time_all_reduce(rank: int, nbytes: int) -> float:
    generator = torch.Generator().manual_seed(nbytes)
    terms = torch.randint(-(2**20), 2**20, (2, nbytes // 4), generator=generator, dtype=torch.int32)
    tensor = terms[rank].cuda()
    dist.all_reduce(tensor)
    if not torch.equal(tensor.cpu(), terms[0] + terms[1]):
        raise RuntimeError(f"the sum of {nbytes} bytes is wrong")

    def step(_: int) -> None:
        dist.all_reduce(tensor, dist.ReduceOp.MAX)  # Repeated sums would end as zeros.
        torch.cuda.synchronize()

    return median_seconds(step, ROUNDS[nbytes], budget=float("inf"))


def _rank(pipe: Connection, rank: int, store: str, network: str) -> None:
    use_nccl_on_one_gpu()
    os.environ.update(NETWORKS[network])
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2)
    seconds = {nbytes: _time_all_reduce(rank, nbytes) for nbytes in ROUNDS}
    read = sum(stats["transports"]["tcp"]["bytes_read"] for stats in _native.all_stats())
    if (read >= LARGE * ROUNDS[LARGE]) != (network != SOCKETS):
        raise RuntimeError(f"with {network}, crossdock has read {read} bytes")
    pipe.send(seconds)
    pipe.recv()


def measure(network: str) -> dict[int, float]:
    with tempfile.TemporaryDirectory() as folder:
        store = os.path.join(folder, "store")
        with child(_rank, 0, store, network) as first, child(_rank, 1, store, network) as second:
            both = receive_from(first), receive_from(second)
    seconds = {nbytes: max(each[nbytes] for each in both) for nbytes in ROUNDS}
    times = "; ".join(f"{nbytes:,} bytes in {each * 1e6:,.0f} µs" for nbytes, each in seconds.items())
    print(f"{network}: {times}; {LARGE / seconds[LARGE] / 1e9:.2f} GB/s")
    return seconds


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    with mps():
        seconds = {network: measure(network)[LARGE] for network in NETWORKS}
    ratios = {network: seconds[SOCKETS] / each for network, each in seconds.items() if network != SOCKETS}
    measured = "; ".join(f"{network}: {ratio:.2f}" for network, ratio in ratios.items())
    goal = f"{GOAL} times {SOCKETS}, unencrypted"
    return conclude([Verdict("NCCL's all_reduce of 64 MiB", goal, measured, ratios[CLEAR] >= GOAL)])


if __name__ == "__main__":
    sys.exit(main())
