"""What `crossdock bench` measures. It needs no torch, even for GPU memory."""

import statistics
import time
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import crossdock

BLOCKS = 16384


@dataclass(frozen=True)
class Case:
    op: str
    block_bytes: int
    blocks: int
    slots: int


@dataclass(frozen=True)
class Figure:
    op: str
    block_bytes: int
    blocks: int
    transport: str | None
    path: str | None
    seconds: float
    bytes_per_second: float


class Pool:
    """One side's memory."""

    def __init__(self, endpoint: crossdock.Endpoint, nbytes: int, device: str, ordinary: bool) -> None:
        self.endpoint = endpoint
        self.region = (
            endpoint.register(np.ones(nbytes, np.uint8)) if ordinary else endpoint.allocate(nbytes, device)
        )
        self._staging: crossdock.Region | None = None

    def _host_side(self, nbytes: int) -> crossdock.Span:
        """Host memory that every transport of this pool's can reach."""
        if self._staging is None:
            self._staging = self.endpoint.allocate(
                self.region.nbytes, "cpu" if self.region.device == "cpu" else "pinned"
            )
        return self._staging[:nbytes]

    def store(self, target: crossdock.RemoteSpan, contents: NDArray[np.uint8]) -> None:
        span = self._host_side(target.nbytes)
        np.asarray(self._staging)[: target.nbytes] = contents
        self.endpoint.write(span, target).wait()

    def load(self, source: crossdock.RemoteSpan) -> NDArray[np.uint8]:
        self.endpoint.read(source, self._host_side(source.nbytes)).wait()
        return np.asarray(self._staging)[: source.nbytes]


def cases_for(sizes: list[int], pool_bytes: int) -> list[Case]:
    """One word, each size of block, and one contiguous half of the pool."""
    if max(sizes) > pool_bytes // 2:
        raise ValueError(f"a block may take at most half of the pool, which has {pool_bytes:,} bytes")
    shapes = [(8, 1), *((size, min(BLOCKS, pool_bytes // size // 2)) for size in sizes), (pool_bytes // 2, 1)]
    return [Case(op, size, blocks, 2 * blocks) for size, blocks in shapes for op in ("write", "read")]


def measure(pool: Pool, remote: crossdock.Remote, case: Case, seconds: float) -> Figure:
    endpoint, size, random = pool.endpoint, case.block_bytes, np.random.default_rng()
    ours, theirs = (random.permutation(case.slots)[: case.blocks] for _ in range(2))

    def move() -> crossdock.Transfer:
        here, there = pool.region.blocks(ours, size), remote.blocks(theirs, size)
        transfer = endpoint.write(here, there) if case.op == "write" else endpoint.read(there, here)
        transfer.wait()
        return transfer

    # The first round warms up, and is checked. A ticket reaches this side's memory, wherever it is.
    ticket = endpoint.export(pool.region)
    ends = endpoint.open(ticket).blocks(ours, size), remote.blocks(theirs, size)
    source, target = ends if case.op == "write" else ends[::-1]
    contents = np.random.SFC64().random_raw(source.nbytes // 8 + 1).view(np.uint8)[: source.nbytes]
    pool.store(source, contents)
    transfer = move()
    if not np.array_equal(pool.load(target), contents):
        raise crossdock.Error(f"the bytes differ after a {case.op} of {case.blocks} blocks of {size} bytes")
    endpoint.revoke(ticket)

    times: list[float] = []
    deadline = time.monotonic() + seconds
    while len(times) < 3 or time.monotonic() < deadline:
        start = time.perf_counter()
        move()
        times.append(time.perf_counter() - start)
    median = statistics.median(times)
    return Figure(
        case.op, size, case.blocks, transfer.transport, transfer.path, median, transfer.nbytes / median
    )
