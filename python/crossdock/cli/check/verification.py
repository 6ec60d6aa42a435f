"""Runs reads, writes and an atomic over one transport, and compares every byte on both sides.

Each side inspects its own memory through a local path. A faulty transport therefore cannot vouch for itself.
"""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

import crossdock
from crossdock.cli.memory_pool import Bytes, MemoryPool, random_bytes

BLOCK_SIZES = (32768, 4096, 64)
MAX_BLOCKS = 16384

# Takes a seed. The other side returns the digest of its buffer, and then fills the buffer from the seed.
RefillRemote = Callable[[int], str]


@dataclass(frozen=True)
class Measurement:
    """One read or write of scattered blocks. The fields are the keys of the JSON."""

    operation: str
    block_size: int
    blocks: int
    path: str
    bytes_per_second: float


@dataclass(frozen=True)
class TransportResult:
    """One row of the report. The fields are the keys of the JSON."""

    transport: str
    device: str
    verdict: Literal["ok", "unavailable", "failed"]
    detail: str
    bytes_per_second: float | None = None
    tests: list[Measurement] = field(default_factory=list)
    explanation: str = ""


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
    device, explanation = buffer.region.device, ""
    tests: list[Measurement] = []
    try:
        with crossdock.Endpoint(listen=host, transports=[transport]) as endpoint:
            remote = endpoint.open(ticket)
            try:
                _transfer_and_compare(endpoint, buffer, remote, refill_remote, tests)
            finally:
                explanation = remote.peer.explain()
    except crossdock.Error as error:
        if isinstance(error, crossdock.NoRoute):
            return TransportResult(transport, device, "unavailable", str(error), None, tests, explanation)
        return TransportResult(transport, device, "failed", str(error), None, tests, explanation)
    paths = ", ".join(sorted({test.path for test in tests}))
    rate = max(test.bytes_per_second for test in tests if test.operation == "write")
    return TransportResult(transport, device, "ok", paths, rate, tests, explanation)


def _measure(
    operation: str, move: Callable[..., crossdock.Transfer], size: int, *sides: object
) -> Measurement:
    start = time.perf_counter()
    transfer = move(*sides)
    transfer.wait()
    rate = transfer.nbytes / (time.perf_counter() - start)
    return Measurement(operation, size, transfer.nbytes // size, str(transfer.path), rate)


def _transfer_and_compare(
    endpoint: crossdock.Endpoint,
    buffer: ScratchBuffer,
    remote: crossdock.Remote,
    refill_remote: RefillRemote,
    tests: list[Measurement],
) -> None:
    """Appends each transfer to `tests` as it ends, so that the report of a failure has those before it."""
    local, random = endpoint.register(buffer.region), np.random.default_rng()
    nbytes = min(local.nbytes, remote.nbytes)
    endpoint.read(remote[:8], local[:8]).wait()  # This connects and registers, which the rates leave out.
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

        sides = remote.blocks(read_sources, size), local.blocks(read_targets, size)
        tests.append(_measure("read", endpoint.read, size, *sides))
        expected_local[read_targets] = expected_remote[read_sources]
        if not np.array_equal(buffer.load(), expected_local.ravel()):
            raise crossdock.Error(f"wrong bytes after a read of blocks of {size} bytes")

        source, target = local.blocks(write_sources, size), remote.blocks(write_targets, size)
        tests.append(_measure("write", endpoint.write, size, source, target))
        expected_remote[write_targets] = expected_local[write_sources]

        word = expected_remote.ravel()[:8].view(np.uint64)
        expected_old = int(word[0])
        word += 1
        old = endpoint.fetch_add(remote[:8], 1).wait()
        if old != expected_old or refill_remote(0) != digest(expected_remote):
            raise crossdock.Error(f"wrong bytes after a write of blocks of {size} bytes and an atomic")
