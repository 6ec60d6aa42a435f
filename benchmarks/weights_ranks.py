"""The ranks of `benchmarks.weights` that run in processes of their own, and the network between them."""

import contextlib
import time
from pathlib import Path
from typing import Any

import crossdock
import numpy as np
from crossdock import directory, weights
from harness.network import Host
from harness.process import Process, ProcessSpec

# The trainer has 128 matrices, whose rows are split between two ranks. The sink takes half of each matrix:
# of every other one the middle rows, and of the rest the middle columns.
MATRICES, SIDE = 128, 4096
SLICE_BYTES = MATRICES * SIDE * SIDE
MIDDLE = slice(SIDE // 4, 3 * SIDE // 4)

RELAYED_SHAPE = 64, 1024, 512
LINK_RATE = "200mbit"


def matrix(number: int, device: str) -> Any:
    """Its rows overlap in memory, so that only the snapshots take room. No two rows are equal."""
    values = np.random.default_rng(number).integers(1 << 15, size=2 * SIDE, dtype=np.int16)
    if device == "cpu":
        return np.lib.stride_tricks.sliding_window_view(values, SIDE)[:SIDE]
    import torch

    return torch.from_numpy(values).to(device).as_strided((SIDE, SIDE), (1, 1))


class SliceSources:
    def __init__(self, device: str) -> None:
        self._endpoint, self._device = crossdock.Endpoint(listen="127.0.0.1"), device

    def publish(self) -> tuple[list[bytes], bytes]:
        """Returns the two ranks' offers, and a ticket for as many contiguous bytes as the sink wants."""
        offers = []
        for top in (0, SIDE // 2):
            halves = (matrix(number, self._device)[top : top + SIDE // 2] for number in range(MATRICES))
            shards = {str(n): weights.Shard(half, (SIDE, SIDE), (top, 0)) for n, half in enumerate(halves)}
            offers.append((source := weights.Source(self._endpoint, shards)).publish(1))
        return offers, source._snapshots[1].tickets[0]


class SliceSink:
    def __init__(self, device: str) -> None:
        self._endpoint, self._device = crossdock.Endpoint(listen="127.0.0.1"), device
        self._region = self._endpoint.allocate(SLICE_BYTES, device)
        if device == "cpu":
            memory: Any = np.asarray(self._region).view(np.int16)
        else:
            import torch

            memory = torch.from_dlpack(self._region).view(torch.int16)
        self._shards = {}
        for number, part in enumerate(memory.reshape(MATRICES, -1)):
            size, offset = ((-1, SIDE), (MIDDLE.start, 0)) if number % 2 else ((SIDE, -1), (0, MIDDLE.start))
            self._shards[str(number)] = weights.Shard(part.reshape(size), (SIDE, SIDE), offset)
        self._sink = weights.Sink(self._endpoint, self._shards)

    def time_both(self, offers: list[bytes], ticket: bytes) -> tuple[float, float, int]:
        """The seconds of one plain read and of a fetch, and the bytes that the engine read for the fetch."""
        start = time.perf_counter()
        self._endpoint.read(self._endpoint.open(ticket), self._region).wait()
        plain, before = time.perf_counter() - start, self._bytes_read()
        start = time.perf_counter()
        self._update = self._sink.fetch(offers).wait()
        return plain, time.perf_counter() - start, self._bytes_read() - before

    def verify(self) -> None:
        self._update.commit()
        for number, shard in enumerate(self._shards.values()):
            whole = matrix(number, self._device)
            if not (shard.tensor == (whole[MIDDLE] if number % 2 else whole[:, MIDDLE])).all():
                raise RuntimeError(f"matrix {number} has arrived with wrong values")

    def _bytes_read(self) -> int:
        return sum(each["bytes_read"] for each in self._endpoint.stats()["transports"].values())


def limited_hosts(stack: contextlib.ExitStack, count: int) -> list[Any]:
    """Namespaces round a router, each on a link of LINK_RATE in both directions. None has a route out."""
    router = stack.enter_context(contextlib.closing(Host("")))
    router.set_sysctl("net/ipv4/ip_forward", 1)
    hosts = []
    for number in range(count):
        gateway, port = f"192.0.2.{4 * number + 1}", f"port{number}"
        host = stack.enter_context(contextlib.closing(Host(f"192.0.2.{4 * number + 2}", beside=router)))
        router.ip("link", "add", "name", port, "type", "veth", "peer", "name", "wire", "netns", str(host.pid))
        for side, device, address in ((router, port, gateway), (host, "wire", host.address)):
            side.ip("address", "add", f"{address}/30", "dev", device)
            side.ip("link", "set", device, "up")
            stack.enter_context(side.throttled(device, LINK_RATE))
        host.ip("link", "set", "lo", "up")
        host.ip("route", "add", "192.0.2.0/24", "via", gateway)
        hosts.append(host)
    return hosts


def layers(version: int) -> Any:
    return np.random.default_rng(version).integers(1 << 15, size=RELAYED_SHAPE, dtype=np.int16)


class RelayRank:
    """The trainer or a replica. They find each other only through the directory."""

    def __init__(self, address: str, server: str, key: str) -> None:
        self._endpoint = crossdock.Endpoint(listen=address, transports=["tcp"])
        self._registry = weights.Registry(directory.Client(server, key=key), "model")
        self._values = layers(0)
        tensors = {str(number): layer for number, layer in enumerate(self._values)}
        self._source, self._sink = (
            weights.Source(self._endpoint, tensors),
            weights.Sink(self._endpoint, tensors),
        )

    def publish(self, version: int) -> None:
        self._values[...] = layers(version)
        self._registry.add(self._source.publish(version))
        self._registry.remove(version - 1)
        self._source.retire(version - 1)

    def fetch(self, version: int) -> None:
        self._registry.fetch(self._sink, version).commit()

    def verify(self, version: int) -> None:
        if not np.array_equal(self._values, layers(version)):
            raise RuntimeError(f"version {version} has arrived with wrong values")

    def times_sent(self) -> float:
        """The bytes that this namespace's link has sent, headers included, as a multiple of the model."""
        (line,) = (line for line in Path("/proc/self/net/dev").read_text().splitlines() if "wire:" in line)
        return int(line.split()[9]) / int(self._values.nbytes)


def fetch(rank: RelayRank, version: int) -> None:
    rank.fetch(version)


def relay_seconds(
    stack: contextlib.ExitStack, hosts: list[Any], counts: list[int]
) -> list[tuple[float, float]]:
    """For each count, the time until that many replicas have a new version, and the trainer's share."""
    processes = [Process(ProcessSpec(launcher=host.launcher)) for host in hosts]
    for process in processes:
        stack.callback(process.kill)
    key = directory.new_key()
    server = processes[0].run(directory.Server, hosts[0].address, key=key).address
    trainer, *replicas = (
        process.run(RelayRank, host.address, server, key)
        for process, host in zip(processes, hosts, strict=True)
    )
    samples = []
    for version, count in enumerate(counts, 1):
        trainer.publish(version)
        before, start = trainer.times_sent(), time.perf_counter()
        for replica in replicas[:count]:
            replica.process.send(fetch, replica, version)
        for replica in replicas[:count]:
            replica.process.receive()
        samples.append((time.perf_counter() - start, trainer.times_sent() - before))
        for replica in replicas[:count]:
            replica.verify(version)
    return samples
