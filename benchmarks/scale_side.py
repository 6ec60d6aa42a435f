"""One process of benchmarks/scale.py, with one endpoint or many."""

import logging
import os
import resource
import socket
import struct
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import crossdock

PATHS = {"stream": "tcp", "ring": "shm", "cross-memory": "shm", "mapped": "shm"}
SMALL = 1 << 10
BULK = 5 << 20
BACKGROUND_BYTES = 256 << 20
BLOCK = 16 << 10
PAUSE_SECONDS = 500e-6
SO_MEMINFO = 55


@dataclass(frozen=True)
class Usage:
    threads: int
    resident: int
    sockets: int
    buffered: int  # The bytes of kernel memory that those sockets use.


class Side:
    """The endpoints of one process. Each exports one small block many times, so data takes no memory."""

    def __init__(self, path: str, count: int) -> None:
        os.environ["CROSSDOCK_SHM_CROSS_MEMORY"] = str(int(path != "ring"))
        self._path = path
        self._exported = []
        for _ in range(count):
            endpoint = crossdock.Endpoint(listen="127.0.0.1", transports=[PATHS[path]], timeout=60)
            region = endpoint.allocate(BLOCK) if path == "mapped" else endpoint.register(bytearray(BLOCK))
            self._exported.append(
                (endpoint, region.blocks([0], BLOCK, BLOCK, axes=[(BACKGROUND_BYTES // BLOCK, 0)]))
            )

    def tickets(self) -> list[bytes]:
        return [endpoint.export(span) for endpoint, span in self._exported]

    def open(self, tickets: list[bytes]) -> None:
        self._opened = [
            (endpoint, span, endpoint.open(ticket)) for endpoint, span in self._exported for ticket in tickets
        ]
        self._small = [(endpoint, local[:SMALL], remote[:SMALL]) for endpoint, local, remote in self._opened]
        self._next = 0

    def move(self, nbytes: int) -> None:
        for endpoint, local, remote in self._opened:
            endpoint.write(local[:nbytes], remote[:nbytes]).wait()
            read = endpoint.read(remote[:nbytes], local[:nbytes])
            read.wait()
            if read.path != self._path:
                raise RuntimeError(f"a transfer took the path {read.path}, not {self._path}")

    def _time_one(self, index: int) -> float:
        endpoint, local, remote = self._small[index]
        began = time.perf_counter()
        endpoint.write(local, remote).wait()
        return time.perf_counter() - began

    def time(self, count: int, in_turn: bool) -> list[float]:
        if not in_turn:
            return [self._time_one(0) for _ in range(count)]
        self._next += count
        return [self._time_one((self._next + n) % len(self._small)) for n in range(count)]

    def time_after_pause(self, count: int) -> list[float]:
        """Pauses before each write, so that the owner's thread sleeps as it does when peers take turns."""
        times = []
        for _ in range(count):
            resume = time.perf_counter() + PAUSE_SECONDS
            while time.perf_counter() < resume:
                pass
            times.append(self._time_one(0))
        return times

    def time_beside_bulk(self, count: int) -> list[float]:
        """A bulk write between the same two endpoints is under way as each small one starts."""
        endpoint, local, remote = self._opened[0]
        bulk = endpoint.write(local, remote)
        times = []
        for _ in range(count):
            time.sleep(100e-6)  # Without a pause, all might end before the bulk write has begun.
            if bulk.done():
                bulk.wait()
                bulk = endpoint.write(local, remote)
            times.append(self._time_one(0))
        bulk.wait()
        return times

    def usage(self) -> Usage:
        charges = []
        for name in os.listdir("/proc/self/fd"):
            if Path("/proc/self/fd", name).is_socket():
                with socket.socket(fileno=os.dup(int(name))) as found:
                    memory = found.getsockopt(socket.SOL_SOCKET, SO_MEMINFO, 24)
                received, _, sent, _, reserved, queued = struct.unpack("6I", memory)
                charges.append(received + sent + reserved + queued)
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return Usage(
            len(os.listdir("/proc/self/task")), pages * resource.getpagesize(), len(charges), sum(charges)
        )


def serve(descriptor: int, path: str, count: int) -> None:
    _, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, ceiling))
    logging.getLogger("crossdock").setLevel(logging.ERROR)  # Each peer would warn of using the ring.
    pipe, side = Connection(descriptor), Side(path, count)
    while True:
        name, arguments = pipe.recv()
        pipe.send(getattr(side, name)(*arguments))
