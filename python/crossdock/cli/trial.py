"""What `crossdock check` tries. Each side sees its own memory by a local path, not by the one on trial."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

import crossdock

Bytes = NDArray[np.uint8]


def noise(seed: int, nbytes: int) -> Bytes:
    return np.random.SFC64(seed).random_raw(nbytes // 8).view(np.uint8)


def digest(contents: Bytes) -> str:
    return hashlib.sha256(contents.data).hexdigest()


class Scratch:
    """One side's memory on one device. `endpoint` reaches it locally."""

    def __init__(self, endpoint: crossdock.Endpoint, nbytes: int, device: str) -> None:
        self.region = endpoint.allocate(nbytes, device)
        self._endpoint = endpoint
        self._ticket = endpoint.open(endpoint.export(self.region))
        self._mirror = endpoint.allocate(nbytes, "cpu" if device == "cpu" else "pinned")

    def fill(self, seed: int) -> Bytes:
        contents = noise(seed, self.region.nbytes)
        np.asarray(self._mirror)[:] = contents
        self._endpoint.write(self._mirror, self._ticket).wait()
        return contents

    def load(self) -> Bytes:
        self._endpoint.read(self._ticket, self._mirror).wait()
        return np.asarray(self._mirror)


@dataclass(frozen=True)
class Outcome:
    transport: str
    memory: str
    verdict: Literal["ok", "unavailable", "FAILED"]
    detail: str
    bytes_per_second: float | None = None


def _exercise(
    endpoint: crossdock.Endpoint, scratch: Scratch, remote: crossdock.Remote, turn_over: Callable[[int], str]
) -> tuple[str, float]:
    """Returns the paths taken, and the best rate."""
    local, random = endpoint.register(scratch.region), np.random.default_rng()
    nbytes, paths, rates = min(local.nbytes, remote.nbytes), set(), []
    for size in (32768, 4096, 64):
        seeds = random.integers(1 << 62, size=2).tolist()
        turn_over(seeds[0])
        theirs, ours = (
            noise(seeds[0], remote.nbytes).reshape(-1, size),
            scratch.fill(seeds[1]).reshape(-1, size),
        )
        count = min(nbytes // size // 2, 16384)
        here, there = (random.choice(nbytes // size, (2, count), replace=False) for _ in range(2))

        read = endpoint.read(remote.blocks(there[0], size), local.blocks(here[0], size))
        read.wait()
        ours[here[0]] = theirs[there[0]]
        if not np.array_equal(scratch.load(), ours.ravel()):
            raise crossdock.Error(f"wrong bytes after a read of blocks of {size} bytes")

        start = time.perf_counter()
        write = endpoint.write(local.blocks(here[1], size), remote.blocks(there[1], size))
        write.wait()
        rates.append(write.nbytes / (time.perf_counter() - start))
        theirs[there[1]] = ours[here[1]]
        word = theirs.ravel()[:8].view(np.uint64)
        old = endpoint.fetch_add(remote[:8], 1).wait()
        word += 1
        if old != int((word - 1)[0]) or turn_over(0) != digest(theirs):
            raise crossdock.Error(f"wrong bytes after a write of blocks of {size} bytes and an atomic")
        paths |= {str(read.path), str(write.path)}
    return ", ".join(sorted(paths)), max(rates)


def try_transport(
    transport: str, host: str | None, scratch: Scratch, ticket: bytes, turn_over: Callable[[int], str]
) -> Outcome:
    """`turn_over` has the other side hash its memory, and then fill it from a seed."""
    memory = scratch.region.device
    try:
        with crossdock.Endpoint(listen=host, transports=[transport]) as endpoint:
            paths, rate = _exercise(endpoint, scratch, endpoint.open(ticket), turn_over)
    except crossdock.NoRoute as error:
        return Outcome(transport, memory, "unavailable", str(error))
    except crossdock.Error as error:
        return Outcome(transport, memory, "FAILED", str(error))
    return Outcome(transport, memory, "ok", paths, rate)
