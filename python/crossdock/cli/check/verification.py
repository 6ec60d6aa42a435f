"""What `crossdock check` tries. Each side sees its own memory by a local path, not by the one on trial."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

import crossdock
from crossdock.cli.memory_pool import Bytes, Pool, noise


def digest(contents: Bytes) -> str:
    return hashlib.sha256(contents.data).hexdigest()


class Scratch:
    """A pool that is filled and read whole. `endpoint` reaches it locally."""

    def __init__(self, endpoint: crossdock.Endpoint, nbytes: int, device: str) -> None:
        self._pool = Pool(endpoint, nbytes, device)
        self.region = self._pool.region
        self._whole = endpoint.open(endpoint.export(self.region))

    def fill(self, seed: int) -> Bytes:
        contents = noise(seed, self.region.nbytes)
        self._pool.store(self._whole, contents)
        return contents

    def load(self) -> Bytes:
        return self._pool.load(self._whole)


@dataclass(frozen=True)
class Outcome:
    transport: str
    device: str
    verdict: Literal["ok", "unavailable", "failed"]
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
    device = scratch.region.device
    try:
        with crossdock.Endpoint(listen=host, transports=[transport]) as endpoint:
            paths, rate = _exercise(endpoint, scratch, endpoint.open(ticket), turn_over)
    except crossdock.NoRoute as error:
        return Outcome(transport, device, "unavailable", str(error))
    except crossdock.Error as error:
        return Outcome(transport, device, "failed", str(error))
    return Outcome(transport, device, "ok", paths, rate)
