"""Runs reads, writes and an atomic over one transport, and compares every byte on both sides.

Each side inspects its own memory through a local path. A faulty transport therefore cannot vouch for itself.
"""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

import crossdock
from crossdock.cli.memory_pool import Bytes, MemoryPool, random_bytes

BLOCK_SIZES = (32768, 4096, 64)
MAX_BLOCKS = 16384

# Takes a seed. The other side returns the digest of its buffer, and then fills the buffer from the seed.
RefillRemote = Callable[[int], str]


@dataclass(frozen=True)
class TransportResult:
    """One row of the report. The fields are the keys of the JSON."""

    transport: str
    device: str
    verdict: Literal["ok", "unavailable", "failed"]
    detail: str
    bytes_per_second: float | None = None


class ScratchBuffer:
    """Memory that is filled and read whole, by the endpoint that owns it."""

    def __init__(self, endpoint: crossdock.Endpoint, nbytes: int, device: str) -> None:
        self._pool = MemoryPool(endpoint, nbytes, device)
        self.region = self._pool.region
        self._whole = endpoint.open(endpoint.export(self.region))

    def fill(self, seed: int) -> Bytes:
        """Returns a copy of the new contents."""
        contents = random_bytes(seed, self.region.nbytes)
        self._pool.store(self._whole, contents)
        return contents

    def load(self) -> Bytes:
        return self._pool.load(self._whole)


def digest(contents: Bytes) -> str:
    return hashlib.sha256(contents.data).hexdigest()


def verify_transport(
    transport: str, host: str | None, buffer: ScratchBuffer, ticket: bytes, refill_remote: RefillRemote
) -> TransportResult:
    """Uses a new endpoint that has only this transport, so that nothing can fall back to another."""
    device = buffer.region.device
    try:
        with crossdock.Endpoint(listen=host, transports=[transport]) as endpoint:
            paths, rate = _transfer_and_compare(endpoint, buffer, endpoint.open(ticket), refill_remote)
    except crossdock.NoRoute as error:
        return TransportResult(transport, device, "unavailable", str(error))
    except crossdock.Error as error:
        return TransportResult(transport, device, "failed", str(error))
    return TransportResult(transport, device, "ok", paths, rate)


def _transfer_and_compare(
    endpoint: crossdock.Endpoint, buffer: ScratchBuffer, remote: crossdock.Remote, refill_remote: RefillRemote
) -> tuple[str, float]:
    """Returns the paths that the transfers took, and the best write's bytes per second."""
    local, random = endpoint.register(buffer.region), np.random.default_rng()
    nbytes, paths, rates = min(local.nbytes, remote.nbytes), set(), []
    for size in BLOCK_SIZES:
        # numpy repeats each operation on these two arrays, which say what each side must hold.
        remote_seed, local_seed = random.integers(1 << 62, size=2).tolist()
        refill_remote(remote_seed)
        expected_remote = random_bytes(remote_seed, remote.nbytes).reshape(-1, size)
        expected_local = buffer.fill(local_seed).reshape(-1, size)
        slots = nbytes // size
        count = min(slots // 2, MAX_BLOCKS)
        read_targets, write_sources = random.choice(slots, (2, count), replace=False)
        read_sources, write_targets = random.choice(slots, (2, count), replace=False)

        read = endpoint.read(remote.blocks(read_sources, size), local.blocks(read_targets, size))
        read.wait()
        expected_local[read_targets] = expected_remote[read_sources]
        if not np.array_equal(buffer.load(), expected_local.ravel()):
            raise crossdock.Error(f"wrong bytes after a read of blocks of {size} bytes")

        start = time.perf_counter()
        write = endpoint.write(local.blocks(write_sources, size), remote.blocks(write_targets, size))
        write.wait()
        rates.append(write.nbytes / (time.perf_counter() - start))
        expected_remote[write_targets] = expected_local[write_sources]

        word = expected_remote.ravel()[:8].view(np.uint64)
        expected_old = int(word[0])
        word += 1
        old = endpoint.fetch_add(remote[:8], 1).wait()
        if old != expected_old or refill_remote(0) != digest(expected_remote):
            raise crossdock.Error(f"wrong bytes after a write of blocks of {size} bytes and an atomic")
        paths |= {str(read.path), str(write.path)}
    return ", ".join(sorted(paths)), max(rates)
